"""The table behind one call of an op in compiled code, which knows dtypes and ranks but not shapes.

The caller makes a key of words: for each input and given output, its misalignment, shape and strides in bytes; then,
for each given output and each slot before it, 0 if their spans are apart, 1 if they begin alike, and else 2.

The table is a linked list. An entry is: the next entry, a launcher, its count of outputs, the key, and the shapes of
new results. Where the launcher is null, as for an overlap that needs a copy, the caller leaves the call to `run`.
"""

import ctypes
import itertools
from collections.abc import Sequence
from types import BuiltinFunctionType
from typing import Any, NamedTuple

from einkern.errors import TraceError
from einkern.ir.dtypes import DType
from einkern.jit.arguments import layout_of
from einkern.jit.flat_op import FlatOp
from einkern.jit.launcher import Writer
from einkern.jit.layout import Layout
from einkern.jit.variant import Variant
from einkern.language.tree import flatten, unflatten
from einkern.runtime.executable import record_address
from einkern.runtime.native import view_at

ENTRY_HEAD = 3
MOST_CHECKS = 16
_TRIAL_SIZES = (12, 1, 2, 3, 64)


class Slot:
    def __init__(self, dtype: DType, rank: int, weak: bool = False) -> None:
        self.dtype, self.rank, self.weak = dtype, rank, weak

    def dense(self, shape: tuple[int, ...]) -> Layout:
        return Layout.dense(self.dtype, shape)._replace(weak=self.weak)

    def admits(self, layout: Layout) -> bool:
        return (self.dtype, self.rank, self.weak) == (layout.dtype, len(layout.shape), layout.weak)


class _View(NamedTuple):
    slot: Slot
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def at(self, address: int) -> Any:
        return view_at(address, self.slot.dtype.size, self.shape, self.strides).view(self.slot.dtype.numpy)


class _Entry(NamedTuple):
    words: Any
    views: list[_View]  # of the inputs, then of all the results
    variant: Variant
    writer: Writer | None


class CallSite:
    """`out` is a tree of slots, or None if the caller allocates the results, which are then the `fresh` slots."""

    def __init__(self, flat: FlatOp, inputs: list[Slot], out: Any) -> None:
        self._flat, self._inputs = flat, inputs
        given, self._structure = flatten(out)
        self.slots: list[Slot] = inputs + given
        self.fresh: list[Slot] = []
        if out is None:
            model = self._model()
            self.fresh, self._structure = [Slot(each.dtype, len(each.shape)) for each in model.results], model.structure
        self._allocates = out is None
        self._pairs = [(early, late) for late in range(len(inputs), len(self.slots)) for early in range(late)]
        self.key_words = sum(1 + 2 * slot.rank for slot in self.slots) + len(self._pairs)
        self._head = ctypes.c_int64(0)
        self.head_address = ctypes.addressof(self._head)
        self._entries: dict[int, _Entry] = {}
        self.callbacks = {"add": self._add, "run": self._run, "verify": self._verify}
        flat.on_forget.append(self._unlink)

    def assemble(self, results: Sequence[Any]) -> Any:
        return unflatten(self._structure, results)

    def _unlink(self) -> None:
        """The entries stay in memory, since another thread may be running one."""
        self._head.value = 0

    def _model(self) -> Variant:
        """A signature that tells the types of the results: one that the op has seen, or else one with made-up sizes."""
        for layouts, variant in reversed(list(self._flat.variants.items())):
            if all(slot.admits(layout) for slot, layout in zip(self._inputs, layouts, strict=True)):
                return variant
        problems = []
        for size in _TRIAL_SIZES:
            try:
                return self._flat.variant(tuple(slot.dense((size,) * slot.rank) for slot in self._inputs))
            except Exception as problem:  # the body may object to these sizes in any way
                problems.append(problem)
        raise TraceError(
            f"Numba needs the types of what {self._flat.name} returns before it has shapes. Pass `out=`, or first call"
            f" or compile the op in Python. With every size {_TRIAL_SIZES[0]}, it raises: {problems[0]}"
        )

    def _add(self, key_address: int) -> None:
        key = (ctypes.c_int64 * self.key_words).from_address(key_address)[:]
        words, views, is_aligned = iter(key), [], True
        for slot in self.slots:
            is_aligned &= not next(words)
            views.append(_View(slot, *(tuple(itertools.islice(words, slot.rank)) for _ in range(2))))
        is_aligned &= all(step % view.slot.dtype.size == 0 for view in views for step in view.strides)

        # Only the types, shapes and strides of these arrays count, so any address will do.
        anywhere = self.head_address
        items = self._items(views, [anywhere] * len(self._inputs))
        layouts = map(layout_of, items) if is_aligned else (view.slot.dense(view.shape) for view in views[: len(items)])
        variant = self._flat.variant(tuple(layouts))
        views += self._fresh_views(variant)
        writer = None
        if is_aligned and len(variant.checks) <= MOST_CHECKS:
            writer = Writer(variant, items, self.assemble([view.at(anywhere) for view in views[len(items) :]]))
            relations = zip(self._pairs, words, strict=True)
            is_safe = all(self._is_harmless(writer, views, *pair, relation) for pair, relation in relations)
            if not (is_safe and isinstance(writer.run, BuiltinFunctionType)):
                writer = None

        shapes = [size for view in views[len(self.slots) :] for size in view.shape]
        cells = [record_address(writer.run) if writer else 0, len(variant.results + variant.checks), *key, *shapes]
        # If two threads add at once, one entry is left out of the list, and is added again when it is next missed.
        entry = (ctypes.c_int64 * (1 + len(cells)))(self._head.value, *cells)
        self._entries[ctypes.addressof(entry)] = _Entry(entry, views, variant, writer)
        self._head.value = ctypes.addressof(entry)

    def _run(self, entry_address: int, addresses_address: int) -> None:
        views = self._entries[entry_address].views
        addresses = (ctypes.c_int64 * len(views)).from_address(addresses_address)[:]
        outputs = [view.at(address) for view, address in zip(views, addresses, strict=True)][len(self._inputs) :]
        self._flat(self._items(views, addresses[: len(self._inputs)]), self.assemble(outputs))

    def _verify(self, entry_address: int, outcomes_address: int) -> None:
        variant = self._entries[entry_address].variant
        variant.verified((ctypes.c_int64 * len(variant.checks)).from_address(outcomes_address)[:])

    def _items(self, views: Sequence[_View], addresses: Sequence[int]) -> tuple[Any, ...]:
        arrays = [view.at(address) for view, address in zip(views, addresses, strict=False)]
        return tuple(array.item() if slot.weak else array for array, slot in zip(arrays, self._inputs, strict=True))

    def _fresh_views(self, variant: Variant) -> list[_View]:
        if not self._allocates:
            return []
        if variant.structure != self._structure or not all(map(Slot.admits, self.fresh, variant.results)):
            raise TraceError(
                f"for these shapes {variant.name} returns {variant.assemble(variant.results)}, but Numba has typed the"
                " call with other dtypes or ranks; pass `out=`"
            )
        pairs = zip(self.fresh, variant.results, strict=True)
        return [_View(slot, result.shape, slot.dense(result.shape).dense_byte_strides) for slot, result in pairs]

    def _is_harmless(self, writer: Writer, views: Sequence[_View], early: int, late: int, relation: int) -> bool:
        if relation == 0 or early >= len(self._inputs):
            return relation == 0
        first, second = ((view.slot.dtype.size, view.shape, view.strides) for view in (views[early], views[late]))
        same_view_will_do = writer.hazards.get((late - len(self._inputs), early))
        return same_view_will_do is None or (same_view_will_do and relation == 1 and first == second)
