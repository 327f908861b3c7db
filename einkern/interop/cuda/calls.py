"""The adapter for arrays on a GPU, other than PyTorch's."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np

from einkern.errors import DeviceError
from einkern.interop.cuda.device import Gpu, layout_of_view, visiting
from einkern.interop.cuda.libraries import OWN, PRODUCER, library_of, view_of
from einkern.ir.gpu import VECTOR_BYTES
from einkern.jit.arguments import GPU_RANK, Adapter, ByType, Launch, Leaves, admit, is_on_gpu, layout_of
from einkern.jit.flat_op import FlatOp
from einkern.jit.launcher import Writer, launcher
from einkern.jit.layout import Layout, NumpyArray
from einkern.jit.memo import remember
from einkern.language import tree
from einkern.language.sites import error
from einkern.runtime.cuda import arrays
from einkern.runtime.cuda.arrays import DeviceArray
from einkern.runtime.cuda.driver import Driver


class _GpuArrays(Adapter):
    rank = GPU_RANK

    def view(self, leaf: Any) -> NumpyArray:
        raise error(DeviceError, 'this needs arrays on the host, and one is on a GPU; use `ek.to_device(array, "cpu")`')

    def read(self, leaf: Any) -> NumpyArray:
        return arrays.download(view_of(leaf))

    def layout(self, leaf: Any) -> Layout:
        return layout_of_view(view_of(leaf))

    def bind(self, flat: FlatOp, leaves: Leaves, out: Any) -> Launch:
        outputs, structure = tree.flatten(out)
        given = (*leaves, *outputs)
        places = tuple([library_of(leaf) if is_on_gpu(leaf) else None for leaf in given])
        are_ready = tuple([place is OWN or type(x) in (float, bool) for place, x in zip(places, given, strict=True)])
        calls: _Calls = flat.derived(_Calls, places, are_ready, len(leaves), None if out is None else structure)
        # An array of a DLPack producer may be anywhere, whatever its type.
        is_settled = PRODUCER not in places and all(
            place or _is_host_type(x) for place, x in zip(places, given, strict=True)
        )
        return calls if is_settled else calls.__call__


GPU_ARRAYS = _GpuArrays()


class _Calls(ByType):
    """With the library of each array, or None for what is on the host. Some need no conversion.

    The first `count` are the arguments.
    """

    def __init__(
        self, flat: FlatOp, libraries: tuple[Any, ...], are_ready: tuple[bool, ...], count: int, out: Hashable
    ) -> None:
        self._flat, self._libraries, self._count, self._out = flat, libraries, count, out
        self._library = home = max(filter(None, libraries), key=lambda library: library.rank)
        self._model = libraries.index(home)
        self._foreign = [(at, library) for at, library in enumerate(libraries) if not are_ready[at]]
        self._visitors = [at for at, each in enumerate(libraries) if each and not (each is home and home.is_ordered)]
        self._launches: dict[Hashable, Launch] = {}

    def __call__(self, leaves: Leaves) -> Any:
        if len(leaves) != len(self._libraries):
            leaves = tuple([leaf for leaf in leaves if leaf is not None])
        items, home, model = leaves, self._library, leaves[self._model]
        if self._foreign:
            stream, views = home.stream(model, driver := home.driver(model)), list(leaves)
            for at, library in self._foreign:
                leaf = leaves[at]
                views[at] = library.view(leaf, library.driver(leaf), stream) if library else admit(leaf)
            items = tuple(views)
        key = tuple(map(_outline, items))
        launch = self._launches.get(key) or remember(self._launches, key, self._bind(items), len(items))
        if not self._visitors:
            return launch(items) if home is OWN else self._exported(launch(items), model)
        views = list(items)
        with visiting([items[at] for at in self._visitors], driver, stream):
            for at in self._visitors:
                views[at] = dataclasses.replace(items[at], _stream=stream)
            results = launch(tuple(views))
        return self._exported(results, model)

    def _exported(self, results: Any, model: Any) -> Any:
        export = self._library.export
        if type(results) is DeviceArray:
            return export(results, model)
        return tree.map_leaves(lambda result: export(result, model), results)

    def _bind(self, items: Leaves) -> Launch:
        driver: Driver = items[self._model]._driver
        gpu, inputs = Gpu(driver, self._library, self._model), items[: self._count]
        variant = self._flat.variant(tuple(map(layout_of, inputs)))
        if self._out is None:
            return launcher(variant, items, gpu)
        return Writer(variant, inputs, tree.unflatten(self._out, items[self._count :]), gpu)


def _outline(item: Any) -> object:
    if type(item) is DeviceArray:
        return item.shape, item.strides, item._element, item._driver, item._writable, item._address % VECTOR_BYTES
    return (item.dtype, item.shape) if isinstance(item, np.ndarray) else type(item)


def _is_host_type(leaf: Any) -> bool:
    return isinstance(leaf, int | float | np.ndarray | np.generic)
