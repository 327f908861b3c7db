"""Both IRs as text. A subexpression that is shared or long gets a name, so the text grows only as the program does."""

from collections import Counter
from collections.abc import Iterable, Sequence

from einkern.ir import loops, traverse
from einkern.ir.nodes import (
    Affine,
    Apply,
    Array,
    Axis,
    Carry,
    Const,
    Expr,
    Extent,
    Load,
    Node,
    Program,
    Recurrence,
    Reduce,
    Scan,
    Scanned,
    Scatter,
    Slice,
    Sort,
    Stage,
    State,
    Symbol,
    Tensor,
    Tiled,
    Within,
)

_SHORT, _LONG = 24, 100  # a shared expression is named beyond the first length, and any beyond the second
_ATOM, _PRODUCT, _SUM = 9, 7, 6
_INFIX = {
    "mul": ("*", _PRODUCT),
    "div": ("/", _PRODUCT),
    "floordiv": ("//", _PRODUCT),
    "mod": ("%", _PRODUCT),
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "shl": ("<<", 5),
    "shr": (">>", 5),
    "and": ("&", 4),
    "xor": ("^", 3),
    "or": ("|", 2),
    "lt": ("<", 1),
    "le": ("<=", 1),
    "eq": ("==", 1),
    "ne": ("!=", 1),
}
_REDUCTIONS = {"add": "sum", "mul": "prod", "maximum": "max", "minimum": "min"}
_UPDATES = {"add": "+=", "mul": "*=", "maximum": "max=", "minimum": "min=", "set": "="}


def show(node: Node) -> str:
    """`node`, after the definitions that it needs."""
    printer = _Printer()
    (text,) = printer.define([node])
    return "\n".join([*printer.lines, text] if isinstance(node, Expr) else printer.lines)


def show_program(program: Program) -> str:
    printer = _Printer()
    results = printer.define([*program.inputs, *program.results])[len(program.inputs) :]
    for output, result in zip(program.outputs, results, strict=True):
        printer.lines.append(f"slot {output.slot} {printer.layout(output)} <- {result}")
    return "\n".join(printer.lines)


def show_plan(plan: loops.Plan) -> str:
    printer = _Printer()
    printer.line(f"bytes: workspace {plan.workspace_bytes}, scratch {plan.scratch_bytes}, frozen {plan.frozen_bytes}")
    if plan.prepare:
        printer.block("once:", plan.prepare)
    for step in plan.steps:
        printer.statement(step)
    return "\n".join(printer.lines)


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0
        self._names: dict[Node, str] = {}
        self._stems: Counter[str] = Counter()
        self._texts: dict[Node, tuple[str, int]] = {}  # with how tightly each binds

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def define(self, roots: Sequence[Node]) -> list[str]:
        """Writes the lines that `roots` need, and gives the text of each root."""
        order = traverse.nodes(*roots)
        uses = Counter([*roots, *(child for node in order for child in node.children)])
        for node in order:
            if not isinstance(node, Expr):
                self._texts[node] = self._tensor(node), _ATOM
                continue
            text, binding = self._expression(node)
            if len(text) > (_SHORT if uses[node] > 1 else _LONG):
                name = self._numbered("v")
                self.line(f"{name} = {text}")
                text, binding = name, _ATOM
            self._texts[node] = text, binding
        return [self._texts[root][0] for root in roots]

    def layout(self, array: Array) -> str:
        return f"{self._type(array)} strides ({self._extents(array.strides)})"

    def block(self, header: str, body: Iterable[loops.Statement | loops.Step]) -> None:
        self.line(header)
        self._depth += 1
        for statement in body:
            self.statement(statement)
        self._depth -= 1

    def statement(self, statement: loops.Statement | loops.Step) -> None:
        match statement:
            case loops.Kernel(name, arguments=arguments) if arguments:
                self.line(f"kernel {name}, with {', '.join(f'{b.name} for {a.name}' for a, b in arguments.items())}")
            case loops.Kernel(name, task, body, parallel):
                self.block(f"kernel {name}, {'parallel ' if parallel else ''}for {self._ranges([task])}:", body)
            case loops.Repeat(symbol, times, steps, running, _, chain):
                condition = f" while {running.name}" if running else f", in chains of {chain}" if chain else ""
                self.block(f"repeat {self._name(symbol)} < {self.define([times])[0]}{condition}:", steps)
            case loops.Loop(axis, start, stop, body):
                self.block(f"for {self._name(axis)} in range({', '.join(self.define([start, stop]))}):", body)
            case loops.When(condition, body):
                self.block(f"if {self.define([condition])[0]}:", body)
            case loops.Assign(pairs):
                for (register, _), text in zip(pairs, self.define([value for _, value in pairs]), strict=True):
                    self.line(f"{self._name(register)} := {text}")
            case loops.Matrix(action, registers, place):
                at = f", {place[0].name}[{self._text(place[1])}], step {self._text(place[2])}" if place else ""
                self.line(f"matrices: {action} {', '.join(f'm{n}' for n in registers)}{at}".rstrip())
            case loops.Reload():
                self.line("reload")
            case loops.Prefetch(places):
                self.define([offset for _, offset in places])
                for buffer, offset in places:
                    self.line(f"prefetch {self._access(buffer, offset, None, 1)}")
            case loops.Store(writes):
                self.define([part for write in writes for part in (write.offset, write.value, write.mask) if part])
                for buffer, offset, value, mask in writes:
                    self.line(f"{self._access(buffer, offset, mask, value.lanes)} := {self._text(value)}")

    def _tensor(self, node: Node) -> str:
        name = self._name(node)
        match node:
            case Array():
                start = f" from {self._extents([node.start])}" if isinstance(node, Slice) else ""
                self.line(f"{name}: {self.layout(node)} = {'frozen ' if node.frozen else ''}slot {node.slot}{start}")
            case State():
                self.line(f"{name}: {self._type(node)}")
            case Stage(axes, over, combiner, body):
                head = f"{name}[{self._ranges(axes)}]: {node.dtype} ="
                reduction = f" {_REDUCTIONS[combiner]}({self._ranges(over)})" if combiner else ""
                level = f", at {node.precision} precision" * (node.precision != "highest")
                self.line(f"{head}{reduction} {self._text(body)}{level}")
            case Scatter(axes, initial, over, subscripts, combiner, body):
                action = f"[{self._list(subscripts)}] {_UPDATES[combiner]} {self._text(body)}"
                head = f"{name}[{self._ranges(axes)}]: {node.dtype} = {self._text(initial)}"
                self.line(f"{head}, then scatter({self._ranges(over)}) {action}")
            case Sort(axes, along, count, key):
                head = f"{name}[{self._ranges(axes)}]: {node.dtype} = first {self._extents([count])}"
                self.line(f"{head} of sort({self._ranges([along])}) by {self._text(key)}")
            case Recurrence(axes, along, emitted, initial, updated):
                head = f"{name}[{self._ranges((*axes, along))}]: {node.dtype} = {self._text(emitted)}"
                self.line(f"{head}, with carry from {self._text(initial)} to {self._text(updated)}")
            case Scan(step, length, states, initial, updated, emitted):
                carried = zip(states, initial, updated, strict=True)
                parts = ["{} from {} to {}".format(*map(self._name, triple)) for triple in carried]
                parts += [f"emit {self._name(tensor)}" for tensor in emitted]
                kind = type(node).__name__.lower()
                self.line(f"{name} = {kind}({self._name(step)} < {self._extents([length])}) {'; '.join(parts)}")
            case Scanned(scan, position):
                self.line(f"{name}: {self._type(node)} = {self._name(scan)}.{position}")
            case _:
                self.line(f"{name} = {type(node).__name__}({self._list(node.children)})")
        return name

    def _expression(self, node: Expr) -> tuple[str, int]:
        match node:
            case Const(value, dtype):
                return _constant(value, dtype.name), _ATOM
            case Affine():
                return self._affine(node), _SUM
            case Apply(op, (left, right)) if op in _INFIX:
                symbol, binding = _INFIX[op]
                return f"{self._text(left, max(binding, 2))} {symbol} {self._text(right, binding + 1)}", binding
            case Apply(op, args, dtype):
                function = {"cast": dtype.name, "bitcast": f"bitcast<{dtype}>"}.get(op, op)
                return f"{function}({self._list(args)})", _ATOM
            case Load(tensor, subscripts, guarded):
                return f"{self._name(tensor)}{'?' if guarded else ''}[{self._list(subscripts)}]", _ATOM
            case Within():
                return f"within({self._list(node.operands)})", _ATOM
            case Tiled():
                return f"tiled({self._list(node.operands)})", _ATOM
            case Reduce(over, combiner, body):
                return f"{_REDUCTIONS[combiner]}({self._ranges(over)}; {self._text(body)})", _ATOM
            case loops.Fetch(buffer, offset, mask, lanes):
                return self._access(buffer, offset, mask, lanes), _ATOM
            case loops.Shuffle(sources, picks):
                return f"shuffle({self._list(sources)}; {' '.join(map(str, picks))})", _ATOM
            case loops.Lanes(values):
                return f"<{' '.join(map(str, values))}>", _ATOM
            case Carry():
                return "carry", _ATOM
        return self._name(node), _ATOM

    def _affine(self, node: Affine) -> str:
        text = ""
        for term, factor in node.terms:
            plain = abs(factor) == 1 and (factor > 0 or bool(text))
            scaled = self._text(term, _PRODUCT if plain else _ATOM)
            text += (" - " if factor < 0 else " + ") + (scaled if abs(factor) == 1 else f"{abs(factor)} * {scaled}")
        if node.offset:
            text += f" {'-' if node.offset < 0 else '+'} {abs(node.offset)}"
        return text[3:] if text.startswith(" + ") else "-" + text[3:]

    def _access(self, buffer: loops.Buffer, offset: Expr, mask: Expr | None, lanes: int) -> str:
        width = f" x{lanes}" if lanes > 1 else ""
        return f"{buffer.name}[{self._text(offset)}{width}{f' if {self._text(mask)}' if mask else ''}]"

    def _text(self, node: Node, at_least: int = 0) -> str:
        text, binding = self._texts[node]
        return text if binding >= at_least else f"({text})"

    def _list(self, nodes: Iterable[Node]) -> str:
        return ", ".join(map(self._text, nodes))

    def _extents(self, extents: Iterable[Extent]) -> str:
        return ", ".join(str(size) if isinstance(size, int) else self.define([size])[0] for size in extents)

    def _ranges(self, axes: Iterable[Axis]) -> str:
        return ", ".join(f"{self._name(a)} < {self._extents([a.extent]) if a.settled else '?'}" for a in axes)

    def _type(self, tensor: Tensor) -> str:
        return f"{tensor.dtype}[{self._extents(tensor.shape)}]"

    def _name(self, node: Node) -> str:
        if node not in self._names:
            if isinstance(node, Axis | Symbol):
                self._stems[node.name + "'"] += 1
                count = self._stems[node.name + "'"]
                self._names[node] = node.name if count == 1 else f"{node.name}'{count}"
            else:
                stems = {Array: "in", Slice: "in", State: "state", Scan: "loop", loops.Register: "r"}
                self._names[node] = self._numbered(stems.get(type(node), "t"))
        return self._names[node]

    def _numbered(self, stem: str) -> str:
        self._stems[stem] += 1
        return f"{stem}{self._stems[stem] - 1}"


def _constant(value: float, dtype: str) -> str:
    if dtype == "bool":
        return "true" if value else "false"
    return repr(value if dtype == "float64" or isinstance(value, int) else float(f"{value:.8g}"))
