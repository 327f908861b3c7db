"""Graphs of `torch.compile` on a GPU. Without one, each segment's tensors are copied to the stand-in and back."""

import copy

import pytest
import torch
from gpu_checks import ON_HARDWARE
from torch import nn
from torch.testing import assert_close

import einkern as ek
from einkern.dynamo import segment
from einkern.interop.cuda.device import Gpu
from einkern.interop.cuda.libraries import OWN
from einkern.interop.pytorch.memory import as_numpy
from einkern.jit.arguments import layout_of
from einkern.jit.launcher import Device
from einkern.runtime.cuda.driver import primary_driver


class ThroughTheStandIn(Device):
    def bind(self, variant, results, given, unwraps):
        count = len(variant.arguments)

        def launch(items):
            there = [ek.to_device(as_numpy(x), "cuda") if torch.is_tensor(x) else x for x in items]
            layouts = tuple(map(layout_of, there))  # a view with gaps arrives without them
            fitted = variant if layouts[:count] == variant.arguments else variant.at(layouts[:count])
            gpu = Gpu(primary_driver(0), OWN, count)
            outcomes = gpu.bind(fitted, layouts[count:], there, False)[0](there)
            for tensor, result in zip(items[count:], there[count:], strict=True):
                as_numpy(tensor)[...] = ek.to_device(result, "cpu")
            return outcomes

        return launch, ()


@pytest.fixture
def device(gpu, monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    if ON_HARDWARE:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        return "cuda"
    monkeypatch.setattr(segment, "device_of", lambda _: torch.device("cuda"))
    monkeypatch.setattr(segment, "device_for", lambda _: ThroughTheStandIn())
    return "cpu"


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(9, 8), nn.Sequential(nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8))

    def forward(self, ids):
        x = self.mix(self.embed(ids).mT).mT
        return nn.functional.scaled_dot_product_attention(x, x.relu(), x, is_causal=True)


def test_a_training_step(device):
    model, ids = Mixer().to(device), torch.randint(9, (2, 5), device=device)
    twin = copy.deepcopy(model)
    for each in (torch.compile(twin, backend="einkern", options={"fallback": False}), model):
        each(ids).sin().sum().backward()
    ours, theirs = ([*each.buffers(), *(weight.grad for weight in each.parameters())] for each in (twin, model))
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_frozen_weights_dynamic_sizes_and_checks(device):
    model = Mixer().to(device).eval()
    fast = torch.compile(model, backend="einkern", dynamic=True, options={"fallback": False, "freeze": True})
    for shape in ((2, 5), (3, 11)):
        ids = torch.randint(9, shape, device=device)
        assert_close(fast(ids), model(ids), rtol=1e-4, atol=1e-4)
    with pytest.raises(IndexError):
        fast(ids - 9)
