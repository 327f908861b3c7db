"""Device memory that is kept for reuse, because `cuMemFree` waits for the whole device.

A block returns to the stream that it was taken for. Whatever gets it next runs after its last use, on that stream.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Hashable

from einkern.runtime.cuda.driver import PER_THREAD_STREAM, Driver, OutOfMemoryError, Stream

_SMALLEST = 512


class Block:
    def __init__(self, address: int, shelf: list[int]) -> None:
        self.address, self._shelf = address, shelf

    def __del__(self) -> None:
        self._shelf.append(self.address)


class Pool:
    """It takes no lock, since blocks come back whenever the garbage collector runs; lists change atomically."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._shelves: dict[Hashable, list[int]] = defaultdict(list)

    def take(self, size: int, stream: Stream) -> Block:
        size = size_class(size)
        shelf = self._shelves[size, stream, stream == PER_THREAD_STREAM and threading.get_ident()]
        if address := _pop(shelf):
            return Block(address, shelf)
        try:
            return Block(self._driver.allocate(size), shelf)
        except OutOfMemoryError:
            self.release()
        return Block(self._driver.allocate(size), shelf)

    def release(self) -> None:
        """Gives back to the driver all that is not in use."""
        for shelf in list(self._shelves.values()):
            while address := _pop(shelf):
                self._driver.free(address)


@functools.cache
def pool_of(driver: Driver) -> Pool:
    return Pool(driver)


def size_class(size: int) -> int:
    """At most an eighth more, so that similar sizes share blocks."""
    step = max(1 << max(size.bit_length() - 4, 0), _SMALLEST)
    return max(-(-size // step), 1) * step


def _pop(shelf: list[int]) -> int | None:
    try:
        return shelf.pop()
    except IndexError:
        return None
