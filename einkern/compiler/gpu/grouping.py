"""A contraction whose operand a subscript chooses, as a batch of dense ones over tiles of rows that choose alike.

    y[r, f] = sum(d) x[r, d] * w[ids[r], d, f]

The rows are sorted by their ids, and each id's are padded to whole tiles. Shapes alone bound how many those are.

    tiles[t, j, f] = sum(d) x[rows[t, j], d] * w[id[t], d, f]
"""

from einkern.compiler.measures import extent_of, volume
from einkern.compiler.passes import local_pass, stored
from einkern.compiler.passes.grouping import Choice, choice_in
from einkern.compiler.passes.segments import Sorted, sums_before
from einkern.ir import affine, build, ordering, traverse
from einkern.ir.nodes import Axis, Disjoint, Load, Node, Stage

_FEWEST_ROWS, _MOST_ROWS = 16, 64  # in a tile


@local_pass
def group_rows_in_tiles(node: Node) -> Node | None:
    if not (isinstance(node, Stage) and (choice := choice_in(node))):
        return None
    each = volume(choice.rows) // max(volume(choice.places), 1)
    height = _MOST_ROWS if each >= 2 * _MOST_ROWS else _FEWEST_ROWS
    return _grouped(node, choice, height) if each >= _FEWEST_ROWS else None


def _grouped(stage: Stage, choice: Choice, height: int) -> Stage:
    by_id, total = Sorted(choice.rows, choice.subscripts, choice.places), extent_of(choice.rows)
    group = Axis("group", by_id.counts.shape[0])  # the last has the rows whose subscripts are outside
    count, start = (Load(table, (group,), False) for table in (by_id.counts, by_id.starts))
    firsts = sums_before((), group, affine.floordiv(affine.add(build.clamp(count, 0, total), height - 1), height))
    tile = Axis("tile", build.smaller(affine.add(affine.quotient(total, height), group.extent), total))
    row = Axis("row", height)
    begun = ordering.bisect([tile], group.extent, lambda at: build.apply("le", Load(firsts, (at,), False), tile))
    own = stored(affine.add(begun, -1), [tile])
    first = Load(firsts, (group,), False)
    within = affine.combine([(tile, height), (first, -height), (row, 1)])
    found = build.where(
        build.apply("lt", within, count), build.load(by_id.order, [affine.add(start, within)], True), affine.index(-1)
    )
    source = stored(traverse.substitute(found, {group: own}), [tile, row])

    body = traverse.substitute(
        choice.fixed(stage.body, own), build.unravel(build.clamp(source, 0, affine.add(total, -1)), choice.rows)
    )
    others = [axis for axis in stage.axes if axis not in choice.rows]
    tiles = stage.with_loops((tile, row, *others), stage.over, body)
    slot = affine.combine([(tile, height), (row, 1)])
    slots = Disjoint(build.fresh_axes([total]), affine.index(0), (tile, row), (source,), "set", slot)
    home = Load(slots, (build.ravel(choice.rows, choice.rows),), False)
    return build.elementwise(stage.axes, Load(tiles, (*build.divide(home, height), *others), False))
