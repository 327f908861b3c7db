"""Which nodes lie inside a scan's loop, and which of its results anyone needs."""

from collections import defaultdict
from collections.abc import Sequence

from einkern.ir import traverse
from einkern.ir.nodes import LoopCounter, Node, Scan, Scanned, State, Tensor, While

_NONE: frozenset[Node] = frozenset()


def loop_variables(*roots: Node) -> dict[Node, frozenset[Node]]:
    """For every node under `roots`, leaves first, the states and steps that are free in it."""
    free: dict[Node, frozenset[Node]] = {}
    for node in traverse.nodes(*roots):
        found = frozenset((node,)) if isinstance(node, State | LoopCounter) else _NONE
        for child in node.children:
            if not free[child] <= found:
                found = found | free[child]
        free[node] = found.difference(node.variables) if isinstance(node, Scan) else found
    return free


def drop_unused_results(roots: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Removes from each scan the states and emitted tensors that `roots` do not depend on."""
    roots = _merge_twins(roots)
    sources: dict[Node, tuple[Tensor, ...]] = {}

    def needs(node: Node) -> Sequence[Node]:
        if not isinstance(node, Scanned):
            return sources.get(node, node.children)
        scan = node.scan
        sources.update(zip(scan.states, zip(scan.initial, scan.updated, strict=True), strict=True))
        return [(*scan.states, *scan.emitted)[node.position], *(scan.states[-1:] if isinstance(scan, While) else ())]

    start: Sequence[Node] = roots
    live = set(traverse.postorder(start, needs))
    kept: dict[Scan, list[int]] = {}

    def prune(node: Node, original: Node) -> Node | None:
        if isinstance(node, Scan) and isinstance(original, Scan):
            count = len(node.states)
            states = [k for k, state in enumerate(node.states) if state in live]
            emitted = [k for k in range(len(node.emitted)) if Scanned(original, count + k) in live]
            kept[original] = states + [count + k for k in emitted]
            return node
        if isinstance(node, Scanned) and isinstance(original, Scanned) and original in live:
            positions = kept[original.scan]
            return Scanned(_only(node.scan, positions), positions.index(node.position))
        return None

    return traverse.rewrite(roots, prune)


def _merge_twins(roots: Sequence[Tensor]) -> Sequence[Tensor]:
    """Scans that differ only in what they emit become one."""
    order, twins = traverse.nodes(*roots), defaultdict[Scan, list[Tensor]](list)
    bare = {node: node.emitting(()) for node in order if isinstance(node, Scan)}
    for scan, loop in bare.items():
        twins[loop] += [tensor for tensor in scan.emitted if tensor not in twins[loop]]
    instead: dict[Node, Node] = {}
    for node in order if len(twins) < len(bare) else ():
        if isinstance(node, Scanned):
            merged = node.scan.emitting(twins[bare[node.scan]])
            tensor = (*node.scan.states, *node.scan.emitted)[node.position]
            instead[node] = Scanned(
                merged, node.position if node.is_final else len(merged.states) + merged.emitted.index(tensor)
            )
    return traverse.rewrite(roots, lambda *_: None, instead) if instead else roots


def _only(scan: Scan, positions: Sequence[int]) -> Scan:
    count = len(scan.states)
    states = [position for position in positions if position < count]
    return type(scan)(
        scan.step,
        scan.length,
        tuple(scan.states[k] for k in states),
        tuple(scan.initial[k] for k in states),
        tuple(scan.updated[k] for k in states),
        tuple(scan.emitted[position - count] for position in positions[len(states) :]),
    )
