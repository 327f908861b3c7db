"""Code for a formula of `ir.formulas`. Python works one out exactly, and this code gives up where it would overflow."""

from collections.abc import Sequence
from typing import Any

from einkern.codegen.cpu.function import Function
from einkern.codegen.cpu.values import Value, constant
from einkern.ir.formulas import Formula

_PREDICATES = {"lt": "slt", "le": "sle", "eq": "eq", "ne": "ne"}


def evaluate(f: Function, formula: Formula, symbols: Sequence[Value], overflow: str) -> Value:
    """An i64, unless it jumps to the label `overflow`."""

    def checked(operation: str, left: Value, right: Value) -> Value:
        pair = f.call(f"llvm.s{operation}.with.overflow.i64", [left, right], "{ i64, i1 }")
        f.leave_unless(f.binary("xor", f.let(f"extractvalue {pair}, 1", "i1"), 1), overflow)
        return f.let(f"extractvalue {pair}, 0", "i64")

    def apply(op: str, first: Value, *rest: Value) -> Value:
        match op:
            case "mul":
                return checked("mul", first, *rest)
            case "floordiv" | "mod":
                return _floor_division(f, first, *rest)[op == "mod"]
            case "minimum" | "maximum":
                return f.intrinsic(f"s{op[:3]}", first, *rest)
            case "abs":
                return f.intrinsic("smax", first, checked("sub", _number(0), first))
            case "and" | "or":
                return f.binary(op, first, *rest)
            case "not":
                return apply("eq", first, _number(0))
            case "cast":
                return first
            case "where":
                return f.select(f.compare("ne", first, 0), *rest)
        return f.convert("zext", f.compare(_PREDICATES[op], first, *rest), "i64")

    steps: list[list[Any]] = [["number", formula]] if isinstance(formula, int) else formula
    values: list[Value] = []
    for op, *args in steps:
        if op == "symbol":
            values.append(symbols[args[0]])
        elif op in ("number", "sum"):
            if not -(1 << 63) <= args[0] < 1 << 63:
                f.leave_unless(constant(False, "i1"), overflow)
            total = _number(args[0])
            for step, factor in args[1:]:
                total = checked("add", total, checked("mul", values[step], _number(factor)))
            values.append(total)
        else:
            values.append(apply(op, *(values[step] for step in args)))
    return values[-1]


def _number(number: int) -> Value:
    return constant(number, "i64")


def _floor_division(f: Function, dividend: Value, divisor: Value) -> tuple[Value, Value]:
    """The quotient and the remainder, which are 0 for a divisor of 0."""
    is_zero = f.compare("eq", divisor, 0)
    dividend, divisor = f.select(is_zero, 0, dividend), f.select(is_zero, 1, divisor)
    quotient, rest = f.binary("sdiv", dividend, divisor), f.binary("srem", dividend, divisor)
    is_above = f.binary("and", f.compare("ne", rest, 0), f.compare("slt", f.binary("xor", rest, divisor), 0))
    floor = f.select(is_above, f.binary("sub", quotient, 1), quotient)
    return floor, f.select(is_above, f.binary("add", rest, divisor), rest)
