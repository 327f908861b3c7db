"""`jacobian`, inside a trace."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from einkern.errors import TraceError
from einkern.ir import build
from einkern.language import gradients, tree
from einkern.language.binding import tensor
from einkern.language.operands import lift, subscripts_of
from einkern.language.sites import error, relay
from einkern.language.value import Index, Value


def jacobian(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], argnums: Any, has_aux: bool
) -> Any:
    """The structure of the result, with that of the arguments at each leaf. Each block has the result's axes first."""
    places = gradients.places_of(argnums, args)
    primals = {place: args[place] for place in places}
    _require_floats(primals, "with respect to")

    def partial(replaced: dict[int, Any]) -> Any:
        return relay(function, *(replaced.get(place, arg) for place, arg in enumerate(args)), **kwargs)

    out, pullback, *aux = gradients.vjp(partial, [primals], has_aux)
    _require_floats(out, "of")
    results, structure = tree.flatten(out)

    def blocks(result: Value, position: int) -> Any:
        row = tuple(Index(f"row{axis}", size) for axis, size in enumerate(result.extents))
        cotangents = [_unit(result, row) if other == position else None for other in range(len(results))]
        (found,) = tree.map_leaves(lambda leaf: tensor(row, leaf), pullback(tree.unflatten(structure, cotangents)))
        return tuple(found[place] for place in places) if isinstance(argnums, Sequence) else found[places[0]]

    matrix = tree.unflatten(structure, map(blocks, results, range(len(results))))
    return (matrix, *aux) if has_aux else matrix


def _unit(result: Value, row: Sequence[Index]) -> Value:
    """The cotangent that is 1 at `row` and 0 elsewhere. As `row` stays free, one pullback gives all rows."""
    pairs = zip(row, subscripts_of(result), strict=True)
    hit = build.all_of(build.apply("eq", index.axis, place) for index, place in pairs)
    return result.like(build.cast(hit, result.expr.dtype), free=frozenset(index.axis for index in row))


def _require_floats(nested: Any, role: str) -> None:
    for leaf in map(lift, tree.flatten(nested)[0]):
        if not leaf.element.is_float:
            raise error(TraceError, f"a Jacobian is {role} floats, not {leaf}")
