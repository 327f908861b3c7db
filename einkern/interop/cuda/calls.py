"""Calls on a GPU: the adapter for its arrays, and the device that a launcher runs on."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from einkern.errors import DeviceError
from einkern.interop.cuda.places import Place
from einkern.ir.dtypes import INT64
from einkern.ir.gpu import VECTOR_BYTES, GpuTarget
from einkern.jit import sources
from einkern.jit.arguments import GPU_RANK, Adapter, Launch, Leaves, admit, is_on_gpu, layout_of
from einkern.jit.flat_op import FlatOp
from einkern.jit.launcher import Device, Hazards, Writer, launcher
from einkern.jit.layout import Layout, Layouts, NumpyArray
from einkern.jit.op import Op
from einkern.jit.variant import Variant
from einkern.language import tree
from einkern.language.sites import error
from einkern.runtime.cuda import arrays
from einkern.runtime.cuda.arrays import DeviceArray
from einkern.runtime.cuda.executable import GpuExecutable
from einkern.runtime.cuda.image import GpuImage


class _GpuArrays(Adapter):
    rank = GPU_RANK

    def view(self, leaf: Any) -> NumpyArray:
        raise error(DeviceError, 'this needs arrays on the host, and one is on a GPU; use `ek.to_device(array, "cpu")`')

    def read(self, leaf: Any) -> NumpyArray:
        return arrays.download(Place.of([leaf]).view(leaf))

    def layout(self, leaf: Any) -> Layout:
        return _layout(Place.of([leaf]).view(leaf))

    def bind(self, flat: FlatOp, leaves: Leaves, out: Any) -> Launch:
        """It serves this call alone, since `Native.describe` knows no array on a GPU."""
        return lambda _: run_on_gpu(flat.variant, leaves, out)


GPU_ARRAYS = _GpuArrays()


def run_on_gpu(variant_for: Callable[[Layouts], Variant], leaves: Sequence[Any], out: Any = None) -> Any:
    """Numbers and 0-d arrays may stay on the host: they become parameters of the kernels."""
    place = Place.of(list(filter(is_on_gpu, (*leaves, *tree.flatten(out)[0]))))

    def adapt(leaf: Any, is_output: bool = True) -> Any:
        if is_on_gpu(leaf):
            return place.view(leaf)
        if not is_output and not np.ndim(item := admit(leaf)):
            return item
        what, name = "`out`" if is_output else "an argument", f"cuda:{place.driver.ordinal}"
        raise error(
            DeviceError, f'{what} is on the CPU and other arrays are on {name}; use `ek.to_device(array, "{name}")`'
        )

    items, out = tuple([adapt(leaf, is_output=False) for leaf in leaves]), tree.map_leaves(adapt, out)
    variant = variant_for(tuple(map(_layout, items)))
    with place.driver.current():
        if out is not None:
            return Writer(variant, items, out, _Gpu(place))((*items, *tree.flatten(out)[0]))
        results = launcher(variant, items, _Gpu(place), assembles=False)(items)
    return variant.assemble(list(map(place.export, results)))


@Op
def _copy(array: Any) -> Any:
    return array


class _Gpu(Device):
    """Its driver is current."""

    def __init__(self, place: Place) -> None:
        self._place = place

    def bind(self, variant: Variant, results: Layouts, given: Leaves, unwraps: bool) -> tuple[Launch, Hazards]:
        driver, stream, count = self._place.driver, self._place.stream, len(variant.arguments)
        slots = [*enumerate(given[:count]), *enumerate(given[count:], variant.first_output_slot)]
        by_value = [slot for slot, item in slots if not isinstance(item, DeviceArray)]
        unaligned = [slot for slot, x in slots if slot not in by_value and x.ndim and x._address % VECTOR_BYTES]
        target = GpuTarget(driver.capability, tuple(by_value), tuple(unaligned))

        def link() -> GpuExecutable:
            image = GpuImage.from_bytes(sources.build(variant, results, target)[1])
            return GpuExecutable(image, count, variant.frozen, driver, stream)

        def launch(items: Leaves) -> Any:
            made = tuple(map(self.empty, results)) if len(items) == count else ()
            pairs = list(zip(variant.arguments + results, items + made, strict=True))
            return *made, *self._run(executable, variant, pairs)

        executable = sources.load(variant, results, (target, driver), link)
        return launch, executable.image.hazards

    def outlines(self, given: Leaves) -> Leaves:
        return tuple([arrays.outline(x).view(x.dtype) if isinstance(x, DeviceArray) else x for x in given])

    def empty(self, layout: Layout) -> DeviceArray:
        return self._place.empty(layout)

    def copy(self, source: Any, output: Any) -> None:
        _copy(source, out=output)

    def _run(self, executable: GpuExecutable, variant: Variant, pairs: list[tuple[Layout, Any]]) -> Sequence[Any]:
        """Returns the outcomes of the checks."""
        driver, stream, inputs = self._place.driver, self._place.stream, len(variant.arguments)
        views = [(layout, item) for layout, item in pairs if isinstance(item, DeviceArray)]
        cells = [item._address if isinstance(item, DeviceArray) else _bits(item, layout) for layout, item in pairs]
        count = len(variant.checks)
        outcomes = arrays.empty(INT64, (count,), (INT64.size,), driver, stream) if count else None
        if outcomes:
            cells += range(outcomes._address, outcomes._address + count * INT64.size, INT64.size)
        cells += [*variant.sizes.values(), *(step for layout, item in views for step in layout.run_time_strides(item))]
        # Each array's own stream waits in turn, so that it is safe to read, overwrite or free there afterwards.
        others = {item._stream for _, item in views} - {stream}
        for other in others:
            driver.order(other, stream)
        executable.run(cells[:inputs], cells[inputs:], stream)
        for other in others:
            driver.order(stream, other)
        return list(arrays.download(outcomes)) if outcomes else ()


def _layout(item: Any) -> Layout:
    if not isinstance(item, DeviceArray):
        return layout_of(item)
    return Layout.strided(item._element, item.shape, [stride // item.itemsize for stride in item.strides])


def _bits(item: Any, layout: Layout) -> int:
    return int(np.asarray(item, layout.dtype.numpy).view(f"u{layout.dtype.size}"))
