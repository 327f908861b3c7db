"""The choices of a GPU schedule as data, so that a benchmark can time the ones that the cost model passed over."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")


@dataclass
class GpuSchedule:
    """By the name of each kernel. It takes the option with its rank in `ranks`, or else the first."""

    ranks: dict[str, int] = field(default_factory=dict)
    options: dict[str, Sequence[object]] = field(default_factory=dict)

    def choose(self, kernel: str, options: Sequence[T]) -> T:
        self.options.setdefault(kernel, options)
        return options[min(self.ranks.get(kernel, 0), len(options) - 1)]
