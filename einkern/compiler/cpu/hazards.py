"""Finds which outputs may share memory with which inputs, so that `out=` copies only when it must."""

from einkern.compiler.cpu.bounds import Region, stays_within
from einkern.compiler.cpu.fusion import Cycle, groups_of
from einkern.compiler.cpu.groups import Group, Member
from einkern.compiler.layouts import Storage
from einkern.ir import traverse
from einkern.ir.nodes import Array, Load


def find_hazards(steps: list[Group | Cycle], storage: Storage) -> dict[tuple[int, int], bool]:
    """As `Plan.hazards`. Results are written outside loops, so the order of the kernels is the order in time."""
    hazards: dict[tuple[int, int], bool] = {}
    read_later: set[int] = set()
    for group in reversed(groups_of(steps)):
        for written, writer in enumerate(group.members):
            if output := storage.outputs.get(writer.nest.tensor):
                hazards.update({(output.slot, slot): False for slot in read_later})
                for position, reader in enumerate(group.members):
                    for load, region in reader.reads:
                        if not isinstance(load.tensor, Array) or load.tensor.frozen:
                            continue
                        if position < written:
                            if max(group.counts, default=1) == 1:
                                continue
                            safe = _same_part(load.tensor, region, output, writer, group)
                        else:
                            safe = position == written and _same_element(load, output, writer, storage)
                        pair = (output.slot, load.tensor.slot)
                        hazards[pair] = safe and hazards.get(pair, True)
        read_later.update(tensor.slot for tensor in group.reads if isinstance(tensor, Array) and not tensor.frozen)
    return hazards


def _same_part(source: Array, region: Region, output: Array, writer: Member, group: Group) -> bool:
    """Whether a task reads only what it goes on to overwrite itself."""
    return _same_view(source, output) and stays_within(region, writer.written, group.counts)


def _same_element(load: Load, output: Array, writer: Member, storage: Storage) -> bool:
    nest, source = writer.nest, load.tensor
    assert isinstance(source, Array)
    if nest.reduction and load in traverse.loads(nest.reduction.body):
        return False
    if _same_view(source, output):
        return load.subscripts == nest.subscripts
    same_offset = storage.offset(source, load.subscripts) is storage.offset(output, nest.subscripts)
    return same_offset and source.dtype.size == output.dtype.size


def _same_view(source: Array, output: Array) -> bool:
    """Whether the two are one view, given that the arrays that they were derived from are."""
    pairs = zip(source.strides, output.strides, strict=False)
    alike = all(a == b or not (isinstance(a, int) or isinstance(b, int)) for a, b in pairs)
    return alike and source.shape == output.shape and source.dtype.size == output.dtype.size
