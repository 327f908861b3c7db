"""A plan as an LLVM module.

The module exports `einkern_run` and `einkern_prepare`, both `void (ptr frame, ptr team)`.

- `frame` is an array of 8-byte cells: the arrays' addresses, the symbols, the workspace's address, that of frozen
  memory, then spare cells, where the `Repeat` at each depth keeps its counter.
- `team` starts with `void (*launch)(team, kernel, frame, i64 tasks)` and the calling thread's scratch address.
- A kernel is `void (ptr frame, ptr scratch, i64 task)`.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from einkern.codegen.cpu import externals, memory
from einkern.codegen.cpu.body import Body, Input
from einkern.codegen.cpu.function import Externals, Function
from einkern.codegen.cpu.values import Value, comment, constant, identifier
from einkern.ir import affine
from einkern.ir.loops import Buffer, Kernel, Plan, Repeat, Step
from einkern.ir.nodes import Expr, Extent, Symbol
from einkern.ir.target import Target
from einkern.ir.traverse import subexpressions

SPARE_CELLS = 16
CLOCKS = "einkern_clocks"

_KERNEL_PARAMETERS = "ptr %frame, ptr %scratch, i64 %task"
_TIMER = f"""declare i32 @clock_gettime(i32, ptr)

; Called with -1 before a launch and 1 after it.
define internal void @clock(ptr %clock, i64 %sign) {{
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 {time.CLOCK_MONOTONIC}, ptr %time)
  %both = load [2 x i64], ptr %time
  %seconds = extractvalue [2 x i64] %both, 0
  %fraction = extractvalue [2 x i64] %both, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  %signed = mul i64 %now, %sign
  %is_after = icmp sgt i64 %sign, 0
  %launches = zext i1 %is_after to i64
  %first = insertelement <2 x i64> poison, i64 %signed, i64 0
  %change = insertelement <2 x i64> %first, i64 %launches, i64 1
  %before = load <2 x i64>, ptr %clock
  %after = add <2 x i64> %before, %change
  store <2 x i64> %after, ptr %clock
  ret void
}}"""


def emit_module(plan: Plan, target: Target, timed: bool = False) -> str:
    """A `timed` module exports `CLOCKS`, where each kernel adds up its nanoseconds and its launches."""
    return _Module(plan, target, timed).text()


class _Draft(NamedTuple):
    """A kernel's code, which is the same text wherever its buffers lie, and what that text takes as given."""

    kernel: Kernel
    name: str
    prologue: list[str]  # defines the inputs
    inputs: tuple[Value, ...]
    code: str


class _Module:
    def __init__(self, plan: Plan, target: Target, timed: bool) -> None:
        self._plan = plan
        self._target = target
        self._timed = timed
        self._externals: Externals = {}
        self._cells: dict[Expr, int] = {symbol: plan.arrays + at for at, symbol in enumerate(plan.symbols)}
        self._workspace_cell = plan.arrays + len(plan.symbols)
        self._drafts: list[_Draft] = []
        self._rare_paths: dict[str, str] = {}  # names, by text

    def text(self) -> str:
        entries = [self._entry("einkern_run", self._plan.steps), self._entry("einkern_prepare", self._plan.prepare)]
        rare_paths = [text.replace("@(", f"@{name}(", 1) for text, name in self._rare_paths.items()]
        width = 8 * self._target.vector_bytes
        attributes = (
            f'attributes #0 = {{ nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}" }}'
        )
        header = f'target triple = "{self._target.triple}"'
        parts = [header, *entries, *self._kernels(), *rare_paths, memory.ZEROS, attributes]
        if self._timed:
            parts += [_TIMER, f"@{CLOCKS} = global [{len(self._drafts) + 1} x <2 x i64>] zeroinitializer"]
        text = "\n\n".join(parts) + "\n"
        return externals.link(text, self._externals, self._target) if self._externals else text

    def _entry(self, name: str, steps: tuple[Step, ...]) -> str:
        f = Function(self._target)
        if steps:
            f.do("%launch = load ptr, ptr %team")
            f.do(f"%scratch = load ptr, {f.advance(Value('%team', 'ptr'), 'ptr', constant(1, 'i64'))}")
        self._steps(f, steps, depth=0)
        return _definition(f"void @{name}(ptr %frame, ptr %team)", f.region.lines)

    def _steps(self, f: Function, steps: tuple[Step, ...], depth: int) -> None:
        for step in steps:
            if isinstance(step, Kernel):
                with self._timing(f):
                    self._launch(f, step)
                continue
            assert isinstance(step, Repeat) and depth < SPARE_CELLS
            cell = self._cells[step.symbol] = self._workspace_cell + 2 + depth
            with f.loop("step", constant(0, "i64"), self._count(f, step.times), {}, may_be_empty=True) as counter:
                f.do(f"store {counter}, {_cell(f, cell)}")
                self._steps(f, step.steps, depth + 1)

    @contextmanager
    def _timing(self, f: Function) -> Iterator[None]:
        clock = f"ptr getelementptr (<2 x i64>, ptr @{CLOCKS}, i64 {len(self._drafts)})"
        if self._timed:
            f.do(f"call void @clock({clock}, i64 -1)")
        yield
        if self._timed:
            f.do(f"call void @clock({clock}, i64 1)")

    def _launch(self, f: Function, kernel: Kernel) -> None:
        name, extent = self._draft(kernel), kernel.task.extent
        if extent == 1:
            f.do(f"call void @{name}(ptr %frame, ptr %scratch, i64 0)")
        elif kernel.parallel:
            f.do(f"call void %launch(ptr %team, ptr @{name}, ptr %frame, {self._count(f, extent)})")
        else:
            may_be_empty = not isinstance(extent, int) or extent == 0
            with f.loop("task", constant(0, "i64"), self._count(f, extent), {}, may_be_empty) as task:
                f.do(f"call void @{name}(ptr %frame, ptr %scratch, {task})")

    def _count(self, f: Function, extent: Extent) -> Value:
        body = Body(f, self._define_rare_path)
        expr = affine.index(extent)
        for symbol in subexpressions(expr):
            if isinstance(symbol, Symbol):
                body.bind(symbol, f.let(f"load i64, {_cell(f, self._cells[symbol])}", "i64"))
        return body.evaluate(expr)

    def _draft(self, kernel: Kernel) -> str:
        body = Body(Function(self._target, self._externals), self._define_rare_path)
        body.bind(kernel.task, Value("%task", "i64"))
        body.run(kernel.body)
        if body.has_streamed:
            body.function.do(memory.STREAM_FENCE)
        name = f"{identifier(kernel.name)}.{len(self._drafts)}"
        prologue = [line for source, value in body.inputs.items() for line in self._fetch(source, value.name)]
        code = "\n".join(body.function.region.lines)
        self._drafts.append(_Draft(kernel, name, prologue, (*body.inputs.values(),), code))
        return name

    def _fetch(self, source: Input, name: str) -> list[str]:
        """Instructions that define `name` from the frame."""
        if isinstance(source, Buffer):
            cells = {"argument": source.place, "workspace": self._workspace_cell, "frozen": self._workspace_cell + 1}
            label = comment(source.name)
            if source.space == "scratch":
                return [f"  {name} = getelementptr i8, ptr %scratch, i64 {source.place}  {label}"]
            place = 0 if source.space == "argument" else source.place
            return [
                f"  {name}.cell = getelementptr ptr, ptr %frame, i64 {cells[source.space]}",
                f"  {name}.base = load ptr, ptr {name}.cell",
                f"  {name} = getelementptr i8, ptr {name}.base, i64 {place}  {label}",
            ]
        assert isinstance(source, Symbol), f"no loop binds {source}"
        return [
            f"  {name}.cell = getelementptr i64, ptr %frame, i64 {self._cells[source]}",
            f"  {name} = load i64, ptr {name}.cell  {comment(source.name)}",
        ]

    def _kernels(self) -> Iterator[str]:
        """Code that several kernels have in common is compiled once, and each passes it its own buffers."""
        uses = Counter((draft.inputs, draft.code) for draft in self._drafts)
        shared: dict[tuple[tuple[Value, ...], str], str] = {}
        for kernel, name, prologue, inputs, code in self._drafts:
            if uses[inputs, code] > 1:
                signature = ", ".join([*map(str, inputs), "i64 %task"])
                if (inputs, code) not in shared:
                    shared[inputs, code] = f"{name}.shared"
                    yield _definition(f"internal void @{name}.shared({signature})", [code])
                code = f"  call void @{shared[inputs, code]}({signature})"
            notes = [comment(line) for line in kernel.notes.splitlines()]
            yield "\n".join([*notes, _definition(f"internal void @{name}({_KERNEL_PARAMETERS})", [*prologue, code])])

    def _define_rare_path(self, parameters: Sequence[Value], lines: list[str], result: Value) -> str:
        text = _definition(f"internal {result.type} @({', '.join(map(str, parameters))})", lines, str(result))
        return self._rare_paths.setdefault(text, f"rare_path{len(self._rare_paths)}")


def _cell(f: Function, position: int) -> Value:
    return f.advance(Value("%frame", "ptr"), "i64", constant(position, "i64"))


def _definition(head: str, lines: list[str], result: str = "void") -> str:
    return "\n".join([f"define {head} #0 {{", "entry:", *lines, f"  ret {result}", "}"])
