"""The running totals of a reduction: within a thread, then across a team of threads in a fixed order."""

import math
from collections.abc import Mapping, Sequence

from einkern.compiler.gpu.emitter import Emitter, at
from einkern.compiler.measures import ceil_div, known, length
from einkern.compiler.nests import Nest
from einkern.ir import affine, build, traverse
from einkern.ir.dtypes import FLOAT32, FLOAT64, DType
from einkern.ir.gpu import WARP, Barrier, Exchange
from einkern.ir.nodes import Apply, Axis, Combiner, Expr, Extent, Load, Ragged


class Accumulators:
    """One for each value of `local`. Over `steps` steps, each takes `terms` terms a step.

    A float32 sum is added to another and starts again after about `longest` terms, so that its error stays small.
    """

    def __init__(
        self,
        code: Emitter,
        combiner: Combiner,
        dtype: DType,
        local: Sequence[Axis],
        steps: Extent,
        terms: int,
        longest: int = 64,
    ) -> None:
        self.code, self.combiner, self.local = code, combiner, local
        self.identity = build.identity(combiner, dtype)
        is_blocked = combiner == "add" and dtype is FLOAT32
        # Nothing bounds how many partial sums a range has, so its total is wider.
        self.total = self.partial = self._fresh("total", FLOAT64 if is_blocked and isinstance(steps, Ragged) else dtype)
        self.period = period_of(steps, terms, longest) if is_blocked else 0
        if self.period:
            self.partial = self._fresh("partial", dtype)

    def take(self, term: Expr, across: Sequence[Axis] = ()) -> None:
        """Adds in `term` for each value of the unrolled axes `across`."""
        self.code.assign(self.partial, self._updated(term), (*across, *self.local))

    def end_step(self, step: Expr) -> None:
        if self.partial is not self.total:
            with self.code.when(ends_period(step, self.period)):
                self._add_partial()
                self.code.assign(self.partial, self.identity, self.local)

    def finish(self, team: int = 1, apart: int = 1) -> Load:
        """The totals over teams of `team` threads that lie `apart` in the block. Every member gets the same bits."""
        code, total = self.code, self.total
        if self.partial is not total:
            self._add_partial()
        distance = apart
        while distance < min(team * apart, WARP):
            with code.unrolled(*self.local):
                code.assign(total, self._combine(total, Exchange(code.lower(total), distance)))
            distance *= 2
        if distance < team * apart:
            self._combine_warps(Axis("part", team * apart // distance), distance, apart)
        return total

    def _updated(self, term: Expr) -> Expr:
        match term:
            case Apply("mul", factors) if self.combiner == "add" and term.dtype.is_float:
                return Apply("fma", (*factors, self.partial), term.dtype)
            case Apply("where", (test, chosen, otherwise)) if otherwise is self.identity:
                return Apply("where", (test, self._updated(chosen), self.partial), term.dtype)
        return self._combine(self.partial, term)

    def _combine_warps(self, part: Axis, span: int, apart: int) -> None:
        """Each run of `span` threads already agrees on `apart` totals, which are one `part` of their teams'."""
        code, total = self.code, self.total
        shape = [*map(length, self.local), ceil_div(length(code.thread), span), apart]
        parts = code.array("parts", total.dtype, shape, "shared")
        run, place = affine.floordiv(code.thread, span), affine.mod(code.thread, apart)
        with code.when(build.apply("lt", affine.mod(code.thread, span), affine.index(apart))):
            code.assign(parts[(*self.local, run, place)], total, self.local)
        code.add(Barrier())
        first = affine.multiply(affine.floordiv(run, length(part)), length(part))
        code.assign(total, self.identity, self.local)
        with code.loop(part):
            code.assign(total, self._combine(total, parts[(*self.local, affine.add(first, part), place)]), self.local)

    def _fresh(self, name: str, dtype: DType) -> Load:
        registers = self.code.registers(name, dtype, self.local)
        self.code.assign(registers, build.cast(self.identity, dtype), self.local)
        return registers

    def _add_partial(self) -> None:
        self.code.assign(self.total, self._combine(self.total, build.cast(self.partial, self.total.dtype)), self.local)

    def _combine(self, left: Expr, right: Expr) -> Expr:
        return Apply(self.combiner, (left, right), left.dtype)


def period_of(steps: Extent, terms: int, longest: int) -> int:
    """After how many steps a float32 sum starts again; 0 if it is too short for that."""
    period = max(longest // terms, math.isqrt(known(steps)), 1)
    return period if affine.greatest(steps) > 2 * period else 0


def ends_period(step: Expr, period: int) -> Expr:
    return build.apply("eq", affine.mod(step, period), affine.index(period - 1))


def target_of(nest: Nest) -> Load:
    return Load(nest.tensor, nest.subscripts, False)


def accesses_of(nest: Nest) -> list[Load]:
    return [target_of(nest), *nest.loads]


def finished(nest: Nest, total: Expr | None, values: Mapping[Axis, Expr]) -> Expr:
    """What `nest` stores at `values`, given the outcome of its reduction."""
    value = traverse.replace(nest.value, {nest.reduction.total: total}) if nest.reduction and total else nest.value
    return traverse.substitute(value, values)


def store(code: Emitter, nest: Nest, total: Expr | None, values: Mapping[Axis, Expr], local: Sequence[Axis]) -> None:
    code.assign(at(target_of(nest), values), finished(nest, total, values), local)
