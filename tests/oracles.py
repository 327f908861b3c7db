"""Inputs, and comparisons with NumPy and PyTorch."""

import numpy as np
import torch

import einkern as ek


def normal(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def arrays(*shapes, dtype=np.float64):
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def assert_same(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


def assert_close(got, want):
    """For float64 results."""
    want = want.detach().numpy() if isinstance(want, torch.Tensor) else np.asarray(want)
    np.testing.assert_allclose(got, want, rtol=1e-10, atol=1e-11, strict=True)


def assert_matches_torch(run, ours, theirs, *inputs):
    """Compares the result, and the gradient of every input for a random cotangent."""
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    result = theirs(*tensors)
    seed = normal(*result.shape, seed=99)
    gradients = torch.autograd.grad(result, tensors, torch.from_numpy(seed), materialize_grads=True)

    def both(seed, *inputs):
        out, pullback = ek.vjp(ours, *inputs)
        return out, *pullback(seed)

    for got, want in zip(run(both, seed, *inputs), (result, *gradients), strict=True):
        assert_close(got, want)


def assert_second_order_matches_torch(run, ours, theirs, *inputs):
    """The same for the first input's gradient of the sum of the result's sines."""

    def their_gradient(*tensors):
        return torch.autograd.grad(theirs(*tensors).sin().sum(), tensors[0], create_graph=True)[0]

    assert_matches_torch(run, ek.grad(lambda *values: ek.sin(ours(*values)).sum()), their_gradient, *inputs)
