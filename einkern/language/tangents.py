"""`jvp`, inside a trace."""

from collections.abc import Callable, Sequence
from typing import Any

from einkern.autodiff import calls, forward
from einkern.errors import ShapeError, TraceError
from einkern.ir import build
from einkern.ir.nodes import Axis, Tensor, in_order
from einkern.language import tree
from einkern.language.binding import close, free_indices, reopen
from einkern.language.gradients import Linearised, cotangent_for, prepare, seed_tensor
from einkern.language.operands import lift
from einkern.language.ranges import require_no_range
from einkern.language.sites import error
from einkern.language.value import Value


def jvp(function: Callable[..., Any], primals: Any, tangents: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(out, tangent)`, and `aux` after them if `function` returns `(out, aux)`."""
    given = _leaves(primals, tangents)
    free = frozenset[Axis]().union(*(tangent.free for tangent in given.values()))
    run = Linearised(function, primals, has_aux, along=free)

    # Any index that a tangent has and its primal lacks takes one pass for each of its values, side by side.
    indices = free_indices(frozenset[Axis]().union(*(each.free - run.primals[at].free for at, each in given.items())))
    batch = tuple(Axis(axis.name, axis.extent) for axis in indices)
    seeds = {}
    for at, tangent in given.items():
        own = run.primals[at].free
        renamed = {axis: new for axis, new in zip(indices, batch, strict=True) if axis not in own}
        seeds[run.sources[at]] = seed_tensor(tangent, in_order(own), renamed, batch)
    results = [close(result, free_indices(result.free)) for result in run.results]
    prepare([*results, *seeds.values()])
    try:
        found = forward.tangents(results, seeds, batch)
    except calls.NotDifferentiable as problem:
        raise error(TraceError, str(problem)) from None

    def pair(result: Value, old: Tensor, new: Tensor, tangent: Tensor | None) -> tuple[Value, Value | None]:
        own = in_order(result.free)
        value = result if new is old else reopen(new, own, result)
        if tangent is not None:
            return value, reopen(tangent, (*indices, *own), result)
        return value, result.like(build.const(0, result.expr.dtype)) if result.element.is_float else None

    pairs = [pair(result, old, *new) for result, old, new in zip(run.results, results, found, strict=True)]
    out, pushed = (tree.unflatten(run.structure, [each[side] for each in pairs]) for side in (0, 1))
    return (out, pushed, run.aux) if has_aux else (out, pushed)


def require_sequences(primals: Any, tangents: Any) -> None:
    for name, given in (("primals", primals), ("tangents", tangents)):
        if not isinstance(given, tuple | list):
            raise error(
                TraceError,
                f"jvp takes its {name} in a tuple or list, as in ek.jvp(f, (x,), (dx,)), not a {type(given).__name__}",
            )


def _leaves(primals: Sequence[Any], tangents: Sequence[Any]) -> dict[int, Value]:
    """The tangents that are not None, by the place of their leaf, each in the type of its primal."""
    leaves, structure = tree.flatten(tuple(primals))
    given = tree.leaves_like(structure, tangents, lambda part: part is None)
    if given is None:
        shown = tree.describe(tree.flatten(tuple(tangents))[1])
        raise error(ShapeError, f"the tangents are {shown}, but the primals are {tree.describe(structure)}")
    return {at: _checked(lift(leaves[at]), lift(leaf)) for at, leaf in enumerate(given) if leaf is not None}


def _checked(primal: Value, tangent: Value) -> Value:
    if not primal.element.is_float:
        raise error(TraceError, f"{primal} is not a float, so its tangent must be None, not {tangent}")
    if not (tangent.weak or tangent.element is primal.element or (primal.weak and tangent.element.is_float)):
        raise error(TraceError, f"a tangent is {tangent}, but must have the dtype of {primal}")
    require_no_range(tangent, "a tangent")
    return cotangent_for(primal, tangent, "a tangent")
