"""PyTorch's symbolic sizes, as dynamic extents and back."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from einkern.interop.pytorch.private import check
from einkern.ir import formulas
from einkern.ir.nodes import Affine, Apply, Const, Extent, Symbol

Axes: TypeAlias = tuple[tuple[int | None, ...], ...]  # for each axis of each leaf, which symbolic size it has, if any

_UNKNOWN = 8  # stands in for a size that depends on data
_COMPARISONS = ("lt", "le", "eq", "ne")
_FUNCTIONS = formulas.FUNCTIONS | {"minimum": torch.sym_min, "maximum": torch.sym_max}


def hint(size: Any) -> int:
    """Its value in the call that is being traced. Unlike `int`, this does not tie the graph to that value."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    expr, known = size.node.expr, size.node.shape_env.backed_var_to_val
    return int(expr.xreplace({symbol: known.get(symbol, _UNKNOWN) for symbol in expr.free_symbols}))


def are_symbolic(leaves: Sequence[Any]) -> bool:
    tensors = (leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and type(leaf) is not torch.Tensor)
    return any(varies(size) for tensor in tensors if not tensor.is_nested for size in (*tensor.shape, *tensor.stride()))


def axes_of(tensors: Sequence[torch.Tensor]) -> Axes:
    numbers: dict[Any, int] = {}

    def number(size: Any) -> int | None:
        return numbers.setdefault(size.node.expr, len(numbers)) if varies(size) else None

    return tuple(tuple(map(number, tensor.shape)) for tensor in tensors)


def symbolic(extent: Extent, sizes: Mapping[Symbol, Any]) -> Any:
    """`extent` in PyTorch's terms. The graph assumes that each comparison comes out as at the typical sizes."""
    match extent:
        case Const(number):
            return number
        case Symbol():
            return sizes[extent]
        case Affine(terms, offset):
            return sum((symbolic(term, sizes) * factor for term, factor in terms), offset)
        case Apply(op, args):
            operands = [symbolic(arg, sizes) for arg in args]
            if op not in _COMPARISONS:
                return _FUNCTIONS[op](*operands)
            holds = bool(formulas.value(extent, {symbol: symbol.typical for symbol in sizes}))
            condition = getattr(operator, op)(*operands)
            check(condition if holds else torch.sym_not(condition))  # type: ignore[no-untyped-call]
            return holds
    return extent


def varies(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)
