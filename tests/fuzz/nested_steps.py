"""Steps that put other steps inside a loop, a map or a gradient, and loops whose lanes stop on their own."""

from fuzz.draft import Tensor, count, listed
from fuzz.irregular_draft import ROWS
from fuzz.write_steps import WriteSteps

STEPS = [1, 2, 3, 3, 4, 5, 9]


class NestedSteps(WriteSteps):
    def inner_step(self):
        """Writes something that may lie in a function. Gives its result."""
        raise NotImplementedError

    def step_count(self):
        return (
            self.length
            if self.dynamic and self.length < 30 and not self.outer and self.chance(0.3)
            else self.pick(STEPS)
        )

    def next_carry(self, carry, steps):
        """The next value of a carry, a bound on its last, and something else that the step has computed."""
        other = self.alias(self.tamed(carry.name), carry.shape, 3)
        if self.chance(0.5):
            last = self.chain(carry, self.dtype)
            other = self.alias(self.tamed(last.name), carry.shape, 3) if self.chance(0.4) else other
            return last.name, last.bound * int(steps), other
        other = self.inner_step()
        if repr(other.shape) == repr(carry.shape):
            return self.tamed(f"{other.name} - {carry.name}"), 3, other
        total = f"ek.{'mean' if self.smooth and count(other.shape) else 'sum'}({other.name}).astype({self.dtype!r})"
        return self.tamed(f"{total if self.smooth else f'{total} % 3'} - {carry.name}"), 3, other

    def scanning(self):
        first, steps = self.operand(), self.step_count()
        step, c, t = self.name("step"), self.name("c"), self.name("k")
        with self.function(step, f"{c}, {t}", {t: steps}):
            carry, bound, other = self.next_carry(Tensor(c, first.shape, first.bound), steps)
            self.lines.append(f"return {carry}, {other.name}")
        outcome = self.let(f"ek.scan({step}, {first.name}, ek.arange({steps}), reverse={self.chance(0.3)})")
        if self.chance(0.6):
            self.returned.append(self.define(f"{outcome}[1]", [steps, *other.shape], other.bound).name)
        self.final(f"{outcome}[0]")
        self.define(f"{outcome}[0]", first.shape, bound)

    def most_steps(self, enough):
        """The argument that a loop needs for a gradient, which may also cut it short."""
        if not self.differentiates and self.chance(0.6):
            return ""
        return f", max_steps={self.pick([enough, enough, enough + 2, 2, 1, 0])}"

    def looping(self):
        """A while loop that counts. A lane that has finished would subscript out of bounds if it went on."""
        first, steps = self.operand(), self.step_count()
        body, c, t = self.name("body"), self.name("c"), self.name("k")
        test = f"(s[0] < {self.table([], self.choose(2), steps, absurd=False)}[()])"
        if not self.smooth and self.chance(0.3):
            test += f" & (ek.sum({self.tamed('s[1]')}) % 5 != 0)"
        with self.function(body, "s", {t: steps}):
            self.lines.append(f"{t}, {c} = s")
            carry, bound, _ = self.next_carry(Tensor(c, first.shape, first.bound), steps)
            self.lines.append(f"return {t} + 1, {carry}")
        outcome = self.let(f"ek.while_loop(lambda s: {test}, {body}, (0, {first.name}){self.most_steps(steps)})")
        self.final(f"{outcome}[1]")
        self.define(f"{outcome}[1] + {self.counted(f'{outcome}[0]')}", first.shape, bound + 3)

    def lanes(self):
        """A while loop for each value of some free indices. One that went on would divide by zero or gather amiss."""
        extents = {}
        for _ in range(self.pick([1, 1, 2])):
            self.index(extents, self.extent(ROWS[:6] if extents or self.outer else ROWS, *extents.values()))
        shape, at = list(extents.values()), ", ".join(extents)
        width = [self.pick([2, 8, 17])] * self.chance(0.3)
        weight, kind = self.input(width).name, self.pick(["gcd", "countdown", "chase"])
        a, b = (f"{self.table(shape, 0, n, absurd=False)}[{at}].astype('int64')" for n in (40, 6))
        if kind == "gcd":
            test, moves = "s[1] != 0", "s[1], s[0] % s[1]"
        elif kind == "countdown":
            test, moves = "s[1] > 0", "s[0] + 12 // s[1], s[1] - 1"
        else:
            test, moves = "s[1] < 7", f"s[0] + 1, s[1] + ek.maximum({self.table([7], 1, 3, absurd=False)}[s[1]], 1)"
        factor = f"s[1].astype({self.dtype!r})"
        scaled = f"s[2] / {factor}" if self.smooth and kind != "chase" else f"s[2] * {self.counted('s[1]')}"
        moves += f", {self.tamed(f'{scaled} + {weight}')}"
        start = f"({a}, {b}, {self.input([*shape, *width]).name}[{at}])"
        outcome = self.let(f"ek.while_loop(lambda s: {test}, lambda s: ({moves}), {start}{self.most_steps(7)})")
        text = f"ek.tensor({listed(extents)}, {outcome}[2] + {self.counted(f'{outcome}[0]')})"
        self.define(text, [*shape, *width], 6)

    def mapping(self):
        """The map's own position picks each lane's tables, so ends, subscripts and numbers of steps are mapped too."""
        tensor = self.operand(2)
        if tensor.shape[0] > (5 if self.outer else 24):
            tensor = self.input([self.step_count(), *self.new_shape()[-2:]])
        name, row, t, lanes = self.name("mapped"), self.name("r"), self.name("k"), tensor.shape[0]
        with self.function(name, f"{row}, {t}", {t: lanes}):
            self.tensors.append(Tensor(row, tensor.shape[1:], tensor.bound))
            result = self.inner_step()
            self.lines.append(f"return {result.name}")
        self.define(f"ek.vmap({name}, 0, 0)({tensor.name}, ek.arange({lanes}))", [lanes, *result.shape], result.bound)

    def sloping(self):
        """A gradient within the program, for a map, a loop or the program's own gradient to go through."""
        if not self.is_float:
            return self.mapping()
        tensor, name, u, differentiates = self.operand(), self.name("inner"), self.name("u"), self.differentiates
        with self.function(name, u, {}):
            self.tensors.append(Tensor(u, tensor.shape, tensor.bound))
            self.differentiates = True
            result = self.inner_step()
            self.differentiates = differentiates
            self.lines.append(f"return [{result.name}]")
        outcome = self.let(f"ek.vjp({name}, {tensor.name})")
        slope = f"{outcome}[1]([{self.tamed(f'{outcome}[0][0]')}])[0]"
        self.final(slope := self.let(slope))
        self.define(self.tamed(f"{slope} / 16" if self.smooth else f"ek.round({slope})"), tensor.shape, 3)
