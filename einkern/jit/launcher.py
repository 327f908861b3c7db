"""Launching a variant at the exact strides of a call, with new results or into `out=`, on any device."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from einkern.errors import NotBuiltError, ShapeError, TraceError
from einkern.jit import fallback, overlap, sources
from einkern.jit.arguments import Launch, Leaves, admit, is_addressable, view_as_numpy
from einkern.jit.layout import Layout, Layouts, NumpyArray
from einkern.jit.variant import Variant
from einkern.language import tree
from einkern.language.sites import error
from einkern.runtime.executable import Executable, result_record
from einkern.runtime.image import Image
from einkern.runtime.native import native
from einkern.runtime.targets import host_target

Hazards = Sequence[tuple[int, int, bool]]  # as in `Image`


class Device:
    """Where a call runs. This class is the host, whose items are what `Native.describe` knows."""

    def __init__(self, borrows_threads: bool = False) -> None:
        self._borrows_threads = borrows_threads

    def bind(self, variant: Variant, results: Layouts, arrays: Leaves, unwraps: bool) -> tuple[Launch, Hazards]:
        """Code that takes arrays like these, which are the inputs and then either all of the outputs or none.

        It gives a tuple of the other outputs and the outcomes of the checks, or if it `unwraps`, the only one.
        """
        made = variant.checks if len(arrays) > len(variant.arguments) else results + variant.checks
        try:
            executable = self.load(variant, results)
        except NotBuiltError as miss:
            return self._through_twin(variant, miss, unwraps), ()
        layouts, symbols = variant.arguments + results, list(variant.sizes.values())
        for layout, array in zip(layouts, arrays, strict=False):
            symbols += layout.run_time_strides(view_as_numpy(array)) if None in layout.strides else ()
        allocations = [result_record(x.dtype.numpy, x.shape, x.dense_byte_strides) for x in made]
        size = sum(layout.size_in_bytes for layout in layouts)
        run = executable.launcher(symbols, allocations, size, unwraps=unwraps, borrows_threads=self._borrows_threads)
        return run, executable.image.hazards

    def load(self, variant: Variant, results: Layouts) -> Executable:
        def link() -> Executable:
            return variant.link(Image.from_bytes(sources.build(variant, results, host_target())[1]), results)

        return sources.load(variant, results, "cpu", link)

    @property
    def address(self) -> Callable[[Any], int]:
        """Of an array's first element."""
        return native().address

    def require(self, items: Leaves, inputs: int) -> None:
        """Raises unless kernels can reach these. The first `inputs` are only read."""

    def outline(self, item: Any) -> NumpyArray | None:
        """An array with the address, dtype, shape and strides of `item`, if kernels read that from memory."""
        return None if isinstance(item, int | float) else item if isinstance(item, np.ndarray) else view_as_numpy(item)

    def empty(self, layout: Layout, beside: Any) -> Any:
        memory = np.empty(layout.size_in_bytes, np.uint8)
        return np.ndarray(layout.shape, layout.dtype.numpy, memory, 0, layout.dense_byte_strides)

    def copy(self, source: Any, output: Any) -> None:
        view_as_numpy(output)[...] = source

    def _through_twin(self, variant: Variant, miss: NotBuiltError, unwraps: bool) -> Launch:
        """Runs code that was built for other layouts, on copies. It reads all that it needs before it writes."""
        for twin in fallback.twins(variant):
            try:
                self.load(twin, twin.results)
                break
            except NotBuiltError:
                continue
        else:
            raise miss
        count, run = len(variant.results), None

        def launch(arrays: Leaves) -> Any:
            nonlocal run
            given = [array for array in arrays if array is not None]
            inputs = tuple(map(fallback.fitted, map(admit, given), variant.arguments, twin.arguments))
            run = run or self.bind(twin, twin.results, inputs, False)[0]
            made = run(inputs)
            for output, result in zip(given[len(inputs) :], made, strict=False):
                self.copy(result, output)
            results = map(fallback.fitted, made, twin.results, variant.results) if len(given) == len(inputs) else ()
            return next(iter(results)) if unwraps else (*results, *made[count:])

        return launch


HOST = Device()


def launcher(variant: Variant, items: Leaves, device: Device = HOST, assembles: bool = True) -> Launch:
    """From items like these to new results, nested or else in a sequence. Often this is the native function itself."""
    is_bare = assembles and variant.structure == tree.LEAF
    run = device.bind(variant, variant.results, items, is_bare and not variant.checks)[0]
    if not variant.checks and (is_bare or not assembles):
        return run
    finish = variant.assemble if assembles else list
    return lambda items: finish(variant.verified(run(items)))


class Writer:
    """A launcher with `out=`. It takes items like these, then arrays like those of `out`, in their order there.

    An output that compiled code cannot write directly, as when it overlaps an input, goes through a temporary.
    """

    def __init__(self, variant: Variant, items: Leaves, out: Any, device: Device = HOST) -> None:
        self._variant, self._device, self._inputs = variant, device, len(items)
        given, structure = tree.flatten(out)
        places = [*range(len(items)), *variant.leaves_of(tree.unflatten(structure, range(len(items), 1 << 30)))]
        self._arrange = None if places == sorted(places) else operator.itemgetter(*places)
        arrays = self._arrange((*items, *given)) if self._arrange else (*items, *given)
        device.require(arrays, len(items))
        views = list(map(device.outline, arrays))
        outputs: list[Any] = views[len(items) :]
        if not all(output.flags.writeable for output in outputs):
            raise error(ShapeError, f"`out` of {variant.name} holds a read-only array")
        self._unaddressable = {at for at, output in enumerate(outputs) if not is_addressable(output)}
        self._layouts = tuple([Layout.of(x if is_addressable(x) else np.empty_like(x)) for x in outputs])
        check_outputs(variant, self._layouts)
        if any(map(overlap.overlaps_itself, outputs)):
            raise error(ShapeError, f"an array in `out` of {variant.name} overlaps itself, as a broadcast one does")
        self._spans, self._address = overlap.spans_of(views), device.address
        self.run, hazards = device.bind(variant, self._layouts, arrays, False)
        self.hazards = {(out - variant.first_output_slot, read): same for out, read, same in hazards}
        self._last: tuple[list[int] | None, frozenset[int]] = None, frozenset()
        self._staging: dict[frozenset[int], Writer] = {}

    def __call__(self, arrays: Leaves) -> None:
        arrays = self._arrange(arrays) if self._arrange else arrays
        address, (before, staged) = self._address, self._last
        addresses = [address(arrays[position]) for position, _, _ in self._spans]
        if addresses != before:
            self._last = _, staged = addresses, self._to_stage(arrays, addresses)
        if not staged:
            self._variant.verified(self.run(arrays))
            return
        items, outputs = arrays[: self._inputs], list(arrays[self._inputs :])
        for at in staged:
            dtype, shape, *_ = self._layouts[at]
            outputs[at] = self._device.empty(Layout.dense(dtype, shape, self._layouts[at].order), outputs[at])
        if staged not in self._staging:  # other layouts make another plan, with hazards of its own
            self._staging[staged] = Writer(self._variant, items, self._variant.assemble(outputs), self._device)
        self._staging[staged]((*items, *outputs))
        for at in staged:
            self._device.copy(outputs[at], arrays[self._inputs + at])

    def _to_stage(self, arrays: Leaves, addresses: list[int]) -> frozenset[int]:
        """The positions of the outputs that need a temporary at these addresses."""
        staged, count, outline = set(self._unaddressable), self._inputs, self._device.outline
        for earlier, later in overlap.neighbours(addresses, self._spans):
            if earlier >= count and overlap.may_overlap(outline(arrays[earlier]), outline(arrays[later])):
                both = f"{earlier - count} and {later - count}"
                raise error(ShapeError, f"arrays {both} in `out` of {self._variant.name} overlap each other")
            may_be_same = self.hazards.get((later - count, earlier)) if earlier < count else None
            if may_be_same is not None and not (may_be_same and arrays[earlier] is arrays[later]):
                pair = outline(arrays[earlier]), outline(arrays[later])
                if not (may_be_same and overlap.is_same_view(*pair)) and overlap.may_overlap(*pair):
                    staged.add(later - count)
        return frozenset(staged)


def check_outputs(variant: Variant, outputs: Sequence[Layout]) -> None:
    """Nothing is cast and nothing broadcasts."""
    for output, result in zip(outputs, variant.results, strict=True):
        if output.shape != result.shape:
            raise error(ShapeError, f"{variant.name} returns the shape {result.shape} where `out` has {output.shape}")
        if output.dtype is not result.dtype:
            raise error(TraceError, f"{variant.name} returns {result.dtype} where `out` has {output.dtype}")
