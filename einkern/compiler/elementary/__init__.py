"""Functions that no machine has an instruction for, as expressions of those that every machine has.

Each is within 4 ulp over the whole range, with or without FMA; `benchmarks/accuracy.py` measures them. They depend on
rounding exactly where they say, so no later pass may fuse or regroup their arithmetic.
"""

from collections.abc import Callable

from einkern.compiler.elementary import arcs, division, exponential, logarithm, power, trigonometric
from einkern.compiler.elementary.terms import Term
from einkern.ir.dtypes import DType
from einkern.ir.nodes import Const, Expr
from einkern.ir.target import Target

_OF_FLOATS: dict[str, Callable[..., Term]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sigmoid": exponential.sigmoid,
    "tanh": exponential.tanh,
    "erf": exponential.erf,
    "erfc": exponential.erfc,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": arcs.asin,
    "acos": arcs.acos,
    "atan2": arcs.atan2,
    "pow": power.float_power,
    "floordiv": division.floordiv,
    "mod": division.mod,
}


def expand(op: str, args: tuple[Expr, ...], dtype: DType, target: Target) -> Expr | None:
    """`op(*args)` in operators that the code generator has instructions for, or None if `op` is one of them."""
    if dtype.is_float and op in _OF_FLOATS:
        return _OF_FLOATS[op](*[Term(arg, target) for arg in args]).expr
    if op == "pow" and isinstance(args[1], Const) and args[1].value >= 0:
        return power.repeated_product(Term(args[0], target), int(args[1].value)).expr
    return None
