"""What PyTorch gives, in float64, for an entry of `cases.py`."""

import warnings

import numpy as np
import torch
import torch.nn.functional as F

from einkern.testing.cases import results

# PyTorch's fused kernels refuse to differentiate these arguments, so their places among the floats are left unchecked.
_WITHOUT_GRADIENT = {"batch_norm": (1, 2), "nll_loss": (1,), "cross_entropy": (1,)}


def upscale(x, shape):
    for axis, count in enumerate(shape):
        x = x.index_select(axis, torch.arange(count) * x.shape[axis] // count)
    return x


def batch_norm_train(x, weight, bias, eps=1e-5):
    axes = (0, *range(2, x.ndim))
    return F.batch_norm(x, None, None, weight, bias, True, eps=eps), x.mean(axes), x.var(axes, correction=0)


def ctc_loss(scores, targets, input_lengths, target_lengths, blank=0, reduction="mean", zero_infinity=False):
    """PyTorch's gradient is right only through `log_softmax`, so each frame's normaliser is taken out and put back."""
    counted = torch.arange(len(scores))[:, None] < input_lengths
    losses = F.ctc_loss(scores.log_softmax(2), targets, input_lengths, target_lengths, blank, "none", zero_infinity)
    losses = losses - (scores.logsumexp(2) * counted).sum(0) * (losses != 0)
    return {"none": losses, "sum": losses.sum(), "mean": (losses / target_lengths.clamp(min=1)).mean()}[reduction]


_OUR_OWN = {"upscale": upscale, "batch_norm_train": batch_norm_train, "ctc_loss": ctc_loss}


def expected(case, floats):
    """(results, a cotangent for the first that `floats[0].dtype` holds exactly, the gradient of each float or None)."""
    function = _OUR_OWN.get(case.name) or getattr(F, case.name)
    second = case.args[1] if len(case.args) > 1 else None
    fused = second is not None and (case.name == "batch_norm" or np.asarray(second).dtype.kind != "f")
    frozen = _WITHOUT_GRADIENT.get(case.name, ()) if fused else ()
    frozen = (2, 3) if case.name == "binary_cross_entropy_with_logits" else frozen
    tensors = [torch.tensor(array.astype("float64"), requires_grad=n not in frozen) for n, array in enumerate(floats)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of implicit dims, broadcast targets and uneven padding
        outputs = results(case.call(function, tensors, torch.tensor))
    cotangent = np.asarray(np.random.default_rng(1).standard_normal(outputs[0].shape)).astype(floats[0].dtype)
    outputs[0].backward(torch.tensor(cotangent.astype("float64")))
    gradients = [
        None if n in frozen else np.zeros(tensor.shape) if tensor.grad is None else tensor.grad.numpy()
        for n, tensor in enumerate(tensors)
    ]
    return [output.detach().numpy() for output in outputs], cotangent, gradients
