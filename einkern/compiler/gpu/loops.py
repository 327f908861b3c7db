"""A whole loop in one launch, where its steps are too small to be worth launches of their own.

Each block takes a part of the state that evolves apart from the rest, or one block takes it all. It runs the nests of
a step in turn, with a barrier after each.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from einkern.compiler.gpu.accumulators import accesses_of
from einkern.compiler.gpu.chains import is_chained
from einkern.compiler.gpu.cooperative import Cooperative
from einkern.compiler.gpu.emitter import PROCESSORS, THREADS, Emitter
from einkern.compiler.gpu.memory import Memory, power_of_two
from einkern.compiler.gpu.scatters import Scattering
from einkern.compiler.measures import ceil_div, elements, extent_of, length, volume
from einkern.compiler.nests import Nest, ScanLoop, leaves_of, loops_within
from einkern.ir import affine, build
from einkern.ir.gpu import WARP, Barrier, Break
from einkern.ir.nodes import Axis, Extent, Load, Scan, Tensor, While

_Parts: TypeAlias = dict[Nest, Nest]  # what one block runs of each nest

_BLOCK_POINTS = 256  # of the largest nest, beyond which its state is worth cutting
_LAUNCH_POINTS = 1 << 14  # that a block computes in the time of a launch
_MOST_NESTS = 48


@dataclass(frozen=True)
class LoopKernel:
    loop: ScanLoop[Nest]
    blocks: tuple[Axis, ...]
    parts: tuple[Nest, ...]  # one for each member, in terms of `blocks`

    @staticmethod
    def of(loop: ScanLoop[Nest], launches: int) -> LoopKernel | None:
        """If it would be quicker than so many launches for each step."""
        nests: list[Nest] = leaves_of(loop.body)
        if not 0 < len(nests) <= _MOST_NESTS or any(map(is_chained, nests)):
            return None
        parts, blocks = {nest: nest for nest in nests}, list[Axis]()
        state = max(loop.scan.states, key=elements, default=None)
        for dim, size in enumerate(state.shape if state and not loop.has(While) else ()):
            wanted = max(map(_points, parts.values())) / _BLOCK_POINTS
            block = Axis("part", _divisor_near(size, wanted))
            if state and length(block) > 1 and (cut := _cut(parts, state, dim, block)):
                parts, blocks = cut, [*blocks, block]
        work = _work(loop.body, parts) * ceil_div(volume(blocks), PROCESSORS)
        return LoopKernel(loop, tuple(blocks), tuple(parts.values())) if work <= _LAUNCH_POINTS * launches else None

    @cached_property
    def members(self) -> tuple[Nest, ...]:
        return tuple(leaves_of(self.loop.body))

    @property
    def scan(self) -> Scan:
        return self.loop.scan

    @property
    def outline(self) -> tuple[object, ...]:
        """For `canonical`."""

        def of(loop: ScanLoop[Nest]) -> tuple[object, ...]:
            flag = loop.scan.states[-1] if isinstance(loop.scan, While) else None
            return loop.scan.step, loop.scan.length, flag, *(isinstance(x, ScanLoop) and of(x) for x in loop.body)

        return of(self.loop), self.blocks, self.parts

    def write(self, memory: Memory) -> tuple[Emitter, str]:
        threads = min(THREADS, max(power_of_two(max(map(_points, self.parts))), WARP))
        code = Emitter(memory, extent_of(self.blocks), threads)
        values = build.unravel(code.block, self.blocks)
        self._emit(code, self.loop, iter([part.substituted(values, {}) for part in self.parts]))
        steps = "a loop that data ends" if isinstance(self.scan, While) else f"all {self.scan.length} steps of the scan"
        return code, f"{steps} run{'s' * isinstance(self.scan, While)} in one launch, with a barrier after each nest"

    def _emit(self, code: Emitter, loop: ScanLoop[Nest], parts: Iterator[Nest]) -> None:
        scan, threads = loop.scan, length(code.thread)
        with code.recur(scan.step, scan.length):
            if isinstance(scan, While):
                goes_on = code.registers("goes_on", scan.states[-1].dtype, ())
                code.assign(goes_on, Load(scan.states[-1], (), False))
                code.add(Barrier())
                with code.when(build.apply("not", goes_on)):
                    code.add(Break())
            for item in loop.body:
                if isinstance(item, ScanLoop):
                    self._emit(code, item, parts)
                    continue
                nest = next(parts)
                way = (
                    Cooperative.of(nest, code.memory, threads) if nest.colliding is None else Scattering(nest, threads)
                )
                with code.phase(), code.loop(turn := Axis("turn", way.blocks(threads))):
                    way.emit(code, turn)
                    if nest.reduction and length(turn) > 1:  # the next turn reuses a team's shared memory
                        code.add(Barrier())
                code.add(Barrier())


def _cut(parts: _Parts, tensor: Tensor, dim: int, block: Axis) -> _Parts | None:
    """Cuts that dimension into a piece for each block, and all else to match. None if a block would need another's."""
    written, dims, found = {nest.tensor for nest in parts}, {tensor: dim}, dict[Nest, Nest]()

    def is_own(access: Load, dim: int) -> bool:
        piece, subscript = _piece(access.tensor.shape[dim], block.extent), access.subscripts[dim]
        return piece is not None and affine.floordiv(subscript, piece) is block

    pending = list(parts)
    while ready := [
        nest for nest in pending if any(x.tensor in dims for x in accesses_of(nest) if x.tensor in written)
    ]:
        for nest in ready:
            pending.remove(nest)
            part = parts[nest]
            leader = next(x for x in accesses_of(part) if x.tensor in dims and x.tensor in written)
            terms = affine.terms(leader.subscripts[dims[leader.tensor]])[0]
            axis = max((term for term in terms if term[0] in part.axes), key=lambda term: term[1], default=[None])[0]
            if not isinstance(axis, Axis) or (piece := _piece(axis.extent, block.extent)) is None:
                return None
            inner = Axis(axis.name, piece)
            value = affine.combine([(block, piece), (inner, int(piece > 1))])
            found[nest] = part = part.substituted({axis: value}, {axis: inner})
            for access in accesses_of(part):
                options = [dims[access.tensor]] if access.tensor in dims else range(len(access.subscripts))
                if access.tensor in written:
                    if (own := next((dim for dim in options if is_own(access, dim)), None)) is None:
                        return None
                    dims[access.tensor] = own
    return None if pending else {nest: found[nest] for nest in parts}


def _piece(size: Extent, count: Extent) -> int | None:
    if isinstance(size, int) and isinstance(count, int):
        return size // count if size and size % count == 0 else None
    piece = 1 if size is count else affine.cancelled(size, count)
    return piece if isinstance(piece, int) and piece > 0 else None


def _divisor_near(size: Extent, wanted: float) -> Extent:
    if not isinstance(size, int):
        return size
    small = [n for n in range(1, math.isqrt(size) + 1) if size % n == 0]
    return min([*small, *(size // n for n in small)], key=lambda n: abs(math.log(n / max(wanted, 1))), default=1)


def _points(nest: Nest) -> int:
    inner = sum(volume(loop.over) for loop in loops_within(nest.expressions))
    return volume(nest.axes + nest.over) * max(inner, 1)


def _work(items: Sequence[Nest | ScanLoop[Nest]], parts: _Parts) -> int:
    """Of one step of each loop, as a launch for each of its kernels would also be."""
    return sum(_work(x.body, parts) if isinstance(x, ScanLoop) else _points(parts[x]) for x in items)
