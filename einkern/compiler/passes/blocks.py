"""Writes a family as a loop over blocks of rows. For the rows from `first` on, and the columns from `low` on:

s[r < height, c < width] = sum(d) q[h, first + r, d] * k[h, low + c, d]
m[h, first + r] = max(c) s[r, c]
g[h, low + c, d] += sum(r) s[r, c] * q[h, first + r, d]
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from einkern.compiler import costs
from einkern.compiler.measures import LONGEST_SUM, elements, has_reuse, known, length
from einkern.compiler.passes import stored
from einkern.compiler.passes.families import Family, Part
from einkern.compiler.passes.split_reductions import in_chunks
from einkern.ir import affine, build, control, ranges, traverse
from einkern.ir.dtypes import FLOAT32, FLOAT64
from einkern.ir.nodes import Apply, Axis, Combiner, Expr, Extent, Load, Scatter, Size, Stage, Tensor

# Additions to a float32 total, beyond which it is kept in float64. For a large total, that is dear.
_LONGEST_CHAIN, _LARGE = 1 << 14, 1 << 12

Masking = Callable[[Part, Expr], Expr]


class Blocks:
    """`exits` are the parts that are needed after the loop. Until `narrow` is called, a block has every column."""

    def __init__(self, family: Family, exits: Sequence[Part], height: int, for_cache: bool = True) -> None:
        self._for_cache = for_cache
        self.family, self.grid, self.exits, self.height = family, family.grid, exits, height
        row, column = self.grid.row, self.grid.column
        self.block = Axis("block", affine.pieces(row.extent, height) if row else 1)
        self._order_steps()
        self.sizes: dict[Size, Expr] = {}
        self.values: dict[Axis, Expr] = {axis: self.size(axis.name, axis, axis.extent) for axis in self.grid.batch}
        first = affine.multiply(self.block, height)
        rows: Extent = height
        if row and affine.mod(affine.index(row.extent), height) is not affine.index(0):
            rows = self.extent("rows", build.smaller(affine.subtract(row.extent, first), height), height, height)
        self.row, self.column = Axis(row.name if row else "row", rows), Axis(column.name, column.extent)
        if row:
            self.values[row] = affine.combine(
                [(self.size("block", self.block, self.block.extent), height), (self.row, 1)]
            )
        self.low: Expr = affine.index(0)
        self.stages: dict[Part, Stage] = {}
        self._factors: dict[Expr, Expr] = {}

    def size(self, name: str, value: Expr, below: Extent) -> Size:
        """`value`, which depends on the batch and on `block` alone, as a symbol within the loop."""
        size = Size(name, (0, max(affine.greatest(below) - 1, 0)), 0, below)
        self.sizes[size] = value
        return size

    def extent(self, name: str, value: Extent, typical: int, most: Extent) -> Size:
        size = Size(name, (0, affine.greatest(most)), typical, most)
        self.sizes[size] = affine.index(value)
        return size

    def narrow(self, low: Expr, width: Extent) -> None:
        self.low, self.column = low, Axis(self.column.name, width)

    def over_rows(self, combiner: Combiner, value: Expr, over: Sequence[Axis] = (), kept: Sequence[Axis] = ()) -> Expr:
        """`value` combined over the rows of `block`, and `over`, before the loop."""
        row, within = self.grid.row, Axis("row", self.height)
        if row and row in value.axes:
            at = build.in_piece(self.block, within, row.extent)
            value, over = traverse.substitute(value, {row: at}), (*over, within)
        axes = tuple(axis for axis in (*self.grid.batch, self.block, *kept) if axis in value.axes)
        return Load(Stage(axes, tuple(over), combiner, value), axes, False)

    def placed(self, value: Expr) -> Expr:
        """From coordinates to the axes of a block."""
        return traverse.substitute(value, self.values | {self.grid.column: affine.add(self.low, self.column)})

    def add(self, part: Part, masking: Masking = lambda _, term: term) -> None:
        """Makes the block of a part whose sources have theirs."""
        tensor, roles, terms = part.tensor, dict(part.roles), part.terms
        *places, term = (self.in_block(part, root) for root in (*part.places, terms[-1]))
        own = tensor.over if isinstance(tensor, Scatter) else (*tensor.axes, *tensor.over)
        used = frozenset[Axis]().union(*(self.placed(role).axes for role in roles.values()))
        axes = [*(axis for axis in (self.row, self.column) if axis in used), *(a for a in own if a not in roles)]
        kept = tuple(axis for axis in axes if any(axis in at.axes for at in places))
        over = tuple(axis for axis in axes if axis not in kept)
        precision = tensor.precision if isinstance(tensor, Stage) else "highest"
        self.stages[part] = self._shared(
            Stage(kept, over, _combiner(part) if over else None, masking(part, term), precision)
        )

    def in_block(self, part: Part, root: Expr) -> Expr:
        """An expression of `part`, in coordinates, as it is computed in the loop."""

        def rule(node: Expr, original: Expr) -> Expr | None:
            source = self.family.sources[part].get(original) if isinstance(original, Load) else None
            return self._read(source, node) if source and isinstance(node, Load) else None

        return self.placed(traverse.transform(root, rule))

    def sweep(self, more: Sequence[Expr] = ()) -> list[Tensor]:
        """The total of each exit, without a scatter's initial value. Then each of `more`, at each step."""
        writes = [self._write(part) for part in self.exits]
        if more:
            step = [self.size("step", self.steps, self.steps.extent)]
            writes += [_setting([self.steps.extent], (), step, value) for value in more]
        sizes = {size: traverse.substitute(value, self._digits) for size, value in self.sizes.items()}
        return control.sweep(self.steps, sizes, writes, self.chain)

    def _shared(self, stage: Stage) -> Stage:
        """Contractions share the blocks that they multiply by. The columns go in pieces that stay in cache."""
        kept, over, term = stage.axes, stage.over, stage.body
        if over and has_reuse(term, kept + over) and isinstance(term, Apply):
            pair = self.row, self.column
            factors = [stored(x, pair) if x.axes == set(pair) and not isinstance(x, Load) else x for x in term.args]
            term = traverse.with_operands(term, list(map(self._factors.setdefault, term.args, factors)))
        stage = stage.with_loops(kept, over, term)
        is_long = over == (self.column,) and length(self.column) >= 2 * costs.SWEPT_COLUMNS
        is_dense = not ranges.is_ragged(self.family.anchor.tensor)  # ranges are mostly short
        return (
            in_chunks(stage, [self.column], costs.SWEPT_COLUMNS) if self._for_cache and is_long and is_dense else stage
        )

    def _read(self, source: Part, load: Load) -> Expr:
        stage, subscripts, guarded = self.stages[source], list[Expr](), load.guarded
        given = dict(zip(source.places, load.subscripts, strict=True))
        for axis in stage.axes:
            at = given.get(self.grid.column if axis is self.column else axis, self.grid.column)
            if at is self.grid.column and axis in (self.row, self.column):
                subscripts.append(axis)
            elif axis is self.column:
                subscripts.append(affine.subtract(at, self.low))
                guarded |= axis.extent != self.grid.column.extent
            else:
                subscripts.append(at)
        return build.load(stage, subscripts, guarded)

    def _write(self, part: Part) -> Scatter:
        stage, places = self.stages[part], [self.in_block(part, at) for at in part.places]
        value: Expr = Load(stage, stage.axes, False)
        if isinstance(part.tensor, Stage) and len(self.family.keeps(part)) == len(self.grid.outer):
            return _setting(part.tensor.shape, stage.axes, places, value)
        longest = _LONGEST_CHAIN if elements(part.tensor) >= _LARGE else LONGEST_SUM
        if (_combiner(part), value.dtype) == ("add", FLOAT32) and affine.greatest(self.chain) > longest:
            value = build.cast(value, FLOAT64)
        return build.scatter(part.tensor.shape, stage.axes, places, value, _combiner(part))

    def _order_steps(self) -> None:
        """The coordinates along which the exits lie apart come first, so that the others make up the chains."""
        apart: list[Axis] = []
        together: list[Axis] = []
        values: dict[Axis, tuple[Axis, ...]] = {}
        for coordinate in self.grid.outer:
            axis = self.block if coordinate is self.grid.row else coordinate
            run = math.lcm(*(self._run(part, coordinate) for part in self.exits))
            outer, inner = (affine.quotient(axis.extent, run), run) if run else (1, axis.extent)
            values[axis] = Axis("apart", outer), Axis("together", inner)
            apart.append(values[axis][0])
            together.append(values[axis][1])
        self.chain = affine.product(*(axis.extent for axis in together))
        self.steps = Axis("step", affine.product(self.chain, *(axis.extent for axis in apart)))
        digits = build.unravel(self.steps, [axis for axis in (*apart, *together) if axis.extent != 1])
        self._digits: dict[Axis, Expr] = {self.block: affine.index(0)}
        for axis, pair in values.items():
            self._digits[axis] = build.ravel([digits.get(digit, affine.index(0)) for digit in pair], pair)

    def _run(self, part: Part, coordinate: Axis) -> int:
        """How many neighbouring values of a coordinate give to the same elements; 0 if any may."""
        if coordinate in self.family.keeps(part):
            return 1
        for division in filter(None, map(affine.as_division, part.places)):
            op, dividend, divisor = division
            if (op, dividend) == ("floordiv", coordinate) and coordinate in self.grid.batch:
                return divisor if affine.common_factor(coordinate.extent) % divisor == 0 else 0
        return 0


def height_for(row: Axis, column: Axis, depth: int) -> int:
    """The rows in a block. With as many as a pair has terms, it is as large as the operand that each block reads again.

    A height that leaves no rows over is best.
    """
    fewest, wanted = costs.FEWEST_SWEPT_ROWS, max(depth, min(costs.SWEPT_BLOCK // length(column), costs.SWEPT_ROWS))
    most = min(wanted, costs.MOST_SWEPT_ROWS, length(row) + fewest - 1)
    heights = range(max(most // fewest, 1) * fewest, max(most // 2 - 1, 0), -fewest)
    return next((height for height in heights if known(row.extent) % height == 0), heights[0])


def _combiner(part: Part) -> Combiner:
    assert part.tensor.combiner and part.tensor.combiner != "set"
    return part.tensor.combiner


def _setting(shape: Sequence[Extent], over: Sequence[Axis], places: Sequence[Expr], value: Expr) -> Scatter:
    return Scatter(build.fresh_axes(shape), build.const(0, value.dtype), tuple(over), tuple(places), "set", value)
