"""`vjp`, `grad`, `vmap` and `stop_gradient`, inside a trace."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

from einkern.autodiff import calls, reverse
from einkern.errors import ShapeError, TraceError
from einkern.ir import build, traverse
from einkern.ir.nodes import Axis, Load, Tensor, in_order
from einkern.language import context, extents, limits, shaping, tree
from einkern.language.binding import close, free_indices, reopen, tensor, without_gradient
from einkern.language.finishing import tighten
from einkern.language.operands import is_array, lift, spread_over, subscripts_of
from einkern.language.promotion import converted
from einkern.language.ranges import require_no_range
from einkern.language.sites import error, relay
from einkern.language.tracing import returned, without_own_indices
from einkern.language.value import Index, Value


def stop_gradient(x: Any) -> Any:
    """The same values, with a gradient of zero. `x` may be nested."""
    if context.active():
        return tree.map_leaves(lambda leaf: without_gradient(lift(leaf)), x)
    return tree.map_leaves(lambda leaf: leaf.detach() if hasattr(leaf, "detach") else leaf, x)


def vjp(function: Callable[..., Any], primals: Sequence[Any], has_aux: bool = False) -> tuple[Any, ...]:
    """`(out, pullback)`, and `aux` after them if `function` returns `(out, aux)`."""
    run = Linearised(function, primals, has_aux)
    out = tree.unflatten(run.structure, run.results)
    return (out, run.pullback, run.aux) if has_aux else (out, run.pullback)


def value_and_grad(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], argnums: Any, has_aux: bool
) -> tuple[Any, Any]:
    places = places_of(argnums, args)
    unique = list(dict.fromkeys(places))
    for leaf in tree.flatten([args[place] for place in unique])[0]:
        if not lift(leaf).element.is_float:
            raise error(TraceError, f"a gradient is with respect to floats, not {lift(leaf)}")

    def partial(*primals: Any) -> Any:
        replaced = dict(zip(unique, primals, strict=True))
        return relay(function, *(replaced.get(place, arg) for place, arg in enumerate(args)), **kwargs)

    out, pullback, *aux = vjp(partial, [args[place] for place in unique], has_aux)
    if not isinstance(out, Value) or out.ndim or not out.element.is_float:
        raise error(
            ShapeError if isinstance(out, Value) and out.ndim else TraceError,
            f"grad needs a function that returns one float, not {out}; sum it, or use ek.vjp",
        )
    found = dict(zip(unique, pullback(1.0), strict=True))
    gradient = tuple(found[place] for place in places) if isinstance(argnums, Sequence) else found[places[0]]
    return (out, *aux) if has_aux else out, gradient


def places_of(argnums: Any, args: Sequence[Any]) -> list[int]:
    given = [extents.constant(number, "argnums") for number in extents.several(argnums)]
    if not all(-len(args) <= number < len(args) for number in given):
        raise error(TraceError, f"argnums={argnums} needs more than the {len(args)} positional arguments given")
    return [number % len(args) for number in given]


def vmap(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], in_axes: Any, out_axes: Any
) -> Any:
    """Calls `function` once, on arguments that have a new free index in place of their mapped axis."""
    leaves, structure = tree.flatten(tuple(args))
    axes = _axis_of_each_leaf(structure, in_axes, "in_axes")
    named = [name for name, arg in kwargs.items() if isinstance(arg, Value) or is_array(arg)]
    pairs = [*zip(leaves, axes, strict=True), *((kwargs[name], 0) for name in named)]
    if flat := [lift(leaf) for leaf, axis in pairs if axis is not None and not lift(leaf).ndim]:
        raise error(ShapeError, f"vmap cannot map {flat[0]}, which has no axis; give it None in in_axes")
    moved = [leaf if axis is None else shaping.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
    sizes = [value.extents[0] for value, (_, axis) in zip(moved, pairs, strict=True) if axis is not None]
    if not (sizes and all(extents.agree(size, sizes[0]) for size in sizes)):
        raise error(ShapeError, f"vmap needs mapped axes, all of one size, but their sizes are {sizes}")
    index = Index("batch", sizes[0])
    rows = [
        (lift(value) if is_array(value) else value) if axis is None else value[index]
        for value, (_, axis) in zip(moved, pairs, strict=True)
    ]
    options = {**kwargs, **dict(zip(named, rows[len(leaves) :], strict=True))}
    with context.current().nested():
        results, structure = tree.flatten(relay(function, *tree.unflatten(structure, rows), **options))

    def stacked(value: Value, axis: int | None) -> Value:
        if axis is None and index.axis in value.free:
            raise error(ShapeError, f"out_axes is None for {value}, which differs along the mapped axis")
        return value if axis is None else shaping.moveaxis(tensor(index, value), 0, axis)

    axes = _axis_of_each_leaf(structure, out_axes, "out_axes")
    return tree.unflatten(structure, map(stacked, map(returned, results), axes))


def cotangent_for(value: Value, given: Any, role: str) -> Value:
    """`given` in the type of `value`, whose shape it must have unless it is a Python number."""
    cotangent = lift(given)
    if not extents.all_agree(cotangent.extents, value.extents) and (cotangent.ndim or not cotangent.weak):
        raise error(ShapeError, f"{role} is {cotangent}, but must have the shape of {value}")
    cotangent = converted(cotangent, value.element, value.origin)
    return cotangent.like(spread_over(value.extents, cotangent.expr, cotangent), value.extents)


class Linearised:
    """One call of a function, traced so that it can be differentiated by its `sources`, one for each of `primals`."""

    def __init__(
        self, function: Callable[..., Any], primals: Sequence[Any], has_aux: bool, along: frozenset[Axis] | None = None
    ) -> None:
        trace = context.current()
        leaves, self._primal_structure = tree.flatten(tuple(primals))
        self.primals = [lift(leaf) for leaf in leaves]
        for primal in self.primals:
            require_no_range(primal, "an argument of a gradient")
        marks = len(trace.requirements), len(trace.checks), len(trace.bound)

        # Each value of an index that is free in the results has its own gradient. So if a primal lacks such an
        # index, it is broadcast along it, and the function is traced again. Forward mode needs that only
        # `along` the indices of its tangents.
        while True:
            self._call(function, has_aux)
            free = frozenset[Axis]().union(*(result.free for result in self.results))
            self._rebound = free.intersection(trace.bound[marks[2] :])
            self._shared = (free if along is None else free & along) - self._rebound
            lacking = [primal.element.is_float and not self._shared <= primal.free for primal in self.primals]
            if not any(lacking):
                return
            self.primals = [primal.like(primal.expr, free=primal.free | self._shared) for primal in self.primals]
            del trace.requirements[marks[0] :], trace.checks[marks[1] :]

    def _call(self, function: Callable[..., Any], has_aux: bool) -> None:
        self.sources: list[Tensor] = []
        arguments = []
        for primal in self.primals:
            indices = free_indices(primal.free)
            self.sources.append(calls.variable(close(primal, indices)))
            arguments.append(reopen(self.sources[-1], indices, primal) if primal.element.is_float else primal)

        def result() -> Any:
            out = relay(function, *tree.unflatten(self._primal_structure, arguments))
            if has_aux:
                if not isinstance(out, tuple | list) or len(out) != 2:
                    raise error(TraceError, f"with has_aux, the function must return (result, aux), not {out!r}")
                out, self.aux = out
            return out

        self.results, self.structure = without_own_indices(result)
        for each in self.results:
            require_no_range(each, "the result of a function that is differentiated")

    def pullback(self, cotangent: Any) -> tuple[Any, ...]:
        """The gradient of each primal, or None for one that is not a float. A cotangent of None is zero."""
        given = tree.leaves_like(self.structure, cotangent, lambda part: part is None)
        if given is None:
            shown = tree.describe(tree.flatten(cotangent)[1])
            raise error(ShapeError, f"the cotangent is {shown}, but the result is {tree.describe(self.structure)}")
        pairs = [
            (result.like(result.expr, free=result.free | self._shared), cotangent_for(result, leaf, "a cotangent"))
            for result, leaf in zip(map(lift, self.results), given, strict=True)
            if leaf is not None and result.element.is_float
        ]

        for _, seed in pairs:
            require_no_range(seed, "a cotangent")
        # Any other index that the gradients differ along takes one pass for each of its values, side by side.
        apart = {axis for axis in self._rebound if any(axis not in primal.free for primal in self.primals)}
        indices = free_indices(frozenset(apart).union(*(seed.free - result.free for result, seed in pairs)))
        batch = tuple(Axis(axis.name, axis.extent) for axis in indices)
        results = [close(result, free_indices(result.free)) for result, _ in pairs]
        renamed = dict(zip(indices, batch, strict=True))
        seeds = [seed_tensor(seed, in_order(result.free), renamed, batch) for result, seed in pairs]
        prepare(results)
        try:
            found = reverse.gradients(results, seeds, self.sources, batch)
        except calls.NotDifferentiable as problem:
            raise error(TraceError, str(problem)) from None

        def gradient(primal: Value, cotangent: Tensor | None) -> Value | None:
            if not primal.element.is_float:
                return None
            if cotangent is None:
                return primal.like(build.const(0, primal.expr.dtype))
            return reopen(cotangent, (*indices, *in_order(primal.free)), primal)

        gradients: tuple[Any, ...] = tree.unflatten(self._primal_structure, map(gradient, self.primals, found))
        return gradients


def prepare(results: Sequence[Tensor]) -> None:
    """Before they are differentiated."""
    nodes = traverse.nodes(*results)
    limits.require_nodes(len(nodes))  # nested gradients multiply nodes without making values
    for node in nodes:
        tighten(node)


def seed_tensor(cotangent: Value, own: Sequence[Axis], renamed: Mapping[Axis, Axis], batch: Sequence[Axis]) -> Tensor:
    """`cotangent` as a tensor over `batch`, which stands for the `renamed` indices, and then over `own` indices."""
    if not batch:
        return close(cotangent, own)
    free = in_order(cotangent.free)
    subscripts = (*(renamed.get(axis, axis) for axis in free), *subscripts_of(cotangent))
    element = Load(close(cotangent, free), subscripts, False)
    diagonal = build.all_of(build.apply("eq", axis, renamed[axis]) for axis in own if axis in renamed)
    body = build.where(diagonal, element, build.const(0, element.dtype))
    return build.elementwise((*batch, *own, *cotangent.axes), body)


def _axis_of_each_leaf(structure: Any, axes: Any, name: str) -> list[Any]:
    found = tree.leaves_like(structure, axes, lambda part: part is None or isinstance(part, Integral))
    if found is None:
        raise error(ShapeError, f"{name}={axes} does not fit the structure {tree.describe(structure)}")
    return found
