"""Serves a call that was not built by a kernel that was: one for other layouts, sizes or gradients."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from einkern.aot.programs import signature_of, types_of
from einkern.errors import NotBuiltError
from einkern.interop.derived import Mask
from einkern.interop.partition import halves
from einkern.jit.arguments import Launch, Leaves, admit, view_as_numpy
from einkern.jit.dynamic import Place, Ties
from einkern.jit.form import Form
from einkern.jit.layout import Layout, NumpyArray
from einkern.jit.route import Route, remember
from einkern.jit.variant import Layouts, Variant
from einkern.runtime import prebuilt
from einkern.runtime.native import native


class Detour:
    """Stands for `Route.launcher`. It copies the arguments to the layouts of a twin, and the results back."""

    def __init__(self, variant: Variant, miss: NotBuiltError, unwraps: bool, borrows_threads: bool) -> None:
        self._variant, self._unwraps, self._borrows_threads = variant, unwraps, borrows_threads
        self._launches: dict[bytes | None, Launch] = {}
        for self._twin in _twins(variant):
            try:
                self._twin.load(self._twin.results)
                return
            except NotBuiltError:
                continue
        raise miss

    def __call__(self, items: Leaves) -> Any:
        own, twin = self._variant, self._twin
        given = [item for item in items if item is not None]
        inputs = tuple(map(_fitted, map(admit, given), own.arguments, twin.arguments))
        made = self._launch(inputs)(inputs)
        results, checks = made[: len(own.results)], made[len(own.results) :]
        if outputs := given[len(inputs) :]:
            for output, result in zip(outputs, results, strict=True):
                view_as_numpy(output)[...] = result
            return checks
        results = tuple(map(_fitted, results, twin.results, own.results))
        return results[0] if self._unwraps else (*results, *checks)

    def _launch(self, inputs: Leaves) -> Launch:
        key, twin = native().describe(inputs), self._twin
        if key not in self._launches:
            route = Route(twin, inputs, self._borrows_threads)
            return remember(self._launches, key, route.launcher(twin.results, [], twin.results + twin.checks))
        return self._launches[key]


def built_gradients(form: Form, layouts: Layouts, wanted: Mask) -> Mask:
    """The fewest gradients that were built together and include the `wanted` ones, or else those."""
    general = form.general(layouts)
    place = f"{form.name}.forward", types_of(general[0].arguments if general else layouts)
    masks = {tuple(built.wanted) for built in prebuilt.signatures() if (built.name, built.takes) == place}
    for mask in sorted(masks, key=lambda mask: (sum(mask), mask)):
        covers = all(has or not needs for has, needs in zip(mask, wanted, strict=True))
        if covers and _is_built(form.derived(halves, layouts, mask).backward):
            return mask
    return wanted


def built_ties(name: str, layouts: Layouts, declared: list[Place]) -> Iterator[Ties]:
    """Which axes were built as one dynamic extent. A call cannot tell, if that is 1 or the size of another axis."""
    sizes = {(at, axis): size for at, layout in enumerate(layouts) for axis, size in enumerate(layout.shape)}
    for takes in dict.fromkeys(built.takes for built in prebuilt.signatures() if built.name == name):
        shapes = [re.findall(r"\w+", text)[1:] for text in takes.split()]
        words = {(at, axis): word for at, shape in enumerate(shapes) for axis, word in enumerate(shape)}
        if words.keys() == sizes.keys():
            owners = {words[place]: place for place in reversed(declared) if not words[place].isdigit()}
            ties = {place: owners[words[place]] for place in (*declared, *words) if words[place] in owners}
            fits = all(sizes[at] == sizes[ties[at]] if at in ties else words[at] == str(sizes[at]) for at in sizes)
            if fits and ties.keys() >= set(declared):
                yield ties


def _is_built(variant: Variant) -> bool:
    """For any target, since it is not known yet where the tensors are."""
    twins = [variant] if prebuilt.may_compile() else _twins(variant)
    traces = {built.trace for built in prebuilt.signatures()}
    return any(signature_of(twin).trace in traces for twin in twins)


def _twins(variant: Variant) -> Iterator[Variant]:
    """The same op at the layouts that may have been built, those that need the least copying first."""
    if variant.general is not variant:
        yield from (twin.sized(variant.sizes) for twin in _twins(variant.general))
        return
    own, count = variant.arguments + variant.results, len(variant.arguments)
    place = variant.name, types_of(variant.arguments), types_of(variant.results)
    choices = {
        tuple([layout._replace(strides=tuple(steps)) for layout, steps in zip(own, built.strides, strict=True)]): None
        for built in prebuilt.signatures()
        if (built.name, built.takes, built.gives) == place
    }
    yield variant
    for layouts in sorted(
        choices, key=lambda other: sum(a.size_in_bytes for a, b in zip(own, other, strict=True) if a != b)
    ):
        twin = variant.at(layouts[:count])
        twin.results = layouts[count:]
        yield twin
    # The cache has no index, and this is its likeliest layout.
    yield variant.at(
        tuple([each._replace(strides=Layout.dense(each.dtype, each.shape).strides) for each in own[:count]])
    )


def _fitted(item: Any, has: Layout, needs: Layout) -> Any:
    if has.strides == needs.strides:
        return item
    order = sorted(needs.order, key=lambda axis: needs.strides[axis] == 1)
    copy: NumpyArray = np.array(item.transpose(order), order="C")
    return copy.transpose(np.argsort(order))
