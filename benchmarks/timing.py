"""How every benchmark here takes a time: on a warm heap, with idle threads asleep, and contenders in turn."""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from unittest import mock

# glibc returns large blocks to the system, which would charge every contender page faults on every call.
# One arena makes that hold too for a peer that allocates on threads of its own.
WARM_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34), "MALLOC_ARENA_MAX": "1"}
ROUNDS, BURST_SECONDS = 11, 0.05
LONG_CALL_SECONDS = 0.25  # a call this long gains nothing from one before it
PAUSE_SECONDS, MOST_PAUSES = 0.02, 250

MOST_DISTURBANCE, MOST_ATTEMPTS = 0.15, 6  # cores that other processes may keep busy

Rounds = dict[str, list[float]]  # each contender's seconds in each round


class BusyMachineError(Exception):
    """Other processes spoiled every attempt."""


def restart_with_warm_heap() -> None:
    """glibc reads these settings only when a process starts."""
    if not WARM_HEAP.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | WARM_HEAP)


@contextlib.contextmanager
def cold_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, EINKERN_CACHE_DIR=folder):
        yield


def wait_until_idle() -> None:
    """Thread pools spin for a while after their work, on the cores that the next contender needs."""
    for _ in range(MOST_PAUSES):
        before = time.process_time()
        time.sleep(PAUSE_SECONDS)
        if time.process_time() - before < PAUSE_SECONDS / 2:
            return
    raise RuntimeError("a thread pool never stops spinning; is OMP_WAIT_POLICY set?")


def _seconds_taken_by_others() -> float:
    """A running total of the processor time that other processes, or the hypervisor, have had."""
    user, nice, system, _, _, _, _, stolen = map(int, Path("/proc/stat").read_text().split()[1:9])
    return (user + nice + system + stolen) / os.sysconf("SC_CLK_TCK") - time.process_time()


def watch_other_processes() -> Callable[[], float]:
    """The function returned gives the mean number of cores that they have kept busy since now."""
    start, taken = time.perf_counter(), _seconds_taken_by_others()
    return lambda: (_seconds_taken_by_others() - taken) / (time.perf_counter() - start)


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def burst(call: Callable[[], object]) -> float:
    """The median seconds of a run of calls."""
    wait_until_idle()
    if (first := seconds_of(call)) > LONG_CALL_SECONDS:
        return first
    times, deadline = [], time.perf_counter() + BURST_SECONDS
    while len(times) < 2 or time.perf_counter() < deadline:
        times.append(seconds_of(call))
    return statistics.median(times)


def take_turns(calls: Mapping[str, Callable[[], object]], rounds: int = ROUNDS) -> Rounds:
    turns = [{name: burst(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: [turn[name] for turn in turns] for name in calls}


def take_turns_undisturbed(calls: Mapping[str, Callable[[], object]]) -> Rounds:
    """The first attempt that had the machine to itself. The times have no say in which that is."""
    for _ in range(MOST_ATTEMPTS):
        disturbance = watch_other_processes()
        rounds = take_turns(calls)
        if disturbance() <= MOST_DISTURBANCE:
            return rounds
    raise BusyMachineError(f"other processes were running in each of {MOST_ATTEMPTS} attempts")


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    """Pairs the times of each round, so that a machine whose speed drifts cancels out."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))
