"""The figures that einkern aims for, and how a set of outcomes compares with them."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from contest import EAGER, ONNX, Outcome


class GroupTarget(NamedTuple):
    mean: float
    worst: float


GROUPS = {"vendor": GroupTarget(1.4, 0.9), "fused": GroupTarget(2.5, 1.1), "custom": GroupTarget(10, 3)}
NETWORK = {EAGER: 1.3, ONNX: 0.9}
MEDIAN_FIRST_CALL, LONGEST_FIRST_CALL = 0.3, 3.0  # seconds
HELD_OUT_SHARE = 0.7  # of each group's targets


class Verdict(NamedTuple):
    figure: str
    measured: str
    target: str
    met: bool


def at_least(figure: str, ratio: float, target: float) -> Verdict:
    return Verdict(figure, f"{ratio:.2f}x", f"at least {target:.3g}x", ratio >= target)


def within(figure: str, seconds: float, target: float) -> Verdict:
    return Verdict(figure, f"{seconds:.2f} s", f"at most {target:g} s", seconds <= target)


def verdicts(outcomes: Sequence[Outcome], share: float = 1.0) -> Iterator[Verdict]:
    for group, target in GROUPS.items():
        if ratios := {outcome.name: outcome.ratio for outcome in outcomes if outcome.group == group}:
            worst = min(ratios, key=ratios.__getitem__)
            mean = statistics.geometric_mean(ratios.values())
            yield at_least(f"{group}, geometric mean of {len(ratios)}", mean, share * target.mean)
            yield at_least(f"{group}, worst ({worst})", ratios[worst], share * target.worst)
    for outcome in outcomes:
        for peer, least in NETWORK.items():
            if outcome.group == "network" and peer in outcome.rounds:
                yield at_least(f"{outcome.name} against {peer}", outcome.lead_over(peer), least)
    if firsts := {outcome.name: outcome.first_call for outcome in outcomes if outcome.group in GROUPS}:
        longest = max(firsts, key=firsts.__getitem__)
        yield within("first call of an op, median", statistics.median(firsts.values()), MEDIAN_FIRST_CALL)
        yield within(f"first call of an op, longest ({longest})", firsts[longest], LONGEST_FIRST_CALL)
