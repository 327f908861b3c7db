"""The training examples learn what they promise, and the gallery's ops compute what their papers say."""

import re
import runpy
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from processes import ROOT

EXAMPLES = ROOT / "examples"
gallery = runpy.run_path(str(EXAMPLES / "custom_ops.py"))


@pytest.fixture
def output_of(monkeypatch, capsys):
    def run(name):
        monkeypatch.setattr(sys, "argv", [name])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr()

    return run


def test_the_convnet_reads_held_out_digits(output_of):
    printed = output_of("train_convnet.py")
    assert float(re.search(r"held-out images: ([\d.]+)%", printed.out)[1]) >= 97
    assert "100%|" in printed.err


def test_the_perceptron_learns_the_gates_with_the_same_bits_on_any_threads(output_of):
    lines = [line.split() for line in output_of("minibatch_mlp.py").out.splitlines()]
    gates = {"AND": [0, 0, 0, 1], "OR": [0, 1, 1, 1], "NAND": [1, 1, 1, 0], "XOR": [0, 1, 1, 0]}
    for line, (name, truth) in zip(lines[:4], gates.items(), strict=True):
        assert line[0] == name
        np.testing.assert_allclose(np.array(line[1:5], float), truth, atol=0.01)
    assert [line[1] for line in lines[4:]] == ["1", "2", "5"]
    assert len({line[3] for line in lines[4:]}) == 1


def test_the_gallery_checks_its_gradients(output_of):
    errors = re.findall(r"gradient error (\S+)", output_of("custom_ops.py").out)
    assert len(errors) == 8
    assert all(float(error) < 1e-6 for error in errors)


def patches(x, size, padding):
    """[N, C, R, S, P, Q]"""
    return F.pad(x, [padding] * 4).unfold(2, size, 1).unfold(3, size, 1).permute(0, 1, 4, 5, 2, 3)


def correlation(a, b):
    return (a[:, :, None, None] * patches(b, 9, 4)).mean(1)


def involution(x, kernel):
    return (patches(x, 3, 1) * kernel.repeat_interleave(x.shape[1] // kernel.shape[1], 1)).sum((2, 3))


def deformable_conv(x, offset, weight):
    height, width = x.shape[2:]
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")

    def tap(r, s):
        across, down = columns + s - 1 + offset[:, r, s, 1], rows + r - 1 + offset[:, r, s, 0]
        grid = 2 * torch.stack([across / (width - 1), down / (height - 1)], -1) - 1
        return torch.einsum("nchw,kc->nkhw", F.grid_sample(x, grid, align_corners=True), weight[:, :, r, s])

    return sum(tap(r, s) for r in range(3) for s in range(3))


def locally_connected(x, weight):
    return torch.einsum("ncrspq,kcrspq->nkpq", patches(x, 3, 0), weight)


class AdderDistance(torch.autograd.Function):
    @staticmethod
    def forward(context, pixel, weight):
        context.difference = pixel - weight
        return -context.difference.abs()

    @staticmethod
    def backward(context, cotangent):
        return cotangent * F.hardtanh(-context.difference), cotangent * context.difference


def adder_conv(x, weight):
    pairs = torch.broadcast_tensors(patches(x, 3, 1)[:, None], weight[..., None, None])
    return AdderDistance.apply(*pairs).sum((2, 3, 4))


def neighbourhood_attention(query, key, value):
    def near(size):
        places = torch.arange(size)
        return (places[:, None].clip(1, size - 2) - places).abs() <= 1

    mask = torch.kron(near(query.shape[1]), near(query.shape[2]))
    attended = F.scaled_dot_product_attention(*(x.flatten(1, 2) for x in (query, key, value)), mask)
    return attended.unflatten(1, query.shape[1:3])


def log_matmul(a, b):
    return (a.exp() @ b.exp()).log()


def selective_scan(x, delta, a, b, c):
    state, outputs = 0, []
    for t in range(len(x)):
        state = (delta[t, :, :, None] * a).exp() * state + (delta[t] * x[t])[:, :, None] * b[t, :, None]
        outputs.append((state * c[t, :, None]).sum(2))
    return torch.stack(outputs)


@pytest.mark.parametrize("op", gallery["GALLERY"], ids=lambda op: op.__name__)
def test_a_gallery_op_against_pytorch(op):
    args = gallery["GALLERY"][op]
    tensors = [torch.tensor(arg, requires_grad=True) for arg in args]
    wanted = globals()[op.__name__](*tensors)
    np.testing.assert_allclose(op(*args), wanted.detach().numpy(), atol=1e-11, strict=True)
    cotangent = np.random.default_rng(2).standard_normal(wanted.shape)
    wanted.backward(torch.tensor(cotangent))
    for found, tensor in zip(gallery["gradients"](op, args, cotangent), tensors, strict=True):
        np.testing.assert_allclose(found, tensor.grad.numpy(), atol=1e-11, strict=True)
