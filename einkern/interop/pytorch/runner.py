"""Runs one variant on tensors, below autograd: directly if they are plain, and else through PyTorch's dispatcher."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch._C import _get_tracing_state, _len_torch_dispatch_stack

from einkern.errors import EinkernError, ShapeError
from einkern.interop.pytorch.memory import as_numpy, as_tensor, fits, in_layout, torch_dtype
from einkern.ir.dtypes import BFLOAT16
from einkern.jit.arguments import Launch, Leaves
from einkern.jit.layout import dense_strides
from einkern.jit.route import Route, remember
from einkern.jit.variant import Variant
from einkern.language.sites import error
from einkern.runtime.native import native

_describe = native().describe
_runners: weakref.WeakValueDictionary[str, "Runner"] = weakref.WeakValueDictionary()
_serials = itertools.count()


class Runner:
    """From tensors and numbers to a list of new tensors. An argument in another layout than the variant's is copied."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self._launches: dict[bytes | None, Launch] = {}

    def __call__(self, leaves: Leaves) -> Any:
        if not (_len_torch_dispatch_stack() or _get_tracing_state()) and (key := _describe(leaves)) is not None:
            return (self._launches.get(key) or remember(self._launches, key, self.launch(leaves)))(leaves)
        tensors = [
            leaf if isinstance(leaf, torch.Tensor) else _boxed(leaf, torch_dtype(layout))
            for leaf, layout in zip(leaves, self.variant.arguments, strict=True)
        ]
        return torch.ops.einkern.run(self._handle, tensors)

    def launch(self, leaves: Leaves) -> Launch:
        """For all leaves that are described as these are."""
        variant = self.variant
        if self._misfits(leaves):
            return self.run_anyhow
        run = Route(variant, leaves, borrows_threads=True).launcher(
            variant.results, [], variant.results + variant.checks
        )
        wrap = as_tensor if any(result.dtype is BFLOAT16 for result in variant.results) else torch.from_numpy
        if not variant.checks:
            return lambda leaves: [*map(wrap, run(leaves))]

        def checked(leaves: Leaves) -> list[torch.Tensor]:
            outputs, count = run(leaves), len(variant.results)
            variant.verify(outputs[count:])
            return [*map(wrap, outputs[:count])]

        return checked

    def run_anyhow(self, leaves: Sequence[Any]) -> Any:
        """For any tensors with data."""
        arrays = self._fitted(leaves)
        if (key := _describe(arrays)) is None:
            arrays = tuple([as_numpy(item) if isinstance(item, torch.Tensor) else item for item in arrays])
            key = _describe(arrays)
        return (self._launches.get(key) or remember(self._launches, key, self.launch(arrays)))(arrays)

    def run_on_gpu(self, tensors: Sequence[torch.Tensor]) -> Any:
        from einkern.interop.cuda.calls import Call

        return Call([tensor.detach() for tensor in self._fitted(tensors)]).results(self.variant)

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
        """It spells the results, since Inductor's cache knows a call by nothing else."""
        handle = f"{self.variant.name}#{next(_serials)} -> {list(self.variant.results)}"
        _runners[handle] = self
        return handle


def _boxed(number: Any, dtype: torch.dtype) -> torch.Tensor:
    """`torch.compile` keeps a float symbolic only in arithmetic, and would compile again for each value in `full`."""
    if isinstance(number, torch.SymFloat):
        return torch.ones((), dtype=dtype, device="cpu") * cast(float, number)
    return torch.full((), number, dtype=dtype, device="cpu")


def _runner(handle: str) -> Runner:
    if (runner := _runners.get(handle)) is None:
        raise EinkernError(f"a graph that calls an op runs only while that op lives, in its process: {handle}")
    return runner


def _empty_results(handle: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), "cpu")
    return [
        torch.empty_strided(out.shape, dense_strides(out.shape, out.order), dtype=torch_dtype(out), device=device)
        for out in _runner(handle).variant.results
    ]


torch.library.define("einkern::run", "(str handle, Tensor[] tensors) -> Tensor[]", tags=torch.Tag.needs_exact_strides)
torch.library.register_kernel("einkern::run", "cpu", lambda handle, tensors: _runner(handle).run_anyhow(tensors))
torch.library.register_kernel("einkern::run", "cuda", lambda handle, tensors: _runner(handle).run_on_gpu(tensors))
torch.library.register_fake("einkern::run", _empty_results)
