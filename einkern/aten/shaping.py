"""Views, copies and joins."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import einkern as ek
from einkern import Value
from einkern.aten.folding import Folded, is_same, is_same_shape, viewed
from einkern.aten.table import Result, along_axis, counting, entry, lacks, on_axis, pulled


@entry("alias detach clone lift_fresh lift_fresh_copy _to_copy prims::convert_element_type", folded=True)
def identity(x: Value | Folded) -> Value | Folded:
    return x


@entry("copy copy_")
def copy(_target: Value, source: Value) -> Value:
    return source


@entry("view _unsafe_view view_copy", folded=True)
def view(x: Value | Folded, _size: Any, *, result: Result) -> Value | Folded:
    return viewed(x, result.shape)


@entry("squeeze.dim squeeze.dims unsqueeze")
def with_unit_axes(x: Value, _dims: Any, *, result: Result) -> Value:
    long = x.squeeze([axis for axis, size in enumerate(x.shape) if is_same(size, 1)])
    return ek.expand_dims(long, [axis for axis, size in enumerate(result.shape) if is_same(size, 1)])


@entry("view.dtype")
def view_as_type(x: Value, *, result: Result) -> Value:
    return x.view(result.dtype)


@entry("permute permute_copy", folded=True)
def permute(x: Value | Folded, dims: Sequence[int]) -> Value | Folded:
    return x.permuted(dims) if isinstance(x, Folded) else ek.transpose(x, dims)


@entry("expand", folded=True)
def expand(x: Value | Folded, *_: Any, result: Result) -> Value | Folded:
    if isinstance(x, Folded) and not is_same_shape([*map(math.prod, x.sizes)], result.shape):
        return x.whole
    return x


@entry("prims::broadcast_in_dim")
def broadcast_in_dim(x: Value, shape: Sequence[Any], dims: Sequence[int]) -> Value:
    return ek.expand_dims(x, [axis for axis in range(len(shape)) if axis not in dims])


@entry("select.int")
def select(x: Value, dim: int, index: Any) -> Value:
    return x[on_axis(x, dim, _from_start(index, x.shape[dim]))]


@entry("slice.Tensor")
def part(x: Value, dim: int, start: Any, _end: Any, step: int, *, result: Result) -> Value:
    return _run(x, dim, _clamped(start, x.shape[dim]), result.shape[dim], step)


@entry("split_with_sizes")
def split(x: Value, sizes: Sequence[Any], dim: int) -> list[Value]:
    return [_run(x, dim, *pair) for pair in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)]


@entry("diagonal")
def diagonal(x: Value, offset: int, first: int, second: int, *, result: Result) -> Value:
    along = ek.arange(result.shape[-1])
    return ek.moveaxis(x, (first, second), (-2, -1))[..., along + max(-offset, 0), along + max(offset, 0)]


@entry("unfold")
def unfold(x: Value, dim: int, size: Any, step: Any, *, result: Result) -> Value:
    if not x.ndim:
        return x
    dim %= x.ndim
    return ek.moveaxis(x[on_axis(x, dim, ek.arange(result.shape[dim])[:, None] * step + ek.arange(size))], dim + 1, -1)


@entry("unfold_backward")
def unfold_backward(cotangent: Value, shape: Sequence[Any], dim: int, size: Any, step: Any, *, result: Result) -> Any:
    windows = result._replace(shape=cotangent.shape)
    return pulled(
        cotangent,
        lambda x: ek.broadcast_to(unfold(x, dim, size, step, result=windows), cotangent.shape),
        ek.zeros(shape, cotangent.dtype),
    )


@entry("flip")
@along_axis
def flip(x: Value, dims: Sequence[int]) -> Value:
    return ek.flip(x, dims)


@entry("roll")
def roll(x: Value, shifts: Sequence[Any], dims: Sequence[int]) -> Value:
    return ek.roll(x, shifts, dims or None)


@entry("repeat")
def repeat(x: Value, counts: Sequence[Any], *, result: Result) -> Value:
    x = x[(None,) * (len(counts) - x.ndim)]
    for axis, (size, length) in enumerate(zip(x.shape, result.shape, strict=True)):
        if not (is_same(size, length) or is_same(size, 1)):
            x = x[on_axis(x, axis, ek.arange(length) % ek.maximum(size, 1))]
    return x


@entry("cat")
def cat(parts: Sequence[Value], dim: int, *, result: Result) -> Value:
    """An empty vector may be among parts of any rank."""
    kept = [x.astype(result.dtype) for x in parts if not is_same_shape(x.shape, (0,))]
    return ek.concatenate(kept, dim) if kept else parts[0]


@entry("constant_pad_nd")
def constant_pad(x: Value, widths: Sequence[Any], fill: Any, *, result: Result) -> Value:
    befores = [*[0] * (x.ndim - len(widths) // 2), *widths[-2::-2]]
    places = [ek.index("p", size) for size in result.shape]
    reads = tuple(place - before for place, before in zip(places, befores, strict=True))
    return ek.tensor(places, x.padded(ek.full((), fill, x.dtype))[reads])


@entry("slice_scatter")
def slice_scatter(x: Value, source: Value, dim: int, start: Any, _end: Any, step: int) -> Value:
    places = _clamped(start, x.shape[dim]) + step * ek.arange(source.shape[dim])
    return x.at[on_axis(x, dim, places)].set(source.astype(x.dtype), mode="drop")


@entry("slice_backward")
def slice_backward(cotangent: Value, shape: Sequence[Any], dim: int, start: Any, _end: Any, step: int) -> Value:
    offset = ek.arange(shape[dim]) - _clamped(start, shape[dim])
    spread = cotangent.padded(0)[on_axis(cotangent, dim, offset // step)]
    return ek.where(offset[(..., *[None] * (len(shape) - 1 - dim % len(shape)))] % step == 0, spread, 0)


@entry("select_scatter")
def select_scatter(x: Value, source: Value, dim: int, index: Any) -> Value:
    return x.at[on_axis(x, dim, _from_start(index, x.shape[dim]))].set(source.astype(x.dtype))


@entry("select_backward")
def select_backward(cotangent: Value, shape: Sequence[Any], dim: int, index: Any) -> Value:
    is_chosen = counting(shape[dim], dim, len(shape)) == _from_start(index, shape[dim])
    return ek.where(is_chosen, ek.expand_dims(cotangent, dim), 0)


@entry("diagonal_scatter")
def diagonal_scatter(x: Value, source: Value, offset: int, first: int, second: int) -> Value:
    along, moved = ek.arange(source.shape[-1]), ek.moveaxis(x, (first, second), (-2, -1))
    written = moved.at[..., along + max(-offset, 0), along + max(offset, 0)].set(source.astype(x.dtype))
    return ek.moveaxis(written, (-2, -1), (first, second))


@entry("as_strided_scatter")
def as_strided_scatter(x: Value, source: Value, shape: Any, strides: Any, offset: Any, *, result: Result) -> Value:
    """The strides count places in the memory that PyTorch would give `x`."""
    own = result.strides()
    lacks(any(size != 1 and step == 0 for size, step in zip(x.shape, own, strict=True)), "it writes to a broadcast")
    length = 1 + sum((size - 1) * step for size, step in zip(x.shape, own, strict=True))
    homes = _places(x.shape, own)
    memory = ek.zeros(ek.maximum(length, 0), x.dtype).at[homes].set(x)
    return memory.at[_places(shape, strides) + (0 if offset is None else offset)].set(source, mode="drop")[homes]


@entry("resize")
def resize(x: Value, _size: Any, *, result: Result) -> Value:
    return x.flatten().padded(0)[ek.arange(math.prod(result.shape))].reshape(result.shape)


def _places(shape: Sequence[Any], strides: Sequence[Any]) -> Value:
    terms = (counting(shape[axis], axis, len(shape)) * step for axis, step in enumerate(strides))
    return sum(terms, ek.zeros((), "int64"))


def _run(x: Value, dim: int, start: Any, length: Any, step: int = 1) -> Value:
    """PyTorch has worked out the `length`, so this is within bounds, though that may not be provable."""
    if is_same(start, 0) and is_same(step, 1) and is_same(length, x.shape[dim]):
        return x
    outer, place = ek.indices(dim % x.ndim), ek.index("p", length)
    return ek.tensor((*outer, place), x.padded(0)[(*outer, start + place * step)])


def _from_start(index: Any, size: Any) -> Any:
    if isinstance(index, Value):
        return ek.where(index < 0, index + size, index)
    return index + size if index < 0 else index


def _clamped(end: Any, size: Any) -> Any:
    return 0 if end is None else ek.clip(_from_start(end, size), 0, size)
