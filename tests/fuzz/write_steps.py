"""Steps that write at subscripts, and contractions whose gradients do."""

from fuzz.draft import Size, Tensor, count, listed, volume
from fuzz.irregular_draft import DTYPES, ROWS, WIDTHS
from fuzz.ranged_steps import LENGTHS, RangedSteps

WRITES = [1, 2, 3, 5, 8, 17, 40, 100, 300, 600, 3000]
METHODS = ["set"] * 4 + ["add"] * 4 + ["multiply", "max", "min"]


class WriteSteps(RangedSteps):
    def writes(self):
        """A chain of writes: into a tensor, or into an argument of any type, which may then be the `out=`."""
        dtype, argument = self.dtype, None
        if self.tensors and self.chance(0.45):
            base = self.operand()
        else:
            dtype = self.pick(DTYPES) if not self.smooth and self.chance(0.35) else dtype
            shape = self.new_shape()
            name, array = self.private(shape, dtype)
            base, argument = Tensor(name, tuple(shape), 3), len(self.inputs) - 1 if name == array else None
        last = self.chain(base, dtype)
        if argument is not None:
            self.updates[last.name] = argument
        self.final(last.name, dtype == self.dtype)
        self.define(f"{last.name}.astype({self.dtype!r})", last.shape, last.bound)

    def chain(self, base, dtype):
        """One write after another. Any version may be read by a later write, or by a step in between."""
        versions = [base]
        for _ in range(self.pick([1, 1, 2, 2, 3, 4])):
            versions.append(self.write(self.pick(versions) if self.chance(0.1) else versions[-1], versions, dtype))
            if self.chance(0.25):
                read = self.pick(versions)
                seen = self.define(self.tamed(f"{read.name}.astype({self.dtype!r})"), read.shape, 3)
                self.returned.append(seen.name)
            if self.chance(0.08):
                self.final(self.pick(versions).name, dtype == self.dtype)
        return versions[-1]

    def write(self, base, versions, dtype):
        extents, drops = {}, self.chance(0.3)
        subscripts, shape = (self.by_name if self.chance(0.6) else self.by_arrays)(base.shape, extents, drops)
        terms, method = volume([*extents.values(), *shape]), self.pick(METHODS)
        if method == "add" and dtype in ("float16", "bfloat16") and terms > 16:  # its sums would round
            method = "max"
        if method in ("max", "min") and self.smooth:  # near ties would flip
            method = "add"
        value, at = self.written(versions, dtype, extents, subscripts, shape, drops), ", ".join(subscripts)
        if method == "multiply" and dtype != "bool" and value[0] != "1":
            value = f"ek.clip({value}, {0 if dtype == 'uint8' else -1}, 1)"
        options = f", over={listed(extents)}" * bool(extents) + ", mode='drop'" * drops
        bound = base.bound + 3 * terms if method == "add" else max(base.bound, 3)
        name = self.let(f"{base.name}.at[{at}].{method}({value}{options})")
        return Tensor(name, base.shape, max(bound, 255 * (dtype == "uint8")))

    def written(self, versions, dtype, extents, subscripts, shape, drops):
        """What to write, which is no larger than 3."""
        kind, names = self.pick(["input"] * 5 + ["version"] * 3 + ["tensor", "literal"]), list(extents)
        if kind == "literal":
            return "1"
        if kind == "version":
            source = self.pick(versions).name + self.pick(["", "[::-1]"]) + ".padded(1)" * drops
            read = f"{source}[{', '.join(subscripts)}]"
            return read if dtype == "bool" else f"ek.clip({read}, 0, 3)" if dtype == "uint8" else self.tamed(read)
        if kind == "tensor" and self.tensors and dtype == self.dtype and (tensor := self.recent()).shape:
            at = [self.pick([*names, "0"]) for _ in tensor.shape]
            return self.tamed(f"{tensor.name}.padded(1)[{', '.join(at)}]")
        names = [name for name in names if self.chance(0.9)]
        shape = shape if self.chance(0.75) else [n if self.chance(0.5) else 1 for n in shape[self.choose(2) :]]
        name, _ = self.private([*map(extents.get, names), *shape], dtype)
        return f"{name}[{', '.join(names)}]" if names else name

    def places(self, shape, size, drops):
        """A table of subscripts, with duplicates. Those of a write that `drops` may lie outside."""
        return self.table(shape, -2 * drops, size + 1 if drops else size - 1, bool(shape) and self.chance(0.15))

    def cut(self, size, drops):
        """A slice, and its length."""
        if isinstance(size, Size) or size < 3 or self.chance(0.7):
            return ":", size
        inside = [("1:", size - 1), (":2", 2), ("::2", (size + 1) // 2)]
        return self.pick(inside + [("::-1", size), ("1:-1", size - 2)] * (not drops))

    def by_arrays(self, sizes, _, drops):
        """Subscripts as NumPy has them, and the shape that they select."""
        kinds = [self.pick(["array", "slice", "slice", "literal"]) for _ in sizes]
        kinds[0] = "array" if self.chance(0.5) else kinds[0]
        block = [self.extent(WRITES, *(size for size, kind in zip(sizes, kinds, strict=True) if kind == "slice"))]
        block += [2] * self.chance(0.15)
        subscripts, shape = [], []
        for size, kind in zip(sizes, kinds, strict=True):
            if kind == "slice":
                text, length = self.cut(size, drops)
                shape.append(length)
            else:
                text = self.places(block, size, drops) if kind == "array" else str(self.pick([0, -1, size // 2]))
            subscripts.append(text)
        picked = [axis for axis, kind in enumerate(kinds) if kind != "slice"]
        if "array" in kinds:
            before = picked[0] if picked[-1] - picked[0] < len(picked) else 0
            shape[before:before] = block
        return subscripts, shape

    def by_name(self, sizes, extents, drops):
        """Subscripts made of new indices, which go in `extents`, and the shape that the slices among them select."""
        subscripts, shape, shared = [], [], None
        for axis, size in enumerate(sizes):
            kinds = ["table"] * 3 + ["range", "range", "window", "flip", "fold"] + ["slice", "bare"] * (1 + 4 * axis)
            kind, taken = self.pick(kinds + ["step"] * 5 * bool(self.outer)), [*extents.values(), *shape]
            room = [*taken, *sizes[axis + 1 :]]
            if kind == "slice":
                text, length = self.cut(size, drops)
                shape.append(length)
            elif kind == "table":
                shared = shared or self.index(extents, self.extent(WRITES, *room))
                text = f"{self.places([extents[shared]], size, drops)}[{shared}]"
            elif kind == "range":
                if self.chance(0.7):
                    self.index(extents, self.extent(ROWS[:8], *room, size))
                if drops or self.chance(0.5):
                    span = self.span(extents, self.extent(LENGTHS, *extents.values(), *shape, *sizes[axis + 1 :]))
                    text = f"{self.places([span.size], size, drops)}[{span.name}]"
                else:
                    text = self.span(extents, size).name
            elif kind == "window":
                width = min(self.pick([1, 2, 3, 8]), int(size))
                text = f"{self.places([], size - width + 1, drops)}[()] + {self.index(extents, width)}"
            elif kind == "step":
                step = self.pick(list(self.outer))
                text = step if drops or repr(self.outer[step]) == repr(size) else f"ek.minimum({step}, {size - 1})"
            elif kind == "fold":
                text = f"{self.index(extents, size)} // 2 + {int(drops)}"
            else:
                text = f"{size - 1} - " * (kind == "flip") + self.index(extents, size)
            subscripts.append(text)
        return subscripts, shape

    def experts(self):
        """A contraction with the weights that a subscript chooses for each row."""
        tensor, extents = self.operand(2), {}
        if len(tensor.shape) > 2:
            tensor = self.input([self.extent([*ROWS, 300], 30), self.pick(WIDTHS)])
        (rows, depth), choices = tensor.shape, self.pick([1, 2, 3, 8, 20])
        r, d = (self.index(extents, size) for size in tensor.shape)
        f = self.index(extents, self.pick([n for n in WIDTHS if n * count(tensor.shape) <= 8 * self.budget] or [2]))
        over, gate = [d], ""
        if choices > 1 and self.chance(0.3):
            best, k = self.let(f"ek.top_k({self.input([rows, choices]).name}, 2)"), self.index(extents, 2)
            over, expert, gate = [k, d], f"{best}[1][{r}, {k}]", f" * {best}[0][{r}, {k}]"
        else:
            expert = f"{self.table([rows], 0, choices - 1, self.chance(0.5))}[{r}]"
        order = self.pick([[d, f], [d, f], [f, d]])
        weights = f"{self.input([choices, *map(extents.get, order)]).name}[{expert}, {', '.join(order)}]"
        text = f"ek.sum({tensor.name}[{r}, {d}] * {weights}{gate}, over={listed(over)}).astype({self.dtype!r})"
        self.define(f"ek.tensor(({r}, {f}), {text})", [rows, extents[f]], 18 * tensor.bound * int(depth))

    def embedding(self):
        """Rows of a table, of which few or all may be hit, and often."""
        width = self.pick(WIDTHS)
        height, length = self.extent([1, 3, 10, 50, 1500, 4000], width // 4), self.extent(WRITES, width // 4)
        if self.chance(0.4):  # enough terms for a long sum, and yet far more places
            height, length, width = self.pick([1300, 4000]), 300, min(width, 8)
        ids = self.table([length], 0, height - 1)
        if self.chance(0.5):
            return self.define(f"{self.input([height, width]).name}[{ids}]", [length, width], 3)
        base, rows = self.input([height, width]), self.input([length, width])
        self.final(total := self.let(f"{base.name}.at[{ids}].add({rows.name})"))
        self.define(total, base.shape, 3 + 3 * int(length))
