"""What the steps of an irregular program share: tables of subscripts, bad data, and the bodies of functions."""

from contextlib import contextmanager

from fuzz.draft import Tensor, count, volume
from fuzz.writer import Writer

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
ROWS = [1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 33, 48, 64, 100]
WIDTHS = [1, 2, 3, 4, 5, 8, 8, 12, 16, 16, 17, 24, 32, 32, 40]
ABSURD = {"int32": [2**31 - 1, -(2**31)], "int64": [2**62, 2**62, -(2**62), 2**32, 2**63 - 1, -(2**63)]}


class IrregularDraft(Writer):
    def __post_init__(self):
        super().__post_init__()
        self.smooth = self.smooth or (self.is_float and self.chance(0.1))
        self.budget = self.pick([300, 5_000, 20_000, 60_000, 200_000])
        self.has_nan = self.is_float and self.chance(0.2)
        self.differentiates = self.is_float and self.chance(0.45)
        self.spoils, self.spoilt = self.chance(0.15), False
        self.setup, self.finals, self.updates = [], [], {}
        self.outer = {}  # the steps of the loops and maps that the next line lies in, with their extents
        self.depth = 0

    def extent(self, options, *others):
        """One of `options` for which the budget has room beside `others`, or else the dynamic length."""
        room = self.budget // volume(others)
        if self.dynamic and room >= self.length and self.chance(0.3):
            return self.length
        return self.pick([n for n in options if n <= room] or [1, 2, 3])

    def operand(self, rank=1):
        """A tensor that is neither empty nor huge, with at least `rank` axes."""
        tensor = self.recent() if self.tensors and self.chance(0.8) else None
        if tensor and len(tensor.shape) >= rank and 0 < count(tensor.shape) <= self.budget:
            return tensor
        return self.input(self.new_shape(rank))

    def new_shape(self, rank=1):
        shape = [self.extent([*ROWS, 300, 2000])]
        for _ in range(max(rank - 1, self.pick([0, 1, 1, 1, 2]))):
            shape.append(self.extent(WIDTHS, *shape))
        return shape

    def private(self, shape, dtype=None, least=-3, greatest=3):
        """An input that no other step reads. Gives its name in the program, and that of its array in `setup`."""
        return self.input(shape, dtype or self.dtype, least, greatest).name, f"x{len(self.inputs) - 1}"

    def table(self, shape, least, greatest, ordered=False, absurd=True):
        """Integers for subscripts or ends. In a loop or a map, each step may have its own.

        Bad data puts one just out of range, or far out if it may be `absurd`.
        """
        steps = [name for name in self.outer if self.chance(0.6)]
        small = ["uint8" if least >= 0 else "int8", "int16"] if type(greatest) is int and greatest < 100 else []
        dtype = self.pick(["int64"] * 4 + ["int32"] * 3 + small)
        name, array = self.private([*map(self.outer.get, steps), *shape], dtype, least, greatest)
        if self.chance(0.1) and (shape or steps):  # skewed
            self.setup.append(f"{array}[rng.random({array}.shape) < 0.8] = {self.pick([least, greatest])}")
        if ordered:
            self.setup.append(f"{array}.sort()")
        if self.spoils and self.chance(0.2 if self.spoilt else 0.7):
            wrong = [greatest + 1, greatest + 3, least, *[least - 1] * (dtype != "uint8")]
            place = self.choose(volume([*map(self.outer.get, steps), *shape]))
            value = self.pick(wrong + ABSURD.get(dtype, []) * absurd)
            self.setup.append(f"{array}[np.arange({array}.size).reshape({array}.shape) == {place}] = {value}")
            self.spoilt = True
        return f"{name}[{', '.join(steps)}]" if steps else name

    def let(self, text, prefix="v"):
        name = self.name(prefix)
        self.lines.append(f"{name} = {text}")
        return name

    def final(self, name, is_real=True):
        """Returns a value as it is, though it may be infinite or of any type. Only real ones can have a cotangent."""
        if not self.depth and (is_real or not self.differentiates):
            self.finals.append(name)

    def tamed(self, text):
        """No larger than 3, whatever `text` is."""
        return f"ek.tanh({text})" if self.smooth else f"ek.clip({text}, -3, 3)"

    def counted(self, text):
        """Positions or counts, as small numbers of the program's type."""
        return f"({text} % 7 - 3).astype({self.dtype!r})"

    def alias(self, text, shape, bound):
        self.tensors.append(Tensor(self.let(text), tuple(shape), bound))
        return self.tensors[-1]

    @contextmanager
    def function(self, name, parameters, outer):
        """What is written meanwhile is its body, and goes out of scope with it. `outer` are among its parameters."""
        first, before = len(self.lines), (self.tensors, self.outer, self.budget, self.depth)
        self.tensors, self.outer = list(self.tensors), self.outer | outer
        self.budget, self.depth = max(self.budget // volume(outer.values()), 100), self.depth + 1
        yield
        self.lines[first:] = [f"def {name}({parameters}):", *(f"    {line}" for line in self.lines[first:])]
        self.tensors, self.outer, self.budget, self.depth = before
