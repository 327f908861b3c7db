"""Times each kernel of an op, in a copy of its code that reads the clock round every launch."""

import ctypes
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from einkern.errors import TraceError
from einkern.ir import provenance
from einkern.ir.loops import kernels_of
from einkern.jit.arguments import Leaves, admit, layout_of
from einkern.jit.captions import captions, temporaries
from einkern.jit.compiled import assemble, generate
from einkern.jit.launcher import Device, launcher
from einkern.jit.layout import Layouts
from einkern.jit.op import Op
from einkern.jit.origins import STALE, origins_in
from einkern.jit.variant import Variant
from einkern.language.sites import error, reporting_bugs
from einkern.runtime.executable import Executable
from einkern.runtime.image import Image
from einkern.runtime.targets import host_target

_SECONDS = 0.2
_FEWEST_CALLS, _MOST_CALLS = 3, 1000


class _Figures(NamedTuple):
    name: str
    seconds: float
    flops: int
    traffic: int  # bytes


class Timing(_Figures):
    """One kernel's share of one call. It unpacks into its first four attributes."""

    launches: int = 1
    lines: tuple[str, ...] = ()  # of the user's source, the one with most work first
    is_gradient: bool = False


class Timings(list[Timing]):
    """A prompt shows what a call returns, and the table has been printed already."""

    def __repr__(self) -> str:
        return f"<timings of {len(self)} kernel{'s' * (len(self) != 1)}>"


class Rebuilt(Device):
    """The host, with code that no cache has: it follows `schedule`, and reads the clock if it `exports` that."""

    def __init__(
        self, variant: Variant, schedule: Any = None, exports: Sequence[str] = (), borrows_threads: bool = False
    ) -> None:
        super().__init__(borrows_threads)
        with reporting_bugs():
            self.plan, source = generate(variant.program(variant.results), host_target(), schedule, bool(exports))
        image = Image.from_bytes(assemble(self.plan, source, host_target()))
        self.executable = variant.link(image, variant.results, exports)

    def load(self, variant: Variant, results: Layouts) -> Executable:
        return self.executable


def bench(op: Op, /, *args: Any, **kwargs: Any) -> Timings:
    """Prints the median time, GFLOP/s, GB/s and source of each kernel of `op(*args, **kwargs)`, and returns them."""
    if not isinstance(op, Op):
        raise error(TraceError, f"bench takes an op, not {op!r}; make one with `ek.op`")
    flat, leaves = op._parse(args, kwargs)
    items = tuple(map(admit, leaves))
    flat(items)  # raises what a call would
    timings, notes = measure(flat.variant(tuple(map(layout_of, items))), items)
    print(*_table(op.__name__, timings), *notes, sep="\n")
    return timings


def measure(variant: Variant, items: Leaves, borrows_threads: bool = False) -> tuple[Timings, list[str]]:
    """With notes on its temporaries."""
    from einkern.codegen.cpu import CLOCKS

    origins = origins_in(variant)
    with provenance.keeping(provenance.Ledger(origins or {})):
        device = Rebuilt(variant, exports=[CLOCKS], borrows_threads=borrows_threads)
    run, plan, executable = launcher(variant, items, device), device.plan, device.executable
    kernels = kernels_of(plan.steps)
    clocks = (ctypes.c_int64 * 2 * len(kernels)).from_address(executable.library.address(CLOCKS))
    samples: list[list[tuple[int, int]]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(samples) < _FEWEST_CALLS or (len(samples) < _MOST_CALLS and time.perf_counter() < deadline):
        ctypes.memset(clocks, 0, ctypes.sizeof(clocks))
        run(items)
        samples.append([(nanoseconds, launches) for nanoseconds, launches in clocks])
    timings, at_load = Timings(), len(kernels_of(plan.prepare))
    for kernel, task, readings in zip(kernels, plan.account.tasks[at_load:], zip(*samples, strict=True), strict=True):
        seconds, launches = statistics.median(nanoseconds for nanoseconds, _ in readings) / 1e9, readings[0][1]
        timing = Timing(
            kernel.name, seconds, launches * task.flops(variant.sizes), launches * task.traffic(variant.sizes)
        )
        timing.launches, timing.lines = launches, tuple(captions(task.origins, variant.name))
        timing.is_gradient = any(origin.is_gradient for origin in task.origins)
        timings.append(timing)
    notes = temporaries(plan.account, variant.sizes, variant.name, at_load) + ([STALE] if origins is None else [])
    return timings, notes


def _table(title: str, timings: Timings) -> list[str]:
    names = [f"{number} {timing.name}" for number, timing in enumerate(timings, 1)]
    total = Timing(
        "total", sum(t.seconds for t in timings), sum(t.flops for t in timings), sum(t.traffic for t in timings)
    )
    total.launches = sum(timing.launches for timing in timings)
    width = max(map(len, [title, total.name, *names]))
    lines = [f"{title:{width}} {'ms':>10} {'GFLOP/s':>9} {'GB/s':>8} {'launches':>9}  source"]
    for name, row in zip([*names, total.name], [*timings, total], strict=True):
        nanoseconds = max(row.seconds * 1e9, 1)
        rates = f"{row.flops / nanoseconds:9.1f} {row.traffic / nanoseconds:8.1f}"
        figures = f"{name:{width}} {row.seconds * 1e3:10.4f} {rates} {row.launches:9,}"
        lines += [f"{figures}  {line}" for line in row.lines[:1]] or [figures]
        lines += [f"{'':{len(figures)}}  {line}" for line in row.lines[1:]]
    return lines
