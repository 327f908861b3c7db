"""Every operator that the code generator lowers itself, on every type, against NumPy or exact arithmetic."""

import itertools
import math
import re
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from machine import RUNNABLE, TARGETS, mapped, mapping_plan

from einkern.codegen.cpu import emit_module
from einkern.codegen.cpu.assembler import machine_for, parse
from einkern.compiler.elementary import expand
from einkern.ir.build import apply, cast, const
from einkern.ir.dtypes import BFLOAT16, BOOL, DTYPES, FLOAT16, FLOAT32, FLOAT64
from einkern.ir.operators import OPERATORS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
each_target = pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.name)
FULL_TYPES = [dtype for dtype in DTYPES.values() if not dtype.is_half]


def power(bases, exponents):
    def one(base, exponent):
        if exponent < 0:
            return base ** (exponent % 2) if abs(base) == 1 else 0
        return pow(base, exponent, 1 << 64)

    wrap = DTYPES[bases.dtype.name].wrap
    return np.array([wrap(one(*pair)) for pair in zip(bases.tolist(), exponents.tolist(), strict=True)], bases.dtype)


NUMPY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "abs": np.abs,
    "floordiv": np.floor_divide, "mod": np.mod, "minimum": np.minimum, "maximum": np.maximum,
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "shl": np.left_shift, "shr": np.right_shift,
    "floor": np.floor, "ceil": np.ceil, "round": np.rint, "sqrt": np.sqrt, "pow": power,
}  # fmt: skip


def awkward(dtype):
    if dtype is BOOL:
        return np.array([False, True])
    rng = np.random.default_rng(0)
    scattered = np.frombuffer(rng.bytes(24 * dtype.size), dtype.numpy)
    if dtype.is_float:
        info = ml_dtypes.finfo(dtype.numpy)
        sizes = [0, 0.1, 0.5, 1, 1.5, 2.5, 3, 7, 127.5, 128, 255.5, 256, 32768, 2**31 - 64, 2**31, 2.0**63, math.inf]
        sizes += map(float, [math.nan, info.max, info.smallest_subnormal, info.smallest_normal])
        chosen = np.array([*sizes, *[-float(size) for size in sizes]]).astype(dtype.numpy)
    else:
        numbers = [*range(-3, 4), 7, 8, 15, 16, 31, 32, 63, 64, *dtype.limits]
        chosen = np.array([dtype.wrap(number) for number in numbers], dtype.numpy)
    return np.concatenate([chosen, scattered])


def lowered(op, args, target):
    return expand(op, tuple(args), args[-1].dtype, target) or apply(op, *args)


def assert_same(result, expected, label, signed_zeros=True):
    assert result.dtype == expected.dtype, label
    if result.dtype.kind not in "biu":
        result, expected = result.astype(np.float64), expected.astype(np.float64)
        if signed_zeros:
            zeros = expected == 0
            np.testing.assert_array_equal(np.signbit(result[zeros]), np.signbit(expected[zeros]), label)
    np.testing.assert_array_equal(result, expected, label)


@each_target
@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize("lanes", [1, 3, 16])
def test_operators_agree_with_numpy(target, dtype, lanes):
    ops = [op for op in NUMPY if dtype.kind in OPERATORS[op].kinds and not (op == "pow" and dtype.is_float)]
    arrays = [grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype))]
    results = mapped(lambda *xs: [lowered(op, xs[: OPERATORS[op].arity], target) for op in ops], arrays, target, lanes)
    for op, result in zip(ops, results, strict=True):
        assert_same(result, NUMPY[op](*arrays[: OPERATORS[op].arity]), op, op not in ("minimum", "maximum"))


@each_target
@pytest.mark.parametrize("dtype", FULL_TYPES[1:], ids=str)
def test_constant_operands_change_nothing(target, dtype):
    if dtype.is_float:
        cases = list(itertools.product(["minimum", "maximum", "mod"], [0, 2.5, -math.inf, math.nan]))
    else:
        cases = list(itertools.product(["floordiv", "mod", "shl", "shr", "pow"], [0, 1, 4, 7, 64, dtype.wrap(-3)]))
    values = awkward(dtype)
    results = mapped(lambda x: [lowered(op, (x, const(c, dtype)), target) for op, c in cases], [values], target, 4)
    for (op, number), result in zip(cases, results, strict=True):
        assert_same(result, NUMPY[op](values, np.full_like(values, number)), f"{op} {number}", op == "mod")


def exactly_cast(number, dtype):
    if dtype is BOOL:
        return number != 0
    if not dtype.is_float:
        if isinstance(number, int):
            return dtype.wrap(number)
        low, high = dtype.limits
        return low if math.isnan(number) else int(min(max(number, low), high))
    if number == 0 or not math.isfinite(number):
        return number
    info = ml_dtypes.finfo(dtype.numpy)
    length = abs(number).bit_length() if isinstance(number, int) else math.frexp(number)[1]
    unit = Fraction(2) ** (max(length - 1, info.minexp) - info.nmant)
    rounded = abs(round(Fraction(number) / unit) * unit)
    return math.copysign(math.inf if rounded > float(info.max) else rounded, number)


def near_ties(dtype):
    """Values at and just beside the midpoints of half types, which a second rounding would send the wrong way."""
    if dtype.is_half or dtype.size < 4:
        return np.array([], dtype.numpy)
    scales = [-134, -133, -130, -25, -24, -10, 4, 5, 119] if dtype.is_float else [0, 4, 17, 8 * dtype.size - 14]
    ties = np.array([tie * 2**scale for tie in (1, 3, 257, 259, 511, 2049, 2051, 4095) for scale in scales])
    ties = np.concatenate([ties, -ties]).astype(dtype.numpy)
    if dtype.is_float:
        return np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    return np.concatenate([ties, ties - 1, ties + 1])


@each_target
@pytest.mark.parametrize("source", DTYPES.values(), ids=str)
@pytest.mark.parametrize("lanes", [1, 3, 16])
def test_casts_round_once_and_saturate(target, source, lanes):
    values = np.concatenate([awkward(source), near_ties(source)])
    numbers = values.astype(np.float64 if source.is_float else np.int64).tolist()
    results = mapped(lambda x: [cast(x, dtype) for dtype in DTYPES.values()], [values], target, lanes)
    for dtype, result in zip(DTYPES.values(), results, strict=True):
        assert_same(result, np.array([exactly_cast(number, dtype) for number in numbers], dtype.numpy), str(dtype))


@each_target
@pytest.mark.parametrize("half", [FLOAT16, BFLOAT16], ids=str)
def test_every_half_value_converts(target, half):
    halves = np.arange(1 << 16, dtype=np.uint16).view(half.numpy)
    assert_same(mapped(lambda x: [cast(x, FLOAT32)], [halves], target, 8)[0], halves.astype(np.float32), "widened")
    heads = np.arange(0, 1 << 32, 1 << 12, dtype=np.uint32)
    singles = np.concatenate([heads, heads + 1, heads - 1]).view(np.float32)
    assert_same(mapped(lambda x: [cast(x, half)], [singles], target, 8)[0], singles.astype(half.numpy), "narrowed")


@each_target
def test_any_byte_but_zero_is_true(target):
    flags = np.arange(256, dtype=np.uint8)
    (negated,) = mapped(lambda x: [apply("not", x)], [flags.view(bool)], target, 16)
    np.testing.assert_array_equal(negated.view(np.uint8), flags == 0)


@each_target
def test_only_fma_fuses(target):
    x = np.float32([1 + 2**-12])
    fused, apart = mapped(
        lambda a, c: [apply("fma", a, a, c), apply("add", apply("mul", a, a), c)], [x, -(x * x)], target, 4
    )
    assert (fused[0], apart[0]) == (2**-24 if target.has_fma else 0, 0)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("lanes", [1, 3, 4])
def test_nothing_calls_a_library(target, lanes):
    inexact = ["exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf"]
    inexact += ["exp2", "log2", "log10", "tan", "asin", "acos", "atan2", "erfc"]

    def everything(*xs):
        casts = [cast(x, dtype) for x in xs for dtype in DTYPES.values()]
        calls = [(op, x) for x in xs for op in NUMPY if x.dtype in FULL_TYPES and x.dtype.kind in OPERATORS[op].kinds]
        calls += [(op, x) for x in xs for op in inexact if x.dtype in (FLOAT32, FLOAT64)]
        return casts + [lowered(op, (x, apply("keep", x))[: OPERATORS[op].arity], target) for op, x in calls]

    plan, _ = mapping_plan(everything, list(DTYPES.values()), 2, lanes)
    text = machine_for(target).emit_assembly(parse(emit_module(plan, target)))
    called = set(re.findall(r"^\t(?:callq|bl)\t([^@\n]+)", text, re.MULTILINE))
    assert called
    assert called <= set(re.findall(r"^(\S+):", text, re.MULTILINE))


@each_target
@pytest.mark.parametrize("op", ["exp", "log", "erf", "sigmoid", "sin"])
def test_bits_do_not_depend_on_the_lanes(target, op):
    values = np.concatenate([awkward(FLOAT32), np.linspace(-9, 9, 500, dtype=np.float32)])
    scalar, *others = (mapped(lambda x: [lowered(op, (x,), target)], [values], target, n)[0] for n in (1, 3, 48))
    for other in others:
        assert_same(other, scalar, op)
