"""The gradient of a read, for every kind of subscript."""

import math
import random

import numpy as np
import pytest
import torch.nn.functional as F
from oracles import arrays, assert_close, assert_matches_torch, assert_same, assert_second_order_matches_torch, normal

import einkern as ek
from einkern.ir import build, traverse
from einkern.ir.dtypes import FLOAT32
from einkern.ir.nodes import Apply, Array, Scatter, Stage
from einkern.language import tracing


def convolution(stride, padding, dilation, groups):
    def conv(x, w):
        n, k, c, r, s = ek.indices("n k c r s")
        p, q = (
            ek.index(name, (size + 2 * padding - dilation * (width - 1) - 1) // stride + 1)
            for name, size, width in zip("pq", x.shape[2:], w.shape[2:], strict=True)
        )
        channel = k // (w.shape[0] // groups) * w.shape[1] + c
        pixel = x.padded(0)[n, channel, p * stride + r * dilation - padding, q * stride + s * dilation - padding]
        return ek.tensor((n, k, p, q), ek.sum(pixel * w[k, c, r, s], over=(c, r, s)))

    return conv


def gradient_ir(function, *shapes):
    def body(*values):
        out, pullback = ek.vjp(function, *values)
        return pullback(ek.asarray(np.ones(out.shape, np.float32)))

    inputs = [Array(slot, FLOAT32, shape, build.dense_strides(shape), False) for slot, shape in enumerate(shapes)]
    return traverse.nodes(*tracing.trace(body, [tracing.Parameter(array, False) for array in inputs]).results)


CONVOLUTIONS = [(1, 1, 1, 1), (2, 1, 1, 2), (3, 0, 1, 6), (2, 2, 2, 3), (2, 3, 3, 1), (4, 1, 2, 2)]


@pytest.mark.parametrize("options", CONVOLUTIONS, ids=str)
def test_convolution(run, options):
    x, w = arrays((2, 6, 11, 13), (12, 6 // options[3], 3, 2))
    assert_matches_torch(run, convolution(*options), lambda x, w: F.conv2d(x, w, None, *options), x, w)


def test_the_gradient_of_a_convolutions_gradient(run):
    x, w = arrays((1, 4, 7, 6), (6, 2, 3, 3))
    assert_second_order_matches_torch(run, convolution(2, 1, 1, 2), lambda x, w: F.conv2d(x, w, None, 2, 1, 1, 2), x, w)


@pytest.mark.parametrize("options", CONVOLUTIONS, ids=str)
def test_both_backward_passes_of_a_convolution_are_plain_contractions(options):
    nodes = gradient_ir(convolution(*options), (2, 6, 31, 33), (12, 6 // options[3], 3, 3))
    sums = [node for node in nodes if isinstance(node, Stage) and node.over]
    assert not any(isinstance(node, Scatter) for node in nodes)
    assert len(sums) >= 2 and {node.body.op for node in sums} == {"mul"}
    assert not any(isinstance(factor, Apply) for node in sums for factor in node.body.args)


def test_max_pool(run):
    def pool(x):
        c, p, r = ek.index("c"), ek.index("p", 6), ek.index("r", 3)
        return ek.tensor((c, p), ek.max(ek.tanh(x).padded(-math.inf)[c, 2 * p + r - 1], over=r))

    assert_matches_torch(run, pool, lambda x: F.max_pool1d(x.tanh(), 3, 2, 1), normal(3, 11))


def test_a_gather_scatters_and_a_scatter_gathers(run):
    ids = np.array([3, 0, 3, 1])

    def ours(table, weight):
        n, place = ek.index("n"), ek.asarray(ids)
        return ek.scatter_add((5, 2), 3 - place[n], ek.sin(table[place[n]]) * weight[n], over=n)

    def theirs(table, weight):
        return F.one_hot(3 - table.new_tensor(ids).long(), 5).double().T @ (table[ids].sin() * weight[:, None])

    assert_matches_torch(run, ours, theirs, *arrays((5, 2), (4,)))
    assert_second_order_matches_torch(run, ours, theirs, *arrays((5, 2), (4,)))


def test_a_point_that_was_never_visited_cannot_make_a_nan(run):
    def f(x, w):
        p, r = ek.index("p", 2), ek.index("r")
        return ek.sum(ek.log(x[p + r] - w[r]), over=(p, r))

    x, w = np.array([1.0, 3, 5]), np.array([-1.0, 1])  # x[0] - w[1] is 0, and is not read
    assert_same(run(ek.grad(f), x, w), np.array([0.5, 0.75, 0.25]))


def test_the_gradient_of_a_residual_network_is_linear_in_its_depth():
    def network(depth):
        def f(x, w):
            for _ in range(depth):
                x = ek.maximum(x + x.reshape(4, 3)[::-1].reshape(3, 4) + x @ w, 0)
            return x

        return len(gradient_ir(f, (3, 4), (4, 4)))

    assert network(40) < 2.1 * network(20)


def random_subscripts(rng):
    """A function of three indices, which may be NumPy's or einkern's, to a tuple of subscripts."""

    def linear():
        factors, offset = [rng.choice([0, 0, 0, 1, 1, 1, -1, 2, 2, 3, 4, -2, 6]) for _ in range(3)], rng.randint(-2, 3)
        return lambda *indices: sum(f * index for f, index in zip(factors, indices, strict=True)) + offset

    def subscript():
        a, b, d, k = linear(), linear(), rng.randint(2, 5), rng.randrange(3)
        return rng.choice(
            [
                a,
                a,
                lambda *at: at[k],
                lambda *at: a(*at) // d,
                lambda *at: a(*at) % d,
                lambda *at: a(*at) // d * 2 + b(*at),
                lambda *at: (a(*at) // d) % 3 + at[k] // 2,
                lambda *at: abs(a(*at)) - at[k] * at[k - 1],
            ]
        )

    parts = [subscript() for _ in range(rng.randint(1, 3))]
    return lambda *indices: tuple(part(*indices) for part in parts)


@pytest.mark.parametrize("seed", range(4))
def test_random_subscripts_against_a_plain_scatter(interpret, seed):
    rng = random.Random(seed)
    for _ in range(60):
        subscripts, sizes = random_subscripts(rng), [rng.randint(1, 7) for _ in range(3)]
        places = subscripts(*np.indices(sizes))
        x, weights = normal(*(rng.randint(1, 9) for _ in places)), normal(*sizes)
        squash = rng.random() < 0.5

        def f(x, weights, subscripts=subscripts, sizes=sizes, squash=squash):
            indices = [ek.index(name, size) for name, size in zip("ijk", sizes, strict=True)]
            read = x.padded(0)[subscripts(*indices)]
            return ek.sum((ek.exp(read) if squash else read) * weights[tuple(indices)], over=indices)

        want = np.zeros_like(x)
        inside = np.all([(at >= 0) & (at < size) for at, size in zip(places, x.shape, strict=True)], 0)
        np.add.at(want, tuple(at[inside] for at in places), weights[inside])
        assert_close(interpret(ek.grad(f), x, weights), want * np.exp(x) if squash else want)


@pytest.mark.parametrize("shape", [(60,), (4, 15), (5, 2, 6), (3, 20), (2, 1, 2, 15), (10, 3, 2)], ids=str)
def test_the_gradient_of_a_reshape_is_a_reshape(interpret, shape):
    x, seed = normal(3, 4, 5), normal(*shape)
    assert_same(
        interpret(lambda x, seed: ek.vjp(lambda x: x.reshape(shape), x)[1](seed)[0], x, seed), seed.reshape(x.shape)
    )
    assert not any(getattr(node, "over", ()) for node in gradient_ir(lambda x: x.reshape(shape), x.shape))
