"""A contraction on ordinary cores: a tile of outputs for each block, and a smaller one in each thread's registers."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from einkern.compiler.gpu.accumulators import Accumulators
from einkern.compiler.gpu.contractions import Contraction
from einkern.compiler.gpu.emitter import PROCESSORS, THREADS, at
from einkern.compiler.gpu.memory import Held
from einkern.compiler.gpu.staging import Action, BlockTile, Panel, Product, Shape, Span
from einkern.compiler.measures import ceil_div, extent_of, length, total_instructions, volume
from einkern.ir import affine, build, traverse
from einkern.ir.gpu import MOST_SHARED_BYTES, WARP
from einkern.ir.nodes import Axis, Expr

_LONGEST_SUM = 512  # a second set of accumulators is dear, so sums are blocked less finely than elsewhere
_RUN = 4  # neighbouring rows or columns in a thread: one wide load from shared memory
_STAGING_COST = 48  # of bringing an element to shared memory, in multiply-adds


class _Cut(NamedTuple):
    """How many rows or columns a block has, and how many of them a thread."""

    block: int
    thread: int

    @property
    def threads(self) -> int:
        return self.block // self.thread


_CUTS = [_Cut(128, 8), _Cut(64, 8), _Cut(64, 4), _Cut(32, 4), _Cut(32, 2), _Cut(16, 4), _Cut(16, 2)]


class _Share:
    """A thread's rows or columns: a few runs, spread out so that a warp reads shared memory without conflicts."""

    def __init__(self, name: str, cut: _Cut, thread: Expr, span: Span) -> None:
        self.name, self.span = name, span
        run = min(cut.thread, _RUN)
        self.group, self.lane = Axis(f"{name}_group", cut.thread // run), Axis(name, run)
        self.local = (self.group, self.lane)
        self.first = affine.combine([(self.group, cut.threads * run), (thread, run)])
        self.point = affine.add(self.first, self.lane)


@dataclass(frozen=True)
class Tiles:
    work: Contraction
    down: _Cut
    across: _Cut
    room: int = MOST_SHARED_BYTES

    @staticmethod
    def options(work: Contraction) -> list["Tiles"]:
        """For a kernel of its own, the best first."""
        staged = (*work.rows.operands, *work.columns.operands)
        arithmetic = total_instructions(work.body) - sum(map(total_instructions, (*staged, *work.fixed)))
        words = sum(ceil_div(part.dtype.size, 4) for part in (work.body, *work.fixed))
        most = 16 if arithmetic > 4 or len(staged) > 2 else 64 // words
        options = [
            Tiles(work, down, across)
            for down, across in itertools.product(_CUTS, _CUTS)
            if 2 * WARP <= down.threads * across.threads <= THREADS and down.thread * across.thread <= most
        ]
        return sorted(options, key=Tiles.cost)

    @staticmethod
    def filling(work: Contraction, rows: int, columns: int, room: int) -> "Tiles":
        """For a block of `THREADS`, with `room` bytes of shared memory."""
        side = math.isqrt(THREADS)
        return Tiles(work, _Cut(rows, rows // side), _Cut(columns, columns // side), room)

    @cached_property
    def shape(self) -> Shape:
        work, down, across = self.work, self.down, self.across
        threads = down.threads * across.threads
        fetched = down.block * len(work.rows.operands) + across.block * len(work.columns.operands)
        shape = Shape(
            down.block, across.block, 16 if 4 * fetched <= 3 * threads and volume(work.over) > 8 else 8, threads
        )
        while shape.depth > 1 and shape.staged_bytes(work.rows.operands, work.columns.operands) > self.room:
            shape = shape._replace(depth=shape.depth // 2)
        return shape

    @property
    def fewest_bytes(self) -> int:
        return self.shape._replace(depth=8).staged_bytes(self.work.rows.operands, self.work.columns.operands)

    def cost(self) -> float:
        """The time of the busiest processor, for one term."""
        work, down, across = self.work, self.down, self.across
        blocks = ceil_div(volume(work.rows.axes), down.block) * ceil_div(volume(work.columns.axes), across.block)
        turns = ceil_div(blocks * volume(work.batch), PROCESSORS)
        arithmetic = down.block * across.block * (1 + 2 / down.thread + 2 / across.thread)
        idling = max(THREADS / (turns * down.threads * across.threads), 1)
        return turns * (arithmetic + _STAGING_COST * (down.block + across.block)) * idling

    def begin(self, tile: BlockTile) -> Product:
        return _InRegisters(tile, self)

    def notes(self) -> str:
        return f"a thread holds {self.down.thread} x {self.across.thread}"


class _InRegisters(Product):
    def __init__(self, tile: BlockTile, way: Tiles) -> None:
        super().__init__(tile, work := way.work, way.shape.depth)
        code = self.code
        self.rows = _Share("row", way.down, affine.floordiv(code.thread, way.across.threads), tile.rows)
        self.columns = _Share("column", way.across, affine.mod(code.thread, way.across.threads), tile.columns)
        self.local = (*self.rows.local, *self.columns.local)
        self.fixed = {part: self._hold(part) for part in work.fixed}
        slices = affine.pieces(extent_of(work.over), self.depth)
        self.sums = Accumulators(code, work.combiner, work.body.dtype, self.local, slices, self.depth, _LONGEST_SUM)

    def panels(self, terms: Span) -> Sequence[Panel]:
        sides = (("left", self.work.rows, self.tile.rows), ("right", self.work.columns, self.tile.columns))
        return [Panel(self.tile, name, part, span, terms) for name, side, span in sides for part in side.operands]

    def multiply(self, panels: Sequence[Panel], terms: Span, which: Expr, side: Expr) -> None:
        code, term, values = self.code, Axis("term", self.depth), dict(self.fixed)
        exists = build.apply("lt", affine.combine([(which, self.depth), (term, 1)]), terms.total)
        needs_test = terms.has_tail and not self.work.is_sum_of_products
        with code.unrolled(term), code.when(exists if needs_test else build.TRUE):
            for panel in panels:
                share = self.rows if panel.span is self.tile.rows else self.columns
                values[panel.operand] = held = code.registers(f"{share.name}_values", panel.operand.dtype, share.local)
                code.assign(held, panel.shared[panel.subscripts(side, share.point, term)], share.local)
            self.sums.take(traverse.replace(self.work.body, values))
        self.sums.end_step(which)

    def each_output(self, action: Action) -> None:
        total = self.sums.finish()
        self._each(lambda values, own, lanes: action(values, at(total, own), lanes))

    def store(self, to: Held) -> None:
        self.code.assign(to[self.rows.point, self.columns.point], self.sums.finish(), self.local)

    def _each(self, action: Callable[[dict[Axis, Expr], dict[Axis, Expr], list[Axis]], None]) -> None:
        """`action(values of the output axes, values of `local`, the axes that are still to unroll)`."""
        code, tile, rows, columns = self.code, self.tile, self.rows, self.columns
        lane = Axis("lane", tile.columns.run_length(length(columns.lane)))
        piece = Axis("piece", length(columns.lane) // length(lane))
        first = affine.multiply(piece, length(lane))
        with (
            code.unrolled(*rows.local),
            tile.rows.within(code, "at_row", rows.point) as row,
            code.unrolled(columns.group, piece),
            tile.columns.within(code, "at_column", affine.add(columns.first, first), lane) as column,
        ):
            action(tile.batch | row | column, {columns.lane: affine.add(first, lane)}, [lane])

    def _hold(self, part: Expr) -> Expr:
        """If there are no terms its loads may be out of bounds."""
        code, safe = self.code, traverse.guard_loads(part)
        held = code.registers("fixed", part.dtype, self.local)
        code.assign(held, build.const(0, part.dtype), self.local)
        self._each(lambda values, own, lanes: code.assign(at(held, own), traverse.substitute(safe, values), lanes))
        return held
