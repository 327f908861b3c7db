"""Makes an array of each large slice that a constant selects, so that layers of a stacked array share a kernel.

t[i, j] = exp(w[3, i, j])    becomes    t[i, j] = exp(w3[i, j]), where w3 starts 3 * stride elements into w
"""

from einkern.compiler.measures import elements
from einkern.compiler.passes import local_pass
from einkern.ir import affine, build
from einkern.ir.nodes import Array, Const, Load, Node, Slice

_SMALLEST = 1024  # elements; a kernel reads many smaller slices best from one address


@local_pass
def slice_arrays(node: Node) -> Node | None:
    match node:
        case Load(Array(slot, dtype, (int(count), *shape), (stride, *strides), frozen), (Const(at), *rest)):
            start = affine.extent(affine.multiply(stride, int(at)))
            part = Slice(slot, dtype, tuple(shape), tuple(strides), frozen, start)
            if count > 1 and 0 <= at < count and elements(part) >= _SMALLEST:
                return build.load(part, rest, node.guarded)
    return None
