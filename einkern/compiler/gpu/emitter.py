"""Builds the statements of one kernel. Expressions keep their loads until they are put in a statement."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Literal

from einkern.compiler.gpu.memory import Held, Memory
from einkern.compiler.measures import at_most, is_static, length, round_up
from einkern.errors import DeviceError
from einkern.ir import affine, build, gpu, traverse
from einkern.ir.dtypes import DType
from einkern.ir.loops import Block, Buffer, Fetch, Loop, Statement, Store, When, Write
from einkern.ir.nodes import Apply, Array, Axis, Combiner, Expr, Extent, Load, Size, Symbol
from einkern.ir.operators import External

THREADS = 256  # in a block, unless there is a reason for another number
PROCESSORS = 128  # typical of a large GPU; results must not depend on the device at hand, so schedules never ask it
BUSY_THREADS = 1 << 15  # that keep that many processors at work
_SHARED_ALIGNMENT = 32  # as tensor cores need


class Emitter:
    def __init__(self, memory: Memory, blocks: Extent, threads: int, needs_registers: bool = False) -> None:
        if isinstance(blocks, int):
            gpu.require_launchable(blocks)
        self.memory, self._needs_registers = memory, needs_registers
        self.block, self.thread = Axis("block", blocks), Axis("thread", threads)
        self.shared_bytes = self._shared = 0  # the most, and what is now in use
        self.wide_accesses = 0
        self._fragments: list[gpu.Fragments] = []
        self._statements: list[Statement] = []
        self._arrays: list[tuple[Buffer, int]] = []
        self._names: set[str] = set()
        self._parameters: dict[Buffer | gpu.Parameter | Symbol, None] = {}
        self._written: set[Buffer] = set()
        self._recurring: set[Symbol] = set()

    def finish(self) -> gpu.Threads:
        parameters = sorted(
            self._parameters, key=lambda given: (not isinstance(given, Buffer), given in self._written, given.name)
        )
        return gpu.Threads(
            self.block,
            at_most(self.block.extent),
            self.thread,
            tuple(parameters),
            frozenset(self._written),
            tuple(self._arrays),
            tuple(self._fragments),
            tuple(self._statements),
            self._needs_registers,
        )

    def array(
        self, name: str, dtype: DType, shape: Sequence[int], space: Literal["scratch", "shared"] = "scratch"
    ) -> Held:
        buffer = Buffer(self._fresh(name), dtype, space, self._shared if space == "shared" else 0)
        self._arrays.append((buffer, math.prod(shape)))
        if space == "shared":
            self._shared += round_up(math.prod(shape) * dtype.size, _SHARED_ALIGNMENT)
            self.shared_bytes = max(self.shared_bytes, self._shared)
        return Held(buffer, tuple[Extent, ...](shape))

    def fragments(self, wanted: gpu.Fragments) -> gpu.Fragments:
        self._fragments.append(replace(wanted, name=self._fresh(wanted.name)))
        return self._fragments[-1]

    @contextmanager
    def phase(self) -> Iterator[None]:
        """What follows may reuse the shared memory that is taken within. The last use of that must end in a barrier."""
        before = self._shared
        yield
        self._shared = before

    def only_if(self, condition: Expr) -> None:
        """For all that has been written so far."""
        self._statements = [When(self.lower(condition), tuple(self._statements))]

    def with_sizes(self, sizes: Mapping[Size, Load]) -> None:
        """Reads those that have been used so far, and leaves the blocks beyond them idle."""
        if at_most(self.block.extent) is not self.block.extent:
            self.only_if(build.apply("lt", self.block, affine.index(self.block.extent)))
        for size in [size for size in reversed(list(sizes)) if size in self._parameters]:
            del self._parameters[size]
            self._statements = [gpu.Let(size, self.lower(sizes[size]), tuple(self._statements))]

    def registers(self, name: str, dtype: DType, axes: Sequence[Axis]) -> Load:
        """The element at `axes` of a new array that has one for each of their values."""
        return self.array(name, dtype, [length(axis) for axis in axes])[axes]

    def add(self, statement: Statement) -> None:
        self._statements.append(statement)

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        test = self.lower(condition)
        return self._nested(lambda body: _only_if(test, body))

    def loop(self, axis: Axis, stop: Expr | None = None, start: Expr | None = None) -> AbstractContextManager[None]:
        first, end = self.lower(start or affine.index(0)), self.lower(stop or affine.index(axis.extent))
        if length(axis) == 1:
            return self._nested(lambda body: _only_if(build.apply("lt", first, end), body))
        return self._nested(lambda body: (Loop(axis, first, end, body),))

    def recur(self, symbol: Symbol, times: Extent) -> AbstractContextManager[None]:
        self._recurring.add(symbol)
        end = self.lower(affine.index(times))
        return self._nested(lambda body: (Loop(symbol, affine.index(0), end, body),))

    def bind(self, axis: Axis, value: Expr) -> AbstractContextManager[None]:
        """What follows is skipped where `value` is beyond `axis`."""
        if length(axis) == 1:
            return self.when(build.apply("lt", value, affine.index(1)))
        lowered = self.lower(value)
        self._note_symbols(affine.index(axis.extent))
        return self._nested(lambda body: (gpu.Bind(axis, lowered, body),))

    @contextmanager
    def unrolled(self, *axes: Axis) -> Iterator[None]:
        assert is_static(*axes)
        with ExitStack() as stack:
            for axis in axes:
                if length(axis) > 1:
                    stack.enter_context(self._unrolled(axis))
            yield

    def assign(self, target: Load, value: Expr, local: Sequence[Axis] = ()) -> None:
        """`target = value` at every value of the `local` axes, in the widest accesses that their strides allow."""
        target, value = self._access(target), without_unit_axes(value)
        local = [axis for axis in local if length(axis) > 1]
        axis, width = self._widest(target, local)
        if axis and width > 1 and isinstance(value, Load) and self.memory.width(value, axis) >= width:
            return self._copy(target, value, local, axis, width)
        value = self._fetch_ahead(value, local)
        staged = target
        if axis and width > 1 and self.memory.buffer(target.tensor).space != "scratch":
            staged = self.registers("result", target.dtype, _ending_in(axis, local, target))
        with self.unrolled(*local):
            self.add(Store((Write(*self._locate(staged, writes=True), self.lower(value)),)))
        if axis and staged is not target:
            self._copy(target, staged, _ending_in(axis, local, target), axis, width)

    def combine_atomically(self, target: Load, combiner: Combiner, value: Expr) -> None:
        self.add(gpu.Atomic(combiner, Write(*self._locate(self._access(target), writes=True), self.lower(value))))

    def lower(self, root: Expr) -> Expr:
        def rule(node: Expr, _: Expr) -> Expr | None:
            if isinstance(node, Load):
                if isinstance(array := node.tensor, Array) and array.slot in self.memory.by_value:
                    parameter = gpu.Parameter(self.memory.buffer(array).name, array.slot, array.dtype)
                    self._parameters[parameter] = None
                    return parameter
                fetch = Fetch(self._buffer(node), self.memory.offset(node), self._mask(node), 1)
                self._note_symbols(fetch)
                return fetch
            if isinstance(node, Apply) and isinstance(node.op, External):
                raise DeviceError(
                    f"{node.op.name} is an `ek.scalar`, which runs on the CPU only; write it with `ek` functions"
                )
            if isinstance(node, Symbol):
                self._note_symbols(node)
            return None

        return traverse.transform(without_unit_axes(root), rule)

    def _fresh(self, name: str) -> str:
        options = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        self._names.add(fresh := next(option for option in options if option not in self._names))
        return fresh

    def _unrolled(self, axis: Axis) -> AbstractContextManager[None]:
        return self._nested(lambda body: (gpu.Unrolled(axis, body),))

    @contextmanager
    def _nested(self, wrap: Callable[[Block], Block]) -> Iterator[None]:
        outer, self._statements = self._statements, []
        yield
        outer += wrap(tuple(self._statements)) if self._statements else ()
        self._statements = outer

    def _fetch_ahead(self, root: Expr, local: Sequence[Axis]) -> Expr:
        """`root`, reading from registers whatever wide accesses can bring there."""
        fetched: dict[Expr, Expr] = {}
        for load in traverse.loads(root):
            buffer = self.memory.buffer(load.tensor)
            axis, width = self._widest(load, local)
            if axis and width > 1 and buffer.space != "scratch":
                own = _ending_in(axis, local, load)
                fetched[load] = registers = self.registers(f"from_{buffer.name}", load.dtype, own)
                self._copy(registers, load, own, axis, width)
        return traverse.replace(root, fetched)

    def _widest(self, access: Load, local: Sequence[Axis]) -> tuple[Axis | None, int]:
        options = [(axis, self.memory.width(access, axis)) for axis in local if axis in access.axes]
        return max(options, key=lambda option: option[1], default=(None, 1))

    def _copy(self, target: Load, source: Load, local: Sequence[Axis], axis: Axis, width: int) -> None:
        piece = Axis(axis.name, length(axis) // width)
        first = {axis: affine.multiply(piece, width)}
        target, source = (self._access(access, first) for access in (target, source))
        mask = self._mask(source)
        self.wide_accesses += not (isinstance(target.tensor, Held) and isinstance(source.tensor, Held))
        with self.unrolled(*(piece if other is axis else other for other in local)):
            self.add(
                gpu.Copy(*self._locate(target, writes=True), *self._locate(source), width, mask and self.lower(mask))
            )

    def _access(self, access: Load, values: Mapping[Axis, Expr] = {}) -> Load:
        moved = at(access, values)
        return Load(moved.tensor, tuple(map(without_unit_axes, moved.subscripts)), moved.guarded)

    def _locate(self, access: Load, writes: bool = False) -> tuple[Buffer, Expr]:
        buffer = self._buffer(access)
        if writes:
            self._written.add(buffer)
        return buffer, self.lower(self.memory.offset(access))

    def _buffer(self, access: Load) -> Buffer:
        buffer = self.memory.buffer(access.tensor)
        if not isinstance(access.tensor, Held):
            self._parameters[buffer] = None
        return buffer

    def _mask(self, access: Load) -> Expr | None:
        test = build.inside(access.subscripts, access.tensor.shape) if access.guarded else build.TRUE
        return None if test is build.TRUE else test

    def _note_symbols(self, root: Expr) -> None:
        for node in traverse.subexpressions(root):
            if isinstance(node, Symbol) and node not in self._recurring:
                self._parameters[node] = None


def at(access: Load, values: Mapping[Axis, Expr]) -> Load:
    """`access` with axes replaced. Unlike `substitute`, this never folds it away."""
    return Load(access.tensor, tuple([traverse.substitute(s, values) for s in access.subscripts]), access.guarded)


def _only_if(test: Expr, body: Block) -> Block:
    return body if test is build.TRUE else (When(test, body),)


def _ending_in(axis: Axis, local: Sequence[Axis], access: Load) -> list[Axis]:
    return [*(other for other in local if other in access.axes and other is not axis), axis]


def without_unit_axes(root: Expr) -> Expr:
    units = {axis: affine.index(0) for axis in root.axes if length(axis) == 1}
    return traverse.substitute(root, units) if units else root
