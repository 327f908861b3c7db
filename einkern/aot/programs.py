"""The programs that one entry of a manifest stands for."""

import itertools
from collections.abc import Iterator

from einkern.entries import names
from einkern.entries.calls import differentiable, flat_op_for
from einkern.entries.entry import Entry
from einkern.interop.derived import Mask, chosen, pullback
from einkern.interop.partition import partition
from einkern.jit.flat_op import FlatOp
from einkern.jit.layout import Layouts
from einkern.jit.variant import Variant

_MOST_RESULTS_IN_ANY_MIX = 3


def variants_of(entry: Entry) -> Iterator[Variant]:
    flat, layouts = flat_op_for(entry, names.find_op(entry.name))
    yield flat.variant(layouts)
    floats = differentiable(layouts)
    if entry.backward and not any(floats):
        raise ValueError("`backward` needs an argument that is an array of floats")
    for wanted in dict.fromkeys([floats] * entry.backward + [_mask(places, floats) for places in entry.gradients]):
        yield from _for_autograd(flat, layouts, wanted)


def _mask(places: object, floats: Mask) -> Mask:
    allowed = [place for place, is_float in enumerate(floats) if is_float]
    if not (isinstance(places, list) and places and all(place in allowed for place in places)):
        raise ValueError(f"`gradients` holds arrays of the positions of float arrays, {allowed}, and not {places!r}")
    return tuple([place in places for place in range(len(floats))])


def _for_autograd(flat: FlatOp, layouts: Layouts, wanted: Mask) -> Iterator[Variant]:
    """The two halves, and what autograd turns to when a loss uses only some of the results."""
    parts = partition(flat, layouts, wanted)
    yield from (parts.forward, parts.backward)
    results = parts.forward.results[: len(parts.is_float)]
    floats = chosen(range(len(results)), parts.is_float)
    for count in range(1, len(floats) if len(floats) <= _MOST_RESULTS_IN_ANY_MIX else 2):
        for used in itertools.combinations(floats, count):
            given = tuple([place in used for place in range(len(results))])
            yield flat.derived(pullback, wanted, given).variant((*layouts, *chosen(results, given)))
