"""Brings a contraction's operands to shared memory, one slice of the reduction ahead of the arithmetic."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from einkern.compiler.gpu.contractions import Contraction
from einkern.compiler.gpu.emitter import Emitter
from einkern.compiler.gpu.memory import Held
from einkern.compiler.measures import ceil_div, extent_of, length, round_up
from einkern.ir import affine, build, traverse
from einkern.ir.build import unravel
from einkern.ir.gpu import VECTOR_BYTES, Barrier
from einkern.ir.nodes import Axis, Expr


class Span(NamedTuple):
    """The `size` consecutive points of `axes` that a block works on, from `start`. In all there are `total`."""

    axes: tuple[Axis, ...]
    size: int
    start: Expr
    total: Expr
    has_tail: bool

    @staticmethod
    def of(axes: tuple[Axis, ...], size: int, which: Expr) -> "Span":
        total = affine.index(extent_of(axes))
        return Span(axes, size, affine.multiply(which, size), total, affine.common_factor(total) % size > 0)

    def run_length(self, longest: int) -> int:
        """The most neighbouring points, up to `longest`, that lie along its innermost axis."""
        return math.gcd(affine.common_factor(self.axes[-1].extent), longest, self.size)

    @contextmanager
    def within(self, code: Emitter, name: str, first: Expr, lane: Axis | None = None) -> Iterator[dict[Axis, Expr]]:
        """The values of its axes at `first + lane` points into it. What follows is skipped beyond their end."""
        count, position = length(lane) if lane else 1, affine.add(self.start, first)
        if self.axes[0].is_ragged:
            with code.when(build.apply("lt", position, self.total)):
                yield {self.axes[0]: position}
            return
        run = Axis(name, affine.quotient(extent_of(self.axes), count))
        with code.bind(run, affine.floordiv(position, count)):
            yield unravel(affine.combine([(run, count), (lane if lane and count > 1 else 0, 1)]), self.axes)


class BlockTile(NamedTuple):
    """The outputs of a contraction that one block computes, at these values of its batch."""

    code: Emitter
    batch: dict[Axis, Expr]
    rows: Span
    columns: Span


Action = Callable[[dict[Axis, Expr], Expr, list[Axis]], None]  # on the values of axes, a total, and lanes to unroll


class Product(ABC):
    """The accumulators of a tile, which take the terms in slices of `depth`."""

    def __init__(self, tile: BlockTile, work: Contraction, depth: int) -> None:
        self.tile, self.code, self.work, self.depth = tile, tile.code, work, depth

    @abstractmethod
    def each_output(self, action: Action) -> None:
        """After the last terms."""

    @abstractmethod
    def store(self, to: Held) -> None:
        """The whole tile, to shared memory, after the last terms."""

    @abstractmethod
    def panels(self, terms: Span) -> Sequence["Panel"]: ...

    @abstractmethod
    def multiply(self, panels: Sequence["Panel"], terms: Span, which: Expr, side: Expr) -> None:
        """Takes in the slice with this number among all, from that side of the panels."""

    def add(self, terms: Span) -> None:
        """Each turn fetches one slice of `terms` while it works on the last, in the panels' other side."""
        code, depth = self.code, self.depth
        slices = affine.pieces(terms.size or terms.total, depth)
        turn = Axis("turn", affine.greatest(slices) + 1)
        has_next = build.apply("lt", turn, affine.index(slices))
        has_tail = terms.has_tail if terms.size else affine.common_factor(terms.total) % depth > 0
        part = terms._replace(size=depth, start=affine.combine([(terms.start, 1), (turn, depth)]), has_tail=has_tail)
        with code.phase(), code.loop(turn, affine.add(slices, 1)):
            panels = self.panels(part)
            with code.when(has_next):
                for panel in panels:
                    panel.fetch()
            with code.when(build.apply("lt", affine.index(0), turn)):
                which = affine.add(affine.floordiv(terms.start, depth), turn, -1)
                self.multiply(panels, part, which, affine.mod(affine.add(turn, 1), 2))
            with code.when(has_next):
                for panel in panels:
                    panel.share(affine.mod(turn, 2))
            code.add(Barrier())

    def add_all(self, count: Expr | None = None) -> None:
        """`count` is the length of a range."""
        self.add(Span(self.work.over, 0, affine.index(0), count or affine.index(extent_of(self.work.over)), True))


class Engine(Protocol):
    """How a block of `threads` computes a tile of `rows` x `columns`, taking `depth` terms at a time."""

    @property
    def shape(self) -> "Shape": ...

    @property
    def fewest_bytes(self) -> int:
        """Of shared memory, with which it still runs well."""

    def begin(self, tile: BlockTile) -> Product: ...

    def notes(self) -> str: ...


class Shape(NamedTuple):
    rows: int
    columns: int
    depth: int
    threads: int

    def staged_bytes(self, left: Sequence[Expr], right: Sequence[Expr], keeps_order: bool = False) -> int:
        """At most, for these operands."""
        sides = [(x.dtype.size, size) for side, size in ((left, self.rows), (right, self.columns)) for x in side]
        return sum(
            round_up(2 * item * max(self.depth * padded(size, item), size * padded(self.depth, item) * keeps_order), 32)
            for item, size in sides
        )


class Panel:
    """One operand's slice. Neighbouring threads fetch along whichever of its two dimensions is closer in memory.

    In shared memory the terms are the outer dimension, unless it `keeps_order` and they are the closer one.
    """

    def __init__(
        self, tile: BlockTile, name: str, operand: Expr, span: Span, terms: Span, keeps_order: bool = False
    ) -> None:
        self.tile, self.operand, self.span, self.terms = tile, operand, span, terms
        code, loads = tile.code, traverse.loads(operand)
        self.along, self.other = sorted(
            (span, terms), key=lambda s: (code.memory.transactions(loads, s.axes[-1]), -length(s.axes[-1]))
        )
        self.lane = Axis("lane", self._run_length())
        self.runs = span.size * terms.size // length(self.lane)
        self.step = Axis("step", ceil_div(self.runs, length(code.thread)))
        self.slot = affine.combine([(self.step, length(code.thread)), (code.thread, 1)])
        each = self.along.size // length(self.lane)
        self.first, self.line = (
            affine.multiply(affine.mod(self.slot, each), length(self.lane)),
            affine.floordiv(self.slot, each),
        )

        self.terms_are_inner = keeps_order and self.along is terms
        outer, inner = (span, terms) if self.terms_are_inner else (terms, span)
        self.stride = padded(inner.size, operand.dtype.size)
        self.shared: Held = code.array(name, operand.dtype, (2, outer.size, self.stride), "shared")
        self.next = code.registers(f"next_{name}", operand.dtype, (self.step, self.lane))

    def subscripts(self, side: Expr, point: Expr, term: Expr) -> tuple[Expr, ...]:
        return (side, point, term) if self.terms_are_inner else (side, term, point)

    def fetch(self) -> None:
        tile, code = self.tile, self.tile.code
        with self._each_run():
            if self.span.has_tail or self.terms.has_tail:
                code.assign(self.next, build.const(0, self.operand.dtype), [self.lane])
            with (
                self.other.within(code, "line", self.line) as line,
                self.along.within(code, "run", self.first, self.lane) as run,
            ):
                code.assign(self.next, traverse.substitute(self.operand, tile.batch | line | run), [self.lane])

    def share(self, side: Expr) -> None:
        along = affine.add(self.first, self.lane)
        point, term = (along, self.line) if self.along is self.span else (self.line, along)
        with self._each_run():
            self.tile.code.assign(self.shared[self.subscripts(side, point, term)], self.next, [self.lane])

    @contextmanager
    def _each_run(self) -> Iterator[None]:
        code = self.tile.code
        with code.unrolled(self.step), code.when(build.apply("lt", self.slot, affine.index(self.runs))):
            yield

    def _run_length(self) -> int:
        """A thread takes neighbours only if it can load them at once; otherwise the lanes of a warp do."""
        memory, axis = self.tile.code.memory, self.along.axes[-1]
        widths = [memory.width(load, axis) for load in traverse.loads(self.operand) if axis in load.axes]
        return self.along.run_length(min(min(widths, default=1), VECTOR_BYTES // self.operand.dtype.size))


def padded(elements: int, itemsize: int) -> int:
    """The stride of a panel's lines: one wide access longer, so that a column falls in different banks."""
    return elements + VECTOR_BYTES // itemsize
