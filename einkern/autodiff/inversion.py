"""Inverts subscripts: given an element of a tensor, which points of a domain read it?

The answer is a change of variables. Some new axes are fixed by the element, the others are left to sum over, and
each old axis is a function of them all. With `h = 2 * p + r - 1`, it fixes `a = (h + 1) // 2` and `b = (h + 1) % 2`,
sums over `s`, and has `p = a - s` and `r = 2 * s + b`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from einkern.ir import affine, build, traverse
from einkern.ir.nodes import Axis, Expr, Load

_WASTE = 16  # how many times more points than were read a gather may visit, before a scatter is better


class Uneven(NamedTuple):
    """A window split as `stride * taps + residue`, in which only the residues below `full` have the last tap."""

    taps: Axis
    residue: Axis
    full: int


class Inversion:
    """The points that read `tensor[target]` are those of `over`, at `fixed`, where everything is in range."""

    def __init__(self, load: Load, domain: Sequence[Axis]) -> None:
        self.target = target_axes(load)
        self.fixed: dict[Axis, Expr] = {}  # each as a function of `target`; outside its extent, nothing reads
        self.reached = build.TRUE  # a function of `target`; where it is false, nothing reads
        self.over = list(domain)
        self.moved: dict[Axis, Expr] = {}  # each as a function of `fixed` and `over`; it must stay in its extent
        self.valid = build.TRUE  # a function of `fixed` and `over` that must hold too
        self._uneven: list[Uneven] = []
        self._spanning: set[Axis] = set()  # in range whenever the axes that they came from are

        self._equations = _equations(load, self.target)
        for _ in domain:
            self._remove_a_division()
        self._equations.sort(key=lambda equation: (not isinstance(equation[0], Axis), len(equation[0].axes)))
        while self._equations:
            self._solve(*self._equations.pop(0))
        # In the order of the tensor's own axes, and a quotient before its residue.
        place = {axis: min(map(self.target.index, value.axes), default=0) for axis, value in self.fixed.items()}
        self.fixed = {axis: self.fixed[axis] for axis in sorted(reversed(place), key=place.__getitem__)}

    def uneven(self) -> list[Uneven]:
        return [window for window in self._uneven if window.taps in self.over]

    def _remove_a_division(self) -> None:
        """Makes the quotient of one `//` or `%` an axis, in place of an axis of its dividend."""
        for term in traverse.subexpressions(*(subscript for subscript, _ in self._equations)):
            if (division := affine.as_division(term)) is None or not affine.cannot_overflow(division[1]):
                continue
            _, dividend, divisor = division
            steps = {axis: step for axis in self.over if (step := affine.coefficient(dividend, axis))}
            usable = [axis for axis, step in steps.items() if step >= -1]
            if not usable:
                continue
            axis = max(usable, key=lambda axis: (abs(steps[axis]) == 1, size(axis)))
            step, (low, high) = steps[axis], (bound // divisor for bound in dividend.bounds)
            rest = affine.combine([(dividend, 1), (axis, -step)])
            outer, inner = Axis(axis.name, high - low + 1), Axis(axis.name, -(-divisor // abs(step)))
            start = affine.combine([(outer, divisor), (rest, -1)], low * divisor)
            self._spanning.add(outer)
            if abs(step) == 1:
                self._move(axis, affine.multiply(affine.add(start, inner), step), outer, inner)
                return
            # Quotients have runs of uneven length, so each looks at the longest, from where its own begins.
            quotient, found = affine.floordiv(dividend, divisor), affine.add(outer, low)
            self._equations = [(traverse.replace(left, {quotient: found}), right) for left, right in self._equations]
            self.valid = build.apply("and", self.valid, build.apply("eq", quotient, found))
            self._move(axis, affine.add(affine.floordiv(affine.add(start, step - 1), step), inner), outer, inner)
            return

    def _solve(self, subscript: Expr, goal: Expr) -> None:
        """Makes `subscript`, a function of the domain, equal `goal`, a function of the target."""
        parts, offset = affine.terms(subscript)
        known = affine.combine([part for part in parts if part[0].axes <= self.fixed.keys()], offset)
        goal = affine.subtract(goal, traverse.substitute(known, self.fixed))
        unknown = {term: factor for term, factor in parts if not term.axes <= self.fixed.keys()}
        if not unknown:
            self._require(goal)
            return
        common = math.gcd(*unknown.values()) * (-1 if max(unknown.values()) < 0 else 1)
        self._require(affine.mod(goal, abs(common)))
        goal = affine.floordiv(goal if common > 0 else affine.multiply(goal, -1), abs(common))
        unknown = {term: factor // common for term, factor in unknown.items()}
        subscript = affine.combine(unknown.items())

        linear = [axis for axis in self.over if axis in unknown and affine.coefficient(subscript, axis)]
        for axis in linear:
            stride = math.gcd(*(factor for term, factor in unknown.items() if term is not axis))
            if stride > 1 and size(axis) <= max([stride, *(size(other) for other in linear if other is not axis)]):
                self._fix_residue(axis, stride, subscript, goal)
                return
        if isinstance(subscript, Axis):
            self._fix(subscript, goal)
            return
        low, high = max(subscript.bounds[0], goal.bounds[0]), min(subscript.bounds[1], goal.bounds[1])
        pivot = max((axis for axis in linear if abs(unknown[axis]) == 1), key=size, default=None)
        place = Axis(pivot.name if pivot else "at", max(high - low + 1, 1))
        self.fixed[place] = affine.add(goal, -low)
        miss = affine.combine([(place, 1), (subscript, -1)], low)
        if pivot:
            self._move(pivot, affine.combine([(miss, unknown[pivot]), (pivot, 1)]))
        else:
            self.valid = build.apply("and", self.valid, build.apply("eq", miss, affine.index(0)))

    def _fix_residue(self, axis: Axis, stride: int, subscript: Expr, goal: Expr) -> None:
        """All terms but that of `axis` are multiples of `stride`, so `goal` decides `axis % stride`."""
        step = affine.coefficient(subscript, axis)
        assert step
        residue = affine.mod(affine.multiply(goal, pow(step, -1, stride)), stride)
        rest = affine.combine([(subscript, 1), (axis, -step)])
        inner = axis
        if size(axis) > stride:
            outer, inner = Axis(axis.name, -(-size(axis) // stride)), Axis(axis.name, stride)
            self._spanning.add(outer)
            self._move(axis, affine.combine([(outer, stride), (inner, 1)]), outer, inner)
            rest = affine.combine([(rest, 1), (outer, step * stride)])
            if size(axis) % stride:
                self._uneven.append(Uneven(outer, inner, size(axis) % stride))
        self._fix(inner, residue)
        # goal - step * residue is a multiple of the stride; this is its quotient, spelled so that it folds.
        quotient = affine.floordiv(goal if step == 1 else affine.combine([(goal, 1), (residue, -step)]), stride)
        self._solve(affine.combine([(term, factor // stride) for term, factor in affine.terms(rest)[0]]), quotient)

    def _fix(self, axis: Axis, value: Expr) -> None:
        self.over.remove(axis)
        self.fixed[axis] = value

    def _require(self, zero: Expr) -> None:
        self.reached = build.apply("and", self.reached, build.apply("eq", zero, affine.index(0)))

    def _move(self, axis: Axis, value: Expr, *new: Axis) -> None:
        """Replaces `axis`, among those summed over, by `new` ones."""
        change = {axis: value}
        place = self.over.index(axis)
        self.over[place : place + 1] = new
        self.moved = {old: traverse.substitute(expr, change) for old, expr in self.moved.items()}
        if axis not in self._spanning:
            self.moved[axis] = value
        self.valid = traverse.substitute(self.valid, change)
        self._equations = [(traverse.substitute(left, change), right) for left, right in self._equations]


def invert(load: Load, domain: Sequence[Axis]) -> Inversion | None:
    """None if the subscripts depend on data, or a gather would mostly visit points that read something else."""
    for subscript, extent in zip(load.subscripts, load.tensor.shape, strict=True):
        is_dynamic = not all(isinstance(axis.extent, int) for axis in subscript.axes)
        is_shift = is_dynamic and len(subscript.axes) == 1 and affine.coefficient(subscript, *subscript.axes)
        if subscript.axes and not isinstance(extent, int):
            is_dynamic |= bool(traverse.symbols(subscript))
        if subscript.reads or (is_dynamic and not is_shift):  # nothing static would bound the new axes
            return None
    inversion = Inversion(load, domain)
    visited = points([*inversion.fixed, *inversion.over])
    return inversion if visited <= _WASTE * max(points(domain), points(inversion.target)) else None


def size(axis: Axis) -> int:
    """The extent, or the most that a dynamic one can be."""
    return axis.bounds[1] + 1


def points(axes: Sequence[Axis] | frozenset[Axis]) -> int:
    return math.prod(map(size, axes))


def target_axes(load: Load) -> tuple[Axis, ...]:
    """A bare subscript keeps its axis, so that the gradient shares expressions with the forward pass."""
    axes: list[Axis] = []
    for subscript, extent in zip(load.subscripts, load.tensor.shape, strict=True):
        if isinstance(subscript, Axis) and subscript.extent == extent and subscript not in axes:
            axes.append(subscript)
        else:
            axes.append(Axis(f"g{len(axes)}", extent))
    return tuple(axes)


def _equations(load: Load, target: Sequence[Axis]) -> list[tuple[Expr, Expr]]:
    """Each subscript with the axis that it must equal. Neighbours that a reshape took apart are joined again."""
    equations: list[tuple[Expr, Expr]] = []
    for subscript, axis in zip(load.subscripts, target, strict=True):
        goal = affine.index(0) if axis.extent == 1 and subscript is not axis else axis
        if equations and not load.guarded and _divisions(subscript):
            joined = affine.add(affine.multiply(equations[-1][0], axis.extent), subscript)
            if _divisions(joined) < _divisions(equations[-1][0]) + _divisions(subscript):
                equations[-1] = joined, affine.add(affine.multiply(equations[-1][1], axis.extent), goal)
                continue
        equations.append((subscript, goal))
    return equations


def _divisions(subscript: Expr) -> int:
    return sum(affine.as_division(term) is not None for term, _ in affine.terms(subscript)[0])
