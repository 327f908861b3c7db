"""Subscripts that must be in bounds and divisors that must not be zero: proved, refused, or checked on each run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from einkern.errors import BoundsError, DivisionError, EinkernError, TraceError
from einkern.ir import affine, build, contents, formulas, ranges, scans, traverse
from einkern.ir.dtypes import INT64
from einkern.ir.nodes import Axis, Const, Expr, Extent, LoopCounter, Node, Stage, Tensor, in_order
from einkern.language import context, extents
from einkern.language.finishing import refold
from einkern.language.ranges import Scope, spans_of
from einkern.language.sites import Site, here
from einkern.language.value import Value

PASSED = INT64.limits[0]
_UNKNOWN = 918273645  # a number that no message has by itself
_ENUMERABLE = 1 << 22  # points that take about as long to try as a kernel takes to compile


@dataclass(frozen=True)
class Check:
    """A 0-d int64 that the op computes beside its results: `PASSED`, or the number that was at fault."""

    tensor: Tensor
    site: Site
    kind: type[EinkernError]
    explain: Callable[[int], str]

    def verify(self, value: int) -> None:
        if value != PASSED:
            raise self.site.error(self.kind, self.explain(value))

    @property
    def summary(self) -> str:
        """The message, for one that is written before the run: it lacks the number at fault."""
        return self.explain(_UNKNOWN).replace(str(_UNKNOWN), "?")

    def moved_to(self, tensor: Tensor) -> "Check":
        return replace(self, tensor=tensor)


@dataclass(frozen=True)
class Requirement:
    """`holds` must be true at every point of `domain`. It waits here, as extents may be settled later."""

    holds: Expr
    witness: Expr  # the int64 to report where it is not
    domain: frozenset[Axis]
    site: Site
    kind: type[EinkernError]
    explain: Callable[[int], str]
    scope: Scope
    running: Expr  # it counts only where this holds

    @property
    def needs_data(self) -> bool:
        return self.holds.reads or self.running.reads or any(axis.is_ragged for axis in self.domain)

    def for_every(self, counter: LoopCounter, time: Axis) -> "Requirement":
        """The same with `time`, which joins the domain, in place of a scan's `counter`."""
        holds, witness = (traverse.replace(expr, {counter: time}) for expr in (self.holds, self.witness))
        return replace(self, holds=holds, witness=witness, domain=self.domain | {time})


def require_inside(subscript: Value, size: Extent, where: str, writes: bool = False) -> bool:
    """`subscript` must lie on the axis of this `size` that `where` names.

    Says whether it is safe to use even if the check fails, as one is that goes steadily along a range.
    """
    expr = build.cast(subscript.expr, INT64)
    gathers = expr.reads or ranges.is_ragged(expr)
    indices = in_order(subscript.free)
    spelled = None if gathers else expr

    def explain(found: int) -> str:
        shown = PASSED if found == PASSED + 1 else found  # the two share a code
        if spelled is None:
            return f"the subscript {shown} is outside {where}, of size {size}"
        remedy = 'mode="drop" to skip such writes' if writes else ".padded(fill)[...] to read beyond the edge"
        culprit = f", with {extents.show_indices(indices)}," if indices else ""
        return (
            f"the subscript {repr(spelled).splitlines()[-1]}{culprit} reaches {shown}, outside {where}, "
            f"of size {size}. Use {remedy}, or a shorter ek.index(name, extent)"
        )

    if expr.reads and contents.lies_within(expr, size):
        return False
    is_read = all(axis.settled and axis.extent != 0 for axis in (*subscript.free, *subscript.axes))
    is_safe = is_read and _confine(subscript, expr, size, explain)
    if not is_safe:
        _require(build.inside([expr], [size]), expr, subscript, BoundsError, explain)
    return is_safe


def _confine(subscript: Value, expr: Expr, size: Extent, explain: Callable[[int], str]) -> bool:
    """Tries `expr` at the ends of its ranges, and empties a range that fails there, however long it is.

    If `expr` goes steadily along its last range, that is all the check that it needs.
    """
    holds, witness, free, is_safe = build.inside([expr], [size]), expr, subscript.free, False
    while ragged := [axis for axis in in_order((witness if holds is build.FALSE else holds).axes) if axis.is_ragged]:
        index = subscript.trace.ranges[ragged[-1]]
        pace = ranges.pace(expr, index.axis) if witness is expr else 0
        is_limited = index.span(subscript.trace.scope).valid is not build.TRUE
        if not pace and (is_limited or any(ranges.is_ragged(load.tensor) for load in traverse.loads(holds))):
            break
        if pace:
            index.expect_within(formulas.typical(size) / pace)
        if 0 < pace <= 1:  # the first step that is outside, unless it starts there
            first = traverse.substitute(expr, {index.axis: affine.index(0)})
            witness = build.where(build.inside([first], [size]), build.clamp(expr, -1, size), expr)
        (holds, witness), free = index.at_ends(holds, witness), free - index.axis.axes
        if index.limit(holds):
            shown = build.apply("keep", witness)  # no plain sum, which `_outcome` would take for a sure failure
            _require(holds, shown, subscript.like(expr, free=free), BoundsError, explain)
            is_safe |= bool(pace)
    return is_safe


def require_nonzero(divisor: Expr, quotient: Value) -> None:
    holds = build.apply("ne", divisor, build.const(0, divisor.dtype))
    _require(holds, affine.index(0), quotient, DivisionError, lambda _: "integer division or remainder by zero")


def require_whole_power(base: Expr, exponent: Expr, power: Value) -> None:
    """Python would make a float of `2 ** -k`, but a type cannot wait for the run."""
    is_unit = build.apply("eq", build.apply("abs", base), build.const(1, base.dtype))
    holds = build.apply("le", build.const(0, exponent.dtype), exponent)
    holds = build.apply("or", holds, is_unit) if isinstance(base, Const) else holds
    message = "an integer to the power {} is no integer; make the base a float, as in 2.0 ** k"
    _require(holds, build.cast(exponent, INT64), power, TraceError, message.format)


def decide(requirements: Iterable[Requirement]) -> list[Check]:
    """Raises for a requirement that certainly fails, and gives checks for those that only a run can decide."""
    checks: dict[Tensor, Check] = {}
    for requirement in requirements:
        if any(not axis.settled or axis.extent == 0 for axis in requirement.domain):
            continue  # nothing is read: a value with an index of unknown extent cannot reach a result
        holds, witness = requirement.holds, requirement.witness
        if not holds.reads:
            holds, witness = refold([holds, witness])
        if holds is build.TRUE or requirement.running is build.FALSE:
            continue
        where = requirement.scope, requirement.running
        holds = build.apply("or", holds, build.apply("not", requirement.running))
        for span in reversed(spans_of(requirement.domain, where)):
            if span.axis not in holds.axes | witness.axes:
                holds = build.apply("or", holds, build.apply("eq", span.steps, affine.index(0)))
        fault = build.where(holds, affine.index(PASSED), build.apply("maximum", witness, affine.index(PASSED + 1)))
        spans = spans_of(fault.axes, where)
        tensor = ranges.reduction((), in_order(ranges.with_rows(fault.axes, spans)), "maximum", fault, spans)
        check = Check(tensor, requirement.site, requirement.kind, requirement.explain)
        if (outcome := _outcome(tensor, witness)) is None:
            checks.setdefault(tensor, check)
        else:
            check.verify(outcome)
    return list(checks.values())


def passed_so_far() -> Expr:
    """Whether everything that has been required up to here holds."""
    trace = context.current()
    outcomes = (
        build.load(check.tensor, ()) for check in within(trace.scope, trace.checks + decide(trace.requirements))
    )
    return build.all_of(build.apply("eq", outcome, affine.index(PASSED)) for outcome in outcomes)


def within(scope: Sequence[frozenset[Node]], checks: Sequence[Check]) -> list[Check]:
    """Those of `checks` that need no loop but the scans in `scope`.

    A gradient rule runs both inside the loop of a scan's gradient and outside it. Its checks count outside.
    """
    free, known = scans.loop_variables(*(check.tensor for check in checks)), frozenset[Node]().union(*scope)
    return [check for check in checks if free[check.tensor] <= known]


def _require(holds: Expr, witness: Expr, user: Value, kind: type[EinkernError], explain: Callable[[int], str]) -> None:
    if holds is not build.TRUE:
        trace, running = user.trace, user.trace.is_running
        domain = user.free.union(user.axes, running.axes)
        trace.requirements.append(Requirement(holds, witness, domain, here(), kind, explain, trace.scope, running))


def _outcome(check: Stage, witness: Expr) -> int | None:
    """The value of `check`, if it can be had without running the op."""
    points = affine.product(*(axis.extent for axis in check.over))
    if check.body.reads or not isinstance(points, int):
        return None
    if traverse.symbols(check.body):
        return None
    if witness.axes and all(isinstance(term, Axis) for term, _ in affine.terms(witness)[0]):
        low, high = witness.bounds  # exact for a plain sum of indices, so one of them is outside
        return max(low, PASSED + 1) if low < 0 else high
    if points > _ENUMERABLE:
        return None
    from einkern.ir.interpreter import interpret

    return int(interpret([check], {})[0])
