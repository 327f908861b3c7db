"""From an optimised program to a plan: kernels, the places of their tensors, and what `out=` may overlap."""

from collections import defaultdict

from einkern.compiler import arena
from einkern.compiler.arena import Lifetimes
from einkern.compiler.explain import flops, summary
from einkern.compiler.gpu.accumulators import target_of
from einkern.compiler.gpu.contractions import as_contraction
from einkern.compiler.gpu.cooperative import Cooperative
from einkern.compiler.gpu.emitter import Emitter
from einkern.compiler.gpu.fusion import Cycle, Group, Item, fuse, groups_of, members_of, reads_of, writes_of
from einkern.compiler.gpu.memory import Memory
from einkern.compiler.gpu.planning import Planner
from einkern.compiler.gpu.row_fusion import RowKernel
from einkern.compiler.gpu.scatters import Scattering
from einkern.compiler.gpu.split_reductions import split_long_reductions
from einkern.compiler.gpu.tensor_cores import TensorCores
from einkern.compiler.gpu.tiles import Tiles
from einkern.compiler.measures import elements, known, length
from einkern.compiler.nests import Nest
from einkern.compiler.passes.axes import normalise_axes
from einkern.compiler.passes.inlining import inline_stages
from einkern.compiler.pipeline import optimise
from einkern.ir import affine, build, traverse
from einkern.ir.dtypes import BFLOAT16
from einkern.ir.gpu import GpuTarget
from einkern.ir.loops import Buffer, Kernel, Plan, Repeat, Step
from einkern.ir.nodes import Array, Load, Program, Stage, Tensor

_ALIGNMENT = (
    256  # of each tensor in the workspace, so that the accesses of a warp straddle no more lines than they must
)


def compile_program(program: Program, target: GpuTarget) -> Plan:
    return _Lowering(program, target).plan()


class _Lowering:
    def __init__(self, program: Program, target: GpuTarget) -> None:
        self.program, self.target = program, target
        planner = Planner(optimise(program, [inline_stages, normalise_axes, split_long_reductions]), target)
        nests, self.memory = planner.run(), planner.memory
        self.prepare, self.steps = fuse(nests.prepare, self.memory), fuse(nests.steps, self.memory)
        self.groups = groups_of(self.prepare + self.steps)
        self.stored = self._find_stored()
        self.launches = 0

    def plan(self) -> Plan:
        once, always = self._lifetimes(self.prepare), self._lifetimes(self.steps)
        frozen = _allocate({tensor: (0, 0) for tensor in always if tensor in once})
        phases = [
            _allocate({t: life for t, life in phase.items() if t not in frozen.places}) for phase in (once, always)
        ]
        workspace = arena.Memory(phases[0].places | phases[1].places, build.larger(phases[0].size, phases[1].size))
        self._name_buffers(frozen, workspace)
        prepare, steps = self._lower(self.prepare), self._lower(self.steps)
        return Plan(
            len(self.program.inputs) + len(self.program.outputs),
            self.program.symbols,
            steps,
            prepare,
            workspace_bytes=workspace.size,
            frozen_bytes=known(frozen.size),
            hazards=self._hazards(),
        )

    def _find_stored(self) -> set[Tensor]:
        """The tensors that are in memory: all but those that never leave the registers of one sweep."""
        stored = set(self.memory.storage.outputs)
        for group in self.groups:
            kept = group.kept_in_registers() if isinstance(group, RowKernel) else set()
            stored.update(tensor for tensor in reads_of(group) if tensor not in kept)
            stored.update(tensor for tensor in writes_of(group) if tensor not in kept or not isinstance(tensor, Stage))
        return stored

    def _in_memory(self, group: Group) -> list[Tensor]:
        return [tensor for tensor in dict.fromkeys((*reads_of(group), *writes_of(group))) if tensor in self.stored]

    def _lifetimes(self, items: list[Item]) -> Lifetimes:
        lifetimes: Lifetimes = {}
        now = 0

        def use(tensors: list[Tensor]) -> None:
            for tensor in tensors:
                if self.memory.storage.array(tensor) is None:
                    lifetimes[tensor] = (lifetimes.get(tensor, (now,))[0], now)

        def visit(items: list[Item]) -> None:
            nonlocal now
            for item in items:
                if isinstance(item, Cycle):
                    # What was made before a loop and is used in it, or is filled bit by bit, lasts for all of it.
                    groups = groups_of(item.body)
                    lasting = [tensor for group in groups for tensor in self._in_memory(group) if tensor in lifetimes]
                    lasting += [nest.tensor for group in groups for nest in members_of(group) if nest.role == "record"]
                    use(lasting)
                    visit(item.body)
                    use(lasting)
                else:
                    use(self._in_memory(item))
                now += 1

        visit(items)
        return lifetimes

    def _name_buffers(self, frozen: arena.Memory, workspace: arena.Memory) -> None:
        buffers, inputs, made = self.memory.buffers, len(self.program.inputs), 0
        for tensor in dict.fromkeys(t for group in self.groups for t in (*reads_of(group), *writes_of(group))):
            if array := self.memory.storage.array(tensor):
                name = f"in{array.slot}" if array is tensor else f"out{array.slot - inputs}"
                buffers[tensor] = Buffer(name, tensor.dtype, "argument", array.slot)
                continue
            name, made = f"t{made}", made + 1
            if tensor in frozen.places:
                buffers[tensor] = Buffer(name, tensor.dtype, "frozen", frozen.locate(tensor)[0])
            else:
                place, self.memory.starts[tensor] = workspace.locate(tensor) if tensor in workspace.places else (-1, 0)
                buffers[tensor] = Buffer(name, tensor.dtype, "workspace", place)

    def _lower(self, items: list[Item]) -> tuple[Step, ...]:
        return tuple(
            Repeat(item.scan.step, affine.index(item.scan.length), self._lower(item.body))
            if isinstance(item, Cycle)
            else self._kernel(item)
            for item in items
        )

    def _kernel(self, group: Group) -> Kernel:
        members, self.launches = members_of(group), self.launches + 1
        code, how = self._write(group)
        names = {tensor: self.memory.buffer(tensor).name for tensor in (*reads_of(group), *writes_of(group))}
        lines = [f"{code.block.extent} blocks of {length(code.thread)} threads: {how}"]
        for nest in members:
            lines.append(summary(nest, names) + ("" if nest.tensor in self.stored else "; fused, in registers"))
        kernel = code.finish(f"kernel{self.launches}_{names[members[-1].tensor]}", "\n".join(lines))
        return kernel._replace(flops=sum(map(flops, members)), traffic=sum(map(_bytes, self._in_memory(group))))

    def _write(self, group: Group) -> tuple[Emitter, str]:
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

    def _hazards(self) -> dict[tuple[int, int], bool]:
        """As `Plan.hazards`. Results are written outside loops, so the order of the kernels is the order in time."""
        hazards: dict[tuple[int, int], bool] = defaultdict(lambda: True)
        read_later: set[int] = set()
        for group in reversed(groups_of(self.steps)):
            reads = [(nest, load) for nest in members_of(group) for load in nest.loads()]
            reads = [(nest, load) for nest, load in reads if isinstance(load.tensor, Array) and not load.tensor.frozen]
            slots = [self.memory.buffer(load.tensor).place for _, load in reads]
            for writer in members_of(group):
                if output := self.memory.storage.outputs.get(writer.tensor):
                    hazards.update({(output.slot, slot): False for slot in read_later})
                    for slot, (reader, load) in zip(slots, reads, strict=True):
                        hazards[output.slot, slot] &= _reads_in_place(group, reader, load, writer, self.memory)
            read_later.update(slots)
        return dict(hazards)


def _is_lone_reduction(sweep: RowKernel) -> bool:
    return len(sweep.members) == 1 and sweep.has_rows and not sweep.scan


def _reads_in_place(group: Group, reader: Nest, load: Load, writer: Nest, memory: Memory) -> bool:
    if isinstance(group, RowKernel) and not _is_lone_reduction(group):
        return group.reads_in_place(reader, load, writer, memory)
    is_term = writer.reduction and load in traverse.loads(writer.reduction.body)
    return not is_term and memory.is_same_place(load, target_of(writer))


def _bytes(tensor: Tensor) -> int:
    return elements(tensor) * tensor.dtype.size


def _allocate(lifetimes: Lifetimes) -> arena.Memory:
    lines = {t: affine.pieces(affine.product(*t.shape), _ALIGNMENT // t.dtype.size) for t in lifetimes}
    return arena.lay_out(lifetimes, {t: affine.product(count, _ALIGNMENT) for t, count in lines.items()}, _ALIGNMENT)
