"""A contraction on ordinary cores: a tile of outputs for each block, and a smaller one in each thread's registers."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from einkern.compiler.gpu.accumulators import Accumulators, store
from einkern.compiler.gpu.contractions import Contraction
from einkern.compiler.gpu.emitter import PROCESSORS, THREADS, Emitter, at
from einkern.compiler.gpu.memory import Memory
from einkern.compiler.gpu.staging import BlockTile, Panel, Span, padded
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

    def write(self, memory: Memory) -> tuple[Emitter, str]:
        work, reduction = self.work, self.work.nest.reduction
        assert reduction
        down, across = min(self._options(), key=lambda cuts: self._cost(*cuts))
        depth = self._depth(down, across)
        tile = BlockTile(work, memory, down.block, across.block, depth, down.threads * across.threads)
        code = tile.code
        rows = _Share("row", down, affine.floordiv(code.thread, across.threads), tile.rows)
        columns = _Share("column", across, affine.mod(code.thread, across.threads), tile.columns)
        local, terms = (*rows.local, *columns.local), affine.index(extent_of(reduction.over))

        def each_output(action: Callable[[dict[Axis, Expr], dict[Axis, Expr], list[Axis]], None]) -> None:
            """`action(values of the output axes, values of `local`, the axes that are still to unroll)`."""
            lane = Axis("lane", tile.columns.run_length(length(columns.lane)))
            piece = Axis("piece", length(columns.lane) // length(lane))
            first = affine.multiply(piece, length(lane))
            with (
                code.unrolled(*rows.local),
                tile.within("at_row", tile.rows, rows.point) as row,
                code.unrolled(columns.group, piece),
                tile.within("at_column", tile.columns, affine.add(columns.first, first), lane) as column,
            ):
                action(tile.batch | row | column, {columns.lane: affine.add(first, lane)}, [lane])

        def hold(part: Expr) -> Expr:
            held = code.registers("fixed", part.dtype, local)
            code.assign(held, build.const(0, part.dtype), local)
            with code.when(build.apply("lt", affine.index(0), terms)):  # or its loads may be out of bounds
                each_output(
                    lambda values, own, lanes: code.assign(at(held, own), traverse.substitute(part, values), lanes)
                )
            return held

        registers = {part: hold(part) for part in work.fixed}
        sides = (("left", work.rows, rows), ("right", work.columns, columns))
        panels = {Panel(tile, name, part, share.span): share for name, side, share in sides for part in side.operands}
        sums = Accumulators(code, reduction.combiner, work.body.dtype, local, tile.slices, depth, _LONGEST_SUM)

        def compute(which: Expr, side: Expr) -> None:
            term = Axis("term", depth)
            exists = build.apply("lt", affine.combine([(which, depth), (term, 1)]), terms)
            needs_test = tile.terms.has_tail and not work.is_sum_of_products
            with code.unrolled(term), code.when(exists if needs_test else build.TRUE):
                for panel, share in panels.items():
                    registers[panel.operand] = held = code.registers(
                        f"{share.name}_values", panel.operand.dtype, share.local
                    )
                    code.assign(held, panel.shared[panel.subscripts(side, share.point, term)], share.local)
                sums.take(traverse.replace(work.body, registers))
            sums.end_step(which)

        tile.pipeline(list(panels), compute)
        total = sums.finish()
        each_output(lambda values, own, lanes: store(code, work.nest, at(total, own), values, lanes))
        return code, f"{describe(tile)}; a thread holds {down.thread} x {across.thread}"

    def _options(self) -> Iterator[tuple[_Cut, _Cut]]:
        work = self.work
        staged = (*work.rows.operands, *work.columns.operands)
        arithmetic = total_instructions(work.body) - sum(map(total_instructions, (*staged, *work.fixed)))
        words = sum(ceil_div(part.dtype.size, 4) for part in (work.body, *work.fixed))
        most = 16 if arithmetic > 4 or len(staged) > 2 else 64 // words
        for down, across in itertools.product(_CUTS, _CUTS):
            if 2 * WARP <= down.threads * across.threads <= THREADS and down.thread * across.thread <= most:
                yield down, across

    def _cost(self, down: _Cut, across: _Cut) -> float:
        """The time of the busiest processor, for one term."""
        work = self.work
        blocks = ceil_div(volume(work.rows.axes), down.block) * ceil_div(volume(work.columns.axes), across.block)
        turns = ceil_div(blocks * volume(work.batch), PROCESSORS)
        arithmetic = down.block * across.block * (1 + 2 / down.thread + 2 / across.thread)
        idling = max(THREADS / (turns * down.threads * across.threads), 1)
        return turns * (arithmetic + _STAGING_COST * (down.block + across.block)) * idling

    def _depth(self, down: _Cut, across: _Cut) -> int:
        sides = ((self.work.rows, down), (self.work.columns, across))
        line = sum(
            padded(cut.block, part.dtype.size) * part.dtype.size for side, cut in sides for part in side.operands
        )
        fetched = sum(cut.block * len(side.operands) for side, cut in sides) / (down.threads * across.threads)
        depth = 16 if fetched <= 0.75 and volume(self.work.nest.over) > 8 else 8
        while 2 * depth * line > MOST_SHARED_BYTES:
            depth //= 2
        return depth


def describe(tile: BlockTile) -> str:
    rows, columns, terms = (
        f"{span.size} of ({', '.join(axis.name for axis in span.axes)})"
        for span in (tile.rows, tile.columns, tile.terms)
    )
    return f"a block computes {rows} x {columns}, staging {terms} at a time in shared memory"
