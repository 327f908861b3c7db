"""Follows one NaN of a result back to where it was made.

Each move goes from a NaN to an operand that is one too and that the value depends on. So a NaN in a branch that
`where` discards, beyond the end of a range, or under a later write is never met.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from einkern.ir import ranges, traverse
from einkern.ir.arithmetic import Data
from einkern.ir.interpreter import Box, chunks
from einkern.ir.lazy import LazyInterpreter
from einkern.ir.nodes import Apply, Axis, Expr, Load, Node, Scan, Scanned, Scatter, Stage, State, Symbol, Tensor

Position: TypeAlias = tuple[int, ...]
Point: TypeAlias = dict[Axis, int]
_Element: TypeAlias = tuple[Tensor, Position]

_HISTORY_BYTES = 64 << 20  # of a loop's states, for each time that the search narrows down its steps


@dataclass
class Culprit:
    """The last of `trail` gives a NaN, and none of its `operands` is one. It may be a literal or an array."""

    trail: list[Node]  # from the result, each node once, by its latest visit
    operands: Sequence[Any]
    point: Point  # a range's axis has the value of the user's index
    position: Position  # in the last tensor of the trail
    steps: dict[Scan, tuple[int, int]]  # the step and length of each loop round it
    infinity: Culprit | None = None  # in the same way, what made an operand infinite


def blame(
    result: Tensor, position: Position, arrays: Mapping[int, Data], symbols: Mapping[Symbol, int]
) -> Culprit | None:
    """None if the interpreter finds no NaN at `position`."""
    # Compiled sums are not as wide as the interpreter's, and may overflow where those do not.
    for widens in (True, False):
        search = _Search([result], arrays, symbols)
        search.widens = widens
        with np.errstate(all="ignore"):
            if culprit := search.run(result, position):
                return culprit
    return None


class _Search(LazyInterpreter):
    def run(self, result: Tensor, position: Position) -> Culprit | None:
        self._starts: Point = {}  # of the ranges
        self._history: dict[Scan, list[tuple[int, list[Data]]]] = {}  # the states before some of the steps
        self._steps: dict[Scan, int] = {}  # where each loop that has been entered stands
        self._point: Point = {}
        self._operands: Sequence[Any] = ()
        if not _is_nan(self._value(Load(result, (), False), [np.asarray(at) for at in position])):
            return None
        culprit = self._search(result, position, _is_nan)
        if isinstance(node := culprit.trail[-1], Apply):
            for operand in [arg for arg, x in zip(node.args, culprit.operands, strict=True) if np.isinf(x)][:1]:
                stage = Stage(tuple(self._point), (), None, operand)
                self._loop_variables[stage] = self._loop_variables[operand]
                culprit.infinity = self._search(stage, tuple(self._point.values()), np.isinf)
        return culprit

    def _search(self, tensor: Tensor, position: Position, is_bad: Callable[[Any], Any]) -> Culprit:
        self._is_bad, self._trail = is_bad, dict[Node, None]()
        self._visit(tensor)
        while element := self._source(tensor, position):
            tensor, position = element
            self._visit(tensor)
        free, loops = self._loop_variables[tensor], list[Scan]()
        for scan in reversed(self._steps):  # inner loops first
            if not free.isdisjoint(scan.variables):
                free, loops = free | self._loop_variables[scan], [scan, *loops]
        point = {axis: at + self._starts.get(axis, 0) for axis, at in self._point.items()}
        steps = {scan: (self._steps[scan], self._lengths[scan]) for scan in loops}
        return Culprit(list(self._trail), self._operands, point, position, steps)

    def _visit(self, node: Node) -> None:
        self._trail.pop(node, None)
        self._trail[node] = None

    def _source(self, tensor: Tensor, position: Position) -> _Element | None:
        """The element that gave this one its NaN; None if the search ends here."""
        match tensor:
            case Stage(axes, _, None, body):
                return self._follow(body, dict(zip(axes, position, strict=True)))
            case Stage() | Scatter():
                return self._among_terms(tensor, position)
            case Scanned(scan, place):
                self.tensors([tensor])
                self._history[scan] = [(0, self.tensors(scan.initial))]
                if tensor.is_final:
                    return self._state_before(scan, self._lengths[scan], place), position
                self._go_to(scan, position[0])
                return scan.emitted[place - len(scan.states)], position[1:]
            case State():
                scan = next(scan for scan in reversed(self._steps) if tensor in scan.states)
                return self._state_before(scan, self._steps[scan], scan.states.index(tensor)), position
        return None

    def _follow(self, node: Expr, point: Point) -> _Element | None:
        order = traverse.subexpressions(node)
        values = {part: value.reshape(())[()] for part, value in zip(order, self._at(order, point), strict=True)}

        def inputs(part: Expr) -> Sequence[Expr]:
            if isinstance(part, Apply) and part.op == "where":
                return [part.args[1 if values[part.args[0]] else 2]]
            return () if isinstance(part, Load) else part.operands

        def spoilt(part: Expr) -> list[Expr]:
            return [operand for operand in inputs(part) if self._is_bad(values[operand])]

        way = traverse.postorder([node], spoilt)
        end = min((part for part in way if not spoilt(part)), key=self._recency)
        path = [end]
        for part in way:
            path += [part] if path[-1] in spoilt(part) else []
        for part in reversed(path):
            self._visit(part)
        self._point, self._operands = point, [values[operand] for operand in inputs(end)]
        return (end.tensor, tuple([int(values[at]) for at in end.subscripts])) if isinstance(end, Load) else None

    def _recency(self, node: Expr) -> int:
        """A NaN that a loop carries is older than any that its current step makes."""
        if not (isinstance(node, Load) and any(isinstance(free, State) for free in self._loop_variables[node.tensor])):
            return 2
        return 0 if isinstance(node.tensor, State) else 1

    def _among_terms(self, tensor: Stage | Scatter, position: Position) -> _Element | None:
        own, (spans, body) = dict(zip(tensor.axes, position, strict=True)), ranges.unwrap(tensor.body)
        overwrites, found = tensor.combiner == "set", None
        extremes: list[Any] = []  # the least, the greatest and the nearest to zero of each chunk
        if isinstance(tensor, Scatter):
            extremes += self._at([tensor.initial], own)[0].flat
            if self._is_bad(extremes[0]) and not overwrites:
                return self._follow(tensor.initial, own)
        for chunk, terms, counts in self._terms(tensor, own):
            suspects = np.argwhere(counts if overwrites else counts & self._is_bad(terms))
            if len(suspects):
                offsets = suspects[-1 if overwrites else 0]
                found = {axis: span[at] for (axis, span), at in zip(chunk.items(), offsets, strict=True)}
                if not overwrites:
                    break
            elif (terms := terms[counts]).size:
                extremes += terms.min(), terms.max(), abs(terms).min()
        if found is not None:
            self._starts |= {span.axis: self._at([span.start], found)[0].item() for span in spans}
            return self._follow(body, found)
        if isinstance(tensor, Scatter) and overwrites:
            return self._follow(tensor.initial, own)
        extremes.sort(key=abs if tensor.combiner == "mul" else operator.neg)
        self._point, self._operands = own, extremes[:1] + extremes[1:][-1:]
        return None

    def _terms(self, tensor: Stage | Scatter, own: Point) -> Iterator[tuple[Box, Data, Data]]:
        """In order and a chunk at a time, with whether each goes to the element at `own`."""
        spans, body = ranges.unwrap(tensor.body)
        subscripts = tensor.subscripts if isinstance(tensor, Scatter) else ()
        box = (_box(own) if isinstance(tensor, Stage) else {}) | self._whole(tensor.over)
        rows = list(box)[: max((list(box).index(span.axis) for span in spans), default=0)]
        for part in self._rows(box, rows, spans):
            for chunk in chunks(part, [part]):
                terms, *places = self._values([body, *subscripts], chunk)
                counts = np.ones([len(span) for span in chunk.values()], bool)
                for place, at in zip(places, own.values(), strict=False):
                    counts &= place == at
                yield chunk, np.broadcast_to(terms, counts.shape), counts

    def _state_before(self, scan: Scan, step: int, place: int) -> Tensor:
        if step == 0:
            return scan.initial[place]
        self._go_to(scan, step - 1)
        return scan.updated[place]

    def _go_to(self, scan: Scan, step: int) -> None:
        """Runs the loop again, from the last states that were kept. The search only ever goes back."""
        history = self._history[scan]
        while history[-1][0] > step:
            history.pop()
        start, states = history[-1]
        room = max(_HISTORY_BYTES // sum([state.nbytes + 256 for state in states] or [1]), 2)
        for now in range(start, step):
            self._enter(scan, now, states)
            states = self.tensors(scan.updated)
            if (now + 1 - start) % -((start - step) // room) == 0:
                history.append((now + 1, states))
        self._enter(scan, step, states)
        self._steps[scan] = step

    def _at(self, roots: Sequence[Expr], point: Point) -> list[Data]:
        return self._values(roots, _box(point))


def _box(point: Point) -> Box:
    return {axis: range(at, at + 1) for axis, at in point.items()}


def _is_nan(values: Any) -> Any:
    return values != values
