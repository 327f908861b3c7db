"""Sorting, selecting by rank, and searching."""

import math
from typing import Any

import einkern as ek
from einkern import Value
from einkern.aten.folding import is_same
from einkern.aten.table import Result, along_axis, entry, is_tensor, on_axis, promoted


@entry("sort")
@along_axis
def sort(x: Value, dim: int, descending: bool) -> tuple[Value, Value]:
    return ek.top_k(x, x.shape[dim], dim, descending)


@entry("sort.stable")
def stable_sort(x: Value, _stable: bool, dim: int, descending: bool, *, result: Any) -> Any:
    return sort(x, dim, descending, result=result)


@entry("topk")
@along_axis
def topk(x: Value, k: Any, dim: int, largest: bool, _sorted: bool) -> tuple[Value, Value]:
    return ek.top_k(x, k, dim, largest)


@entry("kthvalue")
@along_axis
def kthvalue(x: Value, k: Any, dim: int, keepdim: bool) -> list[Value]:
    key = on_axis(x, dim, slice(k - 1, k) if keepdim else k - 1)
    return [part[key] for part in ek.top_k(x, k, dim, largest=False)]


def _median(name: str, skips_nan: bool) -> None:
    @entry(f"{name}.dim")
    @along_axis
    def along(x: Value, dim: int, keepdim: bool) -> list[Value]:
        """The lower of two in the middle. NaNs sort last."""
        numbers = ek.sum(~ek.isnan(x), dim, keepdims=True)
        rank = ek.maximum(numbers - 1, 0) // 2
        rank = rank if skips_nan else ek.where(numbers < x.shape[dim], numbers, rank)
        parts = (ek.take_along_axis(part, rank, dim) for part in ek.top_k(x, x.shape[dim], dim, largest=False))
        return [part if keepdim else part.squeeze(dim) for part in parts]

    entry(name)(lambda x: math.nan if is_same(x.size, 0) else along(x.flatten(), 0, False, result=None)[0])


_median("median", skips_nan=False)
_median("nanmedian", skips_nan=True)


@entry("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(table: Value, x: Any, _int32: bool, right: bool, side: str | None, sorter: Value | None) -> Value:
    table, x = promoted(table if sorter is None else ek.take_along_axis(table, sorter), x)
    rows = ek.indices(table.ndim - 1)
    found = ek.searchsorted(table[rows], x[rows] if is_tensor(x) else x, side or ("right" if right else "left"))
    return ek.tensor(rows, found)


@entry("bucketize.Tensor bucketize.Scalar")
def bucketize(x: Any, boundaries: Value, int32: bool, right: bool) -> Value:
    return searchsorted(boundaries, x, int32, right, None, None)


@entry("nonzero")
def nonzero(x: Value, *, result: Result) -> Any:
    return nonzero_static(x, result.shape[0], 0)


@entry("nonzero_static")
def nonzero_static(x: Value, size: Any, fill: int) -> Any:
    return ek.stack(ek.nonzero(x, size=size, fill_value=fill), 1) if x.ndim else 0


@entry("repeat_interleave.Tensor")
def repeat_interleave(counts: Value, _size: Any, *, result: Result) -> Value:
    return ek.searchsorted(ek.cumsum(counts), ek.arange(result.shape[0]), "right")
