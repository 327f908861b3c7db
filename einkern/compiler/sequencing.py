"""Turns the tensors of a program into a sequence of nests: epilogues join their reductions, scans become loops,
and what depends only on frozen arrays is set aside to run once. A target's schedule extends this."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from einkern.compiler.in_place import InPlace
from einkern.compiler.layouts import Storage
from einkern.compiler.measures import (
    distinct_axes,
    elements,
    expressions_of,
    is_static,
    readers,
    reads_each_once,
    volume,
    whole_of,
)
from einkern.compiler.nests import Nest, Ordering, Reduction, ScanLoop, with_stops
from einkern.compiler.scopes import Scopes
from einkern.ir import build, traverse
from einkern.ir.nodes import (
    Array,
    Axis,
    Expr,
    Load,
    Node,
    Program,
    Scan,
    Scanned,
    Scatter,
    Slice,
    Sort,
    Stage,
    Symbol,
    Tensor,
)


class Sequencer:
    def __init__(self, program: Program) -> None:
        self.storage = Storage(dict(zip(program.results, program.outputs, strict=True)))
        self.results, self.order = program.results, traverse.nodes(*program.results)
        self.homes: dict[Tensor, Tensor] = {}  # the tensors that lie in another's memory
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
        kept = {stage: nest for stage, nest in nests.items() if stage not in absorbed}
        updates = InPlace(
            self.results, {node: read for node in self.order if (read := _reads(node, kept)) is not None}, self.scopes
        )
        self.homes = updates.homes
        self.storage.outputs |= {old: array for old, home in self.homes.items() if (array := self.storage.array(home))}
        for node in updates.order:
            if isinstance(node, Stage) and node in kept:
                self.add(kept[node], self.scopes.of(node))
            elif isinstance(node, Scatter) and elements(node):
                self._add_scatter(node, updates)
            elif isinstance(node, Sort) and elements(node):
                subscripts = (*node.axes, Axis("rank", node.count))
                nest = Nest(
                    node, subscripts, node.axes, node.key, role="sort", ordering=Ordering(node.along, node.bound)
                )
                self.add(nest, self.scopes.of(node))
            elif isinstance(node, Scan):
                self._add_scan(node)
        return self

    def add(self, nest: Nest, scope: Scan | None) -> None:
        moved: dict[Expr, Expr] = {}
        for load in nest.loads if self.homes else ():
            if load.tensor in self.homes:
                moved[load] = Load(
                    self.homes[load.tensor], tuple(traverse.replace(at, moved) for at in load.subscripts), load.guarded
                )
        nest = replace(nest.replacing(moved), tensor=self.homes.get(nest.tensor, nest.tensor))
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
            term, stops = with_stops(stage.body)
            return Nest(
                stage, stage.axes, stage.axes, total, Reduction(stage.over, stage.combiner, term, total), stops=stops
            )
        options = [load for load in traverse.loads(stage.body) if self._can_finish(stage, load)]
        if not options:
            return Nest(stage, stage.axes, stage.axes, stage.body)
        total = max(options, key=lambda load: volume(load.tensor.over) if isinstance(load.tensor, Stage) else 0)
        inner = total.tensor
        assert isinstance(inner, Stage) and inner.combiner
        term, stops = with_stops(traverse.substitute(inner.body, dict(zip(inner.axes, total.subscripts, strict=True))))
        return Nest(
            stage, stage.axes, stage.axes, stage.body, Reduction(inner.over, inner.combiner, term, total), stops=stops
        )

    def _can_finish(self, stage: Stage, load: Load) -> bool:
        """Whether `stage` can be computed from the accumulators of the reduction that `load` reads."""
        inner = load.tensor
        if not isinstance(inner, Stage) or not inner.over or self.readers[inner] != [stage]:
            return False
        if not reads_each_once(load, stage.axes) or self.scopes.of(inner) is not self.scopes.of(stage):
            return False
        return self.storage.is_frozen(inner) == self.storage.is_frozen(stage) and self.is_worth_finishing(stage, inner)

    def _add_scatter(self, scatter: Scatter, updates: InPlace) -> None:
        scope, axes, base = self.scopes.of(scatter), scatter.axes, updates.bases.get(scatter)
        if scatter not in updates.overwrites:
            is_argument = isinstance(base, Array) and not isinstance(base, Slice) and scatter in self.storage.outputs
            role = "unless in place" if is_argument else "before scatter"
            self.add(Nest(scatter, axes, axes, scatter.initial, movable=False, role=role), scope)
        if volume(scatter.over):
            colliding, (term, stops) = (
                frozenset(scatter.over).difference(distinct_axes(scatter)),
                with_stops(scatter.body),
            )
            nest = Nest(scatter, scatter.subscripts, scatter.over, term, None, colliding, movable=False, stops=stops)
            is_read = base is not None and bool(updates.readers[base])
            self.add(replace(nest, sealed=is_read, role="scatter", update=scatter.combiner), scope)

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
            source = whole_of(updated.body, updated.axes) if isinstance(updated, Stage) else None
            if not (source and self.homes.get(source) is state):
                copy(updated, state, scan, "next state")
        self.bodies[outside].append(ScanLoop(scan, self.bodies[scan]))
        for position, state in enumerate(scan.states):
            if Scanned(scan, position) in self.readers:
                copy(state, Scanned(scan, position), outside, "last state")


def _reads(node: Node, nests: Mapping[Stage, Nest]) -> set[Tensor] | None:
    """As `InPlace` takes them; None for a node that does not run by itself."""
    match node:
        case Stage():
            return {load.tensor for load in nests[node].loads} if node in nests else None
        case Scatter() | Sort():
            roots = expressions_of(node)[isinstance(node, Scatter) and bool(whole_of(node.initial, node.axes)) :]
        case Scan():
            roots = tuple(root for held in node.children for root in expressions_of(held))
        case _:
            return None
    return {load.tensor for load in traverse.loads(*roots)}
