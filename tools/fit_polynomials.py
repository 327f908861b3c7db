"""Fits the polynomials of the elementary functions and writes `einkern/compiler/elementary/coefficients.py`.

    python tools/fit_polynomials.py

Each is a minimax fit by Remez's exchange in 200-bit arithmetic, weighted so that what it minimises is the relative
error of the function that the polynomial is part of. Coefficients are then rounded to their type.
"""

import itertools
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mpmath import mp, mpf  # type: ignore[import-untyped]

mp.prec = 200

OUTPUT = Path(__file__).parent.parent / "einkern/compiler/elementary/coefficients.py"
GRID = 600

Function = Callable[[mpf], mpf]


class Fit(NamedTuple):
    """`whole(x) = ... + scale(x) * P(x)` on [low, high], where `rest(x)` is what `scale * P` should come to."""

    name: str
    formula: str
    whole: Function
    rest: Function
    scale: Function
    low: mpf
    high: mpf
    terms: dict[str, int]  # by dtype


def minimax(wanted: Function, weight: Function, low: mpf, high: mpf, terms: int) -> tuple[list[mpf], mpf]:
    """The coefficients, lowest first, that minimise the greatest `weight * |wanted - P|`, and that error."""
    points = [low + (high - low) * (1 - mp.cospi((at + mpf(0.5)) / GRID)) / 2 for at in range(GRID)]
    grid = [(x, wanted(x), weight(x)) for x in points]
    chosen = [(2 * at + 1) * GRID // (2 * terms + 2) for at in range(terms + 1)]
    while True:
        rows = [[grid[at][0] ** k for k in range(terms)] + [(-1) ** n / grid[at][2]] for n, at in enumerate(chosen)]
        *coefficients, level = mp.lu_solve(mp.matrix(rows), [grid[at][1] for at in chosen])
        errors = [w * (y - sum(c * x**k for k, c in enumerate(coefficients))) for x, y, w in grid]
        sizes = [abs(error) for error in errors]
        if max(sizes) < 1.001 * abs(level):
            return coefficients, max(sizes)
        runs = itertools.groupby(range(GRID), [error > 0 for error in errors].__getitem__)
        chosen = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(chosen) > terms + 1:
            chosen.pop(0 if sizes[chosen[0]] < sizes[chosen[-1]] else -1)


def solve(fit: Fit, dtype: str) -> tuple[tuple[float, ...], mpf]:
    coefficients, error = minimax(
        lambda x: fit.rest(x) / fit.scale(x),
        lambda x: abs(fit.scale(x) / fit.whole(x)),
        fit.low,
        fit.high,
        fit.terms[dtype],
    )
    return tuple(float(str(np.dtype(dtype).type(float(c)))) for c in coefficients), error


def fits() -> list[Fit]:
    half_log2, root2 = 1.001 * mp.ln2 / 2, mp.sqrt(2)
    eighth_turn = (1.01 * mp.pi / 4) ** 2
    ratio = 1.001 * ((root2 - 1) / (root2 + 1)) ** 2

    def exp(name: str, reach: mpf, **terms: int) -> Fit:
        return Fit(name, "exp(r) = 1 + r P(r)", mp.exp, mp.expm1, lambda r: r, -reach, reach, terms)

    def log(name: str, low: mpf, high: mpf, **terms: int) -> Fit:
        formula = "log(1 + f) = f + f^2 P(f)"
        return Fit(name, formula, mp.log1p, lambda f: mp.log1p(f) - f, lambda f: f * f, low, high, terms)

    def atanh(z: mpf) -> mpf:
        return 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)

    def cos(z: mpf) -> mpf:
        return mp.cos(mp.sqrt(z))

    def erf(dtype: str, reach: float, terms: int) -> Fit:
        formula = "erf(x) = -expm1(-x - x P(x))"
        odds, rest = (lambda x: mp.erf(x) / mp.erfc(x)), (lambda x: -mp.log(mp.erfc(x)) - x)
        return Fit("ERF", formula, odds, rest, lambda x: x, 0, mpf(reach), {dtype: terms})

    def odd(name: str, function: Function, reach: mpf, **terms: int) -> Fit:
        def whole(z: mpf) -> mpf:
            return function(mp.sqrt(z)) / mp.sqrt(z)

        formula = f"{name}(r) = r + r^3 P(r^2)"
        return Fit(name.upper(), formula, whole, lambda z: whole(z) - 1, lambda z: z, 0, reach, terms)

    def erfc(dtype: str, reach: float, terms: int) -> Fit:
        shift = mpf(3) / 8

        def whole(v: mpf) -> mpf:
            x = 3 * (v + shift) / (1 - v - shift)
            return mp.erfc(x) * mp.exp(x * x) * (x + 0.5)

        formula = "erfc(x) = exp(-x^2) (1/2 + u P(u - 3/8)) / (x + 1/2), u = x / (x + 3)"
        high = mpf(reach) / (reach + 3) - shift
        return Fit("ERFC", formula, whole, lambda v: whole(v) - 0.5, lambda v: v + shift, -shift, high, {dtype: terms})

    # fmt: off
    return [
        exp("EXP", half_log2, float32=5, float64=11),
        exp("EXP_32ND", half_log2 / 32, float32=2),
        Fit("EXPM1", "expm1(r) = r + r^2 P(r)", mp.expm1, lambda r: mp.expm1(r) - r, lambda r: r * r,
            -half_log2, half_log2, {"float32": 5, "float64": 10}),
        log("LOG", 1 / root2 - 1, root2 - 1, float32=8),
        log("LOG_OF_MANTISSA", mpf(-0.25), mpf(0.5), float32=8),
        Fit("ATANH", "2 atanh(s) = 2 s + s^3 P(s^2)", atanh, lambda z: atanh(z) - 2, lambda z: z,
            0, ratio, {"float64": 7}),
        Fit("ATANH_TAIL", "2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2)", atanh, lambda z: atanh(z) - 2 - 2 * z / 3,
            lambda z: z * z, 0, ratio, {"float64": 8}),
        odd("sin", mp.sin, eighth_turn, float32=3, float64=6),
        Fit("COS", "cos(r) = 1 + r^2 P(r^2)", cos, lambda z: cos(z) - 1, lambda z: z,
            0, eighth_turn, {"float32": 4, "float64": 7}),
        odd("tan", mp.tan, eighth_turn, float32=7, float64=15),
        odd("asin", mp.asin, mpf(0.25), float32=5, float64=12),
        odd("atan", mp.atan, mpf(1), float32=9, float64=20),
        erf("float32", 4, 8),
        erf("float64", 6, 23),
        erfc("float32", 10.1, 9),
        erfc("float64", 27.3, 22),
    ]
    # fmt: on


def erf_piece(piece: int) -> tuple[float, ...]:
    """erf(piece / 8 + t) = P(t) for |t| <= 1/16. The first piece is exactly 0 at 0, and the last is exactly 1."""
    centre, reach = mpf(piece) / 8, mpf(1) / 16
    if piece == 31:
        return (1.0, 0.0, 0.0, 0.0, 0.0)
    if piece == 0:
        return (0.0, *solve(Fit("", "", mp.erf, mp.erf, lambda t: t, 0, reach, {"float32": 4}), "float32")[0])

    def shifted(t: mpf) -> mpf:
        return mp.erf(centre + t)

    return solve(Fit("", "", shifted, shifted, lambda t: 1, -reach, reach, {"float32": 5}), "float32")[0]


def main() -> None:
    lines = [
        '"""Minimax polynomials, lowest power first. Written by `tools/fit_polynomials.py`, which says how."""\n',
        "# fmt: off",
    ]
    for fit in fits():
        for dtype in fit.terms:
            coefficients, error = solve(fit, dtype)
            span = f"[{float(fit.low):.4g}, {float(fit.high):.4g}]"
            heading = f"{fit.formula}, with P on {span}: relative error 2^{float(mp.log(error, 2)):.1f}"
            lines += ["", *[f"# {line}" for line in textwrap.wrap(heading, 118)]]
            listed = textwrap.wrap(", ".join(map(str, coefficients)) + ",", 116)
            lines += [f"{fit.name}_{dtype.upper()} = (", *[f"    {line}" for line in listed], ")"]
    lines += ["\n# erf(piece / 8 + t) = P(t), with P on [-1/16, 1/16]", "ERF_PIECES_FLOAT32 = ("]
    lines += [*[f"    {erf_piece(piece)}," for piece in range(32)], ")"]
    with mp.workprec(1300):
        digits = f"{int(mp.ldexp(2 / mp.pi, 1200)):x}"
    lines += ["\n# 2 / pi, in hexadecimal after the point", "TWO_OVER_PI = ("]
    lines += [*[f'    "{line}"' for line in textwrap.wrap(digits, 100)], ")"]
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
