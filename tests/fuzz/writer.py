"""Writes random well-formed ops, a few steps long, from a seed or from Hypothesis's choices."""

import functools
import math
import random

from fuzz.draft import Draft, Size, count, listed, volume
from fuzz.programs import Program
from hypothesis import strategies as st

ADDENDS = ["x", "c[0]", "c[1]"]
CARRIES = ["(a, c[0])", "(c[1], a)", "(a, c[1])"]


class Writer(Draft):
    def steps(self):
        steps = [self.elementwise, self.view, self.rows, self.normalise, self.pool] * 2 + [self.indexed] * 6
        steps += [self.siblings] * 3 + [self.concatenate, self.scatter, self.scan, self.select, self.fan_out]
        return [*steps, self.product, self.whole_tensor, self.recurrence, self.derived, self.stepping, self.stepping]

    def declare_length(self):
        if self.dynamic:
            self.lines.append("N, n = x0.shape[0], ek.index('n')")
            self.input([self.length], "bool", 0, 1)

    def program(self):
        self.declare_length()
        if self.chance(0.3):
            self.start_from_an_argument()
        else:
            self.indexed()
        for _ in range(self.choose(5)):
            self.pick(self.steps())()
        made = [tensor.name for tensor in self.tensors if tensor.name.startswith("t")]
        results = [made[-1], *(name for name in made[:-1] if name in self.returned or self.chance(0.25))]
        if self.chance(0.1):
            results[0] += f".astype({self.pick(['float64'] if self.smooth else ['float16', 'int32', 'bool'])!r})"
        return self.assemble(results)

    def assemble(self, results):
        names = [f"x{n}" for n in range(len(self.inputs))]
        body = [*self.lines, f"return [{', '.join(results)}]"]
        real = [name for name, (_, dtype, *_) in zip(names, self.inputs, strict=True) if dtype == self.dtype]
        can_differentiate = self.dtype.startswith("float") and real and "astype" not in results[0]
        if can_differentiate and self.chance(self.gradient_chance):
            body = self.differentiated(body, real)
            if len(self.tensors) < 8 and self.chance(0.15):
                body = self.differentiated(body, real)
        source = "\n    ".join([f"def f({', '.join(names)}):", *body])
        lengths = (
            (int(self.length), self.pick([0, 1, 2]), 3 + self.choose(2 * int(self.length))) if self.dynamic else ()
        )
        return Program(source, self.inputs, self.smooth, lengths, self.has_nan)

    def differentiated(self, body, names):
        seed = "ek.tanh(y)" if self.smooth else "ek.clip(y, -2, 2) + 1"
        return [
            f"def g({', '.join(names)}):",
            *(f"    {line}" for line in body),
            f"out, pullback = ek.vjp(g, {', '.join(names)})",
            f"return [{self.pick(['*out, ', '*out, ', ''])}*pullback([{seed} for y in out])]",
        ]

    def indexed(self):
        extents = {}
        text, bound = self.body(extents)
        kept = [name for name in extents if self.chance(0.65)][:5]
        if self.chance(0.3):
            kept.sort(key=lambda _: self.choose(8))
        over = [name for name in extents if name not in kept]
        cut = self.choose(len(over) + 1) if self.chance(0.2) else 0
        for group in filter(None, (over[:cut], over[cut:])):
            text, bound = self.reduce(text, bound, f"over=({', '.join(group)},)", count(map(extents.get, group)))
        if over and self.chance(0.4):
            text, bound = self.combine((text, bound), self.read_new({name: extents[name] for name in kept}))
        self.define(f"ek.tensor(({''.join(name + ', ' for name in kept)}), {text})", map(extents.get, kept), bound)

    def start_from_an_argument(self):
        """As a layer of a network does."""
        extents = {}
        for _ in range(1 + self.choose(4)):
            self.index(extents)
        self.input(list(extents.values()))
        self.pick([self.fan_out, self.recurrence, *[self.siblings, self.normalise, self.pool] * 2, self.pool])()

    def siblings(self):
        """Several reductions of the same tensors, mostly over the same axes."""
        tensor = self.recent()
        if not tensor.shape:
            return self.fan_out()
        axes, made = self.some_axes(tensor), []
        for _ in range(2 + self.choose(3)):
            axes = self.some_axes(tensor) if self.chance(0.15) else axes
            text, bound = self.mixed(tensor) if self.chance(0.6) else (tensor.name, tensor.bound)
            if made and self.chance(0.2):  # a false sibling, which has to wait for another
                text, bound = self.combine((text, bound), (made[-1].name, made[-1].bound))
            text, bound = self.reduce(text, bound, f"axis={axes}, keepdims=True", count(tensor.shape[n] for n in axes))
            made.append(self.define(text, [1 if n in axes else size for n, size in enumerate(tensor.shape)], bound))
        if self.chance(0.4):
            text, bound = tensor.name, tensor.bound
            for part in made[:2]:
                text, bound = self.combine((text, bound), (part.name, part.bound))
            self.define(text, tensor.shape, bound)
            made = made[2:]
        self.returned += [part.name for part in made]

    def fan_out(self):
        """Several elementwise results of the same tensors, as in an optimiser's step."""
        tensor = self.recent()
        for _ in range(2 + self.choose(2)):
            text, bound = self.mixed(tensor)
            self.returned.append(self.define(text, tensor.shape, bound).name)

    def normalise(self):
        """Statistics over some axes, applied to every element, with a scale and a shift."""
        tensor = self.recent()
        if not tensor.shape or not count(tensor.shape):
            return self.elementwise()
        axes, x, d = self.some_axes(tensor), tensor.name, self.name("d")
        where, terms = f"axis={axes}, keepdims=True", count(tensor.shape[n] for n in axes)

        def statistic(text, bound):
            name = self.name("m")
            text, bound = self.reduce(text, bound, where, terms)
            self.lines.append(f"{name} = ek.clip({text}, -5, 5)")
            return name

        if not self.smooth:
            centred = f"{x} - {statistic(x, tensor.bound)}"
            self.lines.append(f"{d} = ek.clip({centred}, -9, 9)")
            text, bound = f"{d} * {statistic(f'{d} * ({d} + 1)', 90)}", 45
        elif self.chance(0.35):
            self.lines.append(f"{d} = ek.exp({x} - ek.max({x}, {where}))")
            text, bound = f"{d} / ek.sum({d}, {where})", 1
        else:
            self.lines.append(f"{d} = {x} - ek.mean({x}, {where})" if self.chance(0.7) else f"{d} = {x}")
            text, bound = f"{d} * ek.rsqrt(ek.mean({d} * {d}, {where}) + 0.5)", 4
        if self.chance(0.7):
            shape = self.pick(
                [[n if (axis in axes) == on else 1 for axis, n in enumerate(tensor.shape)] for on in (0, 1)]
            )
            text, bound = f"{text} * {self.input(shape).name} + {self.input(shape).name}", 3 * bound + 3
        self.define(text, tensor.shape, bound)
        self.gradient_chance = 0.7

    def pool(self):
        """A reduction over windows, which may overlap, leave gaps or stick out. Whole numbers make many ties."""
        tensor, extents = self.recent(), {}
        if not tensor.shape or not count(tensor.shape) or volume(tensor.shape) > 2 * self.budget:
            return self.elementwise()
        axes, kept, over, subscripts, padded = self.some_axes(tensor)[-2:], [], [], [], False
        for axis, size in enumerate(tensor.shape):
            width, dilation = self.pick([2, 3, 3, 2, 1, 4]), self.pick([1, 1, 1, 1, 2])
            stride, margin = self.pick([width, 2, 2, 1, 3]), self.pick([0, 0, width // 2])
            reach = dilation * (width - 1) + 1 - 2 * margin
            if axis not in axes or reach > size:
                kept.append(self.index(extents, size))
                subscripts.append(kept[-1])
                continue
            overhang = stride - 1 if self.chance(0.15) else 0
            kept.append(self.index(extents, (size - reach + overhang) // stride + 1))
            over.append(self.index(extents, width))
            subscripts.append(f"{kept[-1]} * {stride} + {over[-1]} * {dilation} - {margin}")
            padded = padded or margin or overhang
        if not over:
            return self.elementwise()
        name = self.pick(["mean", "logsumexp"] if self.smooth else ["max"] * 5 + ["min", "argmax"])
        fill = f".padded({self.pick([0, -2] if self.smooth else [0, -120])})" if padded else ""
        window = f"{tensor.name}{fill}[{', '.join(subscripts)}], over={listed(over)}"
        text = f"ek.tensor({listed(kept)}, ek.{name}({window}))"
        if not self.smooth and self.chance(0.2):
            where = self.define(
                f"ek.tensor({listed(kept)}, ek.argmax({window})).astype({self.dtype!r})", map(extents.get, kept), 16
            )
            self.returned.append(where.name)
        cast = f".astype({self.dtype!r})" if name == "argmax" else ""
        self.define(text + cast, map(extents.get, kept), tensor.bound + 3 if self.smooth else max(tensor.bound, 120))
        self.gradient_chance = 0.7

    def product(self):
        tensor = self.recent()
        if not tensor.shape or tensor.shape[-1] > 1031:
            return self.elementwise()
        *rows, terms = tensor.shape
        columns = self.pick([n for n in (1, 5, 16, 24, 48, 67) if n * volume(tensor.shape) <= 4 * self.budget] or [1])
        if self.chance(0.5) and not self.dtype.startswith("int"):
            text = f"{tensor.name} @ {self.input([terms, columns]).name}"
        else:
            weights = self.input([columns, terms]).name
            text = f"ek.einsum('...k,jk->...j', {tensor.name}, {weights}).astype({self.dtype!r})"
        self.define(text, [*rows, columns], 3 * tensor.bound * max(int(terms), 1))

    def whole_tensor(self):
        tensor = self.recent()
        if not tensor.shape or not count(tensor.shape) or count(tensor.shape) > min(self.budget, 60_000):
            return self.elementwise()
        axis, kind, shape = self.choose(len(tensor.shape)), self.pick(["stack", "cumsum", "vmap"]), tensor.shape
        if kind == "stack":
            text, bound = self.mixed(tensor)
            text, bound = f"ek.stack([{tensor.name}, {text}], {axis})", bound + tensor.bound
            shape = (*shape[:axis], 2, *shape[axis:])
        elif kind == "cumsum":
            text, bound = f"ek.cumsum({tensor.name}, {axis}).astype({self.dtype!r})", tensor.bound * int(shape[axis])
        elif shape[axis] <= 130:
            total, bound = self.reduce("r", tensor.bound, "axis=None", count(shape) // shape[axis])
            text, bound = f"ek.vmap(lambda r: r - {total}, {axis}, {axis})({tensor.name})", bound + tensor.bound
        else:
            return self.elementwise()
        self.define(text, shape, bound)

    def view(self):
        tensor = self.recent()
        shape, size = list(tensor.shape), count(tensor.shape)
        kind = self.pick(["reshape", "transpose", "slice"]) if shape and size else "same"
        if any(isinstance(extent, Size) for extent in shape) and kind != "transpose":
            text, shape = (
                f"{tensor.name}.reshape(({' * '.join(map(str, shape))},))",
                [functools.reduce(lambda a, b: b * a if isinstance(b, Size) else a * b, shape)],
            )
        elif kind == "reshape":
            first = self.pick([n for n in range(1, 70) if size % n == 0])
            shape = self.pick(
                [[size], [first, size // first], [size // first, first], [*shape[:-2], math.prod(shape[-2:])]]
            )
            text = f"{tensor.name}.reshape({tuple(shape)})"
        elif kind == "transpose":
            order = sorted(range(len(shape)), key=lambda _: self.choose(8))
            text, shape = f"{tensor.name}.transpose({tuple(order)})", [shape[n] for n in order]
        elif kind == "slice":
            cuts = [
                self.pick([slice(None), slice(1, None), slice(None, None, 2), slice(None, None, -1)]) for _ in shape
            ]
            text, shape = (
                f"{tensor.name}[{tuple(cuts)}]",
                [len(range(n)[cut]) for n, cut in zip(shape, cuts, strict=True)],
            )
        else:
            text = f"{tensor.name} + 0"
        self.define(text, shape, tensor.bound)

    def rows(self):
        tensor = self.recent()
        if not tensor.shape:
            return self.elementwise()
        axis = self.choose(len(tensor.shape))
        reduced = self.reduce(tensor.name, tensor.bound, f"axis={axis}, keepdims=True", tensor.shape[axis])
        if self.smooth:
            reduced = f"ek.tanh({reduced[0]} / {math.sqrt(reduced[1])})", 1
        text, bound = self.combine(
            (tensor.name, tensor.bound), (f"ek.clip({reduced[0]}, -50, 50)", min(reduced[1], 50))
        )
        self.define(text, tensor.shape, bound)

    def elementwise(self):
        tensor = self.recent()
        text, bound = self.mixed(tensor)
        self.define(text, tensor.shape, bound)

    def select(self):
        tensor = self.recent()
        if self.smooth or not count(tensor.shape) or not tensor.shape:
            return self.elementwise()
        axis = self.choose(len(tensor.shape))
        text = f"ek.{self.pick(['argmax', 'argmin'])}({tensor.name}, axis={axis}).astype({self.dtype!r})"
        self.define(text, tensor.shape[:axis] + tensor.shape[axis + 1 :], int(tensor.shape[axis]))

    def concatenate(self):
        tensor = self.recent()
        if not tensor.shape:
            return self.elementwise()
        axis, shape = self.choose(len(tensor.shape)), list(tensor.shape)
        shape[axis] = self.pick([1, 2, 3])
        parts = [tensor.name, self.input(shape).name][:: self.pick([1, -1])]
        shape[axis] += tensor.shape[axis]
        self.define(f"ek.concatenate([{', '.join(parts)}], axis={axis})", shape, max(tensor.bound, 3))

    def scatter(self):
        tensor, extents = self.recent(), {}
        if not tensor.shape:
            return self.elementwise()
        names = [self.index(extents, size) for size in tensor.shape]
        axis = self.choose(len(names))
        room = max(self.budget // volume(tensor.shape[:axis] + tensor.shape[axis + 1 :]), 3)
        places = self.pick([n for n in (1, 3, 10, 50) if n <= room])
        table = self.input([tensor.shape[axis]], "int64", 0, places - 1)
        subscripts, shape = list(names), list(tensor.shape)
        subscripts[axis], shape[axis] = f"{table.name}[{names[axis]}]", places
        value = (
            f"ek.sign({tensor.name}[{', '.join(names)}])" if not self.smooth else f"{tensor.name}[{', '.join(names)}]"
        )
        text = f"ek.scatter_add({tuple(shape)}, ({', '.join(subscripts)},), {value}, over=({', '.join(names)},))"
        self.define(text, shape, tensor.bound * max(int(tensor.shape[axis]), 1))

    def scan(self):
        tensor = self.recent()
        if not tensor.shape or tensor.shape[0] > 130:
            return self.elementwise()
        first = self.input(tensor.shape[1:])
        step, _ = self.combine(("c", 1), ("x", 1))
        if len(tensor.shape) > 1 and self.chance(0.4):
            step = (
                f"{step} + ek.sign(ek.sum(c, axis=0)).astype(c.dtype)"
                if not self.smooth
                else f"{step} + ek.sum(c, axis=0) / 1e5"
            )
        step = f"ek.tanh({step}) / 4" if self.smooth else f"ek.sign({step}) + ek.clip(c, -1, 1)"
        outcome = self.name("s")
        call = f"ek.scan(lambda c, x: ({step}, c + x), {first.name}, {tensor.name}, reverse={self.chance(0.3)})"
        self.lines.append(f"{outcome} = {call}")
        self.define(f"{outcome}[0]", tensor.shape[1:], 3)
        self.define(f"{outcome}[1]", tensor.shape, tensor.bound + 3)

    def derived(self):
        tensor = self.recent()
        if not self.is_float:
            return self.elementwise()
        other = self.input(tensor.shape).name
        self.define(self.pick([self.ruled, self.slope])(tensor.name, other), tensor.shape, 18 * tensor.bound)

    def stepping(self):
        """A scan that subscripts by its step, and has a weight, a number, a rule or a gradient inside."""
        tensor = self.recent()
        if not tensor.shape or tensor.shape[0] > 70:
            return self.elementwise()
        length, shape = tensor.shape[0], tensor.shape[1:]
        first, weight = self.input(shape).name, self.input(shape).name
        row = f"{tensor.name}[{self.pick(['t', 't', f'{length} - 1 - t', 't // 2'])}]"
        mixers = [lambda a, b: f"{a} * {b}", lambda a, _: f"{a} * {self.number()}"]
        mixed = self.pick(mixers + [self.ruled, self.slope] * 2 * self.is_float)(
            *self.pick([("c", weight), (row, weight), (weight, "c"), ("c", row)])
        )
        step = f"ek.tanh({mixed} / 4 + {row}) / 2" if self.smooth else f"ek.clip(ek.sign({mixed}) + c - {row}, -1, 1)"
        outcome = self.name("s")
        call = f"ek.scan(lambda c, t: ({step}, c), {first}, ek.arange({length}), reverse={self.chance(0.3)})"
        self.lines.append(f"{outcome} = {call}")
        self.define(f"{outcome}[1]", tensor.shape, 3)
        self.define(f"{outcome}[0]", shape, 3)

    def recurrence(self):
        """A scan with two carries, whose step has several layers and reads what was computed before the loop."""
        tensor = self.recent()
        if len(tensor.shape) < 2 or not count(tensor.shape) or tensor.shape[0] > 33 or tensor.shape[-1] > 130:
            return self.elementwise()
        shape, width = tensor.shape[1:], tensor.shape[-1]
        text, bound = self.reduce(tensor.name, tensor.bound, "axis=0", tensor.shape[0])
        before, first = self.define(text, shape, bound), self.input(shape)
        can_multiply = not self.dtype.startswith("int") and width * volume(tensor.shape) <= 4 * self.budget
        squash = "ek.tanh({} / 8)" if self.smooth else "ek.sign({})"
        layers = [f"a = {squash.format(f'(c[0] + x + {before.name})')}"]
        for _ in range(1 + self.choose(3)):
            if can_multiply and self.chance(0.6):
                mixed = f"a @ {self.input([width, width]).name}"
            elif self.chance(0.4):  # a loop in the loop, which makes each layer a kernel of its own
                mixed = f"ek.cumsum(a, {len(shape) - 1}).astype(a.dtype)" + f" / {int(width)}" * self.smooth
            else:
                mixed = f"ek.{'mean' if self.smooth else 'max'}(a, axis={self.choose(len(shape))}, keepdims=True)"
            layers.append(f"a = {squash.format(f'({mixed} - {self.pick(ADDENDS)})')}")
        layers.append(f"return {self.pick(CARRIES)}, a + c[1]")
        step, outcome = self.name("step"), self.name("s")
        self.lines += [f"def {step}(c, x):", *(f"    {line}" for line in layers)]
        start = f"({first.name}, {self.pick([first, before]).name if before.bound <= 9 else first.name})"
        self.lines.append(f"{outcome} = ek.scan({step}, {start}, {tensor.name}, reverse={self.chance(0.3)})")
        self.define(f"{outcome}[0][{self.choose(2)}]", shape, 4 if self.smooth else 9)
        self.define(f"{outcome}[1]", tensor.shape, 10)


def random_program(seed, dynamic=False):
    return Writer(random.Random(seed).randrange, dynamic).program()


@st.composite
def programs(draw, dynamic=False):
    """Hypothesis makes every choice, so a failure shrinks to few steps on small tensors."""
    return Writer(lambda n: draw(st.integers(0, n - 1)), dynamic).program()
