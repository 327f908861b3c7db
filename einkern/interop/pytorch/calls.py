"""The kind of tensors: a quick way for plain calls, and `out=`."""

from typing import Any

import torch
from torch import is_grad_enabled
from torch.utils.dlpack import from_dlpack

from einkern.interop.pytorch.autograd import (
    SYMBOLIC_NUMBERS,
    assembler,
    call,
    layouts_of,
    recorder,
    wanted_among,
)
from einkern.interop.pytorch.memory import as_numpy, as_tensor, layout_of_tensor
from einkern.interop.pytorch.private import (
    dispatch_modes,
    forward_ad,
    is_zero_tensor,
    jit_tracer,
    transforms_are_active,
)
from einkern.interop.pytorch.runner import runner
from einkern.jit.arguments import Kind, Launch, Leaves, admit, is_on_gpu, writable
from einkern.jit.form import Form
from einkern.jit.layout import Layout, NumpyArray
from einkern.jit.route import check_outputs
from einkern.language.tree import flatten, map_leaves
from einkern.runtime.native import native

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, float, int, bool})


class Tensors(Kind):
    rank = 3  # above all others, or a gradient would be lost

    def view(self, leaf: Any) -> NumpyArray:
        return as_numpy(leaf)

    def wrap(self, result: NumpyArray, model: Any) -> Any:
        return as_tensor(result)

    def layout(self, leaf: Any) -> Layout:
        return layout_of_tensor(leaf)

    def launch(self, form: Form, leaves: Leaves) -> Launch:
        def general(leaves: Leaves) -> Any:
            may_be_saved = is_grad_enabled() and any(wanted_among(leaves))
            return call(form, tuple([_as_argument(leaf, may_be_saved) for leaf in leaves if leaf is not None]))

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
                record = record or recorder(form, layouts, wanted, leaves)
                return record(leaves)
            if not (run and assemble):
                plain = form.derived(runner, layouts)
                run, assemble = plain.launch(leaves), assembler(plain.variant.structure)
            return assemble(run(leaves))

        return launch

    def write(self, form: Form, leaves: Leaves, out: Any) -> None:
        arrays = (*leaves, *flatten(out)[0])
        if is_grad_enabled() and any(wanted_among(arrays)):
            raise RuntimeError(
                f"{form.name}(): functions with out=... arguments don't support automatic differentiation, but one of"
                " the arguments requires grad."
            )
        is_plain = _are_plain(arrays)
        if _is_intercepted() or not all(_is_in_memory(array) for array in arrays if isinstance(array, torch.Tensor)):
            return self._copy_results(form, leaves, out)
        if not is_plain and any(getattr(array, "is_cuda", False) for array in arrays):
            return _write_on_gpu(form, leaves, out)
        items = leaves if is_plain else tuple(map(admit, leaves))
        route = form.route(items, borrows_threads=True)
        outputs = route.variant.leaves_of(out)
        written = [output for output in outputs if isinstance(output, torch.Tensor)]
        torch.autograd.graph.increment_version(written)  # first, since a failed call may have written too
        is_plain = is_plain and len(written) == len(outputs)
        route.write(items, tuple(outputs if is_plain else [writable(output, form.name) for output in outputs]))

    def _copy_results(self, form: Form, leaves: Leaves, out: Any) -> None:
        """PyTorch's transforms know `copy_`, and no kernel that writes in place."""
        leaves = tuple(map(_as_argument, leaves))
        variant = form.variant(layouts_of(leaves))
        outputs = [
            leaf if isinstance(leaf, torch.Tensor) else as_tensor(writable(leaf, form.name))
            for leaf in variant.leaves_of(out)
        ]
        check_outputs(variant, [(layout.dtype.name, layout.shape) for layout in layouts_of(outputs)])
        for output, result in zip(outputs, flatten(call(form, leaves))[0], strict=True):
            output.copy_(result)


def _write_on_gpu(form: Form, leaves: Leaves, out: Any) -> None:
    from einkern.interop.cuda.calls import GPU_ARRAYS

    torch.autograd.graph.increment_version([leaf for leaf in flatten(out)[0] if isinstance(leaf, torch.Tensor)])
    GPU_ARRAYS.write(
        form, *map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, torch.Tensor) else leaf, (leaves, out))
    )


def _is_intercepted() -> Any:
    """Whether a transform, a mode or a tracer must see this thread's operations."""
    return transforms_are_active() or dispatch_modes() or forward_ad._current_level >= 0 or jit_tracer()


def _are_plain(leaves: Leaves) -> bool:
    return _PLAIN.issuperset(map(type, leaves)) and native().describe(leaves) is not None


def _is_in_memory(tensor: torch.Tensor) -> bool:
    return type(tensor) in _PLAIN and not (tensor.is_meta or tensor.is_neg() or is_zero_tensor(tensor))


def _as_argument(leaf: Any, may_be_saved: bool = False) -> Any:
    """A tensor or a number. Autograd cannot see a change to another library's array, so it saves only copies."""
    if isinstance(leaf, torch.Tensor) or type(leaf) in SYMBOLIC_NUMBERS:
        return leaf
    if is_on_gpu(leaf) and torch.cuda.is_available():
        return from_dlpack(leaf).clone() if may_be_saved else from_dlpack(leaf)
    if isinstance(item := admit(leaf), int | float):
        return item
    is_shareable = item.flags.writeable and min(item.strides, default=0) >= 0
    return as_tensor(item if is_shareable and not may_be_saved else item.copy("K"))
