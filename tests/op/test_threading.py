import gc
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import processes
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import einkern as ek

A, B = np.random.default_rng(0).standard_normal((2, 256, 256), dtype="float32")


@ek.op
def two_layers(a, b):
    hidden = ek.tanh(a @ b / 16)
    return hidden @ hidden, ek.sum(hidden)


@pytest.fixture(autouse=True)
def restore_thread_count():
    count = ek.get_num_threads()
    yield
    ek.set_num_threads(count)


def bits(results):
    return [result.tobytes() for result in results]


def test_the_same_bits_at_every_thread_count():
    assert any(kernel.parallel for kernel in two_layers.compile(A, B).kernels)
    expected, before = two_layers(A, B), ek.cache_info()
    hidden = np.tanh(A.astype("float64") @ B / 16)
    assert_allclose(expected[0], hidden @ hidden, atol=1e-4)
    for threads in (1, 2, 3, 8, 16):
        ek.set_num_threads(threads)
        assert ek.get_num_threads() == threads
        assert bits(two_layers(A, B)) == bits(expected)
    assert ek.cache_info() == before


def test_calls_from_many_threads_share_no_workspace():
    ek.set_num_threads(3)
    inputs = [A + offset for offset in range(6)]
    expected = [bits(two_layers(a, B)) for a in inputs]
    with ThreadPoolExecutor(6) as callers:
        assert list(callers.map(lambda a: bits(two_layers(a, B)), inputs * 10)) == expected * 10


def test_first_calls_from_many_threads_trace_each_signature_once():
    traces, barrier = [], threading.Barrier(6)
    double = ek.op(lambda x: traces.append(x.shape) or x * 2)

    def call(size):
        barrier.wait()
        assert_array_equal(double(np.ones(size)), 2)

    with ThreadPoolExecutor(6) as callers:
        list(callers.map(call, [1, 2, 3] * 2))
    assert sorted(traces) == [(1,), (2,), (3,)]


def test_a_call_runs_while_another_thread_traces():
    double, x = ek.op(lambda x: x * 2), np.ones(3)
    double(x), double(x, out=np.empty(3))

    with ThreadPoolExecutor(1) as other:

        @ek.op
        def waits(y):
            assert_array_equal(other.submit(double, x).result(60), 2 * x)
            assert_array_equal(other.submit(double, x, out=np.empty(3)).result(60), 2 * x)
            return y

        waits.reference(x)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_while_another_thread_compiles():
    ek.set_num_threads(2)
    expected, tracing = bits(two_layers(A, B)), threading.Event()

    def child():
        assert bits(two_layers(A, B)) == expected
        with ThreadPoolExecutor(1) as thread:
            assert_array_equal(thread.submit(ek.op(lambda x: x - 41), np.ones(2)).result(), -40)

    with ThreadPoolExecutor(1) as background:
        compiling = background.submit(ek.op(lambda a: tracing.set() or a @ a + 41), A)
        tracing.wait()
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(120)
        compiling.result()
    assert process.exitcode == 0


def test_flushing_subnormals_elsewhere_changes_no_result():
    halve, tiny = ek.op(lambda x: x * 0.5), np.full(1 << 20, 1e-40, "float32")
    expected = tiny * np.float32(0.5)
    halve(tiny)
    assert torch.set_flush_denormal(True)
    try:
        result, flushed = halve(tiny), tiny[:1] * np.float32(0.5)
    finally:
        torch.set_flush_denormal(False)
    assert_array_equal(result, expected)
    assert flushed == 0, "the caller's mode is restored"


def test_pytorch_keeps_its_thread_count():
    before = torch.get_num_threads()
    ek.set_num_threads(before + 3)
    two_layers(A, B)
    assert torch.get_num_threads() == before


def test_the_variable_and_pytorch_imported_afterwards():
    code = """
        square, a = ek.op(lambda a: a @ a), np.ones((256, 256), "float32")
        square(a)
        import torch
        theirs = torch.ones(256, 256).mm(torch.eye(256))
        print(ek.get_num_threads(), torch.get_num_threads(), square(theirs.numpy()).max())
    """
    assert processes.run(code, EINKERN_NUM_THREADS=5, OMP_NUM_THREADS=1, MKL_NUM_THREADS=1) == "5 1 256.0"


def test_a_bad_variable_is_named():
    code = """
        try:
            ek.get_num_threads()
        except ek.EinkernError as problem:
            print(problem)
    """
    assert processes.run(code, EINKERN_NUM_THREADS="many").startswith("EINKERN_NUM_THREADS must be")


def test_exit_while_a_daemon_thread_is_running_an_op():
    code = """
        import threading
        square, a = ek.op(lambda a: a @ a), np.ones((256, 256), "float32")
        print(square(a).max())
        threading.Thread(target=lambda: [square(a).max() for _ in iter(int, 1)], daemon=True).start()
    """
    assert processes.run(code) == "256.0"


def test_a_new_size_and_a_new_op_do_not_wait_for_another_ops_trace():
    double = ek.op(lambda x: 2 * x, dynamic={"x": (0,)})
    double(np.ones(7))
    with ThreadPoolExecutor(1) as other:

        @ek.op
        def waits(y):
            assert other.submit(double, np.ones(555)).result(60).sum() == 1110
            assert other.submit(ek.op(lambda x: x - 43), np.ones(2)).result(60).sum() == -84
            return y

        waits.reference(np.ones(1))


def test_a_body_may_wait_for_a_thread_that_calls_its_own_op():
    asked = []
    with ThreadPoolExecutor(1) as other:

        @ek.op
        def increment(x):
            if not asked:
                asked.append(True)
                assert other.submit(increment, np.ones(2)).result(60).tolist() == [2, 2]
            return x + 1

        assert increment(np.ones(2)).tolist() == [2, 2]


def test_a_body_imports_what_another_thread_is_importing(tmp_path):
    plugin = "import __main__, numpy, einkern\n__main__.importing.set()\n__main__.tracing.wait()\n"
    (tmp_path / "plugin.py").write_text(plugin + "TABLE = einkern.nn.relu(numpy.ones(2))\n")
    code = """
        import threading
        importing, tracing = threading.Event(), threading.Event()
        threading.Thread(target=__import__, args=("plugin",)).start()
        importing.wait()
        print(ek.op(lambda x: tracing.set() or x * __import__("plugin").TABLE)(np.ones(2)).tolist())
    """
    assert processes.run(code, cwd=tmp_path) == "[1.0, 1.0]"


def test_a_fork_does_not_wait_for_a_body():
    code = """
        import gc, os, threading
        tracing, forked, parent = threading.Event(), threading.Event(), os.getpid()
        f = ek.op(lambda x: (os.getpid() == parent and (tracing.set() or forked.wait()), x + 1)[1])
        thread = threading.Thread(target=f, args=(np.ones(3),))
        thread.start()
        tracing.wait()
        if not os.fork():
            os._exit(int(f(np.ones(3))[0] != 2 or not gc.isenabled()))
        forked.set()
        thread.join()
        print(os.wait()[1])
    """
    assert processes.run(code) == "0"


def test_threads_that_compile_at_once_get_what_one_would():
    def layer(size):
        x = A[:size, :size]
        return ek.op(lambda x: ek.nn.softmax(ek.tanh(x @ x.T) + x[::-1], -1)).compile(x, target="x86-64-v2").source

    sizes, interval = [31, 32, 33, 34] * 2, sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as threads:
            together = list(threads.map(layer, sizes))
    finally:
        sys.setswitchinterval(interval)
    assert together == list(map(layer, sizes)) and gc.isenabled()


def test_ctrl_c_is_never_swallowed_while_tracing():
    code = """
        import signal, sys
        def forever(x):
            signal.setitimer(signal.ITIMER_REAL, 0.001 + attempt * 1e-5)
            for step in range(20_000):
                (x[step % 3] * step + x[1:]).sum()  # nodes that die at once
            return x
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        heard = 0
        for attempt in range(300):
            try:
                ek.op(forever).reference(np.ones(4))
            except KeyboardInterrupt:
                heard += 1
        print(heard, ek.op(lambda x: x + 1)(np.ones(1)))
    """
    assert processes.run(code) == "300 [2.]"
