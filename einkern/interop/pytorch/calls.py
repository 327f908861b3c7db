"""The adapter for tensors: a quick way for plain calls, and `out=`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import is_grad_enabled
from torch.autograd.graph import increment_version

from einkern.errors import DeviceError
from einkern.interop.pytorch.autograd import SYMBOLIC_NUMBERS, assembler, call, layouts_of, recorder, wanted_among
from einkern.interop.pytorch.memory import as_numpy, as_tensor, layout_of_tensor
from einkern.interop.pytorch.private import (
    dispatch_modes,
    forward_ad,
    is_zero_tensor,
    jit_tracer,
    transforms_are_active,
)
from einkern.interop.pytorch.runner import device_for, runner
from einkern.jit.arguments import Adapter, Launch, Leaves, admit, as_output, is_on_gpu
from einkern.jit.flat_op import FlatOp
from einkern.jit.launcher import Writer, check_outputs
from einkern.jit.layout import Layout, NumpyArray
from einkern.language.tree import flatten, map_leaves, unflatten
from einkern.runtime.native import native

_NATIVE = (torch.Tensor, float, int)
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, float, int, bool})


class Tensors(Adapter):
    rank = 3  # above all others, or a gradient would be lost

    def view(self, leaf: Any) -> NumpyArray:
        return as_numpy(leaf)

    def read(self, leaf: Any) -> NumpyArray | None:
        try:
            if leaf.untyped_storage().device.type == "meta":
                return None
            return as_numpy(leaf.detach().cpu() if leaf.is_cuda else leaf)
        except (DeviceError, RuntimeError):  # it only wraps another
            return None

    def wrap(self, result: NumpyArray, model: Any) -> Any:
        return as_tensor(result)

    def layout(self, leaf: Any) -> Layout:
        return layout_of_tensor(leaf)

    def bind(self, flat: FlatOp, leaves: Leaves, out: Any) -> Launch:
        if out is not None:
            return _writer(flat, leaves, out)

        def general(leaves: Leaves) -> Any:
            may_be_saved = is_grad_enabled() and any(wanted_among(leaves))
            with _as_tensors(tuple([leaf for leaf in leaves if leaf is not None]), len(leaves), may_be_saved) as items:
                return call(flat, tuple([_as_argument(item, may_be_saved) for item in items]))

        if not _are_plain(leaves):
            return general
        layouts, wanted, count = layouts_of(leaves), wanted_among(leaves), len(leaves)
        is_wanted = any(wanted)
        record = run = assemble = None

        def launch(leaves: Leaves) -> Any:
            nonlocal record, run, assemble
            if len(leaves) != count:
                leaves = tuple([leaf for leaf in leaves if leaf is not None])
            if _is_intercepted():
                return general(leaves)
            if is_wanted and is_grad_enabled():
                record = record or recorder(flat, layouts, wanted, leaves)
                return record(leaves)
            if not (run and assemble):
                plain = flat.derived(runner, layouts)
                run, assemble = plain.launch(leaves), assembler(plain.variant.structure)
            return assemble(run(leaves))

        return launch


def _writer(flat: FlatOp, leaves: Leaves, out: Any) -> Launch:
    outputs, structure = flatten(out)
    count, is_plain, direct = len(leaves), _are_plain((*leaves, *outputs)) and all(map(torch.is_tensor, outputs)), None

    is_wanted = any(wanted_among((*leaves, *outputs)))

    def write(arrays: Leaves) -> None:
        nonlocal direct
        if direct and not (_is_intercepted() or (is_wanted and is_grad_enabled())):
            increment_version(arrays[count:])
            return direct(arrays)
        if is_grad_enabled() and any(wanted_among(arrays)):
            raise RuntimeError(
                f"{flat.name}(): functions with out=... arguments don't support automatic differentiation, but one of"
                " the arguments requires grad."
            )
        tensors = [array for array in arrays if isinstance(array, torch.Tensor)]
        leaves, out = arrays[:count], unflatten(structure, arrays[count:])
        if _is_intercepted() or not all(map(_is_in_memory, tensors)):
            with _as_tensors(arrays, count) as items:
                return _copy_results(flat, items[:count], unflatten(structure, items[count:]))
        # First, since a call that fails may have written too.
        increment_version([array for array in arrays[count:] if isinstance(array, torch.Tensor)])
        if is_plain:
            direct = Writer(flat.variant(layouts_of(leaves)), leaves, out, device_for(arrays))
            direct(arrays)
        elif any(tensor.is_cuda for tensor in tensors):
            with _as_tensors(arrays, count) as items:
                items = tuple([item if torch.is_tensor(item) else _as_argument(item) for item in items])
                out = unflatten(structure, items[count:])
                Writer(flat.variant(layouts_of(items[:count])), items[:count], out, device_for(items))(items)
        else:
            flat(tuple(map(admit, leaves)), map_leaves(lambda leaf: as_output(leaf, flat.name), out))

    return write


def _copy_results(flat: FlatOp, leaves: Leaves, out: Any) -> None:
    """PyTorch's transforms know `copy_`, and no kernel that writes in place."""
    leaves = tuple(map(_as_argument, leaves))
    variant = flat.variant(layouts_of(leaves))
    outputs = [
        leaf if torch.is_tensor(leaf) else as_tensor(as_output(leaf, flat.name)) for leaf in variant.leaves_of(out)
    ]
    check_outputs(variant, layouts_of(outputs))
    for output, result in zip(outputs, flatten(call(flat, leaves))[0], strict=True):
        output.copy_(result)


def _is_intercepted() -> Any:
    """Whether a transform, a mode or a tracer must see this thread's operations."""
    return transforms_are_active() or dispatch_modes() or forward_ad._current_level >= 0 or jit_tracer()


def _are_plain(leaves: Leaves) -> bool:
    return _PLAIN.issuperset(map(type, leaves)) and native().describe(leaves) is not None


def _is_in_memory(tensor: torch.Tensor) -> bool:
    return type(tensor) in _PLAIN and not (tensor.is_meta or tensor.is_neg() or is_zero_tensor(tensor))


def _as_tensors(leaves: Leaves, inputs: int, copies: bool = False) -> AbstractContextManager[Leaves]:
    """With tensors for other libraries' arrays on a GPU. The first `inputs` are only read."""
    visitors = [at for at, leaf in enumerate(leaves) if not isinstance(leaf, _NATIVE) and is_on_gpu(leaf)]
    if not (visitors and torch.cuda.is_available()):
        return nullcontext(leaves)
    from einkern.interop.pytorch.gpu import as_tensors

    return as_tensors(leaves, visitors, inputs, copies)


def _as_argument(leaf: Any, may_be_saved: bool = False) -> Any:
    """A tensor or a number. Autograd cannot see a change to another library's array, so it saves only copies."""
    if isinstance(leaf, torch.Tensor) or type(leaf) in SYMBOLIC_NUMBERS:
        return leaf
    if isinstance(item := admit(leaf), int | float):
        return item
    is_shareable = item.flags.writeable and min(item.strides, default=0) >= 0
    return as_tensor(item if is_shareable and not may_be_saved else item.copy("K"))
