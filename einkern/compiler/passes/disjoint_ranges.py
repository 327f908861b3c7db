"""A scatter over ranges that follow one another, as the rows of a sparse matrix do, as one over their positions.

    scatter(n, t in range n) [ids[a[n] + t]] += v[n]    becomes    scatter(e) [ids[e]] += v[owner[e]]

That has as many points as shapes say, and so can be sorted, or may be no scatter at all.
"""

from collections.abc import Container, Sequence

from einkern.compiler import costs
from einkern.compiler.measures import distinct_axes, elements, known, length, volume
from einkern.compiler.nests import loops_within
from einkern.compiler.passes import local_pass, needs
from einkern.ir import affine, build, control, ranges, traverse
from einkern.ir.dtypes import INT64
from einkern.ir.nodes import Apply, Axis, Disjoint, Expr, Extent, Load, Node, Scatter, Stage, Tensor, Within, in_order

_SHORT = 16  # ranges no longer than this may follow one another, however short their axis


def over_positions(scatter: Scatter) -> tuple[Expr, Scatter] | None:
    """Whether the ranges do follow one another, and what the scatter is if so. None if that is unlikely."""
    spans, term = ranges.unwrap(scatter.body)
    reads = [*traverse.loads(term, *scatter.subscripts), Load(scatter, scatter.subscripts, False)]
    if len(spans) != 1 or not (found := pieces_of(spans[0], reads, distinct_axes(scatter))):
        return None
    span, (row, batch, size) = spans[0], found
    position = affine.add(span.start, span.axis)
    stop = affine.add(span.start, span.steps)
    following = traverse.guard_loads(traverse.substitute(span.start, {row: affine.add(row, 1)}))
    limit = build.where(build.apply("lt", affine.add(row, 1), affine.index(row.extent)), following, affine.index(size))
    in_turn = build.all_of([build.inside([span.start], [affine.add(size, 1)]), build.apply("le", stop, limit)])
    works = Load(Stage((), (*batch, row), "minimum", in_turn), (), False)
    at, checked = Axis(span.axis.name, size), span.only_if(works)
    owners = Disjoint(
        (*batch, at),
        affine.index(-1),
        (*batch, row, span.axis),
        (*batch, position),
        "set",
        ranges.within([checked], row),
    )
    owner = Load(owners, owners.axes, False)
    is_owned = build.apply("le", affine.index(0), owner)

    def moved(value: Expr) -> Expr:
        value = traverse.substitute(value, {span.axis: affine.subtract(at, span.start)})
        return traverse.guard_loads(
            traverse.substitute(value, {row: build.clamp(owner, 0, affine.add(row.extent, -1))})
        )

    subscripts, body = list(map(moved, scatter.subscripts)), moved(term)
    if (gathered := next((dim for dim, subscript in enumerate(subscripts) if subscript.reads), None)) is None:
        body = build.where(is_owned, body, build.const(0, body.dtype))
    else:
        subscripts[gathered] = build.where(is_owned, subscripts[gathered], affine.index(-1))
    over = tuple(at if axis is span.axis else axis for axis in scatter.over if axis is not row)
    return works, Scatter(scatter.axes, scatter.initial, over, tuple(subscripts), "add", body)


@needs(Within)
@local_pass
def check_whole_axes(node: Node) -> Node | None:
    """A maximum over all the ranges that cut up an axis is mostly a check that finds nothing. One pass over the whole
    axis shows that, with no loop for each short range."""
    if not (isinstance(node, Stage) and node.combiner == "maximum" and not node.axes and not node.dtype.is_float):
        return None
    spans, term = ranges.unwrap(node.body)
    if (
        len(spans) != 1
        or volume(node.over) < costs.TASK_POINTS
        or not (found := pieces_of(spans[0], traverse.loads(term), ()))
    ):
        return None
    span, (row, _, size) = spans[0], found
    at = Axis(span.axis.name, size)
    nothing = build.identity("maximum", node.dtype)
    is_check = isinstance(term, Apply) and term.op == "where" and term.args[1] is nothing
    holds = term.operands[0] if is_check else build.apply("eq", term, nothing)
    holds = traverse.substitute(holds, {span.axis: affine.subtract(at, span.start)})
    if row in holds.axes or loops_within([holds]):
        return None
    failures = build.cast(build.apply("not", traverse.guard_loads(holds)), INT64)  # a sum is the cheapest to vectorise
    works = build.apply("eq", Load(Stage((), in_order(holds.axes), "add", failures), (), False), affine.index(0))

    def by_range(true: Expr) -> list[Tensor]:
        return [
            Stage(
                (),
                node.over,
                "maximum",
                ranges.within([span.only_if(true)], term),
            )
        ]

    return control.unless(works, [build.elementwise((), nothing)], by_range)[0]


def pieces_of(
    span: ranges.Range, reads: Sequence[Load], apart: Container[Axis]
) -> tuple[Axis, tuple[Axis, ...], Extent] | None:
    """If the ranges seem to cut up an axis of one of `reads`: the row that they follow, the others, and its size."""
    position = affine.add(span.start, span.axis)
    read = next((load for load in reads if position in load.subscripts and not load.guarded), None)
    row = max((axis for axis in in_order(span.start.axes) if axis not in apart), key=length, default=None)
    if read is None or row is None or not span.start.reads:
        return None
    size, batch = read.tensor.shape[read.subscripts.index(position)], in_order(span.rows - {row})
    is_short = length(span.axis) <= max(_SHORT, 2 * known(size) // length(row))
    return (row, batch, size) if is_short and volume(batch) * known(size) <= elements(read.tensor) else None
