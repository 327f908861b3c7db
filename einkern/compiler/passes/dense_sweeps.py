"""Sweeps a reduction that is much larger than all that goes into it and comes of it, such as attention's scores."""

import itertools
from collections.abc import Hashable
from dataclasses import replace

from einkern.compiler import costs
from einkern.compiler.measures import elements, is_static, length, volume
from einkern.compiler.passes.blocks import Blocks, height_for
from einkern.compiler.passes.discards import find_discards
from einkern.compiler.passes.families import Family, Grid, Part
from einkern.compiler.passes.hulls import sweep_under_mask
from einkern.compiler.passes.index_sets import split_index_sets
from einkern.compiler.passes.sweeps import Replacements, SweptGraph, finished, sweep_each
from einkern.ir import affine, traverse
from einkern.ir.nodes import Axis, Program, Stage


def sweep_large_reductions(program: Program) -> Program:
    """If a huge one is left, slices may be in the way, as of shifted logits. It then tries again with those cut."""

    def attempt(program: Program) -> tuple[Program, list[int]]:
        swept, left = sweep_each(program, is_large, _sweep_dense)
        return swept, [elements(stage) for stage in left if is_large(stage, costs.SPLIT_GROWTH)]

    swept, left = attempt(program)
    large = max(left, default=0) // 2
    if left and (results := split_index_sets(program.results, large)) != program.results:
        other, still_left = attempt(replace(program, results=results))
        return other if sum(n >= large for n in still_left) < sum(n >= large for n in left) else swept
    return swept


def is_large(stage: Stage, times: float = 1) -> bool:
    """Whether it outgrows the cache, and all that it is made from."""
    if elements(stage) < costs.SWEPT_ELEMENTS or sum(axis.extent != 1 for axis in stage.axes) < 2:
        return False
    read = sum(volume(load.axes) for load in traverse.loads(stage.body))
    return elements(stage) >= times * costs.SWEPT_GROWTH * read


def _sweep_dense(anchor: Stage, graph: SweptGraph, left_alone: set[Hashable]) -> Replacements | None:
    if not (family := dense_family(anchor, graph)):
        return None
    is_by_rows = all(part.tensor in family.statistics for part in family.binders)  # which ordinary fusion can do too
    if is_by_rows and not is_static(*anchor.axes) and graph.shapes[anchor.shape] >= costs.FUSED_LAYERS:
        return {}
    parts, exits = graph.last_sweep(family, family.binders)
    discards = find_discards(family, parts)
    row, column = family.grid.row, family.grid.column
    if not row or not outgrows_its_data(family, is_masked=bool(discards)):
        return {}
    if is_by_rows and not discards and affine.greatest(column.extent) <= costs.FUSED_COLUMNS:
        return {}
    blocks = Blocks(family, exits, height_for(row, column, volume(anchor.over)))
    if discards:
        totals = sweep_under_mask(blocks, parts, discards)
    else:
        for part in parts:
            blocks.add(part)
        totals = blocks.sweep()
    left_alone.update((blocks.row, blocks.column))
    return finished(exits, totals)


def outgrows_its_data(family: Family, is_masked: bool) -> bool:
    """Whether the anchor is large beside all that goes into its family and comes of it."""
    every = family.parts(family.binders)
    outside = {load.tensor for part in every for load, source in family.sources[part].items() if not source}
    data = sum(map(elements, outside | {part.tensor for part in family.binders}))
    return elements(family.anchor.tensor) >= data * (costs.MASKED_GROWTH if is_masked else costs.SWEPT_GROWTH)


def dense_family(anchor: Stage, graph: SweptGraph) -> Family | None:
    """Either of two long axes is the row. No operand has both, or else it would be as large as a slice.

    If some reader mixes the values of another axis, such as the heads, a block holds all of those.
    """
    new = {axis: Axis(axis.name, axis.extent) for axis in anchor.axes if axis.extent != 1}
    loads = traverse.loads(anchor.body)
    pairs = [pair for pair in itertools.combinations(new, 2) if not any(x.axes >= set(pair) for x in loads)]
    if not pairs or volume(pair := max(pairs, key=volume)) < costs.SWEPT_POINTS:
        return None
    others = [axis for axis in new if axis not in pair]
    for count in reversed(range(len(others) + 1)):
        cut = [axis for axis in anchor.axes if axis not in others[count:]]
        part = Part(anchor, tuple((axis, new.get(axis, affine.index(0))) for axis in cut))
        batch = tuple(new[axis] for axis in others[:count])
        families = [
            Family([part], Grid(batch, new[row], new[column]), graph)
            for row, column in itertools.permutations(pair)
            if length(row) >= 2 * costs.FEWEST_SWEPT_ROWS
        ]
        if closed := [family for family in families if _is_closed(family, graph)]:
            best = min(closed, key=lambda family: max(family.levels[part] for part in family.binders))
            return wider if (wider := best.widened()) and _is_closed(wider, graph) else best
    return None


def _is_closed(family: Family, graph: SweptGraph) -> bool:
    """Whether nothing would still need a tensor about as large as the anchor."""
    anchor, binders = family.anchor.tensor, [part.tensor for part in family.binders]
    if family.strays or not binders or not family.pairs.isdisjoint(graph.results):
        return False
    if any(part.spans for part in family.parts(family.binders)):
        return False
    return all(2 * elements(each) <= elements(anchor) and graph.loops[each] == graph.loops[anchor] for each in binders)
