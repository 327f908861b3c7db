"""How many threads run an op."""

import ctypes
import operator
import os

from einkern.errors import EinkernError
from einkern.runtime.lock import LOCK
from einkern.runtime.native import native
from einkern.runtime.records import MOST_THREADS
from einkern.runtime.system import usable_cores

_chosen: int | None = None
_pooled: int | None = None  # the size of the native pool, once an op has needed one
_forked = _borrowed = False


class ThreadCountError(EinkernError, ValueError):
    """A count of threads that cannot be used."""


def get_num_threads() -> int:
    """How many threads run a parallel kernel, the caller included."""
    if count := _chosen or _pooled:
        return count
    if text := os.environ.get("EINKERN_NUM_THREADS", "").strip():
        return _checked(int(text) if text.isdecimal() else text, "EINKERN_NUM_THREADS")
    # Launchers such as torchrun give each process its share of the cores this way. It may list nested levels.
    share, cores = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip(), usable_cores()
    return min(int(share) or cores, cores) if share.isdecimal() else cores


def set_num_threads(n: int) -> None:
    """Sets the count for later calls, from any thread. It changes no result and compiles nothing."""
    global _chosen
    with LOCK:
        _chosen = _checked(n, "the count of threads")
        if _pooled:
            ensure_pool()


def ensure_pool() -> None:
    """Makes the pool as large as was asked for. Its threads start on its first launch."""
    global _pooled
    with LOCK:
        if (count := get_num_threads()) != _pooled:
            native().replace_pool(count)
            _pooled = count


def borrow_threads_from(library: str) -> None:
    """Lets launchers that ask for it run on the OpenMP runtime of this loaded library, if it has one."""
    global _borrowed
    try:
        loaded = ctypes.CDLL(library, os.RTLD_NOLOAD)
        functions = loaded.omp_get_thread_num, loaded.omp_get_max_threads, loaded.GOMP_parallel
    except (OSError, AttributeError):
        return
    if not _forked:
        openmp, _borrowed = native().openmp, True
        openmp.thread_number, openmp.team_size, openmp.parallel = (ctypes.cast(f, ctypes.c_void_p) for f in functions)


def _checked(count: int | str, what: str) -> int:
    if isinstance(count, str | bool) or not hasattr(count, "__index__") or not 1 <= count <= MOST_THREADS:
        raise ThreadCountError(f"{what} must be a whole number from 1 to {MOST_THREADS}, not {count!r}")
    return operator.index(count)


def _renew_pool_in_child() -> None:
    """The workers did not survive the fork, and one may have held a mutex: the old pool is never touched again.

    Nor is OpenMP, which would wait for its lost threads for ever.
    """
    global _forked
    _forked = True
    if _borrowed:
        native().openmp.parallel = None
    if _pooled:
        native().current_pool.value = None
        native().replace_pool(_pooled)


os.register_at_fork(after_in_child=_renew_pool_in_child)
