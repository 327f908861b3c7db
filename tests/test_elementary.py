"""Elementwise functions are within 4 ulp over their whole range, on every target that this CPU can run."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import einkern as ek
from einkern.runtime.targets import missing_features, target_named

accuracy = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks" / "accuracy.py"))

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
each_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(autouse=True, params=["cpu", "x86-64-v3", "x86-64-v2"])
def target(request, monkeypatch):
    if missing_features(target_named(request.param)):
        pytest.skip(f"this CPU cannot run {request.param}")
    monkeypatch.setenv("EINKERN_TARGET", request.param)


@each_float
@pytest.mark.parametrize("name", accuracy["REFERENCES"])
def test_within_four_ulp(name, dtype):
    error, arguments = accuracy["worst"](name, accuracy["op_for"](name), dtype, points=14)
    assert error <= 4, arguments


@each_float
def test_constant_exponents(dtype):
    exponents = [*range(-3, 6), *[quarters / 4 for quarters in range(-7, 11) if quarters % 4], 0.1, np.inf, np.nan]
    bases = np.concatenate([x for (x,) in accuracy["arguments"]("exp", dtype, 13)])
    results = ek.op(lambda x: [x**exponent for exponent in exponents])(bases)
    wide = bases.astype(accuracy["WIDER"][dtype])
    for exponent, result in zip(exponents, results, strict=True):
        exact = np.sqrt(wide) if exponent == 0.5 else np.power(wide, np.full_like(wide, dtype(exponent)))
        assert accuracy["ulps"](result, exact).max() <= 4, exponent


@each_float
def test_exact_values(dtype):
    exact = {
        "exp": {0: 1, -np.inf: 0, -2000: 0},
        "log": {1: 0},
        "cos": {0: 1},
        "tanh": {np.inf: 1, 1e30: 1, -30: -1},
        "sigmoid": {0: 0.5, np.inf: 1, -np.inf: 0},
        "erf": {np.inf: 1, -7: -1},
        "erfc": {0: 1, np.inf: 0, 30: 0, -np.inf: 2},
        "asin": {1: dtype(np.pi / 2)},
        "acos": {1: 0, 0: dtype(np.pi / 2), -1: dtype(np.pi)},
        "atan": {1: dtype(np.pi / 4), -np.inf: dtype(-np.pi / 2)},
    }
    arguments = {name: np.array(list(points), dtype) for name, points in exact.items()}
    results = ek.op(lambda xs: {name: getattr(ek, name)(x) for name, x in xs.items()})(arguments)
    for name, points in exact.items():
        assert results[name].tolist() == list(points.values()), name


@each_float
def test_whole_powers_are_exact(dtype):
    info = np.finfo(dtype)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    tens = np.arange(1 + int(np.log10(info.smallest_normal)), 1 + int(np.log10(info.max)))
    powers, decades = np.ldexp(dtype(1), twos), np.array([float(f"1e{n}") for n in tens], dtype)
    results = ek.op(lambda n, x, y: (ek.exp2(n), ek.log2(x), ek.log10(y)))(twos.astype(dtype), powers, decades)
    assert [result.tolist() for result in results] == [powers.tolist(), twos.tolist(), tens.tolist()]


@each_float
def test_bounded_functions_stay_within_one(dtype):
    op = ek.op(lambda x: [function(x) for function in (ek.sin, ek.cos, ek.tanh, ek.sigmoid, ek.erf)])
    assert np.abs(op(np.linspace(-40, 40, 1 << 18, dtype=dtype))).max() <= 1
