"""`ctc_loss` through `log_softmax`, where PyTorch's gradient is the true one."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracles import assert_close, assert_matches_torch, normal

import einkern as ek

TARGETS = np.array([[1, 1, 3, 2], [4, 2, 0, 0], [3, 0, 0, 0]])
DURATIONS, LENGTHS = np.array([9, 6, 4]), np.array([4, 2, 0])
CALLS = {
    "padded": (TARGETS, DURATIONS, LENGTHS),
    "concatenated": (np.array([1, 1, 3, 2, 4, 2], "int32"), DURATIONS.astype("int32"), LENGTHS, 0, "sum"),
    "tuples of lengths": (TARGETS[:, :2] - 1 + (TARGETS[:, :2] == 0), (9, 1, 9), (2, 1, 1), 4, "none"),
    "too short": (TARGETS, np.array([4, 2, 0]), np.array([4, 2, 1]), 0, "mean", True),
    "longer than all frames": (np.arange(13) % 4 + 1, DURATIONS, np.array([11, 0, 2]), 0, "none", True),
    "only blanks": (TARGETS, DURATIONS, 0 * LENGTHS),
}


def through_softmax(nn, convert, *rest):
    rest = [convert(item) if isinstance(item, np.ndarray) else item for item in rest]
    return lambda x: nn.ctc_loss(nn.log_softmax(x, -1), *rest)


def compare(run, x, *rest):
    assert_matches_torch(run, through_softmax(ek.nn, np.asarray, *rest), through_softmax(F, torch.tensor, *rest), x)


@pytest.mark.parametrize("rest", CALLS.values(), ids=CALLS)
def test_values_and_gradients(run, rest):
    compare(run, normal(9, 3, 5), *rest)


def test_concatenated_targets_may_have_room_to_spare():
    x, labels = normal(9, 3, 5), np.array([1, 1, 3, 2, 4, 2, -1, 99])
    assert_close(ek.nn.ctc_loss(x, labels, DURATIONS, LENGTHS), ek.nn.ctc_loss(x, TARGETS, DURATIONS, LENGTHS))


def test_with_no_batch(run):
    compare(run, normal(9, 5), TARGETS[0], np.array(8), np.array(4), 0, "none")


def test_an_impossible_target_costs_infinity_and_has_no_gradient(run):
    def losses(x):
        return ek.nn.ctc_loss(x, TARGETS, np.array([4, 2, 0]), LENGTHS, reduction="none")

    found, gradient = run(lambda x: (losses(x), ek.grad(lambda x: losses(x).sum())(x)), normal(9, 3, 5))
    assert np.isinf(found).tolist() == [True, False, False]
    assert np.abs(gradient).sum((0, 2)).tolist() == pytest.approx([0, 2, 0])


def test_spare_frames_and_impossible_classes_spoil_nothing(run):
    x = normal(9, 3, 5)
    x[2, 0, 3] = -1e4
    both = ek.value_and_grad(lambda x: ek.nn.ctc_loss(x, TARGETS, DURATIONS, LENGTHS))
    wanted = run(both, x)
    x[6:, 1], x[4:, 2], x[2, 0, 3] = np.nan, np.inf, -np.inf
    for got, want in zip(run(both, x), wanted, strict=True):
        assert_close(got, want)


def test_second_order(run):
    slope = ek.grad(through_softmax(ek.nn, np.asarray, *CALLS["padded"]))
    x, direction = normal(9, 3, 5), normal(9, 3, 5, seed=1)
    got = run(ek.grad(lambda x: ek.sum(slope(x) * direction)), x)
    np.testing.assert_allclose(got, (slope(x + 1e-5 * direction) - slope(x - 1e-5 * direction)) / 2e-5, atol=1e-8)


@pytest.mark.parametrize("padded", [True, False])
def test_dynamic_sizes(padded):
    traces, counts = [], set()
    axes = {"x": (0, 1), "targets": (0, 1) if padded else (0,), "durations": (0,), "lengths": (0,)}

    @ek.op(dynamic=axes)
    def both(x, targets, durations, lengths):
        traces.append(x)
        return ek.value_and_grad(through_softmax(ek.nn, np.asarray, targets, durations, lengths))(x)

    for steps, batch, room in [(11, 3, 4), (7, 6, 2)]:
        targets = (np.arange(batch * room) % 4 + 1).reshape((batch, room) if padded else -1)
        rest = targets, steps - np.arange(batch), np.full(batch, room)
        x = torch.tensor(normal(steps, batch, 5), requires_grad=True)
        want = through_softmax(F, torch.tensor, *rest)(x)
        loss, gradient = both(x.detach().numpy(), *rest)
        assert_close(loss, want)
        assert_close(gradient, torch.autograd.grad(want, x)[0])
        counts.add(len(traces))
    assert len(counts) == 1


@pytest.mark.parametrize(
    ("rest", "kind", "message"),
    [
        ((TARGETS, DURATIONS + 1, LENGTHS), ek.BoundsError, "10 is outside the range of `input_lengths`"),
        ((TARGETS, DURATIONS, LENGTHS + 1), ek.BoundsError, "5 is outside the range of `target_lengths`"),
        ((TARGETS, DURATIONS, LENGTHS - 1), ek.BoundsError, "-1 is outside the range of `target_lengths`"),
        ((TARGETS + 1, DURATIONS, LENGTHS), ek.BoundsError, "5 is outside axis 2"),
        ((TARGETS[0], DURATIONS, LENGTHS), ek.BoundsError, "sum of `target_lengths`"),
        ((TARGETS[:2], DURATIONS, LENGTHS), ek.ShapeError, "`targets` must have the shape"),
        ((TARGETS, DURATIONS[:2], LENGTHS), ek.ShapeError, "`input_lengths` must have the shape"),
        ((TARGETS, DURATIONS / 1, LENGTHS), ek.TraceError, "must hold integers"),
        ((TARGETS, DURATIONS, LENGTHS, 5), ek.ShapeError, "`blank`"),
        ((TARGETS, DURATIONS, LENGTHS, 0, "max"), ek.ShapeError, "`reduction`"),
    ],
)
def test_mistakes(rest, kind, message):
    with pytest.raises(kind, match=rf"(?s){message}.*test_ctc\.py"):
        ek.op(lambda x: ek.nn.ctc_loss(x, *rest))(normal(9, 3, 5))
