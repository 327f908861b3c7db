"""Says in words what a kernel does and why, for `explain()`."""

from einkern.compiler.cpu.groups import Group, Member
from einkern.compiler.explain import flops, list_axes, summary
from einkern.compiler.layouts import Storage
from einkern.compiler.measures import known
from einkern.ir.nodes import Extent, Tensor


def name_tensors(groups: list[Group], storage: Storage) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {}
    first_output = min((output.slot for output in storage.outputs.values()), default=0)
    made = 0
    for member in (member for group in groups for member in group.members):
        for tensor in (*(load.tensor for load, _ in member.reads), member.nest.tensor):
            if array := storage.array(tensor):
                names[tensor] = f"in{array.slot}" if array is tensor else f"out{array.slot - first_output}"
            elif tensor not in names:
                names[tensor], made = f"t{made}", made + 1
    return names


def describe(
    group: Group, tasks: Extent, parts: dict[Tensor, tuple[Extent, ...]], names: dict[Tensor, str], storage: Storage
) -> str:
    """`parts` has the shape that a task holds of each tensor in scratch memory."""
    blocks = zip(group.root.axes, group.blocks, group.counts, strict=True)
    cuts = ", ".join(f"{block} of {axis.name}" for axis, block, count in blocks if count > 1)
    lines = [f"{tasks} parallel tasks, each {cuts}" if cuts else "one task, on the calling thread"]
    if group.scan:
        lines[0] += f", through all {group.scan.length} steps of a scan"
    for member in group.members:
        lines += _member(member, parts.get(member.nest.tensor), names, storage)
    return "\n".join(lines)


def workload(group: Group) -> tuple[int, int]:
    """Floating-point operations, and bytes of the tensors that are read or written outside scratch memory."""
    steps = known(group.scan.length) if group.scan else 1
    return steps * sum(flops(member.nest) for member in group.members), group.traffic


def _member(member: Member, part: tuple[Extent, ...] | None, names: dict[Tensor, str], storage: Storage) -> list[str]:
    nest, tile = member.nest, member.nest.tile
    lines = [summary(nest, names)]
    if tile.vector:
        rows = "".join(f"{size} of {axis.name} x " for axis, size in tile.sizes.items() if axis is not tile.vector)
        vectors = f"{tile.size(tile.vector) // tile.lanes} x {tile.lanes} lanes along {tile.vector.name}"
        lines.append(f"  loops {list_axes(nest.axes)}; register tile {rows}{vectors}; about {nest.cycles:,.0f} cycles")
    if tile.period:
        lines.append("  each phase of its repeating subscripts is computed apart")
    if nest.role == "pack":
        panel = storage.layout(nest.tensor).panel
        reason = "its elements are read many times" if not storage.is_frozen(nest.tensor) else "it never changes"
        lines.append(f"  packed{f' in panels of {panel}' if panel else ''} because {reason}")
    if part is not None:
        lines.append(f"  fused: a task keeps only {list(part)} of it, in scratch memory")
    return lines
