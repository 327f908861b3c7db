"""A sort as a bitonic network: a scan in whose every step each element looks at one partner and keeps one of the two.

Every comparison puts the lesser first, so a partner beyond the end changes nothing, and no length needs padding.
"""

import math

from einkern.compiler.passes import local_pass
from einkern.compiler.passes.sorts import as_stages
from einkern.ir import affine, build, ordering
from einkern.ir.dtypes import INT64
from einkern.ir.nodes import Axis, Expr, Load, LoopCounter, Node, Scan, Scanned, Sort, State


@local_pass
def sort_by_network(node: Node) -> Node | None:
    if not isinstance(node, Sort):
        return None
    if stages := as_stages(node, math.inf):
        return stages
    own, axes = node.along, (*node.axes, node.along)
    shape = tuple(axis.extent for axis in axes)
    keys, positions, run, gap = State(node.key.dtype, shape), State(INT64, shape), State(INT64, ()), State(INT64, ())
    # Runs double in length. Each is merged by a step against its mirror image, and then by steps of halving gaps.
    width, distance = Load(run, (), False), Load(gap, (), False)
    mirrors = build.apply("eq", affine.multiply(distance, 2), width)
    partner = build.apply("xor", own, build.where(mirrors, affine.add(width, -1), distance))

    def element(at: Expr) -> tuple[Expr, Expr]:
        return build.load(keys, (*node.axes, at), True), build.load(positions, (*node.axes, at), True)

    is_first = build.apply("lt", own, partner)
    is_wrong = build.apply("eq", is_first, ordering.precedes(element(partner), element(own)))
    swaps = build.apply("and", build.inside([partner], [own.extent]), is_wrong)
    updated = [
        build.elementwise(axes, build.where(swaps, *pair)) for pair in zip(element(partner), element(own), strict=True)
    ]
    is_last = build.apply("eq", distance, affine.index(1))
    for after_last, after_other in ((affine.multiply(width, 2), width), (width, affine.floordiv(distance, 2))):
        updated.append(build.elementwise((), build.where(is_last, after_last, after_other)))
    first = [build.elementwise(axes, node.key), build.elementwise(axes, own)]
    first += [build.elementwise((), affine.index(start)) for start in (2, 1)]
    levels = ordering.bit_length(build.larger(affine.extent(affine.add(own.extent, -1)), 0))
    steps = affine.quotient(affine.product(levels, affine.extent(affine.add(levels, 1))), 2)
    loop = Scan(LoopCounter("step"), steps, (keys, positions, run, gap), tuple(first), tuple(updated), ())
    rank = Axis("rank", node.count)
    return build.elementwise((*node.axes, rank), Load(Scanned(loop, 1), (*node.axes, rank), False))
