"""A contraction skips the terms in its padding, and gives what it would with them."""

import numpy as np
import pytest
import torch
from fuzz.machines import CPUS
from test_kernels import assert_close, fenced, normal

import einkern as ek

SKIPS = "skips the terms in its padding"


def convolution(weight, dynamic=None, **options):
    """Of channels-last images, with weights that it captures."""

    def conv(x):
        return ek.nn.conv2d(ek.maximum(x, -1).transpose(0, 3, 1, 2), weight, **options).transpose(0, 2, 3, 1)

    return ek.op(conv, dynamic=dynamic)


def expected(x, weight, padding, **options):
    padded = np.pad(np.maximum(x, -1).transpose(0, 3, 1, 2), [(0, 0), (0, 0), *((n, n) for n in padding)])
    y = torch.conv2d(torch.from_numpy(padded).double(), torch.from_numpy(weight).double(), **options)
    return y.numpy().transpose(0, 2, 3, 1)


@pytest.mark.parametrize("machine", ["host", "tiny"])
@pytest.mark.parametrize(
    ("sides", "taps", "options"),
    [
        ((7, 7), (3, 3), {"padding": (1, 1)}),
        ((5, 17), (3, 3), {"padding": (1, 1), "stride": 2}),
        ((2, 3), (5, 3), {"padding": (3, 2)}),
        ((9, 6), (3, 2), {"padding": (2, 1), "dilation": 2}),
    ],
)
def test_results_are_those_of_a_padded_image(monkeypatch, machine, sides, taps, options):
    CPUS[machine](monkeypatch)
    x, weight = normal(2, *sides, 40), normal(48, 40, *taps, seed=1)
    op = convolution(weight, {"x": 0}, **options)
    assert SKIPS in op.compile(x).explain()
    assert_close(op(fenced(x, True)), expected(x, weight, **options))


def test_words_of_integers_are_skipped_too():
    rng = np.random.default_rng(0)
    x, weight = rng.integers(0, 128, (7, 160), np.uint8), rng.integers(-128, 128, (3, 160, 48), np.int8)

    @ek.op
    def conv(x):
        p, (r, c, k) = ek.index("p", 7), ek.indices("r c k")
        terms = x.padded(0)[p + r - 1, c].astype("int32") * ek.asarray(weight)[r, c, k].astype("int32")
        return ek.tensor((p, k), ek.sum(terms, over=(r, c)))

    assert SKIPS in conv.compile(x).explain()
    np.testing.assert_array_equal(conv(x), conv.reference(x))


@pytest.mark.parametrize("odd", [np.inf, np.nan])
def test_a_weight_that_is_not_finite_makes_a_nan_of_the_padding(odd):
    x, weight = abs(normal(1, 7, 7, 40)), normal(48, 40, 3, 3, seed=1)
    weight[5, 9, 0, 2] = odd
    op = convolution(weight, padding=1)
    assert SKIPS in op.compile(x).explain()
    y = op(x)
    assert np.isnan(y[0, 0, :, 5]).all() and np.isnan(y[0, :, 6, 5]).all()
    np.testing.assert_array_equal(y[0, 1:, :6, 5], odd)
    assert np.isfinite(np.delete(y, 5, -1)).all()


@pytest.mark.parametrize(
    ("fill", "is_captured", "side", "skips"),
    [(0, True, 7, True), (1, True, 7, False), (0, False, 7, False), (0, True, 200, False)],
)
def test_only_zeros_are_skipped_and_only_where_it_pays(fill, is_captured, side, skips):
    weight = normal(3, 40, 48)

    def conv(x, given):
        p, (r, c, k) = ek.index("p", side), ek.indices("r c k")
        w = ek.asarray(weight) if is_captured else given
        return ek.tensor((p, k), ek.sum(x.padded(fill)[p + r - 1, c] * w[r, c, k], over=(r, c)))

    assert (SKIPS in ek.op(conv).compile(normal(side, 40), weight).explain()) == skips
