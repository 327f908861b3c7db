"""Arguments, results, `out=` and errors."""

import copy
import gc
import threading
import types

import ml_dtypes
import numpy as np
import pytest
from gpu_checks import Foreign, assert_close, check, normal, on_gpu, run, whole
from processes import run as run_process

import einkern as ek
from einkern.interop.dlpack import borrow
from einkern.runtime.cuda.driver import current_ordinal, primary_driver
from einkern.runtime.cuda.pool import pool_of


def host(array):
    return ek.to_device(array, "cpu")


def centred(x):
    return x - ek.mean(x, axis=0)


def gather(table, labels):
    n = ek.index("n")
    return ek.tensor(n, table[labels[n]])


def calls(standin, *kinds):
    return [line for line in standin.take_log() if line.split()[0] in kinds]


class Producer:
    """An array of a library that speaks only DLPack."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return self.array.__dlpack__(stream=-1)

    def __array_namespace__(self):
        return types.SimpleNamespace(from_dlpack=type(self))


@pytest.mark.parametrize("dtype", ["bool", "int16", ml_dtypes.bfloat16, ">f4"])
def test_to_device_and_back(gpu, dtype):
    x = whole(4, 6, dtype=dtype)
    for array in (x, x.T, x[::-1, ::2], x[:0], x[0, 0]):
        there = ek.to_device(array, "cuda")
        assert (there.shape, there.device) == (array.shape, "cuda:0")
        assert ek.to_device(there, "cuda:0") is there
        np.testing.assert_array_equal(host(there), array)


def test_nested_arguments_and_numbers(gpu):
    def step(state, rate, count, flag, gain):
        return {"w": state["w"] - rate * state["g"][0] * gain, "n": ek.where(flag, count + 1, 0)}

    op, state = ek.op(step), {"w": normal(5), "g": [normal(5)]}
    for numbers in [(0.5, -(2**40), True, np.float16(3)), (-2.0, 7, False, np.float16(0.5))]:
        compiles = ek.cache_info().compiles
        assert_close(host(op(on_gpu(state), *numbers)), op.reference(state, *numbers))
    assert ek.cache_info().compiles == compiles


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[::-1, ::2],
        lambda x: x[1:, :8],
        lambda x: x.T,
        lambda x: np.broadcast_to(x[0], (20, 20)),
        lambda x: x.ravel()[1:321].reshape(16, 20),
    ],
)
def test_views_are_read_in_place(gpu, view):
    check(lambda x: (x + 1, ek.sum(x, axis=1), x @ x.T), view(whole(20, 20)), tolerance=0)


def test_offsets_beyond_32_bits(standin):
    rows, columns, x = 5, 1 << 29, whole(8, dtype="int8")
    driver = primary_driver(0)
    with driver.current():
        block = pool_of(driver).take(rows * columns)  # never touched, but for the corner
        driver.upload(block.address + 4 * columns, x.view("uint8"), 0)
    huge = Foreign(x).view(shape=(rows, columns), strides=None, data=(block.address, False))
    corner = ek.op(lambda huge, labels: gather(huge[:, :8], labels))
    np.testing.assert_array_equal(host(corner(huge, on_gpu(np.array([4, 4])))), [x, x])


def test_results_follow_the_order_of_their_argument(gpu):
    assert ek.op(lambda x: x + 1)(on_gpu(whole(3, 5).T)).strides == (4, 20)


def test_gradients_outside_an_op(gpu):
    x = on_gpu(whole(7))
    out, pullback = ek.vjp(lambda x: x * x, x)
    ek.op(lambda x: x * 0)(x, out=x)
    np.testing.assert_array_equal(host(pullback(out)[0]), 2 * whole(7) ** 3)


def test_out_in_place_needs_no_copy(standin):
    op, x, y = ek.op(lambda x, y: (x + y, 2 * y)), on_gpu(whole(9, 4)), on_gpu(whole(9, 4))
    out = x, y
    standin.take_log()
    assert op(x, y, out=out) is out
    assert calls(standin, "launch", "allocate") == ["launch 0"]
    np.testing.assert_array_equal(host(out), [2 * whole(9, 4)] * 2)


@pytest.mark.parametrize("function", [lambda x: x + x.T, lambda x: x @ x, lambda x: x[::-1] * 2, centred])
def test_out_is_as_if_all_inputs_were_read_first(gpu, function):
    op, x = ek.op(function), on_gpu(whole(32, 32))
    op(x, out=x)
    assert_close(host(x), op.reference(whole(32, 32)))


def test_out_with_strides_and_a_shifted_overlap(gpu):
    memory = Foreign(np.arange(200, dtype="float32"))
    ek.op(lambda x: -x)(memory.view(shape=(90,)), out=memory.view(4, shape=(90,), strides=(8,)))
    wanted = np.arange(200, dtype="float32")
    wanted[1:181:2] = -np.arange(90)
    np.testing.assert_array_equal(host(memory), wanted)


def test_bad_outs_are_refused(gpu):
    op, x = ek.op(lambda x: (x, x + 1)), Foreign(whole(4))
    y, address = on_gpu(whole(4)), x.__cuda_array_interface__["data"][0]
    for out, kind, message in [
        ((y, y), ek.ShapeError, "overlap each other"),
        ((y, x.view(strides=(0,))), ek.ShapeError, "overlaps itself"),
        ((y, x.view(shape=(3,))), ek.ShapeError, "returns the shape"),
        ((y, x.view(data=(address, True))), ek.ShapeError, "read-only"),
        ((y, whole(4)), ek.DeviceError, "`out` is on the CPU"),
    ]:
        with pytest.raises(kind, match=message):
            op(x, out=out)


def test_checks_raise_and_leave_the_gpu_usable(gpu):
    table = whole(5, 3)
    for label in (-1, 5):
        with pytest.raises(ek.BoundsError, match=f"subscript {label} is outside"):
            run(ek.op(gather), table, np.array([0, label]))
    with pytest.raises(ZeroDivisionError):
        run(ek.op(lambda a: 1 // a), np.array([1, 0]))
    check(gather, table, np.array([4, 0]))


def test_a_warm_call_only_launches(standin):
    op, x = ek.op(centred), on_gpu(normal(600, 8))
    op(op(x))
    standin.take_log()
    op(op(x))
    assert set(standin.take_log()) == {"launch 0"}
    ek.op(gather)(x, on_gpu(np.array([1])))
    assert calls(standin, "download", "synchronise")[1:] == ["download 0", "synchronise 0"]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", ml_dtypes.bfloat16, "float32"])
def test_dlpack_both_ways(gpu, dtype):
    x = Producer(ek.to_device(whole(3, 5, dtype=dtype).T, "cuda"))
    result = ek.op(lambda x: x[::-1])(x)
    assert isinstance(result, Producer) and x.streams == [1]
    np.testing.assert_array_equal(host(result), whole(3, 5, dtype=dtype).T[::-1], strict=True)


def test_a_capsule_keeps_its_memory(standin):
    memory = borrow(on_gpu(whole(3)))
    gc.collect()
    assert on_gpu(whole(3)).__cuda_array_interface__["data"][0] != memory.address


def test_a_second_device(standin):
    op, x = ek.op(lambda x, y: x + y), ek.to_device(on_gpu(whole(3)), "cuda:1")
    result = op(x, copy.copy(x))
    assert result.device == "cuda:1" and current_ordinal() == 0
    np.testing.assert_array_equal(host(result), 2 * whole(3))
    with pytest.raises(ek.DeviceError, match=r"on cuda:1 and cuda:0; .*to_device"):
        op(x, on_gpu(whole(3)))
    with pytest.raises(ek.DeviceError, match=r"cuda:2 .*nvidia-smi"):
        ek.to_device(whole(3), "cuda:2")


def test_threads_share_an_op(standin):
    op, results = ek.op(centred), {}

    def work(n):
        results[n] = [run(op, normal(600, 8) * n) for _ in range(3)]

    threads = [threading.Thread(target=work, args=(n,)) for n in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close([results[n] for n in range(1, 5)], [[op.reference(normal(600, 8) * n)] * 3 for n in range(1, 5)])


def test_nothing_falls_back_to_the_cpu(gpu):
    x, add = on_gpu(whole(3)), ek.op(lambda x, y: x + y)
    for attempt, message in [
        (lambda: add(x, whole(3)), "an argument is on the CPU and other arrays are on cuda:0"),
        (lambda: add.reference(x, x), "to_device"),
        (lambda: np.asarray(x), "to_device"),
        (lambda: ek.to_device(x, "gpu"), "unknown device"),
        (lambda: add(x, Foreign(whole(4)).view(2, shape=(3,))), "misaligned"),
        (lambda: ek.op(ek.scalar(lambda v: v + 1))(x), "CPU only"),
    ]:
        with pytest.raises(ek.DeviceError, match=message):
            attempt()


def test_out_of_memory_comes_after_the_pool_has_given_back_its_own(standin):
    x = on_gpu(whole(1))
    pool_of(primary_driver(0)).release()
    before = standin.set_free_bytes(10_000)
    try:
        for length in (2000, 1500, 2200):
            ek.op(lambda x, length=length: x + ek.zeros(length))(x)
        with pytest.raises(ek.DeviceError, match=r"allocate 16,384 bytes \(out of memory\); free some"):
            ek.op(lambda x: x + ek.zeros(4096))(x)
        ek.op(lambda x: x + ek.zeros(2000))(x)
        assert host(ek.op(lambda x: x * ek.asarray(np.ones(2000, "float32")).sum())(x)) == 2000 * whole(1)
    finally:
        standin.set_free_bytes(before)


def test_a_failed_launch_is_reported(standin):
    with pytest.raises(ek.DeviceError, match=r"launch failure.*CUDA_LAUNCH_BLOCKING"):
        host(ek.op(lambda x: x + 1)(Foreign(whole(4)).view(shape=(4000,))))


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("sys.modules['cuda.bindings'] = None", "`cuda` extra"),
        ("pass", "no CUDA driver|no CUDA-capable device"),
    ],
)
def test_a_machine_without_cuda(setup, message):
    code = f"""
        import re, sys
        {setup}
        try:
            ek.to_device(np.ones(3), "cuda")
        except ek.DeviceError as problem:
            print(bool(re.search({message!r}, str(problem))) or problem)
    """
    assert run_process(code, CUDA_VISIBLE_DEVICES="") == "True"


def test_the_cpu_imports_nothing_of_this():
    code = """
        import sys
        ek.op(lambda x: x + 1)(np.ones(3))
        print([name for name in sys.modules if "cuda" in name or "compiler.gpu" in name])
    """
    assert run_process(code) == "[]"
