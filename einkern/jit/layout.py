"""What a signature knows about an array, and the memory order of results."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from einkern.ir import build, formulas
from einkern.ir.dtypes import DTYPES, DType
from einkern.ir.nodes import MAX_EXTENT, Array, Extent, Symbol

NumpyArray: TypeAlias = np.ndarray[Any, Any]
Sizes: TypeAlias = Mapping[Symbol, int]


class Layout(NamedTuple):
    """Strides count elements. They are 0 on axes of size 0 or 1, and None where they are passed at run time."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int | None, ...]
    weak: bool = False  # a Python number
    extents: tuple[Extent, ...] | None = None  # if any is dynamic; `shape` then has their typical values

    @staticmethod
    def dense(dtype: DType, shape: tuple[int, ...], order: Sequence[int] | None = None) -> Layout:
        """Without gaps, its axes in `order`, outermost first. An empty array has only the one order."""
        strides = dense_strides(shape, range(len(shape)) if order is None or 0 in shape else order)
        return Layout(dtype, shape, tuple(step if size > 1 else 0 for step, size in zip(strides, shape, strict=True)))

    @staticmethod
    def of(array: NumpyArray) -> Layout:
        return Layout.strided(DTYPES[array.dtype.name], array.shape, [step // array.itemsize for step in array.strides])

    @staticmethod
    def strided(dtype: DType, shape: tuple[int, ...], strides: Sequence[int]) -> Layout:
        """All views with gaps, repeats or reversals get one layout, so they share a kernel."""
        steps = [stride if size > 1 else 0 for stride, size in zip(strides, shape, strict=True)]
        dense = Layout.dense(dtype, shape, sorted(range(len(shape)), key=lambda axis: -steps[axis]))
        if 0 in shape or dense.strides == tuple(steps):
            return dense
        kept = [step if step == 1 or size == 1 else None for step, size in zip(steps, shape, strict=True)]
        return dense._replace(strides=tuple(kept))

    @property
    def size_in_bytes(self) -> int:
        return self.dtype.size * math.prod(self.shape)

    @property
    def order(self) -> tuple[int, ...]:
        """Its axes, outermost first. Those of size 1 go where row-major or channels-last order would have them."""
        axes = tuple(range(len(self.shape)))
        long = sorted((axis for axis in axes if self.shape[axis] > 1), key=lambda a: -(self.strides[a] or math.inf))
        for usual in (axes, (*axes[:1], *axes[2:], *axes[1:2])):
            if [axis for axis in usual if axis in long] == long:
                return usual
        return (*(axis for axis in axes if axis not in long), *long)

    @property
    def dense_byte_strides(self) -> tuple[int, ...]:
        return tuple([step * self.dtype.size for step in dense_strides(self.shape, self.order)])

    @property
    def is_row_major(self) -> bool:
        return self.order == tuple(range(len(self.shape)))

    @property
    def traced_shape(self) -> tuple[Extent, ...]:
        return self.extents or self.shape

    def with_extents(self, extents: Sequence[Extent]) -> Layout:
        """In the same order, and with the same gaps."""
        if all(isinstance(extent, int) for extent in extents):
            return self
        return self._resized(tuple(map(formulas.typical, extents)))._replace(extents=tuple(extents))

    def at(self, sizes: Sizes) -> Layout:
        return self._resized(tuple(formulas.value(e, sizes) for e in self.extents)) if self.extents else self

    def _resized(self, shape: tuple[int, ...]) -> Layout:
        return (
            Layout(self.dtype, shape, self.strides)
            if None in self.strides
            else Layout.dense(self.dtype, shape, self.order)
        )

    def as_array(self, slot: int) -> Array:
        if self.extents and None not in self.strides:
            pairs = zip(build.dense_strides(self.extents, self.order), self.extents, strict=True)
            return Array(slot, self.dtype, self.extents, tuple(0 if size == 1 else step for step, size in pairs), False)
        strides = [
            Symbol(f"stride{slot}_{axis}", (-MAX_EXTENT, MAX_EXTENT)) if step is None else step
            for axis, step in enumerate(self.strides)
        ]
        return Array(slot, self.dtype, self.traced_shape, tuple(strides), False)

    def run_time_strides(self, array: Any) -> list[int]:
        """The values of the symbols in `as_array`, for an array of this layout."""
        return [array.strides[axis] // array.itemsize for axis, step in enumerate(self.strides) if step is None]

    def __repr__(self) -> str:
        if self.weak:
            return self.dtype.kind
        text = f"{self.dtype}[{','.join(map(str, self.traced_shape))}]"
        if None in self.strides or not self.is_row_major:
            text += f" strides ({','.join('any' if step is None else str(step) for step in self.strides)})"
        return text


Layouts = tuple[Layout, ...]  # of a call's leaves, which are its signature; or of its results


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """As NumPy and PyTorch set them: unlike in the IR, an empty axis counts as 1."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return strides


def result_layout(dtype: DType, shape: tuple[Extent, ...], arguments: Sequence[Layout]) -> Layout:
    """In the order of the first argument of the same shape, or else of the first permuted one of the same rank.

    Matrices follow the first rule only: `x @ w.T` is row-major.
    """
    models = [argument for argument in arguments if argument.traced_shape == shape]
    if not models and len(shape) > 2:
        models = [argument for argument in arguments if len(argument.shape) == len(shape) and not argument.is_row_major]
    typical = tuple(map(formulas.typical, shape))
    return Layout.dense(dtype, typical, models[0].order if models else None).with_extents(shape)
