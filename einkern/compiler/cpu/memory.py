"""Gives every tensor its place: in frozen memory, in the workspace, or in a task's scratch."""

from collections.abc import Iterable

from einkern.compiler.arena import Lifetimes, Memory, lay_out
from einkern.compiler.cpu.fusion import Cycle, groups_of
from einkern.compiler.cpu.groups import Group
from einkern.compiler.layouts import Storage
from einkern.ir import affine
from einkern.ir.loops import ALIGNMENT
from einkern.ir.nodes import Extent, Tensor


def plan_frozen(prepare: list[Group | Cycle], steps: list[Group | Cycle], storage: Storage) -> Memory:
    made = _lifetimes(prepare, storage)
    kept = {tensor: (0, 0) for tensor in _lifetimes(steps, storage) if tensor in made}
    return _allocate(kept, {tensor: tensor.shape for tensor in kept}, storage)


def plan_workspace(items: list[Group | Cycle], frozen: Memory, storage: Storage) -> Memory:
    lifetimes = {tensor: life for tensor, life in _lifetimes(items, storage).items() if tensor not in frozen.places}
    return _allocate(lifetimes, {tensor: tensor.shape for tensor in lifetimes}, storage)


def plan_scratch(group: Group, shapes: dict[Tensor, tuple[Extent, ...]], storage: Storage) -> Memory:
    """`shapes` are those of the parts that one task holds."""
    lifetimes: Lifetimes = {}
    for time, member in enumerate(group.members):
        touched = (member.nest.tensor, *(load.tensor for load, _ in member.reads))
        _use(lifetimes, (tensor for tensor in touched if tensor in shapes), time)
    return _allocate(lifetimes, shapes, storage)


def _allocate(lifetimes: Lifetimes, shapes: dict[Tensor, tuple[Extent, ...]], storage: Storage) -> Memory:
    return lay_out(lifetimes, {t: _bytes(t, shape, storage) for t, shape in shapes.items()}, ALIGNMENT)


def _lifetimes(items: list[Group | Cycle], storage: Storage) -> Lifetimes:
    lifetimes: Lifetimes = {}

    def visit(items: list[Group | Cycle], time: int) -> int:
        for item in items:
            if isinstance(item, Cycle):
                # What was made before a loop and is used in it, or is filled bit by bit, lasts for all of it.
                lasting = [t for group in groups_of(item.body) for t in _shared(group, storage) if t in lifetimes]
                lasting += [group.root.tensor for group in groups_of(item.body) if group.root.role == "record"]
                _use(lifetimes, lasting, time)
                time = visit(item.body, time)
                _use(lifetimes, lasting, time)
            else:
                _use(lifetimes, _shared(item, storage), time)
            time += 1
        return time

    visit(items, 0)
    return lifetimes


def _shared(group: Group, storage: Storage) -> list[Tensor]:
    private = {member.nest.tensor for member in group.members if not member.stored}
    touched = (*group.reads, *(member.nest.tensor for member in group.members))
    return [tensor for tensor in touched if tensor not in private and storage.array(tensor) is None]


def _use(lifetimes: Lifetimes, tensors: Iterable[Tensor], time: int) -> None:
    for tensor in tensors:
        lifetimes[tensor] = (lifetimes.get(tensor, (time,))[0], time)


def _bytes(tensor: Tensor, shape: tuple[Extent, ...], storage: Storage) -> Extent:
    count = storage.layout(tensor).arrange(shape, tensor.dtype.size)[2]
    return affine.product(affine.pieces(count, ALIGNMENT // tensor.dtype.size), ALIGNMENT)
