"""Which device and stream a call's arrays mean, views of them, and results of their kind."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from einkern.errors import DeviceError, TraceError
from einkern.interop.dlpack import borrow
from einkern.jit.layout import Layout, dense_strides
from einkern.language.operands import element_type
from einkern.language.sites import error
from einkern.runtime.cuda import arrays, bindings
from einkern.runtime.cuda.arrays import LEGACY_STREAM, DeviceArray, stream_named
from einkern.runtime.cuda.driver import DEFAULT_STREAM, Driver, Stream


@dataclass(frozen=True)
class Place:
    """Where a call runs. `model` is the array that decided it, and that its results are like."""

    driver: Driver
    stream: Stream
    model: Any

    @staticmethod
    def of(leaves: Sequence[Any]) -> "Place":
        """Another library's array decides before einkern's own, which has no notion of a current stream."""
        model = min(leaves, key=lambda leaf: (not _is_pycuda(leaf), isinstance(leaf, DeviceArray)))
        driver = _driver_of(model)
        return Place(driver, _stream_of(model, driver), model)

    def view(self, leaf: Any) -> DeviceArray:
        driver = self.driver if leaf is self.model else _driver_of(leaf)
        if driver.ordinal != self.driver.ordinal:
            devices = f"cuda:{self.driver.ordinal} and cuda:{driver.ordinal}"
            raise error(DeviceError, f"the arrays are on {devices}; move them to one with `ek.to_device`")
        if driver.context != self.driver.context:
            raise error(
                DeviceError,
                "a GPUArray and another kind of array are in different CUDA contexts;"
                " make PyCUDA use the shared one with `import pycuda.autoprimaryctx`",
            )
        if isinstance(leaf, DeviceArray):
            return leaf
        array = self._from_dlpack(leaf) if _has_dlpack(leaf) else self._from_interface(leaf)
        if any(number % array.itemsize for number in (array._address, *array.strides)):
            raise error(DeviceError, f"a GPU cannot address {array}, whose elements are misaligned; pass a copy")
        return array

    def empty(self, layout: Layout) -> DeviceArray:
        """The driver is current."""
        element, shape, strides = layout.dtype, layout.shape, layout.dense_byte_strides
        if not _is_pycuda(self.model):
            return arrays.empty(element, shape, strides, self.driver, self.stream)
        from einkern.runtime.cuda.pycuda import empty_gpuarray

        owner = empty_gpuarray(shape, element.numpy, strides, self.model.allocator)
        return DeviceArray(shape, strides, element, int(owner.gpudata or 0), self.driver, self.stream, owner)

    def export(self, result: DeviceArray) -> Any:
        """What came from `empty`, as the model's kind of array if that kind can take it."""
        model = self.model
        if isinstance(model, DeviceArray):
            return result
        if _is_pycuda(model):
            return result._owner
        library = model.__array_namespace__() if hasattr(model, "__array_namespace__") else _library_of(model)
        return library.from_dlpack(result) if hasattr(library, "from_dlpack") else result

    def _from_dlpack(self, leaf: Any) -> DeviceArray:
        with self.driver.current():  # PyTorch exports only from the current device
            address, element, shape, steps, writable, owner = borrow(leaf, stream=self.stream or LEGACY_STREAM)
        if not writable and hasattr(type(leaf), "__cuda_array_interface__"):  # an older capsule cannot say
            writable = not leaf.__cuda_array_interface__["data"][1]
        strides = tuple([step * element.size for step in steps])
        return DeviceArray(shape, strides, element, address, self.driver, self.stream, owner, writable)

    def _from_interface(self, leaf: Any) -> DeviceArray:
        interface = _interface_of(leaf)
        dtype, shape = np.dtype(interface["typestr"]), tuple(map(int, interface["shape"]))
        if interface.get("mask") is not None or not dtype.isnative:
            raise error(TraceError, "an array on a GPU must have no mask, and the machine's byte order")
        strides = interface.get("strides") or [
            step * dtype.itemsize for step in dense_strides(shape, range(len(shape)))
        ]
        (address, is_read_only), stream = interface["data"], stream_named(interface.get("stream"))
        element = element_type(dtype)
        return DeviceArray(
            shape, tuple(map(int, strides)), element, address, self.driver, stream, leaf, not is_read_only
        )


def _is_pycuda(leaf: Any) -> bool:
    gpuarray = sys.modules.get("pycuda.gpuarray")
    return gpuarray is not None and isinstance(leaf, gpuarray.GPUArray)


def _has_dlpack(leaf: Any) -> bool:
    return hasattr(type(leaf), "__dlpack__") and not _is_pycuda(leaf)


def _interface_of(leaf: Any) -> Any:
    if _is_pycuda(leaf):  # whose own cannot describe an empty array, or bfloat16
        return {
            "typestr": leaf.dtype,
            "shape": leaf.shape,
            "strides": leaf.strides,
            "data": (int(leaf.gpudata or 0), False),
        }
    return leaf.__cuda_array_interface__


def _library_of(leaf: Any) -> Any:
    """PyTorch or CuPy, if its type derives from one of theirs."""
    packages = {kind.__module__.partition(".")[0] for kind in type(leaf).__mro__}
    return next((sys.modules[name] for name in ("torch", "cupy") if name in packages), None)


def _driver_of(leaf: Any) -> Driver:
    if isinstance(leaf, DeviceArray):
        return leaf._driver
    if _is_pycuda(leaf):
        from einkern.runtime.cuda.pycuda import current_driver

        return current_driver()
    if _has_dlpack(leaf):
        return bindings.primary_driver(int(leaf.__dlpack_device__()[1]))
    address = _interface_of(leaf)["data"][0]
    return bindings.primary_driver(bindings.owner_of(address) if address else bindings.current_ordinal())


def _stream_of(leaf: Any, driver: Driver) -> Stream:
    if isinstance(leaf, DeviceArray):
        return leaf._stream
    if library := _library_of(leaf):
        if library.__name__ == "torch":
            return stream_named(library.cuda.current_stream(driver.ordinal).cuda_stream)
        return stream_named(library.cuda.get_current_stream(driver.ordinal).ptr)
    return DEFAULT_STREAM if _has_dlpack(leaf) else stream_named(_interface_of(leaf).get("stream"))
