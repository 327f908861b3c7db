"""The GPU schedule from end to end: order the axes, fuse, and write each group by the kind of kernel that suits it."""

from collections.abc import Iterator, Sequence

from einkern.compiler.explain import flops, summary
from einkern.compiler.gpu.accumulators import target_of
from einkern.compiler.gpu.contractions import as_contraction
from einkern.compiler.gpu.cooperative import Cooperative
from einkern.compiler.gpu.emitter import Emitter
from einkern.compiler.gpu.fusion import Group, fuse, members_of
from einkern.compiler.gpu.planning import Planner
from einkern.compiler.gpu.ranges import has_inner_loops, nest_ranges
from einkern.compiler.gpu.row_fusion import RowKernel
from einkern.compiler.gpu.scatters import Scattering, arrange_for_threads
from einkern.compiler.gpu.sorts import sort_by_network
from einkern.compiler.gpu.split_reductions import split_for_blocks
from einkern.compiler.gpu.tensor_cores import TensorCores
from einkern.compiler.gpu.tiles import Tiles
from einkern.compiler.lowering import Lowering
from einkern.compiler.measures import length
from einkern.compiler.nests import Nest, tensors_of
from einkern.compiler.passes.axes import normalise_axes
from einkern.compiler.passes.inlining import inline_stages
from einkern.compiler.passes.scans import sample_records
from einkern.compiler.passes.updates import read_before_writing
from einkern.ir import affine, traverse
from einkern.ir.canonical import Canonical, canonical
from einkern.ir.dtypes import BFLOAT16
from einkern.ir.gpu import GpuTarget
from einkern.ir.loops import Kernel
from einkern.ir.nodes import Array, Extent, Node, Program, Stage, Tensor

GPU_PASSES = [
    sample_records,
    arrange_for_threads,
    sort_by_network,
    inline_stages,
    read_before_writing,
    normalise_axes,
    nest_ranges,
    split_for_blocks,
]


class GpuLowering(Lowering[Group]):
    alignment = 256  # so that the accesses of a warp straddle no more lines than they must

    def __init__(self, program: Program, target: GpuTarget) -> None:
        nests = Planner(program, target).run()
        self.memory, self.target = nests.memory, target
        super().__init__(nests.storage, fuse(nests.prepare, self.memory), fuse(nests.steps, self.memory))
        self.memory.buffers = self.buffers
        stored = set(self.storage.outputs)
        for group in self.groups:
            kept = group.kept_in_registers() if isinstance(group, RowKernel) else set()
            stored.update(t for t in tensors_of(members_of(group)) if t not in kept or not isinstance(t, Stage))
        self.stored, self.private = stored, {nest.tensor for g in self.groups for nest in members_of(g)} - stored

    def nests(self, group: Group) -> Sequence[Nest]:
        return members_of(group)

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
        return canonical((type(group).__name__, members_of(group), scan and (scan.step, scan.length)), describe)

    def write(self, group: Group, names: dict[Tensor, str]) -> Kernel:
        members, (code, how) = members_of(group), self._emit(group)
        lines = [f"{code.block.extent} blocks of {length(code.thread)} threads: {how}"]
        for nest in members:
            lines.append(summary(nest, names) + ("" if nest.tensor in self.stored else "; fused, in registers"))
        kernel = code.finish(f"kernel{len(self._kernels) + 1}_{names[members[-1].tensor]}", "\n".join(lines))
        return kernel._replace(flops=sum(map(flops, members)))

    def _emit(self, group: Group) -> tuple[Emitter, str]:
        memory = self.memory
        if isinstance(group, RowKernel) and not _is_lone_reduction(group):
            return group.write(memory, self.stored)
        (nest,) = members_of(group)
        if nest.colliding is not None:
            return Scattering(nest).write(memory)
        if work := as_contraction(nest):
            halves = work.half_operands()
            if halves and (halves[0].dtype is not BFLOAT16 or self.target.capability >= 80):
                return TensorCores(work, halves).write(memory)
            return Tiles(work).write(memory)
        return Cooperative.of(nest, memory).write(memory)


def _is_lone_reduction(kernel: RowKernel) -> bool:
    return len(kernel.members) == 1 and kernel.has_rows and not kernel.scan
