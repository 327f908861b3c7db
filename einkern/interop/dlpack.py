"""Arrays that offer DLPack, such as JAX's, read in place."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from einkern.errors import DeviceError, TraceError
from einkern.ir.dtypes import DType
from einkern.jit.arguments import Adapter
from einkern.jit.layout import NumpyArray, dense_strides
from einkern.language.operands import element_type
from einkern.language.sites import error
from einkern.runtime import records
from einkern.runtime.native import open_capsule, view_at

_HOST_DEVICES = (1, 3, 11)  # the CPU, and memory that CUDA or ROCm has pinned
_TYPE_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6
_READ_ONLY_OR_COPIED = 3


class _Versioned(ctypes.Structure):
    """DLPack's `DLManagedTensorVersioned`. The older structure begins with the tensor."""

    _fields_ = (("header", ctypes.c_void_p * 3), ("flags", ctypes.c_uint64), ("tensor", records.Tensor))


class Memory(NamedTuple):
    """Elements that stay where they are for as long as `owner` lives. Strides count elements."""

    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    writable: bool
    owner: object

    def as_numpy(self) -> NumpyArray:
        """For memory on the host."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype.numpy)
        size, strides = self.dtype.size, tuple([step * self.dtype.size for step in self.strides])
        array: NumpyArray = view_at(self.address, size, self.shape, strides, self.writable, self.owner)
        return array.view(self.dtype.numpy)


def borrow(producer: Any, **options: Any) -> Memory:
    """The capsule stays unconsumed, so dropping it gives the memory back. `options` go to `__dlpack__`."""
    try:
        capsule = producer.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        capsule = producer.__dlpack__(**options)
    try:
        versioned = ctypes.cast(open_capsule(capsule, b"dltensor_versioned"), ctypes.POINTER(_Versioned)).contents
        tensor, writable = versioned.tensor, not versioned.flags & _READ_ONLY_OR_COPIED
    except ValueError:  # the older capsule cannot say whether it may be written
        tensor, writable = ctypes.cast(open_capsule(capsule, b"dltensor"), ctypes.POINTER(records.Tensor))[0], False
    shape = tuple(tensor.shape[: tensor.rank])
    strides = tensor.strides[: tensor.rank] if tensor.strides else dense_strides(shape, range(tensor.rank))
    return Memory((tensor.data or 0) + tensor.byte_offset, _dtype_of(tensor), shape, tuple(strides), writable, capsule)


def _dtype_of(tensor: records.Tensor) -> DType:
    if tensor.lanes != 1 or tensor.code not in (*_TYPE_FAMILIES, _BOOL):
        raise error(TraceError, f"DLPack's type code {tensor.code}, with {tensor.lanes} lanes, is not supported")
    return element_type("bool" if tensor.code == _BOOL else f"{_TYPE_FAMILIES[tensor.code]}{tensor.bits}")


class _Producers(Adapter):
    """Results go back through the array API where the library has it, and are NumPy arrays where not."""

    rank = 1

    def view(self, leaf: Any) -> NumpyArray:
        if not hasattr(leaf, "__dlpack_device__"):
            raise error(TraceError, f"this {type(leaf).__name__} has no data; other libraries cannot trace an op")
        if (device := leaf.__dlpack_device__()[0]) not in _HOST_DEVICES:
            raise error(DeviceError, f"this {type(leaf).__name__} is not in the CPU's memory, but on {device!r}")
        return borrow(leaf).as_numpy()

    def wrap(self, result: NumpyArray, model: Any) -> Any:
        if not hasattr(model, "__array_namespace__"):
            return result
        library = model.__array_namespace__()
        return library.asarray(result) if result.dtype.name == "bfloat16" else library.from_dlpack(result)


PRODUCERS = _Producers()
