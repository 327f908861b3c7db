"""An array in a GPU's memory: einkern's own, or a view of another library's."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from einkern.errors import DeviceError
from einkern.ir.dtypes import DTYPES, DType
from einkern.runtime import records
from einkern.runtime.cuda import pool
from einkern.runtime.cuda.driver import DEFAULT_STREAM, Driver, Stream
from einkern.runtime.cuda.pool import Block, pool_of
from einkern.runtime.native import open_capsule, view_at

LEGACY_STREAM = 1  # what both protocols call the default stream
_NO_SYNCHRONISATION = -1
_DLPACK_CUDA = 2
_DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}


class _Outline(np.ndarray[Any, Any]):
    """Has the address, shape and strides of an array on a GPU, for NumPy to reason about. It must never be read."""

    def __repr__(self) -> str:
        return f"<outline of {self.shape}>"

    __str__ = __repr__


@dataclass(eq=False, repr=False, slots=True)
class DeviceArray:
    """What `ek.to_device` returns. Other libraries take it by DLPack or `__cuda_array_interface__`, with no copy."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    _element: DType
    _address: int
    _driver: Driver
    _stream: Stream  # on which its contents are ready: the default one, for all that users hold
    _owner: object
    _writable: bool = True

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._element.numpy

    @property
    def device(self) -> str:
        return f"cuda:{self._driver.ordinal}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self._element.size

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._lend()
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            "data": (self._address if self.size else 0, not self._writable),
            "stream": self._stream or LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._driver.ordinal

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("einkern exports an array where it is; copy it with `ek.to_device`")
        consumer = self._stream if stream == _NO_SYNCHRONISATION else stream_named(stream)
        if consumer != self._stream and not self._driver.is_capturing(consumer):
            with self._driver.current():
                self._driver.order(self._stream, consumer)
        self._lend()
        # NumPy makes the capsule, and keeps the memory alive from C for as long as the consumer needs it.
        capsule = outline(self).__dlpack__()
        record = ctypes.cast(open_capsule(capsule, b"dltensor"), ctypes.POINTER(records.Tensor)).contents
        record.device_type, record.device_id = self.__dlpack_device__()
        record.code = _DLPACK_CODES[self._element.name.rstrip("0123456789")]
        return capsule

    def __copy__(self) -> DeviceArray:
        """Those that users hold have no gaps."""
        with self._driver.current():
            twin = empty(self._element, self.shape, self.strides, self._driver)
            self._driver.copy(twin._address, self._address, self.size * self.itemsize, self._stream)
        return twin

    def __deepcopy__(self, memo: Any) -> DeviceArray:
        return self.__copy__()

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise DeviceError(f'this array is on {self.device}; copy it to the host with `ek.to_device(array, "cpu")`')

    def __repr__(self) -> str:
        return f"<{self._element}[{','.join(map(str, self.shape))}] on {self.device}>"

    @property
    def _is_borrowed(self) -> bool:
        return not isinstance(self._owner, Block)

    def _lend(self) -> None:
        if isinstance(self._owner, Block):
            pool_of(self._driver).lend(self._owner)


def stream_named(number: int | None) -> Stream:
    return DEFAULT_STREAM if number in (None, LEGACY_STREAM) else number


def outline(array: DeviceArray) -> Any:
    address = array._address or array.itemsize  # an empty array may have none, which NumPy refuses
    return view_at(address, array.itemsize, array.shape, array.strides, array._writable, array).view(_Outline)


def empty(element: DType, shape: tuple[int, ...], strides: tuple[int, ...], driver: Driver) -> DeviceArray:
    """`strides` leave no gaps."""
    block = pool_of(driver).take(pool.size_class(math.prod(shape) * element.size))
    return DeviceArray(shape, strides, element, block.address, driver, DEFAULT_STREAM, block)


def upload(host: np.ndarray[Any, Any], driver: Driver) -> DeviceArray:
    """A copy with no gaps, in the memory order of `host`."""
    if not (host.flags.forc and host.dtype.isnative):
        host = host.astype(host.dtype.newbyteorder("="), order="K")
    array = empty(DTYPES[host.dtype.name], host.shape, host.strides, driver)
    if host.size:
        with driver.current():
            driver.upload(array._address, host.ravel("K").view(np.uint8), DEFAULT_STREAM)
    return array


def download(array: DeviceArray) -> np.ndarray[Any, Any]:
    """Waits for the array. One with gaps comes over with all that lies between its elements."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    reaches = [stride * (size - 1) for stride, size in zip(array.strides, array.shape, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    data = np.empty(sum(map(abs, reaches)) + array.itemsize, np.uint8)
    with array._driver.current():
        array._driver.download(data, array._address - before, array._stream)
    view = np.ndarray(array.shape, array.dtype, data, before, array.strides)
    return view if view.nbytes == data.size and not before and all(array.strides) else view.copy(order="K")
