"""One program for one target: its compiling, and what users can see of it."""

import copy
import gc
import os
import textwrap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from typing import Any

from einkern import progress
from einkern.ir import formulas, provenance
from einkern.ir.gpu import GpuTarget
from einkern.ir.loops import Kernel, Plan, kernels_of
from einkern.ir.nodes import Extent, Program
from einkern.ir.target import Target
from einkern.jit.layout import Sizes
from einkern.jit.memo import once
from einkern.jit.origins import STALE, origins_in
from einkern.jit.variant import Variant
from einkern.language.sites import reporting_bugs
from einkern.runtime.image import Image
from einkern.runtime.lock import LOCK


class Compiled:
    """What `op.compile` returns. The cache holds only machine code, so looking inside a hit runs the compiler."""

    def __init__(self, program: Program, target: Target | GpuTarget, variant: Variant) -> None:
        self._program, self._target, self._variant, self._call = program, target, variant, variant.call
        self._made: dict[None, tuple[Plan, str]] = {}  # shared with every copy
        self._explained: dict[None, tuple[Plan, bool]] = {}
        self._sizes: Sizes = {symbol: symbol.typical for symbol in program.symbols}

    def _at(self, sizes: Sizes) -> "Compiled":
        """The same code, with its memory counted for these dynamic extents."""
        sized = copy.copy(self)
        sized._sizes = {**self._sizes, **sizes}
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
        """Each kernel's lines of source and loops; what fused, tiles and packing, and why; the largest temporaries."""
        from einkern.jit import captions

        (plan, is_stale), target = once(self._explained, None, self._with_account, traces=True), self._target
        machine, memory = target.name, f"{self._bytes(plan.workspace_bytes):,} bytes of workspace"
        if isinstance(target, Target):
            machine = f"{target.cpu}: {target.registers} vector registers of {target.vector_bytes} bytes"
            memory += f", {self._bytes(plan.scratch_bytes):,} of scratch for each thread"
        lines = [
            self._call,
            f"for {machine}",
            memory + (f", {plan.frozen_bytes:,} prepared at load" if plan.frozen_bytes else ""),
        ]
        lines += [STALE] if is_stale else []
        tasks, name = iter(plan.account.tasks), self._variant.name
        for when, steps in (("at load", plan.prepare), ("kernel", plan.steps)):
            kernels = kernels_of(steps)
            for number, (kernel, often) in enumerate(
                zip(kernels, captions.launches(steps, self._sizes), strict=True), 1
            ):
                title, *others = captions.captions(next(tasks).origins, name)
                notes = [*(f"with {other}" for other in others), *filter(None, [often]), kernel.notes]
                lines += ["", f"{when} {number} of {len(kernels)} ({kernel.name}): {title}"]
                lines += textwrap.indent("\n".join(notes), "  ").splitlines()
        if largest := captions.temporaries(plan.account, self._sizes, name, len(kernels_of(plan.prepare))):
            lines += ["", *largest]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<{self._call}, compiled for {self._target.name}>"

    def _repr_html_(self) -> str:
        """The paragraphs of `explain()`, each under its first line, then the generated code, folded."""
        (title, _, summary), *kernels = (part.partition("\n") for part in escape(self.explain()).split("\n\n"))
        parts = [f"<p><strong><code>{title}</code></strong><br>{summary.replace(chr(10), '<br>')}</p>"]
        parts += [_section(heading, notes, is_open=len(kernels) <= 8) for heading, _, notes in kernels]
        parts.append(_section(f"generated code, {len(self.source.splitlines()):,} lines", escape(self.source)))
        return f"<div>{''.join(parts)}</div>"

    def _bytes(self, size: Extent) -> int:
        return formulas.value(size, self._sizes)

    def _make(self) -> tuple[Plan, str]:
        return once(self._made, None, lambda: generate(self._program, self._target))

    def _with_account(self) -> tuple[Plan, bool]:
        """The same plan, made again with a ledger open, and whether the lines are unknown."""
        origins = origins_in(self._variant)
        with provenance.keeping(provenance.Ledger(origins or {})):
            made = generate(self._program, self._target)
        self._made.setdefault(None, made)
        return made[0], origins is None

    def _image(self) -> bytes:
        """What the cache holds."""
        return assemble(*self._make(), self._target)


def generate(
    program: Program, target: Target | GpuTarget, schedule: Any = None, timed: bool = False
) -> tuple[Plan, str]:
    """The loop IR, and the LLVM IR or CUDA C. It takes the decisions in `schedule`. A CPU can time its kernels."""
    with LOCK:  # or a fork could leave the child these modules half imported
        from einkern.compiler.pipeline import compile_program

        backend = _backend(target)
    with collector_paused():
        plan = compile_program(program, target, schedule)
        progress.report("generating code")
        return plan, backend.emit_module(plan, target, **{"timed": True} if timed else {})


@reporting_bugs()
def assemble(plan: Plan, source: str, target: Target | GpuTarget) -> bytes:
    progress.report("generating machine code")
    with LOCK:
        code = _backend(target).assemble(source, target)
        if isinstance(target, Target):
            return Image.of(plan, code).to_bytes()
        from einkern.runtime.cuda.image import Code, GpuImage

        return GpuImage.of(plan, Code(target.capability, *code)).to_bytes()


def _backend(target: Target | GpuTarget) -> Any:
    if isinstance(target, GpuTarget):
        from einkern.codegen import cuda

        return cuda
    from einkern.codegen import cpu

    return cpu


@contextmanager
def collector_paused() -> Iterator[None]:
    """The compiler's many nodes set off full collections, each a tenth of a second in a process that has PyTorch."""
    if is_outermost := gc.isenabled():
        _paused.add(threading.get_ident())
        gc.disable()
    try:
        yield
    finally:
        if is_outermost and threading.get_ident() in _paused:
            _resume_collector()


def _resume_collector() -> None:
    if _paused:
        _paused.clear()
        gc.enable()


_paused: set[int] = set()  # the thread that paused it
os.register_at_fork(after_in_child=_resume_collector)


def _section(heading: str, text: str, is_open: bool = False) -> str:
    start = '<details open="">' if is_open else "<details>"
    return f'{start}<summary>{heading}</summary><pre style="max-height: 30em; overflow: auto">{text}</pre></details>'
