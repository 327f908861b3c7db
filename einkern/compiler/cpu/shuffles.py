"""Rearrangements of lanes, built from two-source shuffles that every vector unit does well."""

from collections.abc import Callable, Sequence

from einkern.ir.loops import Shuffle
from einkern.ir.nodes import Expr


def broadcast(value: Expr, lanes: int) -> Expr:
    return value if value.lanes == lanes else Shuffle((value,), (0,) * lanes)


def part(vector: Expr, start: int, count: int) -> Expr:
    return vector if count == vector.lanes else Shuffle((vector,), tuple(range(start, start + count)))


def pick(sources: Sequence[Expr], picks: Sequence[tuple[int, int]]) -> Expr:
    """The vector whose lanes are `sources[n][lane] for n, lane in picks`. All have one length."""
    lanes = len(picks)
    if len(sources) <= 2:
        return Shuffle(tuple(sources), tuple(n * lanes + lane for n, lane in picks))
    halves = [
        pick(sources[:2], [(n, lane) if n < 2 else (0, 0) for n, lane in picks]),
        pick(sources[2:], [(n - 2, lane) if n >= 2 else (0, 0) for n, lane in picks]),
    ]
    return pick(halves, [(int(n >= 2), position) for position, (n, _) in enumerate(picks)])


def transpose(rows: Sequence[Expr]) -> list[Expr]:
    """The columns of a matrix. Its numbers of rows and of lanes are powers of two.

    Moving lanes is cheap only within 16 bytes, so squares that wide are turned first, and then moved whole.
    """
    width = rows[0].lanes
    side = min(len(rows), width, 16 // rows[0].dtype.size)
    squares = [_zip(rows[top : top + side], side, 1) for top in range(0, len(rows), side)]
    columns = [_transpose_blocks(vectors, side) for vectors in zip(*squares, strict=True)]
    return [columns[n % side][n // side] for n in range(width)]


def fold(vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Combines the lanes pairwise, down to one."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(part(vector, 0, half), part(vector, half, half))
    return vector


def _join(first: Expr, second: Expr) -> Expr:
    return Shuffle((first, second), tuple(range(2 * first.lanes)))


def _transpose_blocks(rows: Sequence[Expr], block: int) -> list[Expr]:
    """The columns of a matrix whose elements are `block` lanes each."""
    vectors, lanes = list(rows), len(rows) * block
    if lanes <= rows[0].lanes:
        vectors = _zip(rows, rows[0].lanes, block)
        return [part(vector, start, lanes) for vector in vectors for start in range(0, vector.lanes, lanes)]
    while vectors[0].lanes < lanes:
        vectors = [_join(a, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    halves = [tuple(n for n in range(2 * lanes) if n // block % 2 == odd) for odd in (0, 1)]
    for _ in range(len(vectors).bit_length() - 1):
        vectors = [Shuffle(pair, half) for half in halves for pair in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors


def _zip(rows: Sequence[Expr], span: int, block: int) -> list[Expr]:
    """Within every `span` lanes, a block from each row in turn, running on from one vector to the next."""
    vectors, lanes, half = list(rows), rows[0].lanes, len(rows) // 2
    firsts = [n for n in range(0, lanes, block) if n % span < span // 2]
    low = [first + source + n for first in firsts for source in (0, lanes) for n in range(block)]
    for _ in range(len(rows).bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [Shuffle(pair, tuple(n + shift for n in low)) for pair in pairs for shift in (0, span // 2)]
    return vectors
