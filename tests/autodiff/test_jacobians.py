"""`jacobian` and `hessian`, against PyTorch's."""

import numpy as np
import pytest
import torch
from oracles import arrays, assert_close, assert_same, normal

import einkern as ek
from einkern.language.tree import flatten, map_leaves


def assert_all_close(got, want):
    assert flatten(got)[1] == flatten(want)[1]
    for ours, theirs in zip(flatten(got)[0], flatten(want)[0], strict=True):
        assert_close(ours, theirs)


def layer(xp, params, x):
    hidden = xp.tanh(x @ params["w"] + params["b"][0])
    return {"hidden": hidden, "rest": [(hidden * hidden).sum(), x[:1] * 2, xp.cumsum(x, 1) ** 2]}


@pytest.mark.parametrize("argnums", [0, 1, (1, 0), (0,)])
def test_nested_arguments_and_results(run, argnums):
    w, b, x = arrays((3, 4), (4,), (2, 3))
    args = {"w": w, "b": [b]}, x
    got = run(ek.jacobian(lambda *args: layer(ek, *args), argnums), *args)
    assert_all_close(
        got, torch.func.jacrev(lambda *args: layer(torch, *args), argnums)(*map_leaves(torch.tensor, args))
    )


@pytest.mark.parametrize("argnums", [0, (0, 1)])
def test_hessians_of_scalars_and_vectors(run, argnums):
    def function(xp):
        return lambda x, y: (xp.sin(x @ y).sum(), xp.cumprod(x, 1)[0] * y)

    args = arrays((2, 3), (3,))
    want = torch.func.jacrev(torch.func.jacrev(function(torch), argnums), argnums)(*map(torch.tensor, args))
    assert_all_close(run(ek.hessian(function(ek), argnums), *args), want)


def test_outside_an_op_with_aux_and_constants():
    @ek.op
    def cubes(x, count, *, scale=1):
        return scale * ek.sum(x**3), count + 1

    x = normal(4)
    assert_all_close(ek.jacobian(cubes, has_aux=True)(x, np.int64(2), scale=2), (6 * x * x, np.int64(3)))
    assert_all_close(ek.hessian(cubes, -2, True)(x, np.int64(2)), (np.diag(6 * x), np.int64(3)))
    assert ek.hessian(cubes) is ek.hessian(cubes)


def test_under_vmap_and_grad(run):
    x = normal(5, 3)
    assert_close(run(ek.vmap(ek.jacobian(ek.sin)), x), np.cos(x)[..., None] * np.eye(3))
    shared = ek.vmap(ek.hessian(lambda w, row: (w @ row) ** 2), (None, 0))
    assert_close(run(shared, x[0], x), 2 * x[:, :, None] * x[:, None])
    assert_close(run(ek.grad(lambda x: ek.jacobian(ek.sin)(x).sum()), x), -np.sin(x))


def test_through_a_rule_and_a_gather(run):
    rounded = ek.op(lambda x: ek.round(x))
    rounded.defvjp(lambda cotangent, output, x: (2 * cotangent,))
    picks = np.array([2, 0, 2, 1])
    assert_close(run(ek.jacobian(lambda x, picks: rounded(x)[picks]), normal(3), picks), 2 * np.eye(3)[picks])


def test_constant_empty_and_half(run):
    x = normal(3, dtype="float16")
    got = run(ek.jacobian(lambda x: (ek.ones(2), x[:0], 2 * x, 1.0)), x)
    for found, want in zip(got, (np.zeros((2, 3)), np.zeros((0, 3)), 2 * np.eye(3), np.zeros(3)), strict=True):
        assert_same(found, want.astype("float16"))


def test_dynamic_axes_take_one_trace():
    traces = []
    hessian = ek.hessian(ek.op(lambda x: traces.append(x) or ek.logsumexp(x), dynamic={"x": (0,)}))
    counts = set()
    for size in (5, 9, 2):
        chances = np.exp(normal(size)) / np.exp(normal(size)).sum()
        assert_close(hessian(normal(size)), np.diag(chances) - np.outer(chances, chances))
        counts.add(len(traces))
    assert len(counts) == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: ek.jacobian(ek.sin)(x > 0), "with respect to floats"),
        (lambda x: ek.jacobian(ek.argmax)(x), "of floats"),
        (lambda x: ek.hessian(ek.sin, 1)(x), "argnums=1"),
        (lambda x: ek.jacobian(ek.sin, has_aux=True)(x), "has_aux"),
        (lambda x: ek.hessian(x), "takes a function"),
    ],
)
def test_mistakes(interpret, body, message):
    with pytest.raises(ek.TraceError, match=rf"(?s){message}.*test_jacobians\.py:{body.__code__.co_firstlineno}"):
        interpret(body, normal(3))
