"""What differs between the libraries whose arrays are on a GPU: their streams, their allocators, and their views."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from einkern.errors import DeviceError, TraceError
from einkern.interop.dlpack import borrow
from einkern.jit.layout import Layout, dense_strides
from einkern.language.operands import element_type
from einkern.language.sites import error
from einkern.runtime.cuda import pool
from einkern.runtime.cuda.arrays import LEGACY_STREAM, DeviceArray, stream_named
from einkern.runtime.cuda.driver import (
    DEFAULT_STREAM,
    Driver,
    Stream,
    current_ordinal,
    driver_for,
    failure,
    owner_of,
    primary_driver,
)
from einkern.runtime.cuda.executable import IN_GRAPHS

Maker = Callable[[Any], Any]  # a new array, on the stream and from the allocator of the one that it is given

_element = functools.cache(element_type)


class Library:
    """This class is einkern's own. Another library's array decides a call before one of these."""

    rank = 0
    is_ordered = True  # whether its arrays are ready, and are freed, in the order of the stream that it names

    def driver(self, leaf: Any) -> Driver:
        found: Driver = leaf._driver
        return found

    def stream(self, leaf: Any, driver: Driver) -> Stream:
        return DEFAULT_STREAM

    def view(self, leaf: Any, driver: Driver, stream: Stream) -> DeviceArray:
        """For a call on `stream`."""
        array: DeviceArray = leaf
        return array

    def maker(self, layout: Layout, driver: Driver) -> Maker:
        """It takes and gives views."""
        element, shape, strides = layout.dtype, layout.shape, layout.dense_byte_strides
        memory, size = pool.pool_of(driver), pool.size_class(layout.size_in_bytes)

        def make(beside: DeviceArray) -> DeviceArray:
            if beside._stream:  # which is being captured
                IN_GRAPHS.add(block := memory.new(size))
            else:
                block = memory.take(size)
            return DeviceArray(shape, strides, element, block.address, driver, beside._stream, block)

        return make

    def export(self, result: DeviceArray, model: Any) -> Any:
        """What a maker gave, as the user gets it."""
        result._stream = DEFAULT_STREAM
        return result


class _Interfaced(Library):
    """`__cuda_array_interface__` has no way to allocate."""

    rank, is_ordered = 1, False

    def driver(self, leaf: Any) -> Driver:
        address = leaf.__cuda_array_interface__["data"][0]
        return primary_driver(owner_of(address) if address else current_ordinal())

    def stream(self, leaf: Any, driver: Driver) -> Stream:
        """That of the pool, unless a graph is to have the call."""
        named = stream_named(leaf.__cuda_array_interface__.get("stream"))
        return named if driver.is_capturing(named) else DEFAULT_STREAM

    def view(self, leaf: Any, driver: Driver, stream: Stream) -> DeviceArray:
        interface = leaf.__cuda_array_interface__
        dtype, shape = np.dtype(interface["typestr"]), tuple(map(int, interface["shape"]))
        if interface.get("mask") is not None or not dtype.isnative:
            raise error(TraceError, "an array on a GPU must have no mask, and the machine's byte order")
        given = interface.get("strides") or [step * dtype.itemsize for step in dense_strides(shape, range(len(shape)))]
        (address, is_read_only), own = interface["data"], stream_named(interface.get("stream"))
        return DeviceArray(shape, tuple(map(int, given)), _element(dtype), address, driver, own, leaf, not is_read_only)


class _Producer(Library):
    """DLPack has no way to allocate, and names no stream: the producer makes ours wait."""

    rank, is_ordered = 1, False

    def driver(self, leaf: Any) -> Driver:
        return primary_driver(int(leaf.__dlpack_device__()[1]))

    def view(self, leaf: Any, driver: Driver, stream: Stream) -> DeviceArray:
        with driver.current():
            address, element, shape, steps, writable, owner = borrow(leaf, stream=stream or LEGACY_STREAM)
        if not writable and (interface := getattr(leaf, "__cuda_array_interface__", None)):
            writable = not interface["data"][1]  # an older capsule cannot say
        strides = tuple([step * element.size for step in steps])
        return DeviceArray(shape, strides, element, address, driver, stream, owner, writable)

    def export(self, result: DeviceArray, model: Any) -> Any:
        library = model.__array_namespace__() if hasattr(model, "__array_namespace__") else None
        return library.from_dlpack(result) if library and hasattr(library, "from_dlpack") else result


class _Allocating(Library):
    """The owner of each view is one of its arrays."""

    def export(self, result: DeviceArray, model: Any) -> Any:
        return result._owner


class _CuPy(_Allocating):
    rank = 2

    def driver(self, leaf: Any) -> Driver:
        return primary_driver(leaf.data.device_id)

    def stream(self, leaf: Any, driver: Driver) -> Stream:
        return stream_named(sys.modules["cupy"].cuda.get_current_stream(driver.ordinal).ptr)

    def view(self, leaf: Any, driver: Driver, stream: Stream) -> DeviceArray:
        own = self.stream(leaf, driver)
        return DeviceArray(leaf.shape, leaf.strides, _element(leaf.dtype), leaf.data.ptr, driver, own, leaf)

    def maker(self, layout: Layout, driver: Driver) -> Maker:
        cupy, element, shape, strides = sys.modules["cupy"], layout.dtype, layout.shape, layout.dense_byte_strides
        size, dtype = layout.size_in_bytes, element.numpy

        def make(beside: DeviceArray) -> DeviceArray:
            with cupy.cuda.Device(driver.ordinal):
                memory = cupy.cuda.alloc(size)
            owner = cupy.ndarray(shape, dtype, memory, strides)
            return DeviceArray(shape, strides, element, memory.ptr, driver, beside._stream, owner)

        return make


class _PyCuda(_Allocating):
    """It runs in the context that the caller has made current."""

    rank = 3

    def driver(self, leaf: Any) -> Driver:
        context = sys.modules["pycuda.driver"].Context.get_current()
        if context is None:
            raise DeviceError("a GPUArray needs its PyCUDA context to be current on this thread; call `context.push()`")
        return driver_for(context.handle, context)

    def view(self, leaf: Any, driver: Driver, stream: Stream) -> DeviceArray:
        address = int(leaf.gpudata or 0)
        return DeviceArray(leaf.shape, leaf.strides, _element(leaf.dtype), address, driver, DEFAULT_STREAM, leaf)

    def maker(self, layout: Layout, driver: Driver) -> Maker:
        new, cuda = sys.modules["pycuda.gpuarray"].GPUArray, sys.modules["pycuda.driver"]
        strides = layout.dense_byte_strides

        def make(beside: Any) -> DeviceArray:
            allocator = getattr(beside._owner, "allocator", cuda.mem_alloc)
            try:
                owner = new(layout.shape, layout.dtype.numpy, allocator, strides=strides)
            except cuda.Error as problem:
                raise failure("to allocate a result", str(problem)) from None
            return self.view(owner, driver, DEFAULT_STREAM)

        return make


OWN, INTERFACED, PRODUCER = Library(), _Interfaced(), _Producer()
_BY_PACKAGE = {"cupy": _CuPy(), "pycuda": _PyCuda()}


def library_of(leaf: Any) -> Library:
    if isinstance(leaf, DeviceArray):
        return OWN
    packages = (kind.__module__.partition(".")[0] for kind in type(leaf).__mro__)
    known = next(filter(None, map(_BY_PACKAGE.get, packages)), None)
    return known or (PRODUCER if hasattr(type(leaf), "__dlpack__") else INTERFACED)


def view_of(leaf: Any) -> DeviceArray:
    """On its own stream."""
    library = library_of(leaf)
    driver = library.driver(leaf)
    return library.view(leaf, driver, library.stream(leaf, driver))
