"""CUDA tensors. Their data needs a CUDA build of PyTorch; what is traced around it does not.

On the stand-in PyTorch can copy but not compute, so what is expected is worked out on the CPU.
"""

import gc
import weakref

import numpy as np
import pytest
import torch
from gpu_checks import ON_HARDWARE, WITH_PYTORCH, Foreign, on_gpu, whole
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import einkern as ek

X, W = torch.from_numpy(whole(40, 24)) / 8, torch.from_numpy(whole(24, 24)) / 8


@pytest.fixture
def cuda(request):
    if not (ON_HARDWARE or WITH_PYTORCH):
        pytest.skip("needs a CUDA build of PyTorch")
    request.getfixturevalue("gpu")


def mixed(x):
    """It has workspace, a captured array and a check."""
    return ek.tanh(x @ ek.asarray(W.numpy()))[x[:, 0].astype("int64") + 1] @ x.T


def gradients(function, *tensors):
    tensors = [tensor.requires_grad_() for tensor in tensors]
    result = function(*tensors)
    return [each.cpu() for each in (result, *torch.autograd.grad(result, tensors, X.to(result.device)))]


def scaled(x, w, gain):
    return gain * ek.tanh(x @ w)


def test_results_are_on_the_device_of_the_arguments():
    with FakeTensorMode():
        y = ek.op(scaled)(torch.empty(3, 5, device="cuda:1"), torch.empty(5, 7, device="cuda:1"), 2.0)
    assert (y.shape, str(y.device)) == ((3, 7), "cuda:1")


@pytest.mark.parametrize("backend", [None, "aot_eager", "einkern"])
def test_autograd_on_a_side_stream(cuda, backend):
    op = ek.op(scaled)
    function = torch.compile(lambda x, w: op(x, w, 2.0), backend=backend) if backend else lambda x, w: op(x, w, 2.0)
    with torch.cuda.stream(torch.cuda.Stream()):
        found = gradients(function, X.cuda(), W.cuda())
    assert_close(found, gradients(lambda x, w: 2 * torch.tanh(x @ w), X.clone(), W.clone()))


def test_views_empty_tensors_out_and_mixed_devices(cuda):
    add, x = ek.op(lambda x, y: x + y), X.cuda()
    for view in (lambda x: x, lambda x: x.T, lambda x: x[:0], lambda x: x.view(-1)[1:], lambda x: x[:, 1::2]) * 2:
        assert_close(add(view(x), torch.tensor(1.0)).cpu(), view(X) + 1)
        assert add(view(x), 1.0, out=torch.empty_like(view(x))).is_cuda
    add(x[:24], x[:24].T, out=x[:24])
    assert_close(x[:24].cpu(), X[:24] + X[:24].T)
    with pytest.raises(ek.DeviceError, match="on the CPU"):
        add(x, X)


def test_results_and_workspace_are_pytorch_s_memory(cuda):
    op, x = ek.op(mixed), X.cuda()
    op(x)
    torch.cuda.reset_peak_memory_stats()
    before, result = torch.cuda.memory_allocated(), op(x)
    assert 0 < result.nbytes <= torch.cuda.memory_allocated() - before < torch.cuda.max_memory_allocated() - before


def test_record_stream_keeps_a_result_from_being_reused(cuda):
    op, x, side, copy = ek.op(lambda x, gain: gain * x), X.cuda(), torch.cuda.Stream(), torch.empty_like(X.cuda())
    result = op(x, 2.0)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        copy.copy_(result)
    result.record_stream(side)
    del result
    assert_close(op(x, 3.0).cpu(), 3 * X)
    side.synchronize()
    assert_close(copy.cpu(), 2 * X)


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_graph_replays_with_new_values(cuda, is_warm):
    op, x, graph = ek.op(mixed), X.cuda(), torch.cuda.CUDAGraph()
    if is_warm:
        op(x)
    with torch.cuda.graph(graph):
        result = op(x)
    for values in (X, X.flip(0)):
        x.copy_(values)
        other = op(W.cuda())
        graph.replay()
        assert_close([result.cpu(), other.cpu()], [op(values), op(W)])


def test_a_second_device(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    result = ek.op(mixed)(X.to("cuda:1"))
    assert (str(result.device), torch.cuda.current_device()) == ("cuda:1", 0)
    assert_close(torch.from_numpy(ek.to_device(result, "cpu")), ek.op(mixed)(X))
    with pytest.raises(ek.DeviceError, match="cuda:1 and cuda:0"):
        ek.op(lambda x, y: x + y)(result, torch.empty_like(result, device="cuda:0"))


def test_a_tensor_beside_other_libraries_arrays(cuda):
    add, foreign, own = ek.op(lambda x, y, z: x + y + z), Foreign(X.numpy()), on_gpu(X.numpy())
    alive = weakref.ref(foreign)
    with torch.cuda.stream(torch.cuda.Stream()):
        result = add(X.cuda(), foreign, own)
        add(result, foreign, 1.0, out=own)
        del foreign
        assert_close(result.cpu(), 3 * X)
    np.testing.assert_array_equal(ek.to_device(own, "cpu"), 4 * X.numpy() + 1)
    gc.collect()
    assert alive() is None


def test_a_tensor_beside_a_reversed_or_read_only_array(cuda):
    add, values = ek.op(lambda x, y: x + y), X.numpy()[::-1, ::-2]
    x, backwards, out = X[:, :12].contiguous(), Foreign(values), Foreign(np.zeros_like(X)[::-1, :12])
    fixed = backwards.view(data=(backwards.__cuda_array_interface__["data"][0], True))
    assert_close(add(x.cuda(), fixed).cpu().numpy(), x.numpy() + values)
    add(x.cuda(), backwards, out=out)
    assert_close(ek.to_device(out, "cpu"), x.numpy() + values)
    with pytest.raises(ek.ShapeError, match="read-only"):
        add(x.cuda(), 1.0, out=fixed)
