"""PyTorch's symbolic integers, as dynamic extents when a graph is traced and as numbers when it runs."""

import functools
from collections.abc import Iterable, Mapping
from operator import methodcaller
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from einkern.interop.pytorch.sizes import varies
from einkern.ir import affine, build
from einkern.ir.dtypes import INT64
from einkern.ir.nodes import Extent, Symbol
from einkern.jit.dynamic import LONGEST

Values = Mapping[Any, Any]  # by sympy's symbol

_OPERATORS = {"FloorDiv": "floordiv", "CleanDiv": "floordiv", "Mod": "mod", "PythonMod": "mod"}
_OPERATORS |= {"Max": "maximum", "Min": "minimum"}
_LEAST_BATCH, _LEAST_SIDE, _LEAST_LENGTH = 8, 64, 128


def expression(size: Any) -> Any:
    """A number, or sympy's expression if it varies."""
    if not isinstance(size, torch.SymInt | torch.SymBool):
        return size
    return size.node.expr if size.node.expr.free_symbols else evaluate(size.node.expr, {})


def expressions_in(value: Any) -> list[Any]:
    """The integers that vary, in a number or in the shapes of tensors."""
    return [size.node.expr for size in _varying(value)]


def _varying(value: Any) -> list[Any]:
    tensors = (leaf for leaf in tree_leaves(value) if not getattr(leaf, "is_nested", False))
    return [size for leaf in tensors for size in getattr(leaf, "shape", (leaf,)) if varies(size)]


def ranges_of(values: Any) -> Mapping[Any, Any]:
    """What PyTorch knows of the symbols in these numbers and shapes. It may learn more until the graph runs."""
    return next((size.node.shape_env.var_to_range for size in _varying(values)), {})


def evaluate(expr: Any, values: Values) -> int:
    if isinstance(expr, int):
        return expr
    if expr.is_Symbol:
        return int(values[expr])
    return _evaluated(expr, tuple([(symbol, values[symbol]) for symbol in expr.free_symbols]))


@functools.lru_cache(maxsize=4096)
def _evaluated(expr: Any, values: tuple[tuple[Any, int], ...]) -> int:
    number = expr.xreplace(dict(values))
    return int(bool(number) if getattr(number, "is_Boolean", False) else number)


def bindings(fake: Any, known: set[Any]) -> list[tuple[Any, Any]]:
    """For each new symbol that `fake` has on its own, a function that finds its value in the real thing."""
    places: list[tuple[Any, Any]] = []
    if isinstance(fake, list | tuple):
        return [(expr, _of_item(at, find)) for at, part in enumerate(fake) for expr, find in bindings(part, known)]
    if isinstance(fake, torch.SymInt):
        places = [(fake.node.expr, int)]
    elif isinstance(fake, torch.SymBool):  # of a tensor's item, PyTorch makes `Eq(u, 1)`
        places = [(symbol, int) for symbol in fake.node.expr.args[:1]]
    elif isinstance(fake, torch.Tensor) and not fake.is_nested:
        queries = [("size", fake.shape), *([("stride", fake.stride())] if fake.layout == torch.strided else [])]
        places = [
            (expression(size), methodcaller(name, axis)) for name, sizes in queries for axis, size in enumerate(sizes)
        ]
        places += [(expression(fake.storage_offset()), methodcaller("storage_offset"))] * (fake.layout == torch.strided)
    found = []
    for expr, find in places:
        if getattr(expr, "is_Symbol", False) and expr not in known:
            known.add(expr)
            found.append((expr, find))
    return found


def _of_item(at: int, find: Any) -> Any:
    return lambda parts: find(parts[at])


def rounded(values: Values, inputs: Any, ranges: Mapping[Any, Any]) -> dict[Any, int]:
    """Sizes to tune for, however short the first call's are. The first of several axes is taken for a batch."""
    least = dict.fromkeys(values, _LEAST_LENGTH)
    for shape in (leaf.shape for leaf in tree_leaves(inputs) if getattr(leaf, "ndim", 0) > 1):
        batch, sides = expressions_in([shape[0]]), expressions_in([*shape[1:]])
        for expr, size in [*((x, _LEAST_BATCH) for x in batch), *((x, _LEAST_SIDE) for x in sides if len(sides) > 1)]:
            least[expr] = min(least.get(expr, size), size)

    def typical(symbol: Any, value: int) -> int:
        power = max(1 << (value - 1).bit_length(), least[symbol])
        return int(min(power, ranges[symbol].upper)) if value > 0 and symbol in ranges else value

    return {symbol: typical(symbol, value) for symbol, value in values.items()}


class Extents:
    """The extent for each of `expressions`. One that index arithmetic cannot spell is a symbol of its own."""

    def __init__(self, expressions: Iterable[Any], typical: Values, ranges: Mapping[Any, Any]) -> None:
        self._typical, self._ranges = typical, ranges
        self.symbols: dict[Symbol, Any] = {}
        self._known: dict[Any, Extent] = {}
        for expr in expressions:
            self._extent(expr)

    def __getitem__(self, size: Any) -> Extent:
        return self._extent(expression(size))

    def at(self, values: Values) -> dict[Symbol, int]:
        return {symbol: evaluate(expr, values) for symbol, expr in self.symbols.items()}

    def _extent(self, expr: Any) -> Extent:
        if isinstance(expr, int) or expr.is_Integer:
            return int(expr)
        if expr not in self._known:
            self._known[expr] = affine.extent(self._translated(expr))
        return self._known[expr]

    def _translated(self, expr: Any) -> Extent:
        kind = type(expr).__name__
        if expr.args and all(arg.is_integer for arg in expr.args):
            if expr.is_Add:
                return affine.add(*map(self._extent, expr.args))
            if expr.is_Mul:
                return affine.product(*map(self._extent, expr.args))
            if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
                return affine.product(*[self._extent(expr.base)] * int(expr.exp))
            if kind in _OPERATORS:
                operands = (affine.index(self._extent(arg)) for arg in expr.args)
                return functools.reduce(functools.partial(build.apply, _OPERATORS[kind]), operands)
        typical, known = evaluate(expr, self._typical), self._ranges.get(expr)
        bounds = (0, LONGEST) if 0 <= typical <= LONGEST else INT64.limits
        if known is not None:
            bounds = int(max(bounds[0], known.lower)), int(min(bounds[1], known.upper))
        symbol = Symbol(f"N{len(self.symbols) or ''}", (min(bounds[0], typical), max(bounds[1], typical)), typical)
        self.symbols[symbol] = expr
        return symbol
