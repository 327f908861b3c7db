"""Connectionist temporal classification."""

import math

import einkern as ek
from einkern import Value
from einkern.nn._arguments import integer, layer
from einkern.nn._checks import (
    one_of,
    require,
    require_below,
    require_float,
    require_integers,
    require_of_sizes,
    require_shape,
)


@layer(static=("blank", "reduction", "zero_infinity"))
def ctc_loss(
    log_probs: Value,
    targets: Value,
    input_lengths: Value,
    target_lengths: Value,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Value:
    """Minus the log-probability of all the alignments of each target with its frames in `log_probs` [T, N, C].

    `targets` is [N, S] and padded, or all targets end to end. The mean first divides each loss by its target's length.
    """
    one_of("reduction", reduction, ("none", "mean", "sum"))
    require_float(log_probs=log_probs)
    require_integers(targets=targets, input_lengths=input_lengths, target_lengths=target_lengths)
    require(log_probs.ndim in (2, 3), f"`log_probs` must be [T, N, C] or [T, C], but has the shape {log_probs.shape}")
    frames = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    steps, batch, classes = frames.shape
    require_of_sizes(integer("blank", blank, 0) < classes, f"`blank` is {blank}, but there are {classes} classes")
    durations, lengths = (given.reshape(-1).astype("int64") for given in (input_lengths, target_lengths))
    require_shape((batch,), input_lengths=durations, target_lengths=lengths)
    require_below(durations, steps + 1, "the range of `input_lengths`")

    labels = _padded(targets.astype("int64"), lengths, steps)
    losses = -_log_likelihoods(frames, labels, durations, lengths, blank)
    if zero_infinity:
        losses = ek.where(losses == math.inf, 0, losses)
    if reduction == "mean":
        return ek.mean(losses / ek.maximum(lengths, 1))
    return losses if reduction == "none" and log_probs.ndim == 3 else ek.sum(losses)


def _padded(targets: Value, lengths: Value, steps: int) -> Value:
    """A row for each target, whose padding may be anything."""
    require(targets.ndim in (1, 2), f"`targets` must have 1 or 2 axes, but has the shape {targets.shape}")
    room = targets.shape[-1]
    require_below(lengths, room + 1, "the range of `target_lengths`")
    if targets.ndim == 2:
        require_shape((lengths.shape[0], room), targets=targets)
        return targets
    require_below(ek.sum(lengths), room + 1, "the range of the sum of `target_lengths`")
    starts = ek.cumsum(lengths) - lengths
    # A target with more labels than there are frames has no alignment, whatever the rest of it is.
    return targets.padded(0)[starts[:, None] + ek.arange(ek.minimum(room, steps))]


def _log_likelihoods(frames: Value, labels: Value, durations: Value, lengths: Value, blank: int) -> Value:
    """The forward algorithm. Its states are a target's labels, with a blank before, between and after them."""
    t, n = ek.indices("t n")
    s, move = ek.index("s", 2 * labels.shape[1] + 1), ek.index("move", 3)
    is_label = (s % 2 == 1) & (s // 2 < lengths[n])
    symbols = ek.tensor((n, s), ek.where(is_label, labels.padded(0)[n, s // 2], blank))
    may_skip = ek.tensor((n, s), symbols[n, s] != symbols.padded(blank)[n, s - 2])
    emissions = ek.tensor((t, n, s), frames[t, n, symbols[n, s]])

    def step(reached: Value, frame: tuple[Value, Value]) -> tuple[Value, None]:
        time, emission = frame
        arrivals = ek.where((move < 2) | may_skip[n, s], reached.padded(-math.inf)[n, s - move], -math.inf)
        advanced = ek.logsumexp(arrivals, over=move) + emission[n, s]
        return ek.tensor((n, s), ek.where(time < durations[n], advanced, reached[n, s])), None

    start = ek.tensor((n, s), ek.where(s == 0, 0.0, -math.inf)).astype(frames.dtype)
    ends = ek.scan(step, start, (ek.arange(frames.shape[0]), emissions))[0].padded(-math.inf)
    return ek.tensor(n, ek.logaddexp(ends[n, 2 * lengths[n]], ends[n, 2 * lengths[n] - 1]))
