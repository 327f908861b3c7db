"""The `op` decorator."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from sys import modules
from typing import Any, TypeVar, overload

import numpy as np

from einkern.errors import TraceError
from einkern.ir.dtypes import FLOAT32, FLOAT64, DType
from einkern.ir.gpu import GpuTarget
from einkern.jit.arguments import Launch, Leaves, admit, kind_among, layout_of
from einkern.jit.compiled import Compiled
from einkern.jit.dynamic import declared_axes
from einkern.jit.form import Form
from einkern.jit.parameters import Parameters, constant_key, snapshot
from einkern.jit.pickling import Decorated
from einkern.jit.route import check_outputs, remember
from einkern.language import context, inline
from einkern.language.operands import element_type
from einkern.language.sites import error
from einkern.language.tracing import active
from einkern.language.tree import flatten, unflatten
from einkern.runtime.lock import LOCK
from einkern.runtime.native import native
from einkern.runtime.targets import gpu_named, target_named

Rule = TypeVar("Rule", bound=Callable[..., Any])

LIVE_OPS: weakref.WeakValueDictionary[int, Op] = weakref.WeakValueDictionary()  # a saved graph looks among these


class Op(Decorated):
    """A function that is traced once for each signature, compiled, and run as native code."""

    __name__: str

    def __init__(
        self, function: Callable[..., Any], static: Iterable[str] = (), dynamic: Any = None, default_dtype: Any = None
    ) -> None:
        if not callable(function):
            raise error(
                TraceError, f"`op` takes a function, not {function!r}; its options are keywords, as in `static=`"
            )
        self.__name__ = type(function).__name__  # for a callable with no name of its own
        functools.update_wrapper(self, function, updated=())
        self._static: tuple[str, ...] = (static,) if isinstance(static, str) else tuple(static or ())
        self._default_dtype: DType | None = None if default_dtype is None else _float_type(default_dtype)
        if isinstance(inner := function, Op):
            self._static += inner._static
            self._default_dtype = self._default_dtype or inner._default_dtype
            dynamic = inner._dynamic if dynamic is None else dynamic
            function = functools.wraps(inner, updated=())(lambda *args, **kwargs: inner._expand(args, kwargs))
        self._parameters = Parameters(function, self.__name__, self._static)
        self._dynamic: dict[str, tuple[int, ...]] = declared_axes(dynamic, self.__name__, self._parameters.input_names)
        self._rule: Callable[..., Any] | None = None
        self._history: list[dict[str, str]] = []
        self._forms: dict[Hashable, Form] = {}
        self._glanced: dict[Hashable, Form] = {}
        self._shortcuts: dict[Hashable, Launch] = {}
        self._derived: dict[Hashable, Op] = {}  # what the transformations have made of it
        self._generation = "0"  # grows whenever a graph of `torch.compile` that calls this op must be made again
        self._is_importable = self._is_being_imported()
        LIVE_OPS[id(self)] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns new arrays, or writes into `out=` and returns it. Inside another op, this one is inlined."""
        if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
            from einkern.interop.pytorch.capture import capture

            return capture(self, args, kwargs)
        if active():
            return self._inline(args, kwargs)
        key = None
        if "out" not in kwargs:
            key = self._shortcut_key(args, kwargs) if kwargs else native().describe(args)
            if shortcut := self._shortcuts.get(key):
                return shortcut(args)
        return self._dispatch(args, kwargs, key)

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """The same op on a NumPy interpreter of the IR, with no compiler."""
        form, leaves = self._parse(args, kwargs)
        items, kind = [admit(leaf) for leaf in leaves], kind_among(leaves)
        results = form.variant(tuple(map(layout_of, items))).interpret(items)
        return kind.wrap_all(results, leaves)

    def compile(self, /, *args: Any, target: Any = "cpu", out: Any = None, **kwargs: Any) -> Compiled:
        """Compiles without running. Any array may be given as a `spec`."""
        if not isinstance(target, str) and "target" in self._parameters.input_names:  # as a loss has
            kwargs["target"], target = target, "cpu"
        machine = gpu_named(target) or target_named(target)
        form, leaves = self._parse(args, kwargs)
        variant = form.variant(form.resolved(leaves, tuple(map(layout_of, leaves))))
        if isinstance(machine, GpuTarget):
            numbers = [slot for slot, leaf in enumerate(leaves) if isinstance(leaf, int | float | np.generic)]
            machine = GpuTarget(machine.capability, by_value=tuple(numbers))
        results = variant.results if out is None else tuple(map(layout_of, variant.leaves_of(out)))
        check_outputs(variant, [(layout.dtype.name, layout.shape) for layout in results])
        return variant.build(results, machine)[0]

    def defvjp(self, rule: Rule) -> Rule:
        """Replaces the derived gradient by `rule(cotangent, output, *inputs, **constants)`."""
        self._rule = rule
        self._is_importable &= self._is_being_imported()
        self._forget(Form.forget_derived)
        return rule

    def retrace(self) -> None:
        """Forgets every trace, so that the next calls read globals, closures and captured arrays again."""
        self._forget(Form.forget)
        self._history.clear()
        for derived in list(self._derived.values()):
            derived.retrace()

    def _forget(self, forget: Callable[[Form], None]) -> None:
        with LOCK:
            for form in list(self._forms.values()):
                forget(form)
            self._shortcuts.clear()
            self._generation = str(int(self._generation) + 1)  # Dynamo would make a changing int symbolic

    @property
    def _numba_type_(self) -> Any:
        """What Numba asks of an object that it meets in `njit` code."""
        from einkern.interop.njit import type_of

        return type_of(self)

    def __getstate__(self) -> tuple[Any, ...]:
        default_dtype = self._default_dtype and self._default_dtype.name
        return self._portable_function, self._static, self._dynamic, default_dtype, self._rule

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        function, static, dynamic, default_dtype, rule = state
        Op.__init__(self, self._restored(function), static, dynamic, default_dtype)
        self._rule, self._is_importable = rule, False

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<op {self.__name__}>"

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], shortcut_key: Hashable | None) -> Any:
        out = kwargs.pop("out", None)
        form, leaves = self._parse(args, kwargs)
        if out is not None:
            form.write(leaves, out)
            return out
        launch = form.launch(leaves)
        # Where the positional arguments are the leaves themselves, the next such call can skip all of the above.
        if shortcut_key is not None and len(leaves) == sum([arg is not None for arg in args]):
            remember(self._shortcuts, shortcut_key, launch)
        return launch(leaves)

    def _shortcut_key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable | None:
        if not kwargs.keys() <= self._parameters.constant_names or (key := native().describe(args)) is None:
            return None
        try:
            return (key, *kwargs, *map(constant_key, kwargs.values())) if kwargs else key
        except TypeError:
            return None

    def _parse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Form, Leaves]:
        glanced: Hashable | None = None
        try:
            leaves, glanced = self._parameters.glance(args, kwargs)
            return self._glanced[glanced], tuple(leaves)
        except (TypeError, KeyError):
            pass
        inputs, constants = self._parameters.split(args, kwargs)
        leaves, structure = flatten(tuple(inputs.values()))
        key = tuple(inputs), structure, self._parameters.key_of(constants)
        form = self._forms.get(key) or self._forms.setdefault(
            key, self._form(*key[:2], len(leaves), snapshot(constants))
        )
        if glanced and [name for name in kwargs if name in inputs] == [name for name in inputs if name in kwargs]:
            remember(self._glanced, glanced, form)
        return form, tuple(leaves)

    def _form(self, names: tuple[str, ...], structure: Hashable, count: int, constants: dict[str, Any]) -> Form:
        def inputs(leaves: Sequence[Any]) -> dict[str, Any]:
            return dict(zip(names, unflatten(structure, leaves), strict=True))

        owners = [name for name, part in inputs(range(count)).items() for _ in flatten(part)[0]]
        form = Form(
            self.__name__,
            body=lambda values: self._parameters.call(inputs(values), constants),
            inline=lambda values: self._inline(*self._parameters.join(inputs(values), constants)),
            show=lambda layouts: inputs(layouts) | constants,
            history=self._history,
            dynamic=[(name, self._dynamic.get(name, ())) for name in owners],
        )
        form.may_warn = not (self._forms or str(self.__module__).startswith("einkern."))
        form.op, form.default_dtype = self, self._default_dtype
        return form

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with context.current().defaulting_to(self._default_dtype):
            return self._expand(args, kwargs)

    def _expand(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Inlines it without its options, which an op made of this one has replaced."""
        if kwargs.pop("out", None) is not None:
            raise error(
                TraceError, f"values inside an op cannot be written to, so {self.__name__} takes no `out=` there"
            )
        function, inputs, constants = self._parameters.for_inlining(args, kwargs, with_defaults=self._rule is not None)
        return inline(function, self._rule, inputs, {}, constants)


def _float_type(given: Any) -> DType:
    dtype = FLOAT64 if given is float else element_type(given)
    if dtype not in (FLOAT32, FLOAT64):
        raise error(TraceError, f"default_dtype= is float32 or float64, not {dtype}")
    return dtype


@overload
def op(
    function: Callable[..., Any], /, *, static: Iterable[str] = (), dynamic: Any = None, default_dtype: Any = None
) -> Op: ...
@overload
def op(
    *, static: Iterable[str] = (), dynamic: Any = None, default_dtype: Any = None
) -> Callable[[Callable[..., Any]], Op]: ...
def op(
    function: Callable[..., Any] | None = None,
    /,
    *,
    static: Iterable[str] = (),
    dynamic: Any = None,
    default_dtype: Any = None,
) -> Any:
    """Makes an op of a function. Its keyword-only parameters, and those named in `static`, are constants.

    `dynamic={"x": (0,)}` compiles once for every size of axis 0 of `x`. `default_dtype="float64"` makes float64 the
    floats that no array gives a type, in this op and in those that it calls.
    """
    make = functools.partial(Op, static=static, dynamic=dynamic, default_dtype=default_dtype)
    return make if function is None else make(function)
