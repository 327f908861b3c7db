import multiprocessing
import os
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from handmade import SCRATCH_BYTES, counter

from einkern.errors import EinkernError
from einkern.runtime.threads import get_num_threads, set_num_threads


@pytest.fixture(autouse=True)
def restore_thread_count():
    count = get_num_threads()
    yield
    set_num_threads(count)


@pytest.mark.parametrize("tasks", [0, 1, 2, 3, 7, 64, 1001])
def test_every_task_runs_once_in_each_launch(tasks):
    run = counter(tasks)
    for threads in (1, 2, 3, 16):
        set_num_threads(threads)
        counts, _ = run(launches=500)
        np.testing.assert_array_equal(counts, 500)


def test_each_thread_has_aligned_scratch_of_its_own():
    set_num_threads(4)
    _, scratches = counter(64)(sleep_us=5000)
    places = np.unique(scratches)
    assert len(places) == 4
    assert (places % 64 == 0).all()
    assert (np.diff(places) >= SCRATCH_BYTES).all()


def test_one_thread_means_the_caller_alone():
    set_num_threads(1)
    _, scratches = counter(16)(sleep_us=1000)
    assert len(np.unique(scratches)) == 1


def test_workers_wake_after_sleeping():
    set_num_threads(3)
    run = counter(48)
    for _ in range(3):
        time.sleep(0.02)
        assert len(np.unique(run(sleep_us=5000)[1])) == 3


def test_concurrent_callers_while_the_count_changes():
    run = counter(37)

    def call(number):
        if number % 10 == 0:
            set_num_threads(1 + number // 10 % 5)
        return run(launches=200)[0]

    with ThreadPoolExecutor(6) as callers:
        np.testing.assert_array_equal(list(callers.map(call, range(400))), 200)


def test_other_python_threads_run_during_a_call():
    set_num_threads(1)
    run, finished = counter(2), threading.Event()
    caller = threading.Thread(target=lambda: (run(sleep_us=200_000), finished.set()))
    caller.start()
    turns = 0
    while not finished.wait(0.001):
        turns += 1
    caller.join()
    assert turns > 5


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_a_launch_has_workers_of_its_own():
    set_num_threads(3)
    run = counter(48)

    def child():
        counts, scratches = run(sleep_us=5000)
        assert (counts == 1).all() and len(np.unique(scratches)) == 3

    with ThreadPoolExecutor(1) as background:
        busy = background.submit(run, sleep_us=20_000)
        time.sleep(0.05)
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
        np.testing.assert_array_equal(busy.result()[0], 1)
    assert process.exitcode == 0


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads through Linux's /proc")
def test_the_workers_of_a_replaced_pool_leave():
    run = counter(8)
    before = len(os.listdir("/proc/self/task"))
    for threads in (9, 5, 12, 1):
        set_num_threads(threads)
        run()
    for _ in range(1000):
        if len(os.listdir("/proc/self/task")) > before:
            time.sleep(0.01)
    assert len(os.listdir("/proc/self/task")) <= before


def test_ops_share_one_workspace():
    size = 200 << 20
    runs = [counter(2, workspace_bytes=size) for _ in range(4)]
    tracemalloc.start()
    try:
        places = {run()[1][0] // size for run in runs * 2}
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(places) == 1
    assert peak < 1.5 * size


@pytest.mark.parametrize("size", [1 << 47, 1 << 70])
def test_a_workspace_that_cannot_be_allocated(size):
    with pytest.raises(MemoryError):
        counter(2, workspace_bytes=size)()
    np.testing.assert_array_equal(counter(2)()[0], 1)


@pytest.mark.parametrize("count", [0, -1, 2.0, "2", None, True, 10**9])
def test_a_bad_count_is_refused(count):
    before = get_num_threads()
    with pytest.raises(EinkernError, match="whole number"):
        set_num_threads(count)
    assert get_num_threads() == before
