"""A random op while it is being written: its choices, its tensors so far, and expressions of them.

Most programs compute on small whole numbers, which every dtype holds and every order of summing gives exactly,
so comparisons and `argmax` cannot flip. The others are smooth, and use transcendental functions instead.
An expression is its text and a bound on its size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

SMALL = [1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12]
LARGE = [14, 15, 16, 17, 24, 31, 32, 33, 48, 56, 64, 67, 96, 100, 128, 130, 257, 1000, 1031, 6000, 40000]
NARROW = ["int8", "uint8", "int16", "float16", "float16", "bfloat16"]
VIEWS = ["dense"] * 5 + ["transposed", "permuted", "strided", "sliced", "reversed", "captured", "captured"]


class Size(int):
    """A dynamic extent: a number to make choices by, which is written as an expression of `N`."""

    def __new__(cls, value, text):
        size = super().__new__(cls, value)
        size.text = text
        return size

    def __repr__(self):
        return self.text

    def __add__(self, other):
        return Size(int(self) + int(other), f"({self} + {other})")

    def __sub__(self, other):
        return Size(int(self) - int(other), f"({self} - {other})")

    def __mul__(self, other):
        return Size(int(self) * int(other), f"({self} * {other})")

    def __floordiv__(self, other):
        return Size(int(self) // other, f"({self} // {other})")

    __radd__ = __add__


def count(sizes):
    return math.prod(map(int, sizes))


def volume(sizes):
    """What counts against the budget. An axis of 0 hides nothing, since a tensor may lack it."""
    return math.prod(max(int(size), 1) for size in sizes)


def listed(names):
    return f"({''.join(f'{name}, ' for name in names).rstrip()})"


@dataclass
class Tensor:
    name: str
    shape: tuple
    bound: float  # on the size of its elements


@dataclass
class Draft:
    choose: Callable[[int], int]  # a number below its argument. 0 is the simplest answer
    dynamic: bool = False
    lines: list = field(default_factory=list)
    inputs: list = field(default_factory=list)
    tensors: list = field(default_factory=list)
    returned: list = field(default_factory=list)  # tensors that are results, wherever they stand
    names: int = 0
    gradient_chance: float = 0.25

    def __post_init__(self):
        self.smooth = self.chance(0.25)
        floats = ["float32"] * 6 + ["float64"]
        self.dtype = self.pick(floats if self.smooth else [*floats, "int32", "int64"])
        self.length = Size(self.pick([7, 23, 70]), "N") if self.dynamic else None
        self.budget = self.pick([300, 5_000, 60_000, 400_000, 1_500_000])
        self.narrow, self.narrow_chance = self.pick(NARROW), 0.9 if self.chance(0.08) else 0.05
        self.unit_chance = 0.4 if self.chance(0.15) else 0
        self.is_float = self.dtype.startswith("float")
        self.has_nan = self.is_float and self.chance(0.12)

    def pick(self, options):
        return options[self.choose(len(options))]

    def chance(self, probability):
        return self.choose(100) >= 100 * (1 - probability)

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def input(self, shape, dtype=None, least=-3, greatest=3):
        name = f"x{len(self.inputs)}"
        narrow = dtype is None and not self.smooth and self.chance(self.narrow_chance)
        stored = self.narrow if narrow else dtype or self.dtype
        least = 0 if stored == "uint8" else least
        given = tuple(int(size) if isinstance(size, Size) and size is not self.length else size for size in shape)
        self.inputs.append((given, stored, self.pick(VIEWS[:-2] if self.dynamic else VIEWS), least, greatest))
        if repr(given) != repr(tuple(shape)):  # an argument's extent can only be a plain name
            indices = [self.index({}, size) for size in shape]
            self.lines.append(f"w{name} = ek.tensor(({', '.join(indices)},), {name}.padded(1)[{', '.join(indices)}])")
            name = f"w{name}"
        for axis in (axis for axis, size in enumerate(given) if size is self.length and self.chance(0.9)):
            self.lines.append(f"x0[n], x{len(self.inputs) - 1}[{':, ' * axis}n]")  # so that the two must agree
        tensor = Tensor(f"{name}.astype({self.dtype!r})" if narrow else name, tuple(shape), 3)
        if dtype is None:
            self.tensors.append(tensor)
        return tensor

    def number(self):
        """An expression of a Python number that is passed at run time, between -1 and 1."""
        kind, name = self.pick(["int", "bool", *["float"] * 2 * self.is_float]), f"x{len(self.inputs)}"
        self.inputs.append(((), kind, "number", -1, 1))
        return self.pick([f"(-{name})", f"abs({name})", f"({name} + 0)"])

    def ruled(self, a, b):
        """A product of two values of one shape. Its rule is not linear, so it matters to which sums it is applied."""
        name = self.name("ruled")
        squashed = "ek.tanh({})" if self.smooth else "ek.clip({}, -2, 2)"
        gradients = [self.pick([f"g * {other}", squashed.format(f"g * {other}"), "g * y", "-g"]) for other in "ba"]
        self.lines.append(f"{name} = ek.op(lambda a, b: a * b)")
        self.lines.append(f"{name}.defvjp(lambda g, y, a, b: ({', '.join(gradients)}))")
        self.gradient_chance = 0.8
        return f"{name}({a}, {b})"

    def slope(self, a, b):
        """A gradient of a function of two values of one shape, for the program's own gradient to go through."""
        inner = "ek.sin(u * {})" if self.smooth else "u * u * {}"
        self.gradient_chance = 0.8
        return f"ek.vjp(lambda u: [{inner.format(b)}], {a})[1]([{b}])[0]"

    def define(self, text, shape, bound):
        if bound > 200 or (self.smooth and bound > 4):
            options = [f"ek.tanh(({text}) / {math.sqrt(bound)})"] if self.smooth else [f"ek.clip({text}, -9, 9)"]
            text, bound = (
                self.pick(options if self.smooth else [*options, f"({text}) % 7 - 3"]),
                1 if self.smooth else 9,
            )
        tensor = Tensor(self.name("t"), tuple(shape), bound)
        self.lines.append(f"{tensor.name} = {text}")
        self.tensors.append(tensor)
        return tensor

    def recent(self):
        return self.tensors[-1] if self.chance(0.7) else self.pick(self.tensors)

    def index(self, extents, extent=None):
        room = self.budget // volume(extents.values())
        if extent is None:
            extent = self.pick([n for n in (LARGE if self.chance(0.55) else SMALL) if n <= room] or [1, 2])
            extent = 0 if self.chance(0.01) else 1 if self.chance(self.unit_chance) else extent
            extent = self.length if self.dynamic and room >= self.length and self.chance(0.35) else extent
        name = self.name("i")
        extents[name] = extent
        self.lines.append(f"{name} = ek.index({name!r}, {extent})")
        return name

    def read_existing(self, extents):
        """Reads a tensor at new indices, made to suit it."""
        tensor, subscripts, padded = self.recent(), [], False
        for size in tensor.shape:
            kind = self.pick(["bare"] * 6 + ["window", "padded", "split", "repeat", "flip", "gather"])
            if volume([*extents.values(), *tensor.shape[len(subscripts) :]]) > self.budget or size < 2:
                kind = "bare"
            if isinstance(size, Size) and kind in ("split", "gather"):
                kind = "bare"
            width, stride = min(self.pick([2, 3, 3, 5]), int(size)), self.pick([1, 1, 2, 3])
            if kind == "window":
                text = f"{self.index(extents, (size - width) // stride + 1)} * {stride} + {self.index(extents, width)}"
            elif kind == "padded":
                text = f"{self.index(extents, (size - 1) // stride + 1)} * {stride} + {self.index(extents, width)} - 1"
                padded = True
            elif kind == "split" and size % width == 0:
                text = f"{self.index(extents, size // width)} * {width} + {self.index(extents, width)}"
            elif kind == "repeat":
                text = f"{self.index(extents, size * width - self.pick([0, 0, 1]))} // {width}"
            elif kind == "flip":
                text = f"{size - 1} - {self.index(extents, size)}"
            elif kind == "gather":
                table = self.input([size + 1], self.pick(["int32", "int64"]), 0, size - 1)
                text = f"{table.name}[{self.index(extents, size + 1)}]"
            else:
                text = self.index(extents, size)
            subscripts.append(text)
        return self.read(tensor, subscripts, padded)

    def read_new(self, extents):
        """Reads a new input at some of the indices so far."""
        chosen = [name for name in extents if self.chance(0.65)]
        if self.chance(0.3):
            chosen.sort(key=lambda _: self.choose(8))
        shape, subscripts, padded = [], [], False
        while chosen:
            name = chosen.pop(0)
            text, size = name, extents[name]
            kind = self.pick(["bare"] * 8 + ["sum", "sum", "padded", "padded", "divide", "modulo", "clip"])
            step = self.pick([1, 1, 2, 3])
            if size and kind in ("sum", "padded") and chosen and extents[chosen[-1]]:
                other = chosen.pop()
                text, size = f"{name} * {step} + {other}", (size - 1) * step + extents[other]
                if kind == "padded":
                    text, size, padded = f"{text} - 1", max(size - 2, 1), True
            elif size and kind == "divide":
                text, size = f"{name} // {step + 1}", (size - 1) // (step + 1) + 1
            elif size and kind == "modulo":
                text, size = f"({name} + {step - 1}) % {step + 2}", step + 2
            elif size and kind == "clip":
                text = f"ek.clip({name} - {step}, 0, {size - 1})"
            shape.append(size)
            subscripts.append(text)
        return self.read(self.input(shape), subscripts, padded)

    def read(self, tensor, subscripts, padded):
        fill = f".padded({self.pick([0, 0, -2])})" if padded else ""
        return self.mapped(f"{tensor.name}{fill}[{', '.join(subscripts) or '()'}]", max(tensor.bound, 2))

    def mapped(self, a, bound):
        """Now and then, a function of `a` that is no larger than `bound`, which is at least 2."""
        if not self.chance(0.15):
            return a, bound
        if self.chance(0.2):
            return f"({a} * {self.number()})", bound
        if self.smooth:
            options = [f"ek.{name}({a})" for name in ("sin", "cos", "erf")]
            options += [f"ek.expm1({a} / 8)", f"ek.log1p({a} ** 2)", f"ek.log(2 + {a} / 4)", f"({a} ** 2 + 1) ** -0.3"]
            return self.pick([*options, f"(ek.sqrt({a} * {a} + 1) - 1)"]), bound
        options = [f"(-{a})", f"abs({a})", f"ek.minimum({a}, 1)", f"({a} % 3)", f"({a} // 2)"]
        whole = [f"(({a} >= 0) & ({a} != 2))", f"(~({a} < 1) | ({a} == -1))", f"({a}.astype('int16') >> 1)"]
        whole += [f"(({a}.astype('int32') << 1 ^ 3) % 5 - 2)", f"({a}.astype('uint8') & 2)"]
        options += [f"{text}.astype({self.dtype!r})" for text in whole]
        if self.dtype.startswith("float"):
            options += [f"ek.{name}({a} / 2)" for name in ("floor", "ceil", "round")]
        return self.pick(options), bound

    def combine(self, left, right):
        (a, m), (b, n) = left, right
        options = [(f"{a} * {b}", m * n)] * 3 + [
            (f"-({a}) * {b}", m * n),
            (f"({a} + {b})", m + n),
            (f"({a} - {b})", m + n),
        ]
        if self.smooth:
            return self.pick([*options, (f"ek.exp({a} - 1) * {b}", 8 * n), (f"{a} / (2 + ek.sigmoid({b}))", m)])
        options += [(f"ek.maximum({a}, {b})", max(m, n)), (f"abs({a} - {b})", m + n)]
        return self.pick([*options, (f"ek.where({a} > {b}, {a}, 2 * {b})", max(m, 2 * n))])

    def body(self, extents):
        value = self.read_existing(extents) if self.tensors else None
        for _ in range(self.choose(3) if value else 1 + self.choose(5)):
            self.index(extents)
        for _ in range(self.pick([0, 1, 1, 1, 2] if value else [1, 2, 2, 2, 3])):
            value = self.combine(value, self.read_new(extents)) if value else self.read_new(extents)
        if extents and self.chance(0.1):
            i, j = self.pick(list(extents)), self.pick(list(extents))
            mask = self.pick([f"{i} <= {j}", f"{i} == {j} + 1", f"({i} + {j}) % 3 > 0", f"{i} < 5"])
            value = f"ek.where({mask}, {value[0]}, {self.pick([0, -1])})", value[1]
        return value

    def reduce(self, text, bound, where, terms):
        others = ["mean", "logsumexp", "var"] if self.smooth else ["max", "min", "max", "rare"]
        name = self.pick(["sum"] * 5 + others) if terms else "sum"
        if name == "rare":
            name = self.pick(["any", "all", "prod"] if terms <= 130 else ["any", "all"])
            text = {"any": f"{text} > 2", "all": f"{text} != 1", "prod": f"ek.clip({text}, -1, 1)"}[name]
        if not self.smooth and name == "sum" and bound * int(terms) > 1 << 19:
            text, bound = f"ek.sign({text})", 1
        cast = f".astype({self.dtype!r})" if self.dtype == "int32" or name in ("any", "all") else ""
        bounds = {"sum": bound * max(int(terms), 1), "logsumexp": bound + 14, "var": bound**2}
        return f"ek.{name}({text}, {where}){cast}", bounds.get(name, max(bound, 1))

    def companion(self, tensor):
        """A tensor that broadcasts to the shape of `tensor`."""
        if self.chance(0.5):
            return self.input(
                [n if self.chance(0.3) else 1 for n in tensor.shape] if self.chance(0.6) else tensor.shape
            )
        return self.pick([other for other in self.tensors if repr(other.shape) == repr(tensor.shape)])

    def mixed(self, tensor):
        other = self.companion(tensor)
        return self.combine((tensor.name, tensor.bound), self.mapped(other.name, max(other.bound, 2)))

    def some_axes(self, tensor):
        rank = len(tensor.shape)
        return tuple(axis for axis in range(rank) if self.chance(0.4)) or (rank - 1 - self.choose(rank),)
