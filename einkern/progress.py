"""One line on a terminal that says how far a long compile has got."""

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

PATIENCE_SECONDS = 2.0
_REDRAW_SECONDS = 0.1
_ERASE = "\r\x1b[K"

_doing: dict[int, str] = {}  # by the identity of each thread that is being watched


def report(doing: str) -> None:
    if (thread := threading.get_ident()) in _doing:
        _doing[thread] = doing


def counter(doing: str, total: int) -> Callable[[], None]:
    """A function to call after each of `total` steps."""
    done = itertools.count(1)
    return lambda: report(f"{doing}, {next(done)} of {total}")


@contextmanager
def watching(name: str, doing: str, spent: float = 0.0) -> Iterator[None]:
    """Another thread draws, since neither LLVM nor an op's body stops to report. `spent` is the time so far."""
    thread, stream = threading.get_ident(), sys.stderr
    if thread in _doing or not (stream and stream.isatty()):
        yield
        return
    start, done = time.monotonic() - spent, threading.Event()

    def draw() -> None:
        if done.wait(PATIENCE_SECONDS - spent):
            return
        while True:
            line = f"einkern: compiling {name[:24]}, {time.monotonic() - start:.0f} s: {_doing[thread]}"
            print(_ERASE + line[:79], end="", file=stream, flush=True)
            if done.wait(_REDRAW_SECONDS):
                return print(_ERASE, end="", file=stream, flush=True)

    _doing[thread] = doing
    drawer = threading.Thread(target=draw, name="einkern-progress", daemon=True)
    try:
        drawer.start()
        yield
    finally:
        done.set()
        drawer.join()
        del _doing[thread]
