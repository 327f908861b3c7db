"""The CPU schedule from end to end, and each kernel as loop IR: tasks, the loops over each member, and tiles."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from einkern import progress
from einkern.compiler.arena import Lifetimes, lay_out, use
from einkern.compiler.cpu import hazards, matrices, recurrences
from einkern.compiler.cpu.blocking import Blocker
from einkern.compiler.cpu.bounds import Interval
from einkern.compiler.cpu.fusion import Item, fuse
from einkern.compiler.cpu.groups import Group, Member
from einkern.compiler.cpu.loops import Piece, Span, Tasks, in_even_tiles, in_tiles, repeat, tails, tiles
from einkern.compiler.cpu.microkernel import Microkernel, Values
from einkern.compiler.cpu.peeling import plain_tiles
from einkern.compiler.cpu.planning import Planner
from einkern.compiler.cpu.prefetch import bypasses_cache, find_streams
from einkern.compiler.cpu.sorting import RadixSort
from einkern.compiler.cpu.task_prefetch import TaskPrefetch, next_reads
from einkern.compiler.explain import flops, summary
from einkern.compiler.lowering import Lowering
from einkern.compiler.measures import at_most, known, size_in_bytes
from einkern.compiler.nests import Nest, ScanLoop, leaves_of, tensors_of
from einkern.compiler.schedule import Schedule, Tiling
from einkern.ir import affine, build
from einkern.ir.canonical import Canonical
from einkern.ir.loops import ALIGNMENT, Block, Buffer, Kernel, Matrix
from einkern.ir.nodes import Array, Axis, Expr, Extent, Program, Sweep, Tensor
from einkern.ir.target import Target


class CpuLowering(Lowering[Group]):
    alignment = ALIGNMENT

    def __init__(self, program: Program, target: Target, schedule: Schedule) -> None:
        progress.report("choosing tiles")
        nests = Planner(program, target, schedule).run()
        progress.report("fusing")
        # Several dynamic extents leave the typical size a mere guess, so much shorter calls are then priced too.
        is_vague = sum(symbol.bounds[0] == 0 for symbol in program.symbols) > 1
        self.target, self._blocker = target, Blocker(nests.storage, target, leaves_of(nests.steps) if is_vague else [])

        def scheduled(item: Item) -> Item:
            if isinstance(item, ScanLoop):
                return ScanLoop(item.scan, list(map(scheduled, item.body)))
            return self._blocker.scheduled(item, schedule)

        super().__init__(nests.storage, *(list(map(scheduled, items)) for items in fuse(nests, self._blocker)))
        self.private = {member.nest.tensor for group in self.groups for member in group.members if not member.stored}
        # Weights that outgrow the last cache have left it by the next call, however small each is.
        weights = {tensor for tensor in tensors_of(leaves_of(nests.steps)) if nests.storage.is_frozen(tensor)}
        self.cold = weights if 2 * sum(map(size_in_bytes, weights)) > target.l3_bytes else set()

    def nests(self, group: Group) -> Sequence[Nest]:
        return [member.nest for member in group.members]

    def chain_of(self, loop: ScanLoop[Group]) -> Expr | None:
        """A step that copies a whole state, rather than updating it, cannot run beside another."""
        scan = loop.scan
        if not isinstance(scan, Sweep) or scan.chain == scan.length:
            return None
        roots = [item.root for item in loop.body if not isinstance(item, ScanLoop)]
        return None if any(nest.role == "next state" for nest in roots) else affine.index(scan.chain)

    def elements(self, tensor: Tensor, shape: tuple[Extent, ...] | None = None) -> Extent:
        return self.storage.layout(tensor).arrange(shape or tensor.shape, tensor.dtype.size)[2]

    def overlaps(self, group: Group, writer: int, output: Array) -> Iterator[tuple[Array, bool]]:
        return hazards.overlaps(group, writer, output, self.storage)

    def canonical(self, group: Group) -> Canonical:
        return self._blocker.canonical(group)

    def write(self, group: Group, names: dict[Tensor, str]) -> Kernel:
        writer, scan = _KernelWriter(self, group), group.scan
        self.scratch_bytes = build.larger(self.scratch_bytes, at_most(writer.scratch.size))
        if scan:
            body = repeat(scan.step.name, affine.index(scan.length), lambda step: writer.members({scan.step: step}))
        else:
            body = writer.members({})
        lines = [str(group.blocking) + (f", through all {scan.length} steps of a scan" if scan else "")]
        for nest in self.nests(group):
            lines += [summary(nest, names), f"  {Tiling.of(nest, nest)}; about {nest.cycles:,.0f} cycles"]
            if nest.role == "pack":
                panel, is_frozen = self.storage.layout(nest.tensor).panel, self.storage.is_frozen(nest.tensor)
                reason = "it never changes" if is_frozen else "its elements are read many times"
                lines.append(f"  packed{f' in panels of {panel}' if panel else ''} because {reason}")
            if nest.reduction and nest.reduction.inside:
                lines.append("  skips the terms in its padding, if the other factor is finite")
            if nest.tensor in writer.shapes:
                lines.append(f"  fused: a task keeps only {list(writer.shapes[nest.tensor])} of it, in scratch memory")
        task, work = writer.tasks.task, (known(scan.length) if scan else 1) * sum(map(flops, self.nests(group)))
        return Kernel(names[group.root.tensor], task, body, task.extent != 1, "\n".join(lines), work)


class _KernelWriter:
    def __init__(self, lowering: CpuLowering, group: Group) -> None:
        self.group, self.storage, self.target, self.buffers = group, lowering.storage, lowering.target, lowering.buffers
        self.cold = lowering.cold
        self.tasks = Tasks(group.extents, group.blocks)
        private = {member.nest.tensor: member.written for member in group.members if not member.stored}
        self.spans = {tensor: list(map(self.tasks.span, region, tensor.shape)) for tensor, region in private.items()}
        self.shapes = {tensor: tuple(span.room for span in spans) for tensor, spans in self.spans.items()}
        self.sorts = {member.nest: RadixSort(member.nest) for member in group.members if member.nest.role == "sort"}
        lifetimes: Lifetimes = {}
        for time, member in enumerate(group.members):
            use(lifetimes, (tensor for tensor in tensors_of([member.nest]) if tensor in private), time)
            for table in self.sorts[member.nest].tables if member.nest in self.sorts else ():
                use(lifetimes, [table], time)
                self.spans[table] = [self.tasks.span(Interval.whole(size), size) for size in table.shape]
                self.shapes[table] = table.shape
        self.scratch = lay_out(lifetimes, lambda tensor: lowering.elements(tensor, self.shapes[tensor]), ALIGNMENT)

    def _locate(self, tensor: Tensor, subscripts: Sequence[Expr]) -> tuple[Buffer, Expr]:
        if tensor not in self.spans:
            return self.buffers[tensor], self.storage.offset(tensor, subscripts)
        local = [affine.subtract(s, span.origin) for s, span in zip(subscripts, self.spans[tensor], strict=True)]
        offset = self.storage.layout(tensor).offset(local, self.shapes[tensor], tensor.dtype.size)
        place, further = self.scratch.locate(tensor)
        name = self.buffers[tensor].name if tensor in self.buffers else "sorting"
        return Buffer(name, tensor.dtype, "scratch", place), affine.add(offset, further)

    def _buffer(self, tensor: Tensor) -> Buffer:
        return self._locate(tensor, [affine.index(0)] * len(tensor.shape))[0]

    def members(self, values: dict[Expr, Expr]) -> Block:
        members = self.group.members
        return tuple(statement for m in members for statement in self._member(m, m.nest.replacing(values)))

    def _member(self, member: Member, nest: Nest) -> Block:
        streaming = bypasses_cache(member, self.group, self.storage, self.target)
        streams = find_streams(member, self.group, self.storage, self.target, streaming)
        distances = {self._buffer(tensor): distance for tensor, distance in streams.items()}
        spans = {axis: self.tasks.span(member.bounds[axis], axis.extent) for axis in nest.axes}
        wanted = next_reads(member, self.group, self.tasks, self.storage, self.target, self.cold)
        prefetch = TaskPrefetch(nest, spans, {self._buffer(t): w for t, w in wanted.items()}) if wanted else None
        writer = Microkernel(nest, self._locate, self.target, distances, streaming, prefetch)

        def loops(starts: Values, sizes: dict[Axis, int], active: Expr | None) -> Block:
            if len(starts) == len(nest.axes) and nest.role == "sort":
                return self.sorts[member.nest].write(writer.value, starts, self._locate, self.target)
            if len(starts) == len(nest.axes) and nest.role == "recurrence":
                return recurrences.write(writer, *writer.tile(starts, sizes, active))
            if len(starts) == len(nest.axes) and nest.role == "matrices":
                return matrices.write(nest, starts, self._locate)
            if len(starts) == len(nest.axes):
                return writer.write(starts, sizes, active)
            axis = nest.axes[len(starts)]
            span = spans[axis]

            def piece(at: Extent, size: int, lanes: Expr | None = None) -> Block:
                return loops({**starts, axis: affine.add(span.start, at)}, {**sizes, axis: size}, lanes or active)

            if axis.is_ragged:
                return writer.with_stop(
                    axis, starts, lambda stop: _through(nest, axis, span._replace(length=stop), piece)
                )
            return _through(nest, axis, span, piece)

        body = loops({}, {}, None)
        return (Matrix("begin"), *body, Matrix("end")) if nest.role == "matrices" else body


def _through(nest: Nest, axis: Axis, span: Span, piece: Piece) -> Block:
    """The loop over one axis of `nest`, with whichever tiles at its ends go apart."""
    name, size, lanes = axis.name, nest.tile.size(axis), nest.tile.lanes
    if nest.role == "matrices":
        return tiles(name, 0, affine.floordiv(span.length, size), size, piece)
    if axis is not nest.tile.vector:
        return in_even_tiles(name, span, size, piece) if nest.reuses else in_tiles(name, span, size, 1, piece)
    start, count = affine.extent(span.start), affine.quotient(span.length, size)
    if nest.reduction or nest.whole or not (isinstance(start, int) and isinstance(count, int)):
        return in_tiles(name, span, size, lanes, piece)
    plain = plain_tiles(nest.value, axis, start, size, count)
    parts = (range(plain.start), plain, range(plain.stop, count))
    whole = [statement for part in parts for statement in tiles(name, size * part.start, len(part), size, piece)]
    return (*whole, *tails(span.length, span.lengths, size, lanes, piece))
