"""Gives each scan a loop of its own."""

from einkern.compiler.passes import local_pass
from einkern.ir import build, traverse
from einkern.ir.nodes import LoopCounter, Node, Scan, Stage, State, Tensor


@local_pass
def separate_scans(node: Node) -> Node | None:
    """Renames the step and states of every scan, since two scans may share a body (one may be derived from the
    other), and makes every next state a stage, so that all are computed before any state is overwritten."""
    if not isinstance(node, Scan):
        return None
    step = LoopCounter(node.step.name, node.step.bounds)
    states = tuple(State(state.dtype, state.shape) for state in node.states)
    renamed: dict[Node, Node] = {node.step: step, **dict(zip(node.states, states, strict=True))}
    updated = [tensor if isinstance(tensor, Stage) else build.copy_of(tensor) for tensor in node.updated]
    roots: list[Tensor] = [*updated, *node.emitted]
    body = traverse.rewrite(roots, lambda _, original: renamed.get(original))
    return Scan(step, node.length, states, node.initial, body[: len(states)], body[len(states) :])
