"""Steps that sort, select and search."""

from fuzz.draft import Size, Tensor, count
from fuzz.irregular_draft import DTYPES, ROWS, IrregularDraft

KEYS = [1, 2, 3, 4, 5, 9, 16, 17, 33, 47, 48, 49, 64, 127, 128, 130, 257, 300, 1000, 2500]
WIDEST = {"bool": 1, "uint8": 255, "int8": 127, "int16": 2**15 - 1, "int32": 2**31 - 1, "int64": 2**63 - 1}


class OrderSteps(IrregularDraft):
    def keys(self, shape, dtype):
        """An input with ties, or with all the digits of its type. Floats get the values that sorts get wrong."""
        greatest = self.pick([1, 3, 40, WIDEST.get(dtype, 30_000)])
        name, array = self.private(shape, dtype, -greatest - 1, greatest)

        def sprinkle(*values):
            share = self.pick([0.02, 0.2, 0.9])
            return f"np.copyto({array}, {self.pick(values)}, 'unsafe', rng.random({array}.shape) < {share})"

        if "float" in dtype:
            self.setup += [f"{array} /= 7"] * self.chance(0.5)
            self.setup += [sprinkle(value) for value in ("0.0", "-0.0", "np.inf", "-np.inf") if self.chance(0.4)]
            self.setup += [f"if has_nan: {sprinkle(value)}" for value in ("np.nan", "-np.nan") if self.chance(0.7)]
        if self.chance(0.1):
            self.setup.append(f"{array}[...] = np.sort({array}.astype('float64').clip(-99, 99))[..., ::-1]")
        return Tensor(name, tuple(shape), 1 << 19)

    def key_type(self):
        return self.pick(DTYPES) if not self.smooth and self.chance(0.4) else self.dtype

    def sorting(self):
        """A smooth program sorts only inputs, since rounding would change the order of anything else."""
        if self.tensors and not self.smooth and self.chance(0.5):
            tensor, dtype = self.operand(), self.dtype
            axis = self.choose(len(tensor.shape))
        else:
            shape, dtype = [self.extent(KEYS)], self.key_type()
            for _ in range(self.pick([0, 1, 1, 2])):
                shape.insert(0, self.extent(ROWS, *shape))
            axis = self.pick([len(shape) - 1, self.choose(len(shape))])
            shape.insert(axis, shape.pop())
            tensor = self.keys(shape, dtype)
        shape, flag = list(tensor.shape), self.chance(0.5)
        along = self.pick([axis, axis - len(shape)])
        if self.chance(0.5):
            counts = [1, 1, 2, 3, 5, 16, 17, 40] + [shape[axis]] * (not isinstance(shape[axis], Size))
            shape[axis] = self.pick([k for k in counts if k <= shape[axis]])
            best = self.let(f"ek.top_k({tensor.name}, {shape[axis]}, axis={along}, largest={flag})")
            values, positions = f"{best}[0]", f"{best}[1]"
        else:
            values, positions = (
                self.let(f"ek.{name}({tensor.name}, axis={along}, descending={flag})") for name in ("sort", "argsort")
            )
        for name, is_real in ((values, dtype == self.dtype), (positions, False)):
            if self.chance(0.7):
                self.final(name, is_real)
        options = [
            self.counted(positions),
            f"ek.take_along_axis({self.input(tensor.shape).name}, {positions}, {along})",
        ]
        self.define(self.pick(options + [self.tamed(values)] * 2 * (dtype == self.dtype)), shape, 3)

    def searching(self):
        dtype = self.key_type()
        table = self.keys([self.extent(KEYS)], dtype)
        reads = self.tensors and dtype == self.dtype and not self.smooth and self.chance(0.5)
        wanted = self.operand() if reads else self.keys(self.new_shape(), dtype)
        side = self.pick(["left", "right"])
        self.final(found := self.let(f"ek.searchsorted(ek.sort({table.name}), {wanted.name}, side={side!r})"), False)
        looked_up = f"{self.input(table.shape).name}.padded(0)[{found}]"
        self.define(self.pick([self.counted(found), looked_up]), wanted.shape, 3)

    def taking(self):
        tensor = self.operand()
        axis, shape = self.choose(len(tensor.shape)), list(tensor.shape)
        shape[axis] = self.extent(ROWS, *shape[:axis], *shape[axis + 1 :])
        positions = self.table(
            [n if self.chance(0.8) or a == axis else 1 for a, n in enumerate(shape)], 0, tensor.shape[axis] - 1
        )
        self.define(f"ek.take_along_axis({tensor.name}, {positions}, {axis})", shape, tensor.bound)

    def compacting(self):
        tensor = self.input(self.new_shape()) if self.smooth else self.operand()
        test = self.pick([tensor.name, f"{tensor.name} > 0", f"{tensor.name} == 3"])
        size, fill = self.pick([1, 3, 20, count(tensor.shape), count(tensor.shape) + 2]), self.pick([0, -1])
        places = self.let(f"ek.nonzero({test}, size={size}, fill_value={fill})")
        self.final(f"{places}[{self.choose(len(tensor.shape))}]", False)
        self.define(f"{self.input(tensor.shape).name}.padded(0)[{places}]", [size], 3)

    def running_totals(self):
        length = self.extent(KEYS)
        tensor = self.operand() if self.chance(0.5) else self.input([self.extent(ROWS, length), length])
        text = f"ek.cumsum({tensor.name}, {len(tensor.shape) - 1}).astype({self.dtype!r})"
        self.define(text, tensor.shape, tensor.bound * int(tensor.shape[-1]))
