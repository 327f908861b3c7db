"""Prints the worst error, in ulp, of each elementwise function.

    python benchmarks/accuracy.py [--points 21] [FUNCTION ...]

Arguments are 2^POINTS bit patterns spread over the whole type (32 takes every float32), as many again where the
function bends, and its edges. The reference is the next wider type. Set EINKERN_TARGET to measure a lower target.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import einkern as ek

Array = NDArray[Any]

CHUNK = 1 << 18
WIDER = {np.float32: np.float64, np.float64: np.longdouble}


def erf(x: Array) -> Array:
    """A series of positive terms, since NumPy has no erf."""
    x = np.clip(x, -6.25, 6.25)
    term = np.where(np.abs(x) < 1e-30, 0, x)  # spares the loop subnormals
    total, ratio = x.copy(), 2 * term * term
    for odd in range(3, 240, 2):
        term = np.where(np.abs(term) < 1e-60, 0, term) * ratio / odd
        total += term
    total *= np.exp(-x * x) / np.sqrt(np.arctan(x.dtype.type(1)))
    return np.where(x == 0, x, total)


def erfc(x: Array) -> Array:
    """Laplace's continued fraction, where `1 - erf` would cancel."""
    size = np.clip(np.abs(x), 1, 30)
    fraction = size
    for n in range(320, 0, -1):
        fraction = size + n / 2 / fraction
    high = size.astype(np.float32).astype(x.dtype)  # its square is exact
    bell = np.exp(-high * high) * np.exp((high - size) * (high + size))
    tail = bell / fraction / np.sqrt(4 * np.arctan(x.dtype.type(1)))
    return np.where(np.abs(x) < 1, 1 - erf(np.clip(x, -1, 1)), np.where(x < 0, 2 - tail, tail))


REFERENCES: dict[str, Callable[..., Array]] = {
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": erf,
    "erfc": erfc,
    "pow": np.power,
}


def ulps(result: Array, exact: Array) -> Array:
    """Errors in units of the last place. A wrong NaN, infinity or sign of zero counts as infinitely many."""
    info = np.finfo(result.dtype)
    rounded = exact.astype(result.dtype)
    size = np.clip(np.abs(exact), info.smallest_normal, info.max)
    errors = np.abs(result - exact) / np.ldexp(exact.dtype.type(info.eps), np.frexp(size)[1] - 1)
    errors = np.where(np.isfinite(rounded), errors, np.where(result == rounded, 0, np.inf))
    errors = np.where(np.signbit(result) == np.signbit(rounded), errors, np.inf)
    return np.where(
        np.isnan(result) | np.isnan(exact), np.where(np.isnan(result) == np.isnan(exact), 0, np.inf), errors
    )


def edges(dtype: Any) -> Array:
    """Zeros, limits, thresholds of overflow and underflow, floats nearest to a multiple of pi / 2, and neighbours."""
    info = np.finfo(dtype)
    limits = [float(limit) for limit in (info.smallest_subnormal, info.smallest_normal, info.eps, info.max)]
    hardest = math.ldexp(16367173, 72) if dtype is np.float32 else math.ldexp(6381956970095103, 797)
    plain = [0, 0.5, 1, 2, 3, 100, 200, 2**16, 2**20, 2**24, 2**53, 1e30, hardest, math.inf, math.nan]
    values = np.array([*plain, *limits, *map(math.log, limits)], dtype)
    values = np.concatenate([values, np.nextafter(values, dtype(0)), np.nextafter(values, dtype(np.inf))])
    return np.concatenate([values, -values])


def arguments(name: str, dtype: Any, points: int) -> Iterator[tuple[Array, ...]]:
    rng = np.random.default_rng(0)
    info, size = np.finfo(dtype), min(CHUNK, 1 << points)
    unsigned, gap = np.dtype(f"uint{info.bits}").type, 1 << info.bits - points
    special = edges(dtype)
    yield tuple(grid.ravel() for grid in np.meshgrid(special, special)) if name in ("pow", "atan2") else (special,)
    for start in range(0, 1 << points, size):
        steps = np.arange(start, start + size, dtype=unsigned)
        spread = (steps * unsigned(gap) + rng.integers(0, gap, size, unsigned)).view(dtype)
        central = (rng.uniform(-1, 1, size) * 2.0 ** rng.integers(-2, 11, size)).astype(dtype)
        if name in ("sin", "cos", "tan"):
            central[::2] = rng.integers(0, 1 << rng.integers(1, 22, size // 2)) * (np.pi / 2)
        if name in ("asin", "acos"):
            central = np.sin(central)
        if name == "atan2":
            yield from [(spread, rng.permutation(spread)), (spread, spread * central), (central, central[::-1])]
            continue
        if name != "pow":
            yield from [(spread,), (central,)]
            continue
        for base in (spread, 1 + central / 1024):  # exponents that take the result over its whole range
            exponent = (rng.uniform(-1.2, 1.2, size) * info.maxexp / np.log2(np.abs(base))).astype(dtype)
            yield base, np.where(base < 0, np.round(exponent), exponent)


def worst(name: str, function: Callable[..., Array], dtype: Any, points: int) -> tuple[float, list[float]]:
    """The greatest error of `function`, and arguments that give it."""
    found = []
    with np.errstate(all="ignore"):
        for args in arguments(name, dtype, points):
            errors = ulps(function(*args), REFERENCES[name](*[arg.astype(WIDER[dtype]) for arg in args]))
            found.append((float(errors.max()), [float(arg[errors.argmax()]) for arg in args]))
    return max(found)


def op_for(name: str) -> Callable[..., Array]:
    return ek.op(lambda x, y: x**y) if name == "pow" else ek.op(lambda *args: getattr(ek, name)(*args))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--points", type=int, default=21, help="log2 of the number of bit patterns, at most 32")
    parser.add_argument("functions", nargs="*", default=list(REFERENCES))
    options = parser.parse_args()
    for name in options.functions:
        for dtype in WIDER:
            error, args = worst(name, op_for(name), dtype, options.points)
            print(f"{name:8} {dtype.__name__:8} {error:5.2f} ulp at {', '.join(map(repr, args))}", flush=True)


if __name__ == "__main__":
    main()
