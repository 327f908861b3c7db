"""An op at one structure of inputs and one set of constants: a function of leaves."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from einkern.errors import ShapeError
from einkern.ir.dtypes import DType
from einkern.jit.arguments import Launch, Leaves, Spec, kind_among, layout_of, writable
from einkern.jit.dynamic import Family
from einkern.jit.layout import Sizes
from einkern.jit.route import Route, remember
from einkern.jit.variant import Layouts, Request, Variant, abridge
from einkern.language import tracing
from einkern.language.sites import error, here, reporting_bugs
from einkern.language.tree import flatten
from einkern.runtime.lock import LOCK
from einkern.runtime.native import native

_Function = Callable[[Sequence[Any]], Any]


class Form:
    """`body` and `inline` take symbolic leaves: the first is the bare function, the second has its gradient rule.

    `show` gives each argument by name, with layouts for leaves. `history` is shared by the forms of one op.
    `dynamic` has the name and the dynamic axes of each leaf.
    """

    op: Any = None  # unless this is a relative of another form
    default_dtype: DType | None = None
    generation = 0  # how often it has forgotten what was derived from it

    def __init__(
        self,
        name: str,
        body: _Function,
        inline: _Function,
        show: _Function,
        history: list[dict[str, str]],
        dynamic: Sequence[tuple[str, tuple[int, ...]]] = (),
    ) -> None:
        self.name, self.inline, self.dynamic, self.may_warn = name, inline, dynamic, False
        self.variants: dict[Layouts, Variant] = {}
        self._body, self._show, self._history = body, show, history
        self._launches: dict[bytes | None, Launch] = {}
        self._routes: dict[tuple[bytes | None, bool], Route] = {}
        self._family = self._new_family()
        self._derived: dict[Hashable, Any] = {}
        self.on_forget: list[Callable[[], None]] = []  # of those who keep its code elsewhere

    def __call__(self, leaves: Leaves) -> Any:
        return self.launch(leaves)(leaves)

    def launch(self, leaves: Leaves) -> Launch:
        key = native().describe(leaves)
        if launch := self._launches.get(key):
            return launch
        launch = kind_among(leaves).launch(self, leaves)
        return launch if key is None else remember(self._launches, key, launch)

    def write(self, leaves: Leaves, out: Any) -> None:
        route = self._routes.get((native().describe(leaves), False))
        if route and type(out) is np.ndarray and route.variant.structure == _BARE:
            route.write(leaves, (writable(out, self.name),))
        else:
            kind_among((*leaves, *flatten(out)[0])).write(self, leaves, out)

    def route(self, items: Leaves, borrows_threads: bool = False) -> Route:
        """`Native.describe` must know `items`."""
        key = native().describe(items), borrows_threads
        return self._routes.get(key) or remember(
            self._routes, key, Route(self.variant(tuple(map(layout_of, items))), items, borrows_threads)
        )

    def variant(self, layouts: Layouts) -> Variant:
        with LOCK, reporting_bugs():
            if layouts not in self.variants:
                if general := self.general(layouts):
                    return general[0].sized(general[1])
                self.variants[layouts] = self._trace(layouts)
                if self.may_warn and len({tuple(x.shape for x in key) for key in self.variants}) >= _MANY_SHAPES:
                    self.may_warn = False
                    _suggest_dynamic(self.name, [variant.texts for variant in self.variants.values()])
            return self.variants[layouts]

    def general(self, layouts: Layouts) -> tuple[Variant, Sizes] | None:
        """The variant with dynamic extents that takes `layouts`, if there is one, and their sizes."""
        with LOCK, reporting_bugs():
            return self._family.find(layouts) if self._family else None

    def resolved(self, leaves: Leaves, layouts: Layouts) -> Layouts:
        """`layouts`, with sizes for the extents that specs among `leaves` name. Each has to be a dynamic one."""
        named = [(at, *pair) for at, leaf in enumerate(leaves) if isinstance(leaf, Spec) for pair in leaf.named]
        if named and self._family:
            with LOCK, reporting_bugs():
                layouts = self._family.workable(layouts)
        for at, axis, name in named:
            general = self.general(layouts)
            if general is None or isinstance(general[0].arguments[at].traced_shape[axis], int):
                raise error(
                    ShapeError, f"the extent {name} is a name, but {self.name} does not declare it in `dynamic=`"
                )
        return layouts

    def record(self, parameters: Sequence[tracing.Parameter], specialises: bool = False) -> tracing.Traced:
        return tracing.trace(lambda *values: self._body(values), parameters, self.default_dtype, specialises)

    def _new_family(self) -> Family | None:
        return Family(self.name, self.dynamic, self._trace) if any(axes for _, axes in self.dynamic) else None

    def _trace(self, layouts: Layouts) -> Variant:
        texts = self.texts(layouts)
        variant = Variant(self.name, self.record, layouts, texts, _what_changed(self._history, texts))
        variant.request = self.request(layouts)
        self._history[:] = [texts]
        return variant

    def texts(self, layouts: Layouts) -> dict[str, str]:
        return {name: repr(value) for name, value in self._show(layouts).items()}

    def request(self, layouts: Layouts, wanted: tuple[bool, ...] = ()) -> Request:
        return Request(self.op, self._show(layouts), layouts, wanted)

    def derived(self, make: Callable[..., Any], *options: Hashable) -> Any:
        """`make(self, *options)`, made once, such as a gradient."""
        key = make, *options
        if key not in self._derived:
            with LOCK, reporting_bugs():
                if key not in self._derived:
                    self._derived[key] = make(self, *options)
        return self._derived[key]

    def forget_derived(self) -> None:
        self.generation += 1
        self._derived.clear()
        self._launches.clear()

    def forget(self) -> None:
        """Drops every trace, and all that was made of them. The caller holds the lock."""
        self.variants.clear()
        self._routes.clear()
        self._family = self._new_family()
        self.forget_derived()
        for notify in self.on_forget:
            notify()

    def transformed(
        self, suffix: str, function: _Function, dynamic: Sequence[tuple[str, tuple[int, ...]]] = ()
    ) -> "Form":
        """A relative of this form, for `derived` to keep."""
        return Form(f"{self.name}.{suffix}", function, function, lambda layouts: {"leaves": layouts}, [], dynamic)


_MANY_SHAPES = 12
_BARE = flatten(0)[1]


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
