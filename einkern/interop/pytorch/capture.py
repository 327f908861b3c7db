"""An op under `torch.compile`. Dynamo traces this file, and puts one call of `_call` in its graph.

That call then meets fake tensors, and leaves `einkern::run` in the forward and backward graphs.
"""

import warnings
from types import FunctionType, NoneType
from typing import Any

import numpy as np
import torch

from einkern.errors import EinkernError
from einkern.interop.pytorch.autograd import SYMBOLIC_NUMBERS
from einkern.interop.releases import private_parts_of, release_of
from einkern.jit.op import LIVE_OPS, Op
from einkern.language.tree import flatten, map_leaves

with private_parts_of(torch):
    from torch._dynamo import nonstrict_trace
    from torch._guards import TracingContext
    from torch.fx.experimental.symbolic_shapes import guard_scalar
    from torch.utils._pytree import tree_map

_KEEPS_ANY_OBJECT = release_of(torch) >= (2, 13)
_IN_GRAPH = (torch.Tensor, int, float, str, torch.dtype)
_NONE = "\0none"

_kept: dict[str, Any] = {_NONE: None}  # for ever, since a compiled graph may outlive every other reference


def capture(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaves = flatten((args, kwargs))[0]
    if not any(isinstance(leaf, torch.Tensor) for leaf in leaves) or not all(map(_can_be_kept, leaves)):
        return _call_outside_the_graph(op, args, kwargs)
    call = _call_for_export if _is_exporting() else _call_in_graph
    results = map_leaves(lambda leaf: None if isinstance(leaf, int) else leaf, call(_for_graph((op, args, kwargs))))
    return results if kwargs.get("out") is None else kwargs["out"]


def _can_be_kept(leaf: Any) -> bool:
    """A dataclass that is not frozen could change unnoticed."""
    if isinstance(leaf, (*_IN_GRAPH, np.ndarray, Op, FunctionType, NoneType)):
        return True
    options = getattr(leaf, "__dataclass_params__", None)
    return _KEEPS_ANY_OBJECT and (options is None or options.frozen)


def _for_graph(part: Any) -> Any:
    """What a graph cannot hold becomes its name in `_kept`."""
    if part is None:
        return _NONE
    if isinstance(part, dict):
        return type(part)([(key, _for_graph(value)) for key, value in part.items()])
    if isinstance(part, list | tuple):
        parts = [_for_graph(value) for value in part]
        return type(part)(*parts) if hasattr(part, "_fields") else parts if isinstance(part, list) else tuple(parts)
    if isinstance(part, np.ndarray):
        return torch.as_tensor(part)
    if isinstance(part, _IN_GRAPH):
        return part
    name = f"\0{id(part)}"  # `id` also makes Dynamo guard on which object this is
    if isinstance(part, Op):
        name += f" {part._generation}"  # and this on whether it has been retraced
        _keep_op(name, id(part))
    else:
        _keep(name, part)
    return name


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Run and not traced, since the Dynamo of PyTorch 2.11 takes it to be true under `torch.compile` too."""
    return bool(torch.compiler.is_exporting())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _keep_op(name: str, identity: int) -> None:
    _kept[name] = LIVE_OPS[identity]()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _keep(name: str, part: Any) -> None:
    _kept[name] = part


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call(call: Any) -> Any:
    op, args, kwargs = map_leaves(lambda leaf: _kept.get(leaf, leaf) if isinstance(leaf, str) else leaf, call)
    out = kwargs.pop("out", None)
    inputs, constants = op._parameters.split(args, kwargs)
    constants = map_leaves(lambda leaf: guard_scalar(leaf) if type(leaf) in SYMBOLIC_NUMBERS else leaf, constants)
    args, kwargs = op._parameters.join(inputs, constants)
    return tree_map(lambda leaf: 0 if leaf is None else leaf, op(*args, **kwargs, out=out))  # a graph holds no None


@nonstrict_trace
def _call_in_graph(call: Any) -> Any:
    try:
        return _call(call)
    except EinkernError as mistake:
        if TracingContext.try_get():  # Dynamo drops it and breaks the graph, or under `fullgraph` blames a type
            warnings.warn(f"an op cannot go into the graph: {mistake}", RuntimeWarning, stacklevel=1)
        raise


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call_for_export(call: Any) -> Any:
    """A strict export fails on `nonstrict_trace`. This does the same, but cannot return a dict."""
    return _call(call)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_outside_the_graph(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)
