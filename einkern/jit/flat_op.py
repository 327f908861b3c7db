"""An op at one structure of inputs and one set of constants: a function of leaves."""

import operator
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

from einkern import progress
from einkern.errors import ShapeError
from einkern.jit.arguments import ByType, Launch, Leaves, Spec, adapter_among, admit, as_output, layout_of
from einkern.jit.dynamic import Declared, DynamicVariants
from einkern.jit.launcher import Writer, launcher
from einkern.jit.layout import Layouts, Sizes
from einkern.jit.memo import once, remember
from einkern.jit.variant import Request, Variant, abridge, parameters_for
from einkern.language import tracing, tree
from einkern.language.context import INHERITED
from einkern.language.sites import error, here
from einkern.runtime.native import native

_Function = Callable[[Sequence[Any]], Any]

_MANY_SHAPES = 12


class FlatOp:
    """`body` and `inline` take symbolic leaves: the first is the bare function, the second has its gradient rule.

    `show` gives each argument by name, with layouts for leaves. All the flat ops of one op share their `history`.
    """

    op: Any = None  # unless this is derived from another flat op
    parent: "FlatOp | None" = None  # that one
    settings = INHERITED
    generation = 0  # how often it has forgotten what was derived from it
    may_warn = False

    def __init__(
        self, name: str, body: _Function, inline: _Function, show: _Function, history: list[Any], dynamic: Declared = ()
    ) -> None:
        self.name, self.inline, self.dynamic = name, inline, dynamic
        self._body, self.show, self._history = body, show, history
        self.on_forget: list[Callable[[], None]] = []  # of those who keep its code elsewhere
        self.forget()

    def __call__(self, leaves: Leaves, out: Any = None) -> Any:
        launch, arrays = self.launch_into(leaves, out)
        results = launch(arrays)
        return results if out is None else out

    def launch_into(self, leaves: Leaves, out: Any) -> tuple[Launch, Leaves]:
        """As `launch`, with what it takes: `leaves`, then those of `out`, if there is one."""
        if out is None:
            return self.launch(leaves), leaves
        outputs, structure = tree.flatten(out)
        arrays = (*leaves, *outputs)
        return self._find(arrays, structure, leaves, out), arrays

    def launch(self, leaves: Leaves) -> Launch:
        """For all leaves that `Native.describe` cannot tell from these, or if it is `ByType`, that have their types."""
        return self._find(leaves, (), leaves, None)

    def _find(self, arrays: Leaves, structure: Hashable, leaves: Leaves, out: Any) -> Launch:
        launches, outline = self._launches, native().describe(arrays)
        key = tuple(map(type, arrays)) if outline is None else outline, structure
        if launch := launches.get(key):
            return launch
        launch = adapter_among(arrays).bind(self, leaves, out) or self.on_host(leaves, out)
        is_general = outline is not None or isinstance(launch, ByType)
        return remember(launches, key, launch, len(arrays)) if is_general else launch

    def on_host(self, leaves: Leaves, out: Any) -> Launch:
        """For any arrays that NumPy can view. If native code cannot take them as they are, each call converts them."""
        given, structure = tree.flatten(out)
        items, outputs = tuple(map(admit, leaves)), [as_output(leaf, self.name) for leaf in given]
        if all(map(operator.is_, (*items, *outputs), (*leaves, *given))):
            variant = self.variant(tuple(map(layout_of, items)))
            return launcher(variant, items) if out is None else Writer(variant, items, out)
        adapter, count, writes = adapter_among(leaves), len(leaves), out is not None

        def converting(arrays: Leaves) -> Any:
            arrays = tuple([array for array in arrays if array is not None])
            views = tree.unflatten(structure, [as_output(leaf, self.name) for leaf in arrays[count:]])
            results = self(tuple(map(admit, arrays[:count])), views)
            return None if writes else adapter.wrap_all(results, arrays)

        return converting

    def variant(self, layouts: Layouts) -> Variant:
        variants = self.variants
        if layouts not in variants:
            if general := self.general(layouts):
                return general[0].sized(general[1])
            once(variants, layouts, lambda: self.trace(layouts), traces=True)
            if self.may_warn and len({tuple(x.shape for x in key) for key in list(variants)}) >= _MANY_SHAPES:
                self.may_warn = False
                _suggest_dynamic(self.name, [variant.texts for variant in list(variants.values())])
        return variants[layouts]

    def general(self, layouts: Layouts) -> tuple[Variant, Sizes] | None:
        """The variant with dynamic extents that takes `layouts`, if there is one, and their sizes."""
        return self._general.find(layouts) if self._general else None

    def resolved(self, leaves: Leaves, layouts: Layouts) -> Layouts:
        """`layouts`, with sizes for the extents that specs among `leaves` name. Each has to be a dynamic one."""
        named = [(at, *pair) for at, leaf in enumerate(leaves) if isinstance(leaf, Spec) for pair in leaf.named]
        layouts = self._general.workable(layouts) if named and self._general else layouts
        general = self.general(layouts) if named else None
        for at, axis, name in named:
            if general is None or isinstance(general[0].arguments[at].traced_shape[axis], int):
                problem = f"the extent {name} is a name, but {self.name} does not declare it in `dynamic=`"
                raise error(ShapeError, problem)
        return layouts

    def record(self, parameters: Sequence[tracing.Parameter], specialises: bool = False) -> tracing.Traced:
        with progress.watching(self.name, "tracing"):
            return tracing.trace(lambda *values: self._body(values), parameters, self.settings, specialises)

    def texts(self, layouts: Layouts) -> dict[str, str]:
        return {name: repr(value) for name, value in self.show(layouts).items()}

    def request(self, layouts: Layouts, wanted: tuple[bool, ...] = ()) -> Request:
        return Request(self.op, self.show(layouts), layouts, wanted)

    def derived(self, make: Callable[..., Any], *options: Hashable) -> Any:
        """`make(self, *options)`, made once, such as a gradient."""
        return once(self._derived, (make, *options), lambda: make(self, *options), traces=True)

    @classmethod
    def of(cls, parent: "FlatOp", suffix: str, function: _Function, dynamic: Declared = ()) -> Self:
        """One for `parent.derived` to keep."""
        flat = cls(f"{parent.name}.{suffix}", function, function, lambda layouts: {"leaves": layouts}, [], dynamic)
        flat.parent = parent
        return flat

    def untraced(self) -> "FlatOp":
        """A twin that owes nothing to earlier calls: it reads globals and captured arrays as they are now."""
        flat = FlatOp(self.name, self._body, self.inline, self.show, [], self.dynamic)
        flat.op, flat.settings = self.op, self.settings
        return flat

    def forget_derived(self) -> None:
        """The tables are replaced and not cleared, so what another thread is making lands in the old ones."""
        self.generation += 1
        self._derived: dict[Hashable, Any] = {}
        self._launches: dict[Hashable, Launch] = {}

    def forget(self) -> None:
        """Drops every trace, and all that was made of them."""

        def probe(layouts: Layouts) -> tracing.Traced:
            return self.record(parameters_for(layouts), specialises=True)

        self.variants: dict[Layouts, Variant] = {}
        is_dynamic = any(axes for _, axes in self.dynamic)
        self._general = DynamicVariants(self.name, self.dynamic, self._trial, self._kept, probe) if is_dynamic else None
        self.forget_derived()
        for notify in self.on_forget:
            notify()

    def trace(self, layouts: Layouts) -> Variant:
        """A new variant for exactly these layouts, symbols and all."""
        return self._kept(self._trial(layouts))

    def _trial(self, layouts: Layouts) -> Variant:
        texts = self.texts(layouts)
        variant = Variant(self.name, self.record, layouts, texts, _what_changed(self._history, texts))
        variant.request = self.request(layouts)
        return variant

    def _kept(self, variant: Variant) -> Variant:
        """The log says how the next variant differs from this one."""
        self._history[:] = [variant.texts]
        return variant


def _suggest_dynamic(name: str, signatures: Sequence[Mapping[str, str]]) -> None:
    varying = next(key for key in signatures[0] if len({signature[key] for signature in signatures}) > 1)
    warnings.warn_explicit(
        f"{name} has been compiled for {len(signatures)} signatures, the last with {varying}="
        f"{abridge(signatures[-1][varying])}. If the size of an axis varies, compile once for all sizes, as in"
        f' @ek.op(dynamic={{"{varying}": (0,)}})',
        RuntimeWarning,
        *here(),
    )


def _what_changed(history: Sequence[Mapping[str, str]], after: Mapping[str, str]) -> str:
    if not history:
        return "first signature (" + ", ".join(f"{name}={abridge(text)}" for name, text in after.items()) + ")"
    before = history[-1]
    changes = [
        f"{name} changed from {abridge(before.get(name, 'its default'))} to {abridge(after.get(name, 'its default'))}"
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    ]
    return "; ".join(changes) or "a constant is another object that prints the same"
