"""Conversions between element types. Each rounds once, to the nearest even, and calls no library."""

from einkern.codegen.cpu.function import Function
from einkern.codegen.cpu.values import Value, element_of
from einkern.ir.dtypes import BFLOAT16, BOOL, FLOAT32, FLOAT64, INT64, DType


def cast(f: Function, value: Value, source: DType, result: DType) -> Value:
    if source is result:
        return value
    if value.lanes.bit_count() > 1:  # LLVM 22 aborts on some casts of an odd length, as <3 x i64> to bytes on NEON
        padded = [min(lane, value.lanes - 1) for lane in range(1 << value.lanes.bit_length())]
        return f.shuffle([cast(f, f.shuffle([value], padded), source, result)], range(value.lanes))
    if source.is_half:
        widen = _from_bfloat16 if source is BFLOAT16 else _from_float16
        return cast(f, widen(f, value), FLOAT32, result)
    if result.is_half:
        narrow = _to_bfloat16 if result is BFLOAT16 else _to_float16
        return narrow(f, _to_odd_float32(f, value, source))
    if result is BOOL:
        return f.compare("une" if source.is_float else "ne", value, 0)
    if source.is_float and result.is_float:
        return f.convert("fpext" if result is FLOAT64 else "fptrunc", value, element_of(result))
    if source.is_float:
        return _saturate(f, value, source, result)
    signed = source.limits[0] < 0
    if result.is_float:
        return f.convert("sitofp" if signed else "uitofp", value, element_of(result))
    widens = source is BOOL or result.size > source.size
    return f.convert("trunc" if not widens else "sext" if signed else "zext", value, element_of(result))


def _saturate(f: Function, value: Value, source: DType, result: DType) -> Value:
    """Not `llvm.fptosi.sat`, which sends NaN to 0 and which x86 takes one lane at a time."""
    low, high = result.limits
    value = f.select(f.compare("ogt", value, low), value, low)
    if result.size < source.size:  # then the float holds `high` exactly
        value = f.select(f.compare("olt", value, high), value, high)
        return f.convert("trunc", f.convert("fptosi", value, "i32"), element_of(result))
    return f.select(f.compare("oge", value, high + 1), high, f.convert("fptosi", value, element_of(result)))


def _to_odd_float32(f: Function, value: Value, source: DType) -> Value:
    """Rounds an inexact value to the neighbour with an odd last bit, so that rounding it again is harmless."""
    if source is FLOAT32 or source.size <= 2:
        return cast(f, value, source, FLOAT32)
    if source is INT64:
        is_exact = f.compare("ult", f.binary("add", value, 1 << 53), 1 << 54)
        value = f.select(is_exact, value, _stick(f, value, 11))
    bits = f.convert("bitcast", cast(f, value, source, FLOAT64), "i64")
    # Two bits more than float16 has, yet few enough for float32's subnormals to hold what bfloat16 can tell apart.
    return f.convert("fptrunc", f.convert("bitcast", _stick(f, bits, 40), "double"), "float")


def _stick(f: Function, bits: Value, count: int) -> Value:
    """Clears the lowest `count` bits, and sets the next if any of them was set."""
    low = (1 << count) - 1
    carry = f.binary("add", f.binary("and", bits, low), low)
    return f.binary("and", f.binary("or", bits, carry), ~low)


def _from_bfloat16(f: Function, bits: Value) -> Value:
    return f.convert("bitcast", f.binary("shl", f.convert("zext", bits, "i32"), 16), "float")


def _to_bfloat16(f: Function, value: Value) -> Value:
    rounded = _round_off(f, f.convert("bitcast", value, "i32"), 16)
    return f.convert("trunc", f.select(f.compare("uno", value, value), 0x7FC0, rounded), "i16")


def _from_float16(f: Function, bits: Value) -> Value:
    if f.target.has_half_casts:
        return f.convert("fpext", f.convert("bitcast", bits, "half"), "float")
    wide = f.convert("sext", bits, "i32")
    magnitude = f.binary("and", wide, 0x7FFF)
    moved = f.binary("shl", magnitude, 13)
    normal = f.binary("add", moved, (127 - 15) << 23)
    subnormal = f.convert("bitcast", f.binary("fmul", f.convert("sitofp", magnitude, "float"), 2.0**-24), "i32")
    result = f.select(f.compare("slt", magnitude, 0x0400), subnormal, normal)
    result = f.select(f.compare("sge", magnitude, 0x7C00), f.binary("or", moved, 0x7F800000), result)
    return f.convert("bitcast", f.binary("or", result, f.binary("and", wide, -1 << 31)), "float")


def _to_float16(f: Function, value: Value) -> Value:
    if f.target.has_half_casts:
        return f.convert("bitcast", f.convert("fptrunc", value, "half"), "i16")
    size = f.intrinsic("fabs", value)
    rebiased = f.binary("sub", f.convert("bitcast", size, "i32"), (127 - 15) << 23)
    normal = f.intrinsic("smin", _round_off(f, rebiased, 13), 0x7C00)
    # The last bit of a float32 in [0.5, 1) is worth that of a subnormal float16, so this sum does the rounding.
    subnormal = f.convert("bitcast", f.binary("fadd", size, 0.5), "i32")
    result = f.select(f.compare("olt", size, 2.0**-14), subnormal, normal)
    result = f.select(f.compare("uno", value, value), 0x7E00, result)
    sign = f.binary("and", f.binary("lshr", f.convert("bitcast", value, "i32"), 16), 0x8000)
    return f.convert("trunc", f.binary("or", result, sign), "i16")


def _round_off(f: Function, bits: Value, count: int) -> Value:
    """`bits >> count`, rounded to the nearest even."""
    is_odd = f.binary("and", f.binary("lshr", bits, count), 1)
    return f.binary("lshr", f.binary("add", f.binary("add", bits, (1 << count - 1) - 1), is_odd), count)
