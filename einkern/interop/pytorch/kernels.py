"""What `einkern::run` does for each of the dispatcher's keys."""

import contextlib
import json
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from einkern.errors import EinkernError
from einkern.interop import derived
from einkern.interop.derived import chosen, spread
from einkern.interop.pytorch import nodes, saving
from einkern.interop.pytorch.autograd import by_partition, has_tangent, layouts_of, wanted_among
from einkern.interop.pytorch.handles import CALLEES
from einkern.interop.pytorch.nodes import Node
from einkern.interop.pytorch.private import below_autograd
from einkern.interop.pytorch.runner import Runner
from einkern.jit.memo import hold_weakly
from einkern.language.value import Value
from einkern.runtime import cache


def run(handle: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return _callee(handle).run(tensors)


def empty_results(handle: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return _callee(handle).empty_results(tensors)


def inline(handle: str, values: Sequence[Value]) -> list[Value]:
    """For einkern's own back end: the call as part of the trace that is being recorded."""
    return _callee(handle).inline(values)


def follow_gradients(handle: str, tensors: Sequence[torch.Tensor]) -> Any:
    if (torch.is_grad_enabled() and any(wanted_among(tensors))) or any(map(has_tangent, tensors)):
        return list(_InGraph.apply(handle, *tensors))  # type: ignore[no-untyped-call]
    with below_autograd():
        return torch.ops.einkern.run(handle, tensors)


class _InGraph(torch.autograd.Function):
    """It saves only the inputs, since which other values are worth storing depends on the sizes."""

    @staticmethod
    def forward(ctx: Any, handle: str, *tensors: torch.Tensor) -> Any:
        ctx.callee = _callee(handle)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(torch.ops.einkern.run(handle, tensors))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        node, tensors, wanted = ctx.callee, ctx.saved_tensors, ctx.needs_input_grad[1:]
        if not isinstance(node, Node):
            raise EinkernError(f"{node.variant.name} has no gradient in this graph; make the graph with torch.export")
        given = tuple([cotangent is not None for cotangent in cotangents])
        if not (seeds := chosen(cotangents, given)):
            return (None,) * (1 + len(tensors))
        is_whole = given == tuple([result.dtype.is_float for result in node.model.results])
        serve = node.flat.derived(by_partition, wanted) if is_whole else nodes.plainly
        pullback, layouts = node.flat.derived(derived.pullback, wanted, given), node.layouts_of(tensors)
        return None, *spread(nodes.call(pullback, (*tensors, *seeds), layouts + layouts_of(seeds), serve), wanted)


def _callee(handle: str) -> Runner | Node:
    callee: Runner | Node | None = (held := CALLEES.get(handle)) and held()
    if callee is None or not callee.is_current:
        try:
            saved = json.loads(handle)
        except ValueError:
            raise EinkernError(
                f"einkern 0.1 knew an op in a graph only by a number, {handle}; make the graph again"
            ) from None
        try:
            hold_weakly(CALLEES, handle, callee := _restored(saved))
        except ValueError as problem:
            raise EinkernError(f"this graph calls the op {saved['op']}, which cannot be found: {problem}") from None
    return callee


def _restored(saved: dict[str, Any]) -> Node:
    """The op of that name that has the same content. Raises `ValueError`."""
    alike = []
    for flat, layouts in saving.candidates(saved):
        with contextlib.suppress(Exception):  # another op of that name may object in any way
            node: Node = flat.derived(Node, layouts, tuple(map(tuple, saved["axes"])))
            if node.content.items() <= saved.items():
                return node
            alike += [node] if all(node.content[key] == saved[key] for key in ("results", "data")) else []
    if len(alike) != 1 or saved["release"] == cache.release():
        raise ValueError("the op of that name, or an array that it captures, has changed since; make the graph again")
    warnings.warn(
        "another release of einkern saved this graph, and traces differ between releases, so nothing shows that the"
        f" body of {saved['op']} is still the same. Its name, constants, results and captured arrays are",
        RuntimeWarning,
        stacklevel=2,
    )
    return alike[0]
