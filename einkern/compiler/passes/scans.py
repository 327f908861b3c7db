"""Gives each scan a loop of its own."""

from einkern.compiler.passes import local_pass
from einkern.ir import build, traverse
from einkern.ir.dtypes import BOOL
from einkern.ir.nodes import Load, LoopCounter, Node, Scan, Stage, State, Tensor, While


@local_pass
def separate_scans(node: Node) -> Node | None:
    """Renames the step and states of every scan, since two scans may share a body (one may be derived from the
    other), and makes every next state a stage, so that all are computed before any state is overwritten."""
    if not isinstance(node, Scan):
        return None
    step = LoopCounter(node.step.name, node.step.bounds)
    states = tuple(State(state.dtype, state.shape) for state in node.states)
    renamed: dict[Node, Node] = {node.step: step, **dict(zip(node.states, states, strict=True))}
    stops = isinstance(node, While) and not node.emitted  # or else every step has a record to leave
    if stops and not states[-1].shape:
        renamed[Load(node.states[-1], (), False)] = build.TRUE
    updated = [tensor if isinstance(tensor, Stage) else build.copy_of(tensor) for tensor in node.updated]
    roots: list[Tensor] = [*updated, *node.emitted]
    body = traverse.rewrite(roots, lambda _, original: renamed.get(original))
    scan = (While if stops else Scan)(step, node.length, states, node.initial, body[: len(states)], body[len(states) :])
    return _with_flag(scan) if isinstance(scan, While) else scan


def _with_flag(loop: While) -> While:
    """With one more state: a single bool that says whether to go on."""

    def anywhere(running: Tensor) -> Stage:
        axes = build.fresh_axes(running.shape)
        return Stage((), axes, "maximum" if axes else None, build.load(running, axes))

    states, initial, updated = loop.states, loop.initial, loop.updated
    return While(
        loop.step,
        loop.length,
        (*states, State(BOOL, ())),
        (*initial, anywhere(initial[-1])),
        (*updated, anywhere(updated[-1])),
        (),
    )
