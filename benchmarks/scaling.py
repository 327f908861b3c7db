"""How einkern's time and workspace grow at ten times the batch.

With no arguments this rewrites its table in docs/performance.md. With any, it only prints.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import contest
import machine
import numpy as np
import peer_torch
import report
import runner
import timing
from workloads import Workload, suite

FACTOR = 10

# How many of each workload's inputs, from the first, have the batch as their first axis.
BATCHED_INPUTS = {
    "matmul": 1,
    "attention": 3,
    "conv3x3": 1,
    "conv3x3_train": 1,
    "grouped_train": 1,
    "depthwise_train": 1,
    "softmax": 1,
    "layer_norm_train": 1,
    "max_pool_train": 1,
    "convnet_train": 1,
    "correlation_train": 2,
    "adder_conv_train": 1,
    "involution_train": 2,
    "max_plus": 1,
    "window_attention_train": 3,
}

Arguments = list[np.ndarray | None]


class Size(NamedTuple):
    arguments: Arguments
    bytes_written: int


def repeated(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array] * FACTOR)


def checked_sizes(work: Workload) -> tuple[Size, Size]:
    """The larger batch is the smaller one repeated, so the smaller one's results say what its own must be."""
    arrays, seed, op, batched = work.inputs(), work.seed(), work.op(), BATCHED_INPUTS[work.name]
    results = op(seed, *arrays)
    contest.require_right(results, peer_torch.oracles(work, arrays, seed))
    larger = [None if seed is None else repeated(seed), *map(repeated, arrays[:batched]), *arrays[batched:]]
    expected = [*map(repeated, results[: 1 + batched]), *(FACTOR * shared for shared in results[1 + batched :])]
    contest.require_right(op(*larger), [lambda: expected])
    return Size([seed, *arrays], total_bytes(results)), Size(larger, total_bytes(expected))


def total_bytes(arrays: Sequence[np.ndarray | None]) -> int:
    return sum(array.nbytes for array in arrays if array is not None)


def measure(work: Workload) -> list[str]:
    (small, large), op = checked_sizes(work), work.op()
    before, after = (op.compile(*size.arguments).workspace_bytes for size in (small, large))
    rounds = timing.take_turns_undisturbed(
        {"small": lambda: op(*small.arguments), "large": lambda: op(*large.arguments)}
    )
    seconds = [float(np.median(times)) for times in rounds.values()]
    floors = [
        machine.floor(factor * work.flops, total_bytes(size.arguments), size.bytes_written)[0]
        for factor, size in ((1, small), (FACTOR, large))
    ]
    return [
        work.name,
        " to ".join(map(report.milliseconds, seconds)),
        f"{seconds[1] / seconds[0]:.1f}x",
        f"{floors[1] / floors[0]:.1f}x",
        f"{before / 1024:,.0f} to {after / 1024:,.0f}",
        f"{after / before:.1f}x" if before else "",
    ]


def main() -> int:
    parser = runner.parser_for(__doc__)
    options = parser.parse_args()
    workloads = {work.name: work for work in suite() if work.name in BATCHED_INPUTS}
    header = ["Workload", "Time, ms", "Growth", "Growth of limit", "Workspace, KiB", "Growth"]
    rows, status = [], 0
    for name in runner.select(parser, options.names, {name: work.group for name, work in workloads.items()}):
        try:
            rows.append(measure(workloads[name]))
        except Exception as problem:
            rows.append([name, f"**failed**: {contest.describe(problem)}", *[""] * (len(header) - 2)])
            status = 1
        print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    text = f"{report.table(header, rows)}\n\n{report.setting()}"
    print(f"\n{text}")
    if not options.names:
        report.publish({"scaling": text})
    return status


if __name__ == "__main__":
    timing.restart_with_warm_heap()
    sys.exit(main())
