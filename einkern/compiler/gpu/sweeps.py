"""Makes each reader of a large contraction, such as the scores of attention, compute it again in tiles.

The CPU's rule finds the family (`passes/families.py`), and what a mask discards (`passes/discards.py`). But a GPU has
no room for whole rows beside its processors, so each statistic takes a pass of its own. No term is rescaled, and a
recomputed value has the same bits in every reader.

    s[i, j] = sum(d) q[i, d] * k[j, d]
    m[i] = max(j) s[i, j]                    becomes    m[i] = max(j, in tiles) sum(d; q[i, d] * k[j, d])

A family that tiles cannot take is swept as on a CPU if it is huge, with blocks of rows that fill the whole GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache

from einkern.compiler.gpu.chains import SIDE, Link
from einkern.compiler.gpu.emitter import PROCESSORS
from einkern.compiler.gpu.memory import power_of_two
from einkern.compiler.measures import ceil_div, elements, known, length, volume
from einkern.compiler.passes.blocks import Blocks
from einkern.compiler.passes.dense_sweeps import dense_family, is_large, outgrows_its_data
from einkern.compiler.passes.discards import find_discards
from einkern.compiler.passes.families import Family, Part
from einkern.compiler.passes.hulls import is_moderate
from einkern.compiler.passes.inlining import pin_rounding
from einkern.compiler.passes.sweeps import Replacements, SweptGraph, finished, sweep_each
from einkern.ir import affine, build, traverse
from einkern.ir.dtypes import INT64, counting_to
from einkern.ir.nodes import Axis, Expr, Load, Program, Recomputed, Stage, Tensor, Tiled, in_order

Hull = Callable[[Axis], tuple[Expr, Expr]]  # for a tile of the kept axis, the tiles of the other that count

_HUGE, _BLOCK = 1 << 27, 1 << 24  # elements that are worth the launches of a loop; and those of one step
_FEWEST_TILES = 8  # in a part of a sum that is cut up to make more blocks


def recompute_in_tiles(program: Program) -> Program:
    return sweep_each(program, is_large, _recompute)[0]


def sweep_huge_reductions(program: Program) -> Program:
    return sweep_each(program, lambda stage: is_large(stage) and elements(stage) >= _HUGE, _in_blocks)[0]


def in_tiles(stage: Stage, kept: Axis, summed: Axis, hull: Hull | None = None) -> Stage | None:
    """`stage`, if it can be part of a chain. Any other axis that it combines is left for a second pass."""
    assert stage.combiner
    tile, tiles = Axis("tile", affine.pieces(kept.extent, SIDE)), affine.pieces(summed.extent, SIDE)
    low, high = hull(tile) if hull else (affine.index(0), affine.index(tiles))
    later = [axis for axis in stage.over if axis is not summed]
    scores = [node.axes for node in traverse.subexpressions(stage.body) if isinstance(node, Recomputed)]
    if not all(axes >= {kept, summed} for axes in scores):
        return None
    fixed = low.axes.union(high.axes, *scores) - {kept}
    batch = [axis for axis in (*later, *stage.axes) if axis in fixed]
    blocks = volume((*batch, tile))
    if blocks < PROCESSORS and (parts := min(ceil_div(2 * PROCESSORS, blocks), known(tiles) // _FEWEST_TILES)) > 1:
        later.insert(0, part := Axis("part", parts))
        batch.insert(0, part)
        start = affine.multiply(part, size := affine.pieces(tiles, parts))
        low, high = build.apply("maximum", low, start), build.apply("minimum", high, affine.add(start, size))
    body = Tiled(kept, summed, low, high, stage.body, tuple(batch), tile)
    tiled = stage.with_loops((*later, *stage.axes), (summed,), body)
    if not Link.of(tiled.axes, stage.combiner, body, stage.precision):
        return None
    return Stage(stage.axes, tuple(later), stage.combiner, Load(tiled, tiled.axes, False)) if later else tiled


def _recompute(anchor: Stage, graph: SweptGraph, _: object) -> Replacements | None:
    """All of a family's readers or none, since tensor cores do not add as a plain loop does."""
    if isinstance(anchor.body, Tiled) or not (family := dense_family(anchor, graph)):
        return None
    rewriter = _Rewriter(family)
    found = {part.tensor: rewriter.without_pairs(part) for part in family.binders}
    is_worthwhile = all(found.values()) and outgrows_its_data(family, rewriter.is_masked)
    return {old: new for old, new in found.items() if new} if is_worthwhile else {}


def _in_blocks(anchor: Stage, graph: SweptGraph, left_alone: set[Hashable]) -> Replacements | None:
    if isinstance(anchor.body, Tiled) or not (family := dense_family(anchor, graph)):
        return None
    row, column = family.grid.row, family.grid.column
    if not row or volume((row, column)) < _BLOCK // 4 or not outgrows_its_data(family, is_masked=False):
        return {}
    # With as many rows as a pair has terms, a block is as large as the operand that it reads again.
    height = min(power_of_two(max(_BLOCK // length(column), volume(anchor.over) // 2)), length(row))
    parts, exits = graph.last_sweep(family, family.binders)
    blocks = Blocks(family, exits, height, for_cache=False)
    for part in parts:
        blocks.add(part)
    left_alone.update((blocks.row, blocks.column))
    return finished(exits, blocks.sweep())


class _Rewriter:
    def __init__(self, family: Family) -> None:
        self.family, self.grid, self.is_masked = family, family.grid, False
        self._value, self._extent = cache(self._value_of), cache(self._extent_of)
        self._sound = cache(is_moderate)

    def without_pairs(self, part: Part) -> Tensor | None:
        stage, roles = part.tensor, {role: axis for axis, role in part.roles}
        row, column = (roles.get(axis) for axis in (self.grid.row, self.grid.column) if axis)
        if not isinstance(stage, Stage) or not (body := self._inlined(stage.body, column)):
            return None
        stage = stage.with_loops(stage.axes, stage.over, body)
        if not any(isinstance(node, Recomputed) for node in traverse.subexpressions(body)):
            return stage
        if not (row and column and (row in stage.over or column in stage.over)):
            return None
        kept, summed = (row, column) if column in stage.over else (column, row)
        return in_tiles(stage, kept, summed, self._hull(part, kept, summed))

    def _inlined(self, root: Expr, column: Axis | None) -> Expr | None:
        """With the pairs computed in place. One that is read at a single column of each row is picked out of all."""
        failed = False

        def rule(node: Expr, _: Expr) -> Expr | None:
            nonlocal failed
            if not (isinstance(node, Load) and node.tensor in self.family.pairs and isinstance(node.tensor, Stage)):
                return None
            pair, values = node.tensor, dict(zip(node.tensor.axes, node.subscripts, strict=True))
            if not pair.over:
                body = self._inlined(traverse.substitute(pin_rounding(pair.body), values), column)
                inside = build.inside(node.subscripts, pair.shape)
                found = body and (traverse.zero_outside(inside, body) if node.guarded else body)
            elif column in node.subscripts and not node.guarded:
                found = (value := self._value(pair)) and traverse.substitute(value, values)
            else:
                found = self._picked(pair, node)
            failed |= not found
            return found

        result = traverse.transform(root, rule)
        return None if failed else result

    def _value_of(self, pair: Stage) -> Recomputed | None:
        assert pair.combiner
        if any(load.tensor in self.family.pairs for load in traverse.loads(pair.body)):
            return None
        own = {axis: Axis(axis.name, axis.extent) for axis in pair.over}  # a reader may use the old ones
        return Recomputed(tuple(own.values()), pair.combiner, traverse.substitute(pair.body, own), None, pair.precision)

    def _picked(self, pair: Stage, load: Load) -> Expr | None:
        places, value = self.family.homes[pair].places, self._value(pair)
        if not value or self.grid.row not in places or self.grid.column not in places:
            return None
        row, column = (pair.axes[places.index(axis)] for axis in (self.grid.row, self.grid.column) if axis)
        given = dict(zip(pair.axes, load.subscripts, strict=True))
        others = {at: axis for axis, at in given.items() if axis is not column and isinstance(at, Axis)}
        if not given[column].axes <= others.keys() or row not in others.values():
            return None
        wanted = traverse.substitute(given[column], {at: axis for at, axis in others.items() if isinstance(at, Axis)})
        term = build.where(build.apply("eq", column, wanted), value, build.const(0, value.dtype))
        axes = tuple(axis for axis in pair.axes if axis is not column)
        picks = None if value.dtype.kind == "bool" else in_tiles(Stage(axes, (column,), "add", term), row, column)
        return build.load(picks, [given[axis] for axis in axes], load.guarded) if picks else None

    def _hull(self, part: Part, kept: Axis, summed: Axis) -> Hull | None:
        """Of what a mask keeps, provided that the values turn out moderate. They must be known before this pass."""
        family, roles = self.family, dict(part.roles)
        if not (discards := find_discards(family, family.parts([part]), [part])):
            return None
        reads = {load.tensor for _, leaf in discards.leaves for load in traverse.loads(leaf)}
        if part.tensor in reads or not family.pairs.isdisjoint(reads):
            return None
        self.is_masked = True
        is_sound = build.all_of(dict.fromkeys(self._sound(leaf, limit) for (_, leaf), limit in discards.leaves.items()))
        known_here = {role: axis for axis, role in part.roles if role in self.grid.batch}
        batch = tuple(axis for axis in self.grid.batch if axis in discards.kept.axes and axis in known_here)
        table = self._extent(discards.kept, batch, roles[kept], roles[summed])

        def hull(tile: Axis) -> tuple[Expr, Expr]:
            rows = [known_here[axis] for axis in batch]
            low, after = (build.cast(Load(table, (*rows, tile, affine.index(n)), False), INT64) for n in (0, 1))
            tiles = affine.index(affine.pieces(summed.extent, SIDE))
            return build.where(is_sound, low, affine.index(0)), build.where(
                is_sound, affine.subtract(tiles, after), tiles
            )

        return hull

    def _extent_of(self, mask: Expr, batch: Sequence[Axis], kept: Axis, summed: Axis) -> Stage:
        """For each tile along `kept`, how many along `summed` lie before all that `mask` keeps, and how many after."""
        tile, member, end = Axis("tile", affine.pieces(kept.extent, SIDE)), Axis("member", SIDE), Axis("end", 2)
        tiles, own = affine.index(affine.pieces(summed.extent, SIDE)), affine.floordiv(summed, SIDE)
        gap = build.where(build.apply("eq", end, affine.index(0)), own, affine.combine([(tiles, 1), (own, -1)], -1))
        is_kept = traverse.substitute(mask, {kept: build.in_piece(tile, member, kept.extent)})
        dtype = counting_to(affine.greatest(tiles))
        body = build.where(is_kept, build.cast(gap, dtype), build.cast(tiles, dtype))
        axes = (*batch, tile, end)
        return Stage(axes, in_order(body.axes.difference(axes)), "minimum", body)
