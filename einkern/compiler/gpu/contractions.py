"""Sees a reduction as a matrix product: rows and columns are the output axes that only one side reads.

Each of rows, columns, batch and the reduction is any set of axes, and the operands are any expressions, so a
convolution, its gradients and a max-plus product all have this form.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from einkern.compiler.gpu.ranges import has_inner_loops
from einkern.compiler.measures import volume
from einkern.compiler.nests import Nest
from einkern.ir import build, traverse
from einkern.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from einkern.ir.gpu import Tf32
from einkern.ir.nodes import Apply, Axis, Combiner, Const, Expr, Load, Precision, Reduce

SHORTEST_SIDE = 16
_SHORTEST_REDUCTION = 8
_MOST_OPERANDS, _MOST_FIXED = 4, 2


@dataclass(frozen=True)
class Side:
    axes: tuple[Axis, ...]
    operands: tuple[Expr, ...]  # the largest parts of the body that vary along the reduction but not the other side


@dataclass(frozen=True)
class Contraction:
    over: tuple[Axis, ...]
    combiner: Combiner
    body: Expr
    precision: Precision | None  # None if its terms must be added one by one, in order
    batch: tuple[Axis, ...]
    rows: Side
    columns: Side  # of the two, the one whose outputs lie closer together
    fixed: tuple[Expr, ...]  # the parts that vary from output to output only

    @property
    def is_sum_of_products(self) -> bool:
        """Of one operand from each side, so that zeros in both add nothing."""
        factors = {*self.rows.operands, *self.columns.operands}
        is_product = isinstance(self.body, Apply) and self.body.op == "mul" and set(self.body.args) == factors
        return is_product and self.combiner == "add" and len(self.rows.operands) == len(self.columns.operands)

    def narrow_operands(self, capability: int) -> tuple[Expr, Expr] | None:
        """Its two factors as tensor cores take them, if that loses no more than its precision allows."""
        if not (self.is_sum_of_products and self.body.dtype is FLOAT32 and self.precision):
            return None
        left, right, has_all_types = self.rows.operands[0], self.columns.operands[0], capability >= 80
        one, other = _as_half(left), _as_half(right)
        if one and other and one.dtype is other.dtype and (has_all_types or one.dtype is FLOAT16):
            return one, other
        if self.precision == "highest" or not has_all_types:
            return None
        if self.precision == "high":
            return Tf32(left), Tf32(right)
        return build.cast(left, BFLOAT16), build.cast(right, BFLOAT16)


def as_contraction(nest: Nest) -> Contraction | None:
    reduction = nest.reduction
    if reduction is None or volume(nest.over) < _SHORTEST_REDUCTION or has_inner_loops(nest):
        return None
    loads = [load for load in traverse.loads(reduction.body) if not load.axes.isdisjoint(nest.over)]
    alike: dict[frozenset[Load], list[Axis]] = defaultdict(list)
    for axis in nest.axes:
        if axis not in nest.serial:  # a tile has one range
            alike[frozenset(load for load in loads if axis in load.axes)].append(axis)
    pairs = [
        (tuple(alike[first]), tuple(alike[second]))
        for first, second in itertools.combinations(alike, 2)
        if first and second and first.isdisjoint(second)
    ]
    best = max(pairs, key=lambda pair: min(map(volume, pair)), default=None)
    if best is None or min(map(volume, best)) < SHORTEST_SIDE:
        return None
    rows, columns = sorted(best, key=lambda axes: nest.axes.index(axes[-1]))
    work = taken_apart(reduction.over, reduction.combiner, reduction.body, reduction.precision, rows, columns)
    return work and replace(work, batch=tuple(axis for axis in nest.axes if axis not in rows + columns))


def taken_apart(
    over: tuple[Axis, ...],
    combiner: Combiner,
    body: Expr,
    precision: Precision | None,
    rows: tuple[Axis, ...],
    columns: tuple[Axis, ...],
) -> Contraction | None:
    left: list[Expr] = []
    right: list[Expr] = []
    fixed: list[Expr] = []

    def look_inside(node: Expr) -> Sequence[Expr]:
        if node.axes.isdisjoint(over):
            fixed.extend([node] if node.axes else [])
        elif node.axes.isdisjoint(columns):
            left.append(node)
        elif node.axes.isdisjoint(rows):
            right.append(node)
        else:
            return node.operands
        return ()

    mixed = set(traverse.postorder([body], look_inside)).difference(left, right, fixed)
    if len(left) + len(right) > _MOST_OPERANDS or len(fixed) > _MOST_FIXED:
        return None
    if any(isinstance(node, Load | Reduce) and node.axes for node in mixed):
        return None
    sides = Side(rows, tuple(left)), Side(columns, tuple(right))
    return Contraction(over, combiner, body, precision, (), *sides, tuple(fixed))


def _as_half(value: Expr) -> Expr | None:
    """Looks through the casts, and the zeros of padding, that a half value was widened under."""
    pending, halves = [value], set()
    while pending:
        match pending.pop():
            case Apply("cast", (source,)) if source.dtype.is_half:
                halves.add(source.dtype)
            case Apply("where", (_, chosen, otherwise)):
                pending += [chosen, otherwise]
            case Apply("keep", (source,)):
                pending.append(source)
            case Const(0):
                pass
            case _:
                return None
    if len(halves) != 1:
        return None
    return value.args[0] if isinstance(value, Apply) and value.op == "cast" else build.cast(value, halves.pop())
