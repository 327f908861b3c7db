"""Layout fallback: how a built folder lists its variants, and which of them can stand in for one that it lacks."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from einkern.ir.canonical import fingerprint
from einkern.jit.layout import Layout, Layouts, NumpyArray
from einkern.jit.variant import Variant
from einkern.runtime import prebuilt


def signature_of(variant: Variant) -> prebuilt.Signature:
    variant = variant.general
    texts = ", ".join(f"{name}={text}" for name, text in variant.texts.items())
    call = re.sub(r" at 0x[0-9a-f]+", "", f"{variant.name}({texts})")
    strides = [list(layout.strides) for layout in variant.arguments + variant.results]
    wanted = list(variant.request.wanted) if variant.request else []
    trace = fingerprint(variant.program(variant.results)).hex()
    takes, gives = types_of(variant.arguments), types_of(variant.results)
    return prebuilt.Signature(variant.name, call, trace, takes, gives, strides, wanted)


def types_of(layouts: Layouts) -> str:
    return " ".join(repr(layout).partition(" strides")[0] for layout in layouts)


def twins(variant: Variant) -> Iterator[Variant]:
    """The same op at the layouts that may have been built, those that need the least copying first."""
    if variant.general is not variant:
        yield from (twin.sized(variant.sizes) for twin in twins(variant.general))
        return
    own, count = variant.arguments + variant.results, len(variant.arguments)
    place = variant.name, types_of(variant.arguments), types_of(variant.results)
    choices = {
        tuple([layout._replace(strides=tuple(steps)) for layout, steps in zip(own, built.strides, strict=True)]): None
        for built in prebuilt.signatures()
        if (built.name, built.takes, built.gives) == place
    }

    def copying(layouts: Layouts) -> int:
        return sum(a.size_in_bytes for a, b in zip(own, layouts, strict=True) if a != b)

    yield variant
    for layouts in sorted(choices, key=copying):
        twin = variant.at(layouts[:count])
        twin.results = layouts[count:]
        yield twin
    # The cache has no index, and this is its likeliest layout.
    yield variant.at(tuple([x._replace(strides=Layout.dense(x.dtype, x.shape).strides) for x in own[:count]]))


def fitted(item: Any, has: Layout, needs: Layout) -> Any:
    if has.strides == needs.strides:
        return item
    order = sorted(needs.order, key=lambda axis: needs.strides[axis] == 1)
    copy: NumpyArray = np.array(item.transpose(order), order="C")
    return copy.transpose(np.argsort(order))
