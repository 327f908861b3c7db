"""Numba, both ways: a scalar function with a loop inside an op, and that op inside a compiled loop.

It recovers the eccentricities of orbits from observed positions. Kepler's equation has no closed solution, so each
position takes a few of Newton's steps, and its derivatives come from the implicit function theorem.
"""

import math
from typing import Any

import numba
import numpy as np

import einkern as ek


@numba.njit
def solve(mean: float, eccentricity: float) -> float:
    """The angle at which `angle - eccentricity * sin(angle) == mean`."""
    angle = math.pi if eccentricity > 0.8 else mean
    for _ in range(50):
        step = (angle - eccentricity * math.sin(angle) - mean) / (1 - eccentricity * math.cos(angle))
        angle -= step
        if abs(step) < 1e-14:
            break
    return angle


def by_eccentricity(mean: float, eccentricity: float) -> float:
    angle = anomaly(mean, eccentricity)
    return math.sin(angle) / (1 - eccentricity * math.cos(angle))


anomaly = ek.scalar(solve, derivative=(None, by_eccentricity))


# Without default_dtype, a float that meets no array of floats would become a float32.
@ek.op(default_dtype="float64")
def positions(eccentricity: Any, times: Any) -> Any:
    """Along the major axis, for each orbit and time."""
    orbit, t = ek.indices("orbit t")
    return ek.tensor((orbit, t), ek.cos(anomaly(times[t], eccentricity[orbit])) - eccentricity[orbit])


@ek.op(default_dtype="float64")
def descend(eccentricity: Any, times: Any, observed: Any, rate: Any) -> Any:
    slope = ek.grad(lambda e: ek.sum(ek.mean((positions(e, times) - observed) ** 2, axis=1)))(eccentricity)
    return ek.clip(eccentricity - rate * slope, 0, 0.95), ek.max(abs(slope))


@numba.njit
def fit(times: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, int]:
    """After the first step, which compiles the op, no Python runs."""
    eccentricity, steepest, steps = np.zeros(len(observed)), np.ones(()), 0
    while steepest[()] > 1e-10 and steps < 1000:
        descend(eccentricity, times, observed, 0.15, out=(eccentricity, steepest))
        steps += 1
    return eccentricity, steps


def main() -> None:
    truth, times = np.array([0.0167, 0.0934, 0.2056, 0.85]), np.linspace(0, 2 * math.pi, 200)
    found, steps = fit(times, positions(truth, times))
    print(
        f"eccentricities {found.round(4).tolist()} after {steps} steps, off by at most {abs(found - truth).max():.0e}"
    )


if __name__ == "__main__":
    main()
