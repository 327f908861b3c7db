"""Every operator on every dtype, at the values where C's rules and the language's differ."""

import operator
from math import inf, nan

import ml_dtypes
import numpy as np
import pytest
from gpu_checks import assert_close, check, normal, run

import einkern as ek

pytestmark = pytest.mark.usefixtures("gpu")

INTEGERS = ["uint8", "int8", "int16", "int32", "int64"]
FLOATS = ["float16", ml_dtypes.bfloat16, "float32", "float64"]
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, ek.minimum, ek.maximum]
ARITHMETIC = [operator.add, operator.sub, operator.mul, lambda a, _: -a, lambda a, _: abs(a)]
BITS = [operator.and_, operator.or_, operator.xor, lambda a, _: ~a]
FUNCTIONS = [ek.exp, ek.expm1, ek.log, ek.log1p, ek.sqrt, ek.rsqrt, ek.sin, ek.cos, ek.tanh, ek.sigmoid, ek.erf]
FUNCTIONS += [ek.exp2, ek.log2, ek.log10, ek.tan, ek.asin, ek.acos, ek.atan, ek.erfc, lambda x: ek.atan2(x[:, None], x)]


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return np.array([0, 1, 2, 3, 7, 8, 31, 64, -1, -2, -7, limits.min, limits.min + 1, limits.max]).astype(dtype)
    sizes = [0, 1e-40, 0.1, 0.5, 1, 1.5, 2.5, 3, 100, 127.5, 200, 256, 4e4, 2.0**31, 2.0**63, 1e30, inf]
    with np.errstate(over="ignore"):
        return np.array([*sizes, *(-np.array(sizes)), nan]).astype(dtype)


def check_pairs(functions, dtype):
    def table(a, b):
        return [function(a[:, None], b) for function in functions]

    check(table, edges(dtype), edges(dtype), tolerance=0)


def test_bools():
    check_pairs([*COMPARISONS, *BITS, lambda a, b: ek.where(a, b, a)], "bool")


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(dtype):
    divisions = [lambda a, b: a // ek.where(b == 0, 5, b), lambda a, b: a % ek.where(b == 0, 5, b)]
    by_constants = [lambda a, _: a // 3, lambda a, _: a % 4, lambda a, _: a * 5 + 100, lambda a, _: a**3]
    shifts = [operator.lshift, operator.rshift]
    check_pairs([*COMPARISONS, *ARITHMETIC, *BITS, *divisions, *by_constants, *shifts, operator.pow], dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats(dtype):
    roundings = [lambda a, _, f=f: f(a) for f in (ek.floor, ek.ceil, ek.round, ek.sign, ek.isnan, ek.isfinite)]
    check_pairs([*COMPARISONS, *ARITHMETIC, *roundings, operator.truediv, operator.floordiv, operator.mod], dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_are_within_four_ulp(dtype):
    op, x = ek.op(lambda x: [*(function(x) for function in FUNCTIONS), x[:, None] ** x]), edges(dtype)
    for found, wanted in zip(run(op, x), op.reference(x), strict=True):
        limits = np.finfo(dtype)
        np.testing.assert_allclose(found, wanted, rtol=4 * limits.eps, atol=4 * limits.smallest_subnormal)


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
def test_casts(dtype):
    check(lambda x: [x.astype(other) for other in ("bool", *INTEGERS, *FLOATS)], edges(dtype), tolerance=0)


@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS])
def test_views(dtype):
    x = np.random.default_rng(0).integers(0, 256, (3, 296), np.uint8).view(dtype)
    op = ek.op(lambda x: [x.view(other) for other in (*INTEGERS, *FLOATS)])
    for other, found in zip((*INTEGERS, *FLOATS), run(op, x), strict=True):
        assert (found.dtype, found.shape, found.tobytes()) == (other, x.view(other).shape, x.tobytes())


def test_a_view_of_an_int64_that_fits_an_int():
    check(lambda x: (ek.arange(-3, 3).view("float64").view("int64"), x.view("int64") >> 40), normal(5, dtype="float64"))


def test_rolls_triangles_products_and_jacobians():
    def several(x, k):
        moved = [ek.roll(x, (k, 2), (0, 1)), ek.tril(x, k), *ek.split(x, 2), ek.linspace(x, 1, 3), ek.eye(3, k=k)]
        return moved, ek.hessian(lambda row: ek.logaddexp(row.cumprod(), row))(x[0]), ek.nn.one_hot(k, 3)

    check(several, normal(4, 5), np.array(1))


def test_indices_as_numbers_do_not_overflow():
    def large(x):
        i = ek.index("i", 70)
        values = [
            i * 10**8,
            i * i * 10**6 - i,
            (i - 30) // 7,
            (i - 30) % 7,
            i << 40,
            1 << i,
            i**9,
            -i >> 33,
            ek.random(x[0], i),
        ]
        return [ek.tensor(i, value) for value in values]

    check(large, np.array([5]), tolerance=0)


def test_reductions_propagate_nan():
    x = np.tile(np.float32([[2, 1, 7], [2, nan, 7]]), 40)
    check(lambda x: [f(x, axis=1) for f in (ek.max, ek.min, ek.argmax, ek.argmin, ek.sum)], x, tolerance=0)


def test_only_a_product_that_is_summed_fuses():
    x = np.float32([1 + 2**-12])
    assert run(ek.op(lambda x, y: (x * x - y, x * x)), x, x * x)[0] == 0


def test_a_recomputed_value_rounds_the_same():
    x = np.random.default_rng(0).uniform(1e20, 2e20, (3, 100)).astype("float32")
    assert_close(run(ek.op(lambda x: ek.nn.softmax(0.1 * x, 1).sum(axis=1)), x), np.ones(3, "float32"))
