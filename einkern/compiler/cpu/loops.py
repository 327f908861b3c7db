"""The stretch of an axis that one task covers, and the loops that go through it in whole tiles and tails."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from einkern.compiler.cpu.bounds import FAR, Interval, most_blocks
from einkern.ir import affine, build
from einkern.ir.dtypes import INT64
from einkern.ir.loops import Block, Loop, When
from einkern.ir.nodes import MAX_EXTENT, Axis, Expr, Extent

# (where it starts, how many values it has room for, how many of them there are if that is not all)
Piece = Callable[[Extent, int, Expr | None], Block]


class Span(NamedTuple):
    """The indices `start` to `start + length`."""

    start: Expr
    length: Expr
    lengths: list[int] | None  # every value that `length` takes, unless it is dynamic
    origin: Expr  # where its scratch memory begins, which may be before index 0
    room: Extent  # in that memory


class Tasks:
    """One for each block of the axes `roots`, the last varying fastest."""

    def __init__(self, roots: Sequence[Extent], blocks: Sequence[int]) -> None:
        self.blocks = blocks
        pairs = zip(roots, blocks, most_blocks(roots, blocks), strict=True)
        self.counts = [affine.pieces(extent, block) if most > 1 else 1 for extent, block, most in pairs]
        self.task = Axis("task", affine.product(*self.counts))
        self.coordinates: list[Expr] = []
        rest: Expr = self.task
        for count in reversed(self.counts):
            divisor = affine.index(build.larger(count, 1))
            self.coordinates.insert(0, build.apply("mod", rest, divisor))
            rest = build.apply("floordiv", rest, divisor)

    def span(self, interval: Interval, extent: Extent) -> Span:
        size, first = int(interval.size(self.blocks)), interval.first(self.blocks)
        moves = [(n, step * self.blocks[n]) for n, step in interval.steps if self.counts[n] != 1]
        origin = affine.combine([(self.coordinates[n], move) for n, move in moves], first)
        start = affine.index(build.larger(origin, 0))
        lengths = self._lengths(first, size, moves, extent)
        length: Extent = affine.subtract(build.smaller(affine.add(origin, size), extent), start)
        length = build.smaller(build.larger(length, 0), lengths[-1] if lengths else size)
        if lengths and len(lengths) == 1:
            length = lengths[0]
        if moves and size < FAR:
            return Span(start, affine.index(length), lengths, origin, size)
        room = build.smaller(size, extent) if moves else size if size < 64 and not lengths else length
        return Span(start, affine.index(length), lengths, start, room)

    def _lengths(self, first: int, size: int, moves: list[tuple[int, int]], extent: Extent) -> list[int] | None:
        shifts = [[move * c for c in range(count)] for n, move in moves if isinstance(count := self.counts[n], int)]
        if not isinstance(extent, int) or len(shifts) < len(moves):
            return None
        origins = {first + sum(shift) for shift in itertools.product(*shifts)}
        return sorted({max(min(origin + size, extent) - max(origin, 0), 0) for origin in origins})


def repeat(name: str, count: Expr, body: Callable[[Expr], Block], unroll: bool = False) -> Block:
    """`body(n)` for `n` in `range(count)`."""
    least, most = count.bounds
    if least == most and (unroll or most <= 1):
        return tuple(statement for n in range(most) for statement in body(affine.index(n)))
    if most <= 1:
        return (When(build.apply("lt", affine.index(0), count), body(affine.index(0))),) if most == 1 else ()
    counter = Axis(name, most)
    return (Loop(counter, affine.index(0), count, body(counter)),)


def let(name: str, value: Expr, body: Callable[[Expr], Block]) -> Block:
    """`body(value)` for a length that is read from memory. As the counter of one step, it is read only once."""
    counter = Axis(name, MAX_EXTENT + 1)
    return (Loop(counter, value, affine.add(value, 1), body(counter)),)


def tiles(name: str, start: int, count: Extent, size: int, piece: Piece) -> Block:
    return repeat(name, affine.index(count), lambda n: piece(affine.combine([(n, size)], start), size, None))


def in_tiles(name: str, span: Span, size: int, lanes: int, piece: Piece) -> Block:
    whole = tiles(name, 0, affine.floordiv(span.length, size), size, piece)
    return whole + tails(span.length, span.lengths, size, lanes, piece)


def in_even_tiles(name: str, span: Span, size: int, piece: Piece) -> Block:
    """A tile of a few rows waits on its own accumulators, so a short remainder takes rows from the tile before it."""
    uneven = [length for length in span.lengths or () if length > size and 0 < 2 * (length % size) < size]
    if len(uneven) != 1 or not span.lengths:
        return in_tiles(name, span, size, 1, piece)
    (length,) = uneven
    is_uneven, start = build.apply("eq", span.length, affine.index(length)), (length // size - 1) * size
    half, odd = divmod(length - start, 2)
    last = tiles(name, start, 2 - odd, half, piece) + tiles(name, start + half, odd, half + 1, piece)
    count = affine.subtract(affine.floordiv(span.length, size), build.cast(is_uneven, INT64))
    others = [other for other in span.lengths if other != length]
    return tiles(name, 0, count, size, piece) + when(is_uneven, last) + tails(span.length, others, size, 1, piece)


def tails(length: Expr, lengths: list[int] | None, size: int, lanes: int, piece: Piece) -> Block:
    """What is left of `length` after whole tiles of `size`.

    Each known remainder gets a tile of its own. A dynamic one is taken in powers of two, then in one masked vector.
    """
    statements: Block = ()
    for count in lengths or ():
        if rest := count % size:
            statements += when(build.apply("eq", length, affine.index(count)), piece(count - rest, rest, None))
    if lengths is not None or size == 1:
        return statements
    left = affine.mod(length, size)
    done = affine.multiply(affine.floordiv(length, size), size)
    for width in (lanes << n for n in reversed(range((size // lanes - 1).bit_length()))):
        at = affine.add(done, affine.multiply(affine.floordiv(left, 2 * width), 2 * width))
        statements += when(build.apply("le", affine.index(width), affine.mod(left, 2 * width)), piece(at, width, None))
    if lanes > 1:
        at, active = affine.add(done, affine.multiply(affine.floordiv(left, lanes), lanes)), affine.mod(left, lanes)
        statements += when(build.apply("lt", affine.index(0), active), piece(at, lanes, active))
    return statements


def when(test: Expr, body: Block) -> Block:
    return body if test is build.TRUE else () if test is build.FALSE else (When(test, body),)
