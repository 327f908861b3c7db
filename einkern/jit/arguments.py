"""What may be an argument, and what it must become before compiled code can read it."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from einkern.errors import ShapeError, TraceError
from einkern.ir.dtypes import BOOL, FLOAT64, INT64, DType
from einkern.ir.nodes import MAX_EXTENT
from einkern.jit import hooks
from einkern.jit.layout import Layout, NumpyArray
from einkern.language import Value
from einkern.language.operands import element_type
from einkern.language.sites import error
from einkern.language.tree import map_leaves

Item: TypeAlias = NumpyArray | float | int | bool  # what any launcher takes
Leaves: TypeAlias = tuple[Any, ...]
Launch: TypeAlias = Callable[[Leaves], Any]  # it skips None among the leaves

_NUMBER_DTYPES: dict[type, DType] = {bool: BOOL, int: INT64, float: FLOAT64}
_ON_THE_HOST = (np.ndarray, np.generic, int, float)
_CUDA_DEVICES = (2, 13)  # in DLPack's numbering: a GPU's own memory, and managed memory
GPU_RANK = 2


@dataclass(frozen=True)
class Spec:
    """Stands for a C-contiguous array in `op.compile`."""

    shape: tuple[int, ...]
    dtype: DType
    named: tuple[tuple[int, str], ...] = ()  # the axes that are dynamic; in `shape` they have a size to stand in


def spec(shape: int | str | Iterable[int | str], dtype: Any = "float32") -> Spec:
    """An array's shape and dtype without its data, for `op.compile`. A dynamic extent may be a name."""
    given = list(shape) if isinstance(shape, Iterable) and not isinstance(shape, str) else [shape]
    try:
        sizes = tuple(_stand_in(size) if isinstance(size, str) else operator.index(size) for size in given)
    except TypeError:
        raise error(ShapeError, f"the shape of a spec is made of integers and names, and {shape!r} is not") from None
    if not all(0 <= size <= MAX_EXTENT for size in sizes):
        raise error(ShapeError, f"no array has the shape {sizes}")
    return Spec(sizes, element_type(dtype), tuple((n, size) for n, size in enumerate(given) if isinstance(size, str)))


def _stand_in(name: str) -> int:
    """The same size for the same name, and an unlikely one for any other axis."""
    if not name.isidentifier():
        raise TypeError
    return 1001 + 2 * (zlib.crc32(name.encode()) % 1499)


def admit(leaf: Any) -> Item:
    """A Python number, or a plain ndarray that is aligned and in native byte order. Only then is it a copy."""
    if not isinstance(leaf, np.generic):
        for kind in _NUMBER_DTYPES:
            if isinstance(leaf, kind):
                number: float = kind(leaf)
                if kind is int and not INT64.limits[0] <= number <= INT64.limits[1]:
                    raise error(TraceError, "a Python int is passed as an int64, and this one does not fit")
                return number
    array = view_as_numpy(leaf)
    return array if is_addressable(array) else array.astype(array.dtype.newbyteorder("="))


def view_as_numpy(leaf: Any) -> NumpyArray:
    """It never copies, so it serves for outputs too."""
    array = adapter_of(leaf).view(leaf)
    element_type(array.dtype)
    return array


def is_addressable(array: NumpyArray) -> bool:
    return array.flags.aligned and array.dtype.isnative


def layout_of(leaf: Any) -> Layout:
    return Layout.dense(leaf.dtype, leaf.shape) if isinstance(leaf, Spec) else adapter_of(leaf).layout(leaf)


class Adapter:
    """How ops take one library's arrays. This class is NumPy's adapter, and all that host memory needs is a `view`."""

    rank = 0  # of the adapters in one call, the highest runs it and makes the results

    def view(self, leaf: Any) -> NumpyArray:
        """The same memory."""
        if type(leaf) is not np.ndarray and (objection := _objection_to(leaf)):
            raise error(TraceError, objection)
        return np.asarray(leaf if isinstance(leaf, np.ndarray | np.generic) else memoryview(leaf))

    def read(self, leaf: Any) -> NumpyArray | None:
        """Its values on the host, copied if need be. None if it only stands for values, as under a transform."""
        return np.asarray(admit(leaf))

    def wrap(self, result: NumpyArray, model: Any) -> Any:
        """A result as an array of this kind, such as the argument `model`."""
        return result

    def wrap_all(self, results: Any, leaves: Leaves) -> Any:
        if self is NUMPY:
            return results
        model = next(leaf for leaf in leaves if adapter_of(leaf) is self)
        return map_leaves(lambda result: self.wrap(result, model), results)

    def layout(self, leaf: Any) -> Layout:
        item = admit(leaf)
        if isinstance(item, np.ndarray):
            return Layout.of(item)
        return Layout(_NUMBER_DTYPES[type(item)], (), (), weak=True)

    def bind(self, flat: Any, leaves: Leaves, out: Any) -> Launch | None:
        """The launch of a `FlatOp`, for arrays that need more than a view. It takes the leaves, then those of `out`."""
        return None


NUMPY = Adapter()


class ByType:
    """A launch that looks at each call's arrays itself, and so serves all that have the same types."""


def adapter_of(leaf: Any) -> Adapter:
    kind: type = type(leaf)
    adapter = _adapter_for(kind)
    is_elsewhere = adapter.rank < GPU_RANK and not isinstance(leaf, _ON_THE_HOST) and is_on_gpu(leaf)
    return hooks.gpu_adapter() if is_elsewhere else adapter


def is_on_gpu(leaf: Any) -> bool:
    if hasattr(type(leaf), "__dlpack_device__"):
        return leaf.__dlpack_device__()[0] in _CUDA_DEVICES
    return hasattr(type(leaf), "__cuda_array_interface__") or hasattr(leaf, "__cuda_array_interface__")


def adapter_among(leaves: Iterable[Any]) -> Adapter:
    samples = {type(leaf): leaf for leaf in leaves}
    return max(map(adapter_of, samples.values()), key=operator.attrgetter("rank"), default=NUMPY)


@functools.lru_cache
def _adapter_for(kind: type) -> Adapter:
    return (not issubclass(kind, np.ndarray | np.generic) and hooks.adapter_for(kind)) or NUMPY


def as_output(leaf: Any, name: str) -> NumpyArray:
    if isinstance(leaf, int | float | np.generic):
        raise error(TraceError, f"`out` of {name} holds a number, which cannot be written; use an array of shape ()")
    array = leaf if type(leaf) is np.ndarray else view_as_numpy(leaf)
    if not array.flags.writeable:
        raise error(ShapeError, f"`out` of {name} holds a read-only array")
    return array


def _objection_to(leaf: Any) -> str | None:
    if "numpy.ma" in sys.modules and isinstance(leaf, np.ma.MaskedArray):
        return "an op would ignore the mask of a masked array; pass `array.filled(value)`"
    if isinstance(leaf, np.ndarray | np.generic):
        return None
    if isinstance(leaf, Value):
        return "a symbolic value has escaped from the op that made it; return it from that op to get an array"
    if isinstance(leaf, Spec):
        return "a spec has no data, so it can go to `op.compile` only"
    with contextlib.suppress(TypeError), memoryview(leaf):
        return None
    kind = f"{type(leaf).__module__}.{type(leaf).__qualname__}".removeprefix("builtins.")
    if hasattr(leaf, "__array__"):
        return f"{kind} shares its memory neither by DLPack nor as a buffer; convert it with `numpy.asarray`"
    return (
        f"an argument is an array, a number, None, or a list, tuple or dict of them, and not {kind}; to pass a"
        " compile-time constant, make its parameter keyword-only or name it in `static=`"
    )
