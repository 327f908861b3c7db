"""Times the schedules that the GPU's cost model passed over, one kernel's choice at a time, so that it can be fitted.

Each must give what the first gives. It needs only einkern's own arrays, and so also runs on the stand-in.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import report
import runner

import einkern as ek
from einkern.codegen import cuda
from einkern.compiler.gpu.schedule import GpuSchedule
from einkern.interop.cuda.device import Gpu
from einkern.interop.cuda.libraries import OWN
from einkern.ir.gpu import GpuTarget
from einkern.jit.arguments import layout_of
from einkern.jit.compiled import generate
from einkern.jit.launcher import launcher
from einkern.runtime.cuda.executable import GpuExecutable
from einkern.runtime.cuda.image import Code, GpuImage

HEADER = ["Workload", "Kernel", "Rank", "Schedule", "Predicted / first", "ms", "Measured / first"]


class Case(NamedTuple):
    group: str
    function: Callable
    shapes: list[tuple[int, ...]]
    dtype: str = "float32"
    precision: str | None = None


def suite(small: bool = False) -> dict[str, Case]:
    def shaped(*shapes: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [tuple(min(size, 72) if small else size for size in shape) for shape in shapes]

    def convolution(x: Any, w: Any) -> Any:
        return ek.nn.conv2d(x, w, padding=1)

    cases = {}
    kinds = {"float32": ("float32", None), "tf32": ("float32", "high"), "float16": ("float16", None)}
    for kind, options in kinds.items():
        for m, k, n in [(4096, 4096, 4096), (1024, 1024, 1024), (512, 768, 3072), (64, 4096, 4096), (16384, 64, 256)]:
            cases[f"{kind}_{m}x{k}x{n}"] = Case("products", lambda x, w: x @ w.T, shaped((m, k), (n, k)), *options)
        images = (1, 16, 6, 6) if small else (32, 128, 28, 28)
        cases[f"{kind}_conv3x3"] = Case("products", convolution, [images, (images[1], images[1], 3, 3)], *options)
    for rows, columns in [(128, 1 << 18), (8192, 4096), (1 << 18, 128)]:
        for axis, name in enumerate(("columns", "rows")):
            cases[f"{name}_{rows}x{columns}"] = Case(
                "sums", lambda x, axis=axis: x.sum(axis=axis), shaped((rows, columns))
            )
    return cases


class Trial(Gpu):
    """The device for an op that was compiled with `schedule`."""

    def __init__(self, variant: Any, arrays: list[Any], schedule: GpuSchedule) -> None:
        super().__init__(arrays[0]._driver, OWN, 0)
        self.target = GpuTarget(self.driver.capability)
        self.plan, self.source = generate(variant.program(variant.results), self.target, schedule)

    def assemble(self) -> None:
        self.image = GpuImage.of(self.plan, Code(self.target.capability, *cuda.assemble(self.source, self.target)))

    def load_on_gpu(self, variant: Any, results: Any, target: GpuTarget) -> GpuExecutable:
        return GpuExecutable(self.image, len(variant.arguments), variant.frozen, self.driver)


def seconds_of(call: Callable[[], Any], trial: Trial, calls: int) -> float:
    def batch() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        with trial.driver.current():
            trial.driver.wait()
        return (time.perf_counter() - start) / calls

    return statistics.median([batch() for _ in range(4)][1:]) if calls else 1.0


def sweep(name: str, case: Case, most: int, calls: int) -> Iterator[list[str]]:
    random = np.random.default_rng(0)
    arrays = ek.to_device(
        [random.standard_normal(shape, "float32").astype(case.dtype) for shape in case.shapes], "cuda"
    )
    flat, leaves = ek.op(case.function, precision=case.precision)._parse(tuple(arrays), {})
    variant, usual = flat.variant(tuple(map(layout_of, leaves))), GpuSchedule()
    Trial(variant, arrays, usual)
    for kernel, options in usual.options.items():
        trials = [Trial(variant, arrays, GpuSchedule({kernel: rank})) for rank in range(min(len(options), most))]
        with ThreadPoolExecutor() as threads:
            list(threads.map(Trial.assemble, trials))
        for rank, (trial, option) in enumerate(zip(trials, options, strict=False)):
            launch = launcher(variant, leaves, trial)
            result = ek.to_device(launch(leaves), "cpu").astype("float64")
            seconds = seconds_of(lambda launch=launch: launch(leaves), trial, calls)
            if not rank:
                wanted, first = result, seconds
            if not np.linalg.norm(result - wanted) <= 1e-3 * np.linalg.norm(wanted):
                raise ValueError(f"{name}: schedule {rank} of {kernel} gives another result")
            notes = next(each.notes for each in trial.plan.steps if each.name == kernel).partition("\n")[0]
            predicted = f"{option.cost() / options[0].cost():.2f}" if hasattr(option, "cost") else ""
            yield [name, kernel, str(rank), notes, predicted, report.milliseconds(seconds), f"{seconds / first:.2f}"]


def main() -> None:
    parser = runner.parser_for(__doc__)
    parser.add_argument("--candidates", type=int, default=12, help="for each kernel (default: 12)")
    parser.add_argument("--small", action="store_true", help="tiny shapes, to try the script")
    options = parser.parse_args()
    cases = suite(options.small)
    print(report.table(HEADER, []))
    for name in runner.select(parser, options.names, {name: case.group for name, case in cases.items()}):
        for row in sweep(name, cases[name], options.candidates, 1 if options.small else 20):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except ek.DeviceError as problem:
        sys.exit(str(problem))
