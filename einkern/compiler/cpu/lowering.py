"""Writes the schedule down as loop IR: tasks, the loops over each member's region, and the tiles inside."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from einkern.compiler.arena import Memory
from einkern.compiler.cpu.explain import describe, name_tensors, workload
from einkern.compiler.cpu.fusion import Cycle, fuse, groups_of
from einkern.compiler.cpu.groups import Group, Member
from einkern.compiler.cpu.hazards import find_hazards
from einkern.compiler.cpu.loops import Piece, Span, Tasks, in_even_tiles, in_tiles, repeat, tails, tiles
from einkern.compiler.cpu.memory import plan_frozen, plan_scratch, plan_workspace
from einkern.compiler.cpu.microkernel import Microkernel, Values
from einkern.compiler.cpu.peeling import plain_tiles
from einkern.compiler.cpu.planning import Planner
from einkern.compiler.cpu.prefetch import bypasses_cache, find_streams
from einkern.compiler.cpu.task_prefetch import TaskPrefetch, next_reads
from einkern.compiler.layouts import Storage
from einkern.compiler.measures import known
from einkern.compiler.nests import Nest
from einkern.ir import affine, build
from einkern.ir.loops import Block, Buffer, Kernel, Plan, Repeat, Step
from einkern.ir.nodes import Axis, Expr, Extent, Program, Tensor
from einkern.ir.target import Target


def schedule(program: Program, arrays: int, target: Target) -> Plan:
    nests = Planner(program, target).run()
    storage = nests.storage
    prepare, steps = fuse(nests, target)
    frozen = plan_frozen(prepare, steps, storage)
    names = name_tensors(groups_of(prepare + steps), storage)
    phases = [
        _Phase(storage, target, names, frozen, plan_workspace(items, frozen, storage)) for items in (prepare, steps)
    ]
    once, always = phases[0].lower(prepare), phases[1].lower(steps)
    workspace = build.larger(*(phase.workspace.size for phase in phases))
    scratch = build.larger(*(phase.scratch_bytes for phase in phases))
    hazards = find_hazards(steps, storage)
    return Plan(arrays, program.symbols, always, once, workspace, scratch, known(frozen.size), hazards)


@dataclass
class _Phase:
    storage: Storage
    target: Target
    names: dict[Tensor, str]
    frozen: Memory
    workspace: Memory
    scratch_bytes: Extent = 0

    def lower(self, items: list[Group | Cycle]) -> tuple[Step, ...]:
        return tuple(
            Repeat(item.scan.step, affine.index(item.scan.length), self.lower(item.body))
            if isinstance(item, Cycle)
            else _KernelWriter(self, item).write()
            for item in items
        )


@dataclass
class _KernelWriter:
    phase: _Phase
    group: Group
    spans: dict[Tensor, list[Span]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tasks = Tasks([axis.extent for axis in self.group.root.axes], self.group.blocks)
        self.task = self.tasks.task
        for member in self.group.members:
            if not member.stored:
                tensor = member.nest.tensor
                self.spans[tensor] = list(map(self.tasks.span, member.written, tensor.shape))
        self.shapes = {tensor: tuple(span.room for span in spans) for tensor, spans in self.spans.items()}
        self.scratch = plan_scratch(self.group, self.shapes, self.phase.storage)

    def write(self) -> Kernel:
        phase, group = self.phase, self.group
        phase.scratch_bytes = build.larger(phase.scratch_bytes, self.scratch.size)
        if scan := group.scan:
            body = repeat(scan.step.name, affine.index(scan.length), lambda step: self._members({scan.step: step}))
        else:
            body = self._members({})
        notes = describe(group, self.task.extent, self.shapes, phase.names, phase.storage)
        return Kernel(phase.names[group.root.tensor], self.task, body, self.task.extent != 1, notes, *workload(group))

    def _locate(self, tensor: Tensor, subscripts: Sequence[Expr]) -> tuple[Buffer, Expr]:
        phase, name = self.phase, self.phase.names[tensor]
        if array := phase.storage.array(tensor):
            return Buffer(name, tensor.dtype, "argument", array.slot), phase.storage.offset(tensor, subscripts)
        space: Literal["scratch", "frozen", "workspace"]
        if tensor in self.spans:
            local = [affine.subtract(s, span.origin) for s, span in zip(subscripts, self.spans[tensor], strict=True)]
            offset = phase.storage.layout(tensor).offset(local, self.shapes[tensor], tensor.dtype.size)
            space, memory = "scratch", self.scratch
        else:
            offset = phase.storage.offset(tensor, subscripts)
            space, memory = (
                ("frozen", phase.frozen) if tensor in phase.frozen.places else ("workspace", phase.workspace)
            )
        place, further = memory.locate(tensor)
        return Buffer(name, tensor.dtype, space, place), affine.add(offset, further)

    def _buffer(self, tensor: Tensor) -> Buffer:
        return self._locate(tensor, [affine.index(0)] * len(tensor.shape))[0]

    def _members(self, values: dict[Expr, Expr]) -> Block:
        members = self.group.members
        return tuple(statement for m in members for statement in self._member(m, m.nest.replacing(values)))

    def _member(self, member: Member, nest: Nest) -> Block:
        streaming = bypasses_cache(member, self.group, self.phase.storage, self.phase.target)
        streams = find_streams(member, self.group, self.phase.storage, self.phase.target, streaming)
        distances = {self._buffer(tensor): distance for tensor, distance in streams.items()}
        spans = {axis: self.tasks.span(member.bounds[axis], axis.extent) for axis in nest.axes}
        wanted = next_reads(member, self.group, self.tasks, self.phase.storage, self.phase.target)
        prefetch = TaskPrefetch(nest, spans, {self._buffer(t): w for t, w in wanted.items()}) if wanted else None
        writer = Microkernel(nest, self._locate, self.phase.target, distances, streaming, prefetch)

        def loops(starts: Values, sizes: dict[Axis, int], active: Expr | None) -> Block:
            if len(starts) == len(nest.axes):
                return writer.write(starts, sizes, active)
            axis = nest.axes[len(starts)]
            span = spans[axis]

            def piece(at: Extent, size: int, lanes: Expr | None = None) -> Block:
                return loops({**starts, axis: affine.add(span.start, at)}, {**sizes, axis: size}, lanes or active)

            return _through(nest, axis, span, piece)

        return loops({}, {}, None)


def _through(nest: Nest, axis: Axis, span: Span, piece: Piece) -> Block:
    """The loop over one axis of `nest`, with whichever tiles at its ends go apart."""
    name, size, lanes = axis.name, nest.tile.size(axis), nest.tile.lanes
    if axis is not nest.tile.vector:
        return in_even_tiles(name, span, size, piece) if nest.reuses else in_tiles(name, span, size, 1, piece)
    start, count = affine.extent(span.start), affine.quotient(span.length, size)
    if nest.reduction or not (isinstance(start, int) and isinstance(count, int)):
        return in_tiles(name, span, size, lanes, piece)
    plain = plain_tiles(nest.value, axis, start, size, count)
    parts = (range(plain.start), plain, range(plain.stop, count))
    whole = [statement for part in parts for statement in tiles(name, size * part.start, len(part), size, piece)]
    return (*whole, *tails(span.length, span.lengths, size, lanes, piece))
