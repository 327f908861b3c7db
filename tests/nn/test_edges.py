"""What the comparison with PyTorch in one float type cannot show: random masks, integers and mixed types."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import einkern as ek

rng = np.random.default_rng(0)


@pytest.mark.parametrize("p", [0.1, 0.75])
def test_dropout_zeroes_its_share_and_scales_the_rest(p):
    x = rng.uniform(1, 2, (301, 333)).astype("float32")
    y = ek.nn.dropout(x, p, seed=7)
    kept = y != 0
    assert y.dtype == x.dtype
    np.testing.assert_allclose(y[kept], x[kept] / (1 - p), rtol=1e-6)
    assert abs(kept.mean() - (1 - p)) < 0.005
    assert abs((kept & (ek.nn.dropout(x, p, seed=8) != 0)).mean() - (1 - p) ** 2) < 0.005
    np.testing.assert_array_equal(ek.nn.dropout(np.asfortranarray(x), p, seed=7), y)
    gradient = ek.op(ek.grad(lambda x: ek.sum(ek.nn.dropout(x, p, seed=7))))(x)
    np.testing.assert_allclose(gradient, kept / (1 - p), rtol=1e-6)


def test_dropout_of_everything_keeps_only_nan():
    np.testing.assert_array_equal(ek.nn.dropout(np.array([1.0, np.nan]), 1.0, seed=0), [0, np.nan])


def test_dropout_inside_an_op_takes_a_run_time_probability():
    x, drop = np.ones(99), ek.op(lambda x, p: ek.nn.dropout(x, p, seed=3))
    np.testing.assert_array_equal(drop(x, 0.5), ek.nn.dropout(x, 0.5, seed=3))
    np.testing.assert_array_equal(drop(x, 0.0), x)


def test_attention_drops_weights_after_the_softmax():
    query, key, value = rng.standard_normal((3, 2, 7, 5))
    weights = ek.nn.dropout(ek.nn.softmax(query @ key.mT / 5**0.5, -1), 0.3, seed=1)
    found = ek.nn.scaled_dot_product_attention(query, key, value, dropout_p=0.3, seed=1)
    np.testing.assert_allclose(found, weights @ value, atol=1e-12)


def test_upscale_is_exact_where_interpolate_rounds_as_pytorch_does():
    x = np.arange(26, dtype="float32")[None, None]
    exact, rounded = ek.nn.upscale(x, (1, 1, 22)), ek.nn.interpolate(x, 22)
    np.testing.assert_array_equal(exact[0, 0], np.arange(22) * 26 // 22)
    np.testing.assert_array_equal(rounded, F.interpolate(torch.tensor(x), 22))
    assert (exact != rounded).any()


INTEGER_CALLS = {
    "relu": (),
    "max_pool2d": (3, 2, 1),
    "pad": ((1, 2), "constant", -3.0),
}


@pytest.mark.parametrize("name", INTEGER_CALLS)
def test_integers_stay_integers(name):
    x, args = rng.integers(-128, 20, (2, 3, 7, 9), "int8"), INTEGER_CALLS[name]
    wanted = getattr(F, name)(torch.tensor(x), *args).numpy()
    np.testing.assert_array_equal(getattr(ek.nn, name)(x, *args), wanted, strict=True)


def test_half_inputs_with_float32_statistics_stay_half():
    x, (mean, var) = rng.standard_normal((3, 5, 7)).astype("float16"), rng.uniform(1, 2, (2, 5)).astype("float32")
    found, wanted = ek.nn.batch_norm(x, mean, var), F.batch_norm(*map(torch.tensor, (x, mean, var))).numpy()
    np.testing.assert_allclose(found, wanted, rtol=2**-10, strict=True)


def test_softmax_computes_in_the_dtype_asked_for():
    wanted = F.softmax(torch.arange(5), 0, dtype=torch.float64).numpy()
    np.testing.assert_allclose(ek.nn.softmax(np.arange(5), 0, dtype=torch.float64), wanted, rtol=1e-14, strict=True)


def test_the_variance_does_not_cancel():
    x = (100 + 0.01 * rng.standard_normal(32768)).astype("float32")
    assert ek.nn.layer_norm(x, x.shape).std() == pytest.approx(0.953, abs=0.005)


def test_a_window_of_padding_alone_gives_minus_infinity():
    assert ek.nn.max_pool1d(np.ones((1, 1)), 2, 1, 1, 2).tolist() == [[-np.inf]]


def test_channels_last_stays_channels_last():
    x = rng.standard_normal((2, 9, 7, 3)).transpose(0, 3, 1, 2)
    y = ek.nn.max_pool2d(ek.nn.conv2d(x, rng.standard_normal((5, 3, 3, 3))), 2)
    assert y.transpose(0, 2, 3, 1).flags.c_contiguous


@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 3)])
def test_one_hot(shape):
    labels = rng.integers(0, 200, shape)
    wanted = F.one_hot(torch.tensor(labels), 300).numpy()
    for dtype in ("int64", "uint8"):
        np.testing.assert_array_equal(ek.nn.one_hot(labels.astype(dtype), 300), wanted, strict=True)


def test_one_hot_takes_a_dynamic_number_of_classes():
    op = ek.op(lambda scores: ek.nn.one_hot(scores.argmax(1), scores.shape[1]), dynamic={"scores": (0, 1)})
    for scores in (rng.random((3, 5)), rng.random((4, 19))):
        np.testing.assert_array_equal(op(scores), scores == scores.max(1, keepdims=True))


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_points_far_outside_sample_the_padding(mode):
    image = rng.random((1, 1, 3, 4))
    grid = np.array([[[[1e30, -1e30], [-3e9, 3e9], [np.nan, np.inf]]]])
    assert ek.nn.grid_sample(image, grid, mode).ravel()[:2].tolist() == [0, 0]
    np.testing.assert_allclose(ek.nn.grid_sample(image, grid, mode, "border").ravel()[:2], image.ravel()[[3, 8]])


def test_a_half_grid_reaches_the_end_of_a_long_axis():
    image, grid = np.arange(2052, dtype="float32").reshape(1, 1, 1, -1), np.float16([[[[2, 0], [0.5, 0]]]])
    found = ek.nn.grid_sample(image, grid, "bilinear", "border", True)
    np.testing.assert_array_equal(found, np.float32([[[[2051, 0.75 * 2051]]]]), strict=True)


def test_a_confident_logit_keeps_its_tiny_loss():
    logits, target = np.float32([-40, 40]), np.float32([0, 1])
    found = ek.nn.binary_cross_entropy_with_logits(logits, target, reduction="none")
    np.testing.assert_allclose(found, np.exp([-40, -40]), rtol=1e-6)


def test_second_derivatives_at_zero():
    def curvature(function):
        return ek.hessian(function)(np.zeros(()))

    assert curvature(ek.nn.logsigmoid) == -0.25
    assert curvature(lambda x: ek.nn.binary_cross_entropy_with_logits(x, ek.ones_like(x))) == 0.25
    assert curvature(ek.nn.mish) == pytest.approx(0.64)
