"""Checks the invariants of the tensor IR. A failure is a fault in einkern, never in the user's op."""

from collections.abc import Iterable, Iterator, Sequence

from einkern.ir import ranges, scans
from einkern.ir.dot_products import DOT_PRODUCTS
from einkern.ir.dtypes import BOOL, INT64
from einkern.ir.nodes import (
    Affine,
    Apply,
    Array,
    Axis,
    Carry,
    Const,
    Expr,
    Extent,
    Load,
    Node,
    Recurrence,
    Reduce,
    Scan,
    Scanned,
    Scatter,
    Sort,
    Stage,
    State,
    Symbol,
    Tensor,
    Tiled,
    While,
    Within,
)
from einkern.ir.operators import OPERATORS, External
from einkern.ir.printer import show

_Rules = Iterator[tuple[bool, str]]


class InvalidIR(AssertionError):
    """A program that breaks a rule of the IR."""


def verify(roots: Sequence[Tensor]) -> None:
    loop_variables = scans.loop_variables(*roots)
    for node in loop_variables:
        for holds, rule in _rules(node):
            if not holds:
                raise InvalidIR(f"{rule}, in the last line of:\n" + "\n".join(show(node).splitlines()[-12:]))
    for node, free in loop_variables.items():
        if isinstance(node, Scan) and any(loop_variables[start] & {node.step, *node.states} for start in node.initial):
            raise InvalidIR("a scan's initial values must not depend on its loop")
        if free and node in roots:
            raise InvalidIR("a state or step must not be used outside its scan")


def _rules(node: Node) -> _Rules:
    match node:
        case Const(value, dtype):
            yield isinstance(value, float) == dtype.is_float, "a constant must be of its type's kind"
            yield dtype.is_float or dtype.wrap(int(value)) == value, "a constant must fit its type"
        case Axis():
            yield node.settled, "an axis must have an extent"
        case Affine(terms):
            yield all(term.dtype is INT64 and factor for term, factor in terms), "terms must be int64 and count"
            yield not any(isinstance(term, Affine | Const) for term, _ in terms), "an affine sum must be flat"
        case Apply(External()):
            yield not any(arg.dtype.is_half for arg in node.args), "half types must only be loaded, stored and cast"
        case Apply():
            yield from _operator_rules(node)
        case Load(tensor, subscripts):
            yield from _subscript_rules(subscripts, tensor.shape)
        case Array(_, _, shape, strides):
            yield len(shape) == len(strides), "an array must have one stride for each axis"
            yield _are_extents(shape), "extents must depend on symbols only"
        case Within(axis, start, length, valid):
            yield isinstance(axis, Axis) and axis.is_ragged, "a range must have a ragged axis"
            yield (start.dtype, length.dtype, valid.dtype) == (INT64, INT64, BOOL), "the ends of a range must be int64"
        case Tiled(kept, summed, low, high):
            yield isinstance(kept, Axis) and isinstance(summed, Axis), "tiles must lie along two axes"
            yield (low.axes | high.axes).isdisjoint((kept, summed)), "a whole tile must have one hull"
        case Reduce(over, combiner, body):
            yield from _combining_rules(over, combiner, body)
        case Stage(axes, over, combiner, body):
            yield from _binding_rules((*axes, *over), [body])
            yield combiner is not None or not over, "a reduction must have a combiner"
            yield from _combining_rules(over, combiner, body)
        case Scatter(axes, initial, over, subscripts, combiner, body):
            yield from _binding_rules(axes, [initial])
            yield from _binding_rules(over, [*subscripts, body])
            yield from _subscript_rules(subscripts, node.shape)
            yield initial.dtype is body.dtype, "a scatter must keep its type"
            yield not ranges.is_ragged(node), "only a stage may be ragged"
            yield from _combining_rules(over, None if combiner == "set" else combiner, body)
        case Sort(axes, along, _, key, bound):
            yield from _binding_rules((*axes, along), [key, bound])
            yield key.dtype is bound.dtype and key.dtype.kind == "int", "a sort must have integer keys"
            yield not ranges.is_ragged(node), "only a stage may be ragged"
        case Recurrence(axes, along, emitted, initial, updated):
            yield from _binding_rules(axes, [initial])
            yield from _binding_rules((*axes, along), [emitted, updated])
        case Scan(_, length, states, initial, updated):
            yield _are_extents([length]), "extents must depend on symbols only"
            types = [[(tensor.dtype, tensor.shape) for tensor in part] for part in (states, initial, updated)]
            yield not any(map(ranges.is_ragged, states)), "only a stage may be ragged"
            yield not isinstance(node, While) or states[-1].dtype is BOOL, "a while loop must carry a bool last"
            yield types[0] == types[1] == types[2], "a state must keep its type and shape"
        case _:
            yield isinstance(node, Symbol | State | Scanned | Carry), f"a {type(node).__name__} is not tensor IR"


def _combining_rules(over: Sequence[Axis], combiner: str | None, body: Expr) -> _Rules:
    spans = ranges.unwrap(body)[0]
    yield (
        {span.axis for span in spans} == {axis for axis in over if axis.is_ragged},
        "a ragged axis must have its range",
    )
    yield combiner is None or not body.dtype.is_half, "a reduction must not be of a half type"
    yield combiner not in ("add", "mul") or body.dtype is not BOOL, "bools must not be summed or multiplied"


def _operator_rules(node: Apply) -> _Rules:
    yield node.op in OPERATORS, "the operator must exist"
    operator = OPERATORS[node.op]
    yield len(node.args) == operator.arity, f"{node.op} takes {operator.arity} arguments"
    args = node.args[1:] if node.op == "where" else node.args[2:] if node.op in DOT_PRODUCTS else node.args
    dtype = args[0].dtype
    yield node.op != "where" or node.args[0].dtype is BOOL, "a condition must be a bool"
    yield all(arg.dtype is dtype for arg in args), "arguments must share a type"
    yield dtype.kind in operator.kinds, f"{node.op} does not take {dtype}"
    if node.op not in ("cast", "bitcast"):
        yield not dtype.is_half, "half types must only be loaded, stored and cast"
        yield node.dtype is (operator.result or dtype), "the result must have its operator's type"


def _subscript_rules(subscripts: Sequence[Expr], shape: Sequence[Extent]) -> _Rules:
    yield len(subscripts) == len(shape), "there must be one subscript for each axis"
    yield all(subscript.dtype is INT64 for subscript in subscripts), "subscripts must be int64"


def _binding_rules(axes: Sequence[Axis], exprs: Iterable[Expr]) -> _Rules:
    yield len(set(axes)) == len(axes), "an axis must be bound once"
    yield all(axis.settled for axis in axes), "an axis must have an extent"
    yield _are_extents(axis.extent for axis in axes), "extents must depend on symbols only"
    yield all(expr.axes <= set(axes) for expr in exprs), "a tensor must bind every axis in its body"


def _are_extents(sizes: Iterable[Extent]) -> bool:
    return all(size >= 0 if isinstance(size, int) else not (size.axes or size.reads) for size in sizes)
