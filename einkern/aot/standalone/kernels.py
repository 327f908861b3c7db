"""One routine's kernels for one target, as a part of an object file."""

import itertools
from collections.abc import Set
from typing import NamedTuple

from einkern.aot.standalone import features
from einkern.codegen.cpu import emit_part
from einkern.compiler.pipeline import compile_program
from einkern.ir.nodes import Program
from einkern.ir.target import Target
from einkern.jit.compiled import collector_paused
from einkern.language.sites import reporting_bugs
from einkern.runtime.image import Image


class Part(NamedTuple):
    """All of its functions are `void (ptr frame, ptr team)`."""

    image: Image  # with LLVM IR for its code
    run: str
    prepare: dict[str, list[int]]  # functions to call in turn, each with the slots that nothing reads after it


@reporting_bugs()
def compile_part(name: str, program: Program, target: Target, releasable: Set[int]) -> Part:
    """Preparing pauses after the last use of each `releasable` slot, so that weights are never all in memory twice."""
    with collector_paused():
        plan = compile_program(program, target)
        spent = {slot: count for slot, count in plan.spent.items() if slot in releasable}
        ends = sorted({0, *spent.values(), len(plan.prepare)})
        pieces = {f"{name}.prepare.{stop}": plan.prepare[start:stop] for start, stop in itertools.pairwise(ends)}
        source = emit_part(plan, target, {f"{name}.run": plan.steps} | pieces, features.attributes(target))
    slots = [sorted(slot for slot, count in spent.items() if count == stop) for stop in ends[1:]]
    return Part(Image.of(plan, source.encode()), f"{name}.run", dict(zip(pieces, slots, strict=True)))
