"""One race: its contenders, the check that each must pass, and its outcome."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from timing import Rounds, take_turns_undisturbed

TOLERANCE = 1e-4  # of ||result - reference|| / ||reference||

OURS = "einkern"
PYTORCH = EAGER, CHANNELS_LAST, COMPILED = "eager", "channels-last", "torch.compile"
OTHERS = JAX, ONNX, NUMBA = "JAX", "ONNX Runtime", "Numba"

Call = Callable[[], Sequence[Any]]


class WrongResultError(Exception):
    """A contender disagrees with the reference."""


class Contender(NamedTuple):
    call: Call
    restore: Callable[[Any], Sequence[Any]] = list  # puts the axes of the results in PyTorch's order; never timed


@dataclass
class Race:
    name: str
    group: str
    ours: Call
    peers: dict[str, Callable[[], Contender]]  # made when needed, so that one that fails stops no other
    oracles: list[Call]  # rounding can flip a maximum at a near tie, so float32 may decide where float64 objects
    flops: int
    bytes_read: int


@dataclass
class Outcome:
    name: str
    group: str
    first_call: float  # einkern's, in seconds
    bytes_written: int
    dropped: dict[str, str]  # why each of these peers was not timed
    rounds: Rounds = field(default_factory=dict)
    floor: float = 0.0  # the seconds that the machine's limits allow
    bound: str = ""  # which limit that is

    def seconds(self, contender: str) -> float:
        return statistics.median(self.rounds[contender])

    def lead_over(self, peer: str) -> float:
        return self.seconds(peer) / self.seconds(OURS)

    @property
    def rival(self) -> str:
        return min((name for name in PYTORCH if name in self.rounds), key=self.seconds)

    @property
    def ratio(self) -> float:
        return self.lead_over(self.rival)


def relative_error(results: Sequence[np.ndarray], references: Sequence[np.ndarray]) -> float:
    """The worst of any result. A wrong shape or a NaN is infinitely wrong."""
    if [result.shape for result in results] != [reference.shape for reference in references]:
        return np.inf
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(results, references, strict=True)]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def require_right(results: Sequence[Any], oracles: Sequence[Call]) -> None:
    """Any one oracle may vouch for the results. Later ones run only if they are needed."""
    errors = []
    for oracle in oracles:
        errors.append(relative_error([*map(np.asarray, results)], [*map(np.asarray, oracle())]))
        if errors[-1] < TOLERANCE:
            return
    raise WrongResultError(f"relative error {min(errors):.1e}")


def check(race: Race) -> tuple[Outcome, dict[str, Call]]:
    """An outcome with no times yet, and the calls that gave right results. A wrong one of einkern's raises."""
    oracles = [functools.cache(oracle) for oracle in race.oracles]
    start = time.perf_counter()
    results = race.ours()
    outcome = Outcome(race.name, race.group, time.perf_counter() - start, sum(r.nbytes for r in results), {})
    require_right(results, oracles)
    calls = {}
    for name, make in race.peers.items():
        try:
            peer = make()
            require_right(peer.restore(peer.call()), oracles)
            calls[name] = peer.call
        except Exception as problem:
            outcome.dropped[name] = describe(problem)
    return outcome, calls | {OURS: race.ours}


def run(race: Race) -> Outcome:
    outcome, calls = check(race)
    outcome.rounds = take_turns_undisturbed(calls)
    return outcome


def describe(problem: Exception) -> str:
    return f"{type(problem).__name__}: {problem}".splitlines()[0][:200]
