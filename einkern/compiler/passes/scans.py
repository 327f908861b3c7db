"""Gives each scan a loop of its own, and records no more of its steps than are read."""

import math
from collections import defaultdict

from einkern.compiler.passes import local_pass, needs, nodes_of, rewritten
from einkern.ir import affine, build, traverse
from einkern.ir.dtypes import BOOL
from einkern.ir.nodes import Expr, Load, LoopCounter, Node, Program, Sampled, Scan, Scanned, Stage, State, Tensor, While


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


@needs(Scan)
def sample_records(program: Program) -> Program:
    """A record that is read only at the multiples of some number keeps only those steps."""
    periods: dict[Node, int] = defaultdict(int)
    for node in (None, *nodes_of(program)):
        for child in node.children if node else program.results:
            if isinstance(child, Scanned) and not child.is_final:
                period = _common_factor(node.subscripts[0]) if isinstance(node, Load) else 1
                periods[child] = math.gcd(periods[child], period)

    def rule(node: Node, original: Node) -> Node | None:
        if not (isinstance(node, Load) and isinstance(original, Load) and isinstance(record := node.tensor, Scanned)):
            return None
        if (period := periods[original.tensor]) < 2 or period >= affine.greatest(record.scan.length):
            return None
        rows = affine.pieces(affine.add(record.scan.length, period - 1), period)
        first, *others = node.subscripts
        terms, offset = affine.terms(first)
        row = affine.combine([(term, factor // period) for term, factor in terms], offset // period)
        load = build.load(Sampled(record.scan, record.position, period, rows), (row, *others))
        return traverse.zero_outside(build.inside(node.subscripts, record.shape), load) if node.guarded else load

    return rewritten(program, rule)


def _with_flag(loop: While) -> While:
    """With one more state: a single bool that says whether to go on."""

    def anywhere(running: Tensor) -> Stage:
        axes = build.fresh_axes(running.shape)
        return Stage((), axes, "maximum", build.load(running, axes))

    states, initial, updated = loop.states, loop.initial, loop.updated
    return While(
        loop.step,
        loop.length,
        (*states, State(BOOL, ())),
        (*initial, anywhere(initial[-1])),
        (*updated, anywhere(updated[-1])),
        (),
    )


def _common_factor(subscript: Expr) -> int:
    terms, offset = affine.terms(subscript)
    return math.gcd(offset, *(factor for _, factor in terms)) if affine.cannot_overflow(subscript) else 1
