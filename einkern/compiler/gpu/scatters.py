"""Scatter without atomics: every place has one owner, which adds its terms in order, so the bits never vary."""

import math
from dataclasses import dataclass

from einkern.compiler.gpu.accumulators import target_of
from einkern.compiler.gpu.emitter import BUSY_THREADS, THREADS, Emitter, at
from einkern.compiler.gpu.memory import Memory, divide, power_of_two, unravel
from einkern.compiler.measures import extent_of, shape_of, volume
from einkern.compiler.nests import Nest
from einkern.ir import affine, build, traverse
from einkern.ir.gpu import WARP
from einkern.ir.nodes import Axis

_MOST_OWNERS = 1024
_FEWEST_TERMS = 16  # for each owner, since it reads the subscripts of all the others' terms too


@dataclass(frozen=True)
class Scattering:
    nest: Nest

    def write(self, memory: Memory) -> tuple[Emitter, str]:
        nest = self.nest
        colliding = [axis for axis in nest.axes if axis in (nest.colliding or ())]
        apart = [axis for axis in nest.axes if axis not in colliding]
        shared = {dim: size for dim, size in enumerate(shape_of(nest.tensor)) if nest.subscripts[dim] not in apart}
        wanted = min(math.prod(shared.values()), BUSY_THREADS // volume(apart), volume(colliding) // _FEWEST_TERMS)
        owners = min(power_of_two(wanted), _MOST_OWNERS)

        worker, term = Axis("worker", affine.product(owners, extent_of(apart))), Axis("term", extent_of(colliding))
        threads = min(THREADS, max(power_of_two(owners * volume(apart)), WARP))
        code = Emitter(memory, affine.pieces(worker.extent, threads), threads)
        owner, position = divide(worker, extent_of(apart))
        values = unravel(position, apart) | unravel(term, colliding)
        target = at(target_of(nest), values)
        strides = build.dense_strides(list(shared.values()))
        place = affine.add(
            *(affine.multiply(target.subscripts[dim], step) for dim, step in zip(shared, strides, strict=True))
        )
        is_mine = build.apply("eq", affine.mod(place, owners), owner)
        with (
            code.bind(worker, affine.combine([(code.block, threads), (code.thread, 1)])),
            code.loop(term),
            code.when(build.all_of([is_mine, build.inside(target.subscripts, nest.tensor.shape)])),
        ):
            code.assign(target, build.apply("add", target, traverse.substitute(nest.value, values)))
        return (
            code,
            f"each of {owners} owners goes through {term.extent} terms in order, and adds those for its places",
        )
