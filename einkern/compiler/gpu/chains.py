"""Reductions of a contraction that is never stored, such as the scores of attention (`sweeps.py` finds them).

A block takes a tile of one axis, and goes along the other. At each step it computes the contractions to shared memory,
and every member of the kernel then takes its terms from there: as another contraction, or as a statistic of each row.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from einkern.compiler.gpu.accumulators import Accumulators, store
from einkern.compiler.gpu.contractions import SHORTEST_SIDE, Contraction, taken_apart
from einkern.compiler.gpu.emitter import THREADS, Emitter
from einkern.compiler.gpu.memory import Memory, power_of_two
from einkern.compiler.gpu.staging import Action, BlockTile, Engine, Product, Span, padded
from einkern.compiler.gpu.tensor_cores import TensorCores
from einkern.compiler.gpu.tiles import Tiles
from einkern.compiler.measures import ceil_div, extent_of, is_static, length, volume
from einkern.compiler.nests import Nest, loops_within
from einkern.ir import affine, build, traverse
from einkern.ir.dtypes import INT64
from einkern.ir.gpu import MOST_SHARED_BYTES, Barrier
from einkern.ir.nodes import Axis, Combiner, Expr, Precision, Recomputed, Tiled

SIDE = 64  # of a tile
_TEAM = THREADS // SIDE  # the threads that share a row's statistic
_DEEPEST = 256  # terms of a contraction that is worth making again, and that every engine adds in one run
_MOST_WORDS, _MOST_MEMBERS = 256, 8  # in the accumulators of one row; and reductions in one kernel
_NARROWEST = 32  # of the tiles that eight warps can share


class Link(NamedTuple):
    """One reduction of a chain. It has a contraction of its own, unless it has few `columns`."""

    tiled: Tiled
    combiner: Combiner
    precision: Precision
    batch: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    inner: dict[Recomputed, Contraction]

    @staticmethod
    def of(axes: Sequence[Axis], combiner: Combiner, tiled: Tiled, precision: Precision) -> Link | None:
        """None if it cannot be one."""
        loops, inner = loops_within([tiled.term]), {}
        for loop in loops:
            if not (isinstance(loop, Recomputed) and is_static(*loop.over)):
                return None
            work = taken_apart(loop.over, loop.combiner, loop.body, loop.precision, (tiled.kept,), (tiled.summed,))
            if not work or volume(loop.over) > _DEEPEST or loops_within([loop.body]):
                return None
            inner[loop] = work
        batch = tuple(axis for axis in tiled.batch if isinstance(axis, Axis))
        link = Link(tiled, combiner, precision, batch, tuple(a for a in axes if a not in (*batch, tiled.kept)), inner)
        is_sound = is_static(*link.columns) and (link.is_statistic or link.outer(tiled.term) is not None)
        return link if is_sound and _fit_together([link]) else None

    @property
    def is_statistic(self) -> bool:
        return volume(self.columns) < SHORTEST_SIDE

    @property
    def width(self) -> int:
        """How many accumulators each row has."""
        count = volume(self.columns)
        return _TEAM * count if self.is_statistic else max(power_of_two(count), _NARROWEST)

    @property
    def words(self) -> int:
        work = self.outer(self.tiled.term)
        return self.width * sum(ceil_div(part.dtype.size, 4) for part in (self.tiled, *(work.fixed if work else ())))

    def outer(self, term: Expr) -> Contraction | None:
        if self.is_statistic:
            return None
        return taken_apart((self.tiled.summed,), self.combiner, term, self.precision, (self.tiled.kept,), self.columns)


def _fit_together(links: Sequence[Link]) -> bool:
    """In registers, and in shared memory beside the widest one's operands."""
    count, words = len({loop for link in links for loop in link.inner}), [link.words for link in links]
    return len(links) <= _MOST_MEMBERS and sum(words) <= _MOST_WORDS and count <= (2 if max(words) > 128 else 3)


def is_chained(nest: Nest) -> bool:
    return nest.reduction is not None and isinstance(nest.reduction.body, Tiled)


def _link_of(nest: Nest) -> Link:
    reduction = nest.reduction
    assert reduction and isinstance(reduction.body, Tiled)
    link = Link.of(nest.axes, reduction.combiner, reduction.body, reduction.precision)
    assert link
    return link


@dataclass(frozen=True)
class ChainKernel:
    members: tuple[Nest, ...]  # which have the same axes for their batch, their rows and their terms

    @cached_property
    def links(self) -> list[Link]:
        return list(map(_link_of, self.members))

    def join(self, nest: Nest) -> ChainKernel | None:
        """If `nest`, which needs none of its members, would make one of the same contractions again."""
        first, other = self.links[0], _link_of(nest)
        ours, theirs = ((*link.batch, link.tiled.kept, link.tiled.summed) for link in (first, other))
        if [axis.extent for axis in ours] != [axis.extent for axis in theirs]:
            return None
        new = {axis: Axis(axis.name, axis.extent) for axis in other.columns} | dict(zip(theirs, ours, strict=True))
        joined = ChainKernel((*self.members, nest.substituted(new, new)))
        is_shared = any(loop in link.inner for loop in joined.links[-1].inner for link in self.links)
        return joined if is_shared and _fit_together(joined.links) else None

    def write(self, memory: Memory, capability: int) -> tuple[Emitter, str]:
        first, inner = self.links[0], {loop: work for link in self.links for loop, work in link.inner.items()}
        kept, summed = first.tiled.kept, first.tiled.summed
        grid = (*first.batch, tile := Axis("tile", affine.pieces(kept.extent, SIDE)))
        code = Emitter(memory, extent_of(grid), THREADS, needs_registers=True)
        place = build.unravel(code.block, grid)
        batch, rows = {axis: place[axis] for axis in first.batch}, Span.of((kept,), SIDE, place[tile])

        def bytes_at(width: int) -> int:
            return sum(SIDE * padded(width, loop.dtype.size) * loop.dtype.size for loop in inner)

        def engine_for(work: Contraction, columns: int, room: int) -> Engine:
            if operands := work.narrow_operands(capability):
                return TensorCores.filling(work, operands, SIDE, columns, room)
            return Tiles.filling(work, SIDE, columns, room)

        def fits(width: int) -> bool:
            outer = [(work, link.width) for link in self.links if (work := link.outer(link.tiled.term))]
            engines = [engine_for(*each, 0) for each in (*outer, *((work, width) for work in inner.values()))]
            return bytes_at(width) + max(engine.fewest_bytes for engine in engines) <= MOST_SHARED_BYTES

        uses_tensor_cores = any(work.narrow_operands(capability) for work in inner.values())
        width = next(filter(fits, (SIDE, SIDE // 2)), SIDE // (2 if uses_tensor_cores else 4))
        notes: list[str] = []

        def begin(work: Contraction, columns: Span) -> Product:
            notes.append((engine := engine_for(work, columns.size, MOST_SHARED_BYTES - bytes_at(width))).notes())
            return engine.begin(BlockTile(code, batch, rows, columns))

        step = Axis("step", affine.product(affine.pieces(summed.extent, SIDE), SIDE // width))
        terms = Span.of((summed,), width, step)._replace(has_tail=affine.common_factor(summed.extent) % SIDE > 0)
        with code.phase():
            tiles = {
                loop: code.array("tile", loop.dtype, (SIDE, padded(width, loop.dtype.size)), "shared") for loop in inner
            }
            within = affine.subtract(kept, rows.start), affine.subtract(summed, terms.start)
            held: dict[Expr, Expr] = {loop: array[within] for loop, array in tiles.items()}
            sums: list[Product | _Statistic] = []
            for link in self.links:
                term = traverse.replace(link.tiled.term, held)
                if work := link.outer(term):
                    sums.append(begin(work, Span.of(link.columns, link.width, affine.index(0))))
                else:
                    sums.append(_Statistic(code, link, term, batch, rows, width))
            low, high = (affine.multiply(end, SIDE // width) for end in self._hull(code, batch, place[tile]))
            with code.loop(step, high, low):
                for loop, work in inner.items():
                    product = begin(work, terms)
                    product.add_all()
                    product.store(tiles[loop])
                code.add(Barrier())
                # A contraction ends in a barrier, after which the tiles may be overwritten.
                for each in sorted(sums, key=lambda each: isinstance(each, Product)):
                    each.add(terms)
                if not any(isinstance(each, Product) for each in sums):
                    code.add(Barrier())
        for nest, each in zip(self.members, sums, strict=True):
            each.each_output(lambda values, total, lanes, nest=nest: store(code, nest, total, values, lanes))  # type: ignore[misc]
        made = f"{len(inner)} contraction{'s' * (len(inner) > 1)}"
        how = (
            f"a block takes {SIDE} of {kept.name}, and for each {width} of {summed.name} makes {made} in shared memory"
        )
        return code, "; ".join([how, *dict.fromkeys(notes)])

    def _hull(self, code: Emitter, batch: dict[Axis, Expr], tile: Expr) -> list[Expr]:
        """The tiles that any member needs."""
        ends, tiles = [], affine.pieces(self.links[0].tiled.summed.extent, SIDE)
        for name, widest in (("low", "minimum"), ("high", "maximum")):
            each = (traverse.substitute(getattr(x.tiled, name), batch | {x.tiled.tile: tile}) for x in self.links)
            end = functools.reduce(functools.partial(build.apply, widest), dict.fromkeys(each))
            if end.reads:
                code.assign(held := code.registers(name, INT64, ()), end)
                end = held
            ends.append(build.clamp(end, 0, tiles))
        return ends


class _Statistic:
    """A few neighbouring threads share each row."""

    def __init__(self, code: Emitter, link: Link, term: Expr, batch: dict[Axis, Expr], rows: Span, width: int) -> None:
        self.code, self.link, self.term, self.batch, self.rows = code, link, term, batch, rows
        self.row, self.member = build.divide(code.thread, _TEAM)
        steps = affine.pieces(link.tiled.summed.extent, width)
        self.sums = Accumulators(code, link.combiner, term.dtype, link.columns, steps, width // _TEAM)

    def add(self, terms: Span) -> None:
        code, lane = self.code, Axis("lane", terms.run_length(min(terms.size // _TEAM, 4)))
        run = Axis("run", terms.size // _TEAM // length(lane))
        first = affine.multiply(affine.combine([(run, _TEAM), (self.member, 1)]), length(lane))
        with (
            self.rows.within(code, "row", self.row) as row,
            code.loop(run),
            terms.within(code, "term", first, lane) as term,
        ):
            self.sums.take(traverse.substitute(self.term, self.batch | row | term), [lane])
        self.sums.end_step(affine.floordiv(terms.start, terms.size))

    def each_output(self, action: Action) -> None:
        code, total = self.code, self.sums.finish(_TEAM)
        with self.rows.within(code, "row", self.row) as row, code.when(build.apply("eq", self.member, affine.index(0))):
            action(self.batch | row, total, list(self.link.columns))
