"""New tensors. What PyTorch leaves uninitialised is zeros."""

import math
from collections.abc import Sequence
from typing import Any

import torch

import einkern as ek
from einkern import Value
from einkern.aten.table import Result, entry

_BITS = 24  # of one draw


@entry("empty.memory_format empty_strided empty_permuted empty_like new_empty new_empty_strided _efficientzerotensor")
def empty(*_: Any) -> int:
    return 0


@entry("full full_like fill.Scalar fill.Tensor scalar_tensor")
def full(*args: Any) -> Any:
    return args[-1]


@entry("arange.start_step")
def arange(start: Any, _end: Any, step: Any, *, result: Result) -> Value:
    if not result.dtype.is_floating_point:
        start, step = ek.asarray(start, "int64"), ek.asarray(step, "int64")
    return iota(result.shape[0], start, step)


@entry("prims::iota")
def iota(length: Any, start: Any, step: Any) -> Value:
    place = ek.index("i", length)  # as an index, it stays a float64 until it is given a type
    return ek.tensor(place, start + place * step)


@entry("tril_indices")
def tril_indices(rows: Any, columns: Any, offset: Any, *, result: Result) -> Value:
    return ek.stack(ek.nonzero(ek.arange(columns) - ek.arange(rows)[:, None] <= offset, size=result.shape[1]))


@entry("triu_indices")
def triu_indices(rows: Any, columns: Any, offset: Any, *, result: Result) -> Value:
    return ek.stack(ek.nonzero(ek.arange(columns) - ek.arange(rows)[:, None] >= offset, size=result.shape[1]))


@entry("einkern::uniform")
def uniform(seed: Value, shape: Sequence[Any], *, result: Result) -> Value:
    """In [0, 1), on a grid that its type holds exactly, so that nothing rounds up to 1."""
    place = ek.arange(math.prod(shape)).reshape(shape)
    draw = ek.random(seed, place)
    if result.dtype is torch.float64:
        return draw.astype("float64") + ek.random(seed, ~place).astype("float64") * 2.0**-_BITS
    steps = 2 / torch.finfo(result.dtype).eps
    return draw if result.dtype is torch.float32 else ek.floor(draw * steps) / steps
