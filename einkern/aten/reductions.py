"""Reductions, running ones too."""

import math
from collections.abc import Callable
from typing import Any

import einkern as ek
from einkern import Value, nn
from einkern.aten.table import Result, along_axis, axes_of, entry


def _reduction(names: str, reduce: Callable[..., Value]) -> None:
    @entry(names)
    def reduced(x: Value, dims: Any = None, keepdim: bool = False, *, result: Result) -> Value:
        return reduce(x.astype(result.dtype), axes_of(x, dims), keepdims=keepdim)


_reduction("sum sum.dim_IntList prims::sum", ek.sum)
_reduction("mean mean.dim", ek.mean)
_reduction("prod prod.dim_int", ek.prod)
_reduction("amax max", ek.max)
_reduction("amin min", ek.min)
_reduction("logsumexp", ek.logsumexp)


@entry("any any.dim any.dims")
def any_of(x: Value, dims: Any = None, keepdim: bool = False) -> Value:
    """Here alone, no dimensions mean none."""
    return ek.any(x, () if dims == [] else axes_of(x, dims), keepdims=keepdim)


@entry("count_nonzero")
def count_nonzero(x: Value, dim: int | None) -> Value:
    return ek.sum(x != 0, axes_of(x, dim))


@entry("argmax")
def argmax(x: Value, dim: int | None, keepdim: bool) -> Value:
    return ek.argmax(x, axes_of(x, dim), keepdims=keepdim)


@entry("argmin")
def argmin(x: Value, dim: int | None, keepdim: bool) -> Value:
    return ek.argmin(x, axes_of(x, dim), keepdims=keepdim)


@entry("max.dim")
def greatest(x: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    return ek.max(x, axes_of(x, dim), keepdims=keepdim), argmax(x, dim, keepdim)


@entry("min.dim")
def least(x: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    return ek.min(x, axes_of(x, dim), keepdims=keepdim), argmin(x, dim, keepdim)


@entry("var.correction")
def var(x: Value, dims: Any, correction: Any, keepdim: bool) -> Value:
    return ek.var(x, axes_of(x, dims), keepdims=keepdim, ddof=1 if correction is None else correction)


@entry("var_mean.correction")
def var_mean(x: Value, dims: Any, correction: Any, keepdim: bool) -> tuple[Value, Value]:
    return var(x, dims, correction, keepdim), ek.mean(x, axes_of(x, dims), keepdims=keepdim)


@entry("linalg_vector_norm")
def vector_norm(x: Value, order: float, dims: Any, keepdim: bool, *, result: Result) -> Value:
    sizes, axes = abs(x.astype(result.dtype)), axes_of(x, dims)
    if abs(order) == math.inf:
        return (ek.max if order > 0 else ek.min)(sizes, axes, keepdims=keepdim)
    if order == 0:
        return ek.sum(sizes != 0, axes, keepdims=keepdim)
    return ek.sum(sizes**order, axes, keepdims=keepdim) ** (1 / order)


@entry("_softmax")
def softmax(x: Value, dim: int, _half_to_float: bool, *, result: Result) -> Any:
    return nn.softmax(x.astype(result.dtype), dim)


@entry("_log_softmax")
def log_softmax(x: Value, dim: int, _half_to_float: bool, *, result: Result) -> Any:
    return nn.log_softmax(x.astype(result.dtype), dim)


@entry("cumsum")
@along_axis
def cumsum(x: Value, dim: int, *, result: Result) -> Value:
    return ek.cumsum(x.astype(result.dtype), dim)


@entry("cumprod")
@along_axis
def cumprod(x: Value, dim: int, *, result: Result) -> Value:
    return ek.cumprod(x.astype(result.dtype), dim)


@entry("logcumsumexp")
@along_axis
def logcumsumexp(x: Value, dim: int) -> Value:
    terms = ek.moveaxis(x, dim, 0).astype("float64")
    totals = ek.scan(lambda *pair: (ek.logaddexp(*pair),) * 2, ek.full(terms.shape[1:], -math.inf, "float64"), terms)[1]
    return ek.moveaxis(totals, 0, dim)


def _running_extreme(name: str, is_ahead: Callable[[Value, Value], Value]) -> None:
    @entry(name)
    @along_axis
    def running(x: Value, dim: int) -> list[Value]:
        """The last of equals wins, and a NaN wins over all but a later one."""

        def step(best: tuple[Value, Value], item: tuple[Value, Value]) -> Any:
            wins = ek.isnan(item[0]) | is_ahead(item[0], best[0])
            return (tuple(ek.where(wins, new, old) for new, old in zip(item, best, strict=True)),) * 2

        terms = ek.moveaxis(x, dim, 0)
        first = terms.padded(0)[0], ek.zeros(terms.shape[1:], "int64")
        return [ek.moveaxis(part, 0, dim) for part in ek.scan(step, first, (terms, ek.arange(terms.shape[0])))[1]]


_running_extreme("cummax", lambda new, old: new >= old)
_running_extreme("cummin", lambda new, old: new <= old)
