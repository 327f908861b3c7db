import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import torch
from oracles import assert_same

import einkern as ek

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
LEAST = np.iinfo(np.int64).min


def f32(*values):
    return np.array(values, np.float32)


def test_promotion_is_pytorchs_whatever_the_rank(interpret):
    def f(vectors, scalars):
        return [vector + scalar for vector, scalar in itertools.product(vectors, scalars)]

    results = interpret(f, [np.ones(2, name) for name in DTYPES], [np.ones((), name) for name in DTYPES])
    wanted = [torch.promote_types(getattr(torch, a), getattr(torch, b)) for a, b in itertools.product(DTYPES, DTYPES)]
    assert [f"torch.{result.dtype}" for result in results] == list(map(str, wanted))


@pytest.mark.parametrize("name", DTYPES)
def test_python_numbers_take_the_type_that_they_meet(interpret, name):
    def f(x, three, half):
        return x * 3, x * three, x * 0.5, x * half, x * True, x / 2, x.sum()

    theirs = f(torch.ones(2, dtype=getattr(torch, name)), 3, 0.5)
    assert [f"torch.{x.dtype}" for x in interpret(f, np.ones(2, name), 3, 0.5)] == [str(x.dtype) for x in theirs]


def test_floats_made_of_numbers_and_indices_are_weak(run):
    def f(x, half, step):
        i = ek.index("i", 3)
        tiny = (1 + step * i) - 1  # zero in float32
        return [ek.tensor(i, v) for v in (tiny, x[i] * ek.sqrt(i), half[i] * (i / 2), half[i].astype("uint8") + i)]

    tiny, roots, halves, widened = run(f, np.ones(3), np.ones(3, np.float16), 2.0**-40)
    assert_same(tiny, f32(0, 2**-40, 2**-39))
    assert_same(roots, np.sqrt(np.arange(3.0)))
    assert_same(halves, np.array([0, 0.5, 1], np.float16))
    assert_same(widened, np.array([1, 2, 3]))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_round_only_at_astype_and_results(run, dtype):
    def f(x):
        return (x + 4096) - 4096, (x + 4096).astype(x.dtype) - 4096, x.sum(), (x * 0.1).astype(x.dtype) == 0.1

    kept, lost, total, equal = run(f, np.ones(4096, dtype))
    assert kept.dtype == lost.dtype == total.dtype == dtype
    assert (kept[0], lost[0], total, equal[0]) == (1, 0, 4096, True)


def test_nan_and_infinities_survive(run):
    def f(x, y):
        return ek.maximum(x, 1), ek.minimum(1, x), x * 0, x - x, ek.sign(x), y.max(), y.argmax(), y.argmin()

    nan, inf = math.nan, math.inf
    wanted = f32(nan, inf), f32(nan, 1), f32(nan, nan), f32(nan, nan), f32(nan, 1), np.float32(nan), 1, 1
    for got, want in zip(run(f, f32(nan, inf), f32(2, nan, 7, nan)), wanted, strict=True):
        assert_same(got, np.asarray(want))


def test_logsumexp_at_the_extremes(run):
    x = np.array([[-np.inf, -np.inf], [np.inf, 0], [1e300, 1e300], [np.nan, 0], [-np.inf, 3]])
    assert_same(run(lambda x: ek.logsumexp(x, 1), x), np.array([-np.inf, np.inf, 1e300, np.nan, 3]))


def test_integer_division_floors_and_wraps(run):
    a, b = np.array([-1, -1, 7, LEAST]), np.array([2, 3, -2, -1])
    quotient, remainder = run(divmod, a, b)
    assert_same(quotient, np.array([-1, -1, -4, LEAST]))
    assert_same(remainder, np.array([1, 2, -1, 0]))


@pytest.mark.parametrize(
    "divide",
    [lambda x, k: x // k, lambda x, k: x % (x - 2), lambda x, k: x // 0, lambda x, k: x // ek.arange(3)],
    ids=["scalar", "array", "constant", "range"],
)
def test_an_integer_zero_divisor_raises(run, divide):
    with pytest.raises(ZeroDivisionError, match="test_numbers"):
        run(divide, np.array([1, 2, 3]), 0)


def test_casts_to_integers_saturate(run):
    x = f32(np.nan, np.inf, -np.inf, 3e9, -2.7, 300)
    small, large = run(lambda x: (x.astype("uint8"), x.astype(np.int32)), x)
    assert_same(small, np.array([0, 255, 0, 255, 0, 255], np.uint8))
    assert_same(large, np.array([-(2**31), 2**31 - 1, -(2**31), 2**31 - 1, -2, 300], np.int32))


def test_a_number_does_not_wrap_to_be_compared(run):
    x = np.array([0, 44, 255], np.uint8)
    below, equal, clipped, wrapped = run(lambda x, k: (x < k, x == 300, ek.clip(x, -5, k), x + 250), x, 300)
    assert below.all()
    assert not equal.any()
    assert_same(clipped, x)
    assert_same(wrapped, np.array([250, 38, 249], np.uint8))


def test_integer_powers_and_shifts(run):
    x = np.array([-3, -1, 1, 2], np.int8)
    results = run(lambda x: (x**2, x**5, x ** (x * 0 - 1), x << 7, x >> 9, x << x), x)
    wanted = x * x, x**5, np.array([0, -1, 1, 0], np.int8), x << 7, x >> 9, x << x
    for got, want in zip(results, wanted, strict=True):
        assert_same(got, want)


def test_a_number_does_not_wrap_to_divide_or_shift(run):
    def f(x, k):
        return x // 300, x % 256, x % k, x >> 256, k // x, x // -1, x**256

    x = np.array([200, 2], np.uint8)
    wanted = [0, 0], [200, 2], [200, 2], [0, 0], [1, 150], [56, 254], [0, 0]
    for got, want in zip(run(f, x, 300), wanted, strict=True):
        assert_same(got, np.array(want, np.uint8))


def test_a_negative_power_of_an_integer_is_never_a_silent_zero(run):
    assert_same(run(lambda x, k: x * k**-2 * 2**k, f32(8), 2), f32(8))
    assert_same(run(lambda: (-1) ** -ek.arange(3)), np.array([1, -1, 1]))
    for power in (lambda k: 2**-k, lambda k: 2 ** -ek.arange(3), lambda k: ek.arange(3) ** -2):
        with pytest.raises(ek.TraceError, match=r"power -.*2\.0 \*\* k"):
            run(power, 3)


def test_a_list_of_floats_is_weak(run):
    wide, alone = run(lambda x: (x * ek.asarray([0.1, 2]), ek.asarray([0.1, 2])), np.ones(2))
    assert_same(wide, np.array([0.1, 2]))
    assert_same(alone, f32(0.1, 2))


def test_constant_powers_are_within_4_ulp_with_ieee_special_cases(run):
    exponents = [0, 1, 2, 3, 4, -1, -2, 0.25, 0.75, 1.25, 1.5, 2.5, -0.25, -0.5, -0.75, -1.5, -1.75]
    ordinary = np.exp(np.random.default_rng(0).uniform(-100, 88, 20_000))
    x = f32(0, -0.0, np.inf, -np.inf, np.nan, -2, 1e-45, *ordinary)
    for exponent, got in zip(exponents, run(lambda x: [x**e for e in exponents], x), strict=True):
        with np.errstate(all="ignore"):
            want = np.power(x.astype(np.float64), np.full(x.shape, exponent)).astype(np.float32)
        assert_same(np.isnan(got), np.isnan(want))
        np.testing.assert_array_max_ulp(got[~np.isnan(got)], want[~np.isnan(got)], 4)
        assert_same(np.signbit(got[:4]), np.signbit(want[:4]))


def test_a_cast_to_bfloat16_rounds_once(run):
    def f(*values):
        return [value.astype("bfloat16").astype("float64") for value in values]

    floats, integers = run(f, np.array([1 + 2**-8 + 2**-40, 1e300, 1 + 2**-8]), np.array([2**40 + 2**32 + 1]))
    assert floats.tolist() == [1 + 2**-7, math.inf, 1]
    assert integers.tolist() == [2**40 + 2**33]
