"""Compiled loops."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from einkern.autodiff import loops
from einkern.errors import ShapeError, TraceError
from einkern.ir import affine, build
from einkern.ir.dtypes import BOOL, INT64
from einkern.ir.nodes import (
    MAX_EXTENT,
    Axis,
    Expr,
    Extent,
    Load,
    LoopCounter,
    Scan,
    Scanned,
    Scatter,
    State,
    Tensor,
    While,
    in_order,
)
from einkern.language import checks, context, extents, limits, tree
from einkern.language.binding import element_at, free_indices, positional, reopen, stage
from einkern.language.creation import arange
from einkern.language.elementwise import where
from einkern.language.operands import lift, spread_over, subscripts_of
from einkern.language.promotion import common_type, converted
from einkern.language.ranges import require_no_range
from einkern.language.sites import error, relay
from einkern.language.tracing import without_own_indices
from einkern.language.value import Value


def scan(
    step: Callable[[Any, Any], Any], init: Any, xs: Any = None, reverse: bool = False, *, length: Any = None
) -> Any:
    """A loop over axis 0 of `xs`, in which `step(carry, x)` returns `(carry, y)`. Gives `(carry, ys)`.

    All of these may be nested. With `reverse` it runs from the end, and `ys[t]` still belongs to `xs[t]`.
    """
    context.current()
    if not callable(step):
        raise error(TraceError, f"scan takes a function first, as in ek.scan(step, init, xs), not {step!r}")
    return _loop(Scan, step, init, xs, reverse, length)


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, max_steps: Any = None) -> Any:
    """Applies `body` to the carry for as long as `cond` holds of it. Each value of a free index stops on its own.

    With `max_steps` it also stops there, and has a gradient.
    """
    trace = context.current()
    if not (callable(cond) and callable(body)):
        raise error(
            TraceError,
            f"while_loop takes two functions first, as in ek.while_loop(cond, body, init), not {cond!r} and {body!r}",
        )
    leaves, structure = tree.flatten(init)

    def goes_on(running: Value, carries: Sequence[Value]) -> Value:
        with trace.only_where(running):
            tests, shape = without_own_indices(partial(relay, cond, tree.unflatten(structure, carries)))
        if shape != tree.LEAF or tests[0].ndim or tests[0].element is not BOOL:
            kind = ShapeError if shape == tree.LEAF and tests[0].ndim else TraceError
            raise error(kind, f"the condition of a while_loop must give one bool, not {tree.unflatten(shape, tests)}")
        return converted(running & tests[0], BOOL)

    def step(carry: tuple[list[Value], Value], number: Value | None) -> Any:
        carries, running = carry
        with trace.only_where(running):
            outcome, shape = without_own_indices(partial(relay, body, tree.unflatten(structure, carries)))
        updates = _carries(tree.unflatten(shape, outcome), structure, "the body of a while_loop")
        pairs = [(_accommodate(old, new), new) for old, new in zip(carries, updates, strict=True)]
        kept = [new if _only_written(old, new, running) else where(running, new, old) for old, new in pairs]
        return (kept, goes_on(running if number is None else running & (number + 1 < max_steps), kept)), None

    carries = [lift(leaf) for leaf in leaves]
    first = goes_on(lift(True) if trace.running is None else trace.running, carries)
    first = first.like(build.apply("and", first.expr, checks.passed_so_far()))  # it might never end on made-up values
    numbers, length = None, MAX_EXTENT
    if max_steps is not None:
        extents.extent(max_steps, "max_steps")
        numbers, length = arange(max_steps), max_steps
    return tree.unflatten(structure, _loop(While, step, (carries, first), numbers, False, length)[0][0])


def _only_written(old: Value, new: Value, running: Value) -> bool:
    """Whether `new` is `old` after some indexed writes, all of which are dropped where the loop is not `running`."""
    expr = new.expr
    while (
        isinstance(expr, Load)
        and old.trace.masked.get(expr.tensor) is running.expr
        and isinstance(scatter := expr.tensor, Scatter)
    ):
        if not all(at is axis or axis.extent == 1 for at, axis in zip(expr.subscripts, scatter.axes, strict=True)):
            return False
        expr = scatter.initial
    return expr is old.expr and new.expr is not old.expr


def _loop(kind: type[Scan], step: Callable[[Any, Any], Any], init: Any, xs: Any, reverse: bool, length: Any) -> Any:
    trace = context.current()
    if len(trace.scope) == limits.MAX_SCAN_NESTING:
        raise limits.too_deep("scans", limits.MAX_SCAN_NESTING)
    leaves, carry_structure = tree.flatten(init)
    carries = [lift(leaf) for leaf in leaves]
    leaves, xs_structure = tree.flatten(xs)
    sequences = [lift(leaf) for leaf in leaves]
    steps = _length(sequences, length)
    counter = loops.counter(steps)

    def in_time(position: Expr) -> Expr:
        return affine.subtract(affine.add(steps, -1), position) if reverse else position

    # A carry may gain free indices or a type from the step, which is then traced again.
    outer_scope, requirements, earlier_checks = trace.scope, len(trace.requirements), len(trace.checks)
    while True:
        for carry in carries:
            require_no_range(carry, "the carry of a loop")
        indices = [in_order(carry.free) for carry in carries]
        states = [
            State(carry.expr.dtype, (*map(extents.known, axes), *carry.extents))
            for carry, axes in zip(carries, indices, strict=True)
        ]
        del trace.requirements[requirements:], trace.checks[earlier_checks:]
        trace.scope = (*outer_scope, frozenset((counter, *states)))
        try:
            current = [reopen(*parts) for parts in zip(states, indices, carries, strict=True)]
            rows = [_row(sequence, in_time(counter)) for sequence in sequences]
            arguments = tree.unflatten(carry_structure, current), tree.unflatten(xs_structure, rows)
            leaves, structure = without_own_indices(partial(relay, step, *arguments))
            updates, ys, ys_structure = _unpack(tree.unflatten(structure, leaves), carry_structure)
            scope = trace.scope
        finally:
            trace.scope = outer_scope
        widened_carries = [_accommodate(carry, update) for carry, update in zip(carries, updates, strict=True)]
        if all(new is old for new, old in zip(widened_carries, carries, strict=True)):
            break
        carries = widened_carries

    initial: list[Tensor] = [stage(carry, axes) for carry, axes in zip(carries, indices, strict=True)]
    updated: list[Tensor] = []
    for update, carry, axes in zip(updates, carries, indices, strict=True):
        expr = spread_over(carry.extents, converted(update, carry.element, carry.origin).expr, update)
        updated.append(stage(carry.like(expr), axes))
    for y in ys:
        require_no_range(y, "what a scan stacks")
    emitted = [stage(y, free_indices(y.free)) for y in ys]

    # What the steps check is carried out of the loop as the worst that any of them found.
    inner = checks.within(scope, _take_checks(trace, requirements, earlier_checks, counter, steps))
    for n, check in enumerate(inner):
        states.insert(n, State(INT64, ()))
        initial.insert(n, build.elementwise((), affine.index(checks.PASSED)))
        updated.insert(
            n, build.elementwise((), build.apply("maximum", build.load(states[n], ()), build.load(check.tensor, ())))
        )
        if kind is While:
            passed = build.apply("eq", build.load(updated[n], ()), affine.index(checks.PASSED))
            updated[-1] = build.elementwise(
                indices[-1], build.apply("and", build.load(updated[-1], indices[-1]), passed)
            )
    loop = loops.recording_scan(counter, steps, states, initial, updated, emitted, kind)
    trace.checks += [check.moved_to(build.copy_of(Scanned(loop, n))) for n, check in enumerate(inner)]

    finals = [reopen(Scanned(loop, len(inner) + n), indices[n], carry) for n, carry in enumerate(carries)]
    stacks = []
    for position, y in enumerate(ys, len(states)):
        time, *rest = positional((steps, *y.extents))
        expr = Load(Scanned(loop, position), (in_time(time), *in_order(y.free), *rest), False)
        stacks.append(y.like(expr, (steps, *y.extents)))
    return tree.unflatten(carry_structure, finals), tree.unflatten(ys_structure, stacks)


def _length(sequences: Sequence[Value], length: Any) -> Extent:
    if not all(sequence.ndim for sequence in sequences):
        raise error(ShapeError, "scan runs over axis 0 of xs, but one of them has no positional axis")
    lengths = [sequence.extents[0] for sequence in sequences]
    lengths += [] if length is None else [extents.extent(length, "the length of a scan")]
    if not (lengths and all(extents.agree(other, lengths[0]) for other in lengths)):
        raise error(ShapeError, f"scan needs one length, from axis 0 of every xs or from length=, but got {lengths}")
    return lengths[0]


def _row(sequence: Value, position: Expr) -> Value:
    expr = element_at(sequence, (position, *subscripts_of(sequence)[1:]), guarded=sequence.extents[0] == 0)
    return sequence.like(expr, sequence.extents[1:])


def _unpack(outcome: Any, carry_structure: Any) -> tuple[list[Value], list[Value], Any]:
    if not isinstance(outcome, tuple | list) or len(outcome) != 2:
        raise error(TraceError, f"the step of a scan must return (carry, y), not {outcome!r}")
    return _carries(outcome[0], carry_structure, "the step of a scan"), *tree.flatten(outcome[1])


def _carries(carry: Any, structure: Any, maker: str) -> list[Value]:
    if (updates := tree.leaves_like(structure, carry)) is None:
        given, expected = tree.describe(tree.flatten(carry)[1]), tree.describe(structure)
        raise error(ShapeError, f"{maker} returned the carry {given}, but was given {expected}")
    return updates


def _accommodate(carry: Value, update: Value) -> Value:
    """`carry`, or if it cannot hold `update`, the same elements with a type and free indices that can."""
    if not extents.all_agree(update.extents, carry.extents):
        raise update.site.error(ShapeError, f"a carry must keep its shape, but a step turned {carry} into {update}")
    element, origin = common_type([carry, update])
    if not carry.weak and (element is not carry.element or not (update.weak or update.element is element)):
        raise update.site.error(TraceError, f"a carry must keep its dtype, but a step turned {carry} into {update}")
    carry = converted(carry, element, origin)
    return carry if update.free <= carry.free else carry.like(carry.expr, free=carry.free | update.free)


def _take_checks(
    trace: context.Trace, requirements: int, earlier_checks: int, counter: LoopCounter, steps: Extent
) -> list[checks.Check]:
    """Removes from the trace what has been required of data since it had so many requirements and checks.

    What reads no data needs no loop. It stays, and is required at every value of the counter.
    """
    recent, time = trace.requirements[requirements:], Axis(counter.name, steps)
    on_data = [requirement for requirement in recent if requirement.needs_data]
    trace.requirements[requirements:] = [each.for_every(counter, time) for each in recent if not each.needs_data]
    for requirement in on_data:
        free_indices(requirement.domain)
    found = trace.checks[earlier_checks:] + checks.decide(on_data)
    del trace.checks[earlier_checks:]
    return found
