"""What einkern needs from the CUDA driver, and how it words the driver's failures."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np

from einkern.errors import DeviceError

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]  # contiguous
Stream: TypeAlias = int  # a CUstream

DEFAULT_STREAM: Stream = 0
PER_THREAD_STREAM: Stream = 2

# By a phrase in the driver's own description, which is all that PyCUDA passes on.
_REMEDIES = {
    "out of memory": "free some arrays on the GPU, or use smaller ones",
    "no CUDA-capable device": "check that `nvidia-smi` lists a GPU and that CUDA_VISIBLE_DEVICES does not hide it",
    "invalid device ordinal": "use a device number that `nvidia-smi` lists, within CUDA_VISIBLE_DEVICES",
    "initialization error": "CUDA cannot be used after `fork`; start processes with the `spawn` method",
    "image": "update the NVIDIA driver to one that supports CUDA 13",
    "driver version": "update the NVIDIA driver to one that supports CUDA 13",
}
_AFTER_A_FAULT = (
    "a kernel's fault shows at a later call and spoils the CUDA context, so restart the process,"
    " with CUDA_LAUNCH_BLOCKING=1 to find the kernel"
)


class OutOfMemoryError(DeviceError):
    """The one failure that the pool can do something about."""


class Driver(ABC):
    """One CUDA context. Its other methods are called within `current()`, and all but `download` return at once."""

    ordinal: int
    capability: int  # 80 for sm_80
    context: int  # the CUcontext

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Makes the context this thread's, and then restores the caller's."""

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, data: Bytes, stream: Stream) -> None: ...

    @abstractmethod
    def download(self, data: Bytes, address: int, stream: Stream) -> None:
        """Waits for `stream`."""

    @abstractmethod
    def copy(self, address: int, source: int, size: int, stream: Stream) -> None: ...

    @abstractmethod
    def load(self, cubin: bytes, names: Sequence[str]) -> list[Any]:
        """A function for each name."""

    @abstractmethod
    def launch(self, function: Any, blocks: int, threads: int, parameters: bytes, stream: Stream) -> None: ...

    @abstractmethod
    def order(self, earlier: Stream, later: Stream) -> None:
        """Makes what comes next on `later` wait for what is now on `earlier`."""


def failure(doing: str, description: str) -> DeviceError:
    remedy = next((remedy for phrase, remedy in _REMEDIES.items() if phrase in description), _AFTER_A_FAULT)
    kind = OutOfMemoryError if "out of memory" in description else DeviceError
    return kind(f"CUDA failed {doing} ({description}); {remedy}")
