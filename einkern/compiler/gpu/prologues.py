"""What a kernel in a loop reads before it begins, so that the host can queue the steps without waiting for any.

Each step of a while loop first copies the loop's flag to a latch, and its other kernels do nothing unless that is set.
The kernels of a sweep read the sizes of their step, and are launched with blocks for the largest.
"""

from typing import NamedTuple

from einkern.compiler.gpu.emitter import Emitter
from einkern.compiler.gpu.fusion import Group, Item
from einkern.compiler.nests import Nest, ScanLoop
from einkern.ir import affine, build
from einkern.ir.dtypes import BOOL
from einkern.ir.nodes import Load, Size, State, Sweep, Tensor, While


class Prologue(NamedTuple):
    latch: Load | None = None
    sizes: tuple[tuple[Size, Load], ...] = ()

    @property
    def tensors(self) -> list[Tensor]:
        return [load.tensor for load in (self.latch, *(load for _, load in self.sizes)) if load]

    def write(self, code: Emitter) -> None:
        """Round what `code` has."""
        if self.sizes:
            code.with_sizes(dict(self.sizes))
        if self.latch:
            code.only_if(self.latch)


def with_latches(items: list[Item], prologues: dict[Group, Prologue], outer: Prologue) -> list[Item]:
    """It also fills `prologues`."""
    found: list[Item] = []
    for item in items:
        if not isinstance(item, ScanLoop):
            prologues[item] = outer
        elif isinstance(scan := item.scan, While):
            is_running = build.all_of(filter(None, [outer.latch, Load(scan.states[-1], (), False)]))
            first = Nest(State(BOOL, ()), (), (), is_running, movable=False, role="latch")
            prologues[first], inner = Prologue(), outer._replace(latch=Load(first.tensor, (), False))
            item = ScanLoop(scan, [first, *with_latches(item.body, prologues, inner)])
        else:
            own = enumerate(scan.sizes) if isinstance(scan, Sweep) else ()
            sizes = [(size, Load(scan.states[0], (scan.step, affine.index(n)), False)) for n, size in own]
            item = ScanLoop(scan, with_latches(item.body, prologues, outer._replace(sizes=(*outer.sizes, *sizes))))
        found.append(item)
    return found
