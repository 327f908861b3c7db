"""Makes an array of each large slice that a constant selects, so that layers of a stacked array share a kernel.

t[i, j] = exp(w[3, i, j])    becomes    t[i, j] = exp(w3[i, j]), where w3 starts 3 * stride elements into w
"""

from dataclasses import replace

from einkern.compiler.measures import elements
from einkern.ir import affine, build, traverse
from einkern.ir.nodes import Array, Const, Load, Node, Program, Slice

_SMALLEST = 1024  # elements; a kernel reads many smaller slices best from one address


def slice_arrays(program: Program) -> Program:
    def rule(node: Node, _: Node) -> Node | None:
        match node:
            case Load(Array(slot, dtype, (int(count), *shape), (stride, *strides), frozen), (Const(at), *rest)):
                start = affine.extent(affine.multiply(stride, int(at)))
                part = Slice(slot, dtype, tuple(shape), tuple(strides), frozen, start)
                if count > 1 and 0 <= at < count and elements(part) >= _SMALLEST:
                    return build.load(part, rest, node.guarded)
        return None

    return replace(program, results=traverse.rewrite(program.results, rule))
