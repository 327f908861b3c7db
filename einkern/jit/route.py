"""Launching: a variant at the exact strides of a call, with new results or into `out=`."""

from collections.abc import Sequence
from types import BuiltinFunctionType
from typing import Any, TypeVar

import numpy as np

from einkern.errors import NotBuiltError, ShapeError, TraceError
from einkern.jit import overlap
from einkern.jit.arguments import Launch, Leaves, admit, is_addressable, view_as_numpy
from einkern.jit.layout import Layout, dense_strides
from einkern.jit.variant import Layouts, Variant
from einkern.language import tree
from einkern.language.sites import error
from einkern.runtime.executable import Allocation, Executable
from einkern.runtime.native import native

K = TypeVar("K")
V = TypeVar("V")

_MOST_REMEMBERED = 256


def remember(table: dict[K, V], key: K, value: V) -> V:
    """Strides can differ without end at one signature, and what is forgotten here is cheap to make again."""
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
    table[key] = value
    return value


class Route:
    """Serves every tuple of items that `Native.describe` cannot tell from the one it was made for."""

    def __init__(self, variant: Variant, items: Leaves, borrows_threads: bool = False) -> None:
        self.variant, self._borrows_threads = variant, borrows_threads
        self._symbols = [*variant.sizes.values(), *_run_time_strides(variant.arguments, items)]
        self._writers: dict[bytes | None, Writer] = {}
        self._launch: Launch | None = None

    def launch(self) -> Launch:
        """From items to new results. For an op with one result and no checks, this is the native function itself."""
        if self._launch is None:
            variant = self.variant
            is_bare = not variant.checks and variant.structure == tree.flatten(0)[1]
            run = self.launcher(variant.results, [], variant.results + variant.checks, unwraps=is_bare)
            self._launch = run if is_bare else lambda items: variant.finish(run(items))
        return self._launch

    def write(self, items: Leaves, outputs: Leaves) -> None:
        """Runs into `outputs`, through a temporary for each that compiled code cannot write directly."""
        key = native().describe(outputs)
        writer = self._writers.get(key)
        if writer is None:
            writer = Writer(self, items, outputs)
            if key is not None:
                remember(self._writers, key, writer)
        if indirect := writer.indirect(items, outputs):
            staged = list(outputs)
            for position in indirect:
                staged[position] = np.empty_like(
                    view_as_numpy(outputs[position]), self.variant.results[position].dtype.numpy
                )
            self.write(items, tuple(staged))
            for position in indirect:
                view_as_numpy(outputs[position])[...] = staged[position]
        else:
            self.variant.verify(writer.launch(items + outputs))

    def launcher(
        self,
        results: Layouts,
        strides: Sequence[int],
        allocated: Layouts,
        unwraps: bool = False,
        executable: Executable | None = None,
    ) -> Launch:
        try:
            executable = executable or self.variant.load(results)
        except NotBuiltError as miss:
            from einkern.aot.detours import Detour

            return Detour(self.variant, miss, unwraps, self._borrows_threads)
        return executable.launcher(
            [*self._symbols, *strides],
            [_allocation(layout) for layout in allocated],
            data_bytes=sum(layout.size_in_bytes for layout in self.variant.arguments + results),
            unwraps=unwraps,
            borrows_threads=self._borrows_threads,
        )


class Writer:
    """A route with outputs of exact strides."""

    launch: Launch

    def __init__(self, route: Route, items: Leaves, outputs: Leaves) -> None:
        variant = route.variant
        self._name = variant.name
        outputs = tuple(map(view_as_numpy, outputs))
        check_outputs(variant, [(output.dtype.name, output.shape) for output in outputs])
        if any(map(overlap.overlaps_itself, outputs)):
            raise error(ShapeError, f"an array in `out` of {variant.name} overlaps itself, as a broadcast one does")
        self._spans = overlap.spans_of([*map(admit, items), *outputs])
        self._unaddressable = {position for position, output in enumerate(outputs) if not is_addressable(output)}
        self.hazards: dict[tuple[int, int], bool] = {}  # as in `Plan`, by positions among the outputs and items
        if not self._unaddressable:
            layouts = tuple(map(Layout.of, outputs))
            self.launch = route.launcher(layouts, _run_time_strides(layouts, outputs), variant.checks)
            if self.is_native:  # a detour reads all that it needs before it writes
                first = variant.first_output_slot
                self.hazards = {(out - first, read): same for out, read, same in variant.load(layouts).image.hazards}

    @property
    def is_native(self) -> bool:
        return isinstance(self.launch, BuiltinFunctionType)

    def indirect(self, items: Leaves, outputs: Leaves) -> set[int]:
        """The positions of the outputs that need a temporary on this call."""
        arrays = items + outputs
        positions = set(self._unaddressable)
        for earlier, later in overlap.neighbours(arrays, self._spans):
            first, second, position = arrays[earlier], arrays[later], later - len(items)
            if earlier >= len(items):
                if overlap.may_overlap(view_as_numpy(first), view_as_numpy(second)):
                    raise error(
                        ShapeError,
                        f"arrays {earlier - len(items)} and {position} in `out` of {self._name} overlap each other",
                    )
            elif (same_view_will_do := self.hazards.get((position, earlier))) is not None:
                if same_view_will_do and first is second:
                    continue
                first, second = view_as_numpy(first), view_as_numpy(second)
                if not (same_view_will_do and overlap.is_same_view(first, second)) and overlap.may_overlap(
                    first, second
                ):
                    positions.add(position)
        return positions


def check_outputs(variant: Variant, outputs: Sequence[tuple[str, tuple[int, ...]]]) -> None:
    """Each output is given as (name of its dtype, shape). Nothing is cast and nothing broadcasts."""
    for (dtype, shape), result in zip(outputs, variant.results, strict=True):
        if shape != result.shape:
            raise error(ShapeError, f"{variant.name} returns the shape {result.shape} where `out` has {shape}")
        if dtype != result.dtype.name:
            raise error(TraceError, f"{variant.name} returns {result.dtype} where `out` has {dtype}")


def _run_time_strides(layouts: Layouts, items: Sequence[Any]) -> list[int]:
    loose = [(layout, item) for layout, item in zip(layouts, items, strict=True) if None in layout.strides]
    return [stride for layout, item in loose for stride in layout.run_time_strides(view_as_numpy(item))]


def _allocation(layout: Layout) -> Allocation:
    strides = dense_strides(layout.shape, layout.order)
    return Allocation(layout.dtype.numpy, layout.shape, tuple(step * layout.dtype.size for step in strides))
