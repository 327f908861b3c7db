"""Which part of each tensor a task touches, as a function of the block of the root's axes that the task covers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from einkern.compiler.measures import ceil_div
from einkern.ir import affine
from einkern.ir.nodes import MAX_EXTENT, Axis, Expr, Extent

FAR = 1 << 24  # an interval this long is that of a dynamic axis


class Interval(NamedTuple):
    """The indices `sum(step * root[n] for n, step in steps) + (low to high)`, as `root` runs over a block."""

    steps: tuple[tuple[int, int], ...]
    low: int
    high: int

    @staticmethod
    def whole(extent: Extent) -> Interval:
        return Interval((), 0, affine.greatest(extent) - 1)

    def size(self, blocks: Sequence[float]) -> float:
        size: float = self.high - self.low + 1
        for n, step in self.steps:
            size += abs(step) * (blocks[n] - 1)
        return size

    def mean_size(self, extent: int, blocks: Sequence[float], counts: Sequence[int]) -> float:
        """Without what the blocks at the ends have outside `extent`, as they do where a reader pads."""
        size = self.size(blocks)
        if len(self.steps) != 1:
            return size
        ((n, step),) = self.steps
        overlap = max(size - abs(step) * blocks[n], 0)
        return min(size, overlap + (extent - overlap) / counts[n])

    def first(self, blocks: Sequence[int]) -> int:
        """The least index, in the first block."""
        return self.low + sum(min(step, 0) * (blocks[n] - 1) for n, step in self.steps)

    def within(self, blocks: Sequence[Interval]) -> Interval:
        """The same indices in terms of another root, under which this one's axes cover `blocks`."""
        return _sum([(Interval((), self.low, self.high), 1), *((blocks[n], step) for n, step in self.steps)], 0)

    def union(self, other: Interval, extent: Extent) -> Interval:
        if self.steps != other.steps:
            return Interval.whole(extent)
        return Interval(self.steps, min(self.low, other.low), max(self.high, other.high))

    def partitions(self, extent: Extent, roots: Sequence[Extent], blocks: Sequence[int], counts: Sequence[int]) -> bool:
        """Whether the blocks along its own axes cover each of `extent` indices exactly once."""
        covered: Extent = int(self.size(blocks))
        for move, n in sorted((step * blocks[n], n) for n, step in self.steps if counts[n] > 1):
            if move != covered:
                return False
            step = move // blocks[n]
            if isinstance(roots[n], int):
                covered = move * counts[n]
            else:
                covered = extent if roots[n] is affine.pieces(extent, step) else affine.product(step, roots[n])
        first = self.first(blocks)
        return first <= 0 and affine.subtract(affine.add(first, covered), extent).bounds[0] >= 0


Region = tuple[Interval, ...]  # one for each dimension


def interval_of(subscript: Expr, bounds: Mapping[Axis, Interval], extent: Extent) -> Interval:
    """Where `subscript` goes when some of its axes stay within `bounds`, and the others do not."""
    if isinstance(subscript, Axis) and subscript in bounds:
        return bounds[subscript]
    terms, offset = affine.terms(subscript)
    interval = _sum([(_of_term(term, bounds), factor) for term, factor in terms], offset)
    is_local = interval.high - interval.low < min(affine.greatest(extent) - 1, FAR) and affine.cannot_overflow(
        subscript
    )
    return interval if is_local else Interval.whole(extent)


def _of_term(term: Expr, bounds: Mapping[Axis, Interval]) -> Interval:
    match affine.as_division(term):
        case "floordiv", Axis() as axis, by if axis in bounds and all(step % by == 0 for _, step in bounds[axis].steps):
            steps, low, high = bounds[axis]
            return Interval(tuple((n, step // by) for n, step in steps), low // by, high // by)
    return bounds[term] if isinstance(term, Axis) and term in bounds else Interval((), *term.bounds)


def align(region: Region, wanted: Region, extents: Sequence[Extent]) -> list[Interval]:
    """The part of each root axis for which `region` moves from task to task as `wanted` does under another root."""
    blocks = [Interval.whole(extent) for extent in extents]
    for interval, goal in zip(region, wanted, strict=True):
        rest = goal.steps
        for n, factor in sorted(interval.steps, key=lambda pair: -pair[1]):
            steps = tuple((m, step // factor) for m, step in rest if step > 0 < factor and step % factor == 0)
            if steps:
                blocks[n] = Interval(steps, 0, min(step for _, step in steps) - 1)
                rest = tuple(pair for pair in rest if pair[0] not in dict(steps))
    return blocks


def _sum(parts: Sequence[tuple[Interval, int]], offset: int) -> Interval:
    low, high, steps = offset, offset, dict[int, int]()
    for interval, factor in parts:
        low += factor * (interval.low if factor > 0 else interval.high)
        high += factor * (interval.high if factor > 0 else interval.low)
        for n, step in interval.steps:
            if steps.get(n, 0) * factor * step < 0:  # moving against each other, they go further than their sum
                return Interval((), -MAX_EXTENT, MAX_EXTENT)
            steps[n] = steps.get(n, 0) + factor * step
    return Interval(tuple(sorted(steps.items())), low, high)


def stays_within(read: Region, written: Region, counts: Sequence[int]) -> bool:
    """Whether a task reads only its own part of a tensor that the tasks partition as `written`."""
    return all(a == b or all(counts[n] == 1 for n, _ in b.steps) for a, b in zip(read, written, strict=True))


def most_blocks(roots: Sequence[Extent], blocks: Sequence[int]) -> list[int]:
    """How many blocks there can be along each axis. A dynamic one is whole only if its block holds any extent."""
    return [max(ceil_div(affine.greatest(extent), block), 1) for extent, block in zip(roots, blocks, strict=True)]


def is_partition(
    region: Region, shape: Sequence[Extent], roots: Sequence[Extent], blocks: Sequence[int], counts: Sequence[int]
) -> bool:
    """Whether the tasks, between them, cover each element of a tensor exactly once. `counts` is `most_blocks`."""
    moving = sorted(n for interval in region for n, _ in interval.steps if counts[n] > 1)
    if moving != [n for n, count in enumerate(counts) if count > 1]:
        return False
    return all(
        interval.partitions(extent, roots, blocks, counts) for interval, extent in zip(region, shape, strict=True)
    )
