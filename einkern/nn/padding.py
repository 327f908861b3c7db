"""Padding."""

from collections.abc import Sequence

import einkern as ek
from einkern import Value
from einkern.nn._arguments import Number, as_tuple, integer, layer
from einkern.nn._checks import one_of, require, require_of_sizes


@layer(static=("pad", "mode"))
def pad(input: Value, pad: Sequence[int], mode: str = "constant", value: Number | None = None) -> Value:
    """Widens the trailing axes by `pad`: (before, after) for the last, then for the one before it.

    A negative width crops. Only the mode "constant" uses `value`.
    """
    one_of("mode", mode, ("constant", "reflect", "replicate", "circular"))
    widths = [integer("pad", width) for width in as_tuple(pad)]
    require(
        len(widths) % 2 == 0 and len(widths) <= 2 * input.ndim,
        f"`pad` must hold two numbers for each of up to {input.ndim} axes, not {pad}",
    )
    fill = ek.full((), 0 if value is None else value, input.dtype)
    for axis, before, after in zip(reversed(range(input.ndim)), widths[::2], widths[1::2], strict=False):
        size = input.shape[axis]
        require_of_sizes(
            size + before + after >= 0, f"`pad` ({before}, {after}) crops more than an axis of size {size} has"
        )
        outer, place = ek.indices(axis), ek.index("p", size + before + after)
        source = _source(place - before, size, before, after, mode)
        input = ek.tensor((*outer, place), input.padded(fill)[(*outer, source)])
    return input


def _source(position: Value, size: int, before: int, after: int, mode: str) -> Value:
    """Where `position`, which may lie beyond an axis of this `size`, takes its element from."""
    if mode == "constant":
        return position
    start, length = max(-before, 0), size + min(before, 0) + min(after, 0)
    fits = {"reflect": max(before, after) < size, "replicate": size > 0, "circular": max(before, after, 0) <= length}
    require_of_sizes(fits[mode], f"an axis of size {size} is too short for the {mode} padding ({before}, {after})")
    if mode == "reflect":
        return size - 1 - abs(size - 1 - abs(position))
    return ek.clip(position, 0, size - 1) if mode == "replicate" else start + (position - start) % ek.maximum(length, 1)
