"""The gradient of a scan that has a checkpoint in its step.

Taking all steps at once, as `loops` does, would compute the inside of every step's checkpoint at the same time. So here
the reverse scan does all the work, one step at a time: it sums the gradients of weights, and emits those of rows.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from einkern.autodiff import loops
from einkern.autodiff.calls import Call, Checkpoint, CustomRule
from einkern.autodiff.checkpoints import copied
from einkern.autodiff.loops import Cotangents, Gradients, part
from einkern.ir import affine, build, formulas, ranges, scans, traverse
from einkern.ir.dtypes import FLOAT64
from einkern.ir.nodes import MAX_EXTENT, Axis, Expr, Load, Node, Scan, Scanned, Stage, State, Tensor, While

Row = tuple[Tensor, tuple[Expr | None, ...]]  # the part of a tensor at those subscripts that only the step decides

_LONGEST_SUM = 256  # steps, beyond which a weight's gradient is summed in float64


def suits(scan: Scan) -> bool:
    if (isinstance(scan, While) and scan.length == MAX_EXTENT) or not _calls(Checkpoint, traverse.nodes(scan)):
        return False
    return bool(_calls(Checkpoint, Step(scan).inside))


def pull_back(
    scan: Scan,
    cotangents: Mapping[int, Tensor | None],
    batch: tuple[Axis, ...],
    gradients: Gradients,
    active: Container[Node],
    records: Sequence[Tensor] = (),
) -> Cotangents:
    """As `loops.pull_back`, for the `active` tensors. `records` have the carries of each step, if they are at hand."""
    body, count, lead = Step(scan), len(scan.states), len(batch)
    if not records and _calls(CustomRule, body.inside):  # what a rule checks at run time counts only outside a loop
        loops.pull_back(scan, cotangents, batch, gradients)
    step = loops.counter(scan.length)
    now = loops.from_end(scan, step)
    before = [part(record, [now]) for record in records or [loops.record_of(scan, k) for k in range(count)]]
    after, rows = body.at(now, before, active)

    weights = [tensor for tensor in body.outside if tensor in active]
    carried = [State(state.dtype, (*(axis.extent for axis in batch), *state.shape)) for state in scan.states]
    given = {place: cotangent for place, cotangent in cotangents.items() if cotangent is not None}
    emitted = {place: part(given[place], [*[None] * lead, now]) for place in sorted(given) if place >= count}
    live = [k for k in range(count) if k in given]  # a zero times an infinite derivative would be NaN
    while True:
        results, seeds = [after[place] for place in (*live, *emitted)], [*(carried[k] for k in live), *emitted.values()]
        found = gradients(results, seeds, [*before, *weights, *rows.values()], batch)
        reached = [k for k in range(count) if k in live or found[k] is not None]
        if reached == live:
            break
        live = reached
    terms = {weight: got for weight, got in zip(weights, found[count:], strict=False) if got is not None}
    of_rows = {row: got for row, got in zip(rows, found[count + len(weights) :], strict=True) if got is not None}
    is_long = affine.greatest(scan.length) > _LONGEST_SUM
    sums = [State(FLOAT64 if is_long else term.dtype, term.shape) for term in terms.values()]
    initial = [
        *(loops.or_zeros(given.get(k), carried[k]) for k in live),
        *(build.zeros(it.shape, it.dtype) for it in sums),
    ]
    updated = [*(loops.or_zeros(found[k], carried[k]) for k in live), *map(_added, sums, terms.values())]
    states, stacked = [*(carried[k] for k in live), *sums], [build.copy_of(got) for got in of_rows.values()]
    backward = loops.recording_scan(step, scan.length, states, initial, updated, stacked)

    def of_whole(row: Row, stack: Tensor) -> tuple[Tensor, Tensor | None]:
        time, *axes = build.fresh_axes(stack.shape)
        seed = build.elementwise((*axes[:lead], time, *axes[lead:]), build.load(stack, (time, *axes)))
        one = body.row(row, loops.from_end(scan, time))
        return row[0], gradients([build.elementwise((time, *one.axes), one.body)], [seed], [row[0]], batch)[0]

    return [
        *((scan.initial[k], Scanned(backward, n)) for n, k in enumerate(live)),
        *((w, build.converted(Scanned(backward, n), terms[w].dtype)) for n, w in enumerate(terms, len(live))),
        *(of_whole(row, Scanned(backward, n)) for n, row in enumerate(of_rows, len(states))),
    ]


class Step:
    """The nodes `inside` a scan's loop, leaves first, and the tensors `outside` that they read."""

    def __init__(self, scan: Scan) -> None:
        self._scan, self._free = scan, scans.loop_variables(scan)
        self._results: Sequence[Any] = (*scan.updated, *scan.emitted)
        self._cut(set())
        # A rule needs each of its arguments, and all that comes of them, to stay with its call.
        ruled: set[Node] = {given for call in _calls(CustomRule, self.inside) for given in call.inputs}
        for node in self._free:
            if not ruled.isdisjoint(node.children):
                ruled.add(node)
        self._cut(ruled)

    def at(
        self,
        now: Expr,
        states: Sequence[Tensor],
        active: Container[Node],
        row_of: Callable[[Row], Tensor] | None = None,
    ) -> tuple[list[Tensor], dict[Row, Tensor]]:
        """The updated states and the emitted tensors at one step, and the rows of `active` tensors that they read."""
        scan, wanted = self._scan, {tensor for tensor in self.outside if tensor in active}
        rows: dict[Row, Tensor] = {}

        def from_row(node: Node, new: Any) -> Any:
            if not (isinstance(node, Load) and node.tensor in wanted and isinstance(new, Load)):
                return new
            fixed = tuple(at if self._is_stepping(at) else None for at in node.subscripts)
            places = [formulas.typical(size) for size, at in zip(node.tensor.shape, fixed, strict=True) if at]
            if not places or 2 * math.prod(places) < formulas.typical(scan.length):  # rows that recur are weights
                return new
            key = node.tensor, fixed
            row = rows[key] = rows.get(key) or (row_of(key) if row_of else self.row(key, now))
            return build.load(
                row, [at for at, gone in zip(new.subscripts, fixed, strict=True) if not gone], new.guarded
            )

        done = copied(self.inside, {scan.step: now, **dict(zip(scan.states, states, strict=True))}, from_row)
        return [done.get(result, result) for result in self._results], rows

    def row(self, row: Row, now: Expr) -> Stage:
        return part(row[0], [at and traverse.replace(at, {self._scan.step: now}) for at in row[1]], guarded=True)

    def _is_stepping(self, subscript: Expr) -> bool:
        return not (subscript.axes or subscript.reads) and self._free[subscript] == {self._scan.step}

    def _cut(self, kept: Container[Node]) -> None:
        def is_outside(node: Node) -> bool:
            is_fixed = isinstance(node, Tensor) and self._free[node] <= self._free[self._scan]
            return is_fixed and node not in kept and not ranges.is_ragged(node)

        order = traverse.postorder(self._results, lambda node: () if is_outside(node) else node.children)
        self.inside: list[Node] = [node for node in order if not is_outside(node)]
        self.outside: list[Tensor] = [node for node in order if is_outside(node)]


def _calls(rule: type, nodes: Sequence[Node]) -> list[Call]:
    return [node for node in nodes if isinstance(node, Call) and isinstance(node.rule, rule)]


def _added(total: State, term: Tensor) -> Stage:
    axes = build.fresh_axes(total.shape)
    more = build.cast(build.load(term, axes), total.dtype)
    return build.elementwise(axes, build.apply("add", build.load(total, axes), more))
