"""Scatters whose bits never vary, in time linear in their terms.

- Integers are combined atomically, which comes to the same in any order.
- A few terms for each thread run in order, and so do many for few places, in private bins.
- Any other is sorted by place, and each run of its terms is then a reduction (`passes/segments.py`).

Ranges that may overlap have more terms than shapes can bound, so they cannot be sorted. Each place then has one owner,
which goes through all the subscripts.
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass

from einkern.compiler import costs
from einkern.compiler.gpu.accumulators import target_of
from einkern.compiler.gpu.emitter import BUSY_THREADS, THREADS, Emitter
from einkern.compiler.gpu.memory import Memory, power_of_two
from einkern.compiler.gpu.ranges import run_inner_loops
from einkern.compiler.measures import elements, extent_of, has_reuse, known, shape_of, volume
from einkern.compiler.nests import Nest
from einkern.compiler.passes import pass_over
from einkern.compiler.passes.scatters import (
    bins_for,
    colliding_axes,
    in_bins,
    is_long,
    through_copies,
    with_ranges_flattened,
)
from einkern.compiler.passes.segments import Segments
from einkern.ir import affine, build, ranges, traverse
from einkern.ir.dtypes import FLOAT64, INT32, INT64, DType
from einkern.ir.gpu import WARP
from einkern.ir.nodes import Axis, Disjoint, Expr, Extent, Load, Node, Scatter, Stage, Tensor, Update, Within

_MOST_OWNERS = 1024
_FEWEST_TERMS = 16  # for each owner, since it reads the subscripts of all the others' terms too
_SERIAL_TERMS = 256  # that take one thread about as long as the launches of a sort
_FEWEST_BINS, _MOST_BINS = 1024, 1 << 14
_CONTENDED, _ATOMIC_BINS = 1024, 64  # terms for each place, from which atomics go to so many copies of it


@pass_over(Scatter)
def arrange_for_threads(node: Scatter) -> Node | None:
    is_sum = node.combiner == "add" and node.dtype.is_float and colliding_axes(node)
    return with_ranges_flattened(node, _arranged) if is_sum else _arranged(node)


def _arranged(scatter: Scatter) -> Tensor:
    terms, points = volume(colliding_axes(scatter)), volume(scatter.over)
    if isinstance(scatter, Disjoint) or terms <= 1 or not points or not elements(scatter):
        return scatter
    if _is_atomic(scatter.combiner, scatter.dtype):
        is_contended = points >= _CONTENDED * elements(scatter) and not isinstance(scatter.body, Within)
        return _spread(scatter) if is_contended and _ATOMIC_BINS * elements(scatter) <= costs.BIN_ELEMENTS else scatter
    bins = 1 if scatter.combiner == "set" else bins_for(scatter, _MOST_BINS)
    is_parallel = terms // max(bins, 1) <= _SERIAL_TERMS or bins >= _FEWEST_BINS or points // terms >= BUSY_THREADS
    is_sparse = elements(scatter) > costs.SPARSE * points
    is_product = scatter.combiner != "set" and terms > _SERIAL_TERMS and has_reuse(scatter.body, scatter.over)
    if isinstance(scatter.body, Within) or (is_parallel and not (is_product or (is_sparse and is_long(scatter)))):
        return in_bins(scatter, bins)
    segments = Segments(scatter, FLOAT64 if is_long(scatter) else None)
    if scatter.combiner == "set":
        return segments.last_of_each_run() if segments.dims else scatter
    return segments.by_run() if is_sparse else segments.by_place()


def _spread(scatter: Scatter) -> Stage:
    """Neighbouring blocks go to different copies of the places."""
    which = affine.mod(affine.floordiv(build.ravel(scatter.over, scatter.over), THREADS), _ATOMIC_BINS)
    total = through_copies(scatter, _ATOMIC_BINS, scatter.over, (which, *scatter.subscripts), scatter.body)
    return build.onto_initial(scatter, build.load(total, scatter.axes))


def _is_atomic(update: Update, dtype: DType) -> bool:
    return update in ("add", "maximum", "minimum") and dtype in (INT32, INT64)


@dataclass(frozen=True)
class Scattering:
    """`busy` is the number of threads that there are to keep at work."""

    nest: Nest
    busy: int = BUSY_THREADS

    @property
    def is_atomic(self) -> bool:
        return bool(self.nest.colliding) and _is_atomic(self.nest.update, self.nest.tensor.dtype)

    @property
    def looped(self) -> list[Axis]:
        ordered = () if self.is_atomic else self.nest.colliding or ()
        return [axis for axis in self.nest.axes if axis in ordered or axis in self.nest.stops]

    @property
    def apart(self) -> list[Axis]:
        return [axis for axis in self.nest.axes if axis not in self.looped]

    @property
    def shared(self) -> dict[int, int]:
        """The dimensions along which the places are dealt to their owners, with their sizes."""
        nest, rows = self.nest, [axis for axis in self.looped if axis not in self.nest.stops]
        if self.is_atomic or not (nest.stops and rows):
            return {}
        sizes = enumerate(shape_of(nest.tensor))
        return {dim: size for dim, size in sizes if not nest.subscripts[dim].axes.isdisjoint(self.looped)}

    @property
    def owners(self) -> int:
        room, places = self.busy // volume(self.apart), math.prod(self.shared.values())
        return min(power_of_two(min(places, room, volume(self.looped) // _FEWEST_TERMS)), _MOST_OWNERS)

    def blocks(self, threads: int) -> Extent:
        return affine.pieces(affine.product(self.owners, extent_of(self.apart)), threads)

    def write(self, memory: Memory) -> tuple[Emitter, str]:
        threads = min(THREADS, max(power_of_two(known(self.blocks(1))), WARP))
        code = Emitter(memory, self.blocks(threads), threads)
        self.emit(code, code.block)
        if self.owners > 1:
            return code, f"each of {self.owners} owners goes through the terms in order, and takes those for its places"
        terms = "its terms in order" if self.looped else "one term"
        return code, f"a thread {'combines' if self.is_atomic else 'writes'} {terms}{' atomically' * self.is_atomic}"

    def emit(self, code: Emitter, block: Expr) -> None:
        nest, owners, shared, apart = self.nest, self.owners, self.shared, self.apart
        worker = Axis("worker", self.blocks(1))
        owner, position = build.divide(worker, extent_of(apart)) if owners > 1 else (affine.index(0), worker)
        values = build.unravel(position, apart)

        def here(value: Expr) -> Expr:
            return run_inner_loops(code, traverse.substitute(value, values))

        with ExitStack() as stack:
            stack.enter_context(code.bind(worker, affine.add(affine.multiply(block, code.thread.extent), code.thread)))
            for axis in ranges.rows_first(self.looped, {axis: stop.axes for axis, stop in nest.stops.items()}):
                stack.enter_context(code.loop(axis, here(nest.stops[axis]) if axis in nest.stops else None))
            target = Load(nest.tensor, tuple(map(here, target_of(nest).subscripts)), False)
            strides = zip(shared, build.dense_strides(list(shared.values())), strict=True)
            place = affine.add(*(affine.multiply(target.subscripts[dim], step) for dim, step in strides))
            is_mine = build.apply("eq", affine.mod(place, owners), owner)
            stack.enter_context(code.when(build.all_of([is_mine, build.inside(target.subscripts, nest.tensor.shape)])))
            value = here(nest.value)
            if nest.update != "set" and self.is_atomic:
                code.combine_atomically(target, nest.update, value)
            else:
                code.assign(target, value if nest.update == "set" else build.apply(nest.update, target, value))
