"""Checks a gradient by finite differences, in float64.

One random direction tests every element at once. Where that disagrees, halving the direction finds the elements at
fault. Only a single element is ever blamed, since there a kink or a jump can be told from a wrong derivative.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from einkern.testing.buffers import Data
from einkern.testing.comparison import Function

_FINE, _COARSE, _WIDE = 1e-6, 1e-4, 3e-2  # steps, relative to the element
_SUSPICIOUS, _WRONG = 1e-6, 1e-3  # errors, relative to the gradient
_MOST_PROBES = 100


class Slopes:
    """Of the results of `function`, weighted by `cotangents`, as leaf `place` of its arguments moves."""

    def __init__(self, function: Function, leaves: Sequence[Any], cotangents: Sequence[Any], place: int) -> None:
        self._function, self._leaves, self._cotangents, self._place = function, leaves, cotangents, place
        self._point: Data = leaves[place].reshape(-1)
        self._results = function(leaves)
        sizes = abs(self._point[np.isfinite(self._point) & (self._point != 0)])
        self._scale = abs(self._point) + (np.median(sizes) if sizes.size else 1)

    def objection(self, gradient: Data, random: np.random.Generator) -> str | None:
        claimed = gradient.reshape(-1)
        usable = np.isfinite(self._point)
        if not all(np.isfinite(result.astype(np.float64)).all() for result in self._results):
            usable &= np.isfinite(claimed)  # a NaN may then have come from a result that has no slope
        direction = self._scale * random.uniform(0.5, 1, claimed.size) * random.choice([-1, 1], claimed.size)
        pending = [random.permutation(np.flatnonzero(usable))]
        for _ in range(_MOST_PROBES):
            if not pending:
                break
            group = pending.pop()
            if group.size > 1 and not self._agrees(group, direction[group], claimed[group]):
                pending += np.array_split(group, 2)
            elif group.size == 1 and (slope := self._contradiction(group, claimed[group[0]])) is not None:
                at = [int(n) for n in np.unravel_index(group[0], gradient.shape)]
                return (
                    f"is {claimed[group[0]]:.6g} at {at}, where the argument is {self._point[group[0]]:.6g}, "
                    f"but finite differences give {slope:.6g}"
                )
        return None

    def _agrees(self, group: Data, direction: Data, claimed: Data) -> bool:
        (ahead, noise), (behind, _) = (self._slope(group, direction, step) for step in (_FINE, -_FINE))
        terms = claimed * direction
        error = abs((ahead + behind) / 2 - terms.sum())
        return bool(np.isfinite(error) and error <= _SUSPICIOUS * np.linalg.norm(terms) + noise)

    def _contradiction(self, element: Data, claimed: float) -> float | None:
        """The slope along one element, if every step agrees that it is not `claimed`."""
        scale, found = self._scale[element], None
        for step in (_FINE, _COARSE, _WIDE):  # the wider ones see past an `astype` that rounds
            probes = np.array([self._slope(element, scale, part * step) for part in (1, -1, 0.3, -0.3)]) / scale
            slope, doubt = probes[:, 0].mean(), 2 * np.ptp(probes[:, 0]) + probes[:, 1].max()
            if not np.isfinite(slope) or abs(slope - claimed) <= doubt + _WRONG * abs(slope):
                return None
            found = float(slope)
            if step == _COARSE and slope != 0:
                break
        return found

    def _slope(self, group: Data, direction: Data, step: float) -> tuple[float, float]:
        """One-sided, with the most that rounding could have added to it."""
        point, leaves = self._point.copy(), list(self._leaves)
        point[group] += step * direction
        leaves[self._place] = point.reshape(leaves[self._place].shape)
        try:
            results = self._function(leaves)
        except (IndexError, ZeroDivisionError):  # the step has left the op's domain
            return np.nan, np.nan
        change = size = 0.0
        for after, before, weight in zip(results, self._results, self._cotangents, strict=True):
            if weight is not None:
                after, before = after.astype(np.float64), before.astype(np.float64)
                counted = np.isfinite(before)
                change += ((after - before) * weight)[counted].sum()
                size += np.square(before * weight)[counted].sum()
        return change / step, 64 * np.finfo(np.float64).eps * np.sqrt(size) / abs(step)
