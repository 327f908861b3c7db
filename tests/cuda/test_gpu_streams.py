"""Streams, lifetimes and graphs. The stand-in runs work as late as it may, so a missing wait gives a wrong value."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
from gpu_checks import Foreign, assert_close, on_gpu, whole
from imitations import Unordered, call, capturing, install_cupy, new_stream, write

import einkern as ek
from einkern.interop.dlpack import borrow
from einkern.runtime.cuda import pool

X, TABLE = whole(40, 24), whole(24, 24) + 5


def host(array):
    return ek.to_device(array, "cpu")


def twice_mixed(x):
    """It has workspace, a captured array, and a kernel that runs at load."""
    return x @ (ek.asarray(TABLE) @ ek.asarray(TABLE).T) @ x.T


def address_of(array):
    return array.__cuda_array_interface__["data"][0]


def late(values, stream):
    """An array whose values are still queued on its stream."""
    array = Foreign(np.zeros_like(values), stream)
    write(address_of(array), values, stream)
    return array


@pytest.fixture
def cupy(standin, monkeypatch):
    cupy = install_cupy(standin, monkeypatch)
    cupy.stream.ptr = new_stream()
    return cupy


def test_the_stand_in_defers_work_and_enforces_the_rules_of_capture(standin):
    stream = new_stream()
    array = late(X, stream)
    assert not host(array.view(stream=None)).any() and host(array).any()
    for name, *arguments in [("cuMemAlloc", 8), ("cuStreamSynchronize", stream), ("cuCtxSynchronize",)]:
        with pytest.raises(AssertionError, match="previous error during capture"), capturing(stream):
            call(name, *arguments)


def test_a_call_is_ordered_before_and_after_the_streams_of_its_arrays(standin):
    first, second = new_stream(), new_stream()
    x, y, z = late(X, first), late(2 * X, second), ek.op(lambda x: 4 * x)(on_gpu(X))
    result = ek.op(lambda x, y, z: x + y + z)(x, y, z)
    write(address_of(y), 0 * X, second)
    assert not host(y).any()
    assert_close(host(result), 7 * X)


def test_out_on_another_stream_goes_through_a_temporary(standin):
    x = late(X[:24], new_stream())
    ek.op(lambda y, x: x.T + y)(late(TABLE, new_stream()), x, out=x)
    assert_close(host(x), X[:24].T + TABLE)


def test_no_handle_of_a_destroyed_stream_is_kept(standin):
    op, stream = ek.op(twice_mixed), new_stream()
    result = op(late(X, stream))
    call("cuStreamDestroy", stream)
    assert_close([host(result), host(op(on_gpu(X)))], [op.reference(X)] * 2)


def test_a_borrowed_argument_lives_until_its_kernel_has_run(standin):
    x = Unordered(standin, X)
    result, alive = ek.op(lambda x: x + 1)(x), weakref.ref(x)
    del x
    gc.collect()
    assert_close(host(result), X + 1)
    assert alive() is None


@pytest.mark.parametrize(
    "export", [lambda array, stream: borrow(array, stream=stream).address, lambda x, _: address_of(x)]
)
def test_an_exported_result_is_not_reused_while_its_consumer_may_read_it(standin, monkeypatch, export):
    monkeypatch.setattr(pool, "_MOST_RETURNED", 3)
    op, x, stream, copy = ek.op(lambda x, gain: gain * x), on_gpu(X), new_stream(), Foreign(0 * X)
    addresses = set()
    for gain in range(1, 12):
        result = op(x, float(gain))
        host(result)
        addresses.add(address := export(result, stream))
        call("cuMemcpyDtoDAsync", address_of(copy), address, X.nbytes, stream)
        del result
        host(op(x, -1.0))
        assert_close(host(copy.view(stream=stream)), gain * X)
    assert len(addresses) < 8


def test_pinned_memory_may_be_overwritten_once_it_is_uploaded(gpu):
    address = call("cuMemHostAlloc", X.nbytes, 0)
    pinned = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), X.shape)
    pinned[...] = X
    there = ek.to_device(pinned, "cuda")
    pinned[...] = 0
    assert_close(host(there), X)


def test_results_and_workspace_come_from_the_library_of_the_arguments(standin, cupy):
    op, x = ek.op(twice_mixed), cupy.asarray(X)
    op(x)
    standin.take_log()
    result = op(x)
    log, launch = standin.take_log(), f"launch {standin.number(cupy.stream.ptr)}"
    assert [line.split()[0] for line in log[:2]] == ["allocate"] * 2 and set(log[2:]) == {launch}
    assert cupy.in_use == {x.data.ptr, result.data.ptr}
    assert_close(host(result), op.reference(X))


def test_a_library_s_array_beside_others(standin, cupy):
    result = ek.op(lambda x, y, z: x + y + z)(
        ek.op(lambda x: -x)(on_gpu(X)), late(3 * X, new_stream()), cupy.asarray(X)
    )
    assert isinstance(result, cupy.ndarray)
    assert_close(host(result), 3 * X)


def test_even_a_first_call_can_be_captured_and_outlives_its_op(standin, cupy):
    op, x = ek.op(twice_mixed), cupy.asarray(X)
    with capturing(cupy.stream.ptr) as replay:
        result = op(x)
    del op
    gc.collect()
    pool.pool_of(on_gpu(X)._driver).release()
    for values in (X, X[::-1].copy()):
        x.set(values)
        replay()
        assert_close(host(result), ek.op(twice_mixed).reference(values))


def test_a_graph_keeps_the_workspace_that_no_library_gave(standin):
    op, stream = ek.op(twice_mixed), new_stream()
    x = late(X, stream)
    host(op(x))
    with capturing(stream) as replay:
        result = op(x)
    assert result.__cuda_array_interface__["stream"] == 1
    others = [on_gpu(np.ones_like(X)) for _ in range(4)]
    replay()
    call("cuStreamSynchronize", stream)
    assert_close(host([result, *others]), [op.reference(X)] + [np.ones_like(X)] * 4)


def test_a_check_in_a_graph_is_an_assertion_that_names_its_line(standin, cupy):
    table, labels = cupy.asarray(X), cupy.asarray(np.array([3, 0]))
    with capturing(cupy.stream.ptr) as replay:
        result = ek.op(lambda table, labels: table[labels])(table, labels)
    replay()
    assert_close(host(result), X[[3, 0]])
    labels.set(np.array([3, 40]))
    replay()
    with pytest.raises(ek.DeviceError, match=r"test_gpu_streams.py:\d+: Assertion `the subscript \? is outside .* 40`"):
        host(result)


@pytest.mark.parametrize(("size", "max_steps"), [(24, None), (40_000, 30), (40_000, None)])
def test_a_while_loop_in_a_graph(standin, cupy, size, max_steps):
    op = ek.op(lambda x: ek.while_loop(lambda y: y.sum() > 1, lambda y: y / 4, x, max_steps))
    values = np.ones(size, "float32")
    x = cupy.asarray(values)
    if size > 24 and not max_steps:
        with capturing(cupy.stream.ptr), pytest.raises(ek.DeviceError, match="max_steps"):
            op(x)
        return
    with capturing(cupy.stream.ptr) as replay:
        result = op(x)
    for gain in (0, 1):
        x.set(gain * values)
        replay()
        assert_close(host(result), op.reference(gain * values))


def test_the_captured_arrays_of_dead_ops_go_back_to_the_driver(standin, cupy, monkeypatch):
    monkeypatch.setattr(pool, "_MOST_RETURNED_BYTES", TABLE.nbytes)
    ek.op(twice_mixed)(cupy.asarray(X))
    gc.collect()
    standin.take_log()
    ek.op(twice_mixed)(cupy.asarray(X))
    assert "free" in standin.take_log()
