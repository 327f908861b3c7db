"""A contraction leaves memory idle, so it asks, a little at each step, for what its thread's next task will read."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from einkern.compiler import costs
from einkern.compiler.cpu.groups import Group, Member
from einkern.compiler.cpu.loops import Span, Tasks
from einkern.compiler.cpu.prefetch import is_stream
from einkern.compiler.layouts import Storage
from einkern.compiler.measures import ceil_div, elements, known, length, volume
from einkern.compiler.nests import Nest
from einkern.ir import affine, build, traverse
from einkern.ir.loops import ALIGNMENT, Block, Buffer, Prefetch
from einkern.ir.nodes import Axis, Expr, Tensor
from einkern.ir.target import Target

_MOST_REQUESTS = 4  # in one step


@dataclass(frozen=True)
class Footprint:
    """Runs of `run` elements on a grid from `start`, each of whose `dims` is a count and a stride."""

    start: Expr
    run: int
    dims: list[tuple[int, int]]

    @property
    def runs(self) -> int:
        return math.prod(count for count, _ in self.dims)

    def start_of(self, number: Expr) -> Expr:
        parts = [(self.start, 1)]
        for count, stride in self.dims:
            parts.append((affine.mod(number, count), stride))
            number = affine.floordiv(number, count)
        return affine.combine(parts)


def next_reads(
    member: Member, group: Group, tasks: Tasks, storage: Storage, target: Target, cold: Container[Tensor]
) -> dict[Tensor, Footprint]:
    """What the next task packs or multiplies from large or `cold` tensors, if `member` is the one to fetch it."""
    nest = member.nest
    if not (nest.reuses and nest.tile.vector in nest.axes) or group.scan:
        return {}
    is_longest = member is max(group.members, key=lambda other: other.nest.cycles)
    made = {other.nest.tensor for other in group.members}
    found = {}
    for reader in (other for other in group.members if other is member or (is_longest and other.nest.role == "pack")):
        for load, region in reader.reads:
            tensor, itemsize = load.tensor, load.dtype.size
            is_hungry = is_stream(tensor, target) and elements(tensor) * itemsize >= costs.HUNGRY_BYTES * nest.cycles
            is_cold = tensor in cold and not load.axes.isdisjoint(nest.over)
            if tensor in made or not (is_cold or (is_longest and is_hungry)):
                continue
            wanted = _in_next_task(tensor, list(map(tasks.span, region, tensor.shape)), tasks.task, storage)
            if wanted and wanted.runs * wanted.run * itemsize <= target.l2_bytes * (2 if is_cold else 0.5):
                found[tensor] = wanted
    return found


def _in_next_task(tensor: Tensor, spans: Sequence[Span], task: Axis, storage: Storage) -> Footprint | None:
    axes = build.fresh_axes(tensor.shape)
    offset, start = storage.offset(tensor, axes), storage.offset(tensor, [span.start for span in spans])
    run, layout = 1, storage.layout(tensor)
    dims: list[tuple[int, int]] = []
    if layout.panel:  # a task takes whole ones
        panels = ceil_div(min(known(spans[layout.order[-1]].room), length(axes[layout.order[-1]])), layout.panel)
        run = panels * known(layout.arrange(tensor.shape, tensor.dtype.size)[1])
        if any(known(spans[dim].room) < length(axes[dim]) for dim in layout.order[:-1]):
            return None
    for dim in () if layout.panel else reversed(layout.order):
        count, stride = min(known(spans[dim].room), length(axes[dim])), affine.coefficient(offset, axes[dim])
        if count > 1 and stride is None:
            return None
        if stride == run and not dims:
            run *= count
        elif count > 1 and stride:
            dims.append((count, stride))
    if task not in start.axes or run * tensor.dtype.size < ALIGNMENT:
        return None
    return Footprint(traverse.substitute(start, {task: affine.add(task, 1)}), run, dims)


@dataclass(frozen=True)
class TaskPrefetch:
    """Shares `wanted` among the tiles that `nest` has in a task. Each tile goes along its pieces as it reduces."""

    nest: Nest
    spans: Mapping[Axis, Span]
    wanted: Mapping[Buffer, Footprint]

    def requests(self, values: Mapping[Axis, Expr], looped: Sequence[Axis]) -> Block:
        """For the step at `values`, of a reduction whose other axes than the `looped` ones are unrolled."""
        tile, tiles, step = affine.index(0), 1, affine.index(0)
        for axis, span in self.spans.items():
            size = self.nest.tile.size(axis)
            count = ceil_div(min(known(span.room), length(axis)), size)
            place = affine.floordiv(affine.subtract(values[axis], span.start), size)
            tile, tiles = affine.combine([(tile, count), (place, 1)]), tiles * count
        for axis in looped:
            step = affine.combine([(step, length(axis)), (values[axis], 1)])
        steps = volume(looped)
        places: list[tuple[Buffer, Expr]] = []
        for buffer, wanted in self.wanted.items():
            # Cut runs so that every tile has a piece, and so that no step skips a line.
            fewest = ceil_div(wanted.run * buffer.dtype.size, ALIGNMENT * steps)
            cuts = max(min(tiles // wanted.runs, wanted.run // steps), fewest)
            each, width = ceil_div(wanted.runs * cuts, tiles), ceil_div(wanted.run, cuts)
            if len(places) + each <= _MOST_REQUESTS and 2 * wanted.run >= steps:
                for piece in (affine.combine([(tile, each)], n) for n in range(each)):
                    along = affine.combine([(affine.mod(piece, cuts), width), (step, ceil_div(width, steps))])
                    places.append((buffer, affine.add(wanted.start_of(affine.floordiv(piece, cuts)), along)))
        return (Prefetch(tuple(places)),) if places else ()
