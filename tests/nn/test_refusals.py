"""A bad argument raises an error that says what is wrong, and quotes the caller's line."""

import re

import numpy as np
import pytest

import einkern as ek
from einkern import BoundsError, ShapeError, TraceError, nn


def ones(*shape):
    return np.ones(shape, "float32")


X, W, ROWS, LABELS = ones(2, 4, 5, 5), ones(6, 4, 3, 3), ones(3, 5), np.array([0, 4, 2])

REFUSALS = [
    (lambda: nn.relu(None), TraceError, "`input` must be an array, not None"),
    (lambda: nn.conv2d(X, None), TraceError, "`weight` must be an array, not None"),
    (lambda: nn.dropout(X, None), ShapeError, "`p` must be between 0 and 1, not None"),
    (lambda: nn.relu(X, inplace=True), TraceError, "`inplace` is not supported"),
    (lambda: nn.gelu(X, "fast"), ShapeError, "`approximate` must be one of 'none', 'tanh', not 'fast'"),
    (lambda: nn.softmax(X, 4), ShapeError, "no axis 4"),
    (lambda: nn.softmax(LABELS, 0), TraceError, "must hold floats, not int64"),
    (lambda: nn.conv2d(ROWS, W), ShapeError, "must have 4 axes, or 3 with no batch"),
    (lambda: nn.conv2d(X, W, groups=2), ShapeError, "call for 8 channels"),
    (lambda: nn.conv2d(X, ones(6, 1, 3, 3), groups=4), ShapeError, "does not split into 4 groups"),
    (lambda: nn.conv2d(X, W, ones(1)), ShapeError, "`bias` must have the shape (6,), not (1,)"),
    (lambda: nn.conv2d(X, W, stride=0), ShapeError, "`stride` must be at least 1"),
    (lambda: nn.conv2d(X, W, stride=1.5), TraceError, "`stride` takes integers"),
    (lambda: nn.conv2d(X, W, stride=(1, 1, 1)), ShapeError, "one number or a sequence of 2"),
    (lambda: nn.conv2d(X, W, padding=-1), ShapeError, "`padding` must be at least 0"),
    (lambda: nn.conv2d(X, W, padding="full"), ShapeError, "not 'full'"),
    (lambda: nn.conv2d(X, W, padding="same", stride=2), ShapeError, "needs a stride of 1"),
    (lambda: nn.conv2d(X, W, dilation=3), ShapeError, "spans 7 does not fit an axis of size 5"),
    (lambda: nn.conv_transpose2d(X, W), ShapeError, "call for 6 channels"),
    (lambda: nn.conv_transpose2d(X, W[:4], output_padding=1), ShapeError, "`output_padding` must be less"),
    (lambda: nn.conv_transpose2d(X, W[:4], padding=4), ShapeError, "leaves no output"),
    (lambda: nn.max_pool2d(X, 3, padding=2), ShapeError, "at most half of `kernel_size`"),
    (lambda: nn.max_pool2d(X, 6), ShapeError, "does not fit"),
    (lambda: nn.avg_pool2d(X, 2, divisor_override=0), ShapeError, "cannot be 0"),
    (lambda: nn.adaptive_avg_pool2d(X[:, :, :0], 2), ShapeError, "empty axis"),
    (lambda: nn.upscale(X, (4, 4)), ShapeError, "a size for each axis"),
    (lambda: nn.upscale(ones(0), (4,)), ShapeError, "from an empty axis"),
    (lambda: nn.interpolate(X), ShapeError, "one of `size` and `scale_factor`"),
    (lambda: nn.interpolate(X, scale_factor=0.1), ShapeError, "at least 1"),
    (lambda: nn.interpolate(X, 3, mode="linear"), ShapeError, "'linear' cannot resize"),
    (lambda: nn.interpolate(X, 3, mode="lanczos"), ShapeError, "not 'lanczos'"),
    (lambda: nn.interpolate(X, 3, align_corners=True), ShapeError, "`align_corners` means nothing"),
    (lambda: nn.interpolate(X, 3, mode="bilinear", antialias=True), TraceError, "`antialias` is not supported"),
    (lambda: nn.grid_sample(X, ones(2, 3, 3, 3)), ShapeError, "`grid` must have the shape (2, 3, 3, 2)"),
    (lambda: nn.grid_sample(X, ones(1, 3, 3, 2)), ShapeError, "not (1, 3, 3, 2)"),
    (lambda: nn.grid_sample(X, ROWS), ShapeError, "both have 4 axes or both 5"),
    (lambda: nn.grid_sample(X[None], ones(1, 1, 1, 1, 3), "bicubic"), ShapeError, "'bicubic' cannot sample"),
    (lambda: nn.grid_sample(X, X[..., :2], padding_mode="wrap"), ShapeError, "not 'wrap'"),
    (lambda: nn.grid_sample(X[:, :, :0], X[..., :2]), ShapeError, "cannot sample an empty axis"),
    (lambda: nn.pad(X, (1, 2, 3)), ShapeError, "two numbers for each"),
    (lambda: nn.pad(X, (-3, -3)), ShapeError, "crops more"),
    (lambda: nn.pad(X, (5, 0), "reflect"), ShapeError, "too short for the reflect padding"),
    (lambda: nn.pad(X, (6, 0), "circular"), ShapeError, "too short for the circular padding"),
    (lambda: nn.layer_norm(X, (4, 5)), ShapeError, "`normalized_shape` must be the last"),
    (lambda: nn.rms_norm(X, (5,), ones(1)), ShapeError, "`weight` must have the shape (5,)"),
    (lambda: nn.group_norm(X, 3), ShapeError, "4 channels do not split into 3 groups"),
    (lambda: nn.batch_norm(X, None, None), ShapeError, "`running_mean` and `running_var` are needed"),
    (lambda: nn.batch_norm(X, ones(4), ones(4), training=True), ShapeError, "batch_norm_train"),
    (lambda: nn.batch_norm_train(ones(1, 4), None, None), ShapeError, "several values a channel"),
    (lambda: nn.local_response_norm(ROWS, 3), ShapeError, "3 axes or more"),
    (lambda: nn.linear(ROWS, ones(7, 4)), ShapeError, "(3, 5) and (7, 4)"),
    (lambda: nn.linear(ROWS, ones(7, 5), ones(5)), ShapeError, "do not broadcast"),
    (lambda: nn.embedding(LABELS, ROWS), BoundsError, "subscript 4"),
    (lambda: nn.embedding(-LABELS, ROWS.T), BoundsError, "subscript -"),
    (lambda: nn.embedding(LABELS, ROWS.T, 5), ShapeError, "`padding_idx` 5"),
    (lambda: nn.embedding(LABELS, ROWS.T, max_norm=1.0), TraceError, "`max_norm` is not supported"),
    (lambda: nn.embedding(LABELS, ROWS.T, sparse=True), TraceError, "`sparse` is not supported"),
    (lambda: nn.one_hot(LABELS), ShapeError, "needs a `num_classes`"),
    (lambda: nn.one_hot(LABELS, 4), BoundsError, "4 is outside the classes"),
    (lambda: nn.one_hot(LABELS - 1, 5), BoundsError, "-1 is outside the classes"),
    (lambda: nn.one_hot(ROWS, 5), TraceError, "must hold integers, not float32"),
    (lambda: nn.smooth_l1_loss(ROWS, ROWS, beta=-1), ShapeError, "`beta` must be a number that is not negative"),
    (lambda: nn.binary_cross_entropy_with_logits(ROWS, ones(5)), ShapeError, "must have the shape (3, 5), not (5,)"),
    (lambda: nn.dropout(X), ShapeError, "needs a `seed`"),
    (lambda: nn.dropout(X, 1.5, seed=0), ShapeError, "`p` must be between 0 and 1"),
    (lambda: nn.cross_entropy(ROWS, LABELS + 1), BoundsError, "subscript 5"),
    (lambda: nn.cross_entropy(ROWS, LABELS[:2]), ShapeError, "`target` must have the shape (3,)"),
    (lambda: nn.cross_entropy(ROWS, ones(3)), ShapeError, "`target` must have the shape (3, 5)"),
    (lambda: nn.cross_entropy(ROWS, ROWS, ignore_index=1), ShapeError, "`ignore_index` needs"),
    (lambda: nn.cross_entropy(ROWS, LABELS, label_smoothing=2), ShapeError, "`label_smoothing` must be between"),
    (lambda: nn.cross_entropy(ROWS, LABELS, size_average=False), TraceError, "`size_average` is not supported"),
    (lambda: nn.mse_loss(ROWS, ROWS, reduction="max"), ShapeError, "`reduction` must be one of"),
    (lambda: nn.scaled_dot_product_attention(X, X, X, X > 0, is_causal=True), ShapeError, "not both"),
    (lambda: nn.scaled_dot_product_attention(X, X, X, ones(3, 1, 1, 5, 5)), ShapeError, "does not broadcast"),
    (lambda: nn.scaled_dot_product_attention(X, X, X, dropout_p=0.5), ShapeError, "needs a `seed`"),
    (lambda: nn.scaled_dot_product_attention(X, X[:, :3], X, enable_gqa=True), ShapeError, "cannot share 3"),
    (lambda: nn.sgd_step([X, W], [X], None, 0.1), ShapeError, "`grads` must be nested as `params` is"),
    (lambda: nn.sgd_step({"w": W}, {"w": W}, {"w": X}, 0.1), ShapeError, "`velocity` must have the shape"),
]


@pytest.mark.parametrize(("call", "kind", "words"), REFUSALS, ids=[words for _, _, words in REFUSALS])
def test_refusal(call, kind, words):
    with pytest.raises(kind, match=re.escape(words)) as caught:
        call()
    assert f"{__file__}:{call.__code__.co_firstlineno}\n" in str(caught.value)


def test_a_size_cannot_be_a_run_time_scalar():
    with pytest.raises(TraceError, match="`kernel_size` takes integers that are known when compiling"):
        ek.op(lambda x, width: nn.max_pool2d(x, width))(X, 2)


def test_a_bad_label_is_caught_when_only_the_gradient_is_wanted():
    with pytest.raises(BoundsError, match="subscript 5"):
        ek.op(ek.grad(nn.cross_entropy))(ROWS, LABELS + 1)
