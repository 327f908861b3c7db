"""Turns what a trace recorded into the IR that leaves it."""

import math
from collections.abc import Sequence
from typing import TypeVar

from einkern.autodiff.calls import Output
from einkern.ir import barriers, build, scans, traverse
from einkern.ir.dtypes import FLOAT32
from einkern.ir.nodes import Affine, Apply, Const, Expr, Load, Node, Scan, Stage, Tensor

N = TypeVar("N", bound=Node)


def finish(results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """`results` with exact bounds, cheap powers, and nothing that was there only for gradients."""
    scanned = False

    def rule(node: Node, original: Node) -> Node | None:
        nonlocal scanned
        match node, original:
            case Output(call, position), _:
                is_kept = call.keeping and call.keeping.is_needed
                return barriers.kept(call.outputs[position]) if is_kept else call.outputs[position]
            case Load(barriers.Kept()), _:
                pass
            case Load(Stage(axes, (), None, body), subscripts), Load(Output()) if _same_point(axes, subscripts):
                units = {axis: at for axis, at in zip(axes, subscripts, strict=True) if axis is not at}
                return traverse.substitute(body, units)
            case Apply("pow", (base, Const(exponent)), dtype), _ if dtype.is_float:
                return _constant_power(base, exponent)
            case Scan(), _:
                scanned = True
        return _refolded(node, original)

    finished = traverse.rewrite(results, rule)
    return scans.drop_unused_results(finished) if scanned else finished


def refold(roots: Sequence[N]) -> tuple[N, ...]:
    """`roots` folded again, now that the extents of their indices are known."""
    return traverse.rewrite(roots, _refolded)


def tighten(node: Node) -> None:
    """Works out the bounds of `node` again. Interning would otherwise keep those from before an extent was known."""
    if isinstance(node, Affine | Apply) and not node.dtype.is_float:
        node.__post_init__()


def _refolded(node: Node, original: Node) -> Node:
    if (isinstance(node, Affine | Apply) and not node.dtype.is_float) or (isinstance(node, Load) and node.guarded):
        tighten(node)
        return traverse.with_children(node, node.children)
    return node


def _same_point(axes: Sequence[Expr], subscripts: Sequence[Expr]) -> bool:
    pairs = zip(axes, subscripts, strict=True)
    return all(axis is subscript or axis.bounds == subscript.bounds == (0, 0) for axis, subscript in pairs)


def _constant_power(base: Expr, exponent: float) -> Expr | None:
    """Products and roots that are within 4 ulp of the power, and agree with it at zeros and infinities."""

    def number(value: float) -> Expr:
        return build.const(value, base.dtype)

    def times(left: Expr, right: Expr) -> Expr:
        return build.apply("mul", left, right)

    def over(left: Expr, right: Expr) -> Expr:
        return build.apply("div", left, right)

    one = number(1)
    if float(exponent).is_integer():
        square, inverse = times(base, base), over(one, base)
        powers = {0: one, 1: base, 2: square, 3: times(square, base), 4: times(square, square)}
        return {**powers, -1: inverse, -2: times(inverse, inverse)}.get(int(exponent))
    if exponent == 0.5:  # as in NumPy and PyTorch, where it gives NaN at -inf
        return build.apply("sqrt", base)

    size = build.apply("abs", base)
    ordinary = build.apply("lt", number(-math.inf), base), build.apply("ne", base, number(0))
    root = build.apply("sqrt", build.where(build.all_of(ordinary), base, size))
    fourth = build.apply("sqrt", root)
    limit = 1e30 if base.dtype is FLOAT32 else 1e300  # beyond any fourth root but those of 0 and inf
    finite = build.apply("minimum", build.apply("maximum", fourth, number(1 / limit)), number(limit))
    return {
        0.25: fourth,
        0.75: times(root, fourth),
        1.25: times(size, fourth),
        1.5: times(size, root),
        2.5: times(times(size, root), size),
        -0.25: over(one, fourth),
        -0.5: over(one, root),
        -0.75: over(finite, size),
        -1.5: over(over(one, root), size),
        -1.75: over(over(finite, size), size),
    }.get(exponent)
