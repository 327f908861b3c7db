"""Streams and graphs through the driver, and small libraries that treat memory as CuPy and JAX do."""

import contextlib
import math
import sys
import types

import numpy as np
from cuda.bindings import driver as cuda

import einkern as ek
from einkern.runtime.cuda.arrays import DeviceArray
from einkern.runtime.cuda.driver import primary_driver


def call(name, *arguments):
    """In the primary context, and under the rules of any capture."""
    cuda.cuCtxPushCurrent(primary_driver(0).context)
    status, *results = getattr(cuda, name)(*arguments)
    cuda.cuCtxPopCurrent()
    assert not status, f"{name}: {cuda.cuGetErrorString(status)[1]}"
    return results[0] if results else None


def new_stream():
    return int(call("cuStreamCreate", int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)))


@contextlib.contextmanager
def capturing(stream):
    """Gives a function that replays the graph."""
    ready = []
    call("cuStreamBeginCapture", stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    try:
        yield lambda: call("cuGraphLaunch", ready[0], stream)
    finally:
        graph = call("cuStreamEndCapture", stream)
    ready.append(call("cuGraphInstantiate", graph, 0))


def write(address, values, stream):
    call("cuMemcpyHtoDAsync", address, values.ctypes.data, values.nbytes, stream)


class Unordered:
    """An array that speaks only DLPack, whose library reuses its memory the moment that it is dropped."""

    def __init__(self, standin, values):
        self.standin, self.like = standin, ek.to_device(values, "cuda")
        self.address = int(call("cuMemAlloc", values.nbytes))
        write(self.address, values, 0)
        call("cuStreamSynchronize", 0)

    def __del__(self):
        self.standin.poison(self.address, self.like.size * self.like.itemsize)

    def __dlpack_device__(self):
        return self.like.__dlpack_device__()

    @property
    def __cuda_array_interface__(self):
        raise AttributeError("as JAX's does for bfloat16")

    def __dlpack__(self, stream=None):
        like = self.like
        return DeviceArray(like.shape, like.strides, like._element, self.address, like._driver, 0, self).__dlpack__()


def install_cupy(standin, monkeypatch):
    """Its allocator keeps memory for each stream, and poisons what is freed in the order of that stream."""
    cupy = types.ModuleType("cupy")
    cupy.stream, cupy.in_use = types.SimpleNamespace(ptr=0), set()

    class Memory:
        device_id = 0

        def __init__(self, size):
            with primary_driver(0).current():
                self.ptr, self.size, self.stream = int(call("cuMemAlloc", max(size, 1))), size, cupy.stream.ptr
            cupy.in_use.add(self.ptr)

        def __del__(self):
            cupy.in_use.discard(self.ptr)
            standin.poison(self.ptr, self.size, after=self.stream)

    class ndarray:
        __module__ = "cupy"

        def __init__(self, shape, dtype, memptr, strides):
            self.shape, self.dtype, self.data, self.strides = shape, dtype, memptr, strides

        def __dlpack_device__(self):
            return 2, 0

        def set(self, values):
            write(self.data.ptr, values, cupy.stream.ptr)
            return self

    def asarray(values):
        memory = Memory(math.prod(values.shape) * values.itemsize)
        return ndarray(values.shape, values.dtype, memory, values.strides).set(np.ascontiguousarray(values))

    cupy.ndarray, cupy.asarray = ndarray, asarray
    cupy.cuda = types.SimpleNamespace(
        alloc=Memory, get_current_stream=lambda _: cupy.stream, Device=contextlib.nullcontext
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return cupy
