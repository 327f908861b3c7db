"""The driver through PyCUDA, in the context that the caller has made current, on its default stream."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import pycuda.driver as cuda
from pycuda.gpuarray import GPUArray

from einkern.errors import DeviceError
from einkern.runtime.cuda.driver import Bytes, Driver, Stream, failure
from einkern.runtime.lock import LOCK

_drivers: dict[int, Driver] = {}


def current_driver() -> Driver:
    context = cuda.Context.get_current()
    if context is None:
        raise DeviceError("a GPUArray needs its PyCUDA context to be current on this thread; call `context.push()`")
    with LOCK:
        if context.handle not in _drivers:
            _drivers[context.handle] = _PyCuda(context)
        return _drivers[context.handle]


def empty_gpuarray(shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...], allocator: Any) -> Any:
    with _translating("to allocate a result"):
        return GPUArray(shape, dtype, allocator, strides=strides)


@contextmanager
def _translating(doing: str) -> Iterator[None]:
    try:
        yield
    except cuda.Error as problem:
        raise failure(doing, str(problem)) from None


class _PyCuda(Driver):
    def __init__(self, context: Any) -> None:
        with _translating("to open the PyCUDA context"):
            device = context.get_device()
            major, minor = device.compute_capability()
            self.ordinal = next(n for n in range(cuda.Device.count()) if cuda.Device(n) == device)
        self.capability, self.context = 10 * major + minor, context.handle
        self._kept = context  # so that no later context gets its handle
        self._allocations: dict[int, Any] = {}

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def allocate(self, size: int) -> int:
        with _translating(f"to allocate {size:,} bytes"):
            allocation = cuda.mem_alloc(size)
        self._allocations[int(allocation)] = allocation
        return int(allocation)

    def free(self, address: int) -> None:
        self._allocations.pop(address).free()

    def upload(self, address: int, data: Bytes, stream: Stream) -> None:
        with _translating("to copy to the GPU"):
            cuda.memcpy_htod(address, data)

    def download(self, data: Bytes, address: int, stream: Stream) -> None:
        with _translating("to copy from the GPU"):
            cuda.memcpy_dtoh(data, address)

    def copy(self, address: int, source: int, size: int, stream: Stream) -> None:
        with _translating("to copy an array"):
            cuda.memcpy_dtod(address, source, size)

    def load(self, cubin: bytes, names: Sequence[str]) -> list[Any]:
        with _translating("to load kernels"):
            module = cuda.module_from_buffer(cubin)
            return [(module, module.get_function(name)) for name in names]

    def launch(self, function: Any, blocks: int, threads: int, parameters: bytes, stream: Stream) -> None:
        with _translating("to launch a kernel"):
            function[1].prepare(f"{len(parameters)}s").prepared_call((blocks, 1), (threads, 1, 1), parameters)

    def order(self, earlier: Stream, later: Stream) -> None:
        raise DeviceError("PyCUDA cannot wait for another library's stream; use that library's default stream")
