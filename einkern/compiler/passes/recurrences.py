"""Finds the scans in which each element runs on its own along a contiguous row, as in a `cumsum` along the last axis.

A step of such a scan would take one element from every line. As a `Recurrence`, it takes a few rows from end to end.
"""

from collections import Counter

from einkern.compiler.measures import elements, is_total, known, nominal_stride, total_instructions, whole_of
from einkern.compiler.passes import needs, nodes_of, rewritten
from einkern.ir import build, scans, traverse
from einkern.ir.nodes import Axis, Carry, Expr, Load, Node, Program, Recurrence, Scan, Scanned, Stage, Tensor

_SHORTEST, _DEAREST = 16, 100  # steps, and instructions in a step


@needs(Scan)
def find_recurrences(program: Program) -> Program:
    uses = Counter(node.scan for node in nodes_of(program) if isinstance(node, Scanned))

    def rule(node: Node, original: Node) -> Node | None:
        if (
            not (isinstance(node, Scanned) and isinstance(original, Scanned))
            or node.is_final
            or uses[original.scan] > 1
        ):
            return None
        found = _as_recurrence(node.scan, node.scan.emitted[node.position - len(node.scan.states)])
        return found and build.elementwise((found.along, *found.axes), build.load(found, (*found.axes, found.along)))

    return rewritten(program, rule)


def _as_recurrence(scan: Scan, emitted: Tensor) -> Recurrence | None:
    if len(scan.states) != 1 or emitted.shape != scan.states[0].shape or known(scan.length) < _SHORTEST:
        return None
    state, along, free = scan.states[0], Axis("step", scan.length), scans.loop_variables(scan)
    axes = build.fresh_axes(state.shape)
    elements_of: dict[Tensor, Expr] = {state: Carry(state.dtype)}

    def inlined(node: Expr, _: Expr) -> Expr | None:
        source = whole_of(node, axes)
        return along if node is scan.step else elements_of.get(source) if source else None

    for tensor in traverse.tensors(emitted, *scan.updated):
        is_inside = not free[tensor].isdisjoint(scan.variables)
        if is_inside and isinstance(tensor, Stage) and not tensor.over and tensor.shape == state.shape:
            body = traverse.substitute(tensor.body, dict(zip(tensor.axes, axes, strict=True)))
            elements_of[tensor] = traverse.transform(body, inlined)
    roots = [elements_of.get(tensor) or build.load(tensor, axes) for tensor in (emitted, *scan.updated)]
    loads = traverse.loads(*roots)
    if any(not free[load.tensor].isdisjoint(scan.variables) or _depends_on_carry(load) for load in loads):
        return None
    largest = max((load for load in loads if along in load.axes), key=lambda load: elements(load.tensor), default=None)
    if not largest or nominal_stride(largest, along) != 1 or sum(map(total_instructions, roots)) > _DEAREST:
        return None
    initial = build.load(scan.initial[0], axes)
    return Recurrence(axes, along, roots[0], initial, roots[1]) if all(map(is_total, roots)) else None


def _depends_on_carry(load: Load) -> bool:
    return any(isinstance(node, Carry) for node in traverse.subexpressions(load))
