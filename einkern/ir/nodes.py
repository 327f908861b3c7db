"""The nodes of the tensor IR.

There are two sorts. An `Expr` is one number, a function of the axes that are free in it. A `Tensor` is closed:
it binds every axis in its body, so substitution stops at a `Load` and can never capture.

Nodes are immutable and interned, so equal structure is the same object and `is` compares programs. Make
expressions with `ir.build`, which keeps them canonical.
"""

from __future__ import annotations

import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeAlias, get_args

from einkern.ir import intervals
from einkern.ir.dtypes import BOOL, INT64, DType

Extent: TypeAlias = "int | Expr"  # an Expr here is a function of symbols only
Combiner: TypeAlias = Literal["add", "mul", "maximum", "minimum"]
Update: TypeAlias = Combiner | Literal["set"]  # how a write meets what a place holds
Precision: TypeAlias = Literal["highest", "high", "medium"]

PRECISIONS: tuple[Precision, ...] = get_args(Precision)  # the strictest first
MAX_EXTENT = 1 << 48
_NO_AXES: frozenset[Axis] = frozenset()
_serials = itertools.count()
OBSERVERS: list[Callable[[Any], None]] = []  # of each node that is asked for; see `ir.provenance`


class _Entry(weakref.ref["Node"]):
    __slots__ = ("key",)
    key: Hashable


_interned: dict[Hashable, _Entry] = {}
# A node that dies only notes it here. A callback in Python could be hit by Ctrl-C, which Python would then drop.
_dead: list[_Entry] = []
_interning = threading.RLock()
os.register_at_fork(before=_interning.acquire, after_in_parent=_interning.release, after_in_child=_interning.release)


class _Interning(type):
    def __call__(cls: Any, *fields: Any) -> Any:
        if cls.unique:
            node = type.__call__(cls, *fields)
        else:
            # 0.0 == -0.0 and nan != nan, so a constant is known by its spelling.
            key = (cls, repr(fields[0]), fields[1]) if cls is Const else (cls, *fields)
            if not ((entry := _interned.get(key)) and (node := entry())):
                new = type.__call__(cls, *fields)
                with _interning:
                    while _dead:
                        entry = _dead.pop()
                        if _interned.get(entry.key) is entry:
                            del _interned[entry.key]
                    if not ((entry := _interned.get(key)) and (node := entry())):  # or another thread was quicker
                        node, entry = new, _Entry(new, _dead.append)
                        entry.key, _interned[key] = key, entry
        if OBSERVERS:
            for observe in OBSERVERS[:]:
                observe(node)
        return node


class Node(metaclass=_Interning):
    unique: ClassVar[bool] = False  # differs from every other node by identity, not by its fields
    children: tuple[Node, ...] = ()

    def rebuilt(self, children: Sequence[Any]) -> Node:
        """This node over other children. Only kinds that `ir.traverse` does not know need to say how."""
        return self

    def __repr__(self) -> str:
        from einkern.ir.printer import show

        return show(self)


class Expr(Node):
    dtype: DType
    operands: tuple[Expr, ...] = ()  # the children that are expressions
    axes: frozenset[Axis] = _NO_AXES  # the free ones
    reads: bool = False  # depends on data, not only on axes and symbols
    bounds: tuple[int, int] = (0, 0)  # inclusive and conservative; unused for floats
    lanes: int = 1  # more than one only in the loop IR
    typically: int = 0  # `formulas.typical`, once that is known

    def _inherit(self, operands: tuple[Expr, ...]) -> None:
        self.children = self.operands = operands
        axes, reads, lanes = _NO_AXES, False, self.lanes
        for operand in operands:
            if not operand.axes <= axes:
                axes = axes | operand.axes if axes else operand.axes
            reads |= operand.reads
            if operand.lanes > lanes:
                lanes = operand.lanes
        self.axes, self.reads, self.lanes = axes, reads, lanes


class Tensor(Node):
    dtype: DType
    shape: tuple[Extent, ...]


@dataclass(eq=False, repr=False)
class Const(Expr):
    value: int | float
    dtype: DType

    def __post_init__(self) -> None:
        if isinstance(self.value, int):
            self.bounds = (self.value, self.value)


@dataclass(eq=False, repr=False)
class Symbol(Expr):
    """An integer that is fixed while a tensor is computed: a dynamic extent, a stride, a scan's step."""

    name: str
    bounds: tuple[int, int] = (0, MAX_EXTENT)
    typical: int = 64  # what a schedule is tuned for; it is right for every value
    unique = True

    def __post_init__(self) -> None:
        self.dtype = INT64


class LoopCounter(Symbol):
    """The counter of a scan. It has a value only inside that scan's loop."""


@dataclass(eq=False, repr=False)
class Size(LoopCounter):
    """An integer that each step of a `Sweep` reads from memory."""

    most: Extent = 0  # what memory is set aside for


class Ragged(Symbol):
    """The extent of a range's axis. It has no value: a `Within` gives the length, which may differ from row to row.

    A stage with such an axis is never stored. It is computed where it is read, at points within the range.
    """

    @staticmethod
    def about(name: str, typical: int) -> Ragged:
        return Ragged(name, (0, MAX_EXTENT), typical)


class Axis(Expr):
    """A variable that runs over `0 <= axis < extent`."""

    unique = True
    extent: Extent
    position = 0  # for messages: in a value's shape, from -1 for the last. An index has none

    def __init__(self, name: str, extent: Extent | None = None) -> None:
        self.name = name
        self.serial = next(_serials)
        self.dtype = INT64
        self.axes = frozenset((self,))
        self.bounds = (0, MAX_EXTENT)
        if extent is not None:
            self.settle(extent)

    @property
    def settled(self) -> bool:
        return hasattr(self, "extent")

    @property
    def is_ragged(self) -> bool:
        return type(getattr(self, "extent", None)) is Ragged

    def settle(self, extent: Extent) -> None:
        """Sets the extent, once. A trace may learn it late; what was built before keeps its wider bounds."""
        assert not self.settled
        self.extent = extent
        self.bounds = (0, max((extent if isinstance(extent, int) else extent.bounds[1]) - 1, 0))


@dataclass(eq=False, repr=False)
class Affine(Expr):
    """`offset + sum(coefficient * term)` in int64. Terms are axes, in order of creation, then anything else."""

    terms: tuple[tuple[Expr, int], ...]
    offset: int

    def __post_init__(self) -> None:
        self.dtype = INT64
        self._inherit(tuple([term for term, _ in self.terms]))
        self.bounds = intervals.of_sum([(term.bounds, factor) for term, factor in self.terms], self.offset)


@dataclass(eq=False, repr=False)
class Apply(Expr):
    """One of `ir.operators`. Every operator is total: none traps, whatever its arguments."""

    op: str
    args: tuple[Expr, ...]
    dtype: DType

    def __post_init__(self) -> None:
        self._inherit(self.args)
        self.bounds = self.dtype.limits
        if not self.dtype.is_float and not self.args[-1].dtype.is_float:
            self.bounds = intervals.of_operator(self.op, [arg.bounds for arg in self.args], self.dtype)


@dataclass(eq=False, repr=False)
class Load(Expr):
    """An element of a tensor. A guarded load gives zero outside the shape; any other is known to be inside."""

    tensor: Tensor
    subscripts: tuple[Expr, ...]
    guarded: bool

    def __post_init__(self) -> None:
        self._inherit(self.subscripts)
        self.dtype, self.children = self.tensor.dtype, (self.tensor, *self.subscripts)
        self.bounds = self.dtype.limits
        self.reads = True


@dataclass(eq=False, repr=False)
class Within(Expr):
    """`term`, for the `length` first values of a ragged `axis`. The user's index is `start + axis`.

    It stands at the top of the body that combines over `axis`. A range that is not `valid` would read out of bounds,
    and counts as empty.
    """

    axis: Axis
    start: Expr
    length: Expr
    valid: Expr
    term: Expr

    def __post_init__(self) -> None:
        self._inherit((self.axis, self.start, self.length, self.valid, self.term))
        self.dtype, self.bounds = self.term.dtype, self.term.bounds

    def rebuilt(self, children: Sequence[Any]) -> Node:
        return Within(*children)


@dataclass(eq=False, repr=False)
class Reduce(Expr):
    """`body` combined over `over`, in a loop of its own: what a ragged reduction becomes in its reader.

    The lanes of a vector go along `vector`, if it has one. That is so in every reader, and so are the bits.
    """

    over: tuple[Axis, ...]
    combiner: Combiner
    body: Expr
    vector: Axis | None

    def __post_init__(self) -> None:
        self._inherit((self.body,))
        self.dtype, self.axes, self.reads = self.body.dtype, self.axes.difference(self.over), True
        self.bounds = self.dtype.limits

    def rebuilt(self, children: Sequence[Any]) -> Node:
        return Reduce(self.over, self.combiner, children[0], self.vector)


@dataclass(eq=False, repr=False)
class Recomputed(Reduce):
    """A contraction that each `Tiled` reader makes again. With no precision, it keeps the order of a plain loop."""

    precision: Precision | None

    def rebuilt(self, children: Sequence[Any]) -> Node:
        return Recomputed(self.over, self.combiner, children[0], self.vector, self.precision)


@dataclass(eq=False, repr=False)
class Tiled(Expr):
    """`term`, in square tiles of the axes `kept` and `summed`, at the top of the body that combines over the latter.

    For each `tile` along `kept`, only the tiles from `low` up to `high` along `summed` count. A block has one
    value of each axis in `batch`.
    """

    kept: Axis
    summed: Axis
    low: Expr
    high: Expr
    term: Expr
    batch: tuple[Expr, ...]
    tile: Axis

    def __post_init__(self) -> None:
        self._inherit((self.kept, self.summed, self.low, self.high, self.term, *self.batch))
        self.dtype, self.bounds, self.axes = self.term.dtype, self.term.bounds, self.axes - {self.tile}

    def rebuilt(self, children: Sequence[Any]) -> Node:
        kept, summed, low, high, term, *batch = children
        return Tiled(kept, summed, low, high, term, tuple(batch), self.tile)


@dataclass(eq=False, repr=False)
class Array(Tensor):
    """Memory that the caller passes: an input, or the place of a result. Strides count elements.

    A frozen array holds the same values on every call, so what depends on it alone is computed once.
    """

    slot: int
    dtype: DType
    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...]
    frozen: bool


@dataclass(eq=False, repr=False)
class Slice(Array):
    """A part of the array in `slot`, which begins `start` elements into it."""

    start: Extent


class _InterningStages(_Interning):
    def __call__(cls, axes: Any, over: Any, combiner: Any, body: Any, precision: Any = "highest") -> Any:
        if not over:  # nothing is combined
            combiner, precision = None, "highest"
        return super().__call__(axes, over, combiner, body, precision)


@dataclass(eq=False, repr=False)
class Stage(Tensor, metaclass=_InterningStages):
    """`stage[axes] = body`, combined over the axes in `over` if there are any.

    `precision` allows shortcuts in a sum of products. A rewrite that drops it makes the sum slower, and never wrong.
    """

    axes: tuple[Axis, ...]
    over: tuple[Axis, ...]
    combiner: Combiner | None
    body: Expr
    precision: Precision = "highest"

    def __post_init__(self) -> None:
        self.dtype, self.children = self.body.dtype, (self.body,)

    def with_loops(self, axes: Iterable[Axis], over: Iterable[Axis], body: Expr) -> Stage:
        """A stage that combines as this one does."""
        return Stage(tuple(axes), tuple(over), self.combiner, body, self.precision)

    @cached_property  # not at once, since a trace may learn an extent late
    def shape(self) -> tuple[Extent, ...]:  # type: ignore[override]
        return tuple([axis.extent for axis in self.axes])


@dataclass(eq=False, repr=False)
class Scatter(Tensor):
    """`scatter[axes] = initial`, then updated with `body` at `subscripts` for every point of `over`.

    Points go in row-major order. What falls outside is dropped.
    """

    axes: tuple[Axis, ...]
    initial: Expr
    over: tuple[Axis, ...]
    subscripts: tuple[Expr, ...]
    combiner: Update
    body: Expr

    def __post_init__(self) -> None:
        self.dtype, self.children = self.body.dtype, (self.initial, *self.subscripts, self.body)
        self.shape = tuple([axis.extent for axis in self.axes])

    def rebuilt(self, children: Sequence[Any]) -> Scatter:
        return type(self)(self.axes, children[0], self.over, tuple(children[1:-1]), self.combiner, children[-1])


class Disjoint(Scatter):
    """One that is known to hit no place twice, though its subscripts do not show it."""


@dataclass(eq=False, repr=False)
class Sort(Tensor):
    """For each point of `axes`, the values of `along` with the `count` least integer `key`s. Ties keep their order.

    None of those keys is greater than `bound`.
    """

    axes: tuple[Axis, ...]
    along: Axis
    count: Extent
    key: Expr
    bound: Expr

    def __post_init__(self) -> None:
        self.dtype, self.children = INT64, (self.key, self.bound)
        self.shape = (*(axis.extent for axis in self.axes), self.count)

    def rebuilt(self, children: Sequence[Any]) -> Node:
        return Sort(self.axes, self.along, self.count, *children)


@dataclass(eq=False, repr=False)
class Carry(Expr):
    """What a `Recurrence` carries into its current step."""

    dtype: DType
    reads = True

    def __post_init__(self) -> None:
        self.bounds = self.dtype.limits


@dataclass(eq=False, repr=False)
class Recurrence(Tensor):
    """A scan with one number for its state, at each point of `axes`. Its last dimension is the steps, `along`."""

    axes: tuple[Axis, ...]
    along: Axis
    emitted: Expr
    initial: Expr
    updated: Expr

    def __post_init__(self) -> None:
        self.dtype, self.children = self.emitted.dtype, (self.emitted, self.initial, self.updated)
        self.shape = tuple([axis.extent for axis in (*self.axes, self.along)])

    def rebuilt(self, children: Sequence[Any]) -> Node:
        return Recurrence(self.axes, self.along, *children)


@dataclass(eq=False, repr=False)
class State(Tensor):
    """What a scan carries into its current step."""

    dtype: DType
    shape: tuple[Extent, ...]
    unique = True


@dataclass(eq=False, repr=False)
class Scan(Node):
    """`states = initial`, then for `step` in `range(length)`: record `emitted`, and `states = updated`.

    The loop's body is whatever depends on `step` or `states`; all else is computed outside it.
    """

    step: LoopCounter
    length: Extent
    states: tuple[State, ...]
    initial: tuple[Tensor, ...]
    updated: tuple[Tensor, ...]
    emitted: tuple[Tensor, ...]

    def __post_init__(self) -> None:
        self.children = (*self.initial, *self.updated, *self.emitted)

    @property
    def variables(self) -> tuple[LoopCounter | State, ...]:
        """What has a value only inside the loop."""
        return (self.step, *self.states)

    def emitting(self, emitted: Sequence[Tensor]) -> Scan:
        return self.rebuilt([*self.initial, *self.updated, *emitted])

    def rebuilt(self, children: Sequence[Any]) -> Scan:
        count = len(self.states)
        parts = children[:count], children[count : 2 * count], children[2 * count :]
        more = [getattr(self, name) for name in self.__match_args__[len(Scan.__match_args__) :]]
        return type(self)(self.step, self.length, self.states, *map(tuple, parts), *more)


class While(Scan):
    """A scan whose last state says where it is still running. Once that is nowhere, steps change nothing."""


@dataclass(eq=False, repr=False)
class Sweep(Scan):
    """A loop whose steps have their own extents. Its first state is a table, with a row of `sizes` for each step.

    The steps come in chains, each `chain` long. No two of those touch the same place of a state.
    """

    sizes: tuple[Size, ...]
    chain: Extent

    @property
    def variables(self) -> tuple[LoopCounter | State, ...]:
        return (*super().variables, *self.sizes)


@dataclass(eq=False, repr=False)
class Scanned(Tensor):
    """A result of a scan: the final states come first, then each emitted tensor stacked along a new axis 0."""

    scan: Scan
    position: int

    def __post_init__(self) -> None:
        source = (*self.scan.states, *self.scan.emitted)[self.position]
        self.dtype, self.children = source.dtype, (self.scan,)
        self.shape = source.shape if self.is_final else (self.scan.length, *source.shape)

    @property
    def is_final(self) -> bool:
        return self.position < len(self.scan.states)

    def rebuilt(self, children: Sequence[Any]) -> Node:
        return type(self)(children[0], *(getattr(self, name) for name in self.__match_args__[1:]))


@dataclass(eq=False, repr=False)
class Sampled(Scanned):
    """Row `n` is what a scan emitted at step `n * period`. The steps after the last of those have one more row."""

    period: int
    rows: Extent

    def __post_init__(self) -> None:
        super().__post_init__()
        self.shape = (self.rows, *self.shape[1:])


@dataclass(frozen=True)
class Program:
    """Writes each of `results` to its array in `outputs`.

    Slots number the inputs, then the outputs, then the symbols. A run-time check is an ordinary result that
    the caller inspects, so nothing below the tracer has a path for errors.
    """

    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    results: tuple[Tensor, ...]
    symbols: tuple[Symbol, ...] = ()


def in_order(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Axes in order of creation: the order of a set would differ from run to run."""
    return tuple(sorted(axes, key=lambda axis: axis.serial))


def identity_of(combiner: Combiner, dtype: DType) -> int | float:
    """What `combiner` gives over no elements."""
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    assert dtype is not BOOL or combiner in ("maximum", "minimum")
    return {"add": 0, "mul": 1, "maximum": low, "minimum": high}[combiner]
