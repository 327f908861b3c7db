"""Losses."""

import numbers

import einkern as ek
from einkern import Value
from einkern.nn._arguments import Number, layer, like, probability
from einkern.nn._checks import is_float, one_of, refuse, require, require_float, require_shape
from einkern.nn.activations import log_softmax


@layer(static=("size_average", "reduce", "reduction"))
def mse_loss(
    input: Value,
    target: Value,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Value | None = None,
) -> Value:
    """The squared differences, each times its `weight`."""
    refuse(size_average=size_average is not None, reduce=reduce is not None)
    require_shape(input.shape, weight=weight)
    losses = ek.square(input - target)
    return _reduced(losses if weight is None else losses * weight, reduction, weight)


@layer(static=("size_average", "reduce", "reduction", "beta"))
def smooth_l1_loss(
    input: Value,
    target: Value,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: Number = 1.0,
) -> Value:
    """The absolute differences less `beta / 2`, rounded off to a parabola where they are below `beta`."""
    refuse(size_average=size_average is not None, reduce=reduce is not None)
    is_valid = isinstance(beta, Value) or (isinstance(beta, numbers.Real) and float(beta) >= 0)
    require(is_valid, f"`beta` must be a number that is not negative, not {beta!r}")
    gap = input - target
    require_float(input=gap)
    return _reduced(ek.where(abs(gap) < beta, 0.5 * gap * gap / beta, abs(gap) - 0.5 * beta), reduction, None)


@layer(static=("size_average", "reduce", "reduction"))
def binary_cross_entropy_with_logits(
    input: Value,
    target: Value,
    weight: Value | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Value | None = None,
) -> Value:
    """Of `sigmoid(input)` against the probabilities `target`. `pos_weight` scales the term of the positive class."""
    refuse(size_average=size_average is not None, reduce=reduce is not None)
    require_float(input=input, target=target)
    require_shape(input.shape, target=target)
    # The two classes share one logarithm, and no large terms cancel.
    above, below = ek.where(input < 0, 0, input), ek.where(input < 0, -input, 0)
    shared = ek.log1p(ek.exp(ek.where(input < 0, input, -input)))
    positive = target if pos_weight is None else target * ek.broadcast_to(pos_weight, input.shape)
    losses = positive * (below + shared) + (1 - target) * (above + shared)
    return _reduced(losses if weight is None else losses * ek.broadcast_to(weight, input.shape), reduction, None)


@layer(static=("size_average", "ignore_index", "reduce", "reduction"))
def nll_loss(
    input: Value,
    target: Value,
    weight: Value | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Value:
    """Minus the log-probability in `input` [N, C, ...] of each class in `target` [N, ...], times its `weight`."""
    refuse(size_average=size_average is not None, reduce=reduce is not None)
    losses, shares = _labelled(*_classes_last(input, weight), target, ignore_index)
    return like(input, _reduced(losses, reduction, shares))


@layer(static=("size_average", "ignore_index", "reduce", "reduction", "label_smoothing"))
def cross_entropy(
    input: Value,
    target: Value,
    weight: Value | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: Number = 0.0,
) -> Value:
    """Of the logits `input` [N, C, ...], against class numbers [N, ...] or probabilities [N, C, ...]."""
    refuse(size_average=size_average is not None, reduce=reduce is not None)
    logits, class_weights = _classes_last(input, weight)
    log_chances = log_softmax(logits, -1)
    if is_float(target):
        require_shape(input.shape, target=target)
        require(ignore_index < 0, "`ignore_index` needs a `target` of class numbers, not of probabilities")
        losses, shares = -ek.sum(log_chances * _classes_last(target, None)[0] * class_weights, -1), None
    else:
        losses, shares = _labelled(log_chances, class_weights, target, ignore_index)
    if probability("label_smoothing", label_smoothing):
        uniform = -ek.mean(log_chances * class_weights, -1)
        uniform = uniform if is_float(target) else ek.where(target == ignore_index, 0, uniform)
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform
    return like(input, _reduced(losses, reduction, shares))


def _classes_last(input: Value, weight: Value | None) -> tuple[Value, Value]:
    """`input` with its classes on the last axis, and the weight of each."""
    require_float(input=input)
    require(input.ndim, "`input` must have an axis of classes")
    moved = ek.moveaxis(input, min(1, input.ndim - 1), -1)
    require_shape(moved.shape[-1:], weight=weight)
    return moved, ek.ones(moved.shape[-1], input.dtype) if weight is None else weight


def _labelled(log_chances: Value, class_weights: Value, target: Value, ignore_index: int) -> tuple[Value, Value]:
    """The loss of each sample, and its share of a mean. Both are 0 for a sample that is ignored."""
    if log_chances.ndim == 1 and target.shape == (1,):
        target = target[0]
    require_shape(log_chances.shape[:-1], target=target)
    sample = ek.indices(target.ndim)
    counted = target[sample] != ignore_index
    label = ek.where(counted, target[sample], ek.zeros((), target.dtype))
    share = class_weights[label]
    loss = -share * log_chances[(*sample, label)]
    return ek.tensor(sample, ek.where(counted, loss, 0)), ek.tensor(sample, ek.where(counted, share, 0))


def _reduced(losses: Value, reduction: str, shares: Value | None) -> Value:
    one_of("reduction", reduction, ("none", "mean", "sum"))
    if reduction == "mean":
        return ek.mean(losses) if shares is None else ek.sum(losses) / ek.sum(shares)
    return ek.sum(losses) if reduction == "sum" else losses
