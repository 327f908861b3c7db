"""Cache blocking: chooses the block that each task of a kernel takes, by a model of work, traffic and balance."""

from __future__ import annotations

import itertools
import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from einkern.compiler import costs
from einkern.compiler.cpu.bounds import Interval, Region, is_partition, most_blocks, stays_within
from einkern.compiler.cpu.groups import Group, Member
from einkern.compiler.explain import outline
from einkern.compiler.layouts import Storage
from einkern.compiler.measures import ceil_div, known, round_up, volume
from einkern.compiler.nests import Nest
from einkern.compiler.schedule import Blocking, Schedule
from einkern.ir import affine, traverse
from einkern.ir.canonical import Canonical, canonical, joined
from einkern.ir.nodes import Axis, Extent, Load, State, Tensor
from einkern.ir.target import Target

_NEGLIGIBLE = 0.05  # of a kernel's work


class Blocker:
    """Searches once for each distinct group. Every tensor's layout is settled."""

    def __init__(self, storage: Storage, target: Target, nests: Sequence[Nest]) -> None:
        self.storage, self.target = storage, target
        # A kernel costs its share of a typical call, and of each short one. `nests` give the whole call's cycles.
        totals = {size: sum(_cycles(nest, size) for nest in nests) for size in (known, *_SHORT_CALLS)}
        self.weights = {
            size: costs.SHORT_CALLS * totals[known] / (total + costs.LAUNCH)
            for size, total in totals.items()
            if total < totals[known]
        }
        self._hashed = cache(lambda piece: canonical(piece, storage.describe))
        self._best: dict[object, tuple[tuple[int, ...], float]] = {}

    def canonical(self, group: Group) -> Canonical:
        members, scan = group.members, group.scan
        parts = [*(self._hashed(m.nest) for m in members), self._hashed(scan and (scan.step, scan.length))]
        return joined(parts, (group.blocks, *[(m.stored, *map(m.bounds.get, m.nest.axes)) for m in members]))

    def best(self, group: Group) -> Group:
        """With its blocks, and its cycles, which are infinite if it cannot run as one kernel."""
        if (digest := self.canonical(group).digest) not in self._best:
            model = _Costs(group, self)
            cycles, blocks = min(model.search(), default=(math.inf, ()), key=lambda pair: pair[0])
            self._best[digest] = model.bounded(blocks) if cycles < math.inf else blocks, cycles
        return Group(group.members, *self._best[digest], group.scan)

    def scheduled(self, group: Group, schedule: Schedule) -> Group:
        def options(every: bool) -> list[Blocking]:
            found = _Costs(group, self).search() if every else [(group.cycles, group.blocks)]
            return [
                replace(group, blocks=blocks, cycles=cycles).blocking for cycles, blocks in found if cycles < math.inf
            ]

        def subject() -> str:
            return f"kernel of {len(group.members)}, ending in {outline(group.root)}"

        return replace(group, blocks=schedule.decide(self.canonical(group).digest, subject, options).blocks)


@dataclass(frozen=True)
class _Traffic:
    """One tensor's part in the memory traffic of a task."""

    dims: list[tuple[int, int]]  # innermost first: which interval, and the extent
    itemsize: int
    share: float  # of the region that is touched
    total: float  # bytes in the whole tensor
    passes: int
    gathers: list[tuple[float, list[tuple[int, int]]]]  # if data decides the region: bytes of each load, and its axes

    def measure(self, sizes: list[float]) -> tuple[float, float]:
        """Bytes in all, and in each contiguous run, given the size of each interval."""
        size, run = float(self.itemsize), 0.0
        for interval, extent in self.dims:
            if sizes[interval] < extent:
                size *= sizes[interval]
                run = run or size
            else:
                size *= extent
        if self.gathers:
            return sum([loaded * _part(sizes, dims) for loaded, dims in self.gathers]), run or size
        return self.share * size, run or size


class _Costs:
    def __init__(self, group: Group, blocker: Blocker, size: Callable[[Extent], int] = known) -> None:
        self.group, self.storage, self.target, self.size = group, blocker.storage, blocker.target, size
        self.short = [(w, _Costs(group, blocker, short)) for short, w in blocker.weights.items() if size is known]
        self.roots = group.extents
        self.extents = list(map(size, self.roots))
        self.bounds: dict[tuple[Interval, int], int] = {}  # numbered, since most recur and every choice measures each
        members = group.members
        own = {member.nest.tensor: member for member in members}
        read = [load.tensor for member in members for load, _ in member.reads]
        self.scratch = [self._traffic(t, m.written, 1 + read.count(t)) for t, m in own.items() if not m.stored]
        self.shared = [self._traffic(t, m.written, 2) for t, m in own.items() if m.stored]
        self.shared += [self._traffic(t, region, 1) for t, region in group.reads.items() if t not in own]
        self.steps = size(group.scan.length) if group.scan else 1
        states = [t for t in own if group.scan and isinstance(t, State) and t in group.reads]
        self.carried = [(group.reads[state], own[state].written) for state in states]
        self.work = [(_cycles(m.nest, size), self._dims(m, m.nest.axes)) for m in members]
        self.rereads = [
            (
                self._traffic(load.tensor, region, 1),
                [(self._number(member.bounds[a], a.extent), size(a.extent), member.nest.tile.size(a)) for a in axes],
            )
            for member in members
            for load, region in member.reads
            if (axes := _axes_that_repeat(load, member.nest))
        ]
        self.is_ragged = any(axis.is_ragged for member in members for axis in member.nest.over)
        self.partitioned = [member for member in members[:-1] if member.stored]
        self.per_byte = _price_of_bytes(self.target.l1_bytes, self.target.l2_bytes, self.target.l3_slowdown)

    def _number(self, interval: Interval, extent: Extent) -> int:
        return self.bounds.setdefault((interval, self.size(extent)), len(self.bounds))

    def _traffic(self, tensor: Tensor, region: Region, passes: int) -> _Traffic:
        shape, layout = tuple(map(self.size, tensor.shape)), self.storage.layout(tensor)
        order = layout.order[-1:] + layout.order[:-1] if layout.panel else layout.order
        # A gather, or a read at a scan's step, may land anywhere but touches no more than it loads.
        loaded = sum(
            _volume(load.axes, self.size) for m in self.group.members for load, _ in m.reads if load.tensor is tensor
        )
        written = sum(_volume(m.nest.axes, self.size) for m in self.group.members if m.nest.tensor is tensor)
        spanned = math.prod(min(interval.size(self.extents), n) for interval, n in zip(region, shape, strict=True))
        itemsize, share = tensor.dtype.size, min(1.0, (loaded + written) / max(spanned, 1))
        dims = [(self._number(region[dim], shape[dim]), shape[dim]) for dim in reversed(order)]
        reads = [(m, load) for m in self.group.members for load, _ in m.reads if load.tensor is tensor]
        gathers = [
            (itemsize * float(_volume(load.axes, self.size)), self._dims(m, load.axes))
            for m, load in (reads if any(at.reads for _, load in reads for at in load.subscripts) else ())
        ]
        return _Traffic(dims, itemsize, share, share * itemsize * math.prod(shape), passes, gathers)

    def _dims(self, member: Member, axes: Container[Axis]) -> list[tuple[int, int]]:
        return [(self._number(member.bounds[a], a.extent), self.size(a.extent)) for a in member.nest.axes if a in axes]

    def search(self) -> Iterator[tuple[float, tuple[int, ...]]]:
        """Halves the blocks along one axis after another, always the cheapest way, until that clearly loses."""
        granules, blocks = self._granules(), tuple(map(affine.greatest, self.roots))
        if granules is None:
            return
        best = cycles = self.cycles(blocks)
        yield cycles, blocks
        while best > costs.LAUNCH and cycles <= 1.1 * best and cycles < math.inf:
            halved = [
                (*blocks[:n], smaller, *blocks[n + 1 :])
                for n, granule in enumerate(granules)
                if (smaller := _halve(self.roots[n], blocks[n], granule)) < blocks[n]
            ]
            options = [(self.cycles(option), option) for option in halved]
            yield from options
            cycles, blocks = min(options, default=(math.inf, blocks))
            best = min(best, cycles)

    def bounded(self, blocks: tuple[int, ...]) -> tuple[int, ...]:
        """A dynamic axis that fits one task at its typical extent gets more tasks when it is longer."""
        for n, granule in enumerate(self._granules() or () if self.roots != self.extents else ()):
            option = (*blocks[:n], min(round_up(self.extents[n], granule), blocks[n]), *blocks[n + 1 :])
            if option != blocks and self.cycles(option) < math.inf:
                blocks = option
        return blocks

    def _granules(self) -> list[int] | None:
        """What each block must be a multiple of, so that whole tiles fit it; None if it would cut a panel."""
        root = self.group.root
        whole = {*(root.colliding or ()), *root.stops}
        whole.update(axis for n, axis in enumerate(root.axes) if _is_outgrown(self.group, n))
        granules = [affine.greatest(n) if axis in whole else 1 for axis, n in zip(root.axes, self.roots, strict=True)]
        units = self.group.units
        total = sum(cycles for cycles, _ in self.work)
        for member in self.group.members:
            nest = member.nest
            panels = any(
                self.storage.layout(t).panel for t in (nest.tensor, *(load.tensor for load, _ in member.reads))
            )
            needs_rows = nest is root or not nest.reduction or nest.reuses
            matters = nest.cycles * nest.tile.lanes > _NEGLIGIBLE * total  # if its vectors were nearly empty
            for axis, interval in member.bounds.items():
                size, is_vector = nest.tile.size(axis), axis is nest.tile.vector
                if panels and is_vector and (interval.low % size or any(step < 0 for _, step in interval.steps)):
                    return None
                edges = interval.low, interval.high + 1, *(step for _, step in interval.steps)
                if (
                    nest.role == "matrices"
                    and any(edge % size for edge in edges)
                    and interval != Interval.whole(axis.extent)
                ):
                    return None
                for n, step in interval.steps:
                    if (panels and is_vector) or (abs(step) in (1, units[n]) and matters and (is_vector or needs_rows)):
                        granules[n] = math.lcm(granules[n], size // math.gcd(size, step))
        return granules

    def cycles(self, blocks: tuple[int, ...]) -> float:
        most = most_blocks(self.roots, blocks) if self.carried or self.partitioned else []
        if not all(is_partition(m.written, m.nest.tensor.shape, self.roots, blocks, most) for m in self.partitioned):
            return math.inf
        if not all(stays_within(read, written, most) for read, written in self.carried):
            return math.inf  # a task would need another's part of the state
        return self._running(blocks) + sum([weight * short._running(blocks) for weight, short in self.short])

    def _running(self, blocks: tuple[int, ...]) -> float:
        members, target, per_byte = self.group.members, self.target, self.per_byte
        blocks = tuple(map(min, blocks, self.extents))
        counts = list(map(ceil_div, self.extents, blocks))
        average = list(map(operator.truediv, self.extents, counts))
        tasks, spans = math.prod(counts), [interval.mean_size(n, average, counts) for interval, n in self.bounds]

        each = costs.TASK * len(members) + costs.RAGGED_TASK * self.is_ragged
        for cycles, dims in self.work:
            each += cycles * _part(spans, dims)
        sizes = [traffic.measure(spans)[0] for traffic in self.scratch]
        resident = sum(sizes)
        each += per_byte(resident) * sum([n * t.passes for n, t in zip(sizes, self.scratch, strict=True)])
        for traffic in self.shared:
            # Another core may have had it last. Even before a single task, what is large was made by several.
            near = per_byte(target.l2_bytes) if tasks > 1 or traffic.total > 2 * target.l1_bytes else 0.0
            size, run = traffic.measure(spans)
            first = min(size, traffic.total / tasks)
            cost = per_byte(traffic.total + resident)
            each += traffic.passes * (first * max(cost, near) + (size - first) * cost) * (1 + costs.STREAM_START / run)
        for traffic, dims_repeating in self.rereads:
            size = traffic.measure(spans)[0]
            if size <= target.l2_bytes / 2:
                continue
            passes = math.prod([max(min(spans[interval], n) / tile, 1) for interval, n, tile in dims_repeating])
            each += (passes - 1) * size * (per_byte(size) - per_byte(target.l2_bytes / 2)) / 2
        each *= self.steps
        if tasks == 1:
            return each
        largest = math.prod([block / mean for block, mean in zip(blocks, average, strict=True)])
        waiting = costs.IMBALANCE * largest * (1.5 if tasks < costs.THREADS else 1)
        waiting *= math.sqrt(tasks) if self.is_ragged else 1  # the more tasks, the further the longest is from the mean
        return costs.LAUNCH + each * (tasks / costs.THREADS + waiting)


def _is_outgrown(group: Group, n: int) -> bool:
    """Whether what each block of a dynamic axis would compute again grows faster than the kernel's own work.

    The maximum of a row, for each block of that row, costs nothing at a typical length, and is quadratic beyond it.
    """
    if not (symbols := traverse.symbols(group.root.axes[n].extent)):
        return False
    degrees = [
        sum(not symbols.isdisjoint(traverse.symbols(a.extent)) for a in m.nest.axes + m.nest.over)
        for m in group.members
    ]
    follows = (any(n in dict(interval.steps) for interval in m.bounds.values()) for m in group.members)
    return any(degree == max(degrees) and not does for degree, does in zip(degrees, follows, strict=True))


def _part(sizes: list[float], dims: list[tuple[int, int]]) -> float:
    """The share of some axes that a task covers."""
    return math.prod([sizes[interval] / extent for interval, extent in dims if sizes[interval] < extent])


def _shortened(least: int, extent: Extent) -> int:
    return extent if isinstance(extent, int) else min(max(known(extent) // costs.SHORTER, least), known(extent))


_SHORT_CALLS = partial(_shortened, 1), partial(_shortened, 8)  # one short sequence, and a batch of them


def _volume(axes: Iterable[Axis], size: Callable[[Extent], int]) -> int:
    return math.prod([size(axis.extent) for axis in axes])


def _cycles(nest: Nest, size: Callable[[Extent], int]) -> float:
    return nest.cycles * (_volume(nest.axes + nest.over, size) / volume(nest.axes + nest.over))


def _axes_that_repeat(load: Load, nest: Nest) -> list[Axis]:
    """The loops each of whose steps goes through the whole region of `load` again."""
    inner = max((n for n, axis in enumerate(nest.axes) if axis in load.axes), default=0)
    return [axis for axis in nest.axes[:inner] if axis not in load.axes] if nest.reduction else []


def _halve(extent: Extent, block: int, granule: int) -> int:
    size = known(extent)
    return min(ceil_div(ceil_div(size, granule), 2 * ceil_div(size, block)) * granule, affine.greatest(extent))


@cache
def _price_of_bytes(l1: int, l2: int, slowdown: float) -> Callable[[float], float]:
    """Cycles to move a byte to or from data of a given size, which decides the cache that it is likely to be in."""
    sizes = list(itertools.accumulate((l1 / 2, 2 * l1, l2 / 2, 2 * l2, 64 * l2, 2.0**70), max))
    prices = [price * (slowdown if size > l2 else 1) for price, size in zip(costs.BYTE, sizes, strict=True)]

    def per_byte(footprint: float) -> float:
        n = bisect_left(sizes, footprint)
        if not 0 < n < len(sizes):
            return prices[-1] if n else 0.0
        along = math.log(footprint / sizes[n - 1]) / math.log(sizes[n] / sizes[n - 1])
        return prices[n - 1] + (prices[n] - prices[n - 1]) * along

    return per_byte
