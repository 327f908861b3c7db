"""Axes that a view has merged, kept apart for as long as only matrix products see them.

PyTorch turns `x[B, S, D] @ w` into a view as `[B * S, D]`, `mm`, and a view back. Taken at its word, that would divide
by `S` in every subscript, which nothing can undo once `S` is dynamic.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import einkern as ek
from einkern import Value


@dataclass(frozen=True, eq=False)
class Folded:
    """Axis `n` of the tensor is the next `counts[n]` axes of `value`, in row-major order."""

    value: Value
    counts: tuple[int, ...]

    @staticmethod
    def of(x: "Value | Folded") -> "Folded":
        return x if isinstance(x, Folded) else Folded(x, (1,) * x.ndim)

    @property
    def groups(self) -> list[range]:
        return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(self.counts, initial=0))]

    @property
    def sizes(self) -> list[tuple[Any, ...]]:
        return [self.value.shape[group.start : group.stop] for group in self.groups]

    @functools.cached_property
    def whole(self) -> Value:
        return self.regrouped([(math.prod(sizes),) for sizes in self.sizes]).value

    def regrouped(self, sizes: Sequence[Sequence[Any]]) -> "Folded":
        """The same tensor, with each axis made of these sizes. One axis at a time keeps the others out of it."""
        value, shape = self.value, self.sizes
        for axis, new in enumerate(sizes):
            shape[axis] = tuple(new)
            value = value.reshape([*itertools.chain(*shape)])
        return Folded(value, tuple(map(len, sizes)))

    def permuted(self, order: Sequence[int]) -> "Folded":
        groups = [self.groups[axis] for axis in order]
        return Folded(ek.transpose(self.value, [*itertools.chain(*groups)]), tuple(map(len, groups)))


def viewed(x: Value | Folded, shape: Sequence[Any]) -> Value | Folded:
    value = Folded.of(x).value
    sizes, counts = list(value.shape), []
    for wanted in shape:
        products = (math.prod(sizes[:count]) for count in range(len(sizes) + 1))
        count = next((count for count, product in enumerate(products) if is_same(product, wanted)), None)
        if count is None:
            return value.reshape(shape)
        counts.append(count)
        del sizes[:count]
    if max(counts, default=0) < 2 or not all(is_same(size, 1) for size in sizes):
        return value.reshape(shape)
    return Folded(value, (*counts[:-1], counts[-1] + len(sizes)))


def is_same(left: Any, right: Any) -> bool:
    """At every size. Unlike `==`, it assumes nothing of a dynamic one."""
    first, second = (size.expr if isinstance(size, Value) else size for size in (left, right))
    return bool(getattr(first, "value", first) == getattr(second, "value", second))


def is_same_shape(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(map(is_same, left, right))
