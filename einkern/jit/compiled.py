"""One program for one target: found in the cache or compiled, and open to inspection."""

import copy
import gc
import os
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from einkern.errors import NotBuiltError
from einkern.ir import formulas
from einkern.ir.fingerprint import fingerprint
from einkern.ir.gpu import GpuTarget
from einkern.ir.loops import Kernel, Plan, kernels_of
from einkern.ir.nodes import Extent, Program
from einkern.ir.target import Target
from einkern.jit.layout import Sizes
from einkern.language.sites import reporting_bugs
from einkern.runtime import cache, prebuilt
from einkern.runtime.image import Image
from einkern.runtime.lock import LOCK

_counts: Counter[str] = Counter()


class CacheInfo(NamedTuple):
    compiles: int
    disk_hits: int


def cache_info() -> CacheInfo:
    """How many op signatures this process has compiled, and how many it has found on disk."""
    return CacheInfo(_counts["compiles"], _counts["disk_hits"])


class Compiled:
    """What `op.compile` returns. The cache holds only machine code, so looking inside a hit runs the compiler."""

    def __init__(self, program: Program, target: Target | GpuTarget, call: str) -> None:
        self._program, self._target, self._call = program, target, call
        self._made: list[tuple[Plan, str]] = []  # at most one, shared with every copy
        self._sizes: Sizes = {symbol: symbol.typical for symbol in program.symbols}

    def _at(self, sizes: Sizes) -> "Compiled":
        """The same code, with its memory counted for these dynamic extents."""
        sized = copy.copy(self)
        sized._sizes = sizes
        return sized

    @property
    def plan(self) -> Plan:
        """The loop IR."""
        return self._make()[0]

    @property
    def kernels(self) -> list[Kernel]:
        """The loop nests, or GPU launches, of one call, in order. Each has a `name` and `notes`."""
        return kernels_of(self.plan.steps)

    @property
    def workspace_bytes(self) -> int:
        """The temporary memory of a call on one thread. Each further thread adds its scratch."""
        return self._bytes(self.plan.workspace_bytes) + self._bytes(self.plan.scratch_bytes)

    @property
    def source(self) -> str:
        """The LLVM IR, or the CUDA C."""
        return self._make()[1]

    def explain(self) -> str:
        """The loops, what fused, tiles and packing, and why."""
        plan, target = self.plan, self._target
        machine, memory = target.name, f"{self._bytes(plan.workspace_bytes):,} bytes of workspace"
        if isinstance(target, Target):
            machine = f"{target.cpu}: {target.registers} vector registers of {target.vector_bytes} bytes"
            memory += f", {self._bytes(plan.scratch_bytes):,} of scratch for each thread"
        lines = [
            self._call,
            f"for {machine}",
            memory + (f", {plan.frozen_bytes:,} prepared at load" if plan.frozen_bytes else ""),
        ]
        for when, kernels in (("at load", kernels_of(plan.prepare)), ("kernel", self.kernels)):
            for number, kernel in enumerate(kernels, 1):
                lines += ["", f"{when} {number} of {len(kernels)}: {kernel.name}"]
                lines += textwrap.indent(kernel.notes, "  ").splitlines()
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<{self._call}, compiled for {self._target.name}>"

    def _repr_html_(self) -> str:
        from einkern.interop.notebook import as_html

        return as_html(self)

    def _bytes(self, size: Extent) -> int:
        return formulas.value(size, self._sizes)

    def _make(self) -> tuple[Plan, str]:
        with LOCK, reporting_bugs():
            if not self._made:
                self._made.append(_generate(self._program, self._target))
                assert self._made[0][0].symbols == self._program.symbols, "the frame is laid out from the program"
            return self._made[0]


def build(program: Program, target: Target | GpuTarget, call: str, reason: str) -> tuple[Compiled, bytes]:
    """The caller holds the lock. `call` and `reason` are for people."""
    compiled = Compiled(program, target, call)
    content = fingerprint(program)
    key = cache.key_for(content, target)
    if payload := prebuilt.read(content, target) or cache.read(key):
        _counts["disk_hits"] += 1
        return compiled, payload
    if not prebuilt.may_compile():
        raise NotBuiltError(call)

    start = time.perf_counter()
    with _collector_paused():
        payload = _assemble(*compiled._make(), target)
    problem = cache.write(key, payload, f"{target.name} {call}")
    _counts["compiles"] += 1
    if os.environ.get("EINKERN_LOG", "").strip().lower() not in ("", *prebuilt.OFF):
        line = f"einkern: compiled {call.partition('(')[0]} in {time.perf_counter() - start:.3f} s: {reason}"
        print(line + (f" (not cached: {problem})" if problem else ""), file=sys.stderr)
    return compiled, payload


@reporting_bugs()
def machine_code(program: Program, target: Target | GpuTarget) -> bytes:
    """What the cache would hold, with no look at any cache."""
    return _assemble(*_generate(program, target), target)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The compiler's many nodes set off full collections, each a tenth of a second in a process that has PyTorch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _generate(program: Program, target: Target | GpuTarget) -> tuple[Plan, str]:
    if isinstance(target, GpuTarget):
        from einkern.codegen import cuda
        from einkern.compiler.gpu import lowering

        plan = lowering.compile_program(program, target)
        return plan, cuda.emit_module(plan, target)
    from einkern.codegen import cpu
    from einkern.compiler import pipeline

    plan = pipeline.compile_program(program, target)
    return plan, cpu.emit_module(plan, target)


def _assemble(plan: Plan, source: str, target: Target | GpuTarget) -> bytes:
    if isinstance(target, GpuTarget):
        from einkern.codegen import cuda
        from einkern.runtime.cuda.image import GpuImage

        return GpuImage.of(plan, cuda.assemble(source, target)).to_bytes()
    from einkern.codegen import cpu

    return Image.of(plan, cpu.assemble(source, target)).to_bytes()
