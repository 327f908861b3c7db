"""Resizing, one axis at a time. Positions are ratios of integers, so that subscripts stay affine and weights exact."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np

import einkern as ek
from einkern import Index, Value
from einkern.nn._arguments import Ints, as_tuple, each_axis, integer, integers, is_empty, layer
from einkern.nn._checks import one_of, refuse, require, require_float, require_of_sizes
from einkern.nn.pooling import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d

_Read: TypeAlias = Callable[[Value], Value]  # from a position on the axis being resized; 0 beyond its ends

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_SHARPNESS = -0.75  # of the cubic kernel, as in PyTorch and OpenCV


class _Resize(NamedTuple):
    old: int
    new: int
    factor: float | None  # where it is given, it sets the spacing in place of new / old


@layer(static=("shape",))
def upscale(x: Value, shape: Ints) -> Value:
    """Resizes every axis to `shape`, larger or smaller: output `i` is element `i * size_in // size_out`."""
    counts = [integer("shape", count, 0) for count in as_tuple(shape)]
    require(len(counts) == x.ndim, f"`shape` must have a size for each axis of {x.shape}, not {shape}")
    require(0 in counts or not any(map(is_empty, x.shape)), f"cannot fill {shape} from an empty axis of {x.shape}")
    places = [ek.index(f"p{axis}", count) for axis, count in enumerate(counts)]
    sources = (p * size // max(count, 1) for p, size, count in zip(places, x.shape, counts, strict=True))
    return ek.tensor(places, x[tuple(sources)])


@layer(static=("size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias"))
def interpolate(
    input: Value,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    """Resizes the spatial axes of `input` [N, C, *sizes] to `size`, or by `scale_factor`."""
    refuse(antialias=antialias)
    one_of("mode", mode, ("nearest", "nearest-exact", "area", *_RANKS))
    rank = input.ndim - 2
    require(
        1 <= rank <= 3 and _RANKS.get(mode, rank) == rank, f"the mode {mode!r} cannot resize the shape {input.shape}"
    )
    require(align_corners is None or mode in _RANKS, f"`align_corners` means nothing in the mode {mode!r}")
    resizes = _resizes(input.shape[2:], size, scale_factor, bool(recompute_scale_factor))
    if mode == "area":
        pool = (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[rank - 1]
        output: Value = pool(input, [resize.new for resize in resizes])
        return output
    if mode in _RANKS:
        require_float(input=input)
    for axis, resize in reversed(list(enumerate(resizes, 2))):
        input = _resized(input, axis, resize, mode, bool(align_corners))
    return input


def _resizes(
    sizes: Sequence[int], size: Ints | None, scale_factor: float | Sequence[float] | None, recompute: bool
) -> list[_Resize]:
    require((size is None) != (scale_factor is None), "pass one of `size` and `scale_factor`")
    require(size is None or not recompute, "`recompute_scale_factor` means nothing with a `size`")
    if size is None:
        factors = [float(factor) for factor in each_axis("scale_factor", scale_factor, len(sizes))]
        require(all(map(math.isfinite, factors)), f"`scale_factor` must be finite, not {scale_factor}")
        resizes = [_scaled(old, factor, recompute) for old, factor in zip(sizes, factors, strict=True)]
    else:
        resizes = [_Resize(*pair, None) for pair in zip(sizes, integers("size", size, len(sizes), 1), strict=True)]
    for old, new, factor in resizes:
        require(factor or isinstance(old, int), "a dynamic axis can be resized only by a whole `scale_factor`")
        require_of_sizes((old > 0) & (new > 0), f"cannot resize the size {old} to {new}: both must be at least 1")
    return resizes


def _scaled(old: int, factor: float, recompute: bool) -> _Resize:
    if isinstance(old, Value):
        return _Resize(old, old * int(factor), factor if factor.is_integer() else None)
    return _Resize(old, math.floor(old * factor), None if recompute else factor)


def _resized(x: Value, axis: int, resize: _Resize, mode: str, align_corners: bool) -> Value:
    outer, p = ek.indices(axis), ek.index("p", resize.new)
    if mode not in _RANKS:
        return ek.tensor((*outer, p), x[(*outer, _nearest(p, resize, centred=mode == "nearest-exact"))])
    if mode != "bicubic" and isinstance(resize.old, int) and resize.new == resize.old:
        return x
    blend = _cubic if mode == "bicubic" else _linear
    left, fraction = _position(p, resize, align_corners)
    return ek.tensor((*outer, p), blend(lambda at: x.padded(0)[(*outer, at)], left, fraction, resize.old - 1))


def _spacing(resize: _Resize) -> tuple[int, int]:
    """The distance in the input between two outputs, as a numerator and a denominator."""
    ratio = Fraction(resize.old, resize.new) if resize.factor is None else 1 / Fraction(resize.factor)
    return ratio.limit_denominator(1 << 30).as_integer_ratio()


def _nearest(p: Index, resize: _Resize, centred: bool) -> Value:
    """PyTorch picks by float32 arithmetic. A table holds its picks for the sizes where they are not the exact ones."""
    size, count, factor = resize
    if isinstance(size, Value):
        return p // int(factor)
    if not centred and count in (size, 2 * size):
        return p // (count // size)
    top, bottom = _spacing(resize)
    places = np.arange(count)
    rounded = ((places + centred / 2) * np.float32(size / count if factor is None else 1 / factor)).astype(np.float32)
    picks = np.minimum(rounded.astype(np.int64), size - 1)
    if np.array_equal(picks, (2 * places + centred) * top // (2 * bottom)):
        return (2 * p + int(centred)) * top // (2 * bottom)
    return ek.asarray(picks)[p]


def _position(p: Index, resize: _Resize, align_corners: bool) -> tuple[Value, Value]:
    """The element at or before output `p`, and how far past it that output lies."""
    denominator: Value | int
    if align_corners:
        numerator, denominator = p * (resize.old - 1), ek.maximum(resize.new - 1, 1)
    else:
        top, bottom = _spacing(resize)
        numerator, denominator = (2 * p + 1) * top - bottom, 2 * bottom
    return numerator // denominator, numerator % denominator / denominator


def _linear(read: _Read, left: Value, fraction: Value, last: int) -> Value:
    # Moving the weight at the ends, rather than clipping the subscript, lets the gradient be a gather.
    weight = ek.where(left < 0, 1.0, ek.where(left < last, fraction, 0.0))
    return (1 - weight) * read(left) + weight * read(left + 1)


def _cubic(read: _Read, left: Value, fraction: Value, last: int) -> Value:
    r = ek.index("r", 4)
    return ek.sum(cubic_kernel(r, fraction) * read(ek.clip(left + r - 1, 0, last)), over=r)


def cubic_kernel(tap: Index, fraction: Value) -> Value:
    """The weight of each of four neighbours, for a point that lies `fraction` past the second."""
    distance = ek.where(tap < 2, fraction - (tap - 1), (tap - 1) - fraction)
    near = ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance * distance + 1
    far = _SHARPNESS * (((distance - 5) * distance + 8) * distance - 4)
    return ek.where((tap == 1) | (tap == 2), near, far)
