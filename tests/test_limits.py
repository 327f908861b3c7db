"""Programs at the stated limits work, those beyond are refused, and deep ones need no recursion."""

import functools

import numpy as np
import pytest
from oracles import assert_close, assert_same, normal

import einkern as ek
from einkern.ir import traverse
from einkern.language import limits


def nest(wrap, depth, core):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), core)


def test_rank(run):
    x = normal(2, 3, *[1] * (limits.MAX_RANK - 3), 2)
    assert_close(run(ek.grad(lambda x: (x.T * x.T).sum(0).sum()), x), 2 * x)
    for beyond in (lambda x: x[None], lambda x: x * ek.index("i", 2), lambda x: ek.zeros((1,) * 70)):
        with pytest.raises(ek.ShapeError, match=r"(?s)may have 32 axes.*test_limits"):
            run(beyond, x)
    with pytest.raises(ek.ShapeError, match="not 33"):
        run(lambda x: x, x[None])


def test_an_endless_loop_is_refused():
    def endless(x):
        while True:
            x = +x

    with pytest.raises(ek.TraceError, match=r"(?s)beyond 500,000 operations.*ek\.scan.*x = \+x"):
        ek.op(endless)(np.ones(3))


def test_gradients_that_multiply_nodes_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 2000)
    with pytest.raises(ek.TraceError, match="beyond 2,000 operations"):
        nest(ek.grad, 30, ek.tanh)(np.float32(1))


def test_nested_arguments():
    deepest = nest(lambda inner: [inner], limits.MAX_NESTING - 2, 3.0)
    assert ek.op(lambda x: x)(deepest) == deepest
    cycle = []
    cycle.append(cycle)
    for beyond in (nest(lambda inner: {"key": inner}, 5000, 3.0), cycle):
        for call in (functools.partial(ek.op(lambda x: x), beyond), ek.op(functools.partial(lambda x: x, beyond))):
            with pytest.raises(ek.TraceError, match="lists, tuples and dicts may nest only 64 deep"):
                call()


WRAPPERS = {
    "op": lambda inner: ek.op(lambda x: inner(x)),
    "grad": lambda inner: ek.grad(lambda x: inner(x) * x),
    "vmap": lambda inner: lambda x: ek.vmap(lambda _, x: inner(x), (0, None), None)(ek.zeros(1), x),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_nested_functions(kind):
    def function(depth):
        return ek.op(lambda x: nest(WRAPPERS[kind], depth, lambda x: 1.0)(x))

    assert function(limits.MAX_NESTING - 1).reference(np.float32(2)) == 1
    with pytest.raises(ek.TraceError, match="may nest only 64 deep"):
        function(5000)(np.float32(2))


def test_an_op_that_calls_itself():
    @ek.op
    def halve(x):
        return ek.where(x < 1, x, halve(x / 2))

    with pytest.raises(ek.TraceError, match=r"(?s)nest only 64 deep.*halve\(x / 2\)"):
        halve(np.float32(9))


def test_nested_scans():
    def twice(inner):
        return lambda x: ek.scan(lambda carry, _: (inner(carry), None), x, length=2)[0]

    assert ek.op(nest(twice, limits.MAX_SCAN_NESTING, lambda x: x + 1))(np.float32(0)) == 256
    with pytest.raises(ek.TraceError, match="scans may nest only 8 deep"):
        ek.op(nest(twice, limits.MAX_SCAN_NESTING + 1, lambda x: x + 1))(np.float32(0))


def test_a_network_of_200_layers_and_its_gradient():
    def network(xp, x, weights):
        for weight in weights:
            x = x + xp.maximum(x @ weight, 0)
        return x.sum()

    x, weights = normal(3, 4), [normal(4, 4, seed=layer) / 50 for layer in range(200)]
    value, gradient = ek.value_and_grad(functools.partial(network, ek))(x, weights)
    assert_close(value, network(np, x, weights))
    assert_close((gradient * x).sum(), value)  # it is homogeneous of degree 1


def test_a_chain_of_reshapes_keeps_its_subscripts_short(verified_traces):
    def shuffle(x):
        for _ in range(201):
            x = x.T.reshape(3, 5)
        return x

    sizes = []
    op = ek.op(lambda x: sizes.append(len(traverse.subexpressions((y := shuffle(x)).expr))) or y)
    assert_same(op(normal(3, 5)), shuffle(normal(3, 5)))
    assert sizes[0] < 200


@pytest.mark.parametrize("rows", [1 << 21, 1 << 40])
def test_a_workspace_that_cannot_be_allocated(rows):
    @ek.op
    def history(x, k):
        steps = ek.scan(lambda carry, _: (carry + 1, carry), ek.zeros(1 << 24) + x, length=rows)[1]
        return steps[k, k]

    with pytest.raises(MemoryError):
        history(np.float32(1), 2)
    assert ek.op(lambda x: x + 1)(np.float32(1)) == 2
