"""A call on a GPU: from leaves to launches, with new results or into `out=`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from einkern.errors import DeviceError, ShapeError
from einkern.interop.cuda.places import Place
from einkern.ir.dtypes import INT64
from einkern.ir.gpu import VECTOR_BYTES, GpuTarget
from einkern.jit import overlap
from einkern.jit.arguments import GPU_RANK, Item, Kind, Launch, Leaves, admit, is_on_gpu, layout_of
from einkern.jit.form import Form
from einkern.jit.layout import Layout, NumpyArray
from einkern.jit.op import Op
from einkern.jit.route import check_outputs
from einkern.jit.variant import Layouts, Variant
from einkern.language.sites import error
from einkern.language.tree import flatten
from einkern.runtime.cuda import arrays
from einkern.runtime.cuda.arrays import DeviceArray
from einkern.runtime.cuda.executable import GpuExecutable


class _GpuArrays(Kind):
    rank = GPU_RANK

    def view(self, leaf: Any) -> NumpyArray:
        raise error(DeviceError, 'this needs arrays on the host, and one is on a GPU; use `ek.to_device(array, "cpu")`')

    def layout(self, leaf: Any) -> Layout:
        return _layout(Place.of([leaf]).view(leaf))

    def launch(self, form: Form, leaves: Leaves) -> Launch:
        def launch(leaves: Leaves) -> Any:
            call = Call(leaves)
            variant = form.variant(call.layouts)
            return variant.assemble(call.results(variant))

        return launch

    def write(self, form: Form, leaves: Leaves, out: Any) -> None:
        call = Call(leaves, flatten(out)[0])
        variant = form.variant(call.layouts)
        call.write(variant, variant.leaves_of(out))


GPU_ARRAYS = _GpuArrays()


@Op
def _copy(array: Any) -> Any:
    return array


class Call:
    """Numbers and 0-d arrays may stay on the host: they become parameters of the kernels."""

    def __init__(self, leaves: Sequence[Any], outputs: Sequence[Any] = ()) -> None:
        on_gpu = [is_on_gpu(leaf) for leaf in leaves]
        candidates = [leaf for leaf, is_there in zip(leaves, on_gpu, strict=True) if is_there]
        self.place = Place.of(candidates + list(filter(is_on_gpu, outputs)))
        self.items = [
            self.place.view(leaf) if is_there else self._from_host(leaf)
            for leaf, is_there in zip(leaves, on_gpu, strict=True)
        ]

    @property
    def layouts(self) -> Layouts:
        return tuple([_layout(item) if isinstance(item, DeviceArray) else layout_of(item) for item in self.items])

    def results(self, variant: Variant) -> list[Any]:
        place = self.place
        with place.driver.current():
            outputs = [place.empty(layout) for layout in variant.results]
            self._run(variant, variant.results, outputs)
        return [place.export(output) for output in outputs]

    def write(self, variant: Variant, leaves: Sequence[Any]) -> None:
        """Through a temporary for each output that overlaps an input in a way that matters."""
        place = self.place
        if not all(map(is_on_gpu, leaves)):
            raise self._mixed("`out`")
        outputs = [place.view(leaf) for leaf in leaves]
        check_outputs(variant, [(output._element.name, output.shape) for output in outputs])
        if not all(output._writable for output in outputs):
            raise error(ShapeError, f"`out` of {variant.name} holds a read-only array")
        with place.driver.current():
            indirect = self._indirect(variant, outputs)
            if not indirect:
                return self._run(variant, tuple(map(_layout, outputs)), outputs)
            staged = [place.empty(variant.results[n]) if n in indirect else out for n, out in enumerate(outputs)]
        self.write(variant, staged)  # other layouts make another plan, with hazards of its own
        for position in indirect:
            _copy(staged[position], out=outputs[position])

    def _indirect(self, variant: Variant, outputs: list[DeviceArray]) -> set[int]:
        outlines: list[Any] = [
            arrays.outline(a) if isinstance(a, DeviceArray) else None for a in (*self.items, *outputs)
        ]
        inputs, first = len(self.items), variant.first_output_slot
        if any(map(overlap.overlaps_itself, outlines[inputs:])):
            raise error(ShapeError, f"an array in `out` of {variant.name} overlaps itself, as a broadcast one does")
        image = self._load(variant, tuple(map(_layout, outputs)), outputs).image
        hazards = {(out - first, read): same for out, read, same in image.hazards}
        positions = set()
        for earlier, later in overlap.neighbours(outlines, overlap.spans_of(outlines)):
            pair, position = (outlines[earlier], outlines[later]), later - inputs
            if earlier >= inputs and overlap.may_overlap(*pair):
                both = f"{earlier - inputs} and {position}"
                raise error(ShapeError, f"arrays {both} in `out` of {variant.name} overlap each other")
            if earlier < inputs and (same_view_will_do := hazards.get((position, earlier))) is not None:
                is_harmless = same_view_will_do and overlap.is_same_view(*pair)
                positions |= {position} if not is_harmless and overlap.may_overlap(*pair) else set()
        return positions

    def _load(self, variant: Variant, results: Layouts, outputs: Sequence[DeviceArray]) -> GpuExecutable:
        slots = [*enumerate(self.items), *enumerate(outputs, variant.first_output_slot)]
        target = GpuTarget(
            self.place.driver.capability,
            by_value=tuple([slot for slot, item in slots if not isinstance(item, DeviceArray)]),
            unaligned=tuple(
                [slot for slot, a in slots if isinstance(a, DeviceArray) and a.ndim and a._address % VECTOR_BYTES]
            ),
        )
        return variant.load_on_gpu(results, target, self.place.driver, self.place.stream)

    def _run(self, variant: Variant, results: Layouts, outputs: Sequence[DeviceArray]) -> None:
        driver, stream = self.place.driver, self.place.stream
        executable = self._load(variant, results, outputs)
        pairs = list(zip((*variant.arguments, *results), (*self.items, *outputs), strict=True))
        views = [(layout, item) for layout, item in pairs if isinstance(item, DeviceArray)]
        cells = [item._address if isinstance(item, DeviceArray) else _bits(item, layout) for layout, item in pairs]
        count = len(variant.checks)
        outcomes = arrays.empty(INT64, (count,), (INT64.size,), driver, stream) if count else None
        if outcomes:
            cells += range(outcomes._address, outcomes._address + count * INT64.size, INT64.size)
        cells += variant.sizes.values()
        cells += [
            stride // item.itemsize
            for layout, item in views
            for stride, step in zip(item.strides, layout.strides, strict=True)
            if step is None
        ]
        # Each array's own stream waits in turn, so that it is safe to read, overwrite or free there afterwards.
        others = {item._stream for _, item in views} - {stream}
        for other in others:
            driver.order(other, stream)
        executable.run(cells[: len(self.items)], cells[len(self.items) :], stream)
        for other in others:
            driver.order(stream, other)
        if outcomes:
            variant.verify(list(arrays.download(outcomes)))

    def _from_host(self, leaf: Any) -> Item:
        item = admit(leaf)
        if np.ndim(item):
            raise self._mixed("an argument")
        return item

    def _mixed(self, what: str) -> Exception:
        device = f"cuda:{self.place.driver.ordinal}"
        return error(
            DeviceError, f'{what} is on the CPU and other arrays are on {device}; use `ek.to_device(array, "{device}")`'
        )


def _layout(array: DeviceArray) -> Layout:
    return Layout.strided(array._element, array.shape, [stride // array.itemsize for stride in array.strides])


def _bits(item: Item, layout: Layout) -> int:
    return int(np.asarray(item, layout.dtype.numpy).view(f"u{layout.dtype.size}"))
