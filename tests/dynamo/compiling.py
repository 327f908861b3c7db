import copy

import torch
from torch.testing import assert_close

import einkern as ek


def compiled(function, dynamic=False, fullgraph=True, **options):
    """Nothing may fall back, unless the options say so."""
    options = {"fallback": False} | options
    return torch.compile(function, backend="einkern", dynamic=dynamic, fullgraph=fullgraph, options=options)


def step(model, *inputs):
    """The output, the gradients of the parameters and of those inputs that want one, and the buffers afterwards."""
    output = model(*inputs)
    is_module = isinstance(model, torch.nn.Module)
    leaves = [*(model.parameters() if is_module else ()), *(x for x in inputs if getattr(x, "requires_grad", False))]
    cotangent = torch.linspace(-1, 1, output.numel(), dtype=output.dtype).view(output.shape)
    return output, torch.autograd.grad(output, leaves, cotangent), list(model.buffers()) if is_module else []


def assert_trains_like_eager(model, *calls, dynamic=False, tolerance=1e-4):
    """Each call is a tuple of inputs. All but the first must compile nothing."""
    ours = compiled(copy.deepcopy(model), dynamic)
    for number, inputs in enumerate(calls):
        before = ek.cache_info()
        assert_close(step(ours, *inputs), step(model, *inputs), rtol=tolerance, atol=tolerance)
        assert not number or ek.cache_info() == before
    return ours
