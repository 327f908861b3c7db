"""Fused kernels. Nests over the same points share a kernel if each thread reads only the elements that it wrote.

The points are numbered row by row, in the order of memory. A wide nest has an element for each point; a reduction,
and a narrow nest, have one for each row, which all the threads of that row's team hold.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property

from einkern.compiler.gpu.accumulators import Accumulators, finished, target_of
from einkern.compiler.gpu.cooperative import reads_along_reduction
from einkern.compiler.gpu.emitter import BUSY_THREADS, THREADS, Emitter, at
from einkern.compiler.gpu.memory import Memory, power_of_two
from einkern.compiler.gpu.ranges import has_inner_loops
from einkern.compiler.measures import ceil_div, elements, extent_of, is_static, known, length, round_up, volume
from einkern.compiler.nests import Nest, tensors_of
from einkern.ir import affine, build, traverse
from einkern.ir.build import unravel
from einkern.ir.gpu import VECTOR_BYTES, WARP, Barrier
from einkern.ir.nodes import Axis, Expr, Extent, Load, Scan, Tensor

_LARGEST_TEAM = 512
_MOST_HELD = 16  # elements of one tensor in the registers of a thread
LONGEST_HELD_ROW = _LARGEST_TEAM * _MOST_HELD
_MOST_MEMBERS = 12
_MOST_PRELOADS = 6


def can_fuse_rows(nest: Nest, memory: Memory) -> bool:
    """Whether `nest` streams through memory in order, with nothing to gain from a tile."""
    if nest.colliding is not None or nest.role in ("unless in place", "latch") or nest.stops or has_inner_loops(nest):
        return False
    points = volume(nest.axes + nest.over)
    streams = [load for load in nest.loads if volume(load.axes) == points <= elements(load.tensor)]
    if nest.reduction:
        return bool(streams) and reads_along_reduction(nest, memory)
    return not any(
        memory.distance(load, nest.axes[-1]) > 1 and any(memory.distance(load, axis) == 1 for axis in nest.axes)
        for load in (streams if nest.axes else ())
    )


@dataclass(frozen=True)
class RowKernel:
    members: tuple[Nest, ...]
    scan: Scan | None = None  # whose whole loop runs within the kernel

    @cached_property
    def points(self) -> Extent:
        return extent_of(max((nest.axes + nest.over for nest in self.members), key=volume))

    @cached_property
    def rows(self) -> Extent:
        return next((extent_of(nest.axes) for nest in self.members if nest.reduction), 1)

    @cached_property
    def width(self) -> Extent:
        return next((extent_of(nest.over) for nest in self.members if nest.reduction), self.points)

    @cached_property
    def _point(self) -> tuple[Axis, Axis]:
        return Axis("row", self.rows), Axis("column", self.width)

    @property
    def has_rows(self) -> bool:
        return any(nest.reduction for nest in self.members)

    def is_wide(self, nest: Nest) -> bool:
        return extent_of(nest.axes) == self.points

    def values(self, nest: Nest, row: Expr, column: Expr) -> dict[Axis, Expr]:
        row, axes = affine.index(0) if self.rows == 1 else row, nest.axes
        if not self.is_wide(nest):
            return unravel(row, axes) | unravel(column, nest.over)
        # A division by a dynamic width would not cancel, and would hide that members read what they wrote.
        for cut in () if isinstance(self.width, int) else range(len(axes)):
            if extent_of(axes[cut:]) == self.width:
                return unravel(row, axes[:cut]) | unravel(column, axes[cut:])
        return unravel(affine.add(affine.multiply(row, self.width), column), axes)

    def join(self, nest: Nest, memory: Memory) -> RowKernel | None:
        joined = RowKernel((*self.members, nest))
        if len(joined.members) > _MOST_MEMBERS or not joined._has_one_shape() or not joined._is_private(memory):
            return None
        # Strangers may share a launch, but must not be bent to each other's rows.
        known_here = tensors_of(self.members)
        shared = [load.tensor for load in nest.loads if load.tensor in known_here]
        is_related = any(
            elements(t) >= known(joined.points) or any(m.tensor is t for m in self.members) for t in shared
        )
        return joined if is_related or not joined.has_rows else None

    def reads_in_place(self, reader: Nest, load: Load, writer: Nest, memory: Memory) -> bool:
        """Whether `load` reads just what the same thread writes for `writer`, were the two tensors one."""
        if not self.is_wide(writer) or self.members.index(reader) > self.members.index(writer):
            return False
        return memory.is_same_place(self._at_point(reader, load), self._at_point(writer, target_of(writer)))

    def kept_in_registers(self) -> set[Tensor]:
        """The tensors that members can read without going to memory."""
        longest = _LARGEST_TEAM * min(_MOST_HELD, 4 * self._longest_run())
        holds_rows = not self.has_rows or (isinstance(self.width, int) and self.width <= longest)
        return {nest.tensor for nest in self.members if holds_rows or not self.is_wide(nest)}

    def write(self, memory: Memory, stored: Set[Tensor]) -> tuple[Emitter, str]:
        writer = _Writer(self, memory, stored)
        return writer.write(), writer.notes()

    def _longest_run(self) -> int:
        """The most neighbouring points, up to eight, that never straddle the end of any member's innermost axis."""
        inner = [nest.over or nest.axes for nest in self.members if nest.reduction or self.is_wide(nest)]
        return math.gcd(8, *map(affine.common_factor, (self.width, *(axes[-1].extent for axes in inner if axes))))

    def _at_point(self, nest: Nest, access: Load) -> Load:
        return at(access, self.values(nest, *self._point))

    def _has_one_shape(self) -> bool:
        return affine.product(self.rows, self.width) == self.points and all(
            (extent_of(nest.axes), extent_of(nest.over)) == (self.rows, self.width)
            if nest.reduction
            else self.is_wide(nest) or (self.has_rows and extent_of(nest.axes) == self.rows)
            for nest in self.members
        )

    def _is_private(self, memory: Memory) -> bool:
        writers = {nest.tensor: nest for nest in self.members}
        for position, reader in enumerate(self.members):
            for load in reader.loads:
                if writer := writers.get(load.tensor):
                    # All of a team read a narrow element, so none of them may overwrite it.
                    if self.members.index(writer) >= position and not self.is_wide(writer):
                        return False
                    if not memory.is_same_place(
                        self._at_point(reader, load), self._at_point(writer, target_of(writer))
                    ):
                        return False
        return len(writers) == len(self.members)


def _team_for(runs: int, run_length: int) -> int:
    """Gives each thread a few runs, with as few idle threads as a power of two allows."""
    team = min(power_of_two(ceil_div(runs, 2 if run_length > 2 else 4)), _LARGEST_TEAM)
    options = [team, team // 2] if team > 1 and ceil_div(runs, team // 2) * run_length <= _MOST_HELD else [team]
    return min(options, key=lambda size: round_up(runs, size))


class _Writer:
    """A thread takes `steps` runs of neighbouring points, and the runs of neighbouring threads adjoin."""

    def __init__(self, kernel: RowKernel, memory: Memory, stored: Set[Tensor]) -> None:
        self.kernel, self.memory, self.stored = kernel, memory, stored
        self.kept = kernel.kept_in_registers()
        self.lane = Axis("lane", self._run_length())
        self.row, self.run = Axis("row", kernel.rows), Axis("run", affine.quotient(kernel.width, length(self.lane)))
        self.column = affine.combine([(self.run, length(self.lane)), (self.lane, 1)])
        self.registers: dict[Tensor, Expr] = {}
        self.carried: dict[Tensor, Load] = {}
        self.preloaded: dict[Expr, Expr] = {}

        rows, runs = length(self.row), length(self.run)
        if kernel.has_rows:
            self.team = _team_for(runs, length(self.lane))
            threads = max(self.team, min(THREADS // 2, max(power_of_two(rows) * self.team, WARP)))
            self.step = Axis("step", affine.pieces(self.run.extent, self.team))
            self.code = code = Emitter(memory, affine.pieces(kernel.rows, threads // self.team), threads)
            self.member = affine.mod(code.thread, self.team)
            self.which_row = affine.combine(
                [(code.block, threads // self.team), (affine.floordiv(code.thread, self.team), 1)]
            )
            self.which_run = affine.combine([(self.step, self.team), (self.member, 1)])
        else:
            self.team, threads = 1, min(2 * WARP if kernel.scan else THREADS, max(power_of_two(runs), WARP))
            self.step = Axis("step", 1 if kernel.scan else min(max(4 // length(self.lane), 1), ceil_div(runs, threads)))
            each = threads * length(self.step)
            self.code = code = Emitter(memory, affine.pieces(self.run.extent, each), threads)
            self.member = self.which_row = affine.index(0)
            self.which_run = affine.combine([(code.block, each), (self.step, threads), (code.thread, 1)])
        self.holds_rows = len(self.kept) == len(kernel.members) and is_static(self.step)

    def write(self) -> Emitter:
        kernel, code = self.kernel, self.code
        states = [nest for nest in kernel.members if self.holds_rows and kernel.scan and self._is_carried(nest)]
        for nest in states:
            self.carried[nest.tensor] = held = code.registers("state", nest.tensor.dtype, [self.step, self.lane])
            with self._each_run():
                code.assign(held, at(target_of(nest), self._values(nest)), [self.lane])
        self.registers |= self.carried
        with code.recur(kernel.scan.step, kernel.scan.length) if kernel.scan else nullcontext():
            if self.holds_rows:
                self._preload()
            for position, nest in enumerate(kernel.members):
                is_read = any(
                    load.tensor is nest.tensor for later in kernel.members[position + 1 :] for load in later.loads
                )
                (self._wide if kernel.is_wide(nest) else self._narrow)(nest, is_read and nest.tensor in self.kept)
            if kernel.scan and self.team > WARP:
                code.add(Barrier())
        for nest in states:
            with self._each_run():
                code.assign(at(target_of(nest), self._values(nest)), self.carried[nest.tensor], [self.lane])
        return code

    def notes(self) -> str:
        notes = f"a thread takes {self.step.extent} x {length(self.lane)} neighbouring elements"
        if self.kernel.has_rows:
            notes += f"; {self.team} threads share each row of {self.kernel.width}"
        return notes + (
            f"; all {self.kernel.scan.length} steps of the scan run in one launch" if self.kernel.scan else ""
        )

    def _is_carried(self, nest: Nest) -> bool:
        """Whether it makes a state that can stay in registers from step to step."""
        return nest.role == "next state" and self.kernel.is_wide(nest)

    def _run_length(self) -> int:
        members, points = self.kernel.members, known(self.kernel.points)
        if self.kernel.scan and not self.kernel.has_rows and points < 4 * BUSY_THREADS:
            return 1  # its steps are serial, so it needs all the threads that it can get
        touched = [load.tensor for nest in members for load in nest.loads if load.tensor not in self.kept]
        touched += [nest.tensor for nest in members if nest.tensor in self.stored]
        itemsize = max((tensor.dtype.size for tensor in touched if 2 * elements(tensor) > points), default=4)
        return min(self.kernel._longest_run(), max(VECTOR_BYTES // itemsize, 4))

    @contextmanager
    def _each_run(self, then: Callable[[Expr], None] = lambda _: None) -> Iterator[None]:
        code = self.code
        with code.bind(self.row, self.which_row), code.unrolled(self.step) if self.holds_rows else code.loop(self.step):
            with code.bind(self.run, self.which_run):
                yield
            then(self.step)

    def _values(self, nest: Nest) -> dict[Axis, Expr]:
        return self.kernel.values(nest, self.row, self.column)

    def _preload(self) -> None:
        """Starts the main loads together, and makes each serve all the members that use it."""
        made = {nest.tensor for nest in self.kernel.members}
        uses = Counter(
            load
            for nest in self.kernel.members
            for original in nest.loads
            if original.tensor not in made and not any(subscript.reads for subscript in original.subscripts)
            if isinstance(load := traverse.substitute(original, self._values(nest)), Load) and self.run in load.axes
        )
        chosen = [load for load, count in uses.most_common(_MOST_PRELOADS) if count > 1 or length(self.step) > 1]
        with self._each_run():
            for load in chosen:
                name = f"from_{self.memory.buffer(load.tensor).name}"
                self.preloaded[load] = held = self.code.registers(name, load.dtype, [self.step, self.lane])
                self.code.assign(held, load, [self.lane])

    def _from_registers(self, root: Expr) -> Expr:
        held: dict[Expr, Expr] = {
            load: self.registers[load.tensor] for load in traverse.loads(root) if load.tensor in self.registers
        }
        return traverse.replace(root, held | self.preloaded)

    def _wide(self, nest: Nest, keeps: bool) -> None:
        values = self._values(nest)
        with self._each_run():
            value = self._from_registers(traverse.substitute(nest.value, values))
            self._put(nest, value, values, [self.step, self.lane] if keeps else None, build.TRUE)

    def _narrow(self, nest: Nest, keeps: bool) -> None:
        code, values, total = self.code, self._values(nest), None
        if nest.reduction:
            sums = Accumulators(
                code, nest.reduction.combiner, nest.reduction.body.dtype, (), self.step.extent, length(self.lane)
            )
            with self._each_run(sums.end_step):
                sums.take(self._from_registers(traverse.substitute(nest.reduction.body, values)), [self.lane])
            total = sums.finish(self.team)
        with code.bind(self.row, self.which_row):
            is_first = build.apply("eq", self.member, affine.index(0))
            self._put(
                nest, self._from_registers(finished(nest, total, values)), values, [] if keeps else None, is_first
            )

    def _put(self, nest: Nest, value: Expr, values: dict[Axis, Expr], held_by: list[Axis] | None, stores: Expr) -> None:
        code, local = self.code, [self.lane] if self.kernel.is_wide(nest) else []
        if nest.tensor in self.carried:
            return code.assign(self.carried[nest.tensor], value, local)
        if held_by is not None:
            held = code.registers(f"own_{self.memory.buffer(nest.tensor).name}", value.dtype, held_by)
            code.assign(held, value, local)
            self.registers[nest.tensor] = value = held
        if nest.tensor in self.stored:
            with code.when(stores):
                code.assign(at(target_of(nest), values), value, local)
