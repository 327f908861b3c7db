"""What kind of thing each node of an ATen graph is, and where in the user's source it came from."""

import operator
import os
import re
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from einkern.aten import TABLE
from einkern.aten.randomness import draws_seed
from einkern.dynamo.sizes import expression
from einkern.ir.dtypes import DTYPES
from einkern.language.sites import Site, here

SIZE_QUERIES = frozenset(f"aten::sym_{name}" for name in ("size.int", "stride.int", "numel", "storage_offset"))

# These compute nothing, so PyTorch runs them without a warning.
_BOOKKEEPING = re.compile(
    r"aten::(_local_scalar_dense|_assert|sym_|set_|resize_\b|_linalg_check_errors)|prims::_.*token"
)
_TORCH = os.path.dirname(torch.__file__) + os.sep


def name_of(node: Node) -> str:
    """Such as `aten::add.Tensor`. A higher-order operator that only wraps another has the name of that one."""
    target: Any = next((arg for arg in node.args[:2] if isinstance(arg, torch._ops.OpOverload)), node.target)
    return str(target.name() if hasattr(target, "py_kernels") else getattr(target, "__name__", target))


def shown(node: Node) -> str:
    return name_of(node).replace("::", ".")


def value_of(node: Node) -> Any:
    """A fake tensor, a number that may be symbolic, or a sequence of those."""
    return node.meta.get("val")


def tensors_of(*nodes: Node) -> list[torch.Tensor]:
    return [leaf for node in nodes for leaf in tree_leaves(value_of(node)) if isinstance(leaf, torch.Tensor)]


def device_of(node: Node) -> torch.device:
    return next((tensor.device for tensor in tensors_of(node)), torch.device("cpu"))


def is_item(node: Node) -> bool:
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    if is_item(node):
        return is_view(node.all_input_nodes[0])
    return isinstance(node.target, torch._ops.OpOverload) and (
        node.target.is_view or name_of(node) == "aten::_unsafe_view"
    )


def is_formula(node: Node) -> bool:
    """Python's arithmetic on sizes and other numbers."""
    is_python = not (isinstance(node.target, torch._ops.OperatorBase) or is_item(node))
    return node.op == "call_function" and ((is_python and not tensors_of(node)) or name_of(node) in SIZE_QUERIES)


def is_guarded(node: Node) -> bool:
    """An assertion about a shape or a type, which Dynamo's guards have settled."""
    return name_of(node) == "aten::_assert_tensor_metadata"


def mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_transfer(node: Node) -> bool:
    devices = {tensor.device for tensor in tensors_of(node, *node.all_input_nodes)}
    return name_of(node) in ("aten::_to_copy", "aten::copy", "aten::copy_") and len(devices) > 1


def computes(node: Node) -> bool:
    """Whether to leave it to PyTorch is to fall back."""
    if is_item(node) or is_view(node) or is_transfer(node) or draws_seed(node) or _BOOKKEEPING.match(name_of(node)):
        return False
    return not any(tensor.device.type == "meta" for tensor in tensors_of(node))


def obstacle(node: Node) -> str | None:
    """Why it cannot be compiled, as far as that shows before it is traced."""
    if not isinstance(node.target, torch._ops.OpOverload) or name_of(node) not in TABLE or is_transfer(node):
        return "einkern has no such operator"
    if mutates(node) and node.all_input_nodes[0].op != "placeholder":
        return "it writes to a view"
    for tensor in tensors_of(node, *node.all_input_nodes):
        if str(tensor.dtype).removeprefix("torch.") not in DTYPES:
            return f"einkern has no {tensor.dtype}"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "einkern has no sparse or nested tensors"
        if tensor.device.type not in ("cpu", "cuda"):
            return f"einkern does not run on {tensor.device}"
    if any(tensor.ndim and tensor.device != device_of(node) for tensor in tensors_of(*node.all_input_nodes)):
        return "its tensors are on several devices"
    if not is_view(node) and _is_addressed_within_storage(node):
        return "it is addressed by its place in a larger storage"
    return "it takes a complex number" if any(isinstance(arg, complex) for arg in node.args) else None


def _is_addressed_within_storage(node: Node) -> bool:
    """A scatter keeps the offset of what it copies, and `as_strided` counts from before it. Our results have none."""
    is_read_so = any(name_of(user).startswith("aten::as_strided") and user.args[0] is node for user in node.users)
    addressed = node.all_input_nodes[:1] if name_of(node) == "aten::as_strided_scatter" else [node] * is_read_so
    return any(expression(tensor.storage_offset()) != 0 for tensor in tensors_of(*addressed))


def site_of(node: Node) -> Site:
    """The innermost line that is not PyTorch's own."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return Site(outside[-1][0], int(outside[-1][1])) if outside else here()
