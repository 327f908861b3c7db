"""Splits a long reduction in two: partial results for chunks of it, then their total.

That one rewrite runs a reduction with few outputs in parallel, and keeps the operands of a long contraction in
cache. Chunks follow from shapes alone, so the result is the same on any number of threads.
"""

from einkern.compiler import costs
from einkern.compiler.measures import elements, has_reuse, is_static, is_total, length, nominal_stride, volume
from einkern.compiler.passes import rewritten
from einkern.ir import affine, build, ranges, traverse
from einkern.ir.nodes import Axis, Expr, Extent, Node, Program, Ragged, Stage, Tensor
from einkern.ir.traverse import guard_loads

_TALLEST_STRIP, _STRIP_WIDTH = 1024, 32


def split_long_reductions(program: Program) -> Program:
    spread = _spread_out(program)

    def rule(node: Node, original: Node) -> Node | None:
        if not (isinstance(node, Stage) and node.over):
            return None
        return (
            _split_ranges(node) if any(axis.is_ragged for axis in node.over) else _split_stage(node, original in spread)
        )

    return rewritten(program, rule)


def _spread_out(program: Program) -> set[Tensor]:
    """The tensors that something much larger depends on, as a normalisation does on its sums."""
    spread: set[Tensor] = set()
    for stage in reversed(traverse.tensors(*program.results)):
        if isinstance(stage, Stage):
            for load in traverse.loads(stage.body):
                if volume(stage.axes + stage.over) > 8 * elements(load.tensor) or stage in spread:
                    spread.add(load.tensor)
    return spread


def _split_ranges(stage: Stage) -> Stage | None:
    """Cuts the outermost axis of the reduction into a fixed number of parts, whatever its length turns out to be."""
    outputs, span = volume(stage.axes), volume(stage.over)
    rows = volume(frozenset(stage.axes).intersection(*(each.rows for each in ranges.unwrap(stage.body)[0])))
    if outputs * span < 4 * costs.TASK_POINTS or rows >= costs.ENOUGH_OUTPUTS or span < costs.LONG_CONTRACTION:
        return None
    return with_outermost_cut(stage, costs.ENOUGH_OUTPUTS)


def with_outermost_cut(stage: Stage, count: int) -> Stage:
    """The first axis that it combines, in `count` parts whose results a second stage combines."""
    which, step, _, body = in_parts(stage.over[0], count, stage.body)
    partial = stage.with_loops((which, *stage.axes), (step, *stage.over[1:]), body)
    return Stage(stage.axes, (which,), stage.combiner, build.load(partial, partial.axes))


def in_parts(cut: Axis, count: int, body: Expr) -> tuple[Axis, Axis, Expr, Expr]:
    """An axis for the part and a ragged one within it; then `cut`, and `body`, in terms of those."""
    spans, term = ranges.unwrap(body)
    whole = next(
        (span for span in spans if span.axis is cut), ranges.Range(cut, affine.index(0), affine.index(cut.extent))
    )
    size = affine.floordiv(affine.add(whole.steps, count - 1), count)
    which = Axis(f"{cut.name}0", count)
    step = Axis(f"{cut.name}1", Ragged.about(cut.name, max(length(cut) // count, 2)))
    first = affine.multiply(which, size)
    part = ranges.Range(step, affine.add(whole.start, first), build.clamp(affine.subtract(whole.steps, first), 0, size))
    moves = {cut: affine.add(first, step)}
    others = [span.substituted(moves) for span in spans if span is not whole]
    return which, step, moves[cut], ranges.within([part, *others], traverse.substitute(term, moves))


def _split_stage(stage: Stage, is_spread: bool) -> Stage | None:
    outputs, span = volume(stage.axes), volume(stage.over)
    largest = max(traverse.loads(stage.body), key=lambda load: elements(load.tensor), default=None)
    task = costs.TASK_POINTS // (2 if largest and largest.dtype.size == 8 else 1)  # a vector holds half as many
    if outputs * span < 4 * task:
        return None
    stride = {axis: nominal_stride(largest, axis) if largest else 0 for axis in (*stage.axes, *stage.over)}
    over = sorted(stage.over, key=lambda axis: -stride[axis])
    # The outputs that lie, in memory, between one step of the reduction and the next.
    nearest = min((stride[axis] for axis in over if stride[axis]), default=0)
    between = volume(axis for axis in stage.axes if 0 < stride[axis] < nearest)
    if has_reuse(stage.body, (*stage.axes, *stage.over)) and outputs >= costs.ENOUGH_OUTPUTS:
        chunk = costs.CONTRACTION_CHUNK if span > costs.LONG_CONTRACTION else span
    elif outputs // between >= costs.ENOUGH_OUTPUTS:
        # Cut where it jumps over other outputs, it goes through memory in order, as its neighbours probably do.
        farthest = max(stride[axis] for axis in stage.axes)
        run = volume(axis for axis in over if stride[axis] < farthest)
        return in_chunks(stage, over, run) if costs.LONG_RUN <= run < span else None
    elif is_spread and span <= _TALLEST_STRIP and outputs >= costs.ENOUGH_OUTPUTS * _STRIP_WIDTH:
        chunk = span  # a strip of whole columns stays in cache for its readers
    else:
        chunk = max(task // between, costs.FEWEST_CHUNK_ROWS)
    return in_chunks(stage, over, chunk) if span >= 4 * chunk else None


def in_chunks(stage: Stage, over: list[Axis], chunk: int, tail_apart: bool = False) -> Stage:
    """With `tail_apart`, what a static extent leaves over is a reduction of its own, and no chunk has a test."""
    assert stage.combiner is not None
    at = next(n for n in range(len(over)) if volume(over[n + 1 :]) <= chunk)
    outside, cut, within = over[:at], over[at], over[at + 1 :]
    size = max(chunk // volume(within), 1)
    size = _near_divisor(length(cut), size) if is_static(cut) else size
    count = affine.quotient(cut.extent, size)
    rest = affine.extent(affine.mod(affine.index(cut.extent), size))
    tail_apart = (tail_apart and is_static(cut)) or has_reuse(stage.body, stage.axes + stage.over)
    overruns = rest != 0 and not tail_apart and is_total(stage.body)
    if overruns:
        # A short last chunk, rather than a tail apart, lets the readers of the same rows share these tasks.
        count, rest = affine.pieces(cut.extent, size), 0
    nothing = build.identity(stage.combiner, stage.dtype)

    def total(chunks: Extent, start: Extent, width: Extent) -> Stage:
        which, step = Axis(cut.name, chunks), Axis(cut.name, width)
        position = affine.combine([(which, size * (chunks != 1)), (step, int(width != 1)), (start, 1)])
        body = traverse.substitute(stage.body, {cut: position})
        if overruns:
            body = build.where(build.inside([position], [cut.extent]), guard_loads(body), nothing)
        leading, reduced = ((*outside, which), (step, *within))
        leading, reduced = (tuple(axis for axis in group if length(axis) > 1) for group in (leading, reduced))
        if not leading or not reduced:
            return stage.with_loops(stage.axes, (*leading, *reduced), body)
        partial = stage.with_loops((*leading, *stage.axes), reduced, body)
        return Stage(stage.axes, leading, stage.combiner, build.load(partial, partial.axes))

    if rest == 0:
        return total(count, 0, size)
    totals = (total(count, 0, size), total(1, affine.product(count, size), rest))
    parts = [build.load(part, part.axes) if part.over else part.body for part in totals]
    return build.elementwise(stage.axes, build.apply(stage.combiner, *parts))


def _near_divisor(extent: int, wanted: int) -> int:
    """A chunk size near `wanted` that divides `extent`, if there is one."""
    wanted = min(wanted, extent)
    near = (size for distance in range(wanted // 2 + 1) for size in (wanted + distance, wanted - distance))
    return next((size for size in near if extent % size == 0), wanted)
