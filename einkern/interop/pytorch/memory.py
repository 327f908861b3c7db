"""Tensors as NumPy arrays and back, on the same memory."""

from typing import Any

import numpy as np
import torch

from einkern.errors import DeviceError, TraceError
from einkern.interop.dlpack import Memory
from einkern.interop.pytorch.sizes import hint
from einkern.ir.dtypes import BFLOAT16
from einkern.ir.gpu import VECTOR_BYTES
from einkern.jit.layout import Layout, NumpyArray
from einkern.language.operands import element_type
from einkern.language.sites import error


def layout_of_tensor(tensor: torch.Tensor) -> Layout:
    """It needs no data. A symbolic size counts as its hint."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise error(TraceError, "ops take strided tensors, not sparse or nested ones")
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
        raise error(DeviceError, f"ops take tensors on the CPU or a CUDA device, and this one is on {tensor.device}")
    return Layout.strided(element_type(tensor.dtype), tuple(map(hint, tensor.shape)), list(map(hint, tensor.stride())))


def as_numpy(tensor: torch.Tensor) -> NumpyArray:
    """Unlike `Tensor.numpy`, this leaves the storage resizable."""
    layout = layout_of_tensor(tensor)
    if tensor.is_cuda:
        raise error(DeviceError, f"this needs tensors on the CPU, and one is on {tensor.device}; use `tensor.cpu()`")
    if tensor.is_neg():
        return np.broadcast_to(as_numpy(tensor.resolve_neg()), layout.shape)  # a copy, so it is read-only
    if tensor.numel() and not (tensor.is_cpu and tensor.untyped_storage().data_ptr()):
        raise error(DeviceError, f"this tensor on {tensor.device} has a shape, but no data to read")
    return Memory(tensor.data_ptr(), layout.dtype, layout.shape, tensor.stride(), True, tensor).as_numpy()


def as_tensor(array: NumpyArray) -> torch.Tensor:
    if array.dtype.name == BFLOAT16.name:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def outline_of(item: Any) -> object:
    """In place of `Native.describe`, for what that does not know, such as an empty tensor."""
    if not isinstance(item, torch.Tensor):
        return type(item)
    return item.shape, item.stride(), item.dtype, item.device, item.data_ptr() % VECTOR_BYTES == 0


def torch_dtype(layout: Layout) -> Any:
    return getattr(torch, layout.dtype.name)


def fits(tensor: torch.Tensor, layout: Layout) -> bool:
    """Whether code that was compiled for `layout` can read this tensor, which has its shape and dtype, in place."""
    triples = zip(layout.shape, layout.strides, tensor.stride(), strict=True)
    is_aligned = tensor.data_ptr() % layout.dtype.size == 0
    return is_aligned and not tensor.is_neg() and all(size < 2 or step in (None, own) for size, step, own in triples)


def in_layout(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A copy that `fits`."""
    reach = 1 + sum((size - 1) * step for size, step in zip(layout.shape, layout.strides, strict=True) if step)
    strides: list[int] = []
    for size, step in zip(layout.shape[::-1], layout.strides[::-1], strict=True):
        strides.insert(0, reach if step is None else step)
        reach *= size if step is None else 1
    return torch.empty_strided(layout.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
