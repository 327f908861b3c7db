"""Times each kernel of an op, in a copy of its code that reads the clock round every launch."""

import ctypes
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from einkern.errors import TraceError
from einkern.ir.loops import kernels_of
from einkern.jit.arguments import admit, layout_of
from einkern.jit.compiled import assemble, generate
from einkern.jit.launcher import Device, launcher
from einkern.jit.layout import Layouts
from einkern.jit.op import Op
from einkern.jit.variant import Variant
from einkern.language.sites import error, reporting_bugs
from einkern.runtime.executable import Executable
from einkern.runtime.image import Image
from einkern.runtime.targets import host_target

_SECONDS = 0.2
_FEWEST_CALLS, _MOST_CALLS = 3, 1000


class Timing(NamedTuple):
    """One kernel's share of one call."""

    name: str
    seconds: float
    flops: int
    traffic: int  # bytes


class Rebuilt(Device):
    """The host, with code that no cache has: it follows `schedule`, and reads the clock if it `exports` that."""

    def __init__(self, variant: Variant, schedule: Any = None, exports: Sequence[str] = ()) -> None:
        super().__init__()
        with reporting_bugs():
            self.plan, source = generate(variant.program(variant.results), host_target(), schedule, bool(exports))
        image = Image.from_bytes(assemble(self.plan, source, host_target()))
        self.executable = variant.link(image, variant.results, exports)

    def load(self, variant: Variant, results: Layouts) -> Executable:
        return self.executable


def bench(op: Op, /, *args: Any, **kwargs: Any) -> list[Timing]:
    """Prints the median time, GFLOP/s and GB/s of each kernel of `op(*args, **kwargs)`, and returns the figures."""
    from einkern.codegen.cpu import CLOCKS

    if not isinstance(op, Op):
        raise error(TraceError, f"bench takes an op, not {op!r}; make one with `ek.op`")
    flat, leaves = op._parse(args, kwargs)
    items = tuple(map(admit, leaves))
    flat(items)  # raises what a call would
    variant = flat.variant(tuple(map(layout_of, items)))
    device = Rebuilt(variant, exports=[CLOCKS])
    run, plan, executable = launcher(variant, items, device), device.plan, device.executable
    kernels = kernels_of(plan.steps)
    clocks = (ctypes.c_int64 * 2 * len(kernels)).from_address(executable.library.address(CLOCKS))
    samples: list[list[tuple[int, int]]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(samples) < _FEWEST_CALLS or (len(samples) < _MOST_CALLS and time.perf_counter() < deadline):
        ctypes.memset(clocks, 0, ctypes.sizeof(clocks))
        run(items)
        samples.append([(nanoseconds, launches) for nanoseconds, launches in clocks])
    timings = []
    for kernel, readings in zip(kernels, zip(*samples, strict=True), strict=True):
        seconds, launches = statistics.median(nanoseconds for nanoseconds, _ in readings) / 1e9, readings[0][1]
        timings.append(Timing(kernel.name, seconds, launches * kernel.flops, launches * kernel.traffic))
    print(_table(op.__name__, timings))
    return timings


def _table(title: str, timings: list[Timing]) -> str:
    rows = [timing._replace(name=f"{number} {timing.name}") for number, timing in enumerate(timings, 1)]
    totals = sum(row.seconds for row in rows), sum(row.flops for row in rows), sum(row.traffic for row in rows)
    rows.append(Timing("total", *totals))
    width = max(len(title), *(len(row.name) for row in rows))
    lines = [f"{title:{width}} {'ms':>10} {'GFLOP/s':>9} {'GB/s':>8}"]
    for name, seconds, flops, traffic in rows:
        nanoseconds = max(seconds * 1e9, 1)
        lines.append(f"{name:{width}} {seconds * 1e3:10.4f} {flops / nanoseconds:9.1f} {traffic / nanoseconds:8.1f}")
    return "\n".join(lines)
