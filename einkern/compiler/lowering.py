"""From fused groups of nests to a plan, on any target: memory, hazards, and one kernel for each distinct group."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from einkern import progress
from einkern.compiler.accounts import account_of
from einkern.compiler.arena import Lifetimes, Memory, lay_out, use
from einkern.compiler.layouts import Storage
from einkern.compiler.measures import at_most, known, size_in_bytes
from einkern.compiler.nests import Nest, ScanLoop, leaves_of, tensors_of
from einkern.ir import affine, build, provenance
from einkern.ir.canonical import Canonical
from einkern.ir.loops import Buffer, Kernel, Plan, Repeat, Step
from einkern.ir.nodes import Array, Expr, Extent, Program, Scan, Slice, Sweep, Symbol, Tensor, While

G = TypeVar("G")  # a target's group: what one kernel computes


class Lowering(ABC, Generic[G]):
    """`prepare` runs once, at load, and `steps` on each call."""

    alignment: int  # of each tensor in the workspace
    scratch_bytes: Extent = 0

    def __init__(self, storage: Storage, prepare: list[G | ScanLoop[G]], steps: list[G | ScanLoop[G]]) -> None:
        self.storage, self.prepare, self.steps = storage, prepare, steps
        self.groups: list[G] = leaves_of(prepare + steps)
        self.private: set[Tensor] = set()  # those that never leave a task's scratch memory or registers
        self.buffers: dict[Tensor, Buffer] = {}
        self._chained: set[Tensor] = set()  # those of which each chain of a sweep has its own
        self._kernels: dict[Any, tuple[Kernel, list[Any]]] = {}

    @abstractmethod
    def nests(self, group: G) -> Sequence[Nest]: ...

    @abstractmethod
    def elements(self, tensor: Tensor) -> Extent:
        """How many to allocate."""

    @abstractmethod
    def overlaps(self, group: G, writer: int, output: Array) -> Iterator[tuple[Array, bool]]:
        """The inputs that the group still needs when that nest writes, each with whether `output` may be that view."""

    @abstractmethod
    def canonical(self, group: G) -> Canonical:
        """Of all that `write` looks at, the places of its tensors aside."""

    @abstractmethod
    def write(self, group: G, names: dict[Tensor, str]) -> Kernel: ...

    def in_memory(self, group: G) -> list[Tensor]:
        return [tensor for tensor in tensors_of(self.nests(group)) if tensor not in self.private]

    @abstractmethod
    def chain_of(self, loop: ScanLoop[G]) -> Expr | None:
        """As `Repeat.chain`."""

    def flag_of(self, loop: ScanLoop[G]) -> Tensor:
        """What says whether a while loop is still running."""
        return loop.scan.states[-1]

    def plan(self, program: Program, arrays: int) -> Plan:
        once, always = self._lifetimes(self.prepare), self._lifetimes(self.steps)
        place = partial(lay_out, elements=lambda tensor: at_most(self.elements(tensor)), alignment=self.alignment)
        frozen = place({tensor: (0, 0) for tensor in always if tensor in once})
        chained = place({tensor: always.pop(tensor) for tensor in list(always) if tensor in self._chained})
        early, late = (place({t: x[t] for t in x if t not in frozen.places}) for x in (once, always))
        workspace = Memory(early.places | late.places, build.larger(early.size, late.size))
        self._name_buffers(len(program.inputs), {"frozen": frozen, "chain": chained, "workspace": workspace})
        count = progress.counter("lowering kernels", len(self.groups))
        prepare, steps = self._lower(self.prepare, count), self._lower(self.steps, count)
        account = account_of(self, ledger.origins) if (ledger := provenance.current()) else None
        memory = workspace.size, affine.extent(affine.add(self.scratch_bytes, chained.size)), known(frozen.size)
        hazards, spent = self._hazards(), self._spent() if prepare else {}
        return Plan(arrays, program.symbols, steps, prepare, *memory, hazards, chained.size, spent, account)

    def _lifetimes(self, items: list[G | ScanLoop[G]]) -> Lifetimes:
        lifetimes: Lifetimes = {}

        def temporaries(groups: Iterable[G]) -> list[Tensor]:
            return [tensor for group in groups for tensor in self.in_memory(group) if not self.storage.array(tensor)]

        def visit(items: list[G | ScanLoop[G]], time: int) -> int:
            for item in items:
                if isinstance(item, ScanLoop):
                    # What was made before a loop and is used in it, or is filled step by step, lasts for all of it.
                    groups = leaves_of(item.body)
                    lasting = [tensor for tensor in temporaries(groups) if tensor in lifetimes]
                    records = [nest.tensor for group in groups for nest in self.nests(group) if nest.role == "record"]
                    lasting += [tensor for tensor in records if not self.storage.array(tensor)]
                    lasting += item.scan.states[:1] if isinstance(item.scan, Sweep) else ()
                    use(lifetimes, lasting, time)
                    if self.chain_of(item):
                        self._chained.update(tensor for tensor in temporaries(groups) if tensor not in lifetimes)
                    time = visit(item.body, time)
                    use(lifetimes, lasting, time)
                else:
                    use(lifetimes, temporaries([item]), time)
                time += 1
            return time

        visit(items, 0)
        return lifetimes

    def _name_buffers(self, inputs: int, memories: dict[Any, Memory]) -> None:
        made = 0
        for tensor in tensors_of(nest for group in self.groups for nest in self.nests(group)):
            if array := self.storage.array(tensor):
                name = f"in{array.slot}" if array is tensor else f"out{array.slot - inputs}"
                start = array.start if isinstance(array, Slice) else 0
                self.buffers[tensor] = Buffer(name, tensor.dtype, "argument", array.slot, start)
            else:
                name, made = f"t{made}", made + 1
                space: Any = next((space for space, memory in memories.items() if tensor in memory.places), "workspace")
                memory = memories[space]
                place = memory.locate(tensor) if tensor in memory.places else (-1, 0)  # or it never leaves a task
                self.buffers[tensor] = Buffer(name, tensor.dtype, space, *place)

    def _lower(self, items: list[G | ScanLoop[G]], count: Callable[[], None]) -> tuple[Step, ...]:
        steps: list[Step] = []
        for item in items:
            if isinstance(item, ScanLoop):
                scan = item.scan
                running = self.buffers[self.flag_of(item)] if isinstance(scan, While) else None
                body = self._lower(item.body, count)
                steps.append(
                    Repeat(scan.step, affine.index(scan.length), body, running, self._sizes(scan), self.chain_of(item))
                )
            else:
                steps.append(self._kernel(item)._replace(copies=self._copied_slots(item)))
                count()
        return tuple(steps)

    def _sizes(self, scan: Scan) -> tuple[tuple[Symbol, Buffer], ...]:
        def cell(position: int) -> Buffer:
            table = self.buffers[scan.states[0]]
            offset = self.storage.offset(scan.states[0], (scan.step, affine.index(position)))
            return table._replace(start=affine.add(table.start, offset))

        return tuple((size, cell(n)) for n, size in enumerate(scan.sizes)) if isinstance(scan, Sweep) else ()

    def _copied_slots(self, group: G) -> tuple[int, int] | None:
        """As `Kernel.copies`. The hazards see to it that the two are the very same view if they meet at all."""
        first, *others = self.nests(group)
        if others or first.role != "unless in place":
            return None
        return self.buffers[first.loads[0].tensor].place, self.buffers[first.tensor].place

    def _kernel(self, group: G) -> Kernel:
        """Only the first of equal groups is written. The others launch its code on their own buffers."""
        digest, parameters = self.canonical(group)
        buffers: dict[Any, Any] = self.buffers
        given: list[Any] = [buffers.get(parameter, parameter) for parameter in parameters]
        key = digest, tuple(map(given.index, given))  # two views of one array are one buffer
        if key not in self._kernels:
            names = {tensor: buffers[tensor].name for tensor in tensors_of(self.nests(group))}
            traffic = sum(map(size_in_bytes, self.in_memory(group)))
            self._kernels[key] = self.write(group, names)._replace(traffic=traffic), given
            return self._kernels[key][0]
        first, taken = self._kernels[key]
        arguments = {old: new for old, new in zip(taken, given, strict=True) if old != new}
        changes = [f"{new.name} for {old.name}" for old, new in arguments.items() if getattr(old, "place", -1) >= 0]
        return first._replace(notes=f"as before, with {', '.join(changes) or 'the same tensors'}", arguments=arguments)

    def _spent(self) -> dict[int, int]:
        last_reads = {
            tensor.slot: count
            for count, item in enumerate([*self.prepare, *self.steps], 1)
            for group in leaves_of([item])
            for tensor in self.in_memory(group)
            if isinstance(tensor, Array)
        }
        return {slot: count for slot, count in last_reads.items() if count <= len(self.prepare)}

    def _hazards(self) -> dict[tuple[int, int], bool]:
        """As `Plan.hazards`. Only a record is first written within a loop, whose next step reads its inputs again."""
        hazards: dict[tuple[int, int], bool] = {}
        read_later: set[int] = set()

        def inputs(groups: Iterable[G]) -> set[int]:
            return {t.slot for group in groups for t in self.in_memory(group) if isinstance(t, Array) and not t.frozen}

        for item, group in reversed([(step, leaf) for step in self.steps for leaf in leaves_of([step])]):
            for writer, nest in enumerate(self.nests(group)):
                if output := self.storage.outputs.get(nest.tensor):
                    read_later |= inputs(leaves_of([item])) if nest.role == "record" else set()
                    hazards.update({(output.slot, slot): False for slot in read_later})
                    for source, may_be_same in self.overlaps(group, writer, output):
                        pair = output.slot, source.slot
                        if not source.frozen:
                            hazards[pair] = may_be_same and not isinstance(source, Slice) and hazards.get(pair, True)
            read_later |= inputs([group])
        return hazards
