"""Arrays between pages that may not be touched, so that a stray read ends the process."""

import ctypes
import mmap

import numpy as np
from numpy.lib.array_utils import byte_bounds

_FENCE = 64 * mmap.PAGESIZE  # wider than a few rows


def fenced(array, at_end):
    """A copy with the same strides, whose last byte or else whose first is next to a fence."""
    if not isinstance(array, np.ndarray):
        return array
    low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    room = high - low + -(high - low) % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * _FENCE), np.uint8)
    for start in (0, _FENCE + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(_FENCE), 0) == 0
    offset = _FENCE + (room - (high - low)) * at_end + array.ctypes.data - low
    copy = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    copy[...] = array
    return copy
