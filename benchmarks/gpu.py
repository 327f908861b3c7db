"""Races einkern on a GPU against PyTorch eager and Inductor. For a product, eager is cuBLAS.

It needs a CUDA build of PyTorch. A result is first checked against PyTorch in float64, on the device. A time is the
median over batches of calls, so it includes the cost of launching. The bandwidth is the bytes of the arguments and
results over that time, as a share of what a plain copy reaches.
"""

import contextlib
import statistics
import sys
import time
import warnings
from collections.abc import Callable

import gpu_cases
import report
import runner
import torch
from irregular_cases import Case
from irregular_ops import with_gradients

import einkern as ek

BATCHES, BATCH_SECONDS = 7, 0.02
WITH_INDUCTOR = ("vendor", "fused", "custom", "memory", "products")  # the others' twins branch on their data
HEADER = ["Workload", "einkern, ms", "eager, ms", "Inductor, ms", "Over eager", "Over Inductor", "Bandwidth", "Error"]

Call = Callable[[], list[torch.Tensor]]


def seconds_of(calls: dict[str, Call], device: torch.device) -> dict[str, float]:
    def batch(call: Call, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / count

    for call in calls.values():
        batch(call, 2)
    counts = {name: max(int(BATCH_SECONDS / batch(call, 2)), 1) for name, call in calls.items()}
    turns = [{name: batch(call, counts[name]) for name, call in calls.items()} for _ in range(BATCHES)]
    return {name: statistics.median(turn[name] for turn in turns) for name in calls}


def copy_rate(device: torch.device, size: int) -> float:
    """Bytes read and written in a second."""
    source, target = (torch.zeros(size, dtype=torch.uint8, device=device) for _ in range(2))
    return 2 * size / seconds_of({"copy": lambda: [target.copy_(source)]}, device)["copy"]


def race(case: Case, device: torch.device, compiles: bool, makes_tensors: bool) -> tuple[dict[str, float], int, float]:
    """The seconds of each contender, the bytes that go in and come out, and einkern's error."""

    def moved(dtype: torch.dtype | None = None) -> list:
        def move(x: torch.Tensor) -> torch.Tensor:
            return x.detach().to(device, dtype if x.is_floating_point() else None).requires_grad_(x.requires_grad)

        return [move(x) if torch.is_tensor(x) else x for x in made]

    def theirs(*arguments):
        with device if makes_tensors else contextlib.nullcontext():
            return case.theirs(*arguments)

    torch.manual_seed(0)
    torch.compiler.reset()
    made = case.make()
    arguments = moved()
    sample = theirs(*arguments)
    cotangent = torch.randn(sample.shape).bfloat16().to(sample)  # exact in every type of float
    functions = {"einkern": ek.op(lambda *a: case.ours(*a), precision=case.precision), "eager": theirs}
    functions |= {"Inductor": torch.compile(case.theirs)} if compiles else {}
    calls = {name: with_gradients(function, arguments, cotangent) for name, function in functions.items()}
    results = calls["einkern"]()
    pairs = zip(results, with_gradients(theirs, moved(torch.float64), cotangent)(), strict=True)
    error = max(float((got.double() - want).norm() / want.double().norm().clamp(min=1e-30)) for got, want in pairs)
    if not error <= case.tolerance:
        raise ValueError(f"einkern differs from PyTorch by {error:.1e}")
    return seconds_of(calls, device), sum(x.nbytes for x in (*arguments, *results) if torch.is_tensor(x)), error


def main() -> str | None:
    parser = runner.parser_for(__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny shapes, to try the script")
    parser.add_argument("--no-compile", action="store_true", help="leave out Inductor, which is slow to start")
    options = parser.parse_args()
    device, groups = torch.device(options.device), gpu_cases.suite(options.small)
    chosen = runner.select(parser, options.names, {name: group for group in groups for name in groups[group]})
    if not torch.get_device_module(device).is_available():
        parser.error("PyTorch sees no GPU; this needs one, and a CUDA build of PyTorch")
    warnings.filterwarnings("ignore", "Sparse CSR")
    torch.backends.cudnn.benchmark = True
    rate, failed = copy_rate(device, 1 << (16 if options.small else 30)), []
    print(f"A copy moves {rate / 1e9:,.0f} GB/s.\n\n{report.table(HEADER, [])}")
    for group, cases in groups.items():
        ratios: dict[str, list[float]] = {"eager": [], "Inductor": []}
        for name in filter(cases.__contains__, chosen):
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = bool(cases[name].precision)
            try:
                compiles = group in WITH_INDUCTOR and not options.no_compile
                seconds, size, error = race(cases[name], device, compiles, makes_tensors=group not in WITH_INDUCTOR)
            except Exception as problem:
                failed.append(name)
                print(
                    f"| {name} | FAILED: {type(problem).__name__}: {' '.join(str(problem).split())[:300]} |", flush=True
                )
                continue
            for peer in ratios.keys() & seconds.keys():
                ratios[peer].append(seconds[peer] / seconds["einkern"])
            cells = [report.milliseconds(seconds[who]) if who in seconds else "" for who in ("einkern", *ratios)]
            cells += [f"{report.figure(ratios[peer][-1])}x" if peer in seconds else "" for peer in ratios]
            print(
                f"| {name} | {' | '.join(cells)} | {size / seconds['einkern'] / rate:.0%} | {error:.0e} |", flush=True
            )
        if ratios["eager"]:
            means = [
                f"**{report.figure(statistics.geometric_mean(each))}x**" if each else "" for each in ratios.values()
            ]
            print(f"| **{group}** | | | | {' | '.join(means)} | | |", flush=True)
    return f"these failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
