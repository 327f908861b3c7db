"""Faults that other kernel compilers have shipped, each with its right answer.

docs/testing.md lists them all, with the tests beside the code that hold the rest.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracles import assert_close, assert_same, normal

import einkern as ek
from einkern.testing.buffers import DENSE, POISONS, Guarded


@pytest.mark.parametrize("length", [7, 67, 70_001])
def test_nan_is_not_lost_in_any_lane_or_chunk(length):
    op = ek.op(lambda x: (x.max(1), x.min(1), x.argmax(1), x.T.argmin(0), ek.maximum(1, x), ek.clip(x, 0, 1), x * 0))
    places = np.unique(np.linspace(0, length - 1, 19).astype(int))
    x = normal(len(places), length, dtype=np.float32)
    x[:, -1] = x[range(len(places)), places] = np.nan
    greatest, least, *positions, above, clipped, zeros = op(x)
    assert np.isnan(greatest).all() and np.isnan(least).all()
    assert_same(np.array(positions), np.array([places, places]))
    assert_same(np.isnan([above, clipped, zeros]), np.isnan([x, x, x]))


@pytest.mark.parametrize("order", ["C", "F"])
def test_the_first_of_tied_extremes_is_the_logical_first(order):
    def positions(x):
        return x.argmax(), x.T.argmax(), x.argmax(0), x.argmin(1)

    for shape in ((5, 7), (301, 257)):
        x = np.asarray(np.clip(np.round(normal(*shape, dtype=np.float32)), -1, 1), order=order)
        x[0], x[:, 0] = 0, 0
        *found, gradient = ek.op(lambda x: (*positions(x), ek.grad(ek.max)(x)))(x)
        for got, want in zip(found, positions(x), strict=True):
            assert_same(got, want)
        assert np.flatnonzero(gradient).tolist() == [x.argmax()]


@pytest.mark.parametrize("wild", [-1, 5, 2**32, -(2**63), 2**63 - 1])
def test_a_wild_scatter_writes_nothing_outside(wild):
    def scatter(rows, ids):
        n = ek.index("n")
        return ek.scatter_add((5, 19), (ids[n],), rows[n], over=n)

    def gradient_of_a_gather(rows, ids):
        return ek.vjp(lambda table: table[ids], ek.zeros((5, 19)))[1](rows)[0]

    for function in (scatter, gradient_of_a_gather):
        out = Guarded(np.zeros((5, 19), np.float32), DENSE, POISONS[1], filled=False)
        with pytest.raises(ek.BoundsError, match=f"subscript {wild} is outside"):
            ek.op(function)(np.ones((3, 19), np.float32), np.array([0, wild, 4]), out=out.array)
        assert out.stray_write(may_change=True) is None


def test_a_batch_of_nothing_trains():
    def loss(weights, x, labels):
        hidden = ek.nn.max_pool2d(ek.nn.relu(ek.nn.conv2d(x, weights[0], padding=1)), 2)
        logits = ek.nn.layer_norm(hidden.reshape(len(x), 12), 12) @ weights[1]
        return ek.nn.cross_entropy(logits, labels, reduction="sum"), logits

    weights = [normal(3, 2, 3, 3), normal(12, 5)]
    step = ek.value_and_grad(loss, (0, 1), has_aux=True)
    (total, logits), (of_weights, of_x) = step(weights, np.zeros((0, 2, 4, 4)), np.zeros(0, np.int64))
    assert (total, logits.shape, of_x.shape) == (0, (0, 5), (0, 2, 4, 4))
    for gradient, weight in zip(of_weights, weights, strict=True):
        assert_same(gradient, np.zeros_like(weight))


def test_a_position_beyond_32_bits():
    x = np.zeros((1 << 31) + 9, np.int8)  # pages that are never written cost nothing
    x[-2] = 7
    assert ek.op(lambda x, k: (x[k], x[::-1][1], x.reshape(-1, 1)[k, 0]))(x, x.size - 2) == (7, 7, 7)
    assert ek.op(lambda x: x[1:].reshape(-1, 8)[:, 6].argmax() * 8 + 7)(x) == x.size - 2


@pytest.mark.parametrize(
    ("widths", "stride", "dilation", "groups"),
    [((3,), 1, 1, 1), ((2,), 3, 1, 1), ((5,), 3, 2, 1), ((7, 3), 2, 1, 2), ((3, 3, 3), 2, 1, 1)],
)
def test_an_infinite_cotangent_reaches_only_its_own_window(run, widths, stride, dilation, groups):
    def convolve(x):
        return getattr(ek.nn, f"conv{len(widths)}d")(x, weight, None, stride, 1, dilation, groups)

    x, weight = normal(1, 2, *[41 // len(widths)] * len(widths)), 1 + normal(4, 2 // groups, *widths) ** 2
    finite = normal(*ek.op(convolve).reference(x).shape)
    spike = np.zeros_like(finite)
    spike[(0, 1, *[2] * len(widths))] = 1
    got = run(lambda x, seed: ek.vjp(convolve, x)[1](seed)[0], x, np.where(spike, np.inf, finite))

    theirs = getattr(F.grad, f"conv{len(widths)}d_input")
    ordinary, reach = (
        theirs(x.shape, torch.tensor(weight), torch.tensor(seed), stride, 1, dilation, groups)
        for seed in (finite, spike)
    )
    assert_close(got, np.where(reach > 0, np.inf, ordinary))
