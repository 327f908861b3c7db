"""The gradient of a loss, found with the loss itself.

A backward pass that cannot store a large reduction has to compute it again. But if the op gives one number, its
gradient is that for a cotangent of 1, scaled. The forward pass can then find it while it has the reduction at hand.
"""

from collections.abc import Sequence

from einkern.ir import build, traverse
from einkern.ir.dtypes import FLOAT32
from einkern.ir.nodes import Apply, Const, Load, Node, Scatter, Stage, Tensor, Within


def in_two_steps(gradients: Sequence[Tensor], cotangent: Tensor) -> tuple[list[Tensor], list[Tensor]] | None:
    """The gradients for a cotangent of 1, and the true ones in terms of those. None if they are not proportional."""
    wide = [_unrounded(gradient) for gradient in gradients]
    if not _are_linear(wide, cotangent):
        return None
    one = build.elementwise((), build.const(1, cotangent.dtype))
    units = list(traverse.rewrite(wide, lambda node, _: one if node is cotangent else None))

    def scaled(unit: Tensor, like: Tensor) -> Tensor:
        axes = build.fresh_axes(unit.shape)
        element, zero = build.load(unit, axes), build.const(0, unit.dtype)
        product = build.apply("mul", element, build.cast(build.load(cotangent, ()), unit.dtype))
        # What a `where` has cut off stays zero, even if the cotangent is not finite.
        return build.elementwise(
            axes, build.cast(build.where(build.apply("eq", element, zero), zero, product), like.dtype)
        )

    return units, list(map(scaled, units, gradients))


def _unrounded(gradient: Tensor) -> Tensor:
    """A half type could lose what a large cotangent is there to keep."""
    match gradient:
        case Stage(axes, (), None, Apply("cast", (value,), dtype)) if dtype.is_half:
            return build.elementwise(axes, build.cast(value, FLOAT32))
    return gradient


def _are_linear(roots: Sequence[Tensor], source: Tensor) -> bool:
    """A rule of the user's own may not be. Tests for zero and for NaN come out alike at any scale."""
    linear: set[Node] = {source}

    def is_linear_or_zero(node: Node) -> bool:
        return node in linear or (isinstance(node, Const) and node.value == 0)

    def follows(node: Node) -> bool:
        match node:
            case Apply("add" | "sub" | "neg" | "keep" | "cast", args) | Apply("where", (_, *args)):
                return node.dtype.is_float and not node.dtype.is_half and all(map(is_linear_or_zero, args))
            case Apply("mul", (left, right)):
                return not (left in linear and right in linear)
            case Apply("div", (_, divisor)):
                return divisor not in linear
            case Stage(combiner=None | "add") | Load() | Within():
                return True
            case Scatter(combiner="add" | "set"):
                return is_linear_or_zero(node.initial) and is_linear_or_zero(node.body)
        return False

    for node in traverse.nodes(*roots):
        if linear.isdisjoint(node.children) or _is_scale_free(node):
            continue
        if not follows(node):
            return False
        linear.add(node)
    return linear.issuperset(roots)


def _is_scale_free(node: Node) -> bool:
    if not (isinstance(node, Apply) and node.op in ("eq", "ne")):
        return False
    value, other = node.args
    return value is other or (isinstance(other, Const) and other.value == 0)
