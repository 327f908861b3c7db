"""Times the cost model's best few candidates for a workload, to show where the model is wrong.

It varies one decision at a time: the register tile of each costly nest, on one thread, and the task blocks of each
costly kernel, on all of them. Cycles are in thousands. The model plans tasks for a fixed number of threads, so for
blocks compare the order of its predictions rather than their size.
"""

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import contest
import held_out
import machine
import peer_torch
import report
import runner
import timing
import workloads
from workloads import Workload

import einkern as ek
from einkern.compiler.cpu import lowering, planning
from einkern.compiler.cpu.fusion import fuse
from einkern.compiler.cpu.groups import Group
from einkern.compiler.cpu.tiling import Choice, choose_tile, tile_choices
from einkern.compiler.explain import list_axes
from einkern.compiler.nests import Nest
from einkern.compiler.sequencing import Nests
from einkern.ir.target import Target

TILES, BLOCKS = "tiles", "blocks"
SMALLEST_SHARE = 0.05  # of the predicted cycles, for a decision to be worth varying

Candidate = TypeVar("Candidate", Choice, Group)


class Decision(NamedTuple):
    subject: str
    taken: str
    cycles: float
    candidates: int


class Trial:
    """Compiles a workload, taking the model's choice but for decision `number` of `kind`, where it takes `rank`."""

    def __init__(self, work: Workload, kind: str, number: int = 0, rank: int = 0) -> None:
        self.number, self.rank = number, rank
        self.decisions: list[Decision] = []
        self.op = work.op()
        seams = {TILES: (planning, "choose_tile", self._choose_tile), BLOCKS: (lowering, "fuse", self._fuse)}
        with timing.cold_cache(), mock.patch.object(*seams[kind]):
            self.op.compile(work.seed(), *work.inputs())

    @property
    def predicted(self) -> float:
        return sum(decision.cycles for decision in self.decisions)

    def _choose_tile(self, nest: Nest, *context: Any) -> Choice:
        chosen = choose_tile(nest, *context)
        if nest.role == "pack":  # these come and go with the tile of their reader, whose cycles include them
            return chosen
        return self._decide(nest, chosen, tile_choices(nest, *context), describe_tile)

    def _fuse(self, nests: Nests, target: Target) -> tuple[list[Any], list[Any]]:
        prepare, steps = fuse(nests, target)
        for n, step in enumerate(steps):
            if isinstance(step, Group):
                steps[n] = self._decide(step.root, step, step.block_choices(nests.storage, target), describe_blocks)
        return prepare, steps

    def _decide(
        self, nest: Nest, chosen: Candidate, others: Sequence[Candidate], describe: Callable[[Candidate], str]
    ) -> Candidate:
        ranked: dict[str, Candidate] = {}
        for candidate in (chosen, *sorted(others, key=lambda other: other.cycles)):
            ranked.setdefault(describe(candidate), candidate)
        label, taken = list(ranked.items())[self.rank if len(self.decisions) == self.number else 0]
        subject = list_axes(nest.axes) + (f" reduced over {list_axes(nest.over)}" if nest.over else "")
        self.decisions.append(Decision(subject, label, taken.cycles, len(ranked)))
        return taken


def describe_tile(choice: Choice) -> str:
    tile = choice.tile
    if tile.vector is None:
        return "scalar"
    rows = "".join(f"{size} of {axis.name} x " for axis, size in tile.sizes.items() if axis is not tile.vector)
    vectors = f"{tile.size(tile.vector) // tile.lanes} x {tile.lanes} lanes along {tile.vector.name}"
    return f"{rows}{vectors}, {len(choice.packed)} packed"


def describe_blocks(group: Group) -> str:
    return f"{math.prod(group.counts)} tasks of {' x '.join(map(str, group.blocks))}"


@dataclass
class Sweep:
    """The trials of one decision, the model's choice first, and a call of each whose result was right."""

    number: int
    trials: list[Trial]
    calls: list[contest.Call]


def sweeps(work: Workload, kind: str, most: int) -> Iterator[Sweep]:
    arrays, seed, usual = work.inputs(), work.seed(), Trial(work, kind)
    oracles = [functools.cache(oracle) for oracle in peer_torch.oracles(work, arrays, seed)]
    for number, decision in enumerate(usual.decisions):
        if decision.cycles >= SMALLEST_SHARE * usual.predicted and decision.candidates > 1:
            trials = [usual, *(Trial(work, kind, number, rank) for rank in range(1, min(most, decision.candidates)))]
            calls: list[contest.Call] = [functools.partial(trial.op, seed, *arrays) for trial in trials]
            for call in calls:
                contest.require_right(call(), oracles)
            yield Sweep(number, trials, calls)


def measure(sweep: Sweep) -> str:
    rounds = list(timing.take_turns({str(rank): call for rank, call in enumerate(sweep.calls)}, rounds=5).values())
    rows = []
    for trial, times in zip(sweep.trials, rounds, strict=True):
        decision = trial.decisions[sweep.number]
        cycles = decision.cycles, trial.predicted, statistics.median(times) * machine.clock_rate()
        ratios = trial.predicted / sweep.trials[0].predicted, timing.median_ratio(times, rounds[0])
        rows.append([decision.taken, *(f"{n / 1e3:,.0f}" for n in cycles), *(f"{ratio:.2f}" for ratio in ratios)])
    header = ["Candidate", "Predicted here", "Predicted op", "Measured op", "Predicted / first", "Measured / first"]
    return report.table(header, rows)


def main() -> None:
    parser = runner.parser_for(__doc__)
    parser.add_argument("--candidates", type=int, default=5, help="for each decision (default: 5)")
    parser.add_argument("--only", choices=(TILES, BLOCKS))
    options = parser.parse_args()
    if not options.names:
        parser.error("name a workload or a group, from workloads.py or held_out.py")
    known = {work.name: work for work in (*workloads.suite(), *held_out.suite())}
    groups = {name: "held-out" for name in known} | {work.name: work.group for work in workloads.suite()}
    threads = {TILES: 1, BLOCKS: ek.get_num_threads()}
    for name in runner.select(parser, options.names, groups):
        for kind in [options.only] if options.only else threads:
            ek.set_num_threads(threads[kind])
            for sweep in sweeps(known[name], kind, options.candidates):
                subject = sweep.trials[0].decisions[sweep.number].subject
                print(f"{name}: {kind} for {subject}\n\n{measure(sweep)}\n", flush=True)


if __name__ == "__main__":
    timing.restart_with_warm_heap()
    main()
