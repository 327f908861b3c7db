"""A contraction whose operand a subscript chooses, as dense contractions over the rows that choose alike.

    y[r, f] = sum(d) x[r, d] * w[ids[r], d, f]

becomes, for each id g, whose rows are order[lo : lo + n]:

    y[order[lo + j], f] = sum(d) x[order[lo + j], d] * w[g, d, f]
"""

from typing import NamedTuple

from einkern.compiler import costs
from einkern.compiler.measures import extent_of, known, volume
from einkern.compiler.passes import local_pass
from einkern.compiler.passes.segments import Sorted
from einkern.ir import affine, build, control, traverse
from einkern.ir.nodes import Axis, Expr, Load, Node, Scatter, Size, Stage, Tiled, Within


class Choice(NamedTuple):
    """The dimensions of `load` that are chosen by data, which depends on `rows`. They have the extents of `places`."""

    load: Load
    dims: list[int]
    rows: list[Axis]
    places: tuple[Axis, ...]

    @property
    def subscripts(self) -> list[Expr]:
        return [self.load.subscripts[dim] for dim in self.dims]

    def fixed(self, body: Expr, group: Expr) -> Expr:
        """`body`, for the rows that all choose the place with this number, or one that is outside."""
        subscripts, chosen = list(self.load.subscripts), build.unravel(group, self.places)
        for dim, place in zip(self.dims, self.places, strict=True):
            subscripts[dim] = chosen[place]
        return traverse.replace(body, {self.load: build.load(self.load.tensor, subscripts, True)})


@local_pass
def group_rows(node: Node) -> Node | None:
    return _grouped(node, choice) if isinstance(node, Stage) and (choice := choice_in(node)) else None


def choice_in(stage: Stage) -> Choice | None:
    """If enough rows choose alike."""
    for load in () if not stage.over or isinstance(stage.body, Within | Tiled) else traverse.loads(stage.body):
        dims = [dim for dim, at in enumerate(load.subscripts) if at.reads and at.axes]
        chosen = frozenset[Axis]().union(*(load.subscripts[dim].axes for dim in dims))
        is_shared = all(chosen.isdisjoint(at.axes) for dim, at in enumerate(load.subscripts) if dim not in dims)
        if not (dims and is_shared and chosen < set(stage.axes) and not load.axes.isdisjoint(stage.over)):
            continue
        places = build.fresh_axes(load.tensor.shape[dim] for dim in dims)
        rows = volume(chosen) // max(volume(places), 1)
        if rows >= costs.GROUPED_ROWS and rows * volume(load.axes - chosen) >= costs.SWEPT_POINTS:
            return Choice(load, dims, [axis for axis in stage.axes if axis in chosen], places)
    return None


def _grouped(stage: Stage, choice: Choice) -> Stage:
    rows, places = choice.rows, choice.places
    by_id = Sorted(rows, choice.subscripts, places)
    total, ids = extent_of(rows), extent_of(places)
    most = affine.greatest(total)
    low, group = Size("low", (0, most)), Size("group", (0, affine.greatest(ids)))
    width = Size("rows", (0, most), known(total) // known(ids), total)
    row, others = Axis("row", width), [axis for axis in stage.axes if axis not in rows]
    body = choice.fixed(stage.body, group)  # the last group has the rows whose subscripts are outside
    block = stage.with_loops((row, *others), stage.over, by_id.at(body, affine.add(low, row)))
    axes = build.fresh_axes((total, *(axis.extent for axis in others)))
    home = Load(by_id.order, (affine.add(low, row),), False)
    write = Scatter(
        axes, build.const(0, stage.dtype), block.axes, (home, *others), "set", build.load(block, block.axes)
    )
    step = Axis("group", affine.extent(affine.add(ids, 1)))
    sizes = {group: step, low: build.load(by_id.starts, [step]), width: build.load(by_id.counts, [step])}
    (result,) = control.sweep(step, sizes, [write], chain=step.extent)
    return build.elementwise(stage.axes, build.load(result, (build.ravel(rows, rows), *others)))
