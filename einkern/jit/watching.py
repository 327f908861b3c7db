"""`debug_nans`: which threads are in a block, and the calls that they make there."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from einkern.jit.arguments import Leaves, adapter_of, layout_of
from einkern.jit.flat_op import FlatOp
from einkern.language import context, tree
from einkern.language.sites import Site, here


class Watch(NamedTuple):
    """One block, and the user's call in it that is running, if any."""

    ended: threading.Event
    site: Site | None = None

    def call(self, flat: FlatOp, leaves: Leaves, run: Callable[[], Any], overwrites: bool = False) -> Any:
        """`run()`, which gives the results of `flat` for `leaves`. The ops that it calls in turn are einkern's own."""
        watch = self._replace(site=self.site or here())
        before = [_on_host(leaf, copies=True) for leaf in leaves] if overwrites else None
        with _watching(watch, diverts=False):
            results = run()
        watch.check(flat, leaves, results, before)
        return results

    def check(self, flat: FlatOp, leaves: Leaves, results: Any, before: list[Any] | None = None) -> None:
        """Raises if `results` hold a NaN. `before` has the values of `leaves`, if those may have changed."""
        outputs = [_on_host(result) for result in tree.flatten(results)[0]]
        if not any(output is not None and (output != output).any() for output in outputs):
            return
        from einkern.jit.nans import report

        values = before or [_on_host(leaf) for leaf in leaves]
        if all(value is not None for value in (*values, *outputs)):
            variant = flat.variant(tuple(map(layout_of, leaves)))
            outputs = variant.leaves_of(tree.unflatten(tree.flatten(results)[1], outputs))
            raise FloatingPointError(report(flat, variant, values, outputs, self.site or here()))


class _Thread(threading.local):
    watch: Watch | None = None


thread = _Thread()


@contextmanager
def debug_nans() -> Iterator[None]:
    """Makes this thread's calls raise `FloatingPointError` if a result holds a NaN, with the line that made it."""
    watch, torch = Watch(threading.Event()), sys.modules.get("torch")
    # Autograd would run the backward pass of a GPU's tensors on a thread of its own.
    with _watching(watch), torch.autograd.set_multithreading_enabled(False) if torch else nullcontext():
        try:
            yield
        finally:
            watch.ended.set()


def for_backward(forward: Watch | None) -> Watch | None:
    """A backward pass belongs to the block that its forward pass ran in, on any thread, until that block ends."""
    if forward and not forward.ended.is_set():
        return forward
    return thread.watch and thread.watch._replace(site=forward and forward.site)


@contextmanager
def _watching(watch: Watch, diverts: bool = True) -> Iterator[None]:
    outer, thread.watch = thread.watch, watch
    try:
        with context.diverting(diverts or context.active()):
            yield
    finally:
        thread.watch = outer


def _on_host(leaf: Any, copies: bool = False) -> Any:
    values = adapter_of(leaf).read(leaf)
    return values.copy() if copies and values is not None else values
