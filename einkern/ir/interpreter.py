"""Runs the tensor IR on NumPy, one tensor at a time. It shares nothing with the compiler, so it can judge it."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Literal

import numpy as np

from einkern.ir import ranges, scans, traverse
from einkern.ir.arithmetic import Data, compute
from einkern.ir.nodes import (
    MAX_EXTENT,
    Affine,
    Apply,
    Array,
    Axis,
    Const,
    Expr,
    Extent,
    Load,
    Node,
    Scan,
    Scanned,
    Scatter,
    Sort,
    Stage,
    Symbol,
    Tensor,
    While,
    identity_of,
)

_CHUNK = 1 << 20  # the most elements that any subexpression holds at once
_COMBINERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum}

Box = dict[Axis, range]

# Reductions accumulate in float64 and round once. `check_op` has them take the other neighbour, to see what changes.
Rounding = Literal["nearest", "up", "down", "farthest"]
ROUNDING: ContextVar[Rounding] = ContextVar("rounding", default="nearest")


def interpret(
    results: Sequence[Tensor], arrays: Mapping[int, Data], symbols: Mapping[Symbol, int] | None = None
) -> list[Data]:
    """The values of `results` as fresh arrays, given each `Array` by its slot."""
    with np.errstate(all="ignore"):
        values = Interpreter(results, arrays, symbols or {}).tensors(results)
    return [np.array(value, order="C") for value in values]


class Interpreter:
    widens = True  # whether floats are summed in float64

    def __init__(self, results: Sequence[Tensor], arrays: Mapping[int, Data], symbols: Mapping[Symbol, int]) -> None:
        self._arrays = arrays
        self._known: dict[Node, Any] = {symbol: np.asarray(value, np.int64) for symbol, value in symbols.items()}
        self._loop_variables = scans.loop_variables(*results)
        self._bodies: dict[Scan, list[Node]] = {}
        self._lengths: dict[Scan, int] = {}  # how many steps each took, when it last ran

    def tensors(self, roots: Sequence[Tensor]) -> list[Data]:
        start: Sequence[Node] = roots
        for node in traverse.postorder(start, self._needs):
            if (
                node not in self._known
                and not isinstance(node, Expr)
                and (not self._is_deferred(node) or node in roots)
            ):
                self._known[node] = self._compute(node)
        return [self._known[root] for root in roots]

    def _is_deferred(self, node: Node) -> bool:
        """Whether it is computed only in parts, where it is read."""
        return ranges.is_ragged(node)

    def _needs(self, node: Node) -> Sequence[Node]:
        """What must be known before `node`. For a scan, that is what its loop does not change."""
        if node in self._known:
            return ()
        if not isinstance(node, Scan):
            return node.children
        free = self._loop_variables
        below = traverse.postorder(node.children, lambda child: () if free[child] <= free[node] else child.children)
        return [child for child in below if free[child] <= free[node]]

    def _compute(self, node: Node) -> Any:
        match node:
            case Array():
                return np.asarray(self._arrays[node.slot], node.dtype.numpy)
            case Stage():
                return self._stage(node)
            case Scatter():
                return self._scatter(node)
            case Sort():
                keys = self._stage(Stage((*node.axes, node.along), (), None, node.key))
                return np.argsort(keys, kind="stable")[..., : self._shape([node.count])[0]]
            case Scan():
                return self._scan(node)
            case Scanned():
                return self._known[node.scan][node.position]
        raise AssertionError(f"{node} is used outside its scan")

    def _stage(self, stage: Stage, box: Box | None = None) -> Data:
        """All of it, or the part in `box`."""
        box = self._whole(stage.axes) if box is None else box
        shape = [len(span) for span in box.values()]
        if stage.combiner is None:
            result = np.empty(shape, stage.dtype.numpy)
            for chunk in chunks(box, [stage.axes]):
                result[window(chunk, box)] = self._values([stage.body], chunk)[0]
            return result
        combine, axes, (spans, body) = _COMBINERS[stage.combiner], (*stage.axes, *stage.over), ranges.unwrap(stage.body)
        wide = np.dtype(np.float64) if stage.dtype.is_float and self.widens else stage.dtype.numpy
        result = np.full(shape, identity_of(stage.combiner, stage.dtype), wide)
        factors = _factors(stage) if self.widens else ()
        rows = frozenset[Axis]().union(*(span.rows for span in spans))
        for part in self._rows(box | self._whole(stage.over), [axis for axis in axes if axis in rows], spans):
            for chunk in chunks(part, [stage.axes, *(factor.axes for factor in factors)] if factors else [axes]):
                if factors:
                    total = _contract(self._values(factors, chunk), len(stage.axes))
                else:
                    terms = np.broadcast_to(self._values([body], chunk)[0], [len(span) for span in chunk.values()])
                    total = combine.reduce(terms, axis=tuple(range(len(stage.axes), len(axes))), dtype=wide)
                place = window(chunk, box)
                result[place] = combine(result[place], total)
        return _narrowed(result, stage.dtype.numpy)

    def _load_part(self, stage: Stage, subscripts: list[Data], guarded: bool) -> Data:
        """Computes only the box that `subscripts` reach."""
        box = self._whole(stage.axes)
        for axis, subscript in zip(stage.axes, subscripts, strict=True):
            box[axis] = box[axis][max(int(subscript.min()), 0) : max(int(subscript.max()) + 1, 0)]
        local = [subscript - span.start for subscript, span in zip(subscripts, box.values(), strict=True)]
        return _load(self._part(stage, box), local, guarded)

    def _part(self, stage: Stage, box: Box) -> Data:
        return self._stage(stage, box)

    def _scatter(self, scatter: Scatter) -> Data:
        shape, (spans, body) = self._shape(scatter.shape), ranges.unwrap(scatter.body)
        result = self._stage(Stage(scatter.axes, (), None, scatter.initial)).reshape(-1)
        if scatter.dtype.is_float and scatter.combiner != "set" and self.widens:
            result = result.astype(np.float64)
        rows = scatter.over[: max((scatter.over.index(span.axis) for span in spans), default=0)]  # to keep the order
        for part in self._rows(self._whole(scatter.over), rows, spans):
            for chunk in chunks(part, [scatter.over]):
                *subscripts, terms = self._values([*scatter.subscripts, body], chunk)
                offset = np.zeros([len(span) for span in chunk.values()], np.int64)
                for subscript, size in zip(subscripts, shape, strict=True):
                    offset = offset * size + subscript
                inside, offset, terms = np.broadcast_arrays(_inside(subscripts, shape), offset, terms)
                if scatter.combiner == "set":
                    result[offset[inside]] = terms[inside]
                else:
                    _COMBINERS[scatter.combiner].at(result, offset[inside], terms[inside].astype(result.dtype))
        return _narrowed(result.reshape(shape), scatter.dtype.numpy)

    def _scan(self, scan: Scan) -> list[Data]:
        (length,) = self._shape([scan.length])
        states = self.tensors(scan.initial)
        stacks = [np.empty((length, *self._shape(tensor.shape)), tensor.dtype.numpy) for tensor in scan.emitted]
        for step in range(length):
            if isinstance(scan, While) and not stacks and not states[-1].any():
                length = step
                break
            self._enter(scan, step, states)
            for stack, row in zip(stacks, self.tensors(scan.emitted), strict=True):
                stack[step] = row
            states = self.tensors(scan.updated)
        self._leave(scan)
        self._lengths[scan] = length
        return states + stacks

    def _enter(self, scan: Scan, step: int, states: Sequence[Data]) -> None:
        self._leave(scan)
        self._known.update(zip(scan.states, states, strict=True))
        self._known[scan.step] = np.asarray(step, np.int64)

    def _leave(self, scan: Scan) -> None:
        """Forgets the values of its current step."""
        if scan not in self._bodies:
            own = set(scan.variables)
            self._bodies[scan] = [node for node, free in self._loop_variables.items() if not own.isdisjoint(free)]
        for node in self._bodies[scan]:
            self._known.pop(node, None)

    def _shape(self, shape: Iterable[Extent]) -> tuple[int, ...]:
        return tuple(size if isinstance(size, int) else int(self._values([size], {})[0]) for size in shape)

    def _whole(self, axes: Sequence[Axis]) -> Box:
        return {axis: range(MAX_EXTENT if axis.is_ragged else self._shape([axis.extent])[0]) for axis in axes}

    def _rows(self, box: Box, rows: Sequence[Axis], spans: Sequence[ranges.Range]) -> Iterator[Box]:
        """`box` at each point of `rows` in turn, with every range cut to its length there."""
        if not all(box.values()):
            return
        ready = [span for span in spans if span.rows.isdisjoint(rows)]
        for span in ready:
            steps = self._values([span.steps], {axis: box[axis] for axis in span.rows})[0]
            box = box | {span.axis: range(steps.item())}
        if not rows:
            yield box
        for at in box[rows[0]] if rows else ():
            yield from self._rows(box | {rows[0]: range(at, at + 1)}, rows[1:], [s for s in spans if s not in ready])

    def _values(self, roots: Sequence[Expr], chunk: Box) -> list[Data]:
        """`roots` over `chunk`, each with one dimension for each axis, of size 1 where it does not vary."""
        grid = dict(zip(chunk, np.ix_(*(np.arange(span.start, span.stop) for span in chunk.values())), strict=True))
        order = traverse.subexpressions(*roots)
        kept = set(roots)
        last_user = {operand: node for node in order for operand in node.operands if operand not in kept}
        values: dict[Expr, Data] = {}
        for node in order:
            operands = [values[operand] for operand in node.operands]
            values[node] = grid[node] if isinstance(node, Axis) else self._value(node, operands)
            for operand in node.operands:
                if last_user.get(operand) is node:
                    values.pop(operand, None)
        return [values[root].reshape(values[root].shape or (1,) * len(chunk)) for root in roots]

    def _value(self, node: Expr, operands: list[Data]) -> Data:
        match node:
            case Const():
                return np.asarray(node.value, node.dtype.numpy)
            case Affine():
                parts = (operand * factor for operand, (_, factor) in zip(operands, node.terms, strict=True))
                return np.asarray(sum(parts, np.int64(node.offset)))
            case Apply():
                return compute(node.op, operands, node.dtype)
            case Load(Stage() as stage) if ranges.is_ragged(stage):
                return self._load_part(stage, operands, node.guarded)
            case Load():
                return _load(self._known[node.tensor], operands, node.guarded)
        return np.asarray(self._known[node])


def _narrowed(wide: Data, dtype: np.dtype[Any]) -> Data:
    nearest, rounding = wide.astype(dtype), ROUNDING.get()
    if rounding == "nearest" or dtype != np.float32:
        return nearest
    rises, falls = wide > nearest, wide < nearest
    moves = {"up": rises, "down": falls, "farthest": rises | falls}[rounding]
    return np.where(moves, np.nextafter(nearest, np.where(rises, np.inf, -np.inf).astype(dtype)), nearest)


def chunks(box: Box, groups: Sequence[Iterable[Axis]]) -> Iterator[Box]:
    """Boxes that tile `box`, each so small that no one of `groups` spans more than a chunk."""
    steps = {axis: max(len(span), 1) for axis, span in box.items()}
    for group in map(set, groups):
        while math.prod(steps[axis] for axis in group) > _CHUNK:
            first = next(axis for axis in box if axis in group and steps[axis] > 1)
            steps[first] = (steps[first] + 1) // 2
    for corner in itertools.product(*(range(0, len(span), steps[axis]) for axis, span in box.items())):
        yield {axis: box[axis][at : at + steps[axis]] for axis, at in zip(box, corner, strict=True)}


def window(chunk: Box, box: Box) -> tuple[slice, ...]:
    return tuple(slice(chunk[axis].start - span.start, chunk[axis].stop - span.start) for axis, span in box.items())


def _inside(subscripts: Sequence[Data], shape: Sequence[int]) -> Data:
    inside = np.asarray(True)
    for subscript, size in zip(subscripts, shape, strict=True):
        test = (subscript >= 0) & (subscript < size)
        if not test.all():
            inside = inside & test
    return np.asarray(inside)


def _load(data: Data, subscripts: list[Data], guarded: bool) -> Data:
    inside = _inside(subscripts, data.shape)
    if inside.all():
        return np.asarray(data[tuple(subscripts)])
    assert guarded, "an unguarded load left its bounds"
    zero = np.zeros((), data.dtype)
    if data.size == 0:
        return np.broadcast_to(zero, np.broadcast_shapes(*(subscript.shape for subscript in subscripts)))
    nearest = tuple(np.clip(subscript, 0, size - 1) for subscript, size in zip(subscripts, data.shape, strict=True))
    return np.where(inside, data[nearest], zero)


def _factors(stage: Stage) -> tuple[Expr, ...]:
    """The two sides of a stage that is a plain contraction, which NumPy can do without forming each product."""
    match stage:
        case Stage(_, over, "add", Apply("mul", (left, right), dtype)) if dtype.is_float:
            return (left, right) if set(over) <= left.axes & right.axes else ()
    return ()


def _contract(factors: list[Data], kept: int) -> Data:
    """The sum of the product of two factors over all but their first `kept` dimensions."""
    left, right = (factor.astype(np.float64) for factor in factors)
    shape = np.broadcast_shapes(left.shape, right.shape)
    labels = [[d for d, size in enumerate(factor.shape) if size > 1] for factor in (left, right)]
    result = [d for d in range(kept) if shape[d] > 1]
    operands: list[Any] = [left.squeeze(), labels[0], right.squeeze(), labels[1], result]
    return np.reshape(np.einsum(*operands, optimize=True), shape[:kept])
