"""Reads and writes at positions that are data. A position out of bounds raises, as it does in PyTorch."""

import math
from collections.abc import Sequence
from typing import Any

import einkern as ek
from einkern import Value, nn
from einkern.aten.folding import is_same
from einkern.aten.table import Result, along_axis, counting, entry, is_tensor, lacks, on_axis
from einkern.nn._checks import is_float

_MODES = ("sum", "mean", "max")
_UPDATES = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}


@entry("embedding")
def embedding(weight: Value, ids: Value, *_: Any) -> Value:
    return weight[ids]


@entry("embedding_dense_backward")
def embedding_backward(cotangent: Value, ids: Value, rows: Any, padding: Any, by_frequency: bool) -> Value:
    if by_frequency:
        cotangent /= ek.zeros(rows, "int64").at[ids].add(1, mode="drop").padded(1)[ids][..., None]
    zeros = ek.zeros((rows, cotangent.shape[-1]), cotangent.dtype)
    return zeros.at[ek.where(ids == padding, -1, ids)].add(cotangent, mode="drop")


@entry("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(weight: Value, ids: Value, offsets: Value, *options: Any, result: Sequence[Result]) -> list[Value]:
    """With what its gradient takes: the bag of each id, the size of each bag, and the row of each maximum."""
    _, mode, _, scales, include_last, padding = options
    kept = None if padding < 0 else padding
    output = nn.embedding_bag(ids, weight, offsets, None, 2, False, _MODES[mode], False, scales, include_last, kept)
    bags = _bags(ids, offsets)
    sizes = ek.zeros(result[2].shape, "int64").at[ek.where(ids == padding, -1, bags)].add(1, mode="drop")
    if _MODES[mode] != "max":
        return [output, bags[: result[1].shape[0]], sizes, sizes.padded(0)[: result[3].shape[0]]]
    is_peak = (weight[ids] == output.padded(0)[bags]) & (ids != padding)[:, None]
    places = ek.where(is_peak, counting(ids.shape[0], 0, 2), ids.shape[0])
    return [output, bags, sizes, ids.padded(0)[ek.full(output.shape, ids.shape[0]).at[bags].min(places, mode="drop")]]


@entry("_embedding_bag_backward")
def embedding_bag_backward(cotangent: Value, ids: Value, offsets: Value, _bags_of: Value, *rest: Any) -> Value:
    sizes, peaks, rows, by_frequency, mode, _, scales, padding = rest
    sizes = sizes[: cotangent.shape[0], None]
    if _MODES[mode] == "max":
        zeros = ek.zeros((rows, cotangent.shape[1]), cotangent.dtype)
        return zeros.at[ek.where(sizes > 0, peaks, -1), ek.arange(cotangent.shape[1])].add(cotangent, mode="drop")
    each = (cotangent / ek.maximum(sizes, 1) if _MODES[mode] == "mean" else cotangent).padded(0)[_bags(ids, offsets)]
    return embedding_backward(each if scales is None else each * scales[:, None], ids, rows, padding, by_frequency)


@entry("_embedding_bag_per_sample_weights_backward")
def embedding_bag_scales_backward(cotangent: Value, weight: Value, ids: Value, offsets: Value, *rest: Any) -> Value:
    return ek.where(ids == rest[-1], 0, ek.sum(cotangent.padded(0)[_bags(ids, offsets)] * weight.padded(0)[ids], 1))


@entry("take")
def take(x: Value, positions: Value) -> Value:
    return x.flatten()[_key(x.flatten(), [positions])]


@entry("index_select")
@along_axis
def index_select(x: Value, dim: int, positions: Value) -> Value:
    return x[on_axis(x, dim, positions)]


@entry("gather")
@along_axis
def gather(x: Value, dim: int, positions: Value, _sparse: bool) -> Any:
    return 0 if is_same(positions.size, 0) else x[_key_along(dim, positions)]


@entry("index.Tensor")
def index(x: Value, items: Sequence[Value | None], *, result: Result) -> Value:
    given = [axis for axis, item in enumerate(items) if item is not None]
    if len(given) == 1 and _is_mask(mask := items[given[0]]):
        return x[(*[slice(None)] * given[0], *ek.nonzero(mask, size=result.shape[given[0]]))]
    return x[_key(x, items)]


@entry("_unsafe_index.Tensor")
def unchecked_index(x: Value, items: Sequence[Value | None]) -> Value:
    return x.padded(0)[_key(x, items)]


@entry("masked_select")
def masked_select(x: Value, mask: Value, *, result: Result) -> Value:
    return index(x.flatten(), [mask.flatten()], result=result)


@entry("index_put _unsafe_index_put")
def index_put(x: Value, items: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    given = [(axis, item) for axis, item in enumerate(items) if item is not None]
    if len(given) == 1 and _is_mask(given[0][1]):
        return _put_where(x, *given[0], values.astype(x.dtype), accumulate)
    places = x.at[_key(x, items)]
    return (places.add if accumulate else places.set)(values.astype(x.dtype))


@entry("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value, *, result: Result) -> Value:
    chosen = ek.broadcast_to(mask, result.shape)
    if is_same(source.size, 0):
        return ek.where(ek.zeros(1, "bool")[ek.sum(chosen)], x, x)  # raises if any is chosen
    return ek.where(chosen, source.flatten()[ek.where(chosen, _ranks(chosen), 0)], x)


@entry("masked_scatter_backward")
def masked_scatter_backward(cotangent: Value, mask: Value, shape: Sequence[Any]) -> Value:
    chosen, zeros = ek.broadcast_to(mask, cotangent.shape), ek.zeros(math.prod(shape), cotangent.dtype)
    return zeros.at[ek.where(chosen, _ranks(chosen), -1)].set(cotangent, mode="drop").reshape(shape)


@entry("put")
def put(x: Value, positions: Value, source: Value, accumulate: bool) -> Value:
    return index_put(x.flatten(), [positions.flatten()], source.flatten(), accumulate).reshape(x.shape)


@entry("index_add")
@along_axis
def index_add(x: Value, dim: int, positions: Value, source: Value, alpha: Any) -> Value:
    return x.at[on_axis(x, dim, positions)].add((source * alpha).astype(x.dtype))


@entry("index_copy")
@along_axis
def index_copy(x: Value, dim: int, positions: Value, source: Value) -> Value:
    return x.at[on_axis(x, dim, positions)].set(source)


@entry("index_reduce")
@along_axis
def index_reduce(x: Value, dim: int, positions: Value, source: Value, reduce: str, include_self: bool) -> Value:
    return _reduced(x, on_axis(x, dim, positions), source, reduce, include_self)


@entry("scatter.src scatter.value scatter.reduce scatter.value_reduce")
@along_axis
def scatter(x: Value, dim: int, positions: Value, source: Any, update: str = "set") -> Any:
    if is_same(positions.size, 0):
        return x
    return getattr(x.at[_key_along(dim, positions)], update)(ek.asarray(_corner(source, positions), x.dtype))


@entry("scatter_add")
def scatter_add(*args: Any, result: Result) -> Any:
    return scatter(*args, "add", result=result)


@entry("scatter_reduce.two")
@along_axis
def scatter_reduce(x: Value, dim: int, positions: Value, source: Value, reduce: str, include_self: bool) -> Value:
    if is_same(positions.size, 0):
        return x
    return _reduced(x, _key_along(dim, positions), _corner(source, positions), reduce, include_self)


def _bags(ids: Value, offsets: Value) -> Value:
    return ek.searchsorted(offsets, ek.arange(ids.shape[0]), "right") - 1


def _reduced(x: Value, key: Any, source: Value, reduce: str, include_self: bool) -> Value:
    start = x
    if not include_self:  # any of the terms will do to start an extreme
        start = x.at[key].set(source if reduce in ("amax", "amin") else int(reduce == "prod"))
    total: Value = getattr(start.at[key], _UPDATES[reduce])(source)
    if reduce != "mean":
        return total
    count = ek.maximum(ek.full(x.shape, int(include_self)).at[key].add(1), 1)
    return total / count if is_float(x) else total // count


def _put_where(x: Value, axis: int, mask: Value, values: Value, accumulate: bool) -> Value:
    """`mask` covers the axes from `axis` on. `values` has one axis in place of those, if it reaches that far."""
    rest = x.ndim - axis - mask.ndim
    values = values[(0,) * max(values.ndim - axis - 1 - rest, 0)]
    if values.ndim > rest:
        ranks = ek.where(mask, _ranks(mask), 0) * (values.shape[-rest - 1] != 1)
        values = (values.padded(0) if is_same(values.size, 0) else values)[(..., ranks, *[slice(None)] * rest)]
    return ek.where(mask[(..., *[None] * rest)] != 0, x + values if accumulate else values, x)


def _ranks(mask: Value) -> Value:
    """How many that hold come before each."""
    return (ek.cumsum(mask != 0) - 1).reshape(mask.shape)


def _is_mask(item: Any) -> bool:
    return item.dtype.name in ("bool", "uint8")


def _key(x: Value, items: Sequence[Value | None]) -> tuple[Any, ...]:
    """Negative positions count from the end."""
    lacks(any(item is not None and _is_mask(item) for item in items), "a mask is among several subscripts")
    return tuple(
        slice(None) if item is None else ek.where((item < 0) & (item >= -size), item.astype("int64") + size, item)
        for item, size in zip(items, x.shape, strict=False)
    )


def _key_along(dim: int, positions: Value) -> tuple[Value, ...]:
    rank = positions.ndim
    return tuple(positions if n == dim % rank else counting(size, n, rank) for n, size in enumerate(positions.shape))


def _corner(source: Any, positions: Value) -> Any:
    return source[tuple(slice(size) for size in positions.shape)] if is_tensor(source) else source
