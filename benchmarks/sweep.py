"""Times the cost model's best few candidates for a workload, to show where the model is wrong.

It varies one decision at a time: the register tile of each costly nest, on one thread, and the task blocks of each
costly kernel, on all of them. Cycles are in thousands. The model plans tasks for a fixed number of threads, so for
blocks compare the order of its predictions rather than their size.
"""

import functools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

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
from einkern.compiler.schedule import Blocking, Decision, Schedule, Tiling
from einkern.jit.arguments import layout_of
from einkern.jit.bench import Rebuilt
from einkern.jit.launcher import launcher

TILES, BLOCKS = "tiles", "blocks"
KINDS = {TILES: Tiling, BLOCKS: Blocking}
SMALLEST_SHARE = 0.05  # of the predicted cycles, for a decision to be worth varying


class Trial:
    """A workload compiled with the decisions in `schedule`, and the model's own choice for all others."""

    def __init__(self, work: Workload, arguments: tuple[Any, ...], schedule: Schedule, kind: str) -> None:
        flat, leaves = work.op()._parse(arguments, {})
        variant = flat.variant(tuple(map(layout_of, leaves)))
        self.code = Rebuilt(variant, schedule)
        self.call: contest.Call = functools.partial(launcher(variant, leaves, self.code), leaves)
        # Packs come and go with the tile of their reader, whose cycles include them.
        self.decisions = {
            digest: decision
            for digest, decision in schedule.decisions.items()
            if isinstance(decision.options[0], KINDS[kind]) and (kind == BLOCKS or "= pack" not in decision.subject)
        }
        self.predicted = sum(decision.options[0].cycles for decision in self.decisions.values())


@dataclass
class Sweep:
    """The trials of one decision, the model's choice first. The result of each was right."""

    decision: Decision
    trials: list[Trial]


def sweeps(work: Workload, kind: str, most: int) -> Iterator[Sweep]:
    arrays, seed, schedule = work.inputs(), work.seed(), Schedule(keeps_options=True)
    usual = Trial(work, (seed, *arrays), schedule, kind)
    oracles = [functools.cache(oracle) for oracle in peer_torch.oracles(work, arrays, seed)]
    for digest, decision in usual.decisions.items():
        if decision.options[0].cycles >= SMALLEST_SHARE * usual.predicted and len(decision.options) > 1:
            others = [schedule.taking(digest, rank) for rank in range(1, min(most, len(decision.options)))]
            trials = [usual, *(Trial(work, (seed, *arrays), other, kind) for other in others)]
            for trial in trials:
                contest.require_right(trial.call(), oracles)
            yield Sweep(decision, trials)


def measure(sweep: Sweep) -> str:
    calls = {str(rank): trial.call for rank, trial in enumerate(sweep.trials)}
    rounds, rows = list(timing.take_turns(calls, rounds=5).values()), []
    for option, trial, times in zip(sweep.decision.options, sweep.trials, rounds, strict=False):
        cycles = option.cycles, trial.predicted, statistics.median(times) * machine.clock_rate()
        ratios = trial.predicted / sweep.trials[0].predicted, timing.median_ratio(times, rounds[0])
        rows.append([str(option), *(f"{n / 1e3:,.0f}" for n in cycles), *(f"{ratio:.2f}" for ratio in ratios)])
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
                print(f"{name}: {kind} for {sweep.decision.subject}\n\n{measure(sweep)}\n", flush=True)


if __name__ == "__main__":
    timing.restart_with_warm_heap()
    main()
