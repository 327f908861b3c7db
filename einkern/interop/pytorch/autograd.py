"""Ops as autograd functions. Here a leaf is a tensor or a number."""

import contextlib
import contextvars
import copy
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import is_grad_enabled

from einkern.errors import NotBuiltError, TraceError
from einkern.interop import derived
from einkern.interop.derived import Mask, chosen, spread
from einkern.interop.partition import built_gradients, partition
from einkern.interop.pytorch import nodes
from einkern.interop.pytorch.memory import torch_dtype
from einkern.interop.pytorch.private import forward_ad, transforms_are_active, unwrap_if_dead
from einkern.interop.pytorch.runner import Runner, runner
from einkern.interop.pytorch.saving import is_saving
from einkern.interop.pytorch.sizes import are_symbolic
from einkern.jit import watching
from einkern.jit.arguments import Launch, Leaves, layout_of
from einkern.jit.flat_op import FlatOp
from einkern.jit.layout import Layout, Layouts
from einkern.language.tree import LEAF, flatten, unflatten

SYMBOLIC_NUMBERS: dict[type, float] = {torch.SymFloat: 0.0, torch.SymInt: 0, torch.SymBool: False}

_is_inlining = contextvars.ContextVar("is_inlining", default=False)


def call(flat: FlatOp, leaves: Leaves) -> Any:
    """The results, whatever transforms and modes are in force."""
    if transforms_are_active() or any(map(has_tangent, leaves)):
        return _recomputing(flat, leaves)
    if is_grad_enabled() and any(wanted := wanted_among(leaves)) and not _needs_node(flat, leaves):
        return recorder(flat, layouts_of(leaves), wanted)(leaves)
    return _run(flat, leaves)


def layouts_of(leaves: Sequence[Any]) -> Layouts:
    return tuple([layout_of(SYMBOLIC_NUMBERS.get(type(leaf), leaf)) for leaf in leaves])


def wanted_among(leaves: Sequence[Any]) -> Mask:
    return tuple([isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves])


def recorder(flat: FlatOp, layouts: Layouts, wanted: Mask, plain: Leaves | None = None) -> Launch:
    """Runs the op, and leaves a node for its gradient in autograd's graph.

    Given `plain` leaves, it is quicker, and serves only those that are described alike, with no mode in force.
    """
    if (step := flat.derived(_step_if_any, layouts, wanted)) is None:
        return functools.partial(_recomputing, flat)
    if plain:
        step = copy.copy(step)
        step.forward = step.forward.launch(plain)
    assemble = assembler(step.structure)
    return lambda leaves: assemble(_apply_stored(step, *leaves))


def assembler(structure: Hashable) -> Callable[[Sequence[Any]], Any]:
    return operator.itemgetter(0) if structure == LEAF else functools.partial(unflatten, structure)


def by_partition(flat: FlatOp, wanted: Mask) -> nodes.Serve:
    """Serves a pullback with the programs that eager autograd runs, since those are what a built folder has."""
    count = len(wanted)

    def serve(_: FlatOp, layouts: Layouts) -> nodes.Run:
        step: _Step = flat.derived(_step_if_any, layouts[:count], wanted)

        def run(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            known = list(tensors[:count])
            known += step.forward.run(known) if max(step.saved, default=0) >= count else []
            gradients = step.backward.run([*(known[at] for at in step.saved), *tensors[count:]])
            return [gradients[place] for place in chosen(step.places[1:], wanted)]

        return run

    return serve


@contextlib.contextmanager
def inlining() -> Iterator[None]:
    """Round the making of a graph whose ops will be inlined, which cannot be done with a trace for dynamic axes."""
    token = _is_inlining.set(True)
    try:
        yield
    finally:
        _is_inlining.reset(token)


def _needs_node(flat: FlatOp, leaves: Leaves) -> bool:
    return is_saving() or are_symbolic(leaves) or (_is_inlining.get() and any(axes for _, axes in flat.dynamic))


def _run(flat: FlatOp, leaves: Leaves) -> Any:
    if _needs_node(flat, leaves):
        return nodes.call(flat, leaves, layouts_of(leaves))
    run = flat.derived(runner, layouts_of(leaves))
    return run.variant.assemble(run(leaves))


def has_tangent(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and forward_ad.unpack_dual(leaf).tangent is not None


def _watched(watch: Any, flat: FlatOp, leaves: Sequence[Any], wanted: Mask, cotangents: Any, gradients: Any) -> Any:
    """`gradients`, unless `debug_nans` objects. It searches the whole pullback, as a NaN may have been stored."""
    given = tuple([cotangent is not None for cotangent in cotangents])
    if watch and any(given):
        backward = flat.derived(derived.pullback, wanted, given)
        watch.check(backward, (*leaves, *chosen(cotangents, given)), tuple(chosen(gradients[1:], wanted)))
    return gradients


def _gradients(flat: FlatOp, leaves: Sequence[Any], wanted: Mask, cotangents: Sequence[Any]) -> list[Any]:
    """One or None for each leaf, by an op that autograd and every transform can follow."""
    given = tuple([cotangent is not None for cotangent in cotangents])
    if not any(given):
        return [None] * len(leaves)
    backward = flat.derived(derived.pullback, wanted, given)
    try:
        return spread(call(backward, (*leaves, *chosen(cotangents, given))), wanted)
    except NotBuiltError:
        if sum(given) == 1:
            raise
    # A built folder lacks most mixes of many results, but has the gradient of each.
    parts = [
        _gradients(flat, leaves, wanted, [cotangent if at == only else None for at, cotangent in enumerate(cotangents)])
        for only in chosen(range(len(given)), given)
    ]
    return [sum(terms) if is_wanted else None for is_wanted, *terms in zip(wanted, *parts, strict=True)]


class _Step:
    """The halves of one signature, and what else `_Stored` would work out on every call."""

    def __init__(self, flat: FlatOp, layouts: Layouts, wanted: Mask) -> None:
        self.flat, self.layouts, self.wanted = flat, layouts, wanted
        forward, backward, self.saved, self.structure, self.is_float = flat.derived(partition, layouts, wanted)
        self.forward, self.backward = Runner(forward), Runner(backward)
        self.numbers = [at for at in self.saved if at < len(layouts) and layouts[at].weak]
        self.tensors = self.saved[len(self.numbers) :]
        self.results = len(self.is_float)
        self.places = [-1, *(sum(wanted[:at]) if is_wanted else -1 for at, is_wanted in enumerate(wanted))]

    def leaves(self, saved: Sequence[Any], device: torch.device) -> list[Any]:
        """With zeros for those that were not saved, which nothing reads."""

        def zeros(layout: Layout) -> Any:
            if layout.weak:
                return layout.dtype.numpy.type(0).item()
            return torch.zeros((), dtype=torch_dtype(layout), device=device).expand(layout.shape)

        known = dict(zip(self.saved, saved, strict=True))
        return [known[at] if at in known else zeros(layout) for at, layout in enumerate(self.layouts)]


def _step_if_any(flat: FlatOp, layouts: Layouts, wanted: Mask) -> _Step | None:
    try:
        wanted = built_gradients(flat, layouts, wanted)  # autograd drops those that it did not ask for
        return _Step(flat, layouts, wanted)
    except TraceError:  # an op with no gradient fails when one is asked for, as PyTorch's do
        return None


class _Stored(torch.autograd.Function):
    """The usual case: one backward pass, which reads what the forward pass stored."""

    @staticmethod
    def forward(ctx: Any, step: _Step, *leaves: Any) -> Any:
        outputs = step.forward(leaves)
        known = [*leaves, *outputs].__getitem__
        ctx.save_for_backward(*map(known, step.tensors))
        ctx.kept = step, [*map(known, step.numbers)], watching.thread.watch
        if step.results > 1:
            ctx.set_materialize_grads(False)  # a zero times the infinite slope of an unused result would be NaN
        return tuple(outputs[: step.results])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        step, numbers, watch = ctx.kept
        saved, seeds = (*numbers, *ctx.saved_tensors), cotangents
        is_usual = not (is_grad_enabled() or transforms_are_active() or forward_ad._current_level >= 0)
        if step.results > 1:
            seeds = tuple([cotangent for cotangent in cotangents if cotangent is not None])
            is_usual = is_usual and len(seeds) == sum(step.is_float)
        found = tuple(map([*step.backward(saved + seeds), None].__getitem__, step.places)) if is_usual else ()
        if found and not (watch or watching.thread.watch):
            return found
        leaves = step.leaves(saved, seeds[0].device if seeds else torch.device("cpu"))
        found = found or (None, *_gradients(step.flat, leaves, step.wanted, cotangents))
        return _watched(watching.for_backward(watch), step.flat, leaves, step.wanted, cotangents, found)


# `Function.apply` spends microseconds on PyTorch's transforms, which never come this way.
_apply_stored: Callable[..., Any] = super(torch.autograd.Function, _Stored).apply


def _recomputing(flat: FlatOp, leaves: Leaves) -> Any:
    job = SimpleNamespace(flat=flat)  # it also brings out the structure of the results
    results = _Recomputed.apply(job, *leaves)  # type: ignore[no-untyped-call]
    return unflatten(job.structure, results)


def _unwrapped(run: Callable[[FlatOp, Leaves], Any], flat: FlatOp, leaves: Leaves) -> Any:
    """Only below a transform do its tensors have values for `debug_nans` to see."""
    results = run(flat, leaves)
    if watch := watching.thread.watch:
        watch.check(flat, leaves, results)
    return results


class _Recomputed(torch.autograd.Function):
    """For `torch.func` and forward mode. It saves only the inputs, and each of its rules is another op."""

    @staticmethod
    def forward(job: Any, *leaves: Any) -> Any:
        results, job.structure = flatten(_unwrapped(_run, job.flat, leaves))
        return tuple(results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        job, *leaves = inputs
        is_tensor = tuple([isinstance(leaf, torch.Tensor) for leaf in leaves])
        ctx.flat, ctx.is_tensor = job.flat, is_tensor
        ctx.numbers = [None if skipped else leaf for leaf, skipped in zip(leaves, is_tensor, strict=True)]
        ctx.save_for_backward(*chosen(leaves, is_tensor))
        ctx.save_for_forward(*chosen(leaves, is_tensor))
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        # A pullback may be called after its transform has ended, whose wrappers would still ask for gradients.
        leaves = spread([*map(unwrap_if_dead, ctx.saved_tensors)], ctx.is_tensor, ctx.numbers)
        given = ctx.flat, leaves, ctx.needs_input_grad[1:], cotangents
        return _watched(watching.thread.watch, *given, (None, *_gradients(*given)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        leaves = spread(ctx.saved_tensors, ctx.is_tensor, ctx.numbers)
        given = tuple([tangent is not None for tangent in tangents[1:]])
        return tuple(call(ctx.flat.derived(derived.pushforward, given), (*leaves, *chosen(tangents[1:], given))))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], job: Any, *leaves: Any) -> Any:
        results, job.structure = flatten(_unwrapped(call, job.flat.derived(derived.batched, in_dims[1:]), leaves))
        return tuple(results), (0,) * len(results)
