"""`sgd_step` and `adamw_step` follow `torch.optim`, step for step."""

import numpy as np
import pytest
import torch

import einkern as ek


def nested(arrays):
    first, second, third = arrays
    return {"conv": (first, second), "rest": [third, None]}


def flat(tree):
    return [*tree["conv"], tree["rest"][0]]


def follow(optimiser, options, take_step, states, dtype="float64", rtol=1e-12):
    """Runs both for five steps. `take_step(params, grads, *states, step)` works in place."""
    rng = np.random.default_rng(0)
    arrays = [np.asarray(rng.standard_normal(shape), dtype) for shape in [(3, 5, 7), (19,), ()]]
    tensors = [torch.tensor(array.astype("float64"), requires_grad=True) for array in arrays]
    theirs = optimiser(tensors, **options)
    params, states = nested(arrays), [nested(map(np.zeros_like, arrays)) for _ in range(states)]
    for step in range(1, 6):
        grads = [np.asarray(rng.standard_normal(array.shape), dtype) for array in arrays]
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = torch.tensor(grad.astype("float64"))
        theirs.step()
        take_step(params, nested(grads), *states, step)
        for ours, tensor in zip(flat(params), tensors, strict=True):
            np.testing.assert_allclose(ours, tensor.detach().numpy(), rtol=rtol, atol=rtol)


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"momentum": 0.8, "weight_decay": 0.1}], ids=str)
def test_sgd(options):
    def take_step(params, grads, velocity, step):
        ek.nn.sgd_step(params, grads, velocity, 0.1, **options, out=(params, velocity))

    follow(torch.optim.SGD, {"lr": 0.1, **options}, take_step, states=1)


@pytest.mark.parametrize("options", [{}, {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.3}], ids=str)
@pytest.mark.parametrize(("dtype", "rtol"), [("float64", 1e-12), ("float32", 1e-6)])
@pytest.mark.parametrize("counter", [int, np.int32])
def test_adamw(options, dtype, rtol, counter):
    def take_step(params, grads, m, v, step):
        ek.nn.adamw_step(params, grads, m, v, counter(step), 0.5, **options, out=(params, m, v))

    follow(torch.optim.AdamW, {"lr": 0.5, **options}, take_step, states=2, dtype=dtype, rtol=rtol)


def test_none_is_a_fresh_state_or_a_frozen_parameter():
    x = np.array([1.0, 2.0])
    params, velocity = ek.nn.sgd_step([x, x], [x, None], None, 0.5, 0.9, 1.0)
    np.testing.assert_array_equal(params, [[0, 0], [1, 2]])
    np.testing.assert_array_equal(velocity, [[2, 4], [0, 0]])


def test_half_parameters_and_float32_moments_keep_their_dtypes():
    param, moment = np.ones(5, "float16"), np.zeros(5, "float32")
    new, m, v = ek.nn.adamw_step(param, param / 4096, moment, moment, 1, 0.25, weight_decay=0)
    np.testing.assert_array_equal(new, np.full(5, 0.75, "float16"), strict=True)
    assert m.dtype == v.dtype == np.float32
    np.testing.assert_allclose(v, 0.001 / 4096**2, rtol=1e-6)


def test_without_momentum_an_old_velocity_is_ignored():
    x = np.array([1.0])
    assert ek.nn.sgd_step(x, x, np.array([np.inf]), 0.5, 0.0) == (0.5, 1.0)
