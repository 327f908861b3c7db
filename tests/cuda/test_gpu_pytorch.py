"""CUDA tensors. Their data needs a real GPU; what is traced around it needs none."""

import pytest
import torch
from gpu_checks import ON_HARDWARE
from torch._subclasses import FakeTensorMode

import einkern as ek

on_hardware = pytest.mark.skipif(not ON_HARDWARE, reason="needs a GPU, and a CUDA build of PyTorch")


def scaled(x, w, gain):
    return gain * ek.tanh(x @ w)


def test_results_are_on_the_device_of_the_arguments():
    with FakeTensorMode():
        y = ek.op(scaled)(torch.empty(3, 5, device="cuda:1"), torch.empty(5, 7, device="cuda:1"), 2.0)
    assert (y.shape, str(y.device)) == ((3, 7), "cuda:1")


@on_hardware
@pytest.mark.parametrize("wrap", [lambda op: op, torch.compile], ids=["eager", "compiled"])
def test_autograd_on_a_side_stream(wrap):
    with torch.cuda.stream(torch.cuda.Stream()):
        x, w = (torch.randn(40, 40, device="cuda", dtype=torch.float64, requires_grad=True) for _ in range(2))
        found, wanted = wrap(ek.op(scaled))(x, w, 2.0), 2 * torch.tanh(x @ w)
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, w)) for y in (found, wanted)))


@on_hardware
def test_out_and_mixed_devices():
    add, x = ek.op(lambda x, y: x + y), torch.ones(9, device="cuda")
    add(x, x, out=x)
    assert x.tolist() == [2] * 9
    with pytest.raises(ek.DeviceError, match="on the CPU"):
        add(x, torch.ones(9))
