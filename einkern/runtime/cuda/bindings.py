"""The driver through cuda-bindings, in a device's primary context, which PyTorch, CuPy, JAX and Numba use too."""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from einkern.errors import DeviceError
from einkern.runtime.cuda.driver import Bytes, Driver, Stream, failure
from einkern.runtime.lock import LOCK

_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # the keys of cuLaunchKernel's `extra`
_drivers: dict[int, Driver] = {}


def primary_driver(ordinal: int) -> Driver:
    if ordinal not in _drivers:
        with LOCK:
            if ordinal not in _drivers:
                _drivers[ordinal] = _Bindings(ordinal)
    return _drivers[ordinal]


def current_ordinal() -> int:
    """The device of this thread's context, or else the first."""
    status, device = _api().cuCtxGetDevice()
    return 0 if status else int(device)


def owner_of(address: int) -> int:
    """The device that this memory is on."""
    cuda = _api()
    status, ordinal = cuda.cuPointerGetAttribute(cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    if status:
        raise DeviceError(f"an array claims to be on a GPU, but CUDA knows no memory at {address:#x}; was it freed?")
    return int(ordinal)


@functools.cache
def _api() -> Any:
    try:
        from cuda.bindings import driver as cuda
    except ImportError:
        raise DeviceError("arrays on a GPU need cuda-bindings; install einkern's `cuda` extra") from None
    try:
        (status,) = cuda.cuInit(0)
    except (RuntimeError, OSError) as problem:
        raise DeviceError(
            f"there is no CUDA driver here ({problem}); install NVIDIA's, or pass NumPy arrays to run on the CPU"
        ) from None
    if status:
        raise failure("to start", _describe(cuda, status))
    return cuda


def _describe(cuda: Any, status: Any) -> str:
    return str((cuda.cuGetErrorString(status)[1] or status.name.encode()).decode())


def _check(doing: str, outcome: tuple[Any, ...]) -> Any:
    if outcome[0]:
        raise failure(doing, _describe(_api(), outcome[0]))
    return outcome[-1]


class _Bindings(Driver):
    def __init__(self, ordinal: int) -> None:
        self._cuda = cuda = _api()
        doing = f"to open cuda:{ordinal}"
        device = _check(doing, cuda.cuDeviceGet(ordinal))
        major, minor = (
            _check(doing, cuda.cuDeviceGetAttribute(attribute, device))
            for attribute in (
                cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.ordinal, self.capability = ordinal, 10 * major + minor
        self.context = int(_check(doing, cuda.cuDevicePrimaryCtxRetain(device)))

    @contextmanager
    def current(self) -> Iterator[None]:
        _check("to enter its context", self._cuda.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            self._cuda.cuCtxPopCurrent()

    def allocate(self, size: int) -> int:
        return int(_check(f"to allocate {size:,} bytes", self._cuda.cuMemAlloc(size)))

    def free(self, address: int) -> None:
        _check("to free memory", self._cuda.cuMemFree(address))

    def upload(self, address: int, data: Bytes, stream: Stream) -> None:
        # From ordinary host memory, the driver takes its own copy before it returns.
        _check("to copy to the GPU", self._cuda.cuMemcpyHtoDAsync(address, data.ctypes.data, data.size, stream))

    def download(self, data: Bytes, address: int, stream: Stream) -> None:
        _check("to copy from the GPU", self._cuda.cuMemcpyDtoHAsync(data.ctypes.data, address, data.size, stream))
        _check("to copy from the GPU", self._cuda.cuStreamSynchronize(stream))

    def copy(self, address: int, source: int, size: int, stream: Stream) -> None:
        _check("to copy an array", self._cuda.cuMemcpyDtoDAsync(address, source, size, stream))

    def load(self, cubin: bytes, names: Sequence[str]) -> list[Any]:
        module = _check("to load kernels", self._cuda.cuModuleLoadData(cubin))
        return [_check(f"to load {name}", self._cuda.cuModuleGetFunction(module, name.encode())) for name in names]

    def launch(self, function: Any, blocks: int, threads: int, parameters: bytes, stream: Stream) -> None:
        packed, size = ctypes.create_string_buffer(parameters), ctypes.c_size_t(len(parameters))
        extra = (ctypes.c_void_p * 5)(
            _BUFFER_POINTER, ctypes.addressof(packed), _BUFFER_SIZE, ctypes.addressof(size), _END
        )
        outcome = self._cuda.cuLaunchKernel(
            function, blocks, 1, 1, threads, 1, 1, 0, stream, 0, ctypes.addressof(extra)
        )
        _check("to launch a kernel", outcome)

    def order(self, earlier: Stream, later: Stream) -> None:
        cuda, doing = self._cuda, "to order two streams"
        event = _check(doing, cuda.cuEventCreate(int(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
        try:
            _check(doing, cuda.cuEventRecord(event, earlier))
            _check(doing, cuda.cuStreamWaitEvent(later, event, 0))
        finally:
            cuda.cuEventDestroy(event)
