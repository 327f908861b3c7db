"""Runs the reductions over one range together, a block of rows at a time (`hulls.py`).

A ragged reduction, such as attention's scores, is then computed once for all its readers, and neighbouring rows share
their loads in register tiles. Rows that share nothing go one at a time, if each is long.

A product is masked by a zero in one factor, so a NaN outside a row's range could reach its sum. If such a sum is NaN,
or the hulls are much larger than the ranges, the reductions run again as they were written.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from einkern.compiler.measures import has_reuse, length, readers
from einkern.compiler.passes import needs, nodes_of
from einkern.compiler.passes.hulls import Hull, Member, Roles, combiner_of, redirected, terms_of
from einkern.ir import build, control, ranges, traverse
from einkern.ir.nodes import Axis, Expr, Load, Node, Program, Scatter, Stage, Tensor, Within, in_order


@needs(Within)
def sweep_ranges(program: Program) -> Program:
    left_alone: set[Axis] = set()
    while binders := _next_family(program, left_alone):
        family = _Family(binders, program)
        swept = family.swept()
        left_alone.add(family.spare if swept else family.span.axis)
        if swept:
            program = replace(program, results=traverse.rewrite(program.results, lambda *_: None, swept))
    return program


def _next_family(program: Program, left_alone: set[Axis]) -> list[Member]:
    """The tensors that combine over one range, and that each need a reduction at every step of it."""
    families: dict[tuple[Expr, ...], list[Member]] = defaultdict(list)
    looping: set[Node] = set()
    for node in nodes_of(program):
        is_ragged = isinstance(node, Stage) and ranges.is_ragged(node)
        loops = not looping.isdisjoint(node.children)
        if (is_ragged and isinstance(node, Stage) and node.over) or (loops and (is_ragged or isinstance(node, Expr))):
            looping.add(node)
        elif isinstance(node, Member) and node.body in looping:
            spans = ranges.unwrap(node.body)[0]
            if len(spans) == 1 and spans[0].axis not in left_alone:
                families[spans[0][:3]].append(node)
    return next(iter(families.values()), [])


class _Family:
    """The last of `binders` that can run together, and the row statistics that they need, which run with them.

    A statistic that an earlier sweep has is computed again, since a maximum must have the very bits of its term.
    """

    def __init__(self, binders: Sequence[Member], program: Program) -> None:
        self.program, self.span = program, ranges.unwrap(binders[0].body)[0][0]
        self.spare = Axis(self.span.axis.name, self.span.axis.extent)  # for the reductions as they were written
        self.rows = sorted(in_order(self.span.rows), key=length)
        self.roles: dict[Tensor, Roles] = {}  # of the stages that can be computed a few rows at a time
        self.by_row: dict[Node, list[Load]] = {}  # the loads that stay within the reader's own rows
        self.level: dict[Node, int] = defaultdict(lambda: -1)  # how many sweeps must end before a tensor can begin
        for node in nodes_of(program):
            if isinstance(node, Member):
                self._place(node, node in binders)
            elif not isinstance(node, Expr):
                self.level[node] = max([self._after(child) for child in node.children], default=-1)
            elif isinstance(node, Load):
                self.level[node] = max([self._after(node.tensor), *(self.level[at] for at in node.subscripts)])
            else:
                self.level[node] = max([self.level[child] for child in node.children], default=-1)
        last = max(self.level[binder] for binder in binders)
        self.binders = [binder for binder in binders if self.level[binder] == last]

    def _after(self, node: Node) -> int:
        """The level of what needs all of `node`."""
        initial = self.level[node.initial] if isinstance(node, Scatter) else -1  # added on after the sweep
        return max(self.level[node] + (node in self.by_row), initial)

    def _place(self, node: Member, is_binder: bool) -> None:
        loads = traverse.loads(*terms_of(node))
        candidates = [load for load in loads if load.tensor in self.roles]
        is_own = is_binder or (isinstance(node, Stage) and self.span.axis in node.axes)
        roles = {row: row for row in self.rows} if is_own else self._inherited(node, candidates)
        if roles is None:
            self.level[node] = max(self.level[child] for child in node.children)
            return
        self.by_row[node] = [load for load in candidates if self._reads_own_rows(load, roles)]
        levels = (self.level[load.tensor] if load in self.by_row[node] else self._after(load.tensor) for load in loads)
        self.level[node] = max([0, *levels])
        if isinstance(node, Stage) and set(roles.values()) <= set(node.axes):
            self.roles[node] = roles

    def _inherited(self, node: Member, loads: Sequence[Load]) -> Roles | None:
        """For a light stage that follows the rows of the first of `loads`."""
        if not (loads and isinstance(node, Stage) and isinstance(source := loads[0].tensor, Stage)):
            return None
        if isinstance(node.body, Within) or ranges.is_ragged(node) or has_reuse(node.body, node.axes + node.over):
            return None
        places = {row: loads[0].subscripts[source.axes.index(axis)] for row, axis in self.roles[source].items()}
        roles = {
            row: at
            for row, at in places.items()
            if isinstance(at, Axis) and at in node.axes and at.extent == row.extent
        }
        return roles if len(set(roles.values())) == len(self.rows) else None

    def _reads_own_rows(self, load: Load, roles: Roles) -> bool:
        assert isinstance(load.tensor, Stage)
        wanted = {axis: roles[row] for row, axis in self.roles[load.tensor].items()} | {self.span.axis: self.span.axis}
        return all(wanted.get(axis, at) is at for axis, at in zip(load.tensor.axes, load.subscripts, strict=True))

    def swept(self) -> dict[Node, Node]:
        """What replaces each tensor that is needed outside the sweep; nothing, if there is to be none."""
        members: list[Member] = traverse.postorder(self.binders, self._sources)
        spans = [span for member in members for span in ranges.unwrap(member.body)[0]]
        span = self.span._replace(valid=build.all_of(dict.fromkeys(each.valid for each in spans)))
        if not self._is_plain(members, spans) or not (hull := Hull.of(span, self.rows, members)):
            return {}
        used_by, last = readers(self.program.results), self.level[self.binders[0]]

        def is_exit(member: Member) -> bool:
            is_inner = all(user in members and user and member in self._sources(user) for user in used_by[member])
            return not ranges.is_ragged(member) and self.level[member] == last and not is_inner

        exits = list(filter(is_exit, members))
        for member in members:
            hull.add(member, self.roles.get(member), self.by_row[member], member in exits)
        totals = hull.sweep()
        if hull.blocked:
            sound = [_has_no_nan(total) for member, total in zip(exits, totals, strict=True) if member in hull.risked]
            totals = control.unless(
                build.all_of([hull.pays, *sound]), totals, lambda true: self._as_written(members, exits, true)
            )
        return {member: _finished(member, total) for member, total in zip(exits, totals, strict=True)}

    def _sources(self, node: Node) -> list[Member]:
        return [load.tensor for load in self.by_row[node] if isinstance(load.tensor, Stage)]

    def _is_plain(self, members: Sequence[Member], spans: Sequence[ranges.Range]) -> bool:
        """Whether there is one range, whose ends are known before the sweep, and no order of writes to keep."""
        loads = [(member, load) for member in members for load in traverse.loads(*terms_of(member))]
        return (
            all(span[:3] == self.span[:3] and span.rows <= set(self.rows) for span in spans)
            and all(not row.is_ragged and length(row) for row in self.rows)
            and all(load in self.by_row[member] for member, load in loads if ranges.is_ragged(load.tensor))
            and all(member.combiner != "set" for member in members)
            and set(members).isdisjoint(traverse.nodes(*(end for span in spans for end in span)))
        )

    def _as_written(self, members: Sequence[Member], exits: Sequence[Member], true: Expr) -> list[Tensor]:
        copies: dict[Tensor, Tensor] = {}
        moves: dict[Axis, Expr] = {self.span.axis: self.spare}
        for member in members:
            spans, term = ranges.unwrap(member.body)
            body = ranges.within([span._replace(valid=build.apply("and", span.valid, true)) for span in spans], term)
            copy = partial(
                redirected, loads=self.by_row[member], load_of=lambda x: Load(copies[x.tensor], x.subscripts, x.guarded)
            )
            *subscripts, body = (traverse.substitute(copy(root), moves) for root in (*terms_of(member)[:-1], body))
            axes, over = (
                tuple(self.spare if a is self.span.axis else a for a in group) for group in (member.axes, member.over)
            )
            if isinstance(member, Scatter):
                copies[member] = build.scatter(member.shape, over, subscripts, body, combiner_of(member))
            else:
                copies[member] = Stage(axes, over, member.combiner, body)
        return [copies[member] for member in exits]


def _finished(member: Member, total: Tensor) -> Stage:
    element = build.load(total, member.axes)
    if isinstance(member, Scatter):
        return build.onto_initial(member, element)
    return build.elementwise(member.axes, element)


def _has_no_nan(tensor: Tensor) -> Expr:
    axes = build.fresh_axes(tensor.shape)
    peak = Load(Stage((), axes, "maximum" if axes else None, build.load(tensor, axes)), (), False)
    return build.apply("eq", peak, peak)
