"""Wide accesses along a dynamic axis. A kernel gets a second version, for the sizes at which its rows are aligned.

There each such size `n` is written `4 * (n // 4)`, and the usual rules find the rest.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from einkern.compiler.gpu.accumulators import accesses_of
from einkern.compiler.gpu.memory import Memory
from einkern.compiler.nests import Nest
from einkern.ir import affine, build, traverse
from einkern.ir.gpu import VECTOR_BYTES
from einkern.ir.nodes import Axis, Expr, Extent, LoopCounter, Ragged, Symbol

_LONGEST_RUN = 8


class Aligned(NamedTuple):
    holds: Expr
    memory: Memory
    members: tuple[Nest, ...]


def aligned(members: Sequence[Nest], memory: Memory) -> Aligned | None:
    """None if no row has a dynamic length or stride."""
    sizes: list[Extent] = []
    run = 1
    for access in [access for nest in members for access in accesses_of(nest) if access.axes]:
        strides = memory.strides(access.tensor)
        rows = [size for size, stride in zip(access.tensor.shape, strides, strict=True) if stride == 1 and size != 1]
        steps = [stride for stride in strides if isinstance(stride, Symbol) and stride.bounds[0] < 0]
        if rows and (dynamic := [size for size in (*rows, *steps) if not isinstance(size, int)]):
            sizes += dynamic
            run = max(run, min(VECTOR_BYTES // access.dtype.size, _LONGEST_RUN))
    nodes = traverse.subexpressions(*(affine.index(size) for size in sizes if affine.common_factor(size) % run))
    if not (
        symbols := [node for node in nodes if isinstance(node, Symbol) and not isinstance(node, Ragged | LoopCounter)]
    ):
        return None
    memory = replace(memory, assumed={symbol: affine.multiply(affine.floordiv(symbol, run), run) for symbol in symbols})
    axes = dict.fromkeys(axis for nest in members for axis in (*nest.axes, *nest.over))
    new = {axis: Axis(axis.name, size) for axis in axes if (size := memory.assuming(axis.extent)) is not axis.extent}
    nests = [nest.mapping(lambda root: traverse.replace(root, memory.assumed)) for nest in members]
    holds = build.all_of(build.apply("eq", affine.mod(symbol, run), affine.index(0)) for symbol in symbols)
    return Aligned(holds, memory, tuple(nest.substituted(new, new) for nest in nests))
