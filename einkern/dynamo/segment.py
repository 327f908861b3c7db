"""A run of nodes on one device that compiles as one op."""

import copy
import functools
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

from einkern import progress
from einkern.aten.folding import Folded
from einkern.dynamo import sizes
from einkern.dynamo.freezing import Folds
from einkern.dynamo.importer import Importer
from einkern.dynamo.nodes import device_of, mutates, value_of
from einkern.errors import BoundsError, DivisionError
from einkern.interop.pytorch.memory import layout_of_tensor, outline_of
from einkern.interop.pytorch.private import is_zero_tensor
from einkern.interop.pytorch.runner import device_for
from einkern.interop.pytorch.sizes import varies
from einkern.ir.nodes import Precision
from einkern.jit.arguments import Leaves, admit, layout_of
from einkern.jit.bench import Timing, measure
from einkern.jit.compiled import collector_paused
from einkern.jit.launcher import Writer
from einkern.jit.layout import Layout, Layouts, NumpyArray
from einkern.jit.memo import remember
from einkern.jit.variant import Variant
from einkern.language import tracing
from einkern.language.operands import frozen_array, whole
from einkern.runtime.native import native

Launch = Callable[[Leaves], list[torch.Tensor]]

_describe = native().describe


class Untraceable(Exception):
    """Its argument says why, for each node that turned out to be so."""


class _Trace(NamedTuple):
    variant: Variant  # without the values of the frozen inputs
    extents: sizes.Extents


class _Instance:
    """What depends on the values of the frozen inputs."""

    def __init__(self, frozen: list[NumpyArray]) -> None:
        self.frozen = frozen
        self.variants: dict[Variant, Variant] = {}
        self.launches: dict[Hashable, Launch] = {}


class Segment:
    """It is traced at its first call, when the strides of its inputs and the sizes to tune for are known.

    `nodes` are in order, with the views that they use. They read `inputs`, `frozen` and the values of `symbols`.
    """

    def __init__(
        self,
        name: str,
        nodes: Sequence[Node],
        outputs: Sequence[Node],
        constants: Collection[Node],
        ranges: Any,
        precision: Precision,
    ) -> None:
        self.name, self.nodes, self.outputs, self._ranges = name, nodes, outputs, ranges
        self._precision, own = precision, set(nodes)
        read = list(dict.fromkeys(arg for node in nodes for arg in node.all_input_nodes if arg not in own))
        given = [node for node in read if not isinstance(value_of(node), torch.SymInt | int | float)]
        self.frozen = [node for node in given if node in constants]
        self.inputs = [node for node in given if node not in constants]
        self._expressions = list(dict.fromkeys(sizes.expressions_in([*map(value_of, (*read, *nodes))])))
        strides = [step.node.expr for node in outputs for step in value_of(node).stride() if varies(step)]
        self.symbols = sorted({s for expr in (*self._expressions, *strides) for s in expr.free_symbols}, key=str)
        self._device = device_of(outputs[0])
        self._written = {
            at: self.inputs.index(node.all_input_nodes[0]) for at, node in enumerate(outputs) if mutates(node)
        }
        self._traces: list[_Trace] = []
        self._instances = Folds(_Instance)

    def __call__(self, items: Leaves, frozen: Sequence[torch.Tensor], values: tuple[int, ...]) -> list[torch.Tensor]:
        instance, outline = self._instances[frozen], _describe(items)
        if outline is None and any(map(operator.is_not, plain := tuple(map(_plain, items)), items)):
            results = self(plain, frozen, values)
            for at, place in self._written.items():
                is_written = results[at].data_ptr() == items[place].data_ptr()
                results[at] = items[place] if is_written else items[place].copy_(results[at])
            return results
        key = outline or tuple(map(outline_of, items)), values
        if (launch := instance.launches.get(key)) is None:
            with collector_paused():
                launch = self._launch(instance, items, dict(zip(self.symbols, values, strict=True)))
            remember(instance.launches, key, launch, len(items) + len(self.outputs))
        return launch(items)

    def timings(self, items: Leaves, frozen: Sequence[torch.Tensor], values: tuple[int, ...]) -> list[Timing]:
        """Of the kernels that this call would run on the CPU. It changes no input."""
        known = dict(zip(self.symbols, values, strict=True))
        variant = copy.copy(self._variant(self._instances[frozen], items, known))
        if not variant.sizes:
            outputs = self._allocator(known)(items)
            given = map(layout_of_tensor, _unfolder(variant, outputs)(outputs))
            variant.results = tuple([Layout.dense(each.dtype, each.shape, each.order) for each in given])
        return (
            [] if self._device.type == "cuda" else measure(variant, tuple(map(admit, items)), borrows_threads=True)[0]
        )

    def _launch(self, instance: _Instance, items: Leaves, values: sizes.Values) -> Launch:
        variant, allocate = self._variant(instance, items, values), self._allocator(values)
        unfold = _unfolder(variant, outputs := allocate(items))
        outputs = unfold(outputs)
        device = device_for((*items, *outputs))
        run: Callable[[Leaves], Any]
        if self._written:
            run = Writer(variant, items, outputs, device)
        else:
            bound = device.bind(variant, tuple(map(layout_of_tensor, outputs)), (*items, *outputs), False)[0]

            def run(arrays: Leaves) -> None:
                variant.verified(bound(arrays))

        def launch(items: Leaves) -> list[torch.Tensor]:
            outputs = allocate(items)
            run((*items, *unfold(outputs)))
            return outputs

        return launch

    def _allocator(self, values: sizes.Values) -> Launch:
        """It makes the outputs, with the strides that PyTorch expects of them, but for those that are inputs."""

        def known(numbers: Sequence[Any]) -> list[int]:
            return [sizes.evaluate(sizes.expression(number), values) for number in numbers]

        def maker(at: int, fake: torch.Tensor) -> Callable[[], Any]:
            shape, strides = known(fake.shape), known(fake.stride())
            if at in self._written:
                return tuple
            if any(size > 1 and not step for size, step in zip(shape, strides, strict=True)):
                return functools.partial(torch.empty, shape, dtype=fake.dtype, device=fake.device)
            return functools.partial(torch.empty_strided, shape, strides, dtype=fake.dtype, device=fake.device)

        makers, written = [maker(at, value_of(node)) for at, node in enumerate(self.outputs)], self._written

        def allocate(items: Leaves) -> list[torch.Tensor]:
            outputs = [make() for make in makers]
            for at, place in written.items():
                outputs[at] = items[place]
            return outputs

        return allocate

    def _variant(self, instance: _Instance, items: Leaves, values: sizes.Values) -> Variant:
        layouts = tuple(map(self._layout, self.inputs, items))
        trace = next((trace for trace in self._traces if _serves(trace, layouts, values)), None)
        trace = trace or self._new_trace(layouts, values)
        if trace.variant not in instance.variants:
            instance.variants[trace.variant] = trace.variant.with_frozen(instance.frozen)
        variant = instance.variants[trace.variant]
        return variant.sized(trace.extents.at(values)) if variant.sizes else variant

    def _layout(self, node: Node, item: Any) -> Layout:
        """Dynamo guards the strides of what is static, so code for the CPU may count on them."""
        layout, fake = layout_of(item), value_of(node)
        if layout == Layout.dense(layout.dtype, layout.shape, layout.order) or layout.weak:
            return layout
        strides = [step * (size > 1) for size, step in zip(item.shape, item.stride(), strict=True)]
        if item.is_cpu and not any(map(varies, (*fake.shape, *fake.stride()))):
            return layout._replace(strides=tuple(strides))
        # Two strides of 1, as in a sliding window, must not pass for those of a dense array.
        return layout if None in layout.strides else layout._replace(strides=(None,) * item.ndim)

    def _new_trace(self, layouts: Layouts, values: sizes.Values) -> _Trace:
        """For round sizes, if what the trace assumes of those holds for this call's too."""
        rounded = sizes.rounded(values, [*map(value_of, self.inputs)], self._ranges)
        for typical in [values] if rounded == values else [rounded, values]:
            try:
                trace = self._trace(layouts, typical)
            except (Untraceable, BoundsError, DivisionError):
                if typical is values:
                    raise
                continue
            if _serves(trace, layouts, values):
                self._traces.append(trace)
                return trace
        raise Untraceable(dict.fromkeys(self.nodes, "no trace serves these sizes"))

    def _trace(self, layouts: Layouts, typical: sizes.Values) -> _Trace:
        extents = sizes.Extents(self._expressions, typical, self._ranges)

        def body(*given: Any) -> Any:
            known = dict(zip(self.inputs, given, strict=True))
            known |= {
                node: whole(frozen_array(*layout_of_tensor(value_of(node))[:2], np.empty(0))) for node in self.frozen
            }
            importer = Importer(known, extents, self._precision)
            for node in self.nodes:
                importer.value(node)
            if importer.failures:
                raise Untraceable(importer.failures)
            return [
                importer.whole(node) if mutates(node) else Folded.of(importer.value(node)).value
                for node in self.outputs
            ]

        def record(parameters: Sequence[tracing.Parameter]) -> tracing.Traced:
            with progress.watching(self.name, "tracing"):
                return tracing.trace(body, parameters, specialises=True)

        shapes = ([extents[size] for size in getattr(value_of(node), "shape", ())] for node in self.inputs)
        patterns = tuple(map(Layout.with_extents, layouts, shapes))
        reason = "sizes or strides that no earlier trace serves" if self._traces else f"{len(self.nodes)} operators"
        return _Trace(Variant(self.name, record, patterns, {}, reason, extents.symbols), extents)


def _serves(trace: _Trace, layouts: Layouts, values: sizes.Values) -> bool:
    known = trace.extents.at(values)
    return trace.variant.admits(known) and tuple(layout.at(known) for layout in trace.variant.arguments) == layouts


def _unfolder(variant: Variant, outputs: Sequence[torch.Tensor]) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    """A kernel writes a folded output with its axes apart, as it has them, and so needs no copy to merge them."""
    pairs = enumerate(zip(variant.results, outputs, strict=True))
    shapes = {at: result.shape for at, (result, output) in pairs if result.shape != output.shape}
    return lambda outputs: (
        [x.view(shapes[at]) if at in shapes else x for at, x in enumerate(outputs)] if shapes else outputs
    )


def _plain(item: Any) -> Any:
    """As memory that a kernel can read."""
    if not isinstance(item, torch.Tensor):
        return item
    tensor = item if type(item) in (torch.Tensor, torch.nn.Parameter) else item.as_subclass(torch.Tensor)
    if is_zero_tensor(tensor):
        return torch.zeros_like(tensor)
    return tensor.clone() if tensor.is_neg() or tensor.data_ptr() % tensor.element_size() else tensor
