import math

import numpy as np
import pytest
import torch
from oracles import arrays, assert_close, assert_matches_torch, assert_same, assert_second_order_matches_torch

import einkern as ek

# Each is run with `xp` as einkern and as PyTorch, on x[3, 4] and v[4].
CASES = {
    "arithmetic": lambda xp, x, v: -x * v - x / (v * v + 1) + x % v + x * x,
    "exponentials": lambda xp, x, v: xp.exp(x) * xp.expm1(v) + xp.log(abs(x)) + xp.log1p(v * v),
    "roots": lambda xp, x, v: xp.sqrt(abs(x)) + xp.rsqrt(abs(v)),
    "curves": lambda xp, x, v: xp.sin(x) * xp.cos(v) + xp.tanh(x) * xp.sigmoid(v) + xp.erf(x),
    "powers": lambda xp, x, v: abs(x) ** v + x**2 + x**3 + abs(v) ** -0.75 + abs(x) ** 0.3 + 2.0**x + v**0 + v**1,
    "steps": lambda xp, x, v: xp.floor(x) * v + xp.ceil(v) + xp.round(x) + xp.sign(x) * x + (x > 0) * v,
    "choices": lambda xp, x, v: xp.where(x > v, x * v, xp.exp(v)) + xp.maximum(x, v) * xp.minimum(v, x * x),
    "reductions": lambda xp, x, v: (x * v).sum(0) * x.mean() + xp.logsumexp(x, 0) + (x + v).max() * x.min(),
    "products": lambda xp, x, v: (x * v).prod(0) + x.prod() + x @ v @ x,
    "views": lambda xp, x, v: x.T.reshape(2, 6)[:, 1::2].sum(0)[:, None] * v[-1] + x[1:2] * xp.sin(x)[..., :1],
    "joins": lambda xp, x, v: xp.concatenate([x, v[None] * v], 0) * xp.stack([v, x[0], x[2] * v, -v], 1),
    "cumsum": lambda xp, x, v: xp.cumsum(x * v, 1) * v,
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("check", [assert_matches_torch, assert_second_order_matches_torch], ids=["first", "second"])
def test_agrees_with_pytorch(run, check, name):
    case = CASES[name]
    check(run, lambda *values: case(ek, *values), lambda *tensors: case(torch, *tensors), *arrays((3, 4), (4,)))


def gradient(run, function, *values):
    return run(ek.grad(lambda x: ek.sum(function(x))), np.array(values, np.float64)).tolist()


def test_ties_and_corners(run):
    assert gradient(run, ek.max, [1, 3], [3, 0]) == [[0, 1], [0, 0]]
    assert gradient(run, lambda x: ek.min(x.T), [1, 0], [0, 0]) == [[0, 0], [1, 0]]
    assert gradient(run, ek.max, 2, math.nan, 7) == [0, 1, 0]
    assert gradient(run, lambda x: ek.maximum(x, 1) + 4 * ek.minimum(x, x), 0, 1, 2) == [4, 4.5, 5]
    assert gradient(run, abs, -2, 0, 2) == [-1, 0, 1]
    assert gradient(run, ek.prod, 0, 2, 3) == [6, 0, 0]
    assert gradient(run, lambda x: x**1.5 + x.astype("int32") + x.argmax(), 0, 4) == [0, 3]
    assert gradient(run, lambda x: x[0] ** x[1], 0, 0) == [0, 0]


def test_a_recomputed_maximum_is_found_exactly_once(run):
    a, b, c = arrays((50, 67), (50, 67), (50, 67), dtype=np.float32)
    got = run(ek.grad(lambda c, a, b: ek.max(a * b + c, 1).sum()), c, a, b)
    assert_same((got != 0).sum(1), np.ones(50, np.int64))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ek.where(x > 0, ek.sqrt(x), x),
        lambda x: ek.where(x <= 0, x, ek.where(x < 9, ek.sqrt(x), ek.log(x - 9))),
        lambda x: ek.where(x[::-1] > 0, ek.sqrt(x)[::-1], x[::-1]),
        lambda x: ek.where(ek.stack([x, x]) > 0, ek.sqrt(x), x) / 2,
        lambda x: ek.where(x > 0, ek.op(ek.sqrt)(x), x),
        lambda x: ek.concatenate([x[:2], ek.sqrt(x)[2:]]),
    ],
    ids=["plain", "nested", "view", "broadcast", "inlined", "sliced"],
)
def test_a_branch_not_taken_contributes_zero(run, function):
    assert gradient(run, function, -1, 0, 4) == [1, 1, 0.25]


def test_a_nan_in_the_branch_taken_survives(run):
    got = gradient(run, lambda x: ek.where(x < 0, ek.sqrt(x)[::-1][::-1], x), -1, 4)
    assert_same(got, [math.nan, 1])


def test_a_cotangent_that_happens_to_be_zero_still_has_a_derivative(run):
    def f(x):
        return ek.where(ek.arange(2) < 1, ek.sin(x)[::-1] ** 2, 0).sum()

    assert gradient(run, ek.grad(f), 0, 0) == [0, 2]


def test_derivatives_nest_to_any_order(run):
    f = ek.sin
    for _ in range(5):
        f = ek.grad(f)
    assert_close(run(f, np.float64(0.3)), np.cos(0.3))


def test_a_gradient_has_the_type_of_its_primal(run):
    x, y = np.full(3000, 3, np.float16), np.float64(2)
    dx, dy, dz = run(ek.grad(lambda x, y, z: (x * y * z).sum(), (0, 1, 2)), x, y, 0.5)
    assert_same(dx, np.ones(3000, np.float16))
    assert_same(dy, np.asarray(4500.0))
    assert_same(dz, np.asarray(18000, np.float32))
