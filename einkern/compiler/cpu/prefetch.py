"""Tensors too large for the caches: fetching their lines ahead, and writing them without reading them first."""

import math
from collections.abc import Iterable, Mapping, Sequence

from einkern.compiler import costs
from einkern.compiler.cpu.bounds import Region
from einkern.compiler.cpu.groups import Group, Member
from einkern.compiler.cpu.vectorise import Locate, Vectoriser
from einkern.compiler.layouts import Storage
from einkern.compiler.measures import ceil_div, known, length, size_in_bytes, volume
from einkern.compiler.nests import Nest, loops_within, tensors_of
from einkern.ir import affine, traverse
from einkern.ir.dtypes import BOOL
from einkern.ir.loops import ALIGNMENT, STREAMING_BYTES, Block, Buffer, Fetch, Prefetch, Write
from einkern.ir.nodes import Axis, Expr, Load, Tensor
from einkern.ir.target import Target

Distances = Mapping[Buffer, int]  # how many elements ahead of each access to ask for


def find_streams(member: Member, group: Group, storage: Storage, target: Target, streaming: bool) -> dict[Tensor, int]:
    """The large tensors that `member` is the first of its task to go through, each with its prefetch distance."""
    if member.nest.reuses:
        return {}
    earlier = group.members[: group.members.index(member)]
    near = tensors_of(other.nest for other in earlier)
    touched = [(load.tensor, region) for load, region in member.reads if not _jumps_along(load)]
    if member.stored and not streaming and member.nest.colliding is None:
        touched.append((member.nest.tensor, member.written))
    tiles = {load.tensor: _next_tile(load, member.nest, storage, target) for load in member.nest.loads}
    return {
        tensor: tiles.get(tensor) or _distance(tensor, region, group, storage)
        for tensor, region in touched
        if tensor not in near and is_stream(tensor, target)
    }


def is_stream(tensor: Tensor, target: Target) -> bool:
    """Whether `tensor` is too large to be found in a core's own caches."""
    return size_in_bytes(tensor) >= 2 * target.l2_bytes


def bypasses_cache(member: Member, group: Group, storage: Storage, target: Target) -> bool:
    """Whether `member` writes whole lines, one after another, in a kernel too large to leave them in any cache."""
    nest, tile = member.nest, member.nest.tile
    is_once = nest.movable or nest.role == "before scatter"
    if not (target.is_x86 and member.stored and is_once) or nest.reduction or nest.tensor in group.reads:
        return False
    if 4 * group.traffic < 3 * target.l3_bytes or tile.vector is None or tile.vector is not nest.axes[-1]:
        return False
    size, offset = nest.tensor.dtype.size, storage.offset(nest.tensor, nest.subscripts)
    rows = math.prod(tile.sizes.values()) // tile.size(tile.vector)
    run = min(member.bounds[tile.vector].size(group.blocks), length(tile.vector))
    is_whole = run * size >= costs.LONG_STORE_BYTES or (run * size >= 2 * ALIGNMENT and run % tile.lanes == 0)
    row_start = affine.subtract(offset, tile.vector)
    return rows <= 2 and is_whole and tile.vector not in row_start.axes and _is_aligned(row_start, size)


def can_stream(write: Write) -> bool:
    size = write.buffer.dtype.size
    is_plain = write.mask is None and write.offset.lanes == 1 and write.buffer.dtype is not BOOL
    return is_plain and write.value.lanes * size % STREAMING_BYTES == 0 and _is_aligned(write.offset, size)


def _is_aligned(offset: Expr, itemsize: int) -> bool:
    return affine.common_factor(offset) * itemsize % STREAMING_BYTES == 0


def _next_tile(load: Load, nest: Nest, storage: Storage, target: Target) -> int:
    """If a tile reduces several rows side by side, the usual distance would only reach another of those."""
    rows = [(axis, size) for axis, size in nest.tile.sizes.items() if axis in load.axes and axis in nest.axes]
    if nest.tile.vector not in nest.over or len(rows) != 1:
        return 0
    (axis, count), itemsize = rows[0], load.dtype.size
    span = count * (affine.coefficient(storage.offset(load.tensor, load.subscripts), axis) or 0)
    if span * itemsize <= costs.PREFETCH_BYTES:
        return 0
    return span if 8 * span * itemsize <= target.l2_bytes else costs.PREFETCH_BYTES // count // itemsize


def _distance(tensor: Tensor, region: Region, group: Group, storage: Storage) -> int:
    """Further along a long run of memory; or, where runs are short, the same place in a later run."""
    ahead, run, stride, is_cut = costs.PREFETCH_BYTES // tensor.dtype.size, 1, 1, False
    for dim in reversed(storage.layout(tensor).order):
        whole = known(tensor.shape[dim])
        part = min(int(region[dim].size(group.blocks)), whole)
        if is_cut and part > 1 and run < ahead:
            return stride * min(ceil_div(ahead // 4, run), part // 2)
        run, stride, is_cut = run * (1 if is_cut else part), stride * whole, is_cut or part < whole
    return ahead


def ahead_of(values: Iterable[Expr], writes: Iterable[Write], distances: Distances) -> Block:
    """One request for each line of a stream that `values` read or `writes` write."""
    if not distances:
        return ()
    lines: dict[object, tuple[Buffer, Expr]] = {}
    for buffer, offset, _ in _rows(values, writes):
        if buffer in distances:
            terms, start = affine.terms(offset)
            lines[buffer, terms, start * buffer.dtype.size // ALIGNMENT] = buffer, affine.add(offset, distances[buffer])
    return (Prefetch(tuple(lines.values())),) if lines else ()


def _rows(values: Iterable[Expr], writes: Iterable[Write]) -> list[tuple[Buffer, Expr, int]]:
    """The contiguous vectors that `values` read and `writes` write, with their lanes."""
    accesses = [(n.buffer, n.offset, n.lanes) for n in traverse.subexpressions(*values) if isinstance(n, Fetch)]
    accesses += [(write.buffer, write.offset, write.value.lanes) for write in writes]
    return [(buffer, offset, lanes) for buffer, offset, lanes in accesses if offset.lanes == 1 < lanes]


def gathered_ahead(nest: Nest, target: Target) -> list[Expr]:
    """The rows of large tensors that `nest` will gather or scatter a few steps on. No hardware can foresee those."""
    accesses = traverse.loads(nest.reduction.body) if nest.reduction else nest.loads
    accesses = [*accesses, Load(nest.tensor, nest.subscripts, False)] if nest.colliding else accesses
    found: list[Expr] = []
    for load in accesses:
        jumping = _jumps_along(load)
        steps = [axis for axis in nest.over or nest.axes if axis in jumping]
        if (
            not steps
            or nest.tile.vector in jumping
            or not jumping <= {*nest.axes, *nest.over}
            or not is_stream(load.tensor, target)
        ):
            continue
        if not loops_within([load]):
            row = min(volume(load.axes - jumping), known(load.tensor.shape[-1])) * load.dtype.size
            ahead = affine.add(steps[-1], min(ceil_div(costs.GATHERED_BYTES, row), costs.GATHERED_ROWS))
            moved = [traverse.guard_loads(traverse.substitute(at, {steps[-1]: ahead})) for at in load.subscripts]
            found.append(Load(load.tensor, tuple(moved), False))
    return found


def requests_for(gathers: Sequence[Load], values: Mapping[Axis, Expr], vectors: Vectoriser) -> Block:
    """One for each line that a tile at `values` reads of `gathers`, with the loops within it."""
    lines: dict[object, tuple[Buffer, Expr]] = {}
    for load in gathers:
        within, size = load.axes - values.keys(), load.dtype.size
        moved = traverse.substitute(load, {**values, **dict.fromkeys(within, affine.index(0))})
        span = volume(within & load.subscripts[-1].axes) * size
        for buffer, offset in vectors.addresses(moved) if isinstance(moved, Load) else ():
            terms, start = affine.terms(offset)
            for further in range(0, min(span, costs.GATHERED_BYTES // 4), ALIGNMENT):
                lines.setdefault(
                    (buffer, terms, (start * size + further) // ALIGNMENT),
                    (buffer, affine.add(offset, further // size)),
                )
    return (Prefetch(tuple(lines.values()), is_near=True),) if lines else ()


def _jumps_along(load: Load) -> frozenset[Axis]:
    """The axes along which data decides where `load` goes next, but for the start of a range."""
    terms = [(term, at) for at in load.subscripts for term, _ in affine.terms(at)[0] if term.reads]
    return frozenset[Axis]().union(
        *(term.axes for term, at in terms if not any(a.is_ragged for a in at.axes - term.axes))
    )


def before_reducing(nest: Nest, writes: Sequence[Write], locate: Locate, target: Target) -> Block:
    """A long reduction gives the lines that its epilogue will touch time to arrive, where a burst would wait."""
    if not nest.reduction or volume(nest.over) < costs.MISS_STEPS or 4 * size_in_bytes(nest.tensor) < target.l2_bytes:
        return ()
    whole = [x for x in traverse.loads(nest.value) if x is not nest.reduction.total and x.axes.issuperset(nest.axes)]
    read = {locate(load.tensor, load.subscripts)[0] for load in whole}
    rows = [row for row in _rows([write.value for write in writes], ()) if row[0] in read] + _rows((), writes)
    ends = [
        (buffer, affine.add(offset, end))
        for buffer, offset, lanes in rows
        if buffer.space != "scratch"
        for end in ((0, lanes - 1) if buffer.space == "argument" or affine.common_factor(offset) % lanes else (0,))
    ]
    return (Prefetch(tuple(ends)),) if ends else ()
