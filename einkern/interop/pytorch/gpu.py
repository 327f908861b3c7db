"""CUDA tensors. A call runs on PyTorch's current stream, and takes all of its memory from PyTorch's allocator."""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from einkern.errors import ShapeError
from einkern.interop.cuda.device import Gpu, require_on, visiting
from einkern.interop.cuda.libraries import OWN, Maker, library_of
from einkern.interop.pytorch.memory import torch_dtype
from einkern.interop.releases import OLDEST_TORCH, private_parts_of
from einkern.jit.arguments import Leaves
from einkern.jit.layout import Layout, dense_strides
from einkern.jit.op import Op
from einkern.language.operands import element_type
from einkern.language.sites import error
from einkern.runtime.cuda.arrays import DeviceArray
from einkern.runtime.cuda.driver import DEFAULT_STREAM, Stream, primary_driver

with private_parts_of(torch, OLDEST_TORCH):
    current_stream: Callable[[int], Stream] = torch._C._cuda_getCurrentRawStream
    _current_device = torch._C._cuda_getDevice
    _empty_on_current_device = operator.attrgetter("_dynamo.guards._empty_strided_cuda")(torch._C)


class _TensorGpu(Gpu):
    """Its items are numbers and tensors."""

    @property
    def address(self) -> Callable[[Any], int]:
        return torch.Tensor.data_ptr

    @property
    def stream(self) -> Callable[[Any], Stream]:
        ordinal = self.driver.ordinal
        return lambda _: current_stream(ordinal)

    def maker(self, layout: Layout) -> Maker:
        shape, strides = layout.shape, tuple(dense_strides(layout.shape, layout.order))
        dtype, ordinal = torch_dtype(layout), self.driver.ordinal

        def make(_: Any) -> Any:
            if _current_device() == ordinal:
                return _empty_on_current_device(shape, strides, dtype)  # as Inductor does, in half the time
            return torch.empty_strided(shape, strides, dtype=dtype, device=f"cuda:{ordinal}")

        return make

    def view(self, item: Any) -> DeviceArray | None:
        if not (isinstance(item, torch.Tensor) and item.is_cuda):
            return None
        element, driver = element_type(item.dtype), primary_driver(item.get_device())
        strides = tuple([step * element.size for step in item.stride()])
        return DeviceArray(tuple(item.shape), strides, element, item.data_ptr(), driver, DEFAULT_STREAM, item)


def gpu_of(leaves: Sequence[Any]) -> Gpu:
    model = next(leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_cuda)
    return _TensorGpu(primary_driver(model.get_device()), OWN, 0)


@Op
def _flipped(array: Any, *, steps: tuple[int, ...]) -> Any:
    return array[tuple(slice(None, None, step) for step in steps)]


@contextmanager
def as_tensors(leaves: Leaves, visitors: Sequence[int], inputs: int, copies: bool) -> Iterator[Leaves]:
    """`leaves`, with tensors for other libraries' arrays at `visitors`. Those are safe to use within the block.

    The first `inputs` are only read. A tensor has no negative strides, so such an array goes through a copy.
    """
    driver = primary_driver(library_of(leaves[visitors[0]]).driver(leaves[visitors[0]]).ordinal)
    stream, items, views = current_stream(driver.ordinal), list(leaves), dict[int, DeviceArray]()
    for at in visitors:
        library = library_of(leaves[at])
        views[at] = library.view(leaves[at], library.driver(leaves[at]), stream)
        require_on(driver, leaves[at], views[at])
        if at >= inputs and not views[at]._writable:
            raise error(ShapeError, "`out` holds a read-only array")
    with visiting(list(views.values()), driver, stream):
        forwards = {at: _forwards(view) for at, view in views.items()}
        for at, (tensor, steps) in forwards.items():
            items[at] = _flipped(tensor, steps=steps) if -1 in steps else tensor.clone() if copies else tensor
        yield tuple(items)
        for at, (tensor, steps) in forwards.items():
            if at >= inputs and -1 in steps:
                _flipped(items[at], steps=steps, out=tensor)


def _forwards(view: DeviceArray) -> tuple[torch.Tensor, tuple[int, ...]]:
    """The same memory with no axis reversed, and -1 for each that was."""
    steps = tuple([-1 if stride < 0 else 1 for stride in view.strides])
    start = view._address + sum(
        min(stride, 0) * max(size - 1, 0) for stride, size in zip(view.strides, view.shape, strict=True)
    )
    plain = dataclasses.replace(view, strides=tuple(map(abs, view.strides)), _address=start, _writable=True)
    return from_dlpack(plain.__dlpack__(stream=-1)), steps
