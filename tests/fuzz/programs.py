"""An op as source text that can be pasted into a test, with a recipe for its arguments."""

import math
from dataclasses import dataclass, field

import ml_dtypes  # noqa: F401 (it gives NumPy the name "bfloat16")
import numpy as np

import einkern as ek


@dataclass
class Program:
    source: str
    inputs: list  # (shape, dtype, view, least, greatest)
    smooth: bool
    lengths: tuple = ()  # the values of `N` to run at, if it has one
    has_nan: bool = False  # in one element of about every other array of floats
    setup: tuple = ()  # lines of NumPy that then change the arrays in place
    spoilt: bool = False  # whether one of those may take a subscript out of bounds
    updates: dict = field(default_factory=dict)  # for a result, the input that it is a changed copy of

    def __repr__(self):
        recipe = [f"inputs = {self.inputs}", f"lengths = {self.lengths}", f"has_nan = {self.has_nan}", *self.setup]
        return "\n".join([self.source, *recipe, *[f"updates = {self.updates}"] * bool(self.updates)])

    @property
    def tolerance(self):
        """As a share of the largest element. A gradient splits ties, and its sums may outgrow whole numbers."""
        return 1e-4 if self.smooth or "vjp" in self.source else 0

    def function(self, library=ek):
        scope = {"ek": library, "math": math}
        exec(self.source, scope)
        return scope["f"]

    def arrays(self, length=None, seed=0):
        rng = np.random.default_rng(seed)
        arrays = [_array(rng, self.smooth, self.has_nan, *eval(repr(each), {"N": length})) for each in self.inputs]
        scope = {"np": np, "rng": rng, "N": length, "has_nan": self.has_nan, "covered": _covered}
        exec("\n".join(self.setup), scope | {f"x{n}": array for n, array in enumerate(arrays)})
        return arrays

    def build(self):
        """The op and its arguments."""
        arrays, function = self.arrays(), self.function()
        captured = [view == "captured" for _, _, view, _, _ in self.inputs]

        def body(*given):
            rest = iter(given)
            values = [ek.asarray(a) if frozen else next(rest) for a, frozen in zip(arrays, captured, strict=True)]
            return function(*values)

        return ek.op(body), [array for array, frozen in zip(arrays, captured, strict=True) if not frozen]


def _covered(ends, rows, size):
    """Whether each row's range has each place on an axis."""
    (start, stop), places = ends(np.arange(rows)[:, None]), np.arange(size)
    return np.broadcast_to((start <= places) & (places < stop), (rows, size))


def _array(rng, smooth, has_nan, shape, dtype, view, least, greatest):
    is_real = smooth and dtype.startswith("float")
    values = rng.uniform(-1, 1, shape) if is_real else rng.integers(least, max(least, greatest) + 1, shape)
    values = np.asarray(values).astype(dtype)
    if view == "number":
        return values.item()
    if has_nan and "float" in dtype and values.size and rng.integers(2):
        values.flat[rng.integers(values.size)] = np.nan
    if not shape or view in ("dense", "captured"):
        return values
    if view in ("transposed", "permuted"):
        order = np.arange(len(shape))[::-1] if view == "transposed" else rng.permutation(len(shape))
        return np.ascontiguousarray(values.transpose(order)).transpose(np.argsort(order))
    if view == "reversed":
        return np.flip(np.flip(values).copy())
    room = np.full((*shape[:-1], 2 * shape[-1] + 1), 99, dtype)
    window = room[..., 1::2] if view == "strided" else room[..., 1 : 1 + shape[-1]]
    window[...] = values
    return window
