"""The ways in which a call's work is remembered."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from einkern.language.sites import reporting_bugs

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_PATIENCE_SECONDS = 2.0
_TABLE_BYTES, _ENTRY_BYTES = 16 << 20, 2 << 10

_making: dict[Hashable, Any] = {}  # a lock for each value that some thread is making
os.register_at_fork(after_in_child=_making.clear)


def once(table: dict[K, V], key: K, make: Callable[[], V], traces: bool = False) -> V:
    """`table[key]`, made if it is missing. Only threads that want this very value wait for it.

    What `traces` runs the user's code, which may be waiting for this thread. So it is then made twice, and one is kept.
    """
    if key not in table:
        lock = _making.setdefault(name := (id(table), key), threading.RLock())
        is_held = lock.acquire(timeout=_PATIENCE_SECONDS if traces else -1)
        try:
            if key not in table:
                with reporting_bugs():
                    table.setdefault(key, make())
        finally:
            _making.pop(name, None)
            if is_held:
                lock.release()
    return table[key]


def remember(table: dict[K, V], key: K, value: V, arrays: int) -> V:
    """For what is cheap to make again, of which there may be no end. A full table drops every other entry."""
    if len(table) * (_ENTRY_BYTES + 256 * arrays) >= _TABLE_BYTES:
        for old in list(table)[::2]:
            table.pop(old, None)
    table[key] = value
    return value


def hold_weakly(table: dict[K, Any], key: K, value: object) -> None:
    """Unlike a `WeakValueDictionary`, it runs no Python when `value` dies, so no Ctrl-C can be lost there."""
    table[key] = weakref.ref(value, partial(table.pop, key))
