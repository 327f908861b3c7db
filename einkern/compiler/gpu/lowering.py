"""The GPU schedule from end to end: order the axes, fuse, and write each group by the kind of kernel that suits it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from einkern.compiler.explain import flops, summary
from einkern.compiler.gpu.accumulators import target_of
from einkern.compiler.gpu.alignment import aligned
from einkern.compiler.gpu.chains import ChainKernel
from einkern.compiler.gpu.contractions import as_contraction
from einkern.compiler.gpu.cooperative import Cooperative
from einkern.compiler.gpu.emitter import Emitter
from einkern.compiler.gpu.fusion import Group, fuse, members_of
from einkern.compiler.gpu.grouping import group_rows_in_tiles
from einkern.compiler.gpu.loops import LoopKernel
from einkern.compiler.gpu.memory import Memory
from einkern.compiler.gpu.planning import Planner
from einkern.compiler.gpu.products import engines_for, write_product
from einkern.compiler.gpu.prologues import Prologue, with_latches
from einkern.compiler.gpu.range_sweeps import tile_ranges
from einkern.compiler.gpu.ranges import has_inner_loops, nest_ranges
from einkern.compiler.gpu.row_fusion import RowKernel
from einkern.compiler.gpu.scatters import Scattering, arrange_for_threads
from einkern.compiler.gpu.schedule import GpuSchedule
from einkern.compiler.gpu.sorts import sort_by_digits, sum_in_levels
from einkern.compiler.gpu.split_reductions import split_for_blocks
from einkern.compiler.gpu.sweeps import recompute_in_tiles, sweep_huge_reductions
from einkern.compiler.lowering import Lowering
from einkern.compiler.measures import length
from einkern.compiler.nests import Nest, ScanLoop, leaves_of, tensors_of
from einkern.compiler.passes.axes import normalise_axes
from einkern.compiler.passes.cse import merge_sorts
from einkern.compiler.passes.inlining import inline_stages
from einkern.compiler.passes.scans import sample_records
from einkern.compiler.passes.updates import merge_scatters, read_before_writing
from einkern.ir import affine, build, traverse
from einkern.ir.canonical import Canonical, canonical
from einkern.ir.gpu import GpuTarget
from einkern.ir.loops import Kernel
from einkern.ir.nodes import Array, Extent, Node, Program, Stage, Tensor

GPU_PASSES = [
    recompute_in_tiles,
    sweep_huge_reductions,
    tile_ranges,
    sample_records,
    merge_scatters,
    arrange_for_threads,
    group_rows_in_tiles,
    merge_sorts,
    sort_by_digits,
    sum_in_levels,
    inline_stages,
    read_before_writing,
    normalise_axes,
    nest_ranges,
    split_for_blocks,
]


class GpuLowering(Lowering[Group]):
    alignment = 256  # so that the accesses of a warp straddle no more lines than they must

    def __init__(self, program: Program, target: GpuTarget, schedule: GpuSchedule | None = None) -> None:
        nests = Planner(program, target).run()
        self.memory, self.target = nests.memory, target
        self.schedule, self.prologues = schedule or GpuSchedule(), dict[Group, Prologue]()
        prepare, steps = (
            with_latches(fuse(each, self.memory), self.prologues, Prologue()) for each in (nests.prepare, nests.steps)
        )
        super().__init__(nests.storage, prepare, steps)
        self.memory.buffers = self.buffers
        stored = set(self.storage.outputs)
        for group in self.groups:
            kept = group.kept_in_registers() if isinstance(group, RowKernel) else set()
            stored.update(t for t in tensors_of(members_of(group)) if t not in kept or not isinstance(t, Stage))
        self.stored, self.private = stored, {nest.tensor for g in self.groups for nest in members_of(g)} - stored

    def nests(self, group: Group) -> Sequence[Nest]:
        return members_of(group)

    def in_memory(self, group: Group) -> list[Tensor]:
        return super().in_memory(group) + self.prologues[group].tensors

    def chain_of(self, loop: ScanLoop[Group]) -> None:
        """Each step of a sweep fills the GPU."""

    def flag_of(self, loop: ScanLoop[Group]) -> Tensor:
        return members_of(leaves_of(loop.body)[0])[0].tensor

    def elements(self, tensor: Tensor) -> Extent:
        return affine.product(*tensor.shape)

    def overlaps(self, group: Group, writer: int, output: Array) -> Iterator[tuple[Array, bool]]:
        nest = members_of(group)[writer]
        for reader in members_of(group):
            for load in reader.loads:
                if not isinstance(load.tensor, Array):
                    continue
                if isinstance(group, RowKernel) and not _is_lone_reduction(group):
                    yield load.tensor, group.reads_in_place(reader, load, nest, self.memory)
                elif isinstance(group, ChainKernel | LoopKernel):
                    yield load.tensor, False
                else:
                    is_term = nest.reduction and load in traverse.loads(nest.reduction.body)
                    is_term = is_term or nest.colliding is not None or has_inner_loops(nest)
                    yield load.tensor, not is_term and self.memory.is_same_place(load, target_of(nest))

    def canonical(self, group: Group) -> Canonical:
        def describe(node: Node) -> tuple[object, ...] | None:
            if not isinstance(node, Tensor):
                return self.storage.describe(node)
            slot = array.slot if (array := self.storage.array(node)) else None
            passing = slot in self.target.unaligned, slot if slot in self.target.by_value else None
            return self.storage.describe(node), node in self.stored, passing

        scan = group.scan if isinstance(group, RowKernel) else None
        loop = group.outline if isinstance(group, LoopKernel) else scan and (scan.step, scan.length)
        return canonical((type(group).__name__, members_of(group), loop, tuple(self.prologues[group])), describe)

    def write(self, group: Group, names: dict[Tensor, str]) -> Kernel:
        members, name = members_of(group), f"kernel{len(self._kernels) + 1}_{names[members_of(group)[-1].tensor]}"
        code, how = self._emit(group, self.memory, name)
        lines = [f"{code.block.extent} blocks of {length(code.thread)} threads: {how}"]
        versions = [(code, build.TRUE)]
        if not isinstance(group, LoopKernel) and (wide := aligned(members, self.memory)):
            twin = wide.members[0] if isinstance(group, Nest) else replace(group, members=wide.members)
            if (other := self._emit(twin, wide.memory, name)[0]).wide_accesses > code.wide_accesses:
                versions = [(code, build.apply("not", wide.holds)), (other, wide.holds)]
                lines.append("it has a version with wider accesses, for sizes at which its rows are aligned")
        for each, _ in versions:
            self.prologues[group].write(each)
        for nest in members:
            lines.append(summary(nest, names) + ("" if nest.tensor in self.stored else "; fused, in registers"))
        body = tuple(replace(each.finish(), serves=serves) for each, serves in versions)
        return Kernel(name, code.block, body, True, "\n".join(lines), sum(map(flops, members)))

    def _emit(self, group: Group, memory: Memory, name: str) -> tuple[Emitter, str]:
        if isinstance(group, LoopKernel):
            return group.write(memory)
        if isinstance(group, ChainKernel):
            return group.write(memory, self.target.capability)
        if isinstance(group, RowKernel) and not _is_lone_reduction(group):
            return group.write(memory, self.stored)
        (nest,) = members_of(group)
        if nest.colliding is not None:
            return Scattering(nest).write(memory)
        if work := as_contraction(nest):
            engine = self.schedule.choose(name, engines_for(work, self.target.capability))
            return write_product(nest, work, engine, memory)
        return self.schedule.choose(name, Cooperative.of(nest, memory).options()).write(memory)


def _is_lone_reduction(kernel: RowKernel) -> bool:
    return len(kernel.members) == 1 and kernel.has_rows and not kernel.scan
