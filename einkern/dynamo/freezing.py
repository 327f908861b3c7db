"""Tells one module's parameters from another's, and whether they are still what was folded."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from einkern.interop.dlpack import Memory
from einkern.interop.pytorch.memory import as_numpy
from einkern.ir.dtypes import UINT8
from einkern.jit.layout import NumpyArray

T = TypeVar("T")

_SAMPLES = 2  # of each tensor; each costs a cache miss on every call
_version = operator.attrgetter("_version")


class Folds(Generic[T]):
    """What `fold` makes of the arrays of each set of tensors, kept for as long as those live and do not change."""

    def __init__(self, fold: Callable[[list[NumpyArray]], T]) -> None:
        self._fold = fold
        self._kept: dict[tuple[int, ...], tuple[_Snapshot, T, Any]] = {}

    def __getitem__(self, tensors: Sequence[torch.Tensor]) -> T:
        key, kept = tuple(map(id, tensors)), self._kept
        if (found := kept.get(key)) and found[0].describes(tensors):
            return found[1]
        kept.pop(key, None)  # first, so that the old and the new are not in memory together
        del found
        snapshot = _Snapshot(tensors)
        folded = self._fold([np.require(as_numpy(x.detach().cpu()), requirements=["C", "A"]) for x in tensors])
        kept[key] = snapshot, folded, [weakref.ref(x, lambda _: kept.pop(key, None)) for x in tensors]
        return folded


class _Snapshot:
    """PyTorch counts the writes to a tensor, but not those through `.data` or NumPy. A few elements betray these."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._held = [tensor.detach() for tensor in tensors]  # so that no other tensor gets the same address
        places = [place for tensor in tensors if tensor.is_cpu for place in _sampled_bytes(tensor)]
        start = min(places, default=1)
        self._places = np.array(places, np.int64) - start
        self._memory = Memory(start, UINT8, (max(places, default=0) + 1 - start,), (1,), False, None).as_numpy()
        self._marks, self._samples = self._marks_of(tensors), self._memory[self._places].tobytes()

    def describes(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._marks == self._marks_of(tensors) and self._samples == self._memory[self._places].tobytes()

    def _marks_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        return [*map(_version, tensors), *map(torch.Tensor.data_ptr, tensors)]


def _sampled_bytes(tensor: torch.Tensor) -> list[int]:
    """The addresses of the bytes of some elements, evenly spaced."""
    size, steps = tensor.element_size(), tensor.stride()
    ranks = {tensor.numel() * n // _SAMPLES for n in range(_SAMPLES)} if tensor.numel() else ()
    offsets = (int(np.dot(np.unravel_index(rank, tensor.shape), steps)) for rank in ranks)
    return [tensor.data_ptr() + offset * size + byte for offset in offsets for byte in range(size)]
