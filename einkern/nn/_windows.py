"""The window that convolutions and pools slide over their spatial axes."""

from collections.abc import Sequence
from typing import NamedTuple

import einkern as ek
from einkern import Index, Value
from einkern.nn._checks import require_of_sizes


class Slide(NamedTuple):
    """How a window moves along one axis."""

    width: int
    stride: int
    dilation: int
    padding: int  # before the axis

    @property
    def span(self) -> int:
        return self.dilation * (self.width - 1) + 1

    def places(self, size: int, ceil_mode: bool = False) -> int:
        """How often it fits. With `ceil_mode` the last may overhang, if it starts before the trailing padding."""
        room = size + 2 * self.padding - self.span
        count = room // self.stride + 1
        if ceil_mode:
            count += (room % self.stride > 0) & (count * self.stride < size + self.padding)
        require_of_sizes(
            (size > 0) & (count > 0),
            f"a window that spans {self.span} does not fit an axis of size {size} with a padding of {self.padding}",
        )
        return count


class Window(NamedTuple):
    """For each axis: an index over the outputs, one over the window, and the subscript of the input that they read."""

    places: tuple[Index, ...]
    taps: tuple[Index, ...]
    reads: tuple[Value, ...]


def window(slides: Sequence[Slide], counts: Sequence[int]) -> Window:
    places = tuple(ek.index(name, count) for name, count in zip("opq"[-len(slides) :], counts, strict=True))
    taps = tuple(ek.index(name, slide.width) for name, slide in zip("trs"[-len(slides) :], slides, strict=True))
    axes = zip(places, taps, slides, strict=True)
    return Window(places, taps, tuple(p * slide.stride + r * slide.dilation - slide.padding for p, r, slide in axes))
