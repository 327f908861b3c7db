"""Whether arrays share memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from einkern.jit.layout import NumpyArray
from einkern.runtime.native import native

Span = tuple[int, int, int]  # a position among the arrays, and its first and end byte from its own address

_WORK_LIMIT = 10_000  # deciding exactly is NP-complete, though never for slices that people write


def spans_of(items: Sequence[Any]) -> list[Span]:
    """Of the items that are arrays with elements. They depend on shapes and strides only."""
    spans = []
    for position, item in enumerate(items):
        if isinstance(item, np.ndarray) and item.size:
            reaches = [stride * (size - 1) for stride, size in zip(item.strides, item.shape, strict=True)]
            before, after = sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0)
            spans.append((position, before, after + item.itemsize))
    return spans


def neighbours(addresses: Sequence[int], spans: Sequence[Span]) -> Iterator[tuple[int, int]]:
    """The (earlier, later) positions whose spans meet, found by a sweep: an optimiser's step has hundreds of arrays."""
    placed = sorted(
        [(at + low, at + high, position) for at, (position, low, high) in zip(addresses, spans, strict=True)]
    )
    for index, (_, end, position) in enumerate(placed):
        for later in range(index + 1, len(placed)):
            start, _, other = placed[later]
            if start >= end:
                break
            yield (position, other) if position < other else (other, position)


def may_overlap(first: Any, second: Any) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=_WORK_LIMIT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def is_same_view(first: Any, second: Any) -> bool:
    one, other = ((native().address(array), array.shape, array.itemsize) for array in (first, second))
    steps = zip(first.strides, second.strides, first.shape, strict=True)
    return one == other and all(a == b or size == 1 for a, b, size in steps)


def overlaps_itself(array: NumpyArray) -> bool:
    """If two elements collide, so do two that are shifted until one is at 0 on the first axis where they differ."""
    while array.size and not array.flags.forc:
        if may_overlap(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False
