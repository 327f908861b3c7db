"""The unit of a schedule: one loop nest that writes one tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from einkern.compiler.measures import has_reuse, length
from einkern.ir import traverse
from einkern.ir.nodes import Axis, Combiner, Expr, Load, Scan, Tensor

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
    stops: Mapping[Axis, Expr] = field(default_factory=dict)  # where it ends sooner for some outputs than for others


@dataclass(frozen=True, eq=False)
class Nest:
    """`tensor[subscripts] = value` for all `axes`. Axes, and those of the reduction, go outermost first."""

    tensor: Tensor
    subscripts: tuple[Expr, ...]
    axes: tuple[Axis, ...]
    value: Expr
    reduction: Reduction | None = None
    # The axes along which a scatter, which adds its value in, may hit one place again. They run in order.
    colliding: frozenset[Axis] | None = None
    # Whether this is the one nest that defines `tensor`, so that any part can be computed where it is needed.
    movable: bool = True
    # Whether it overwrites what its producers may read, and so must wait for all of them.
    sealed: bool = False
    role: str = ""
    tile: Tile = field(default_factory=Tile)
    cycles: float = 0.0

    @property
    def over(self) -> tuple[Axis, ...]:
        return self.reduction.over if self.reduction else ()

    @property
    def serial(self) -> frozenset[Axis]:
        """The axes of which a tile can take only one value."""
        stops = self.reduction.stops.values() if self.reduction else ()
        return frozenset(self.colliding or ()).union(*(stop.axes for stop in stops))

    @cached_property
    def reuses(self) -> bool:
        """Whether it is a contraction: a reduction that reads each of its elements many times."""
        return self.reduction is not None and has_reuse(self.reduction.body, self.axes + self.over)

    def replacing(self, values: Mapping[Expr, Expr]) -> Nest:
        if not values:
            return self
        if reduction := self.reduction:
            stops = {axis: traverse.replace(stop, values) for axis, stop in reduction.stops.items()}
            reduction = replace(reduction, body=traverse.replace(reduction.body, values), stops=stops)
        subscripts = tuple(traverse.replace(subscript, values) for subscript in self.subscripts)
        return replace(self, subscripts=subscripts, value=traverse.replace(self.value, values), reduction=reduction)

    @cached_property
    def loads(self) -> list[Load]:
        """What it reads from memory."""
        if self.reduction is None:
            return traverse.loads(self.value, *self.subscripts)
        found = traverse.loads(self.reduction.body, self.value)
        return [load for load in found if load is not self.reduction.total]


@dataclass(frozen=True, eq=False)
class ScanLoop(Generic[T]):
    """The loop of a scan, round nests or round kernels."""

    scan: Scan
    body: list[T | ScanLoop[T]]


def leaves_of(items: Iterable[Any]) -> list[Any]:
    return [leaf for item in items for leaf in (leaves_of(item.body) if isinstance(item, ScanLoop) else [item])]


def tensors_of(nests: Iterable[Nest]) -> list[Tensor]:
    """What they read and write, in order."""
    return list(dict.fromkeys(t for nest in nests for t in (*(load.tensor for load in nest.loads), nest.tensor)))
