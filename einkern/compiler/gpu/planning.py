"""Orders the axes of each nest as memory does, and lays out each intermediate like the tensor that it comes from."""

from dataclasses import replace

from einkern.compiler.gpu.accumulators import target_of
from einkern.compiler.gpu.memory import Memory
from einkern.compiler.layouts import Layout
from einkern.compiler.measures import elements
from einkern.compiler.nests import Nest
from einkern.compiler.sequencing import Sequencer
from einkern.ir import traverse
from einkern.ir.gpu import GpuTarget
from einkern.ir.nodes import Array, Axis, Disjoint, Program, Scan, Scatter, Stage, Tiled


class Planner(Sequencer):
    def __init__(self, program: Program, target: GpuTarget) -> None:
        super().__init__(program)
        self.memory = Memory(self.storage, target.unaligned, target.by_value)

    def add(self, nest: Nest, scope: Scan | None) -> None:
        super().add(in_memory_order(nest, self.memory), scope)

    def colliding(self, scatter: Scatter) -> frozenset[Axis]:
        return frozenset() if isinstance(scatter, Disjoint) else super().colliding(scatter)

    def is_worth_finishing(self, stage: Stage, inner: Stage) -> bool:
        """An epilogue that reads another sum could keep the two from sharing their tiles."""
        others = {load.tensor for load in traverse.loads(stage.body)} - {inner}
        return not isinstance(inner.body, Tiled) or all(isinstance(tensor, Array) for tensor in others)


def in_memory_order(nest: Nest, memory: Memory) -> Nest:
    models = [load for load in nest.loads if load.axes.issuperset(nest.axes)]
    if isinstance(nest.tensor, Stage) and models:
        model = max(models, key=lambda load: elements(load.tensor))
        memory.storage.layouts[nest.tensor] = Layout(
            tuple(map(nest.axes.index, memory.outermost_first(nest.axes, model)))
        )
    reduction = nest.reduction
    if reduction and (loads := traverse.loads(reduction.body)):
        model = max(loads, key=lambda load: (len(load.axes.intersection(nest.over)), elements(load.tensor)))
        reduction = replace(reduction, over=memory.outermost_first(reduction.over, model))
    if nest.colliding is not None:  # its writes keep their order
        apart = memory.outermost_first(
            [axis for axis in nest.axes if axis not in nest.serial | nest.stops.keys()], target_of(nest)
        )
        return replace(nest, axes=(*(axis for axis in nest.axes if axis not in apart), *apart))
    return replace(nest, axes=memory.outermost_first(nest.axes, target_of(nest)), reduction=reduction)
