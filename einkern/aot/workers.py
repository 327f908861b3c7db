"""Work in other processes, since compiling holds the GIL. They are forked, since a trace cannot be pickled."""

import multiprocessing
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from einkern.errors import EinkernError
from einkern.runtime.system import usable_cores

T = TypeVar("T")

_inherited: list[Callable[[], Any]] = []  # in a worker


def forked(tasks: Sequence[Callable[[], T]], jobs: int | None = None) -> Generator[tuple[int, Future[T]], None, None]:
    """The place and the outcome of each task, as they finish. Closing this drops the tasks that have not begun."""
    workers = max(1, min(jobs or usable_cores(), len(tasks)))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _inherit, (tasks,))
    try:
        places = {pool.submit(_run, place): place for place in range(len(tasks))}
        for future in as_completed(places):
            if isinstance(future.exception(), BrokenProcessPool):
                raise EinkernError("a worker process crashed or was killed; if memory is short, use fewer --jobs")
            yield places[future], future
    finally:
        pool.shutdown(cancel_futures=True)


def _inherit(tasks: Sequence[Callable[[], Any]]) -> None:
    _inherited[:] = tasks


def _run(place: int) -> Any:
    return _inherited[place]()
