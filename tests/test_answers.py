"""Corners at which a number is easily wrong. tests/cuda runs the same tests on the GPU."""

import math
from math import inf

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import einkern as ek


@pytest.fixture(params=["reference", "compiled"])
def call(request, verified_traces):
    """`call(op, *args)`"""
    return lambda op, *args: (op.reference if request.param == "reference" else op)(*args)


def test_a_scatter_adds_small_terms_to_a_large_total(call):
    def total(at, terms):
        n = ek.index("n")
        return ek.scatter_add((5000,), (at[n],), terms[n], over=n)

    terms = np.array([2.0**24, *[1] * 3000], np.float32)
    assert call(ek.op(total), np.zeros(len(terms), np.int32), terms)[0] == 2**24 + 3000


@pytest.mark.parametrize("dynamic", [None, {"ids": (0,)}])
def test_the_gradient_of_a_frequent_row_does_not_drift(call, dynamic):
    slope = ek.grad(ek.op(lambda table, ids: (table[ids] / 255).sum(), dynamic=dynamic))
    found = call(slope, np.zeros((3000, 2), np.float32), np.zeros(100_000, np.int64))
    assert_allclose(found[:2], [[100_000 / 255] * 2, [0, 0]], rtol=1e-6)


def test_an_impossible_path_has_no_gradient(call):
    both = ek.value_and_grad(lambda x: ek.logsumexp(ek.logsumexp(x, 1)))
    value, slope = call(both, np.array([[-inf, -inf], [0, 0]], np.float32))
    assert_allclose([value, *slope.flat], [math.log(2), 0, 0, 0.5, 0.5], rtol=1e-6)
    value, slope = call(both, np.full((2, 2), -inf, np.float32))
    assert (value, slope.tolist()) == (-inf, [[0, 0], [0, 0]])


def test_a_hidden_markov_model_with_unreachable_states(call):
    def likelihood(transitions, start, library=ek):
        for _ in range(3):
            start = library.logsumexp(start[:, None] + transitions, 0)
        return library.logsumexp(start, 0)

    allowed = np.eye(6, dtype=bool) | np.eye(6, k=1, dtype=bool)
    transitions, start = np.where(allowed, -0.7, -inf), np.array([0, *[-inf] * 5])
    finite = [torch.tensor(np.maximum(x, -1e4)) for x in (transitions, start)]
    assert_allclose(call(ek.grad(likelihood), transitions, start), torch.func.grad(likelihood)(*finite, torch))


@pytest.mark.parametrize("value", [2, 0.1, 0])
def test_equal_values_have_a_deviation_with_no_gradient(call, value):
    x = np.array([[value] * 7, range(7)], np.float32)
    assert_allclose(call(ek.grad(lambda x: ek.std(x, 1).sum()), x), [[0] * 7, np.arange(-3, 4) / 14], atol=1e-7)


def test_a_norm_is_euclidean_and_flat_at_zero(call):
    def norms(x):
        i, j = ek.indices("i j")
        slope = ek.grad(lambda x: ek.norm(x, axis=1).sum())
        curvature = ek.grad(lambda x: slope(x)[:, 0].sum())
        return ek.norm(x), ek.norm(x, 0, keepdims=True), ek.tensor(i, ek.norm(x[i, j], over=j)), slope(x), curvature(x)

    wanted = 5, [[3, 4]], [0, 5], [[0, 0], [0.6, 0.8]], [[0, 0], [16 / 125, -12 / 125]]
    for got, want in zip(call(ek.op(norms), np.array([[0.0, 0], [3, 4]])), wanted, strict=True):
        assert_allclose(got, want, strict=False)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_dynamic_scan_may_subscript_by_its_step(call, reverse):
    def total(x):
        return ek.scan(lambda c, t: (c + x[t], None), x, ek.arange(x.shape[0]), reverse=reverse)[0]

    op = ek.op(total, dynamic={"x": (0,)})
    assert call(op, np.arange(3.0)).tolist() == [3, 4, 5]
    assert call(op, np.arange(5.0)).tolist() == [10, 11, 12, 13, 14]


@pytest.mark.parametrize("dynamic", [None, {"x": (0,)}])
def test_a_step_that_subscripts_too_far_is_caught(call, dynamic):
    op = ek.op(lambda x: ek.scan(lambda c, t: (c + x[t + 1], None), 0.0, ek.arange(x.shape[0]))[0], dynamic=dynamic)
    with pytest.raises(ek.BoundsError, match="3"):
        call(op, np.arange(3.0))


@pytest.mark.parametrize("shape", [(), (1,), (2, 1)])
def test_a_rule_in_a_scan_may_take_a_weight(call, shape):
    times = ek.op(lambda a, b: a * b)
    times.defvjp(lambda g, y, a, b: (g * b, ek.clip(g * a, 0, 2)))  # each step is clipped on its own
    slope = ek.grad(lambda x, w: ek.scan(lambda c, r: (c + times(r, w), None), w * 0, x)[0].sum(), (0, 1))
    of_x, of_w = call(slope, np.multiply.outer([1.0, 2, 3], np.ones(shape)), np.full(shape, 2.0))
    assert (of_x.shape, set(of_x.flat), of_w.shape, set(of_w.flat)) == ((3, *shape), {2}, shape, {5})


@pytest.mark.parametrize("shape", [(2, 1), (1, 2), (1, 1)])
def test_higher_derivatives_of_a_scan_at_an_extent_of_one(call, shape):
    def last(x):
        return ek.scan(lambda c, r: (ek.grad(lambda u: ek.sin(u * r).sum())(c), None), x[0], x)[0].sum()

    def unrolled(x):
        carry = x[0]
        for row in x:
            carry = row * torch.cos(carry * row)
        return carry.sum()

    x = np.full(shape, 0.5)
    wanted = torch.func.grad(lambda x: (torch.func.grad(unrolled)(x) ** 2).sum())(torch.tensor(x))
    assert_allclose(call(ek.grad(lambda x: (ek.grad(last)(x) ** 2).sum()), x), wanted)


def test_a_reshape_may_tie_two_dynamic_axes(call):
    op = ek.op(lambda x: x.reshape(x.shape[0], x.shape[0]), dynamic={"x": (0, 1)})
    assert [call(op, np.eye(n)).trace() for n in (5, 3)] == [5, 3]
    with pytest.raises(ek.ShapeError):
        call(op, np.ones((3, 4)))


def test_a_python_bool_is_a_number(call):
    op = ek.op(lambda x, b: x * ek.stack([-b, +b, abs(b), b + b]))
    assert call(op, np.ones(1), True).tolist() == [-1, 1, 1, 2]


def test_float64_may_be_the_default(call):
    def weak(x, t):
        return t + ek.sin(0.13 * ek.arange(480_000))[-1], x * 0.1, x / 3, ek.zeros(()) + 0.1, ek.arange(0.1, 1)

    found = call(ek.op(weak, default_dtype="float64"), np.array(1), 288.123456789)
    assert_allclose(np.hstack(found), [288.123456789 + math.sin(0.13 * 479_999), 0.1, 1 / 3, 0.1, 0.1], rtol=1e-14)
    assert {part.dtype.name for part in call(ek.op(weak), np.array(1), 0.5)} == {"float32"}


def test_the_innermost_default_counts(call):
    tenth = ek.op(lambda n: n * 0.1)
    narrow, wide = (ek.op(tenth, default_dtype=name) for name in ("float32", "float64"))
    outer = ek.op(lambda n, x: (tenth(n), narrow(n), ek.op(narrow, default_dtype=float)(n), x * 0.1))
    found = call(ek.op(outer, default_dtype="float64"), np.ones(2, int), np.ones(2, np.float32))
    assert [part.dtype.name for part in found] == ["float64", "float32", "float64", "float32"]
    assert call(ek.vmap(wide), np.ones((2, 2), int)).dtype == np.float64


def test_captured_arrays_can_be_read_again(call):
    w = np.ones(1)
    op = ek.op(lambda x: (x * w).sum(), dynamic={"x": (0,)})
    slope = ek.grad(op)
    assert (call(op, np.ones(2)), call(slope, np.ones(2))[0]) == (2, 1)
    w[:] = 3
    assert call(op, np.ones(2)) == 2
    op.retrace()
    assert (call(op, np.ones(2)), call(op, np.ones(3)), call(slope, np.ones(2))[0]) == (6, 9, 3)
