"""A call of an op in a graph that has symbolic sizes, or that may be saved.

Symbols only give the shapes of the results. When the graph runs, the op does what an eager call at those sizes would.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import torch

from einkern.entries.calls import differentiable
from einkern.errors import ShapeError, TraceError
from einkern.interop import derived
from einkern.interop.pytorch import saving
from einkern.interop.pytorch.handles import content_of, handle_for
from einkern.interop.pytorch.memory import layout_of_tensor
from einkern.interop.pytorch.private import check
from einkern.interop.pytorch.runner import Runner, boxed, empty, runner
from einkern.interop.pytorch.sizes import Axes, axes_of, symbolic
from einkern.ir.nodes import Symbol
from einkern.jit.arguments import Leaves
from einkern.jit.dynamic import LONGEST
from einkern.jit.flat_op import FlatOp
from einkern.jit.layout import Layout, Layouts, dense_strides
from einkern.jit.memo import remember
from einkern.jit.unification import with_most
from einkern.jit.variant import Variant
from einkern.language.promotion import converted
from einkern.language.sites import error
from einkern.language.tree import flatten
from einkern.language.value import Origin, Value
from einkern.runtime.native import native

Run: TypeAlias = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
Serve: TypeAlias = Callable[[FlatOp, Layouts], Run]

# Such a graph may outlive the module that it came from, and holds only a string, so nothing tells when it has gone.
_IN_SAVED_GRAPHS: list["Node"] = []


def plainly(flat: FlatOp, layouts: Layouts) -> Run:
    found: Runner = flat.derived(runner, layouts)
    return found.run


def call(flat: FlatOp, leaves: Leaves, layouts: Layouts, serve: Serve = plainly) -> Any:
    """Puts a node in the graph, with guards for the sizes that it serves."""
    tensors = [*map(boxed, leaves, layouts)]
    node: Node = flat.derived(Node, layouts, axes_of(tensors), serve)
    node.guard(tensors)
    handle = node.lasting_handle if saving.is_saving() else node.handle
    return node.model.assemble(torch.ops.einkern.run(handle, tensors))


class Node:
    """`layouts` are those at the hints. `model` is the trace with a symbol for each size that may vary."""

    def __init__(self, flat: FlatOp, layouts: Layouts, axes: Axes, serve: Serve = plainly) -> None:
        self.flat, self.layouts, self.axes, self._serve = flat, layouts, axes, serve
        self._generation = flat.generation
        self._example = flat.variant(layouts)
        # A size that the body cannot do without, as when it gives it to NumPy, is fixed at its hint.
        numbers = sorted({number for each in axes for number in each if number is not None})
        self.model = cast(Variant, with_most(self._traced, numbers))
        self._launches: dict[bytes | None, Run] = {}

    @property
    def is_current(self) -> bool:
        return self._generation == self.flat.generation

    @functools.cached_property
    def handle(self) -> str:
        return handle_for(self, content_of(self._example, self.model))

    @functools.cached_property
    def lasting_handle(self) -> str:
        _IN_SAVED_GRAPHS.append(self)
        return handle_for(self, self.content | saving.address_of(self.flat.request(self.layouts), self.axes))

    @functools.cached_property
    def content(self) -> dict[str, Any]:
        """With the gradient, which is all that tells apart two ops that differ in a rule."""
        variants = [self._example, self.model]
        wanted = differentiable(self.layouts)
        given = tuple([result.dtype.is_float for result in self._example.results])
        if any(wanted) and any(given):
            with contextlib.suppress(TraceError):  # it has none
                pullback = self.flat.derived(derived.pullback, wanted, given)
                variants.append(pullback.variant((*self.layouts, *derived.chosen(self._example.results, given))))
        return content_of(*variants)

    def guard(self, tensors: Sequence[torch.Tensor]) -> None:
        sizes = self._sizes(tensors)
        for tensor, layout in zip(tensors, self.model.arguments, strict=True):
            for size, extent in zip(tensor.shape, layout.extents or layout.shape, strict=True):
                if isinstance(size, torch.SymInt):
                    check(size == symbolic(extent, sizes))
        for gap in self.model.assumed:
            check(symbolic(gap, sizes) == 0)

    def empty_results(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        sizes, pairs = self._sizes(tensors), zip(self.model.results, self._example.results, strict=True)
        return [empty([symbolic(size, sizes) for size in own.traced_shape], like, tensors) for own, like in pairs]

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if (key := native().describe(tuple(tensors))) is None:
            return self._launch(tensors)(tensors)
        return (self._launches.get(key) or remember(self._launches, key, self._launch(tensors), len(tensors)))(tensors)

    def inline(self, values: Sequence[Value]) -> list[Value]:
        pairs = zip(values, self.layouts, strict=True)
        leaves = [converted(value, value.element, Origin.NUMBERS) if own.weak else value for value, own in pairs]
        return flatten(self.flat.inline(leaves))[0]

    def layouts_of(self, tensors: Sequence[torch.Tensor]) -> Layouts:
        """A number comes as a tensor, and stays weak."""
        pairs = zip(self.layouts, tensors, strict=True)
        return tuple([own if own.weak else layout_of_tensor(tensor) for own, tensor in pairs])

    def _launch(self, tensors: Sequence[torch.Tensor]) -> Run:
        layouts = self.layouts_of(tensors)
        self._require("takes", self.model.arguments, layouts, tensors)
        results = self.flat.variant(layouts).results
        self._require("gives", self.model.results, results, tensors)
        run = self._serve(self.flat, layouts)
        strides = [tuple(dense_strides(x.shape, y.order)) for x, y in zip(results, self._example.results, strict=True)]
        return lambda tensors: [*map(_with_strides, run(tensors), strides)]

    def _require(self, verb: str, patterns: Layouts, found: Layouts, tensors: Sequence[torch.Tensor]) -> None:
        ranks = [tensor.ndim for tensor in tensors] == [len(layout.shape) for layout in self.layouts]
        if not ranks or _types([layout.at(self._sizes(tensors)) for layout in patterns]) != _types(found):
            raise error(ShapeError, f"in this graph {self.flat.name} {verb} {list(patterns)}, and not {list(found)}")

    def _sizes(self, tensors: Sequence[torch.Tensor]) -> dict[Symbol, Any]:
        pairs = zip(self.model.arguments, tensors, strict=True)
        places = [pair for layout, tensor in pairs for pair in zip(layout.extents or (), tensor.shape, strict=False)]
        return {extent: size for extent, size in reversed(places) if isinstance(extent, Symbol)}

    def _traced(self, numbers: Sequence[int]) -> Variant | None:
        example, pairs = self._example, list(zip(self.layouts, self.axes, strict=True))
        if not numbers:
            return example if example.general is example else example.at(self.layouts)
        hints = {n: size for layout, axes in pairs for n, size in zip(axes, layout.shape, strict=True)}
        symbols: dict[int | None, Symbol] = {n: Symbol(f"N{n}", (0, max(LONGEST, hints[n])), hints[n]) for n in numbers}
        patterns = tuple(layout.with_extents([*map(symbols.get, axes, layout.shape)]) for layout, axes in pairs)
        model = Variant(
            example.name, functools.partial(self.flat.record, specialises=True), patterns, example.texts, ""
        )
        results = [result.at(model.sizes) for result in model.results]
        return model if (model.structure, _types(results)) == (example.structure, _types(example.results)) else None


def _types(layouts: Sequence[Layout]) -> list[Any]:
    return [(layout.dtype, layout.shape) for layout in layouts]


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """The graph was promised these."""
    return tensor if tensor.stride() == strides else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
