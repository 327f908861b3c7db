"""Gradients, types and corners of the less common functions. `test_numpy_style.py` has their ordinary values."""

import math
from math import inf, nan

import numpy as np
import pytest
import torch
from oracles import arrays, assert_close, assert_matches_torch, assert_same, assert_second_order_matches_torch, normal

import einkern as ek

UNARY = ["tan", "asin", "acos", "atan", "erfc", "exp2", "log2", "log10"]
DIFFERENTIABLE = {
    **{name: lambda xp, x, y, name=name: getattr(xp, name)(x * x / 16) * y for name in UNARY},
    "atan2": lambda xp, x, y: xp.atan2(x, y) + xp.atan2(y, x * x) + xp.atan2(x, x),
    "logaddexp": lambda xp, x, y: xp.logaddexp(x, y),
    "cumprod": lambda xp, x, y: xp.cumprod(x * (x > -0.3), 1) + xp.cumprod(y, 0),
    "roll": lambda xp, x, y: xp.roll(x, (1, -2), (0, 1)) * xp.roll(y, 7),
    "triangles": lambda xp, x, y: xp.tril(x, 1) + xp.triu(x * y, -1),
}


@pytest.mark.parametrize("function", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
def test_gradients(run, function):
    for compare in (assert_matches_torch, assert_second_order_matches_torch):
        compare(run, lambda *xs: function(ek, *xs), lambda *xs: function(torch, *xs), *arrays((4, 5), (5,)))


def test_cumprod_has_exact_gradients_at_zeros(run):
    assert_same(run(ek.grad(lambda x: x.cumprod().sum()), np.array([2.0, 0, 3, 0, 5])), np.array([1.0, 8, 0, 0, 0]))


def test_logaddexp_at_special_values(run):
    x = np.array([0.0, -0.0, 1, 800, -800, 1e308, -1e308, 5e-324, inf, -inf, nan])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(lambda x: ek.logaddexp(x[:, None], x), x), np.logaddexp(x[:, None], x), 1e-15)
    slopes = run(ek.vmap(ek.grad(ek.logaddexp, (0, 1))), np.array([3, -inf, -inf, inf]), np.array([3, 0, -inf, 0]))
    assert np.array(slopes).tolist() == [[0.5, 0, 0, 1], [0.5, 1, 0, 0]]
    assert_close(run(ek.hessian(lambda x: ek.logaddexp(x[0], x[1])), np.ones(2)), np.array([[1, -1], [-1, 1]]) / 4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_gradient_of_atan2_has_the_whole_range(run, dtype):
    info = np.finfo(dtype)
    sizes = np.array([info.smallest_normal, info.smallest_normal**0.6, 1, info.max**0.6, info.max / 64], dtype)
    slopes = ek.vmap(ek.grad(ek.atan2, (0, 1)))
    np.testing.assert_allclose(run(slopes, 3 * sizes, 4 * sizes), [0.16 / sizes, -0.12 / sizes], 16 * info.eps)
    assert np.array(run(slopes, 0 * sizes, 0 * sizes)).tolist() == [[0] * 5] * 2


def test_types(interpret):
    def types(half, whole):
        for function in [
            *(getattr(ek, name) for name in UNARY),
            lambda x: ek.atan2(2, x),
            lambda x: ek.logaddexp(x, 2),
        ]:
            results = function(half), function(whole), function(whole > 0), function(0.5) * half
            assert [result.dtype.name for result in results] == ["float16", "float32", "float32", "float16"]
        return ek.cumprod(half), ek.cumprod(whole), ek.tril(whole), ek.linspace(half, 1), ek.linspace(0, 1), ek.eye(2)

    results = interpret(types, np.ones(2, "float16"), np.ones(2, "int8"))
    assert [result.dtype.name for result in results] == ["float16", "int64", "int8", "float16", "float32", "float32"]
    assert ek.op(lambda: ek.linspace(0, 1, 2) @ ek.eye(2), default_dtype="float64").reference().dtype == "float64"


def test_a_python_number_is_computed_in_float64(run):
    assert_close(run(lambda one: one * ek.erfc(20) * 1e175, np.ones(())), math.erfc(20) * 1e175)


@pytest.mark.parametrize(("start", "stop", "num"), [(-1, 1, 21), (0.1, 0.7, 50), (0, 1e-323, 9), (3, 3, 4)])
def test_linspace_has_numpys_bits(run, start, stop, num):
    got = run(lambda x: (ek.linspace(x, stop, num), ek.linspace(start, stop, num, dtype="float32")), np.float64(start))
    assert_same(got[0], np.linspace(start, stop, num))
    assert_same(got[1], np.linspace(start, stop, num, dtype="float32"))


def test_triangles_drop_nan(run):
    x = np.full((3, 3), nan)
    assert_same(run(lambda x: ek.tril(x), x), np.tril(x))


def test_shifts_and_diagonals_may_be_data_or_indices(run):
    x, ks = normal(3, 4), np.array([-5, 0, 1, 6])

    def both(x, k):
        return ek.roll(x, k, 1), ek.triu(x, k), ek.grad(lambda y: ek.sum(ek.roll(y, k, 1) * x))(x)

    rolled, upper, back = run(ek.vmap(both, (None, 0)), x, ks)
    assert_same(rolled, np.stack([np.roll(x, k, 1) for k in ks]))
    assert_same(upper, np.stack([np.triu(x, k) for k in ks]))
    assert_same(back, np.stack([np.roll(x, -k, 1) for k in ks]))
    assert_same(run(lambda x, k: ek.roll(x, k), x, 5), np.roll(x, 5))


def test_dynamic_axes():
    def several(xp, x):
        rows, columns = x.shape
        made = xp.eye(rows, columns, dtype="float64"), xp.linspace(x[0], 1, rows)
        return xp.roll(x, 3, 0), xp.roll(x, -1), xp.tril(x), x.cumprod(0), *xp.split(x, 2, 1), *xp.split(x, [1]), *made

    traces, counts = [], set()
    op = ek.op(lambda x: traces.append(x) or several(ek, x), dynamic={"x": (0, 1)})
    for shape in [(5, 6), (2, 18), (1, 4)]:
        for got, want in zip(op(normal(*shape)), several(np, normal(*shape)), strict=True):
            assert_close(got, want)
        counts.add(len(traces))
    assert len(counts) == 1
    with pytest.raises(ek.ShapeError, match="2 equal pieces"):
        op(normal(3, 5))


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        (lambda x: ek.split(x, 2, 1), ek.ShapeError, "2 equal pieces"),
        (lambda x: ek.split(x, 0), ek.ShapeError, "0 equal pieces"),
        (lambda x: ek.split(x, x.argmax()), ek.TraceError, "known when the op is compiled"),
        (lambda x: ek.roll(x, 0.5), ek.TraceError, "by integers"),
        (lambda x: ek.roll(x, (1, 2, 3), (0, 1)), ek.ShapeError, "3 shifts with 2 axes"),
        (lambda x: ek.roll(x, 1, 2), ek.ShapeError, "no axis 2"),
        (lambda x: ek.tril(x.sum()), ek.ShapeError, "needs positional axes"),
        (lambda x: ek.triu(x, 0.5), ek.TraceError, "one integer"),
        (lambda x: ek.eye(-1), ek.ShapeError, "not -1"),
        (lambda x: ek.linspace(0, 1, -1), ek.ShapeError, "length of linspace"),
        (lambda x: ek.linspace(0, 1, 2.5), ek.TraceError, "must be an integer"),
        (lambda x: ek.cumprod(x, 2), ek.ShapeError, "no axis 2"),
    ],
)
def test_mistakes(interpret, body, kind, message):
    with pytest.raises(kind, match=rf"(?s){message}.*test_functions\.py:{body.__code__.co_firstlineno}"):
        interpret(body, normal(2, 3))
