"""The unit of a schedule: one loop nest that writes one tensor."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from einkern.compiler.measures import has_reuse, length, serial_axes
from einkern.ir import build, ranges, traverse
from einkern.ir.dot_products import DOT_PRODUCTS, DotProduct
from einkern.ir.nodes import Apply, Axis, Combiner, Expr, Load, Precision, Reduce, Scan, Tensor, Update

T = TypeVar("T")


@dataclass(frozen=True)
class Tile:
    """How many values of each axis one step of a nest computes. Those of `vector` lie across the lanes.

    Beside a vector of outputs there may be one whole axis of the reduction, along which a read slides.
    """

    sizes: dict[Axis, int] = field(default_factory=dict)
    vector: Axis | None = None
    lanes: int = 1
    period: int = 0  # if any, each row is computed apart, and so is each of this many phases of the vector axis

    def size(self, axis: Axis) -> int:
        return self.sizes.get(axis, 1)

    def count(self, axis: Axis) -> int:
        return -(-length(axis) // self.size(axis))


@dataclass(frozen=True)
class Reduction:
    """`body` combined over `over`. In the value of its nest, `total` stands for the outcome."""

    over: tuple[Axis, ...]
    combiner: Combiner
    body: Expr
    total: Load
    precision: Precision = "highest"
    # Where one of these tests on indices fails, the term is zero, provided that `is_finite` holds.
    inside: tuple[Expr, ...] = ()
    is_finite: Expr = build.TRUE

    @property
    def expressions(self) -> list[Expr]:
        return [self.body, *self.inside, self.is_finite] if self.inside else [self.body]

    def mapping(self, change: Callable[[Expr], Expr]) -> Reduction:
        inside, is_finite = tuple(map(change, self.inside)), change(self.is_finite) if self.inside else build.TRUE
        return replace(self, body=change(self.body), inside=inside, is_finite=is_finite)


@dataclass(frozen=True)
class WholeRow:
    """Of a sort or a recurrence, whose nest takes a whole row at once. Its value is the node's first expression."""

    along: Axis
    others: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Nest:
    """`tensor[subscripts] = value` for all `axes`. Axes, and those of the reduction, go outermost first."""

    tensor: Tensor
    subscripts: tuple[Expr, ...]
    axes: tuple[Axis, ...]
    value: Expr
    reduction: Reduction | None = None
    # The axes along which a scatter may hit one place again. They run in order.
    colliding: frozenset[Axis] | None = None
    # Whether this is the one nest that defines `tensor`, so that any part can be computed where it is needed.
    movable: bool = True
    # Whether it overwrites what its producers may read, and so must wait for all of them.
    sealed: bool = False
    role: str = ""
    tile: Tile = field(default_factory=Tile)
    cycles: float = 0.0
    stops: Mapping[Axis, Expr] = field(default_factory=dict)  # the axes that end sooner in some rows than in others
    update: Update = "set"  # how a scatter's value meets what is there
    whole: WholeRow | None = None
    windowed: frozenset[Axis] = frozenset()  # the axes along which a reader wants no lanes, if another has room

    @property
    def over(self) -> tuple[Axis, ...]:
        return self.reduction.over if self.reduction else ()

    @cached_property
    def serial(self) -> frozenset[Axis]:
        """The axes of which a tile can take only one value."""
        return serial_axes(*self.expressions).union(self.colliding or (), *(stop.axes for stop in self.stops.values()))

    @property
    def expressions(self) -> list[Expr]:
        inner = self.reduction.expressions if self.reduction else self.whole.others if self.whole else []
        return [*inner, self.value, *self.subscripts, *self.stops.values()]

    @cached_property
    def reuses(self) -> bool:
        """Whether it is a contraction: a reduction that reads each of its elements many times."""
        return self.reduction is not None and has_reuse(self.reduction.body, self.axes + self.over)

    @cached_property
    def dot_product(self) -> DotProduct | None:
        """The instruction that makes and adds each of its terms, if one does."""
        return DOT_PRODUCTS.get(fused_operator(self.reduction) or "") if self.reduction else None

    def replacing(self, values: Mapping[Expr, Expr]) -> Nest:
        if not values:
            return self
        return self.mapping(lambda root: traverse.replace(root, values))

    def mapping(self, change: Callable[[Expr], Expr]) -> Nest:
        return replace(
            self,
            subscripts=tuple(map(change, self.subscripts)),
            value=change(self.value),
            reduction=self.reduction and self.reduction.mapping(change),
            whole=self.whole and replace(self.whole, others=tuple(map(change, self.whole.others))),
            stops={axis: change(stop) for axis, stop in self.stops.items()},
        )

    def substituted(self, values: Mapping[Axis, Expr], new: Mapping[Axis, Axis]) -> Nest:
        """With `values` for some of its axes. Each of those gives its place in the loops to one of `new`."""

        def moved(axes: Iterable[Axis]) -> tuple[Axis, ...]:
            return tuple(new.get(axis, axis) for axis in axes)

        nest = self.mapping(lambda root: traverse.substitute(root, values))
        if reduction := nest.reduction:
            total = traverse.substitute(reduction.total, values)
            assert isinstance(total, Load)
            reduction = replace(reduction, over=moved(reduction.over), total=total)
        colliding = None if self.colliding is None else frozenset(moved(self.colliding))
        return replace(nest, axes=moved(self.axes), reduction=reduction, colliding=colliding)

    @cached_property
    def loads(self) -> list[Load]:
        """What it reads from memory."""
        total = self.reduction and self.reduction.total
        return [load for load in traverse.loads(*self.expressions) if load is not total]


@dataclass(frozen=True, eq=False)
class ScanLoop(Generic[T]):
    """The loop of a scan, round nests or round kernels."""

    scan: Scan
    body: list[T | ScanLoop[T]]

    def has(self, kind: type[Scan]) -> bool:
        """Whether it, or a loop within it, is of that kind."""
        return isinstance(self.scan, kind) or any(isinstance(item, ScanLoop) and item.has(kind) for item in self.body)


def fused_operator(reduction: Reduction) -> str | None:
    """The one that takes two factors and a total, and so makes a term and adds it."""
    body = reduction.body
    if reduction.combiner != "add" or not isinstance(body, Apply):
        return None
    if body.op in DOT_PRODUCTS and body.args[2] is build.const(0, body.dtype):
        return body.op
    return "fma" if body.op == "mul" and body.dtype.is_float else None


def with_stops(body: Expr) -> tuple[Expr, dict[Axis, Expr]]:
    """The term of `body`, and the length of each of its ranges."""
    spans, term = ranges.unwrap(body)
    return term, {span.axis: span.steps for span in spans}


def loops_within(roots: Sequence[Expr], known: Container[Expr] = ()) -> list[Reduce]:
    """The reductions that can run where `roots` are computed, inner ones first. The others run inside those."""
    outside = frozenset[Axis]().union(*(root.axes for root in roots))
    nodes = traverse.postorder(roots, lambda node: () if node in known else node.operands)
    return [node for node in nodes if isinstance(node, Reduce) and node.axes <= outside]


def leaves_of(items: Iterable[Any]) -> list[Any]:
    return [leaf for item in items for leaf in (leaves_of(item.body) if isinstance(item, ScanLoop) else [item])]


def tensors_of(nests: Iterable[Nest]) -> list[Tensor]:
    """What they read and write, in order."""
    return list(dict.fromkeys(t for nest in nests for t in (*(load.tensor for load in nest.loads), nest.tensor)))
