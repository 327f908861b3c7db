"""Runs one variant on tensors, below autograd: directly if they are plain, and else through PyTorch's dispatcher."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, cast

import torch

from einkern.errors import ShapeError
from einkern.interop.pytorch.handles import content_of, handle_for
from einkern.interop.pytorch.memory import as_numpy, as_tensor, fits, in_layout, outline_of, torch_dtype
from einkern.interop.pytorch.private import dispatch_modes, jit_tracer
from einkern.ir.dtypes import BFLOAT16
from einkern.jit.arguments import Launch, Leaves
from einkern.jit.flat_op import FlatOp
from einkern.jit.launcher import Device, launcher
from einkern.jit.layout import Layout, Layouts
from einkern.jit.memo import remember
from einkern.jit.variant import Variant
from einkern.language.sites import error
from einkern.language.value import Value
from einkern.runtime.native import native

OPENMP = Device(borrows_threads=True)

_describe = native().describe


class Runner:
    """From tensors and numbers to a list of new tensors. An argument in another layout than the variant's is copied."""

    is_current = True  # its trace is its own

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self._launches: dict[Hashable, Launch] = {}

    def __call__(self, leaves: Leaves) -> Any:
        if not (dispatch_modes() or jit_tracer()) and (key := _describe(leaves)) is not None:
            return (self._launches.get(key) or remember(self._launches, key, self.launch(leaves), len(leaves)))(leaves)
        return torch.ops.einkern.run(self._handle, [*map(boxed, leaves, self.variant.arguments)])

    def launch(self, leaves: Leaves) -> Launch:
        """For all leaves that are described as these are."""
        variant = self.variant
        if self._misfits(leaves):
            return self.run
        run = launcher(variant, leaves, device := device_for(leaves), assembles=False)
        if device is not OPENMP:
            return run
        wrap = as_tensor if any(result.dtype is BFLOAT16 for result in variant.results) else torch.from_numpy
        return lambda leaves: [*map(wrap, run(leaves))]

    def run(self, leaves: Sequence[Any]) -> list[torch.Tensor]:
        """For any tensors with data."""
        items = self._fitted(leaves)
        key: Hashable = _describe(items)
        if key is None and device_for(items) is OPENMP:
            key = _describe(items := tuple([as_numpy(x) if isinstance(x, torch.Tensor) else x for x in items]))
        key = key or tuple(map(outline_of, items))
        launch = self._launches.get(key) or remember(self._launches, key, self.launch(items), len(items))
        return [*launch(items)]

    def empty_results(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [empty(layout.shape, layout, tensors) for layout in self.variant.results]

    def inline(self, values: Sequence[Value]) -> list[Value]:
        return self.variant.splice(values)

    def _fitted(self, leaves: Sequence[Any]) -> Leaves:
        items = list(leaves)
        for position in self._misfits(leaves):
            items[position] = in_layout(items[position], self.variant.arguments[position])
        return tuple(items)

    def _misfits(self, leaves: Sequence[Any]) -> list[int]:
        positions = []
        for position, (leaf, layout) in enumerate(zip(leaves, self.variant.arguments, strict=True)):
            if isinstance(leaf, torch.Tensor):
                if (leaf.shape, leaf.dtype) != (layout.shape, torch_dtype(layout)):
                    found = f"{leaf.dtype}{list(leaf.shape)}"
                    raise error(ShapeError, f"{self.variant.name} was traced for {layout}, but is given {found}")
                if leaf.numel() and not fits(leaf, layout):
                    positions.append(position)
        return positions

    @functools.cached_property
    def _handle(self) -> str:
        return handle_for(self, content_of(self.variant))


def runner(flat: FlatOp, layouts: Layouts) -> Runner:
    return Runner(flat.variant(layouts))


def boxed(leaf: Any, layout: Layout) -> torch.Tensor:
    """`torch.compile` keeps a float symbolic only in arithmetic, and would compile again for each value in `full`."""
    if isinstance(leaf, torch.Tensor):
        return leaf
    if isinstance(leaf, torch.SymFloat):
        return torch.ones((), dtype=torch_dtype(layout), device="cpu") * cast(float, leaf)
    return torch.full((), leaf, dtype=torch_dtype(layout), device="cpu")


def empty(shape: Sequence[Any], like: Layout, arguments: Sequence[torch.Tensor]) -> torch.Tensor:
    """A result with the type and the order of axes of `like`, on the device of the arguments."""
    device = next((tensor.device for tensor in arguments if not tensor.is_cpu), "cpu")
    return torch.empty_permuted(shape, like.order, dtype=torch_dtype(like), device=device)


def device_for(leaves: Sequence[Any]) -> Device:
    """Where plain tensors and numbers run."""
    if not any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in leaves):
        return OPENMP
    from einkern.interop.pytorch.gpu import gpu_of

    return gpu_of(leaves)
