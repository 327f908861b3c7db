"""An interpreter for a few elements of a large program, which computes little more than they need."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from einkern.ir import ranges
from einkern.ir.arithmetic import Data
from einkern.ir.interpreter import Box, Interpreter, window
from einkern.ir.nodes import Expr, Load, Node, Stage, Symbol, Tensor

_SMALL, _HUGE = 1 << 12, 1 << 23  # elements: one is always computed whole, and the other is not stored if it can be
_MOST_PARTS = 4  # of a stage, after which all of it is computed, lest each of its readers' readers ask again
_DEEPEST = 24  # stages that wait for one another on Python's stack


class LazyInterpreter(Interpreter):
    def __init__(self, results: Sequence[Tensor], arrays: Mapping[int, Data], symbols: Mapping[Symbol, int]) -> None:
        super().__init__(results, arrays, symbols)
        self._parts: dict[Stage, list[tuple[Box, Data]]] = defaultdict(list)
        self._depth = 0

    def _is_deferred(self, node: Node) -> bool:
        return super()._is_deferred(node) or (self._depth < 2 * _DEEPEST and self._divisible_size(node) > _HUGE)

    def _divisible_size(self, node: Node) -> int:
        """Zero for what has to be computed whole. That includes what a loop changes, as its parts would go stale."""
        if not isinstance(node, Stage) or ranges.is_ragged(node) or self._loop_variables[node]:
            return 0
        return math.prod(self._shape(node.shape))

    def _value(self, node: Expr, operands: list[Data]) -> Data:
        if isinstance(node, Load) and (tensor := node.tensor) not in self._known and not ranges.is_ragged(tensor):
            size = self._divisible_size(tensor)
            if isinstance(tensor, Stage) and size > _SMALL and self._depth < _DEEPEST * (1 + (size > _HUGE)):
                return self._load_part(tensor, operands, node.guarded)
            self.tensors([tensor])
        return super()._value(node, operands)

    def _part(self, stage: Stage, box: Box) -> Data:
        if ranges.is_ragged(stage) or not all(box.values()):
            return super()._part(stage, box)
        parts = self._parts[stage]
        for held, values in parts:
            if all(held[axis].start <= span.start and span.stop <= held[axis].stop for axis, span in box.items()):
                return np.asarray(values[window(box, held)])
        is_due = len(parts) == _MOST_PARTS and self._divisible_size(stage) <= _HUGE
        wanted = self._whole(stage.axes) if is_due else box
        self._depth += 1
        values = self._stage(stage, wanted)
        self._depth -= 1
        parts[:] = [(wanted, values), *parts[: _MOST_PARTS - 1]]
        return np.asarray(values[window(box, wanted)])
