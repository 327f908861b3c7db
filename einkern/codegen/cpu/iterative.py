"""Operators that take one step for each bit of an operand. They loop until the last lane is done."""

import math

from einkern.codegen.cpu.function import Function
from einkern.codegen.cpu.values import Value, constant


def integer_power(f: Function, base: Value, exponent: Value, signed: bool) -> Value:
    def square(product: Value, factor: Value, bits: Value) -> tuple[Value, list[Value]]:
        product = f.select(f.convert("trunc", bits, "i1"), f.binary("mul", product, factor), product)
        bits = f.binary("lshr", bits, 1)
        return f.compare("ne", bits, 0), [product, f.binary("mul", factor, factor), bits]

    one = constant(1, base.element, base.lanes)
    if not signed:
        return f.iterate(square, [one, base, exponent])[0]
    # A negative power truncates to 0 unless the base is 1 or -1, and then only its parity matters.
    is_negative = f.compare("slt", exponent, 0)
    is_unit = f.binary("or", f.compare("eq", base, 1), f.compare("eq", base, -1))
    first = f.select(is_negative, f.convert("zext", is_unit, base.element), one)
    return f.iterate(square, [first, base, f.select(is_negative, f.binary("and", exponent, 1), exponent)])[0]


def remainder(f: Function, dividend: Value, divisor: Value) -> Value:
    """C's `fmod` of floats that are not negative, by binary long division, in which every step is exact."""
    is_defined = f.binary("and", f.compare("olt", dividend, math.inf), f.compare("ogt", divisor, 0))
    dividend = f.select(is_defined, dividend, math.nan)

    def double(multiple: Value) -> tuple[Value, list[Value]]:
        doubled = f.binary("fadd", multiple, multiple)
        fits = f.compare("ole", doubled, dividend)
        return fits, [f.select(fits, doubled, multiple)]

    def subtract(rest: Value, multiple: Value) -> tuple[Value, list[Value]]:
        rest = f.select(f.compare("oge", rest, multiple), f.binary("fsub", rest, multiple), rest)
        more = f.compare("ogt", multiple, divisor)
        return more, [rest, f.select(more, f.binary("fmul", multiple, 0.5), multiple)]

    return f.iterate(subtract, [dividend, *f.iterate(double, [divisor])])[0]
