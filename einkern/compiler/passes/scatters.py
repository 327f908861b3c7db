"""Keeps long scatters from drifting.

A sum restarts its accumulators every so many terms. A scatter cannot, as it does not know how many terms each place
has had, so it adds in float64 and rounds once:

    t = scatter(n < 1000) [ids[n]] += v[n]    becomes    wide = scatter(n < 1000) [ids[n]] += float64(v[n])
                                                         t[i] = float32(wide[i])
"""

import math

from einkern.compiler.measures import LONGEST_CONTRACTION, is_static
from einkern.compiler.passes import local_pass
from einkern.ir import affine, build, traverse
from einkern.ir.dtypes import FLOAT32, FLOAT64
from einkern.ir.interpreter import interpret
from einkern.ir.nodes import Load, Node, Scatter, Symbol

_COUNTABLE = 1 << 17  # points that take a few milliseconds to try


@local_pass
def widen_long_scatters(node: Node) -> Node | None:
    if not isinstance(node, Scatter) or node.dtype is not FLOAT32 or _most_terms(node) <= LONGEST_CONTRACTION:
        return None
    wide = Scatter(node.shape, node.over, node.subscripts, build.cast(node.body, FLOAT64))
    axes = build.fresh_axes(node.shape)
    return build.elementwise(axes, build.cast(build.load(wide, axes), FLOAT32))


def _most_terms(scatter: Scatter) -> int:
    """The most that one place can get, at any size. Given the place and `r`, the subscript `p + r` decides `p`."""
    extents = {axis: affine.greatest(axis.extent) for axis in scatter.over}
    free = list(extents)
    for subscript in sorted(scatter.subscripts, key=lambda subscript: len(subscript.axes)):
        if linear := [axis for axis in free if affine.coefficient(subscript, axis)]:
            pivot = max(linear, key=extents.__getitem__)
            free = [axis for axis in free if axis not in subscript.axes]
            extents[pivot] = 1
    most = math.prod(extents.values())
    return min(most, _counted(scatter) or most) if most > LONGEST_CONTRACTION else most


def _counted(scatter: Scatter) -> int | None:
    """The same by trying every point, if there are few and only indices decide the places, as in a reflection."""
    places = [(at, size) for at, size in zip(scatter.subscripts, scatter.shape, strict=True) if at not in scatter.over]
    subscripts, shape = tuple(at for at, _ in places), tuple(size for _, size in places)
    over = tuple(
        axis for axis in scatter.over if axis not in scatter.subscripts or any(axis in s.axes for s in subscripts)
    )
    points = max(math.prod(map(affine.greatest, sizes)) for sizes in (shape, [axis.extent for axis in over]))
    if points > _COUNTABLE or any(isinstance(node, Load | Symbol) for node in traverse.subexpressions(*subscripts)):
        return None
    if not (is_static(*over) and all(isinstance(size, int) for size in shape)):
        return None
    return int(interpret([Scatter(shape, over, subscripts, affine.index(1))], {})[0].max(initial=0))
