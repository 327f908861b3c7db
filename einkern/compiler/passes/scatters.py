"""Chooses how each scatter runs. Every way adds a place's terms in an order that shapes and subscripts alone decide.

- Wide rows are gathered: the subscripts are sorted, and each place reduces its run of them (`segments.py`).
- Many terms for few places go to private bins, one set for each part of the terms.
- Any other runs in order, in parallel only along the axes that cannot collide.

A sum restarts its accumulators every so many terms. A scatter cannot, as it does not know how many terms each place
has had, so a long one that is not sorted adds in float64 and rounds once.
"""

import math
from collections.abc import Callable, Sequence

from einkern.compiler import costs
from einkern.compiler.measures import (
    LONGEST_CONTRACTION,
    distinct_axes,
    elements,
    is_static,
    length,
    total_instructions,
    volume,
)
from einkern.compiler.passes import pass_over, stored
from einkern.compiler.passes.disjoint_ranges import over_positions
from einkern.compiler.passes.segments import Segments
from einkern.compiler.passes.split_reductions import in_parts
from einkern.compiler.passes.updates import as_selection
from einkern.ir import affine, build, control, ranges, traverse
from einkern.ir.dtypes import FLOAT32, FLOAT64
from einkern.ir.interpreter import interpret
from einkern.ir.nodes import (
    Axis,
    Expr,
    Load,
    Node,
    Scatter,
    Stage,
    Symbol,
    Tensor,
    Within,
)

_COUNTABLE = 1 << 17  # points that take a few milliseconds to try


@pass_over(Scatter)
def arrange_scatters(node: Scatter) -> Node | None:
    return with_ranges_flattened(node, _arranged) if is_long(node) else _arranged(node)


def with_ranges_flattened(scatter: Scatter, arrange: Callable[[Scatter], Tensor]) -> Tensor:
    """`arrange(scatter)` for a sum, but over their positions if its ranges turn out to follow one another."""
    is_large = volume(scatter.over) >= 2 * costs.TASK_POINTS
    if not (is_large and (found := over_positions(scatter))):
        return arrange(scatter)
    (works, dense), (spans, term) = found, ranges.unwrap(scatter.body)

    def overlapping(true: Expr) -> list[Tensor]:
        body = ranges.within([span.only_if(true) for span in spans], term)
        return [arrange(scatter.rebuilt([*scatter.children[:-1], body]))]

    return control.unless(works, [as_selection(dense) or arrange(dense)], overlapping)[0]


def _arranged(scatter: Scatter) -> Tensor:
    terms, points = volume(colliding_axes(scatter)), volume(scatter.over)
    if terms <= 1 or not points or not elements(scatter) or scatter.combiner == "set":
        return scatter
    is_wide = is_long(scatter)
    is_large = max(points, elements(scatter) * is_wide) >= 2 * costs.TASK_POINTS
    if is_large and not isinstance(scatter.body, Within):
        segments = Segments(scatter)
        if is_wide and elements(scatter) > costs.SPARSE * points:  # float64 for every place would cost the most
            return segments.by_run()
        is_gather = any(subscript.reads for subscript in scatter.subscripts)
        if is_gather and volume(segments.row) >= costs.WIDE_ROW and elements(scatter) <= costs.SPARSE * points:
            return segments.by_place()
    bins = bins_for(scatter, costs.MOST_BINS) if is_large else 1
    spans, term = ranges.unwrap(scatter.body)
    is_dear = points < costs.WIDE_ROW * terms and total_instructions(term) >= costs.STORING
    if bins < 2 and is_large and not spans and is_dear:  # all threads can then compute what one will add
        scatter = scatter.rebuilt([*scatter.children[:-1], stored(term, scatter.over)])
    return in_bins(scatter, bins)


def colliding_axes(scatter: Scatter) -> list[Axis]:
    apart = distinct_axes(scatter)
    return [axis for axis in scatter.over if axis not in apart]


def bins_for(scatter: Scatter, most: int) -> int:
    """How many private copies of its result are worth their memory."""
    cut, places = _longest(scatter), elements(scatter)
    worthwhile = min(volume(scatter.over) // max(8 * places, 256), costs.BIN_ELEMENTS // places)
    return min(length(cut), worthwhile, most) if cut else 1


def in_bins(scatter: Scatter, bins: int) -> Tensor:
    """Each bin takes a part of the terms in order, and a long sum is made in float64."""
    cut, is_wide, (spans, term) = _longest(scatter), is_long(scatter), ranges.unwrap(scatter.body)
    if bins < 2 and not is_wide:
        return scatter
    body = ranges.within(spans, build.cast(term, FLOAT64) if is_wide else term)
    if not cut or bins < 2:
        total: Tensor = build.scatter(scatter.shape, scatter.over, scatter.subscripts, body)
    else:
        which, step, position, body = in_parts(cut, bins, body)
        over = (which, *(step if axis is cut else axis for axis in scatter.over))
        subscripts = [traverse.substitute(subscript, {cut: position}) for subscript in scatter.subscripts]
        total = through_copies(scatter, bins, over, (which, *subscripts), body)
    return build.onto_initial(scatter, build.cast(build.load(total, scatter.axes), scatter.dtype))


def through_copies(scatter: Scatter, count: int, over: Sequence[Axis], subscripts: Sequence[Expr], body: Expr) -> Stage:
    """Scatters `body` into `count` copies of the places, and combines those. The first subscript says which copy."""
    assert scatter.combiner != "set"
    copies = build.scatter((count, *scatter.shape), over, subscripts, body, scatter.combiner)
    return Stage(copies.axes[1:], copies.axes[:1], scatter.combiner, build.load(copies, copies.axes))


def is_long(scatter: Scatter) -> bool:
    is_sum = scatter.combiner == "add" and scatter.dtype is FLOAT32
    return is_sum and bool(colliding_axes(scatter)) and _most_terms(scatter) > LONGEST_CONTRACTION


def _longest(scatter: Scatter) -> Axis | None:
    return max((axis for axis in colliding_axes(scatter) if not axis.is_ragged), key=length, default=None)


def _most_terms(scatter: Scatter) -> int:
    """The most that one place can get, at any size. Given the place and `r`, the subscript `p + r` decides `p`."""
    extents = {axis: affine.greatest(axis.extent) for axis in scatter.over}
    free = list(extents)
    for subscript in sorted(scatter.subscripts, key=lambda subscript: len(subscript.axes)):
        if linear := [axis for axis in free if affine.coefficient(subscript, axis)]:
            pivot = max(linear, key=extents.__getitem__)
            free = [axis for axis in free if axis not in subscript.axes]
            extents[pivot] = 1
    most = math.prod(extents.values())
    return min(most, _counted(scatter) or most) if most > LONGEST_CONTRACTION else most


def _counted(scatter: Scatter) -> int | None:
    """The same by trying every point, if there are few and only indices decide the places, as in a reflection."""
    places = [(at, size) for at, size in zip(scatter.subscripts, scatter.shape, strict=True) if at not in scatter.over]
    subscripts, shape = tuple(at for at, _ in places), tuple(size for _, size in places)
    over = tuple(
        axis for axis in scatter.over if axis not in scatter.subscripts or any(axis in s.axes for s in subscripts)
    )
    points = max(math.prod(map(affine.greatest, sizes)) for sizes in (shape, [axis.extent for axis in over]))
    if points > _COUNTABLE or any(isinstance(node, Load | Symbol) for node in traverse.subexpressions(*subscripts)):
        return None
    if not (is_static(*over) and all(isinstance(size, int) for size in shape)):
        return None
    return int(interpret([build.scatter(shape, over, subscripts, affine.index(1))], {})[0].max(initial=0))
