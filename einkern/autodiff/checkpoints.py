"""The second run of a checkpoint: a copy of its IR, which starts from behind a gate."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from einkern.autodiff.calls import Call, Checkpoint, Output
from einkern.ir import barriers, ranges, traverse
from einkern.ir.nodes import Array, LoopCounter, Node, Scan, State, Tensor


def recomputed(
    call: Call, results: Sequence[Tensor], gate: Tensor, sources: Container[Node]
) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
    """Copies of some `results` of `call`, and the stand-in that they read for each tensor from outside."""
    checkpoint = call.rule
    assert isinstance(checkpoint, Checkpoint)
    closure = set(call.outputs[checkpoint.results :])

    def is_outside(node: Node) -> bool:
        if isinstance(node, Output) and checkpoint.is_after(node.call):
            return not ranges.is_ragged(node)
        return node in closure or node in sources or isinstance(node, Array)

    start: Sequence[Node] = results
    order = traverse.postorder(start, lambda node: () if is_outside(node) else node.children)
    outside = [node for node in order if isinstance(node, Tensor) and is_outside(node)]
    # What comes of frozen arrays alone is computed once, at load.
    late: dict[Any, Any] = {t: barriers.behind(gate, t) for t in outside if not (isinstance(t, Array) and t.frozen)}
    copies = copied([node for node in order if not is_outside(node)], late)
    return [copies.get(result, result) for result in results], late


def copied(
    order: Sequence[Node], given: Mapping[Node, Node], adjust: Callable[[Node, Any], Any] = lambda _, new: new
) -> dict[Node, Any]:
    """Each node of `order`, leaves first, over the `given` replacements. Every scan gets variables of its own."""
    done: dict[Node, Any] = dict(given)
    for scan in order:
        if isinstance(scan, Scan):
            done |= fresh_variables(scan)
    for node in order:
        if node not in done:
            done[node] = adjust(node, rebuilt(node, done))
    return done


def fresh_variables(scan: Scan) -> dict[Node, Node]:
    states: dict[Node, Node] = {state: State(state.dtype, state.shape) for state in scan.states}
    return states | {scan.step: LoopCounter(scan.step.name, scan.step.bounds)}


def rebuilt(node: Node, done: Mapping[Node, Any]) -> Any:
    """`node` over what `done` has for its children, and for its variables if it is a scan."""
    children = tuple(done.get(child, child) for child in node.children)
    new = node if children == node.children else traverse.with_children(node, children)
    if not isinstance(new, Scan):
        return new
    step, *states = (done.get(variable, variable) for variable in new.variables)
    return type(new)(step, new.length, tuple(states), new.initial, new.updated, new.emitted)
