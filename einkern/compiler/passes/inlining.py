"""Fuses elementwise stages into their readers, unless that would repeat too much work.

A ragged stage has no size to store, so it always goes, and a ragged reduction becomes a loop within its reader.
"""

from collections.abc import Sequence

from einkern.compiler import costs, measures
from einkern.compiler.measures import elements, readers, total_instructions, volume
from einkern.compiler.passes import Distinct, rewritten
from einkern.compiler.passes.materialise import LONGEST_CHAIN
from einkern.ir import affine, build, ranges, traverse
from einkern.ir.barriers import Kept
from einkern.ir.nodes import Apply, Axis, Expr, Load, Node, Program, Reduce, Stage, Tensor
from einkern.ir.operators import OPERATORS
from einkern.ir.traverse import zero_outside

_SMALL = 1 << 16  # elements that may be stored whatever they are made from
_SHORTEST_ROW = 8  # that is worth a vector


def inline_stages(program: Program) -> Program:
    used_by = readers(program.results)
    reductions_read_once: set[Tensor] = set()
    bodies: dict[Node, Expr] = {}
    returned = {*program.results, *(load.tensor for load in map(measures.copied_by, program.results) if load)}

    def rule(node: Node, original: Node) -> Node | None:
        if isinstance(node, Stage) and isinstance(original, Stage):
            users = used_by[original]
            if ranges.is_ragged(node):
                bodies[original] = (
                    _as_loop(node) if node.over else node.body if len(users) == 1 else pin_rounding(node.body)
                )
            elif isinstance(node, Distinct | Kept):
                pass
            elif node.over:
                if len(users) == 1:
                    reductions_read_once.add(node)
            elif original in returned and len(users) > 1 and total_instructions(node.body):
                pass  # read from the output: computed again, it would need inputs that `out=` may have overwritten
            elif not _worth_storing(node, users, reductions_read_once) and not _is_magnified(node, original, users):
                bodies[original] = node.body if len(users) == 1 else pin_rounding(node.body)
        elif isinstance(node, Load) and isinstance(original, Load) and original.tensor in bodies:
            assert isinstance(node.tensor, Stage)
            if node.guarded and not measures.is_total(node.tensor.body) and not ranges.is_ragged(node.tensor):
                return None
            values = dict(zip(node.tensor.axes, node.subscripts, strict=True))
            body = traverse.substitute(bodies[original.tensor], values)
            return zero_outside(build.inside(node.subscripts, node.tensor.shape), body) if node.guarded else body
        return None

    return rewritten(program, rule)


def _as_loop(stage: Stage) -> Reduce:
    assert stage.combiner
    own: dict[Axis, Expr] = {axis: Axis(axis.name, axis.extent) for axis in stage.over}  # a reader may use the old ones
    loads, serial = traverse.loads(stage.body), measures.serial_axes(stage.body)

    def is_contiguous(axis: Axis) -> bool:
        along = [load for load in loads if axis in load.axes]
        is_steady = all(affine.coefficient(at, axis) is not None for load in along for at in load.subscripts)
        return bool(along) and is_steady and all(measures.nominal_stride(load, axis) == 1 for load in along)

    rows = [axis for axis in stage.over if axis not in serial and measures.length(axis) >= _SHORTEST_ROW]
    vector = max(filter(is_contiguous, rows), key=measures.length, default=None)
    over = tuple(axis for axis in own.values() if isinstance(axis, Axis))
    return Reduce(over, stage.combiner, traverse.substitute(stage.body, own), vector and over[stage.over.index(vector)])


def _worth_storing(stage: Stage, users: list[Node | None], reductions_read_once: set[Tensor]) -> bool:
    size = elements(stage)
    loads = traverse.loads(stage.body)
    streams = [load for load in loads if elements(load.tensor) >= size]
    gathers = [load for load in loads if any(subscript.reads for subscript in load.subscripts)]
    work = total_instructions(stage.body) + costs.GATHERING * len(gathers)
    nodes = traverse.subexpressions(stage.body)
    divisions = sum(affine.as_division(node) is not None for node in nodes)
    is_long = max(work, len(nodes), OPERATORS["mod"].cost * divisions) > LONGEST_CHAIN // 2
    if is_long and (streams or size <= _SMALL or len(users) > 1 or divisions):
        return True
    if work == 0:
        return False
    if any(load.tensor in reductions_read_once and elements(load.tensor) == size for load in streams):
        # The reduction has to be stored anyway, and this stage can be stored in its place.
        reader = users[0]
        return len(users) > 1 or not isinstance(reader, Stage) or bool(reader.over) or elements(reader) != size
    if (
        divisions
        and streams
        and any(isinstance(u, Stage) and measures.has_reuse(u.body, u.axes + u.over) for u in users)
    ):
        return True  # inlined, it would cut up the axes of a contraction, which has to pack it anyway
    if len(users) == 1 or (size > _SMALL and all(2 * elements(load.tensor) < size for load in loads)):
        return False
    return work + costs.EXTRA_STREAM * max(len(streams) - 1, 0) >= costs.STORING


def _is_magnified(stage: Stage, original: Stage, users: list[Node | None]) -> bool:
    """Whether a costly stage is read through a `//` that repeats its elements, which packing would not undo."""
    if total_instructions(stage.body) < costs.STORING or not traverse.loads(stage.body):
        return False

    def always_computed(node: Expr) -> Sequence[Expr]:
        return () if isinstance(node, Apply) and node.op == "where" and not node.args[0].reads else node.operands

    nodes = traverse.postorder(
        [root for user in users if user for root in measures.expressions_of(user)], always_computed
    )
    return any(
        volume(node.axes) >= 2 * elements(stage) and any(map(affine.as_division, traverse.subexpressions(node)))
        for node in nodes
        if isinstance(node, Load) and node.tensor is original
    )


def pin_rounding(body: Expr) -> Expr:
    """A product with several uses must not become part of a fused multiply-add at one of them."""
    is_product = isinstance(body, Apply) and body.op in ("mul", "div", "neg") and body.dtype.is_float
    return build.apply("keep", body) if is_product else body
