"""The gradient of a read: a gather where its subscripts can be inverted, and otherwise a scatter."""

import math
from collections.abc import Sequence
from dataclasses import replace

from einkern.autodiff.inversion import Inversion, Uneven, invert, points, size, target_axes
from einkern.autodiff.terms import Term, is_finite, summed, zero_like
from einkern.ir import affine, build, ranges, traverse
from einkern.ir.nodes import Apply, Axis, Const, Expr, Load, Precision, Scatter, Stage

_DEPTH = 8  # how far into a product to look for factors
_MOST_CUTS = 3  # each doubles the sums


class Reads:
    """Sends terms back through loads and broadcasts. Every tensor that it makes leads with the axes of `batch`."""

    def __init__(self, batch: tuple[Axis, ...]) -> None:
        self._batch = batch
        self._read: dict[Expr, frozenset[tuple[frozenset[Axis], bool]]] = {}  # by load: its axes, and if a window

    def pull_back(self, load: Load, term: Term) -> Term | Scatter:
        """The cotangent of the tensor that `load` reads. A term's domain has one axis for each of the tensor's."""
        term = self.sum_to(load, term) if term.ranges else term
        inversion = None if _crosses_ranges(load) else invert(load, term.domain)
        if inversion is None:
            return self._scatter(load, self.sum_to(load, term))
        target, fixed, over = inversion.target, inversion.fixed, inversion.over
        in_place = inversion.reached is build.TRUE and all(axis is place for axis, place in fixed.items())
        direct = not (over or inversion.moved) and inversion.valid is build.TRUE
        if in_place and direct:
            return replace(term, domain=target, precision="highest")

        if not direct and points(term.domain) == points(load.axes) and not self.overlaps(load):
            stored = self._stored(term.settled, term.domain)  # so as not to copy it all
            term = Term(term.domain, stored, term.live, ranges=term.ranges, precision=term.precision)
        body = term.settled if direct else self._change_variables(term, inversion)
        read = self._gather(body, fixed, over, inversion.uneven()[:_MOST_CUTS], term.precision)
        inside = build.inside(list(fixed.values()), [axis.extent for axis in fixed])
        covers = inversion.reached is build.TRUE and inside is build.TRUE and all(axis.extent != 0 for axis in fixed)
        value = build.where(inversion.reached, read, zero_like(read))
        return summed(target, value, term.live is not build.TRUE or not covers, term.ranges)

    def sum_to(self, node: Expr, term: Term) -> Term:
        """`term`, summed over the axes along which `node` is broadcast."""
        kept = ranges.with_rows(node.axes, term.ranges)
        over = tuple(axis for axis in term.domain if axis not in kept)
        if not over:
            return term
        domain = tuple(axis for axis in term.domain if axis in kept)
        stage = ranges.reduction((*self._batch, *domain), over, "add", term.settled, term.ranges, term.precision)
        has_gaps = term.live is not build.TRUE or any(axis.is_ragged for axis in over)
        return summed(domain, Load(stage, stage.axes, False), has_gaps, term.ranges)

    def overlaps(self, root: Expr) -> bool:
        """Whether `root` reads overlapping windows, so that storing it would take more room than what it reads."""
        known = self._read
        for node in traverse.postorder([root], lambda node: () if node in known else node.operands):
            if node not in known:
                own = [(node.axes, _is_window(node))] if isinstance(node, Load) else []
                known[node] = frozenset(own).union(*(known[operand] for operand in node.operands))
        plain = [axes for axes, is_window in known[root] if not is_window]
        return not all(any(axes <= other for other in plain) for axes, is_window in known[root] if is_window)

    def _gather(
        self, body: Expr, fixed: dict[Axis, Expr], over: Sequence[Axis], cuts: Sequence[Uneven], precision: Precision
    ) -> Expr:
        """The sum of `body` at `fixed`. Residues with a tap fewer get their own sum, so no zero stands in for that tap.

        It would cost work, and make a NaN of an infinite cotangent.
        """
        if not cuts:
            stage = Stage((*self._batch, *fixed), tuple(over), "add", body, precision)
            return build.load(stage, (*self._batch, *fixed.values()), guarded=True)
        taps, residue, full = cuts[0]

        def part(first: int, last: int, count: int) -> Expr:
            own_taps, own = Axis(taps.name, count), Axis(residue.name, last - first)
            places = dict(
                (own, affine.add(at, -first)) if axis is residue else (axis, at) for axis, at in fixed.items()
            )
            moved = traverse.substitute(body, {taps: own_taps, residue: affine.add(own, first)})
            return self._gather(
                moved, places, [own_taps if axis is taps else axis for axis in over], cuts[1:], precision
            )

        is_full = build.apply("lt", fixed[residue], affine.index(full))
        return build.where(is_full, part(0, full, size(taps)), part(full, size(residue), size(taps) - 1))

    def _stored(self, expr: Expr, domain: Sequence[Axis]) -> Expr:
        """`expr` as a load of a tensor of its own."""
        axes = tuple(axis for axis in (*self._batch, *domain) if axis in expr.axes)
        is_kept = isinstance(expr, Load) or ranges.is_ragged(expr)
        return expr if is_kept else Load(build.elementwise(axes, expr), axes, False)

    def _scatter(self, load: Load, term: Term) -> Term | Scatter:
        batch = self._batch
        if not ranges.is_ragged(load.tensor):
            shape = (*(axis.extent for axis in batch), *load.tensor.shape)
            body = ranges.within(term.ranges, term.settled)
            over = ranges.rows_first(term.domain, {each.axis: each.rows for each in term.ranges})
            return build.scatter(shape, (*batch, *over), (*batch, *load.subscripts), body)
        # A ragged tensor has no memory to add into, so each element looks for its own terms.
        target = target_axes(load)
        hits = build.all_of(build.apply("eq", *pair) for pair in zip(target, load.subscripts, strict=True))
        over = tuple(axis for axis in term.domain if axis not in target)
        stage = ranges.reduction((*batch, *target), over, "add", term.only(hits).settled, term.ranges)
        return summed(target, Load(stage, stage.axes, False), True, term.ranges)

    def _change_variables(self, term: Term, inversion: Inversion) -> Expr:
        """`term` over the new axes, and zero wherever an old one is out of range.

        A test round the whole term would sit in the inner loop, so a guarded load does it where one can.
        """
        tests = {axis: build.inside([value], [axis.extent]) for axis, value in inversion.moved.items()}
        straying = {axis for axis, test in tests.items() if test is not build.TRUE}
        body, zero_outside = self._factored(term.settled, term.domain, inversion.moved.keys() & term.domain, _DEPTH)
        if not straying.isdisjoint(body.axes):
            body = traverse.transform(body, lambda node, _: _guarded(node) if node.axes & straying else None)
        needed = [test for axis, test in tests.items() if zero_outside is None or axis not in zero_outside]
        valid = build.all_of([inversion.valid, *needed])
        return build.where(valid, traverse.substitute(body, inversion.moved), zero_like(body))

    def _factored(
        self, expr: Expr, domain: Sequence[Axis], moved: set[Axis], depth: int
    ) -> tuple[Expr, frozenset[Axis] | None]:
        """`expr` with its smaller factors as tensors, and the axes outside whose range guards make it zero.

        None in place of those means that it could be NaN at a point that the forward pass never visited.
        """
        if isinstance(expr, Load):
            sizes = zip(expr.subscripts, expr.tensor.shape, strict=True)
            return expr, frozenset(axis for axis, size in sizes if isinstance(axis, Axis) and axis.extent == size)
        if is_finite(expr) or moved.isdisjoint(expr.axes):
            return expr, frozenset()
        if not self.overlaps(expr) and any(axis not in expr.axes and size(axis) > 1 for axis in domain):
            return self._stored(expr, domain), expr.axes

        match expr:
            case Apply("mul" | "neg" | "cast", args) if depth:
                places = range(len(args))
            case Apply("div", (_, Const(divisor)) as args) if depth and divisor:
                places = range(1)
            case Apply("where", (_, _, Const(0)) as args) if depth:
                places = range(1, 2)
            case _:
                return expr, None
        operands, zero_outside = list(args), []
        for place in places:
            operands[place], axes_found = self._factored(args[place], domain, moved, depth - 1)
            zero_outside.append(axes_found)
        safe = [found for found in zero_outside if found is not None]
        return traverse.with_operands(expr, operands), frozenset().union(*safe) if safe == zero_outside else None


def _crosses_ranges(load: Load) -> bool:
    """Whether a range subscripts anything but its own axis of a ragged tensor."""
    pairs = zip(load.subscripts, load.tensor.shape, strict=True)
    return any(ranges.is_ragged(at) and not (isinstance(at, Axis) and at.extent is size) for at, size in pairs)


def _guarded(node: Expr) -> Expr | None:
    return Load(node.tensor, node.subscripts, True) if isinstance(node, Load) else None


def _is_window(node: Expr) -> bool:
    if not isinstance(node, Load) or not any(len(s.axes) > 1 and not s.reads for s in node.subscripts):
        return False
    return points(node.axes) > math.prod(affine.index(extent).bounds[1] for extent in node.tensor.shape)
