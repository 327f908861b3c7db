"""The programs that one entry of a manifest stands for, and how an index lists them."""

import itertools
import re
from collections.abc import Iterator

from einkern.entries import names
from einkern.entries.calls import differentiable, form_for
from einkern.entries.entry import Entry
from einkern.interop.derived import Mask, chosen, pullback
from einkern.interop.partition import halves
from einkern.ir.fingerprint import fingerprint
from einkern.jit.form import Form
from einkern.jit.variant import Layouts, Variant
from einkern.runtime.prebuilt import Signature

_MOST_RESULTS_IN_ANY_MIX = 3


def variants_of(entry: Entry) -> Iterator[Variant]:
    form, layouts = form_for(entry, names.find_op(entry.name))
    yield form.variant(layouts)
    floats = differentiable(layouts)
    if entry.backward and not any(floats):
        raise ValueError("`backward` needs an argument that is an array of floats")
    for wanted in dict.fromkeys([floats] * entry.backward + [_mask(places, floats) for places in entry.gradients]):
        yield from _for_autograd(form, layouts, wanted)


def signature_of(variant: Variant) -> Signature:
    variant = variant.general
    texts = ", ".join(f"{name}={text}" for name, text in variant.texts.items())
    call = re.sub(r" at 0x[0-9a-f]+", "", f"{variant.name}({texts})")
    strides = [list(layout.strides) for layout in variant.arguments + variant.results]
    wanted = list(variant.request.wanted) if variant.request else []
    trace = fingerprint(variant.program(variant.results)).hex()
    return Signature(variant.name, call, trace, types_of(variant.arguments), types_of(variant.results), strides, wanted)


def types_of(layouts: Layouts) -> str:
    return " ".join(repr(layout).partition(" strides")[0] for layout in layouts)


def _mask(places: object, floats: Mask) -> Mask:
    allowed = [place for place, is_float in enumerate(floats) if is_float]
    if not (isinstance(places, list) and places and all(place in allowed for place in places)):
        raise ValueError(f"`gradients` holds arrays of the positions of float arrays, {allowed}, and not {places!r}")
    return tuple([place in places for place in range(len(floats))])


def _for_autograd(form: Form, layouts: Layouts, wanted: Mask) -> Iterator[Variant]:
    """The two halves, and what autograd turns to when a loss uses only some of the results."""
    parts = halves(form, layouts, wanted)
    yield from (parts.forward, parts.backward)
    results = parts.forward.results[: len(parts.is_float)]
    floats = chosen(range(len(results)), parts.is_float)
    for count in range(1, len(floats) if len(floats) <= _MOST_RESULTS_IN_ANY_MIX else 2):
        for used in itertools.combinations(floats, count):
            given = tuple([place in used for place in range(len(results))])
            yield form.derived(pullback, wanted, given).variant((*layouts, *chosen(results, given)))
