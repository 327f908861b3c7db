"""The columns that a block of rows needs: from the first that a mask keeps, or a range has, to the last."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from einkern.compiler import costs
from einkern.compiler.measures import length
from einkern.compiler.passes import stored
from einkern.compiler.passes.blocks import Blocks
from einkern.compiler.passes.discards import Discards
from einkern.compiler.passes.families import Part
from einkern.ir import affine, build, control, traverse
from einkern.ir.dtypes import INT64, counting_to
from einkern.ir.nodes import Apply, Axis, Combiner, Expr, Extent, Load, Size, Stage, Tensor, in_order
from einkern.ir.ranges import Range

_WIDEST = 512  # a schedule takes a hull for no wider than this


def sweep_under_mask(blocks: Blocks, parts: Sequence[Part], discards: Discards) -> list[Tensor]:
    """If the leaves turn out not to be moderate, it runs again with every column."""
    column, end = blocks.grid.column, Axis("end", 2)
    columns, dtype = affine.index(column.extent), counting_to(affine.greatest(column.extent))
    gap = build.where(build.apply("eq", end, affine.index(0)), column, affine.combine([(columns, 1), (column, -1)], -1))
    gaps = build.where(discards.kept, build.cast(gap, dtype), build.cast(columns, dtype))
    gaps = build.cast(blocks.over_rows("minimum", gaps, [column], [end]), INT64)
    before, after = (build.clamp(traverse.substitute(gaps, {end: affine.index(n)}), 0, columns) for n in (0, 1))
    width = build.larger(affine.combine([(columns, 1), (before, -1), (after, -1)]), 0)

    def attempt(is_whole: Expr) -> tuple[list[Tensor], Expr]:
        low = blocks.size("low", build.where(is_whole, affine.index(0), before), affine.add(columns, 1))
        wide = build.where(is_whole, columns, affine.index(width))
        blocks.narrow(low, blocks.extent("width", wide, max(length(column) // 2, 2), column.extent))
        for part in parts:
            blocks.add(part)
        early, late = list[Expr](), list[Expr]()
        for (part, leaf), limit in discards.leaves.items():
            is_total = isinstance(leaf, Load) and leaf.tensor is part.tensor
            is_late = is_total or any(blocks.family.sources[part].get(load) for load in traverse.loads(leaf))
            stage = blocks.stages[part]
            value = Load(stage, stage.axes, False) if is_total else blocks.in_block(part, leaf) if is_late else leaf
            (late if is_late else early).append(is_moderate(value, limit))
        *totals, at_each = blocks.sweep([build.all_of(dict.fromkeys(late))])
        return totals, build.all_of([*dict.fromkeys(early), _all(build.load(at_each, [blocks.steps]))])

    return control.retried(attempt)


class RangeHull:
    """The hull of the ranges of a block's rows. `span` is in coordinates, and no read allows over `most` columns."""

    def __init__(self, blocks: Blocks, span: Range, most: Extent) -> None:
        self.blocks, self.span = blocks, span
        self.risked: set[Part] = set()  # the sums that a NaN outside the range would spoil
        start, count = traverse.guard_loads(span.start), traverse.guard_loads(span.steps)
        self.pays, low, width = self._measure(start, count, most) if blocks.grid.row else (build.TRUE, start, count)
        origin: Expr = span.start
        if span.start.axes or span.start.reads:
            blocks.sizes[origin := Size("low", INT64.limits, 0, 0)] = low
        elif blocks.grid.row:
            width = build.where(
                build.apply("lt", affine.index(0), width), affine.subtract(affine.add(low, width), origin), width
            )
        width = build.where(self.pays, width, affine.index(0))
        blocks.narrow(origin, blocks.extent("width", width, min(length(span.axis), _WIDEST), most))
        self._inside = self._within(blocks.placed(start), blocks.placed(count))

    def masked(self, part: Part, term: Expr) -> Expr:
        """A factor that rows or columns share stays outside the mask, so that the sum is still a contraction."""
        term = traverse.transform(term, lambda node, _: self._guarded(node) if isinstance(node, Load) else None)
        combiner, times = part.tensor.combiner, partial(build.apply, "mul")
        if not (part.spans and self.blocks.grid.row and combiner and combiner != "set"):
            return term
        may_risk = part in self.blocks.exits and combiner == "add" and term.dtype.is_float
        factors = _factors(term) if may_risk else [term]
        own = [factor for factor in factors if factor.axes >= {self.blocks.row, self.blocks.column}]
        shared = [factor for factor in factors if factor not in own]
        if not own or all(factor.axes <= own[0].axes for factor in shared):
            return build.where(self._inside, term, build.identity(combiner, term.dtype))
        self.risked.add(part)
        return reduce(times, shared, build.where(self._inside, reduce(times, own), build.const(0, term.dtype)))

    def _measure(self, start: Expr, count: Expr, most: Extent) -> tuple[Expr, Expr, Expr]:
        """Whether the hulls are near enough to the ranges; where each begins, and its width."""

        def over_rows(combiner: Combiner, value: Expr) -> Expr:
            is_used = build.apply("lt", affine.index(0), count)
            return self.blocks.over_rows(combiner, build.where(is_used, value, build.identity(combiner, INT64)))

        low, high = over_rows("minimum", start), over_rows("maximum", build.apply("add", start, count))
        width = build.where(build.apply("lt", low, high), build.apply("sub", high, low), affine.index(0))
        height = self.blocks.height if self.blocks.grid.row in start.axes | count.axes else 1
        waste = affine.combine([(width, height), (over_rows("add", count), -costs.SWEPT_WASTE)])
        wasted = Load(Stage((), in_order(waste.axes), "add", waste), (), False)
        fits = _all(build.inside([width], [affine.add(most, 1)]))
        return build.apply("and", build.apply("le", wasted, affine.index(0)), fits), low, width

    def _guarded(self, load: Load) -> Load:
        """A subscript that is in bounds in every range is so in their hull, unless it differs from row to row."""
        dims = [dim for dim, at in enumerate(load.subscripts) if at.axes >= {self.blocks.row, self.blocks.column}]
        inside = build.inside([load.subscripts[dim] for dim in dims], [load.tensor.shape[dim] for dim in dims])
        return Load(load.tensor, load.subscripts, load.guarded or inside is not build.TRUE)

    def _within(self, start: Expr, count: Expr) -> Expr:
        row, column = self.blocks.row, self.blocks.column
        first, dtype = affine.subtract(start, self.blocks.low), counting_to(column.bounds[1])
        first, last = (
            build.cast(build.clamp(end, 0, column.extent), dtype) for end in (first, affine.add(first, count))
        )
        first, last, at = stored(first, [row]), stored(last, [row]), build.cast(column, dtype)
        return build.apply("and", build.apply("le", first, at), build.apply("lt", at, last))


def has_no_nan(tensor: Tensor) -> Expr:
    axes = build.fresh_axes(tensor.shape)
    peak = Load(Stage((), axes, "maximum", build.load(tensor, axes)), (), False)
    return build.apply("eq", peak, peak)


def is_moderate(value: Expr, limit: float) -> Expr:
    """At all of its points. A NaN is not."""
    size, axes = build.apply("abs", value), in_order(value.axes)
    greatest = Load(Stage((), axes, "maximum", size), (), False) if axes else size
    return build.apply("le", greatest, build.const(limit, value.dtype))


def _all(test: Expr) -> Expr:
    return Load(Stage((), in_order(test.axes), "minimum", test), (), False) if test.axes else test


def _factors(term: Expr, depth: int = 4) -> list[Expr]:
    is_product = isinstance(term, Apply) and term.op == "mul" and depth
    return [factor for operand in term.operands for factor in _factors(operand, depth - 1)] if is_product else [term]
