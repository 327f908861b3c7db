"""A GPU as the device that a launcher runs on."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from einkern.errors import DeviceError
from einkern.interop.cuda.libraries import Library, Maker
from einkern.ir.dtypes import UINT8
from einkern.ir.gpu import VECTOR_BYTES, GpuTarget
from einkern.jit import sources
from einkern.jit.arguments import Launch, Leaves, admit
from einkern.jit.launcher import Device, Hazards
from einkern.jit.layout import Layout, Layouts, NumpyArray
from einkern.jit.op import Op
from einkern.jit.variant import Variant
from einkern.language.checks import PASSED
from einkern.language.sites import error
from einkern.runtime.cuda import arrays
from einkern.runtime.cuda.arrays import DeviceArray
from einkern.runtime.cuda.driver import Driver, Stream
from einkern.runtime.cuda.executable import GpuExecutable, Queue, assertion
from einkern.runtime.cuda.image import GpuImage
from einkern.runtime.cuda.pool import pool_of


@Op
def _copy(array: Any) -> Any:
    return array


class Gpu(Device):
    """Its items are numbers and views. All those name the call's stream, and the one at `model` its allocator."""

    def __init__(self, driver: Driver, library: Library, model: int) -> None:
        self.driver, self._library, self._model = driver, library, model

    @property
    def address(self) -> Callable[[Any], int]:
        return operator.attrgetter("_address")

    @property
    def stream(self) -> Callable[[Any], Stream]:
        return operator.attrgetter("_stream")

    def maker(self, layout: Layout) -> Maker:
        return self._library.maker(layout, self.driver)

    def view(self, item: Any) -> DeviceArray | None:
        """None for what is on the host."""
        return item if isinstance(item, DeviceArray) else None

    def require(self, items: Leaves, inputs: int) -> None:
        for position, item in enumerate(items):
            require_on(self.driver, item, self.view(item), is_output=position >= inputs)

    def outline(self, item: Any) -> NumpyArray | None:
        view = self.view(item)
        return arrays.outline(view).view(view.dtype) if view else None

    def empty(self, layout: Layout, beside: Any) -> Any:
        return self.maker(layout)(beside)

    def copy(self, source: Any, output: Any) -> None:
        read, written = (layout_of_view(view) for view in map(self.view, (source, output)) if view)
        variant = _copy._parse((source,), {})[0].variant((read,))
        launch, _ = type(self)(self.driver, self._library, 1).bind(variant, (written,), (source, output), False)
        launch((source, output))

    def load_on_gpu(self, variant: Variant, results: Layouts, target: GpuTarget) -> GpuExecutable:
        def link() -> GpuExecutable:
            image = GpuImage.from_bytes(sources.build(variant, results, target)[1])
            return GpuExecutable(image, len(variant.arguments), variant.frozen, self.driver)

        return sources.load(variant, results, (target, self.driver), link)

    def bind(self, variant: Variant, results: Layouts, given: Leaves, unwraps: bool) -> tuple[Launch, Hazards]:
        driver, count, inputs, views = self.driver, len(given), len(variant.arguments), list(map(self.view, given))
        self.require(given, inputs)
        slots = [*enumerate(views[:inputs]), *enumerate(views[inputs:], variant.first_output_slot)]
        by_value = [slot for slot, view in slots if not view]
        unaligned = [slot for slot, view in slots if view and view.ndim and view._address % VECTOR_BYTES]
        target = GpuTarget(driver.capability, tuple(by_value), tuple(unaligned))
        if variant.frozen and not driver.is_capturing(self.stream(given[self._model])):
            pool_of(driver).trim()
        executable = self.load_on_gpu(variant, results, target)
        pairs = list(zip(variant.arguments + results, views, strict=False))
        strides = [step for layout, view in pairs if view for step in layout.run_time_strides(view)]
        readers = [
            ("Q", self.address) if view else _reader(item, layout)
            for (layout, view), item in zip(pairs, given, strict=True)
        ]
        makers = [self.maker(layout) for layout in results] if count == inputs else []
        letters = "".join(letter for letter, _ in readers) + "Q" * len(makers)
        queue = Queue(executable, letters, [*variant.sizes.values(), *strides], checks=len(variant.checks))
        workspace = self.maker(Layout.dense(UINT8, (queue.workspace_bytes,))) if queue.workspace_bytes else None
        address, stream_of, model, reads = self.address, self.stream, self._model, [read for _, read in readers]
        outcomes, call, run = _Outcomes(variant, driver) if variant.checks else None, operator.call, queue.__call__

        def launch(items: Leaves) -> Any:
            beside = items[model]
            made = [*map(call, makers, itertools.repeat(beside))]
            start = address(_kept := workspace(beside)) if workspace else 0
            run(stream := stream_of(beside), *map(call, reads, items), *map(address, made), start)
            if outcomes:
                return *made, *outcomes.read(start, stream)
            return made[0] if unwraps else made

        return launch, executable.image.hazards


class _Outcomes:
    """Of a variant's checks. A CUDA graph cannot wait for them, so there a failed one is an assertion on the GPU."""

    def __init__(self, variant: Variant, driver: Driver) -> None:
        self._name, self._checks, self._driver = variant.name, variant.run_time_checks, driver
        self._assertions: list[Queue] = []

    def read(self, address: int, stream: Stream) -> Sequence[int]:
        driver, found = self._driver, np.full(len(self._checks), PASSED, np.int64)
        with driver.current():
            if not driver.is_capturing(stream):
                driver.download(found.view(np.uint8), address, stream)
                return list(found)
        self._assertions = self._assertions or [
            assertion(driver, PASSED, check.summary, file, self._name, line)
            for check in self._checks
            for file, line in [check.site]
        ]
        for position, queue in enumerate(self._assertions):
            queue(stream, address + 8 * position, 0)
        return list(found)


@contextmanager
def visiting(views: Sequence[DeviceArray], driver: Driver, stream: Stream) -> Iterator[None]:
    """Round work on `stream` that uses arrays which other streams make, read or free.

    Each of those waits in turn, and the arrays live until the work has run. A captured graph runs at a time of its
    owner's choosing, so neither applies there.
    """
    with driver.current():
        is_queued = not driver.is_capturing(stream)
        others = {view._stream for view in views} - {stream} if is_queued else set()
        for other in others:
            driver.order(other, stream)
    try:
        yield
    finally:
        with driver.current():
            for other in others:
                driver.order(stream, other)
            if is_queued and (borrowed := [view for view in views if view._is_borrowed]):
                driver.hold(borrowed, stream)


def require_on(driver: Driver, item: Any, view: DeviceArray | None, is_output: bool = False) -> None:
    """Numbers and 0-d arrays may stay on the host: they become parameters of the kernels."""
    name = f"cuda:{driver.ordinal}"
    if not view:
        if is_output or np.ndim(item):
            what = "`out`" if is_output else "an argument"
            problem = f'{what} is on the CPU and other arrays are on {name}; use `ek.to_device(array, "{name}")`'
            raise error(DeviceError, problem)
    elif view.device != name:
        raise error(DeviceError, f"the arrays are on {name} and {view.device}; move them to one with `ek.to_device`")
    elif view._driver is not driver:
        raise error(
            DeviceError,
            "a GPUArray and another kind of array are in different CUDA contexts;"
            " make PyCUDA use the shared one with `import pycuda.autoprimaryctx`",
        )
    elif any(number % view.itemsize for number in (view._address, *view.strides)):
        raise error(DeviceError, f"a GPU cannot address {view}, whose elements are misaligned; pass a copy")


def layout_of_view(view: DeviceArray) -> Layout:
    return Layout.strided(view._element, view.shape, [stride // view.itemsize for stride in view.strides])


def _reader(item: Any, layout: Layout) -> tuple[str, Callable[[Any], float]]:
    """For items like this one, which is on the host: how `struct` packs their cell, and what it packs."""
    if isinstance(item, int):
        return "q", int
    if isinstance(item, float) and layout.dtype.size == 8:
        return "d", float
    return "Q", lambda item: int(np.asarray(admit(item), layout.dtype.numpy).view(f"u{layout.dtype.size}"))
