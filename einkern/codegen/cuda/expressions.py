"""Expressions as C. An int64 is spelled as an `int` wherever its bounds show that it fits."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from einkern.ir import affine, traverse
from einkern.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType
from einkern.ir.gpu import Exchange, Parameter, Tf32
from einkern.ir.loops import Buffer, Fetch
from einkern.ir.nodes import Affine, Apply, Const, Expr
from einkern.ir.operators import COMPARISONS

TYPES = {
    "bool": "bool",
    "uint8": "unsigned char",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
}

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_LIBRARY = {"abs": "fabs", "round": "rint", "floordiv": "floor_div", "mod": "floor_mod"}
_HALVES = {FLOAT16: "half", BFLOAT16: "bfloat16"}
_LONGEST_TEXT = 72  # a longer one gets a name, which also keeps the C compiler's recursion shallow


class Text(NamedTuple):
    code: str
    dtype: DType  # of the C expression: int32 for an int64 that fits
    is_atom: bool = True
    binds_like_and: bool = False  # or more tightly

    @property
    def atom(self) -> str:
        return self.code if self.is_atom else f"({self.code})"


def storage_type(node: Expr) -> DType:
    return INT32 if node.dtype is INT64 and _fits(*node.bounds) else node.dtype


class Speller:
    def __init__(self, define: Callable[[Text], str]) -> None:
        """`define` writes the declaration of a constant, and returns its name."""
        self.define = define
        self.named: dict[Expr, Text] = {}  # the variables in scope, and the constants that depend on nothing else
        self.scalars: set[Buffer] = set()  # arrays of one element, which are declared as plain variables

    def spell(self, *roots: Expr) -> list[Text]:
        order = traverse.postorder(roots, lambda node: () if node in self.named else node.operands)
        texts = {node: self.named[node] for node in order if node in self.named}
        order = [node for node in order if node not in texts]
        uses = Counter([*roots, *(operand for node in order for operand in node.operands)])
        for node in order:
            text = self._node(node, [texts[operand] for operand in node.operands])
            is_long = len(text.code) > _LONGEST_TEXT and node not in roots
            is_plain = not node.operands or (isinstance(node, Fetch) and node.buffer.space == "scratch")
            # A shuffle must not end up in a branch of `?:`, and an unsigned quotient must not spread its type.
            if is_long or (uses[node] > 1 and not is_plain) or isinstance(node, Exchange) or _is_plain_division(node):
                text = Text(self.define(text), text.dtype)
                if not node.reads:
                    self.named[node] = text
            texts[node] = text
        return [texts[root] for root in roots]

    def element(self, buffer: Buffer, offset: Text) -> str:
        return buffer.name if buffer in self.scalars else f"{buffer.name}[{offset.code}]"

    def _node(self, node: Expr, args: Sequence[Text]) -> Text:
        match node:
            case Const():
                return _constant(node.value, storage_type(node))
            case Parameter():
                return Text(node.name, node.dtype)
            case Affine():
                return _sum(node, args)
            case Fetch(buffer, _, mask):
                element = self.element(buffer, args[0])
                if mask is None:
                    return Text(element, node.dtype)
                return Text(f"{args[1].atom} ? {element} : {_constant(0, node.dtype).code}", node.dtype, False)
            case Tf32():
                return _call("wmma::__float_to_tf32", args, FLOAT32)
            case Exchange(_, distance):
                value = args[0] if node.dtype.size >= 4 else _convert(args[0], INT32)
                return _convert(Text(f"__shfl_xor_sync(0xffffffff, {value.code}, {distance})", value.dtype), node.dtype)
        assert isinstance(node, Apply)
        if node.op == "keep":
            return args[0]
        if node.op == "cast":
            return _cast(args[0], storage_type(node))
        if node.op == "bitcast":
            return _bitcast(_convert(args[0], node.args[0].dtype), node.dtype)
        if node.op == "where":
            chosen, otherwise = _alike(args[1:])
            return Text(f"{args[0].atom} ? {chosen.atom} : {otherwise.atom}", chosen.dtype, False)
        if node.op in COMPARISONS:
            return Text(f"{args[0].atom} {_SIGNS[node.op]} {args[1].atom}", BOOL, False, binds_like_and=True)
        if node.dtype is BOOL:
            return _logic(node.op, args)
        return _float(node.op, args) if node.dtype.is_float else _integer(node, args)


def _fits(low: int, high: int) -> bool:
    return INT32.limits[0] < low and high <= INT32.limits[1]


def _constant(value: float, dtype: DType) -> Text:
    if dtype is BOOL:
        return Text("true" if value else "false", BOOL)
    if dtype.is_half:
        return _cast(_constant(value, FLOAT32), dtype)
    if dtype.is_float:
        if math.isfinite(value):
            code = f"{np.float32(value)!s}f" if dtype is FLOAT32 else repr(float(value))
            return Text(code, dtype, not code.startswith("-"))
        code = "not_a_number()" if math.isnan(value) else "infinity()" if value > 0 else "-infinity()"
        return _convert(Text(code, FLOAT32, not code.startswith("-")), dtype)
    if dtype.size < 4:
        return Text(f"({TYPES[dtype.name]}){value}", dtype)
    suffix = "ll" if dtype is INT64 else ""
    if value == dtype.limits[0]:
        return Text(f"{value + 1}{suffix} - 1", dtype, False)
    return Text(f"{value}{suffix}", dtype, value >= 0)


def _convert(text: Text, dtype: DType) -> Text:
    return text if text.dtype is dtype else Text(f"({TYPES[dtype.name]}){text.atom}", dtype)


def _alike(args: Sequence[Text], at_least: DType | None = None) -> list[Text]:
    widest = max([*(arg.dtype for arg in args), *filter(None, [at_least])], key=lambda dtype: dtype.size)
    return [_convert(arg, widest) for arg in args]


def _call(function: str, args: Sequence[Text], dtype: DType) -> Text:
    return Text(f"{function}({', '.join(arg.code for arg in args)})", dtype)


def _cast(value: Text, dtype: DType) -> Text:
    if value.dtype.is_half:
        value = _call(f"__{_HALVES[value.dtype]}2float", [value], FLOAT32)
    if dtype is BOOL:
        return Text(f"{value.atom} != 0", BOOL, False)
    if dtype.is_half:
        source = value if value.dtype is FLOAT64 else _convert(value, FLOAT32)
        return _call(f"__{TYPES[source.dtype.name]}2{_HALVES[dtype]}", [source], dtype)
    if value.dtype.is_float and not dtype.is_float:
        return _call("saturate", [value, *(_constant(limit, dtype) for limit in dtype.limits)], dtype)
    return _convert(value, dtype)


def _bitcast(value: Text, dtype: DType) -> Text:
    source, result = (_HALVES.get(each) or TYPES[each.name].replace(" ", "") for each in (value.dtype, dtype))
    return _call(f"__{source}_as_{result}", [value], dtype)


def _logic(op: str, args: Sequence[Text]) -> Text:
    if op == "not":
        return Text(f"!{args[0].atom}", BOOL)
    sign = {"and": "&&", "minimum": "&&", "or": "||", "maximum": "||", "xor": "!="}[op]
    left, right = (arg.code if sign == "&&" and arg.binds_like_and else arg.atom for arg in args)
    return Text(f"{left} {sign} {right}", BOOL, False, binds_like_and=sign == "&&")


def _float(op: str, args: Sequence[Text]) -> Text:
    dtype = args[0].dtype
    if op in _SIGNS:
        return Text(f"{args[0].atom} {_SIGNS[op]} {args[1].atom}", dtype, False)
    if op == "neg":
        return Text(f"-{args[0].atom}", dtype, False)
    return _call(_LIBRARY.get(op, op) + ("f" if dtype is FLOAT32 else ""), args, dtype)


def _is_plain_division(node: Expr) -> bool:
    division = affine.as_division(node)
    return division is not None and division[1].bounds[0] >= 0


def _integer(node: Apply, given: Sequence[Text]) -> Text:
    op, args = node.op, _alike(given, storage_type(node))
    dtype = args[0].dtype
    if _is_plain_division(node):
        sign, suffix = "/" if op == "floordiv" else "%", "u" if dtype is INT32 else "ull"
        return Text(f"{args[0].atom} {sign} {node.args[1].bounds[0]}{suffix}", storage_type(node), False)
    if op == "neg":
        op, args = "sub", [_constant(0, dtype), *args]
    if op == "not":
        return Text(f"({TYPES[dtype.name]})~{args[0].atom}", dtype)
    cannot_overflow = node.bounds != node.dtype.limits
    if op in ("and", "or", "xor") or (op in _SIGNS and cannot_overflow):
        promoted = INT32 if dtype.size < 4 else dtype
        return _convert(Text(f"{args[0].atom} {_SIGNS[op]} {args[1].atom}", promoted, False), dtype)
    return _call(f"{'wrapping' if op in ('add', 'sub', 'mul', 'abs', 'pow') else 'integer'}_{op}", args, dtype)


def _sum(node: Affine, args: Sequence[Text]) -> Text:
    """In the narrowest type in which no partial sum can overflow."""
    sizes = [abs(factor) * max(*map(abs, term.bounds), 1) for term, factor in node.terms]
    reach = sum(sizes) + abs(node.offset)
    wraps = reach > INT64.limits[1]
    dtype = INT32 if _fits(0, reach) else INT64
    suffix = "ull" if wraps else "ll" if dtype is INT64 else ""
    parts = []
    for arg, (_, factor) in zip(args, node.terms, strict=True):
        term = f"(unsigned long long){arg.atom}" if wraps else _convert(arg, dtype).atom
        parts.append((factor, term if abs(factor) == 1 else f"{term} * {abs(factor)}{suffix}"))
    parts.sort(key=lambda part: -abs(part[0]))
    parts += [(node.offset, f"{abs(node.offset)}{suffix}")] if node.offset else []
    code = " ".join(f"{'-' if factor < 0 else '+'} {term}" for factor, term in parts).removeprefix("+ ")
    return Text(f"(long long)({code})", INT64) if wraps else Text(code, dtype, False)
