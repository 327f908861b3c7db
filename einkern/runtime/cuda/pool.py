"""The memory of einkern's own arrays, kept for reuse because `cuMemFree` waits for the whole device.

It all belongs to the default stream: whatever gets a block next runs there, after its last use.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeVar

from einkern.runtime.cuda.driver import Driver, OutOfMemoryError

T = TypeVar("T")

_SMALLEST = 512
_MOST_RETURNED, _MOST_RETURNED_BYTES = 256, 256 << 20  # that are worth a wait for the device


class Block:
    __slots__ = ("address", "place", "shelf")

    def __init__(self, place: tuple[int, int], shelf: list[tuple[int, int]]) -> None:
        self.address, self.place, self.shelf = place[0], place, shelf  # a place is an address and a size

    def __del__(self) -> None:
        self.shelf.append(self.place)


class Pool:
    """It takes no lock, since blocks come back whenever the garbage collector runs; lists change atomically."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._shelves: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._returned: list[tuple[int, int]] = []  # other streams may still be using these

    def take(self, size: int) -> Block:
        """`size` is a `size_class`."""
        shelf = self._shelves[size]
        try:
            return Block(shelf.pop(), shelf)
        except IndexError:
            pass
        with self._driver.current():
            self._driver.let_go()
            if self._has_much_returned():
                self._take_back()
            return Block(next(_drain(shelf), None) or self._allocate(size), shelf)

    def new(self, size: int) -> Block:
        """Memory that no stream has used, and that any may. Unless there is none, this waits for nothing."""
        with self._driver.current():
            return Block(self._allocate(size), self._returned)

    def lend(self, block: Block) -> None:
        """Another library may use it on any stream, and drop it while that work is still queued."""
        block.shelf = self._returned

    def release(self) -> None:
        """Gives back to the driver all that is not in use."""
        with self._driver.current():
            self._take_back()
            for shelf in list(self._shelves.values()):
                for address, _ in _drain(shelf):
                    self._driver.free(address)

    def trim(self) -> None:
        """Releases, if that is worth a wait. The captured arrays of ops that have died may be much."""
        if self._has_much_returned():
            self.release()

    def _allocate(self, size: int) -> tuple[int, int]:
        try:
            return self._driver.allocate(size), size
        except OutOfMemoryError:
            self.release()
        return self._driver.allocate(size), size

    def _has_much_returned(self) -> bool:
        sizes = [size for _, size in self._returned]
        return len(sizes) >= _MOST_RETURNED or sum(sizes) >= _MOST_RETURNED_BYTES

    def _take_back(self) -> None:
        places = list(_drain(self._returned))
        self._driver.wait()
        for place in places:
            self._shelves[place[1]].append(place)


@functools.cache
def pool_of(driver: Driver) -> Pool:
    return Pool(driver)


def size_class(size: int) -> int:
    """At most an eighth more, so that similar sizes share blocks."""
    step = max(1 << max(size.bit_length() - 4, 0), _SMALLEST)
    return max(-(-size // step), 1) * step


def _drain(items: list[T]) -> Iterator[T]:
    with suppress(IndexError):
        while True:
            yield items.pop()
