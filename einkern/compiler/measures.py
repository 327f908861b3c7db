"""Sizes, costs and uses: what the passes weigh their choices by.

A dynamic extent is measured at the typical value of its symbols, and never as less than 2. So these sizes may
guide any choice, and may show that something is empty or single, but only an `Extent` may shape a result.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from einkern.ir import affine, build, formulas, ranges, traverse
from einkern.ir.nodes import (
    Affine,
    Apply,
    Array,
    Axis,
    Expr,
    Extent,
    Load,
    Node,
    Recurrence,
    Reduce,
    Scan,
    Scatter,
    Size,
    Sort,
    Stage,
    Tensor,
    Within,
)
from einkern.ir.operators import OPERATORS, External

# How many terms a float32 accumulator takes before it is added to another and starts again. Where operands are
# reused, every register holds an accumulator and the others live in memory, so that happens less often.
LONGEST_SUM, LONGEST_CONTRACTION = 64, 256
known = formulas.typical


def is_static(*axes: Axis) -> bool:
    return all(isinstance(axis.extent, int) for axis in axes)


def length(axis: Axis) -> int:
    return known(axis.extent)


def volume(axes: Iterable[Axis]) -> int:
    return math.prod([length(axis) for axis in axes])


def repeats(axes: frozenset[Axis], counts: Mapping[Axis, float]) -> float:
    """How many instances of a value that depends on `axes` there are in a tile of `counts`."""
    return math.prod([count for axis, count in counts.items() if axis in axes])


def extent_of(axes: Iterable[Axis]) -> Extent:
    """How many points `axes` really have, where `volume` may be typical."""
    return affine.product(*(axis.extent for axis in axes))


def at_most(size: Extent) -> Extent:
    """No less than `size` at any step of a sweep."""
    most: dict[Expr, Extent] = {}
    for node in () if isinstance(size, int) else traverse.subexpressions(size):
        operands = [affine.index(most.get(operand, operand)) for operand in node.operands]
        if isinstance(node, Size):
            most[node] = at_most(node.most)  # sweeps may nest
        elif most.keys().isdisjoint(node.operands):
            continue
        elif isinstance(node, Affine):
            parts = [
                (term.bounds[0] if factor < 0 and term in most else most.get(term, term), factor)
                for term, factor in node.terms
            ]
            most[node] = affine.combine(parts, node.offset)
        elif isinstance(node, Apply) and node.op in ("mul", "floordiv", "minimum", "maximum"):
            most[node] = build.apply(node.op, *operands)
        else:
            most[node] = node.bounds[1]
    return size if isinstance(size, int) else affine.extent(most.get(size, size))


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple([known(extent) for extent in tensor.shape])


def elements(tensor: Tensor) -> int:
    return math.prod(shape_of(tensor))


def size_in_bytes(tensor: Tensor) -> int:
    return elements(tensor) * tensor.dtype.size


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def instructions(node: Expr) -> int:
    """The cost of `node` without its operands. Index arithmetic mostly ends up in addresses, for free."""
    if not isinstance(node, Apply) or not (node.reads or node.dtype.is_float):
        return 0
    return OPERATORS[node.op].cost


def total_instructions(root: Expr) -> int:
    return sum(instructions(node) for node in traverse.subexpressions(root))


def is_total(root: Expr) -> bool:
    """Whether `root` may be evaluated on made-up values. A user's scalar function might never return on them."""
    return not any(isinstance(node, Apply) and isinstance(node.op, External) for node in traverse.subexpressions(root))


def expressions_of(tensor: Node) -> tuple[Expr, ...]:
    children = tensor.children if isinstance(tensor, Stage | Scatter | Sort | Recurrence) else ()
    return tuple([child for child in children if isinstance(child, Expr)])


def readers(results: Sequence[Tensor]) -> dict[Tensor, list[Node | None]]:
    """Who reads each tensor: a stage once for each distinct load, a scan, or None for the caller."""
    found: dict[Tensor, list[Node | None]] = defaultdict(list)
    for result in results:
        found[result].append(None)
    for node in traverse.nodes(*results):
        if isinstance(node, Scan):
            for tensor in (*node.initial, *node.updated, *node.emitted):
                found[tensor].append(node)
        elif isinstance(node, Tensor):
            for load in traverse.loads(*expressions_of(node)):
                found[load.tensor].append(node)
    return found


def has_reuse(body: Expr, axes: Sequence[Axis]) -> bool:
    """Whether every element that `body` reads is read again at other points of `axes`."""
    reads = traverse.loads(body)
    return len(reads) > 1 and all(4 * volume(load.axes) <= volume(axes) for load in reads)


def reads_each_once(load: Load, axes: Sequence[Axis]) -> bool:
    """Whether `load`, over `axes`, goes through its whole tensor with no element twice."""
    pairs = zip(load.subscripts, load.tensor.shape, strict=True)
    is_whole = all(isinstance(subscript, Axis) and subscript.extent == size for subscript, size in pairs)
    return is_whole and len(load.subscripts) == len(axes) and set(load.subscripts) == set(axes)


def whole_of(value: Expr, axes: Sequence[Axis]) -> Tensor | None:
    """The tensor that `value` reads, if it is that tensor, element for element."""
    if not isinstance(value, Load) or value.tensor.shape != tuple(axis.extent for axis in axes):
        return None
    pairs = zip(value.subscripts, axes, strict=True)
    return value.tensor if all(at is axis or (axis.extent == 1 and at.bounds == (0, 0)) for at, axis in pairs) else None


def origin_of(tensor: Tensor) -> Tensor | None:
    """The tensor that a stage is a plain copy of, or that a scatter starts from."""
    if isinstance(tensor, Scatter):
        return whole_of(tensor.initial, tensor.axes)
    return whole_of(tensor.body, tensor.axes) if isinstance(tensor, Stage) and not tensor.over else None


def distinct_axes(scatter: Scatter) -> dict[Axis, int]:
    """The axes along which a scatter never hits one place again, each with the dimension that shows it."""
    rows = {span.axis: span.rows for span in ranges.unwrap(scatter.body)[0]}

    def position(subscript: Expr) -> Expr:
        """A row of a sort has no position twice."""
        match subscript:
            case Load(Sort(), (*others, rank), False) if all(other in scatter.subscripts for other in others):
                return rank
        return subscript

    return {
        axis: dim
        for dim, subscript in enumerate(map(position, scatter.subscripts))
        for axis in scatter.over
        if subscript.axes <= rows.get(axis, frozenset()) | axis.axes
        and 0 < abs(affine.coefficient(subscript, axis) or 0) < 1 << 15
    }


def serial_axes(*roots: Expr) -> frozenset[Axis]:
    """The axes that loops within `roots` need one value of: the rows of a range, and all where lanes are in use."""
    found: set[Axis] = set()
    for node in traverse.subexpressions(*roots):
        if isinstance(node, Within):
            found |= node.start.axes | node.length.axes | node.valid.axes
        elif isinstance(node, Reduce) and node.vector:
            found |= node.axes
    return frozenset(found)


def copied_by(tensor: Tensor) -> Load | None:
    """The load that is all of a stage's body, if the stage only puts the elements of another tensor in a new order."""
    match tensor:
        case Stage(axes, (), None, Load() as load) if reads_each_once(load, axes):
            return load
    return None


def nominal_stride(load: Load, axis: Axis) -> int:
    """How far apart in memory `load` reads for neighbouring values of `axis`, if stages were row-major."""
    tensor = load.tensor
    strides = build.dense_strides(shape_of(tensor))
    if isinstance(tensor, Array) and all(isinstance(stride, int) for stride in tensor.strides):
        strides = tensor.strides
    steps = (affine.coefficient(subscript, axis) for subscript in load.subscripts)
    return sum(abs(1 if step is None else step) * known(stride) for step, stride in zip(steps, strides, strict=True))
