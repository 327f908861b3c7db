"""Arrays in awkward layouts, with poison in every byte round and between their elements."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Data: TypeAlias = np.ndarray[Any, Any]

POISONS = (0xFF, 0x7B)  # a NaN in every float type, then a huge number, which a comparison cannot hide
GUARD_BYTES = 512  # several vectors


class View(NamedTuple):
    name: str
    column_major: bool = False
    step: int = 1  # along the innermost axis, whose sign all axes share
    gap: int = 0  # elements after each run of an axis


DENSE = View("dense")
AWKWARD = (View("column-major", column_major=True), View("cropped", gap=1), View("reversed", step=-2, gap=1))


class Guarded:
    """`array` has `view`'s layout, is aligned to its elements and no better, and starts as `values` or as poison."""

    def __init__(self, model: Data, view: View, poison: int, filled: bool) -> None:
        size = model.itemsize
        strides = _strides(model.shape, view)
        reaches = [stride * max(length - 1, 0) * size for stride, length in zip(strides, model.shape, strict=True)]
        self._start = GUARD_BYTES + size - sum(reach for reach in reaches if reach < 0)
        self._memory = np.full(2 * (GUARD_BYTES + size) + sum(map(abs, reaches)), poison, np.uint8)
        self.array: Data = np.ndarray(model.shape, model.dtype, self._memory, self._start, [s * size for s in strides])
        if filled:
            self.array[...] = model
        self._before = self._memory.copy()

    def stray_write(self, may_change: bool) -> int | None:
        """Where a byte has changed that should not have, counted from element 0."""
        changed = self._memory != self._before
        if may_change:
            shape, strides = (*self.array.shape, self.array.itemsize), (*self.array.strides, 1)
            np.ndarray(shape, bool, changed, self._start, strides)[...] = False
        return int(changed.argmax()) - self._start if changed.any() else None


def _strides(shape: Sequence[int], view: View) -> list[int]:
    strides, stride = [0] * len(shape), view.step
    for axis in range(len(shape)) if view.column_major else reversed(range(len(shape))):
        strides[axis] = stride
        stride *= max(shape[axis], 1) + view.gap * (shape[axis] > 1)
    return strides
