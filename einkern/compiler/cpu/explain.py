"""Says in words what a kernel does and why, for `explain()`."""

from einkern.compiler.cpu.groups import Group
from einkern.compiler.explain import summary
from einkern.compiler.layouts import Storage
from einkern.compiler.schedule import Tiling
from einkern.ir.nodes import Extent, Tensor


def describe(group: Group, parts: dict[Tensor, tuple[Extent, ...]], names: dict[Tensor, str], storage: Storage) -> str:
    """`parts` has the shape that a task holds of each tensor in scratch memory."""
    lines = [str(group.blocking) + (f", through all {group.scan.length} steps of a scan" if group.scan else "")]
    for nest in (member.nest for member in group.members):
        lines += [summary(nest, names), f"  {Tiling.of(nest, nest)}; about {nest.cycles:,.0f} cycles"]
        if nest.role == "pack":
            panel = storage.layout(nest.tensor).panel
            reason = "it never changes" if storage.is_frozen(nest.tensor) else "its elements are read many times"
            lines.append(f"  packed{f' in panels of {panel}' if panel else ''} because {reason}")
        if nest.tensor in parts:
            lines.append(f"  fused: a task keeps only {list(parts[nest.tensor])} of it, in scratch memory")
    return "\n".join(lines)
