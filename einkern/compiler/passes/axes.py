"""Index normalisation: axes split until `//` and `%` are gone from subscripts, and merge where memory allows."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

from einkern.compiler import costs
from einkern.compiler.measures import (
    copied_by,
    elements,
    expressions_of,
    known,
    length,
    nominal_stride,
    origin_of,
    total_instructions,
    volume,
)
from einkern.compiler.passes import Distinct
from einkern.ir import affine, build, traverse
from einkern.ir.nodes import (
    Affine,
    Array,
    Axis,
    Expr,
    Extent,
    Load,
    Node,
    Program,
    Recurrence,
    Scan,
    Scanned,
    Scatter,
    Stage,
    Sweep,
    Symbol,
    Tensor,
    Tiled,
    While,
)
from einkern.ir.traverse import zero_outside

# An axis splits by less than this only to expose reuse in a reduction, or to follow one that it may finish.
# Otherwise the pieces are too short for a vector, and a shuffle or a scalar does the dividing.
_SHORTEST_ROW = 8
_UNSHAPED = Scatter | Recurrence | Scanned  # these keep their axes, and can write an output themselves


@dataclass(frozen=True)
class Reshaped:
    """A stage over new axes. Element `original.axes` of the old one is element `position` of the new."""

    original: Stage
    stage: Stage
    position: dict[Axis, Expr]
    strides: dict[Axis, Extent] | None  # of the output array, if the stage is a result

    @staticmethod
    def of(stage: Stage, output: Array | None, names: dict[Expr, str]) -> Reshaped:
        """`stage` with new axes for its old ones, but none for those of length one."""
        new = {a: Axis(names.get(a, a.name), a.extent) for a in (*stage.axes, *stage.over) if length(a) != 1}
        values = {axis: new.get(axis, affine.index(0)) for axis in (*stage.axes, *stage.over)}
        axes, over = (tuple(new[axis] for axis in group if axis in new) for group in (stage.axes, stage.over))
        renamed = Stage(axes, over, stage.combiner, traverse.substitute(stage.body, values), stage.precision)
        strides = {new[a]: s for a, s in zip(stage.axes, output.strides, strict=True) if a in new} if output else None
        return Reshaped(stage, renamed, {new[axis]: axis for axis in stage.axes if axis in new}, strides)

    def distinct(self) -> Reshaped:
        return replace(self, stage=Distinct.like(self.stage))

    def load(self, subscripts: Sequence[Expr], guarded: bool = False) -> Expr:
        """What a load of the original becomes."""
        values = dict(zip(self.original.axes, subscripts, strict=True))
        load = build.load(self.stage, [traverse.substitute(self.position[axis], values) for axis in self.stage.axes])
        return zero_outside(build.inside(subscripts, self.original.shape), load) if guarded else load

    def in_memory_order(self) -> Reshaped:
        """With its axes as they lie in its output, or else in the largest thing that it reads along all of them."""
        stage, strides = self.stage, self.strides
        if not strides:
            loads = [load for load in traverse.loads(stage.body) if load.axes.issuperset(stage.axes)]
            model = max(loads, key=lambda load: elements(load.tensor), default=None)
            strides = {axis: nominal_stride(model, axis) for axis in stage.axes} if model else None
        if not strides or any(isinstance(strides[axis], Symbol) for axis in stage.axes):
            return self
        axes = tuple(sorted(stage.axes, key=lambda axis: -abs(known(strides[axis]))))
        return replace(self, stage=stage.with_loops(axes, stage.over, stage.body))

    def split(self, axis: Axis, factor: int) -> Reshaped:
        outer, inner = Axis(f"{axis.name}0", affine.quotient(axis.extent, factor)), Axis(f"{axis.name}1", factor)
        body = traverse.substitute(self.stage.body, {axis: affine.combine([(outer, factor), (inner, 1)])})
        position, strides = dict(self.position), self.strides and dict(self.strides)
        if axis in position:
            position[outer], position[inner] = (
                affine.floordiv(position[axis], factor),
                affine.mod(position[axis], factor),
            )
            if strides:
                strides[outer], strides[inner] = affine.extent(affine.multiply(strides[axis], factor)), strides[axis]
        return Reshaped(self.original, self._with_axes({axis: (outer, inner)}, body), position, strides)

    def merge(self, outer: Axis, inner: Axis) -> Reshaped | None:
        step = inner.extent
        if not isinstance(step, int):
            return None
        both = Axis(outer.name + inner.name, affine.product(outer.extent, step))
        body = traverse.transform(self.stage.body, lambda node, _: _coalesce(node, outer, inner))
        quotient, remainder = affine.floordiv(both, step), affine.mod(both, step)
        body = traverse.substitute(body, {outer: quotient, inner: remainder})
        if not {quotient, remainder}.isdisjoint(traverse.subexpressions(body)):
            return None
        position, strides = dict(self.position), self.strides and dict(self.strides)
        if inner in position:
            position[both] = affine.combine([(position[outer], step), (position[inner], 1)])
            if strides:
                strides[both] = strides[inner]
        return Reshaped(self.original, self._with_axes({outer: (), inner: (both,)}, body), position, strides)

    def _with_axes(self, changes: dict[Axis, tuple[Axis, ...]], body: Expr) -> Stage:
        axes, over = (
            tuple(new for axis in group for new in changes.get(axis, (axis,)))
            for group in (self.stage.axes, self.stage.over)
        )
        return self.stage.with_loops(axes, over, body)


def normalise_axes(program: Program) -> Program:
    """Also leaves every result a tensor of its own that is not empty, with its output viewed in the same shape."""
    outputs: dict[Tensor, Array] = {}
    for result, output in zip(program.results, program.outputs, strict=True):
        if elements(result):
            result, output = _without_copies(result, output, outputs)
            is_own = isinstance(result, Stage | _UNSHAPED) and result not in outputs
            outputs[result if is_own else Distinct.like(build.copy_of(result))] = output
    reshaped: dict[Node, Reshaped] = {}
    overwritten = {origin_of(node) for node in traverse.nodes(*outputs) if isinstance(node, Scatter)}

    def rule(node: Node, original: Node) -> Node | None:
        # A stage keeps its old shape here. Its readers switch to the new one, which drops the old.
        if isinstance(node, Stage) and isinstance(original, Stage) and elements(node):
            shaped = Reshaped.of(node, outputs.get(original), _inherited_names(original))
            shaped = merge_axes(_split_axes(shaped.in_memory_order()))
            reshaped[original] = shaped.distinct() if original in outputs else shaped
        elif isinstance(node, Load) and isinstance(original, Load) and original.tensor in reshaped:
            return reshaped[original.tensor].load(node.subscripts, node.guarded)
        elif isinstance(original, Scan):
            nexts = dict(enumerate(original.states, len(original.states)))
            computed = len(nexts) * isinstance(original, While | Sweep)
            pairs = enumerate(zip(original.children, node.children, strict=True))
            return traverse.with_children(original, [view(*pair, n < computed, nexts.get(n)) for n, pair in pairs])
        return None

    def view(original: Node, tensor: Node, is_computed: bool, next_of: Tensor | None) -> Stage:
        """What a scan holds keeps its shape. A next state must be computed before it is copied into place."""
        assert isinstance(tensor, Tensor)
        if isinstance(tensor, Stage) and not tensor.over:
            origin = origin_of(tensor)
            is_view = (
                origin is next_of or isinstance(origin, Scatter | Scanned)
                if next_of
                else not total_instructions(tensor.body)
            )
            if not next_of and not origin:  # read last, it would keep a scatter from overwriting its source
                is_view &= overwritten.isdisjoint(load.tensor for load in traverse.loads(*expressions_of(original)))
            if is_view or is_computed:
                return Distinct.like(tensor)
        axes = build.fresh_axes(tensor.shape)
        body = reshaped[original].load(axes) if original in reshaped else build.load(tensor, axes)
        return Distinct(axes, (), None, body)

    results: list[Tensor] = []
    views = []
    for (result, output), new in zip(outputs.items(), traverse.rewrite(list(outputs), rule), strict=True):
        if not isinstance(result, Stage):
            results.append(new)
            views.append(output)
            continue
        stage, strides = reshaped[result].stage, reshaped[result].strides or {}
        results.append(stage)
        views.append(Array(output.slot, output.dtype, stage.shape, tuple(strides[axis] for axis in stage.axes), False))
    return replace(program, results=tuple(results), outputs=tuple(views))


def _without_copies(result: Tensor, output: Array, taken: Container[Tensor]) -> tuple[Tensor, Array]:
    """If `result` only transposes another stage, that stage and a view of the output that it can write."""
    match result:
        case Stage(axes, (), None, Load(origin, subscripts, False)) if isinstance(origin, _UNSHAPED):
            long = [(at, size) for at, size in zip(subscripts, origin.shape, strict=True) if size != 1]
            if origin not in taken and long == [(axis, axis.extent) for axis in axes if axis.extent != 1]:
                steps: dict[Expr, Extent] = dict(zip(axes, output.strides, strict=True))
                strides = tuple(steps.get(at, 0) for at in subscripts)
                return origin, Array(output.slot, output.dtype, origin.shape, strides, False)
    load = copied_by(result)
    if not (load and isinstance(result, Stage) and isinstance(source := load.tensor, Stage)) or source in taken:
        return result, output
    stride: dict[Expr, Extent] = dict(zip(result.axes, output.strides, strict=True))
    return source, Array(output.slot, output.dtype, source.shape, tuple(stride[s] for s in load.subscripts), False)


def _inherited_names(stage: Stage) -> dict[Expr, str]:
    """Positional axes have only a number, so for `explain()` they borrow the names of the indices that they meet."""
    return {
        subscript: axis.name
        for load in traverse.loads(stage.body)
        if isinstance(load.tensor, Stage)
        for subscript, axis in zip(load.subscripts, load.tensor.axes, strict=True)
        if isinstance(subscript, Axis) and subscript.name[1:].isdigit()
    }


def _split_axes(shaped: Reshaped) -> Reshaped:
    while choice := _next_split(shaped):
        shaped = shaped.split(*choice)
    return shaped


def _next_split(shaped: Reshaped) -> tuple[Axis, int] | None:
    stage = shaped.stage
    unit = [axis for axis in stage.axes if shaped.strides and shaped.strides[axis] == 1]
    row = () if stage.over else (unit or stage.axes)[-1:]
    reductions = [load for load in traverse.loads(stage.body) if isinstance(load.tensor, Stage) and load.tensor.over]
    unflattening = {subscript for load in reductions for subscript in load.subscripts if len(subscript.axes) == 1}
    for node in traverse.subexpressions(stage.body):
        if division := affine.as_division(node):
            _, dividend, divisor = division
            slides = volume(dividend.axes) > dividend.bounds[1] - dividend.bounds[0] + 1
            for term, coefficient in affine.terms(dividend)[0]:
                factor = divisor // math.gcd(divisor, coefficient)
                is_idle = term in row or (bool(stage.over) and slides) or not (stage.over or node in unflattening)
                is_far_out = term in stage.axes and volume(stage.axes[stage.axes.index(term) + 1 :]) >= costs.LONG_RUN
                shortest = _SHORTEST_ROW if is_idle and (stage.over or not is_far_out) else 2
                is_own = term in (*stage.axes, *stage.over)  # and not of a loop within
                is_own &= not (isinstance(stage.body, Tiled) and term in stage.body.operands)
                if is_own and isinstance(term, Axis) and shortest <= factor < length(term) and _divides(factor, term):
                    return term, factor
    return None


def _divides(factor: int, axis: Axis) -> bool:
    return affine.mod(affine.index(axis.extent), factor) is affine.index(0)


def merge_axes(shaped: Reshaped, allowed: Callable[[Stage, Axis, Axis], bool] = lambda *_: True) -> Reshaped:
    while True:
        steps, stage = _steps(shaped), shaped.stage
        candidates = (
            shaped.merge(outer, inner)
            for group in (stage.axes, stage.over)
            for outer, inner in itertools.permutations(group, 2)
            if steps[outer] == {use: step * length(inner) for use, step in steps[inner].items()}
            and allowed(stage, outer, inner)
        )
        merged = next(filter(None, candidates), None)
        if merged is None:
            return shaped
        shaped = merged


def _steps(shaped: Reshaped) -> dict[Axis, dict[object, int]]:
    """For each axis, its coefficient in every address and every sum where it appears."""
    steps: dict[Axis, dict[object, int]] = defaultdict(dict)

    def note(use: object, value: Expr) -> None:
        for term, factor in affine.terms(value)[0] if value.axes else ():
            if isinstance(term, Axis):
                steps[term][use] = factor

    note("body", shaped.stage.body)
    for node in traverse.subexpressions(shaped.stage.body):
        if isinstance(node, Load) and isinstance(node.tensor, Array):
            note(node, affine.add(*map(affine.multiply, node.subscripts, node.tensor.strides)))
        elif not isinstance(node, Affine):
            for position, operand in enumerate(node.operands):
                note((node, position), operand)
    for axis in shaped.stage.axes if shaped.strides else ():
        stride = (shaped.strides or {})[axis]
        steps[axis]["output" if isinstance(stride, int) else axis] = stride if isinstance(stride, int) else 1
    return steps


def _coalesce(node: Expr, outer: Axis, inner: Axis) -> Expr | None:
    """A load of an array as a load of a view in which the dimensions under `outer` and `inner` are one."""
    if not (isinstance(node, Load) and isinstance(array := node.tensor, Array) and {outer, inner} <= node.axes):
        return None
    first, second = (next(n for n, s in enumerate(node.subscripts) if axis in s.axes) for axis in (outer, inner))
    shape, strides, subscripts = list(array.shape), list(array.strides), list(node.subscripts)
    pair = (subscripts[first], subscripts[second])
    if first == second or strides[first] != affine.extent(affine.multiply(strides[second], shape[second])):
        return None
    if node.guarded and build.inside(pair, (shape[first], shape[second])) is not build.TRUE:
        return None
    subscripts[second] = affine.add(affine.multiply(pair[0], shape[second]), pair[1])
    shape[second] = affine.product(shape[first], shape[second])
    del shape[first], strides[first], subscripts[first]
    return build.load(
        Array(array.slot, array.dtype, tuple(shape), tuple(strides), array.frozen), subscripts, node.guarded
    )
