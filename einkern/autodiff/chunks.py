"""The gradient of a scan whose carries would outgrow all that it reads and emits.

The scan is taken as a scan of chunks. Only the first carry of each chunk is kept: the reverse scan runs the chunk again
from there, takes its gradient as `loops` does, and sums the gradients of weights as it goes.
"""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from einkern.autodiff import loops, stepwise
from einkern.autodiff.loops import Cotangents, Gradients, part
from einkern.autodiff.stepwise import Row, Step
from einkern.ir import affine, build, formulas, traverse
from einkern.ir.nodes import Axis, Expr, Extent, Node, Scan, Scanned, Stage, State, Tensor

SMALL = 1 << 22  # elements that may be recorded, whatever the size of the data
SHORTEST = 16  # steps in a chunk, so that its kernels are worth launching


class _Chunk(Scan):
    """A scan that is not cut up any further."""


def pull_back(
    scan: Scan,
    cotangents: Mapping[int, Tensor | None],
    batch: tuple[Axis, ...],
    gradients: Gradients,
    active: Container[Node],
) -> Cotangents:
    """As `loops.pull_back`, which also serves a scan that needs no chunks."""
    whole = loops.pull_back(scan, cotangents, batch, gradients)  # what a rule checks counts only outside a loop
    given = {place: cotangent for place, cotangent in cotangents.items() if cotangent is not None}
    period = _period(scan, given, [cotangent for tensor, cotangent in whole if cotangent and tensor in active], batch)
    return _Chunked(scan, period, batch, gradients, active).pull_back(given) if period else whole


def _period(scan: Scan, given: Mapping[int, Tensor], found: Sequence[Tensor], batch: Sequence[Axis]) -> int | None:
    """The steps in a chunk. A gradient that reads no carries needs only room for one chunk's cotangents."""
    steps, count = formulas.typical(scan.length), len(scan.states)
    carried = _elements(state for state in scan.states if state.dtype.is_float) * loops.typical_points(batch)
    if isinstance(scan, _Chunk) or steps < 4 or not found or (steps * carried < SMALL and isinstance(scan.length, int)):
        return None
    data = _elements([*Step(scan).outside, *(given[place] for place in given if place >= count)])
    if steps * carried < 2 * data:
        return None
    records = {loops.record_of(scan, k) for k, state in enumerate(scan.states) if state.dtype.is_float}
    reads_carries = not records.isdisjoint(traverse.nodes(*found))
    period = max(SHORTEST, steps * carried // max(data, 1) if reads_carries else 0)
    period = max(min(period, math.isqrt(steps)), 2)
    if not reads_carries:
        period = max(min(period, SMALL // carried), 2)
    if not isinstance(scan.length, int):
        return max(period, SHORTEST)
    divisors = (size for size in range(period, period // 2, -1) if steps % size == 0 and size > 1)
    return next(divisors, period)


class _Chunked:
    def __init__(
        self, scan: Scan, period: int, batch: tuple[Axis, ...], gradients: Gradients, active: Container[Node]
    ) -> None:
        self.scan, self.period, self.batch, self.gradients, self.active = scan, period, batch, gradients, active
        self.body, self.count = Step(scan), len(scan.states)
        self.chunks = affine.quotient(scan.length, period)
        self.weights = [tensor for tensor in self.body.outside if tensor in active]
        mark = Axis("chunk", affine.pieces(scan.length, period))
        records = [loops.record_of(scan, k) for k in range(self.count)]
        self.marks = [_with_first([mark], part(record, [affine.multiply(mark, period)])) for record in records]

    def pull_back(self, given: Mapping[int, Tensor]) -> Cotangents:
        finals: Mapping[int, Tensor | None] = {place: given[place] for place in given if place < self.count}
        emitted = {place: given[place] for place in given if place >= self.count}
        found: Cotangents = []
        if (rest := affine.extent(affine.mod(affine.index(self.scan.length), self.period))) != 0:
            finals, found = self._last_steps(rest, finals, emitted)
        return found + self._whole_chunks(finals, emitted)

    def _last_steps(
        self, length: Extent, finals: Mapping[int, Tensor | None], emitted: Mapping[int, Tensor]
    ) -> tuple[dict[int, Tensor | None], Cotangents]:
        """The cotangents of the carries before the steps that fill no chunk, and what those steps give."""
        first, time = affine.multiply(self.chunks, self.period), Axis("t", length)
        before = [part(mark, [affine.index(self.chunks)], guarded=True) for mark in self.marks]
        chunk = self._chunk(length, before, lambda step: affine.add(first, step), None)
        seeds = {place: self._in_time(emitted[place], [time], affine.add(first, time)) for place in emitted}
        given = {**finals, **seeds}
        results = [Scanned(chunk, place) for place in given]
        found = self.gradients(results, [*given.values()], [*before, *self.weights], self.batch)
        return dict(enumerate(found[: self.count])), list(zip(self.weights, found[self.count :], strict=True))

    def _whole_chunks(self, finals: Mapping[int, Tensor | None], emitted: Mapping[int, Tensor]) -> Cotangents:
        scan, outer = self.scan, loops.counter(self.chunks)
        times = Axis("chunk", self.chunks), Axis("t", self.period)
        position, cut = build.ravel(times, times), dict[Tensor, Tensor]()

        def row_of(row: Row, step: Expr) -> Tensor:
            """Each chunk has rows of its own, so that its gradient is no larger than they are."""
            pieces = _with_first(times, self.body.row(row, position))
            cut[pieces] = row[0]
            return part(pieces, [outer, step])

        states = [State(state.dtype, state.shape) for state in scan.states]
        chunk = self._chunk(self.period, states, lambda step: affine.combine([(outer, self.period), (step, 1)]), row_of)
        results = [build.copy_of(Scanned(chunk, place)) for place in range(self.count + len(scan.emitted))]
        nested = loops.recording_scan(
            outer, self.chunks, states, scan.initial, results[: self.count], results[self.count :]
        )
        seeds = {**finals, **{place: self._in_time(emitted[place], times, position) for place in emitted}}
        found = stepwise.pull_back(nested, seeds, self.batch, self.gradients, {*self.weights, *cut}, self.marks)
        return [
            (cut[tensor], self.gradients([tensor], [part], [cut[tensor]], self.batch)[0])
            if tensor in cut
            else (tensor, part)
            for tensor, part in found
        ]

    def _chunk(
        self,
        length: Extent,
        initial: Sequence[Tensor],
        now: Callable[[Expr], Expr],
        row_of: Callable[[Row, Expr], Tensor] | None,
    ) -> Scan:
        step, states = loops.counter(length), [State(state.dtype, state.shape) for state in self.scan.states]
        after = self.body.at(
            now(step), states, self.active if row_of else (), row_of and (lambda row: row_of(row, step))
        )[0]
        firsts = [build.copy_of(tensor) for tensor in initial]
        return loops.recording_scan(step, length, states, firsts, after[: self.count], after[self.count :], _Chunk)

    def _in_time(self, cotangent: Tensor, times: Sequence[Axis], position: Expr) -> Stage:
        """The cotangent of a record, with `times` in place of its steps."""
        lead, rows = len(self.batch), part(cotangent, [*[None] * len(self.batch), position])
        return build.elementwise((*rows.axes[:lead], *times, *rows.axes[lead:]), rows.body)


def _with_first(axes: Sequence[Axis], stage: Stage) -> Stage:
    return build.elementwise((*axes, *stage.axes), stage.body)


def _elements(tensors: Iterable[Tensor]) -> int:
    return sum(formulas.typical_count(tensor.shape) for tensor in tensors)
