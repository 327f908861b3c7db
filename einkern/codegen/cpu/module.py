"""A plan as an LLVM module.

The module exports `einkern_run` and `einkern_prepare`, both `void (ptr frame, ptr team)`.

- `frame` is an array of 8-byte cells: the arrays' addresses, the symbols, the workspace's address, and that of frozen
  memory.
- `team` starts with `void (*launch)(team, kernel, arguments, i64 tasks)` and the calling thread's scratch address.
  Then comes `i1 (*may_go_on)(team)`, which a while loop asks at each step, and the number of threads.
- A kernel is `void (ptr arguments, ptr scratch, i64 task)`. Its arguments are a cell for each buffer and symbol.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from einkern.codegen.cpu import dots, externals, memory
from einkern.codegen.cpu.body import Body, Input
from einkern.codegen.cpu.function import Externals, Function, definition
from einkern.codegen.cpu.values import Value, comment, constant, identifier
from einkern.ir import affine, build, traverse
from einkern.ir.loops import Buffer, Kernel, Plan, Repeat, Step
from einkern.ir.nodes import Expr, Symbol
from einkern.ir.target import Target

CLOCKS = "einkern_clocks"

_TIMER = f"""declare i32 @clock_gettime(i32, ptr)

; Called with -1 before a launch and 1 after it. Threads that run chains side by side each add their share.
define internal void @clock(ptr %clock, i64 %sign, i64 %sharers) {{
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 {time.CLOCK_MONOTONIC}, ptr %time)
  %both = load [2 x i64], ptr %time
  %seconds = extractvalue [2 x i64] %both, 0
  %fraction = extractvalue [2 x i64] %both, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  %share = udiv i64 %now, %sharers
  %signed = mul i64 %share, %sign
  %is_after = icmp sgt i64 %sign, 0
  %launches = zext i1 %is_after to i64
  %count = getelementptr i64, ptr %clock, i64 1
  atomicrmw add ptr %clock, i64 %signed monotonic
  atomicrmw add ptr %count, i64 %launches monotonic
  ret void
}}"""


# A launch within a chain that has a thread to itself. It gets that thread's scratch address in place of a team.
_IN_TURN = """define internal void @in_turn(ptr %scratch, ptr %kernel, ptr %arguments, i64 %tasks) #0 {
entry:
  br label %test
test:
  %task = phi i64 [0, %entry], [%next, %run]
  %any = icmp slt i64 %task, %tasks
  br i1 %any, label %run, label %done
run:
  call void %kernel(ptr %arguments, ptr %scratch, i64 %task)
  %next = add i64 %task, 1
  br label %test
done:
  ret void
}"""


def emit_module(plan: Plan, target: Target, timed: bool = False) -> str:
    """A `timed` module exports `CLOCKS`, where each kernel adds up its nanoseconds and its launches."""
    return _Module(plan, target, timed).text({"einkern_run": plan.steps, "einkern_prepare": plan.prepare})


def emit_part(plan: Plan, target: Target, entries: Mapping[str, tuple[Step, ...]], attributes: str) -> str:
    """A module to link with others. It exports these runs of the plan's steps, and its functions have `attributes`."""
    return _Module(plan, target, False).text(entries, f" {attributes}")


class _Module:
    def __init__(self, plan: Plan, target: Target, timed: bool) -> None:
        self._plan, self._target, self._timed = plan, target, timed
        self._externals: Externals = {}
        self._kernels: dict[int, tuple[str, list[Input]]] = {}  # the name and parameters, by the identity of the body
        self._functions: dict[str, tuple[str, str]] = {}  # the name and comments, by the rest of the text
        self._launches = self._most_arguments = 0
        self._chains: list[str] = []  # the function for each loop that has them
        self._is_in_chain = False

    def text(self, entries: Mapping[str, tuple[Step, ...]], attributes: str = "") -> str:
        parts = [f'target triple = "{self._target.triple}"']
        parts += [self._entry(name, steps) for name, steps in entries.items()]
        parts += [notes + text.replace("@(", f"@{name}(", 1) for text, (name, notes) in self._functions.items()]
        parts += [*self._chains, _IN_TURN] if self._chains else []
        width = 8 * self._target.vector_bytes
        vectors = f'"min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
        parts += [
            memory.ZEROS,
            *[dots.MATRICES] * self._target.has("amx-tile"),
            f"attributes #0 = {{ nounwind {vectors}{attributes} }}",
            # An entry only passes addresses, but for thousands of kernels: optimising it would take longer than they.
            f"attributes #1 = {{ nounwind noinline optnone{attributes} }}",
        ]
        if self._timed:
            parts += [_TIMER, f"@{CLOCKS} = global [{self._launches + 1} x <2 x i64>] zeroinitializer"]
        text = "\n\n".join(parts) + "\n"
        return externals.link(text, self._externals, self._target) if self._externals else text

    def _entry(self, name: str, steps: tuple[Step, ...]) -> str:
        f = Function(self._target)
        if steps:
            f.do("%launch = load ptr, ptr %team")
            f.do(f"%scratch = load ptr, {_cell(f, '%team', 1)}")
            f.do("%sharers = add i64 1, 0")
        cells = enumerate(self._plan.symbols, self._plan.arrays)
        self._steps(f, steps, {symbol: f.let(f"load i64, {_cell(f, '%frame', at)}", "i64") for at, symbol in cells})
        f.begin("interrupted")
        return self._driver(f"void @{name}(ptr %frame, ptr %team)", f)

    def _driver(self, head: str, f: Function) -> str:
        arguments = f"  %arguments = alloca i64, i64 {self._most_arguments + 1}, align 64"
        return definition(f"{head} #1", [arguments, *f.region.lines])

    def _steps(self, f: Function, steps: tuple[Step, ...], symbols: dict[Expr, Value]) -> None:
        for step in steps:
            if isinstance(step, Kernel):
                with self._timing(f), self._unless_in_place(f, step):
                    self._launch(f, step, dict(symbols) if step.copies else symbols)
            elif step.chain and not self._is_in_chain:
                self._launch_chains(f, step, step.chain, symbols)
            else:
                self._repeat(f, step, constant(0, "i64"), self._count(f, step.times, symbols), symbols)

    def _repeat(self, f: Function, loop: Repeat, start: Value, stop: Value, symbols: dict[Expr, Value]) -> None:
        with f.loop("step", start, stop, {}, True) as counter:
            inner, done = symbols | {loop.symbol: counter}, f.fresh("stopped")
            if loop.running:
                f.leave_unless(
                    f.compare("ne", f.let(f"load i8, {self._address(f, loop.running, inner)}", "i8"), 0), done
                )
            if loop.running and not self._is_in_chain:
                poll = f.let(f"load ptr, {_cell(f, '%team', 2)}", "ptr")
                f.leave_unless(f.let(f"call i1 {poll.name}(ptr %team)", "i1"), "interrupted")
            for symbol, buffer in loop.sizes:
                inner[symbol] = f.let(f"load i64, {self._address(f, buffer, inner)}", "i64")
            self._steps(f, loop.steps, inner)
        if loop.running:
            f.begin(done)

    def _launch_chains(self, f: Function, loop: Repeat, length: Expr, symbols: dict[Expr, Value]) -> None:
        """Each chain is a task, unless that would leave a fifth of the threads idle: then they share its kernels."""
        given = [symbol for symbol in symbols if isinstance(symbol, Symbol)]
        name = self._define_chain(loop, length, given)
        chains = self._count(f, build.apply("floordiv", loop.times, length), symbols)
        threads = f.let(f"load i64, {_cell(f, '%team', 3)}", "i64")
        rounds = f.binary("udiv", f.binary("add", chains, f.binary("sub", threads, 1)), threads)
        is_apart = f.compare("uge", f.binary("mul", chains, 5), f.binary("mul", f.binary("mul", rounds, threads), 4))
        sharers = f.select(is_apart, threads, constant(1, "i64"))
        cells = [Value("%frame", "ptr"), Value("%team", "ptr"), sharers, *map(symbols.__getitem__, given)]
        self._most_arguments = max(self._most_arguments, len(cells))
        for at, value in enumerate(cells):
            f.do(f"store {value}, {_cell(f, '%arguments', at)}")
        launch = f.select(is_apart, Value("%launch", "ptr"), Value("@in_turn", "ptr"))
        team = f.select(is_apart, Value("%team", "ptr"), Value("%scratch", "ptr"))
        f.do(f"call void {launch.name}({team}, ptr @{name}, ptr %arguments, {chains})")

    def _define_chain(self, loop: Repeat, length: Expr, given: Sequence[Symbol]) -> str:
        """A kernel that runs one chain. `sharers` is how many threads do so at once."""
        f, name = Function(self._target), f"chain.{len(self._chains)}"
        for at, load in enumerate(("%frame = load ptr", "%whole = load ptr", "%sharers = load i64")):
            f.do(f"{load}, {_cell(f, '%given', at)}")
        f.do("%is_apart = icmp ugt i64 %sharers, 1")
        f.do("%shared = load ptr, ptr %whole")
        f.do("%launch = select i1 %is_apart, ptr @in_turn, ptr %shared")
        f.do("%team = select i1 %is_apart, ptr %scratch, ptr %whole")
        symbols: dict[Expr, Value] = {
            symbol: f.let(f"load i64, {_cell(f, '%given', at)}", "i64") for at, symbol in enumerate(given, 3)
        }
        steps, self._is_in_chain = self._count(f, length, symbols), True
        start = f.binary("mul", Value("%task", "i64"), steps)
        self._repeat(f, loop, start, f.binary("add", start, steps), symbols)
        self._is_in_chain = False
        self._chains.append(self._driver(f"internal void @{name}(ptr %given, ptr %scratch, i64 %task)", f))
        return name

    def _unless_in_place(self, f: Function, kernel: Kernel) -> AbstractContextManager[None]:
        if not kernel.copies:
            return nullcontext()
        source, output = (f.let(f"load i64, {_cell(f, '%frame', slot)}", "i64") for slot in kernel.copies)
        return f.branch(f.compare("ne", source, output), {})

    @contextmanager
    def _timing(self, f: Function) -> Iterator[None]:
        clock = f"ptr getelementptr (<2 x i64>, ptr @{CLOCKS}, i64 {self._launches})"
        self._launches += 1
        if self._timed:
            f.do(f"call void @clock({clock}, i64 -1, i64 %sharers)")
        yield
        if self._timed:
            f.do(f"call void @clock({clock}, i64 1, i64 %sharers)")

    def _launch(self, f: Function, kernel: Kernel, symbols: dict[Expr, Value]) -> None:
        if id(kernel.body) not in self._kernels:
            self._kernels[id(kernel.body)] = self._define_kernel(kernel)
        name, parameters = self._kernels[id(kernel.body)]
        self._most_arguments = max(self._most_arguments, len(parameters))
        for at, parameter in enumerate(parameters):
            given = kernel.arguments.get(parameter, parameter)
            value = self._address(f, given, symbols) if isinstance(given, Buffer) else symbols[given]
            f.do(f"store {value}, {_cell(f, '%arguments', at)}  {comment(given.name)}")
        extent = kernel.task.extent
        tasks = self._count(f, traverse.replace(affine.index(extent), kernel.arguments), symbols)
        if extent == 1:
            f.do(f"call void @{name}(ptr %arguments, ptr %scratch, i64 0)")
        elif kernel.parallel:
            f.do(f"call void %launch(ptr %team, ptr @{name}, ptr %arguments, {tasks})")
        else:
            with f.loop("task", constant(0, "i64"), tasks, {}, may_be_empty=True) as task:
                f.do(f"call void @{name}(ptr %arguments, ptr %scratch, {task})")

    def _address(self, f: Function, buffer: Buffer, symbols: dict[Expr, Value]) -> Value:
        offset = affine.combine([(buffer.start, buffer.dtype.size)], 0 if buffer.space == "argument" else buffer.place)
        if buffer.space == "chain":
            offset = affine.combine([(offset, 1), (self._plan.scratch_bytes, 1), (self._plan.chain_bytes, -1)])
            return f.advance(Value("%scratch", "ptr"), "i8", self._count(f, offset, symbols))
        workspace = self._plan.arrays + len(self._plan.symbols)
        cell = {"argument": buffer.place, "workspace": workspace, "frozen": workspace + 1}[buffer.space]
        return f.advance(f.let(f"load ptr, {_cell(f, '%frame', cell)}", "ptr"), "i8", self._count(f, offset, symbols))

    def _count(self, f: Function, extent: Expr, symbols: dict[Expr, Value]) -> Value:
        """It is added to `symbols`, since many kernels share their extents and places."""
        if extent not in symbols:
            body = Body(f, self._define_rare_path)
            for part in filter(symbols.__contains__, traverse.subexpressions(extent)):
                body.bind(part, symbols[part])
            symbols[extent] = body.evaluate(extent)
        return symbols[extent]

    def _define_kernel(self, kernel: Kernel) -> tuple[str, list[Input]]:
        body = Body(Function(self._target, self._externals), self._define_rare_path)
        body.bind(kernel.task, Value("%task", "i64"))
        body.run(kernel.body)
        if body.has_streamed:
            body.function.do(memory.STREAM_FENCE)
        parameters: list[Input] = []
        lines = []
        for source, value in body.inputs.items():
            if isinstance(source, Buffer) and source.space == "scratch":
                lines.append(f"  {value.name} = getelementptr i8, ptr %scratch, i64 {source.place}")
            else:
                lines.append(f"  {value.name}.cell = getelementptr i64, ptr %arguments, i64 {len(parameters)}")
                lines.append(f"  {value.name} = load {value.type}, ptr {value.name}.cell")
                parameters.append(source)
        head = "internal void @(ptr %arguments, ptr %scratch, i64 %task) #0"
        notes = "".join(f"{comment(line)}\n" for line in kernel.notes.splitlines())
        return self._define(definition(head, lines + body.function.region.lines), kernel.name, notes), parameters

    def _define_rare_path(self, parameters: Sequence[Value], lines: list[str], result: Value) -> str:
        head = f"internal {result.type} @({', '.join(map(str, parameters))}) #0"
        return self._define(definition(head, lines, str(result)), "rare_path")

    def _define(self, text: str, stem: str, notes: str = "") -> str:
        """The name of a function whose `text` lacks one. Equal texts are one function."""
        return self._functions.setdefault(text, (f"{identifier(stem)}.{len(self._functions)}", notes))[0]


def _cell(f: Function, cells: str, position: int) -> Value:
    return f.advance(Value(cells, "ptr"), "i64", constant(position, "i64"))
