"""One CUDA context, through cuda-bindings, and how einkern words the driver's failures."""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np

from einkern.errors import DeviceError
from einkern.runtime.lock import LOCK

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]  # contiguous
Stream: TypeAlias = int  # a CUstream. Another library may destroy its own, so none is kept beyond a call

DEFAULT_STREAM: Stream = 0

# By a phrase in the driver's own description, which is all that PyCUDA passes on.
_REMEDIES = {
    "out of memory": "free some arrays on the GPU, or use smaller ones",
    "no CUDA-capable device": "check that `nvidia-smi` lists a GPU and that CUDA_VISIBLE_DEVICES does not hide it",
    "invalid device ordinal": "use a device number that `nvidia-smi` lists, within CUDA_VISIBLE_DEVICES",
    "initialization error": "CUDA cannot be used after `fork`; start processes with the `spawn` method",
    "invalid resource handle": "an array names a stream that was destroyed, or that belongs to another device",
    "captur": "nothing may wait for the GPU, or use the default stream, while a CUDA graph is being captured",
    **dict.fromkeys(
        ("image", "driver version", "PTX"),
        "update the NVIDIA driver, or with one for CUDA 12 install einkern's `cuda12` extra",
    ),
}
_AFTER_A_FAULT = (
    "a kernel's fault shows at a later call and spoils the CUDA context, so restart the process,"
    " with CUDA_LAUNCH_BLOCKING=1 to find the kernel"
)
_ENTRY_POINTS = ("cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuLaunchKernel")
_ENTRY_VERSION = 12000  # of CUDA, whose signatures `issue.ll` has


class OutOfMemoryError(DeviceError):
    """The one failure that the pool can do something about."""


class Driver:
    """Its other methods are called within `current()`. `owner` keeps the context from being destroyed."""

    def __init__(self, context: int, owner: object = None) -> None:
        self._cuda = cuda = _api()
        self.context, self._owner, doing = context, owner, "to open a device"
        self._held: deque[tuple[Any, object]] = deque()
        kinds = cuda.CUdevice_attribute
        with self.current():
            self.ordinal = int(_check(doing, cuda.cuCtxGetDevice()))
        major, minor = (
            _check(doing, cuda.cuDeviceGetAttribute(attribute, self.ordinal))
            for attribute in (
                kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.capability: int = 10 * major + minor  # 80 for sm_80
        self.entry_points = [
            int(_check(doing, cuda.cuGetProcAddress(name.encode(), _ENTRY_VERSION, 0)[:2])) for name in _ENTRY_POINTS
        ]

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context this thread's. What is done in it off a captured stream then spoils no capture."""
        cuda = self._cuda
        _check("to enter its context", cuda.cuCtxPushCurrent(self.context))
        _, mode = cuda.cuThreadExchangeStreamCaptureMode(cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield
        finally:
            cuda.cuThreadExchangeStreamCaptureMode(mode)
            cuda.cuCtxPopCurrent()

    @functools.cached_property
    def side_stream(self) -> Stream:
        """For loading. It waits for no other, and is never captured."""
        flags = int(self._cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return int(_check("to create a stream", self._cuda.cuStreamCreate(flags)))

    def is_capturing(self, stream: Stream) -> bool:
        """It needs no `current()`."""
        if not stream:
            return False
        self._cuda.cuCtxPushCurrent(self.context)
        outcome = self._cuda.cuStreamIsCapturing(stream)
        self._cuda.cuCtxPopCurrent()
        return bool(_check("to look at a stream", outcome))

    def allocate(self, size: int) -> int:
        return int(_check(f"to allocate {size:,} bytes", self._cuda.cuMemAlloc(size)))

    def free(self, address: int) -> None:
        _check("to free memory", self._cuda.cuMemFree(address))

    def upload(self, address: int, data: Bytes, stream: Stream) -> None:
        """Waits for `stream`, since pinned memory is read only when the copy runs."""
        _check("to copy to the GPU", self._cuda.cuMemcpyHtoDAsync(address, data.ctypes.data, data.size, stream))
        self.wait(stream)

    def download(self, data: Bytes, address: int, stream: Stream) -> None:
        """Waits for `stream`."""
        _check("to copy from the GPU", self._cuda.cuMemcpyDtoHAsync(data.ctypes.data, address, data.size, stream))
        self.wait(stream)

    def copy(self, address: int, source: int, size: int, stream: Stream) -> None:
        _check("to copy an array", self._cuda.cuMemcpyDtoDAsync(address, source, size, stream))

    def wait(self, stream: Stream | None = None) -> None:
        """For one stream, or for all."""
        cuda = self._cuda
        _check("to finish its work", cuda.cuCtxSynchronize() if stream is None else cuda.cuStreamSynchronize(stream))
        self.let_go()

    def load(self, code: bytes, names: Sequence[str]) -> list[int]:
        """A function for each name."""
        module = _check("to load kernels", self._cuda.cuModuleLoadData(code))
        return [int(_check(f"to load {name}", self._cuda.cuModuleGetFunction(module, name.encode()))) for name in names]

    def order(self, earlier: Stream, later: Stream) -> None:
        """Makes what comes next on `later` wait for what is now on `earlier`."""
        event = self._event_after(earlier)
        try:
            _check("to order two streams", self._cuda.cuStreamWaitEvent(later, event, 0))
        finally:
            self._cuda.cuEventDestroy(event)

    def hold(self, owners: object, stream: Stream) -> None:
        """Keeps `owners` alive until what is now on `stream` has run."""
        self.let_go()
        self._held.append((self._event_after(stream), owners))

    def let_go(self) -> None:
        """Drops what is held for work that has run."""
        cuda = self._cuda
        with suppress(IndexError):
            while held := self._held.popleft():
                if cuda.cuEventQuery(held[0])[0] == cuda.CUresult.CUDA_ERROR_NOT_READY:
                    return self._held.appendleft(held)
                cuda.cuEventDestroy(held[0])

    def _event_after(self, stream: Stream) -> Any:
        cuda, doing = self._cuda, "to record an event"
        event = _check(doing, cuda.cuEventCreate(int(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
        _check(doing, cuda.cuEventRecord(event, stream))
        return event


_drivers: dict[int, Driver] = {}


def driver_for(context: int, owner: object = None) -> Driver:
    if context not in _drivers:
        with LOCK:
            if context not in _drivers:
                _drivers[context] = Driver(context, owner)
    return _drivers[context]


@functools.cache
def primary_driver(ordinal: int) -> Driver:
    """In the context that PyTorch, CuPy, JAX and Numba use too."""
    cuda, doing = _api(), f"to open cuda:{ordinal}"
    return driver_for(int(_check(doing, cuda.cuDevicePrimaryCtxRetain(_check(doing, cuda.cuDeviceGet(ordinal))))))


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


def failure(doing: str, description: str) -> DeviceError:
    remedy = next((remedy for phrase, remedy in _REMEDIES.items() if phrase in description), _AFTER_A_FAULT)
    kind = OutOfMemoryError if "out of memory" in description else DeviceError
    return kind(f"CUDA failed {doing} ({description}); {remedy}")


def described(status: int) -> str:
    from cuda.bindings import driver as cuda

    result = cuda.CUresult(status)
    return str((cuda.cuGetErrorString(result)[1] or result.name.encode()).decode())


@functools.cache
def _api() -> Any:
    try:
        from cuda.bindings import driver as cuda
    except ImportError:
        raise DeviceError("arrays on a GPU need cuda-bindings; install einkern's `cuda` extra") from None
    try:
        _check("to start", cuda.cuInit(0))
    except DeviceError:
        raise
    except (RuntimeError, OSError) as problem:
        raise DeviceError(
            f"there is no CUDA driver here ({problem}); install NVIDIA's, or pass NumPy arrays to run on the CPU"
        ) from None
    return cuda


def _check(doing: str, outcome: tuple[Any, ...]) -> Any:
    if outcome[0]:
        raise failure(doing, described(outcome[0]))
    return outcome[-1]
