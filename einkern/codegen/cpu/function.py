"""Writes the body of one LLVM function: instructions, and structured control flow with its phis."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from einkern.codegen.cpu.values import Value, constant, constants, type_of
from einkern.ir.operators import External
from einkern.ir.target import Target

Operand: TypeAlias = Value | float  # a number takes the type of the value beside it
Externals: TypeAlias = dict[str, tuple[External, list[Value]]]  # by name, each with its parameters
Key = TypeVar("Key")


@dataclass
class Region:
    """The text of a function's, loop's or branch's body so far, and the label of its last basic block.

    A nested region joins its parent only when it is complete. Until then, what is added to the parent lands
    just before it, which is all that hoisting takes.
    """

    label: str
    lines: list[str] = field(default_factory=list)


class Function:
    def __init__(self, target: Target, externals: Externals | None = None) -> None:
        self.target = target
        self.externals = {} if externals is None else externals  # shared by the functions of a module
        self.region = Region("entry")
        self._names = 0

    def fresh(self, stem: str) -> str:
        self._names += 1
        return f"{stem}.{self._names}"

    def do(self, instruction: str) -> None:
        self.region.lines.append(f"  {instruction}")

    def let(self, instruction: str, element: str, lanes: int = 1) -> Value:
        self._names += 1
        name = f"%v{self._names}"
        self.region.lines.append(f"  {name} = {instruction}")
        return Value(name, element, lanes)

    def binary(self, opcode: str, left: Value, right: Operand) -> Value:
        return self.let(f"{opcode} {left}, {_like(right, left).name}", left.element, left.lanes)

    def compare(self, predicate: str, left: Value, right: Operand) -> Value:
        opcode = "icmp" if left.element[0] == "i" else "fcmp"
        return self.let(f"{opcode} {predicate} {left}, {_like(right, left).name}", "i1", left.lanes)

    def select(self, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
        model = chosen if isinstance(chosen, Value) else otherwise
        assert isinstance(model, Value)
        text = f"select {condition}, {_like(chosen, model)}, {_like(otherwise, model)}"
        return self.let(text, model.element, model.lanes)

    def convert(self, opcode: str, value: Value, element: str) -> Value:
        if value.element == element:
            return value
        return self.let(f"{opcode} {value} to {type_of(element, value.lanes)}", element, value.lanes)

    def call(self, callee: str, args: Sequence[object], element: str, lanes: int = 1) -> Value:
        return self.let(f"call {type_of(element, lanes)} @{callee}({', '.join(map(str, args))})", element, lanes)

    def intrinsic(self, name: str, first: Value, *rest: Operand) -> Value:
        """An overloaded intrinsic whose result has the type of its first argument."""
        args = [first, *[_like(operand, first) for operand in rest]]
        return self.call(f"llvm.{name}.{first.suffix}", args, first.element, first.lanes)

    def advance(self, pointer: Value, element: str, count: Value) -> Value:
        # Never `inbounds`: part of an offset, or the whole of a masked one, may point outside the buffer.
        return self.let(f"getelementptr {element}, {pointer}, {count}", "ptr", count.lanes)

    def vector(self, value: Value) -> str:
        """`value` as an operand that is a vector even if it has one lane."""
        if value.lanes > 1:
            return str(value)
        kind = f"<1 x {value.element}>"
        return f"{kind} {self.let(f'insertelement {kind} poison, {value}, i64 0', kind).name}"

    def shuffle(self, sources: Sequence[Value], picks: Sequence[int]) -> Value:
        """The lanes `picks` of one or two sources of equal length, laid end to end."""
        element, lanes = sources[0].element, sources[0].lanes
        if len(picks) == 1:
            source, lane = sources[picks[0] // lanes], picks[0] % lanes
            return source if lanes == 1 else self.let(f"extractelement {source}, i64 {lane}", element)
        if list(picks) == list(range(lanes)):
            return sources[0]
        first = self.vector(sources[0])
        second = self.vector(sources[1]) if len(sources) > 1 else f"<{lanes} x {element}> poison"
        order = constants(picks, "i32") if any(picks) else Value("zeroinitializer", "i32", len(picks))
        return self.let(f"shufflevector {first}, {second}, {order}", element, len(picks))

    def broadcast(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        assert value.lanes == 1, f"{value} where {lanes} lanes are expected"
        if value.name[0] not in "%@":
            return Value(f"splat ({value})", value.element, lanes)
        return self.shuffle([value], [0] * lanes)

    def by_register(self, args: Sequence[Value], width: int, instruction: Callable[..., Value]) -> Value:
        """For an intrinsic that takes just `width` lanes: vectors are cut or padded to fit."""
        lanes = args[0].lanes
        parts = [
            instruction(*[self.shuffle([arg], [min(start + lane, lanes - 1) for lane in range(width)]) for arg in args])
            for start in range(0, lanes, width)
        ]
        while len(parts) > 1:
            parts += parts[-1:] * (len(parts) % 2)
            parts = [self.shuffle(parts[at : at + 2], range(2 * parts[0].lanes)) for at in range(0, len(parts), 2)]
        return self.shuffle(parts, range(lanes))

    def any(self, condition: Value) -> Value:
        if condition.lanes == 1:
            return condition
        return self.call(f"llvm.vector.reduce.or.{condition.suffix}", [condition], "i1")

    def begin(self, label: str) -> None:
        """Goes on in a new basic block."""
        self.region.lines += [f"  br label %{label}", f"{label}:"]
        self.region.label = label

    def leave_unless(self, condition: Value, label: str) -> None:
        """A jump forward, past any loops that carry no variables."""
        self.region.label = self.fresh("next")
        self.region.lines += [f"  br {condition}, label %{self.region.label}, label %{label}", f"{self.region.label}:"]

    def leave(self, result: Value, label: str) -> None:
        """Returns `result`. What follows is reached by jumps to `label`."""
        self.region.lines += [f"  ret {result}", f"{label}:"]
        self.region.label = label

    def definition(self, head: str, result: Value | None = None) -> str:
        return definition(head, self.region.lines, str(result or "void"))

    def iterate(self, step: Callable[..., tuple[Value, list[Value]]], initial: list[Value]) -> list[Value]:
        """Applies `step` at least once. It gives the lanes that need another, and the new state."""
        outer, head = self.region, self.fresh("repeat")
        entering = [value._replace(name=f"%{self.fresh('r')}") for value in initial]
        body = self.region = Region(head)
        unfinished, state = step(*entering)
        self.do(f"br {self.any(unfinished)}, label %{head}, label %end.{head}")

        self.region = outer
        self.do(f"br label %{head}")
        outer.lines.append(f"{head}:")
        for value, before, after in zip(entering, initial, state, strict=True):
            self.do(f"{value.name} = {_phi(before, outer, after, body)}")
        self._join(body, f"end.{head}", {}, {})
        return state

    @contextmanager
    def loop(
        self, stem: str, start: Value, stop: Value, carried: dict[Key, Value], may_be_empty: bool
    ) -> Iterator[Value]:
        """Yields the counter. `carried` holds the variables' current values before, within and after the loop."""
        outer, initial = self.region, dict(carried)
        name = self.fresh(stem)
        head, done, counter = f"for.{name}", f"end.{name}", Value(f"%{name}", "i64")
        entering = {key: value._replace(name=f"%{self.fresh('r')}") for key, value in initial.items()}
        carried.update(entering)
        body = self.region = Region(head)
        yield counter
        following = self.binary("add nsw", counter, 1)
        self.do(f"br {self.compare('slt', following, stop)}, label %{head}, label %{done}")

        self.region = outer
        entry = (
            f"{self.compare('slt', start, stop)}, label %{head}, label %{done}" if may_be_empty else f"label %{head}"
        )
        self.do(f"br {entry}")
        outer.lines.append(f"{head}:")
        self.do(f"{counter.name} = {_phi(start, outer, following, body)}")
        for key, value in entering.items():
            self.do(f"{value.name} = {_phi(initial[key], outer, carried[key], body)}")
        self._join(body, done, initial if may_be_empty else {}, carried)

    @contextmanager
    def branch(self, condition: Value, carried: dict[Key, Value], rare: bool = False) -> Iterator[None]:
        """Runs what is written inside only if `condition`; `carried` is as for `loop`."""
        outer, initial = self.region, dict(carried)
        head = self.fresh("when")
        done = f"end.{head}"
        body = self.region = Region(head)
        yield
        self.do(f"br label %{done}")

        self.region = outer
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rare else ""
        self.do(f"br {condition}, label %{head}, label %{done}{weights}")
        outer.lines.append(f"{head}:")
        self._join(body, done, initial, carried)

    def _join(self, body: Region, label: str, skipping: dict[Key, Value], carried: dict[Key, Value]) -> None:
        """Appends `body`, and a block after it that merges its values with those of a path round it."""
        self.region.lines += body.lines
        self.region.lines.append(f"{label}:")
        for key, value in skipping.items():
            carried[key] = self.let(_phi(value, self.region, carried[key], body), value.element, value.lanes)
        self.region.label = label


def definition(head: str, lines: list[str], result: str = "void") -> str:
    return "\n".join([f"define {head} {{", "entry:", *lines, f"  ret {result}", "}"])


def _like(operand: Operand, model: Value) -> Value:
    return operand if isinstance(operand, Value) else constant(operand, model.element, model.lanes)


def _phi(before: Value, outer: Region, after: Value, body: Region) -> str:
    return f"phi {before.type} [{before.name}, %{outer.label}], [{after.name}, %{body.label}]"
