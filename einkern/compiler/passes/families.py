"""Finds what can be computed together with a block of a large reduction, such as the scores of attention.

That reduction, the anchor, has a value for each pair of a row and a column, at each point of its other axes. Those
axes are the coordinates, and each tensor of its family gives some of its own axes their roles:

    s[h, i, j] = sum(d) q[h, i, d] * k[h, j, d]      a pair: it is only ever made a block at a time
    m[h, i] = max(j) s[h, i, j]                      a statistic: a block has all that its own rows need
    g[h, j, d] = sum(i) s[h, i, j] * q[h, i, d]      a total: each block adds to it
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from einkern.compiler.measures import expressions_of, has_reuse, length, volume
from einkern.compiler.passes import Distinct, nodes_of
from einkern.ir import affine, build, ranges, traverse
from einkern.ir.nodes import Axis, Expr, Load, Node, Program, Scatter, Stage, Tiled

Member = Stage | Scatter
Roles = dict[Axis, Expr]  # from the axes of a tensor to coordinates


class Part(NamedTuple):
    """A tensor where its axes have these roles. It is whole along the others."""

    tensor: Member
    roles: tuple[tuple[Axis, Expr], ...]

    @property
    def terms(self) -> list[Expr]:
        """In coordinates: a scatter's subscripts, and the term without its range."""
        *subscripts, body = expressions_of(self.tensor)[isinstance(self.tensor, Scatter) :]
        return [traverse.substitute(root, dict(self.roles)) for root in (*subscripts, ranges.unwrap(body)[1])]

    @property
    def places(self) -> list[Expr]:
        """The elements of the tensor that it is."""
        if isinstance(self.tensor, Scatter):
            return self.terms[:-1]
        return [dict(self.roles).get(axis, axis) for axis in self.tensor.axes]

    @property
    def spans(self) -> list[ranges.Range]:
        """Its ranges, with their ends in coordinates."""
        rows = {axis: role for axis, role in self.roles if not axis.is_ragged}
        return [span.substituted(rows) for span in ranges.unwrap(self.tensor.body)[0]]


class Grid(NamedTuple):
    """The coordinates. A block has some values of `row`, if there is one, at one point of `batch`."""

    batch: tuple[Axis, ...]
    row: Axis | None
    column: Axis

    @property
    def outer(self) -> tuple[Axis, ...]:
        return (*self.batch, self.row) if self.row else self.batch


class Graph:
    """`order` has every tensor and loop of a program, producers first. `inputs` gives what each one reads."""

    def __init__(self, program: Program, inputs: Callable[[Node], Sequence[Node]]) -> None:
        self.results, self.inputs = program.results, inputs
        self.order = [node for node in nodes_of(program) if not isinstance(node, Expr)]

    @cached_property
    def positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.order)}

    @cached_property
    def last_reads(self) -> dict[Node, int]:
        return {read: position for position, node in enumerate(self.order) for read in self.inputs(node)}


class Family:
    def __init__(self, anchors: Sequence[Part], grid: Grid, graph: Graph) -> None:
        self.anchor, self.grid, self._graph = anchors[0], grid, graph
        self.homes: dict[Node, Part] = {part.tensor: part for part in anchors}  # what the blocks cut up without overlap
        self.pairs: set[Node] = set(self.homes)
        self.statistics: set[Node] = set()
        self.strays: list[Node] = []  # the readers of pairs that cannot follow the blocks
        self.sources: dict[Part, dict[Load, Part | None]] = {}  # for each load, the part of the block that it reads
        self.levels: dict[Node | Part, int] = {}  # how many sweeps must end before each can begin
        self.binders: list[Part] = []  # what is made from pairs, and is none itself
        for node in self._within_reach():
            reads = graph.inputs(node)
            reads_pairs = not self.pairs.isdisjoint(reads)
            if node not in self.homes and isinstance(node, Member) and not self.homes.keys().isdisjoint(reads):
                self._admit(node, reads_pairs)
            if node in self.homes and self._link(self.homes[node]):
                self.levels[node] = self.levels[self.homes[node]]
                self.binders += [self.homes[node]] if reads_pairs and node not in self.pairs else []
                continue
            self._expel(node)
            self.strays += [node] if reads_pairs else []
            if after := max(map(self._after, reads), default=0):
                self.levels[node] = after

    def widened(self) -> Family | None:
        """With the other reductions that its blocks make whole as anchors too, so that their readers join."""

        def cut(part: Part) -> set[tuple[Expr, object]]:
            return {(role, axis.extent) for axis, role in part.roles if role.axes}

        others = [part for part in self.parts(self.binders) if part.tensor not in self.homes and part.tensor.over]
        others = [part for part in others if cut(part) == cut(self.anchor) and not part.spans]
        return Family([self.anchor, *others], self.grid, self._graph) if others else None

    def parts(self, binders: Sequence[Part]) -> list[Part]:
        """Those of one block, producers first."""
        return traverse.postorder(binders, self.links)

    def links(self, part: Part) -> list[Part]:
        return [source for source in self.sources[part].values() if source]

    def keeps(self, part: Part) -> frozenset[Axis]:
        """The coordinates along which no two blocks give to the same elements."""
        places = part.places
        if isinstance(part.tensor, Scatter):
            return frozenset(axis for axis in self.grid.outer if axis in places)
        summed = [role for axis, role in part.roles if axis in part.tensor.over and not axis.is_ragged]
        return frozenset(self.grid.outer).difference(*(role.axes for role in summed))

    def _within_reach(self) -> Iterator[Node]:
        """From the first anchor to the last reader of a pair, which moves on as pairs are found."""
        graph, places = self._graph, [self._graph.positions[anchor] for anchor in self.homes]
        position, last = min(places), max(places)
        while position <= last:
            yield (node := graph.order[position])
            position, last = position + 1, max(last, graph.last_reads.get(node, 0) if node in self.pairs else 0)

    def _expel(self, node: Node) -> None:
        self.homes.pop(node, None)
        self.pairs.discard(node)
        self.statistics.discard(node)

    def _after(self, node: Node) -> int:
        """The level of what needs all of `node`."""
        initial = traverse.loads(node.initial) if isinstance(node, Scatter) and node in self.homes else []
        own = self.levels.get(node, 0) + (node in self.homes)
        return max([own, *(self._after(load.tensor) for load in initial)])

    def _admit(self, node: Member, reads_pairs: bool) -> None:
        """Readers of pairs join, and so do light stages that follow the rows of a statistic."""
        is_light = isinstance(node, Stage) and not (self._is_large(node) or has_reuse(node.body, node.axes + node.over))
        if not (reads_pairs or is_light) or node.combiner == "set" or _is_settled(node):
            return
        loads = traverse.loads(*expressions_of(node)[isinstance(node, Scatter) :])
        leaders = [load for load in loads if load.tensor in (self.pairs if reads_pairs else self.statistics)]
        if (roles := next(filter(None, (self._roles(load, node) for load in leaders)), None)) is None:
            return
        part = _part(node, roles)
        has_column = any(self.grid.column in at.axes for at in part.places)
        has_rows = isinstance(node, Stage) and len(self.keeps(part)) == len(self.grid.outer)
        if not (reads_pairs or has_rows) or (ranges.is_ragged(node) and not (has_rows and has_column)):
            return
        self.homes[node] = part
        if has_rows:
            (self.pairs if has_column else self.statistics).add(node)

    def _roles(self, load: Load, reader: Member) -> Roles | None:
        """Those with which `reader` goes through the blocks as the tensor that it reads does."""
        own = reader.over if isinstance(reader, Scatter) else (*reader.axes, *reader.over)
        found: Roles = {}
        digits: dict[Expr, list[tuple[Expr, int]]] = {}
        for at, place, size in zip(load.subscripts, self.homes[load.tensor].places, load.tensor.shape, strict=True):
            if place.axes.isdisjoint((*self.grid.outer, self.grid.column)):
                continue
            if isinstance(at, Axis) and at in own and at.extent == size and at not in found:
                found[at] = place
            elif self.grid.column in place.axes and not ranges.is_ragged(load.tensor):
                continue  # a block has whole rows, which may be read anywhere
            elif self.grid.column in place.axes:
                return None
            elif (axes := _raveled(at, size)) and found.keys().isdisjoint(axes):
                found |= build.unravel(place, axes)
            elif division := affine.as_division(at):
                digits.setdefault(division[1], []).append((place, division[2] if division[0] == "floordiv" else 1))
            else:
                return None
        for axis, terms in digits.items():
            if not isinstance(axis, Axis) or axis in found or axis.extent != affine.product(*_sizes(terms)):
                return None
            found[axis] = affine.combine(terms)
        moved = traverse.substitute(load, found)
        is_bijection = isinstance(moved, Load) and self._is_at_home(moved)
        return {axis: affine.index(0) for axis in own if axis.extent == 1} | found if is_bijection else None

    def _is_at_home(self, load: Load) -> bool:
        coordinates = {*self.grid.outer, self.grid.column}
        return all(
            at is place
            or coordinates.isdisjoint(place.axes)
            or (place is self.grid.column and self.grid.column not in at.axes)
            for at, place in zip(load.subscripts, self.homes[load.tensor].places, strict=True)
        )

    def _is_large(self, stage: Stage) -> bool:
        return ranges.is_ragged(stage) or (not ranges.is_ragged(self.anchor.tensor) and self._spans_pairs(stage))

    def _spans_pairs(self, stage: Stage) -> bool:
        lengths = sorted(map(length, stage.axes))
        pair = [self.grid.column, *([self.grid.row] if self.grid.row else [])]
        return len(lengths) > 1 and 2 * lengths[-1] * lengths[-2] > volume(pair)

    def _link(self, root: Part) -> bool:
        """Finds the parts that `root` reads, and their levels. False if it needs a pair that no block can hold."""
        is_whole = True

        def sources(part: Part) -> list[Part]:
            nonlocal is_whole
            if part in self.levels:
                return []
            ends = [end for span in part.spans for end in span[1:]]
            self.sources[part] = {load: self._source(load) for load in traverse.loads(*part.terms)}
            self.sources[part] |= dict.fromkeys(traverse.loads(*ends))
            stored = [load.tensor for load, source in self.sources[part].items() if not source]
            is_whole &= self.pairs.isdisjoint(stored) and not any(map(ranges.is_ragged, stored))
            return self.links(part)

        parts = traverse.postorder([root], sources)
        for part in parts if is_whole else ():
            pairs = self.sources[part].items()
            self.levels[part] = max([0, *(self.levels[it] if it else self._after(load.tensor) for load, it in pairs)])
            for load, source in pairs:  # a contraction that an earlier sweep has is not worth making again
                if source and self._is_dear(source) and self.levels[source] < self.levels[part]:
                    self.sources[part][load] = None
        return is_whole

    def _is_dear(self, part: Part) -> bool:
        stage = part.tensor
        return stage in self.statistics and has_reuse(stage.body, stage.axes + stage.over)

    def _source(self, load: Load) -> Part | None:
        tensor = load.tensor
        if (tensor in self.pairs or tensor in self.statistics) and self._is_at_home(load):
            return self.homes[tensor]
        if (
            type(tensor) is not Stage
            or _is_settled(tensor)
            or tensor in self.statistics
            or not (tensor in self.pairs or self._is_large(tensor))
        ):
            return None
        # Any other part of any large stage is made where it is needed, if it is no larger than a block.
        coordinates = {*self.grid.outer, self.grid.column}
        roles = {
            axis: at
            for axis, at in zip(tensor.axes, load.subscripts, strict=True)
            if (at.axes and at.axes <= coordinates) or axis.extent == 1
        }
        used = frozenset[Axis]().union(*(at.axes for at in roles.values()))
        is_block = self.grid.column in used and (self.grid.row in used or ranges.is_ragged(tensor))
        is_dense = not any(axis.is_ragged for axis in (*tensor.over, *(tensor.axes - roles.keys())))
        is_inside = not load.guarded or all(
            axis.is_ragged or (isinstance(at, Axis) and at.extent == axis.extent) for axis, at in roles.items()
        )
        return _part(tensor, roles) if is_block and is_dense and is_inside else None


def _is_settled(member: Member) -> bool:
    return isinstance(member, Distinct) or isinstance(member.body, Tiled)


def _part(tensor: Member, roles: Roles) -> Part:
    return Part(tensor, tuple(sorted(roles.items(), key=lambda pair: pair[0].serial)))


def _raveled(subscript: Expr, size: object) -> list[Axis]:
    """The axes of which `subscript` is the row-major position, if they have `size` points."""
    terms = sorted(affine.terms(subscript)[0], key=lambda term: -term[1])
    axes = [axis for axis, _ in terms if isinstance(axis, Axis)]
    is_whole = affine.product(*(axis.extent for axis in axes)) == size
    return axes if is_whole and build.ravel(axes, axes) is subscript else []


def _sizes(terms: Sequence[tuple[Expr, int]]) -> list[int]:
    return [place.bounds[1] + 1 for place, _ in terms]


def inputs_of(node: Node) -> list[Node]:
    """The tensors that a tensor reads; or what a loop holds."""
    roots = expressions_of(node)
    return [load.tensor for load in traverse.loads(*roots)] if roots else list(node.children)
