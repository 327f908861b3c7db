"""A scatter over ranges that follow one another, as the rows of a sparse matrix do, as one over their positions.

    scatter(n, t in range n) [ids[a[n] + t]] += v[n]    becomes    scatter(e) [ids[e]] += v[owner[e]]

That has as many points as shapes say, and so can be sorted, or may be no scatter at all.
"""

from einkern.compiler.measures import distinct_axes, elements, known, length, volume
from einkern.ir import affine, build, ranges, traverse
from einkern.ir.nodes import Axis, Expr, Load, Scatter, Stage, in_order

_SHORT = 16  # ranges no longer than this may follow one another, however short their axis


def over_positions(scatter: Scatter) -> tuple[Expr, Scatter] | None:
    """Whether the ranges do follow one another, and what the scatter is if so. None if that is unlikely."""
    spans, term = ranges.unwrap(scatter.body)
    if len(spans) != 1 or not spans[0].start.reads:
        return None
    span, position = spans[0], affine.add(spans[0].start, spans[0].axis)
    accesses = [load for load in traverse.loads(term, *scatter.subscripts) if not load.guarded]
    accesses.append(Load(scatter, scatter.subscripts, False))
    read = next((load for load in accesses if position in load.subscripts), None)
    row = max(in_order(span.start.axes.difference(distinct_axes(scatter))), key=length, default=None)
    if read is None or row is None:
        return None
    size, batch = read.tensor.shape[read.subscripts.index(position)], in_order(span.rows - {row})
    if length(span.axis) > max(_SHORT, 2 * known(size) // length(row)) or volume(batch) * known(size) > elements(
        read.tensor
    ):
        return None

    stop = affine.add(span.start, span.steps)
    following = traverse.guard_loads(traverse.substitute(span.start, {row: affine.add(row, 1)}))
    limit = build.where(build.apply("lt", affine.add(row, 1), affine.index(row.extent)), following, affine.index(size))
    in_turn = build.all_of([build.inside([span.start], [affine.add(size, 1)]), build.apply("le", stop, limit)])
    works = Load(Stage((), (*batch, row), "minimum", in_turn), (), False)
    at, checked = Axis(span.axis.name, size), span._replace(valid=build.apply("and", span.valid, works))
    owners = Scatter(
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
