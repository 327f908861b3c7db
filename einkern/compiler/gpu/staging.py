"""Brings a contraction's operands to shared memory, one slice of the reduction ahead of the arithmetic."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from einkern.compiler.gpu.contractions import Contraction
from einkern.compiler.gpu.emitter import Emitter
from einkern.compiler.gpu.memory import Held, Memory
from einkern.compiler.measures import ceil_div, extent_of, length
from einkern.ir import affine, build, traverse
from einkern.ir.build import unravel
from einkern.ir.gpu import VECTOR_BYTES, Barrier
from einkern.ir.nodes import Axis, Expr


class Span(NamedTuple):
    """The `size` consecutive points of `axes` that a block works on, from `start`."""

    axes: tuple[Axis, ...]
    size: int
    start: Expr

    @property
    def has_tail(self) -> bool:
        return affine.common_factor(extent_of(self.axes)) % self.size > 0

    def run_length(self, longest: int) -> int:
        """The most neighbouring points, up to `longest`, that lie along its innermost axis."""
        return math.gcd(affine.common_factor(self.axes[-1].extent), longest, self.size)


class BlockTile:
    """A kernel in which each block computes `rows` x `columns` outputs, taking `depth` terms at a time."""

    def __init__(self, work: Contraction, memory: Memory, rows: int, columns: int, depth: int, threads: int) -> None:
        down = Axis("down", affine.pieces(extent_of(work.rows.axes), rows))
        across = Axis("across", affine.pieces(extent_of(work.columns.axes), columns))
        grid = (*work.batch, down, across)
        self.code = Emitter(memory, extent_of(grid), threads, needs_registers=True)
        place = unravel(self.code.block, grid)
        self.batch = {axis: place[axis] for axis in work.batch}
        self.rows = Span(work.rows.axes, rows, affine.multiply(place[down], rows))
        self.columns = Span(work.columns.axes, columns, affine.multiply(place[across], columns))
        self.slices = affine.pieces(extent_of(work.nest.over), depth)
        self.turn = Axis("turn", affine.extent(affine.add(self.slices, 1)))
        self.terms = Span(work.nest.over, depth, affine.multiply(self.turn, depth))

    @contextmanager
    def within(self, name: str, span: Span, first: Expr, lane: Axis | None = None) -> Iterator[dict[Axis, Expr]]:
        """The values of the span's axes at `first + lane` points into it. What follows is skipped beyond their end."""
        count = length(lane) if lane else 1
        run = Axis(name, affine.quotient(extent_of(span.axes), count))
        with self.code.bind(run, affine.floordiv(affine.add(span.start, first), count)):
            yield unravel(affine.combine([(run, count), (lane if lane and count > 1 else 0, 1)]), span.axes)

    def pipeline(self, panels: Sequence["Panel"], compute: Callable[[Expr, Expr], None]) -> None:
        """Each turn fetches one slice while `compute(slice, side)` works on the last, in the panels' other side."""
        code, turn = self.code, self.turn
        has_next = build.apply("lt", turn, affine.index(self.slices))
        with code.loop(turn):
            with code.when(has_next):
                for panel in panels:
                    panel.fetch()
            with code.when(build.apply("lt", affine.index(0), turn)):
                compute(affine.add(turn, -1), affine.mod(affine.add(turn, 1), 2))
            with code.when(has_next):
                for panel in panels:
                    panel.share(affine.mod(turn, 2))
            code.add(Barrier())


class Panel:
    """One operand's slice. Neighbouring threads fetch along whichever of its two dimensions is closer in memory.

    In shared memory the terms are the outer dimension, unless it `keeps_order` and they are the closer one.
    """

    def __init__(self, tile: BlockTile, name: str, operand: Expr, span: Span, keeps_order: bool = False) -> None:
        self.tile, self.operand, self.span = tile, operand, span
        code, loads = tile.code, traverse.loads(operand)
        self.along, self.other = sorted(
            (span, tile.terms), key=lambda s: (code.memory.transactions(loads, s.axes[-1]), -length(s.axes[-1]))
        )
        self.lane = Axis("lane", self._run_length())
        self.runs = span.size * tile.terms.size // length(self.lane)
        self.step = Axis("step", ceil_div(self.runs, length(code.thread)))
        self.slot = affine.combine([(self.step, length(code.thread)), (code.thread, 1)])
        each = self.along.size // length(self.lane)
        self.first, self.line = (
            affine.multiply(affine.mod(self.slot, each), length(self.lane)),
            affine.floordiv(self.slot, each),
        )

        self.terms_are_inner = keeps_order and self.along is tile.terms
        outer, inner = (span, tile.terms) if self.terms_are_inner else (tile.terms, span)
        self.stride = padded(inner.size, operand.dtype.size)
        self.shared: Held = code.array(name, operand.dtype, (2, outer.size, self.stride), "shared")
        self.next = code.registers(f"next_{name}", operand.dtype, (self.step, self.lane))

    def subscripts(self, side: Expr, point: Expr, term: Expr) -> tuple[Expr, ...]:
        return (side, point, term) if self.terms_are_inner else (side, term, point)

    def fetch(self) -> None:
        tile, code = self.tile, self.tile.code
        with self._each_run():
            if self.span.has_tail or tile.terms.has_tail:
                code.assign(self.next, build.const(0, self.operand.dtype), [self.lane])
            with (
                tile.within("line", self.other, self.line) as line,
                tile.within("run", self.along, self.first, self.lane) as run,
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
