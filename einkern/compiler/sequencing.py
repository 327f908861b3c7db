"""Turns the tensors of a program into a sequence of nests: epilogues join their reductions, scans become loops,
and what depends only on frozen arrays is set aside to run once. A target's schedule extends this."""

from collections import defaultdict
from dataclasses import replace
from typing import Self

from einkern.compiler.layouts import Storage
from einkern.compiler.measures import elements, is_static, readers, reads_each_once, volume
from einkern.compiler.nests import Nest, Reduction, ScanLoop
from einkern.compiler.scopes import Scopes
from einkern.ir import build, traverse
from einkern.ir.nodes import Expr, Load, Program, Scan, Scanned, Scatter, Stage, Symbol, Tensor


class Sequencer:
    def __init__(self, program: Program) -> None:
        self.storage = Storage(dict(zip(program.results, program.outputs, strict=True)))
        self.order = traverse.nodes(*program.results)
        self.readers = readers(program.results)
        self.scopes = Scopes(self.order)
        self.prepare: list[Nest | ScanLoop[Nest]] = []
        self.bodies: dict[Scan | None, list[Nest | ScanLoop[Nest]]] = defaultdict(list)
        self.steps = self.bodies[None]

    def run(self) -> Self:
        stages = [node for node in self.order if isinstance(node, Stage) and elements(node)]
        for stage in stages:
            if stage not in self.storage.outputs and self.is_constant(stage):
                self.storage.frozen.add(stage)
        # The stages that a scan holds are copies to and from its loop.
        nests = {stage: self._nest(stage) for stage in stages if not isinstance(self.readers[stage][0], Scan)}
        absorbed = {nest.reduction.total.tensor for stage, nest in nests.items() if nest.reduction and not stage.over}
        for node in self.order:
            if isinstance(node, Stage) and node in nests and node not in absorbed:
                self.add(nests[node], self.scopes.of(node))
            elif isinstance(node, Scatter) and elements(node):
                self._add_scatter(node)
            elif isinstance(node, Scan):
                self._add_scan(node)
        return self

    def add(self, nest: Nest, scope: Scan | None) -> None:
        (self.prepare if self.storage.is_frozen(nest.tensor) else self.bodies[scope]).append(nest)

    def is_worth_finishing(self, stage: Stage, inner: Stage) -> bool:
        """Whether `stage` should be computed from the accumulators of `inner`, given that it can."""
        return True

    def is_constant(self, stage: Stage) -> bool:
        return is_static(*stage.axes, *stage.over) and stage.body in self.constants(stage.body)

    def constants(self, root: Expr) -> set[Expr]:
        """The parts of `root` that are the same on every call."""
        found: set[Expr] = set()
        for node in traverse.subexpressions(root):
            varies = isinstance(node, Symbol) or (isinstance(node, Load) and not self.storage.is_frozen(node.tensor))
            if not varies and is_static(*node.axes) and found.issuperset(node.operands):
                found.add(node)
        return found

    def _nest(self, stage: Stage) -> Nest:
        if stage.combiner:
            total = Load(stage, stage.axes, False)
            return Nest(stage, stage.axes, stage.axes, total, Reduction(stage.over, stage.combiner, stage.body, total))
        options = [load for load in traverse.loads(stage.body) if self._can_finish(stage, load)]
        if not options:
            return Nest(stage, stage.axes, stage.axes, stage.body)
        total = max(options, key=lambda load: volume(load.tensor.over) if isinstance(load.tensor, Stage) else 0)
        inner = total.tensor
        assert isinstance(inner, Stage) and inner.combiner
        body = traverse.substitute(inner.body, dict(zip(inner.axes, total.subscripts, strict=True)))
        return Nest(stage, stage.axes, stage.axes, stage.body, Reduction(inner.over, inner.combiner, body, total))

    def _can_finish(self, stage: Stage, load: Load) -> bool:
        """Whether `stage` can be computed from the accumulators of the reduction that `load` reads."""
        inner = load.tensor
        if not isinstance(inner, Stage) or not inner.over or self.readers[inner] != [stage]:
            return False
        if not reads_each_once(load, stage.axes) or self.scopes.of(inner) is not self.scopes.of(stage):
            return False
        return self.storage.is_frozen(inner) == self.storage.is_frozen(stage) and self.is_worth_finishing(stage, inner)

    def _add_scatter(self, scatter: Scatter) -> None:
        scope, axes = self.scopes.of(scatter), build.fresh_axes(scatter.shape)
        self.add(Nest(scatter, axes, axes, build.const(0, scatter.dtype), movable=False, role="zeros"), scope)
        if volume(scatter.over):
            colliding = frozenset(axis for axis in scatter.over if axis not in scatter.subscripts)
            nest = Nest(scatter, scatter.subscripts, scatter.over, scatter.body, None, colliding, movable=False)
            self.add(replace(nest, role="scatter"), scope)

    def _add_scan(self, scan: Scan) -> None:
        def copy(source: Tensor, to: Tensor, scope: Scan | None, role: str, *leading: Expr) -> None:
            if elements(to):
                stage = source if isinstance(source, Stage) else build.copy_of(source)
                nest = Nest(to, (*leading, *stage.axes), stage.axes, stage.body, movable=False, role=role)
                self.add(replace(nest, sealed=role == "next state"), scope)

        outside = self.scopes.of(scan)
        for state, initial in zip(scan.states, scan.initial, strict=True):
            copy(initial, state, outside, "first state")
        for position, emitted in enumerate(scan.emitted, len(scan.states)):
            if Scanned(scan, position) in self.readers:
                copy(emitted, Scanned(scan, position), scan, "record", scan.step)
        for state, updated in zip(scan.states, scan.updated, strict=True):
            copy(updated, state, scan, "next state")
        self.bodies[outside].append(ScanLoop(scan, self.bodies[scan]))
        for position, state in enumerate(scan.states):
            if Scanned(scan, position) in self.readers:
                copy(state, Scanned(scan, position), outside, "last state")
