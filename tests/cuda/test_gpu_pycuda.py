"""GPUArrays, through the real PyCUDA. `build_pycuda.sh` builds it where there is no CUDA toolkit."""

import threading

import numpy as np
import pytest
from gpu_checks import assert_close, normal, on_gpu, whole, with_gradients
from workloads import suite

import einkern as ek

WORKLOADS = {workload.name: workload for workload in suite(small=True)}


@pytest.fixture
def driver(gpu):
    import pycuda.driver

    pycuda.driver.init()
    return pycuda.driver


@pytest.fixture
def gpuarray(driver):
    """With a context of PyCUDA's own, as `pycuda.autoinit` makes."""
    import pycuda.gpuarray

    context = driver.Device(0).make_context()
    yield pycuda.gpuarray
    context.pop()


@pytest.mark.parametrize("name", ["matmul", "layer_norm_train", "max_pool_train", "perceptron_train"])
def test_workloads(gpuarray, name):
    function, *arguments = with_gradients(WORKLOADS[name].ours, *WORKLOADS[name].inputs())
    op = ek.op(function)
    out, _, gradients = op(*map(gpuarray.to_gpu, arguments))
    assert_close([array.get() for array in (out, *gradients)], op.reference(*arguments))


def test_views_numbers_captures_checks_and_out(gpuarray):
    table, x = normal(5), gpuarray.to_gpu(np.arange(12).reshape(3, 4) % 5)

    @ek.op
    def look_up(labels, scale):
        i, j = ek.indices("i j")
        return ek.tensor((i, j), ek.asarray(table)[labels[i, j]] * scale)

    out = gpuarray.to_gpu(np.zeros((3, 2), "float32"))
    assert look_up(x[:, 1::2], 2.0, out=out) is out
    np.testing.assert_array_equal(ek.to_device(out, "cpu"), 2 * table[x.get()[:, 1::2]])
    assert look_up(x[:0], 2.0).shape == (0, 4)
    with pytest.raises(ek.BoundsError):
        look_up(gpuarray.to_gpu(np.full((3, 4), 5)), 2.0)


def test_results_come_from_the_allocator_of_the_argument(gpuarray):
    from pycuda.tools import DeviceMemoryPool

    pool = DeviceMemoryPool()
    x = gpuarray.to_gpu(whole(3), allocator=pool.allocate)
    result = ek.op(lambda x: x + 1)(x)
    assert (pool.active_blocks, result.shape) == (2, (3,))


def test_other_arrays_mix_only_in_the_primary_context(driver, gpuarray):
    add, ours = ek.op(lambda x, y: x + y), on_gpu(whole(3))
    with pytest.raises(ek.DeviceError, match="autoprimaryctx"):
        add(ours, gpuarray.to_gpu(whole(3)))
    primary = driver.Device(0).retain_primary_context()
    primary.push()
    try:
        np.testing.assert_array_equal(add(ours, gpuarray.to_gpu(whole(3))).get(), 2 * whole(3))
    finally:
        primary.pop()


def test_a_thread_with_no_context(gpuarray):
    x, messages = gpuarray.to_gpu(whole(3)), []

    def work():
        with pytest.raises(ek.DeviceError) as caught:
            ek.op(lambda x: x + 1)(x)
        messages.append(str(caught.value))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert "context.push()" in messages[0]


def test_out_of_memory(standin, gpuarray):
    with pytest.raises(ek.DeviceError, match=r"out of memory.*free some"):
        ek.op(lambda x: x + ek.zeros(1 << 32))(gpuarray.to_gpu(whole(1)))
