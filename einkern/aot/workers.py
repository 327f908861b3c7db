"""Work in other processes, since compiling holds the GIL. They are forked, since a trace cannot be pickled."""

import contextlib
import multiprocessing
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from einkern.aot.manifest import Manifest
from einkern.errors import EinkernError
from einkern.runtime.system import usable_cores

T = TypeVar("T")

_inherited: list[Callable[[], Any]] = []  # in a worker


def compile_all(
    source: Manifest,
    tasks: Sequence[tuple[int | None, Callable[[], T]]],
    jobs: int | None,
    progress: Callable[[int, int], object],
) -> list[T]:
    """What each task gives. One that fails is blamed on the entry whose number it has."""
    made: dict[int, T] = {}
    progress(0, len(tasks))
    with contextlib.closing(forked([make for _, make in tasks], jobs)) as outcomes:
        for place, outcome in outcomes:
            number = tasks[place][0]
            with contextlib.nullcontext() if number is None else source.blaming(number):
                made[place] = outcome.result()
            progress(len(made), len(tasks))
    return [made[place] for place in range(len(tasks))]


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
