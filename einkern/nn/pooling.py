"""Maximum, average and adaptive average pools of one to three spatial axes."""

import math
from collections.abc import Sequence

import numpy as np

import einkern as ek
from einkern import Value
from einkern.nn._arguments import Ints, each_axis, integer, integers, layer, leading_indices
from einkern.nn._checks import is_float, require, require_float, require_of_sizes
from einkern.nn._windows import Slide, Window, window


def _max_pool(rank: int) -> ek.Op:
    def max_pool(
        input: Value,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Value | tuple[Value, Value]:
        """The greatest element of each window, or NaN if any is. The gradient goes to the first of them."""
        outer, sizes = leading_indices(input, rank), input.shape[-rank:]
        require(input.dtype != bool, "`input` must hold numbers, not bools")
        pool = _window(_slides(rank, kernel_size, stride, padding, dilation), sizes, ceil_mode)
        lowest = -math.inf if is_float(input) else int(np.iinfo(input.dtype).min)
        element = input.padded(lowest)[(*outer, *pool.reads)]
        greatest = ek.max(element, over=pool.taps)
        output = ek.tensor((*outer, *pool.places), greatest)
        if return_indices:
            return output, ek.tensor((*outer, *pool.places), position_of(element, greatest, pool, sizes))
        return output

    max_pool.__name__ = max_pool.__qualname__ = f"max_pool{rank}d"
    return layer(static=("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"))(max_pool)


def _avg_pool(rank: int) -> ek.Op:
    def avg_pool(
        input: Value,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Value:
        """The mean of each window. What `ceil_mode` lets hang over the padding never counts."""
        outer, sizes = leading_indices(input, rank), input.shape[-rank:]
        require_float(input=input)
        require(divisor_override != 0, "`divisor_override` cannot be 0")
        slides = _slides(rank, kernel_size, stride, padding, 1)
        places, taps, reads = _window(slides, sizes, ceil_mode)
        count = math.prod(_covered(*axis, count_include_pad) for axis in zip(slides, places, sizes, strict=True))
        total = ek.sum(input.padded(0)[(*outer, *reads)], over=taps)
        return ek.tensor((*outer, *places), total / (divisor_override or count))

    avg_pool.__name__ = avg_pool.__qualname__ = f"avg_pool{rank}d"
    static = "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"
    return layer(static)(avg_pool)


def _adaptive_avg_pool(rank: int) -> ek.Op:
    def adaptive_avg_pool(input: Value, output_size: int | Sequence[int | None]) -> Value:
        """The means of `output_size` windows that cover each axis evenly. A size of None keeps that of `input`."""
        outer, sizes = leading_indices(input, rank), input.shape[-rank:]
        require_float(input=input)
        require_of_sizes(
            math.prod(sizes) > 0, f"`input` cannot be pooled over an empty axis, as in the shape {input.shape}"
        )
        for axis, count in enumerate(each_axis("output_size", output_size, rank), len(outer)):
            input = input if count is None else _even_means(input, axis, integer("output_size", count, 0))
        return input

    adaptive_avg_pool.__name__ = adaptive_avg_pool.__qualname__ = f"adaptive_avg_pool{rank}d"
    return layer(static=("output_size",))(adaptive_avg_pool)


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
_avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))


@layer(static=("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad"))
def avg_pool1d(
    input: Value,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """The mean of each window. As in PyTorch, this one has no `divisor_override`."""
    output: Value = _avg_pool1d(input, kernel_size, stride, padding, ceil_mode, count_include_pad)
    return output


def _slides(rank: int, kernel_size: Ints, stride: Ints | None, padding: Ints, dilation: Ints) -> list[Slide]:
    widths = integers("kernel_size", kernel_size, rank, 1)
    strides = widths if stride in (None, (), []) else integers("stride", stride, rank, 1)
    slides = list(
        map(Slide, widths, strides, integers("dilation", dilation, rank, 1), integers("padding", padding, rank, 0))
    )
    require(
        all(2 * slide.padding <= slide.width for slide in slides),
        f"`padding` {padding} must be at most half of `kernel_size` {kernel_size}",
    )
    return slides


def _window(slides: Sequence[Slide], sizes: Sequence[int], ceil_mode: bool) -> Window:
    return window(slides, [slide.places(size, ceil_mode) for slide, size in zip(slides, sizes, strict=True)])


def position_of(element: Value, greatest: Value, pool: Window, sizes: Sequence[int]) -> Value:
    """In the flattened spatial axes. As in PyTorch, it is that of the first greatest element, or of the last NaN."""
    beyond = math.prod(sizes)
    position = ek.arange(beyond).reshape(sizes).padded(beyond)[pool.reads]
    first = ek.min(ek.where(element == greatest, position, beyond), over=pool.taps)
    return ek.where(ek.isnan(greatest), ek.max(ek.where(ek.isnan(element), position, 0), over=pool.taps), first)


def _covered(slide: Slide, place: Value, size: int, with_padding: bool) -> Value:
    """How many elements of one axis the window at `place` averages."""
    margin = slide.padding if with_padding else 0
    start = place * slide.stride - slide.padding
    return ek.minimum(start + slide.width, size + margin) - ek.maximum(start, -margin)


def _even_means(x: Value, axis: int, count: int) -> Value:
    size, parts = x.shape[axis], max(count, 1)
    if isinstance(size, Value):
        if count == 1:
            return ek.mean(x, axis, keepdims=True)
        widest = size // parts + 2
    else:
        widest = max(-(-(n + 1) * size // parts) - n * size // parts for n in range(parts))
    outer, p, r = ek.indices(axis), ek.index("p", count), ek.index("r", widest)
    start, stop = p * size // parts, ((p + 1) * size + parts - 1) // parts
    total = ek.sum(ek.where(start + r < stop, x.padded(0)[(*outer, start + r)], 0), over=r)
    return ek.tensor((*outer, p), total / (stop - start))
