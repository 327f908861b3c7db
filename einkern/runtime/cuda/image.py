"""A program for a GPU as the cache holds it: its code, and the launches that make a call."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from einkern.ir import affine, build, formulas, traverse
from einkern.ir.formulas import Formula
from einkern.ir.gpu import Parameter, versions_of
from einkern.ir.loops import Buffer, Plan, Repeat, Step
from einkern.ir.nodes import Symbol

_UNSIGNED = {1: "B", 2: "H", 4: "I", 8: "Q"}  # `struct`'s codes, by size


class Code(NamedTuple):
    """A cubin runs on its own GPU and the later ones of that generation. For all later ones the driver compiles PTX."""

    capability: int
    cubin: bytes
    ptx: bytes

    def for_gpu(self, capability: int) -> bytes:
        return self.cubin if self.cubin and capability // 10 == self.capability // 10 else self.ptx


class Launch(NamedTuple):
    """Each parameter is a cell of the frame plus an offset, packed by its letter in `layout`.

    The frame has a cell for each slot of the plan, then the workspace, the frozen memory, and the step of each loop.
    Formulas take their symbols from it too.
    """

    name: str
    blocks: Formula
    threads: int
    layout: str
    parameters: list[tuple[int, Formula]]
    copies: tuple[int, int] | None = None  # as in `Kernel`


class Rounds(NamedTuple):
    """Runs `steps` `times` times, counting in a new last cell, but they do nothing once the byte at `running` is 0."""

    times: Formula
    steps: list[Launch | Rounds]
    running: tuple[int, Formula] | None = None


class GpuImage(NamedTuple):
    code: Code
    slots: int
    prepare: list[Launch | Rounds]
    steps: list[Launch | Rounds]
    workspace_bytes: Formula
    frozen_bytes: int
    hazards: tuple[tuple[int, int, bool], ...]  # the items of `Plan.hazards`

    @staticmethod
    def of(plan: Plan, code: Code) -> GpuImage:
        cells: list[object] = [*range(plan.arrays), *plan.symbols, "workspace", "frozen"]
        hazards = tuple((*pair, same_view) for pair, same_view in plan.hazards.items())
        prepare, steps = _launches(plan.prepare, cells), _launches(plan.steps, cells)
        slots, workspace = plan.arrays + len(plan.symbols), formulas.spell(plan.workspace_bytes, cells)
        return GpuImage(code, slots, prepare, steps, workspace, plan.frozen_bytes, hazards)

    def to_bytes(self) -> bytes:
        """A line of JSON, the cubin, then the PTX."""
        capability, cubin, ptx = self.code
        return json.dumps([capability, len(cubin), *self[1:]]).encode() + b"\n" + cubin + ptx

    @staticmethod
    def from_bytes(payload: bytes) -> GpuImage:
        line, _, both = payload.partition(b"\n")
        capability, cut, slots, prepare, steps, workspace, frozen, hazards = json.loads(line)
        code = Code(capability, both[:cut], both[cut:])
        return GpuImage(code, slots, _parse(prepare), _parse(steps), workspace, frozen, tuple(map(tuple, hazards)))


def launches_of(steps: list[Launch | Rounds]) -> list[Launch]:
    return [launch for step in steps for launch in (launches_of(step.steps) if isinstance(step, Rounds) else [step])]


def _launches(steps: tuple[Step, ...], cells: list[object]) -> list[Launch | Rounds]:
    def source(given: Buffer | Parameter | Symbol) -> tuple[str, tuple[int, Formula]]:
        if isinstance(given, Parameter):
            return _UNSIGNED[given.dtype.size], (given.slot, 0)
        if isinstance(given, Symbol):
            return "q", (cells.index(given), 0)
        if given.space == "argument":
            return "Q", (given.place, 0)
        offset = affine.extent(affine.combine([(given.start, given.dtype.size)], given.place))
        return "Q", (cells.index(given.space), formulas.spell(offset, cells))

    launches: list[Launch | Rounds] = []
    for step in steps:
        if isinstance(step, Repeat):
            times = formulas.spell(affine.extent(step.times), cells)
            launches.append(
                Rounds(times, _launches(step.steps, [*cells, step.symbol]), step.running and source(step.running)[1])
            )
            continue
        for name, threads in versions_of(step).items():
            if not threads.written:  # the only read of its result was folded away
                continue
            letters, parameters = zip(*(source(step.arguments.get(p, p)) for p in threads.parameters), strict=True)
            count = build.where(threads.serves, affine.index(threads.blocks), affine.index(0))
            blocks = formulas.spell(affine.extent(traverse.replace(count, step.arguments)), cells)
            size = affine.greatest(threads.axis.extent)
            launches.append(Launch(name, blocks, size, "".join(letters), list(parameters), step.copies))
    return launches


def _parse(steps: list[list[Any]]) -> list[Launch | Rounds]:
    return [Launch(*step) if isinstance(step[0], str) else Rounds(step[0], _parse(step[1]), step[2]) for step in steps]
