"""Scatter without atomics: every place has one owner, which takes its terms in order, so the bits never vary."""

import math
from contextlib import ExitStack
from dataclasses import dataclass

from einkern.compiler.gpu.accumulators import target_of
from einkern.compiler.gpu.emitter import BUSY_THREADS, THREADS, Emitter
from einkern.compiler.gpu.memory import Memory, power_of_two
from einkern.compiler.gpu.ranges import run_inner_loops
from einkern.compiler.measures import extent_of, shape_of, volume
from einkern.compiler.nests import Nest
from einkern.compiler.passes import pass_over
from einkern.compiler.passes.scatters import arranged
from einkern.ir import affine, build, ranges, traverse
from einkern.ir.gpu import WARP
from einkern.ir.nodes import Axis, Expr, Load, Node, Scatter

_MOST_OWNERS = 1024
_FEWEST_TERMS = 16  # for each owner, since it reads the subscripts of all the others' terms too
_MOST_BINS = 4096


@pass_over(Scatter)
def arrange_for_threads(node: Scatter) -> Node | None:
    """A sort takes many launches here, so only a very sparse scatter is worth one."""
    return arranged(node, _MOST_BINS, math.inf)


@dataclass(frozen=True)
class Scattering:
    nest: Nest

    def write(self, memory: Memory) -> tuple[Emitter, str]:
        nest = self.nest
        looped = [axis for axis in nest.axes if axis in (nest.colliding or ()) or axis in nest.stops]
        apart = [axis for axis in nest.axes if axis not in looped]
        sizes = enumerate(shape_of(nest.tensor))
        shared = {dim: size for dim, size in sizes if not nest.subscripts[dim].axes.isdisjoint(looped)}
        wanted = min(math.prod(shared.values()), BUSY_THREADS // volume(apart), volume(looped) // _FEWEST_TERMS)
        owners = min(power_of_two(wanted), _MOST_OWNERS)
        worker = Axis("worker", affine.product(owners, extent_of(apart)))
        threads = min(THREADS, max(power_of_two(owners * volume(apart)), WARP))
        code = Emitter(memory, affine.pieces(worker.extent, threads), threads)
        owner, position = build.divide(worker, extent_of(apart))
        values = build.unravel(position, apart)

        def here(value: Expr) -> Expr:
            return run_inner_loops(code, traverse.substitute(value, values))

        with ExitStack() as stack:
            stack.enter_context(code.bind(worker, affine.combine([(code.block, threads), (code.thread, 1)])))
            for axis in ranges.rows_first(looped, {axis: stop.axes for axis, stop in nest.stops.items()}):
                stack.enter_context(code.loop(axis, here(nest.stops[axis]) if axis in nest.stops else None))
            target = Load(nest.tensor, tuple(map(here, target_of(nest).subscripts)), False)
            strides = build.dense_strides(list(shared.values()))
            place = affine.add(
                *(affine.multiply(target.subscripts[dim], step) for dim, step in zip(shared, strides, strict=True))
            )
            is_mine = build.apply("eq", affine.mod(place, owners), owner)
            stack.enter_context(code.when(build.all_of([is_mine, build.inside(target.subscripts, nest.tensor.shape)])))
            value = here(nest.value)
            code.assign(target, value if nest.update == "set" else build.apply(nest.update, target, value))
        return code, f"each of {owners} owners goes through the terms in order, and takes those for its places"
