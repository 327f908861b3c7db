"""The `op` decorator."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from sys import modules
from typing import Any, TypeVar, overload

import numpy as np

from einkern.errors import TraceError
from einkern.ir.dtypes import FLOAT32, FLOAT64, DType
from einkern.ir.gpu import GpuTarget
from einkern.ir.nodes import PRECISIONS, Precision
from einkern.jit import hooks, sources, watching
from einkern.jit.arguments import ByType, Launch, Leaves, adapter_among, admit, layout_of
from einkern.jit.compiled import Compiled
from einkern.jit.dynamic import axes_of_leaves, declared_axes
from einkern.jit.flat_op import FlatOp
from einkern.jit.launcher import check_outputs
from einkern.jit.memo import hold_weakly, remember
from einkern.jit.parameters import Parameters, constant_key, snapshot
from einkern.jit.pickling import Decorated
from einkern.language import context
from einkern.language.context import Settings, diverted
from einkern.language.inlining import inline
from einkern.language.operands import element_type
from einkern.language.sites import error
from einkern.language.tracing import active
from einkern.language.tree import flatten, unflatten
from einkern.runtime.native import native
from einkern.runtime.targets import gpu_named, target_named

Rule = TypeVar("Rule", bound=Callable[..., Any])

LIVE_OPS: dict[int, Callable[[], Any]] = {}  # a saved graph looks among these


class Op(Decorated):
    """A function that is traced once for each signature, compiled, and run as native code."""

    __name__: str

    def __init__(
        self,
        function: Callable[..., Any],
        static: Iterable[str] = (),
        dynamic: Any = None,
        default_dtype: Any = None,
        precision: str | None = None,
    ) -> None:
        if not callable(function):
            raise error(
                TraceError, f"`op` takes a function, not {function!r}; its options are keywords, as in `static=`"
            )
        self.__name__ = type(function).__name__  # for a callable with no name of its own
        functools.update_wrapper(self, function, updated=())
        self._static: tuple[str, ...] = (static,) if isinstance(static, str) else tuple(static or ())
        self._settings: Settings = Settings(_float_type(default_dtype), _level(precision))
        if isinstance(inner := function, Op):
            self._static += inner._static
            self._settings = self._settings.within(inner._settings)
            dynamic = inner._dynamic if dynamic is None else dynamic
            function = functools.wraps(inner, updated=())(lambda *args, **kwargs: inner._expand(args, kwargs))
        self._parameters = Parameters(function, self.__name__, self._static)
        self._dynamic: dict[str, Any] = declared_axes(dynamic, self.__name__, self._parameters.input_names)
        self._rule: Callable[..., Any] | None = None
        self._history: list[dict[str, str]] = []
        self._flat_ops: dict[Hashable, FlatOp] = {}  # by structure and constants, and again by how they were passed
        self._shortcuts: dict[Hashable, Launch] = {}  # for calls whose positional arguments are the leaves themselves
        self._derived: dict[Hashable, Op] = {}  # what the transformations have made of it
        self._generation = "0"  # grows whenever a graph of `torch.compile` that calls this op must be made again
        self._is_importable = self._is_being_imported()
        hold_weakly(LIVE_OPS, id(self), self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns new arrays, or writes into `out=` and returns it. Inside another op, this one is inlined."""
        if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
            return hooks.capture(self, args, kwargs)
        if diverted():
            return self._inline(args, kwargs) if active() else self._watched(args, kwargs)
        if not kwargs and (launch := self._shortcuts.get(native().describe(args))):  # the commonest call, kept short
            return launch(args)
        out = kwargs.pop("out", None)
        arrays = args if out is None else (*args, out)
        shortcuts, outline = self._shortcuts, native().describe(arrays)
        key: Hashable = tuple(map(type, arrays)) if outline is None else outline
        if kwargs or out is not None:
            key = self._with_keywords(key, kwargs, out is None)
        if not (launch := shortcuts.get(key)):
            flat, leaves = self._parse(args, kwargs)
            given, (launch, arrays) = [array for array in arrays if array is not None], flat.launch_into(leaves, out)
            are_leaves = len(arrays) == len(given) and all(map(operator.is_, arrays, given))
            # Only a launch that makes its results skips None among its arguments.
            is_direct = are_leaves and (out is None or len(given) == len(args) + 1)
            if key is not None and is_direct and (outline is not None or isinstance(launch, ByType)):
                remember(shortcuts, key, launch, len(arrays))
        results = launch(arrays)
        return results if out is None else out

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """The same op on a NumPy interpreter of the IR, with no compiler."""
        flat, leaves = self._parse(args, kwargs)
        items, kind = [admit(leaf) for leaf in leaves], adapter_among(leaves)
        results = flat.variant(tuple(map(layout_of, items))).interpret(items)
        if watch := watching.thread.watch:
            watch.check(flat, leaves, results)
        return kind.wrap_all(results, leaves)

    def compile(self, /, *args: Any, target: Any = "cpu", out: Any = None, **kwargs: Any) -> Compiled:
        """Compiles without running. Any array may be given as a `spec`."""
        if not isinstance(target, str) and "target" in self._parameters.input_names:  # as a loss has
            kwargs["target"], target = target, "cpu"
        machine = gpu_named(target) or target_named(target)
        flat, leaves = self._parse(args, kwargs)
        variant = flat.variant(flat.resolved(leaves, tuple(map(layout_of, leaves))))
        if isinstance(machine, GpuTarget):
            numbers = [slot for slot, leaf in enumerate(leaves) if isinstance(leaf, int | float | np.generic)]
            machine = GpuTarget(machine.capability, by_value=tuple(numbers))
        results = variant.results if out is None else tuple(map(layout_of, variant.leaves_of(out)))
        check_outputs(variant, results)
        return sources.build(variant, results, machine)[0]

    def defvjp(self, rule: Rule) -> Rule:
        """Replaces the derived gradient by `rule(cotangent, output, *inputs, **constants)`."""
        self._rule = rule
        self._is_importable &= self._is_being_imported()
        self._forget(FlatOp.forget_derived)
        return rule

    def retrace(self) -> None:
        """Forgets every trace, so that the next calls read globals, closures and captured arrays again."""
        self._forget(FlatOp.forget)
        self._history.clear()
        for derived in list(self._derived.values()):
            derived.retrace()

    def _forget(self, forget: Callable[[FlatOp], None]) -> None:
        for flat in set(self._flat_ops.values()):
            forget(flat)
        self._shortcuts = {}
        self._generation = str(int(self._generation) + 1)  # Dynamo would make a changing int symbolic

    @property
    def _numba_type_(self) -> Any:
        """What Numba asks of an object that it meets in `njit` code."""
        return hooks.numba_type(self)

    def __getstate__(self) -> tuple[Any, ...]:
        dtype, precision = self._settings
        return self._portable_function, self._static, self._dynamic, dtype and dtype.name, self._rule, precision

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        function, static, dynamic, default_dtype, rule, *later = state
        Op.__init__(self, self._restored(function), static, dynamic, default_dtype, *later)
        self._rule, self._is_importable = rule, False

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<op {self.__name__}>"

    def _watched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watch, out = watching.thread.watch, kwargs.pop("out", None)
        assert watch
        flat, leaves = self._parse(args, kwargs)
        return watch.call(flat, leaves, lambda: flat(leaves, out), overwrites=out is not None)

    def _with_keywords(self, key: Hashable, kwargs: dict[str, Any], allocates: bool) -> Hashable | None:
        if not kwargs:
            return key, allocates
        if not kwargs.keys() <= self._parameters.constant_names:
            return None
        try:
            return key, allocates, *kwargs, *map(constant_key, kwargs.values())
        except TypeError:
            return None

    def _parse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[FlatOp, Leaves]:
        glanced: Hashable | None = None
        try:
            leaves, glanced = self._parameters.glance(args, kwargs)
            return self._flat_ops[glanced], tuple(leaves)
        except (TypeError, KeyError):
            pass
        inputs, constants = self._parameters.split(args, kwargs)
        leaves, structure = flatten(tuple(inputs.values()))
        key = "bound", tuple(inputs), structure, self._parameters.key_of(constants)
        if not (flat := self._flat_ops.get(key)):
            flat = self._flat_ops.setdefault(key, self._flatten(*key[1:3], len(leaves), snapshot(constants)))
        if glanced and [name for name in kwargs if name in inputs] == [name for name in inputs if name in kwargs]:
            self._flat_ops[glanced] = flat
        return flat, tuple(leaves)

    def _flatten(self, names: tuple[str, ...], structure: Hashable, count: int, constants: dict[str, Any]) -> FlatOp:
        def inputs(leaves: Sequence[Any]) -> dict[str, Any]:
            return dict(zip(names, unflatten(structure, leaves), strict=True))

        parts = inputs(range(count)).items()
        flat = FlatOp(
            self.__name__,
            body=lambda values: self._parameters.call(inputs(values), constants),
            inline=lambda values: self._inline(*self._parameters.join(inputs(values), constants)),
            show=lambda layouts: inputs(layouts) | constants,
            history=self._history,
            dynamic=[leaf for name, part in parts for leaf in axes_of_leaves(name, self._dynamic.get(name, ()), part)],
        )
        flat.may_warn = not (self._flat_ops or str(self.__module__).startswith("einkern."))
        flat.op, flat.settings = self, self._settings
        return flat

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with context.current().with_settings(self._settings):
            return self._expand(args, kwargs)

    def _expand(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Inlines it without its options, which an op made of this one has replaced."""
        if kwargs.pop("out", None) is not None:
            raise error(
                TraceError, f"values inside an op cannot be written to, so {self.__name__} takes no `out=` there"
            )
        function, inputs, constants = self._parameters.for_inlining(args, kwargs, with_defaults=self._rule is not None)
        return inline(function, self._rule, inputs, {}, constants)


def _level(given: Any) -> Precision | None:
    if given is not None and not (isinstance(given, str) and given in PRECISIONS):
        raise error(TraceError, f"precision= is one of {', '.join(map(repr, PRECISIONS))}, not {given!r}")
    return given


def _float_type(given: Any) -> DType | None:
    if given is None:
        return None
    dtype = FLOAT64 if given is float else element_type(given)
    if dtype not in (FLOAT32, FLOAT64):
        raise error(TraceError, f"default_dtype= is float32 or float64, not {dtype}")
    return dtype


@overload
def op(
    function: Callable[..., Any],
    /,
    *,
    static: Iterable[str] = (),
    dynamic: Any = None,
    default_dtype: Any = None,
    precision: str | None = None,
) -> Op: ...
@overload
def op(
    *, static: Iterable[str] = (), dynamic: Any = None, default_dtype: Any = None, precision: str | None = None
) -> Callable[[Callable[..., Any]], Op]: ...
def op(
    function: Callable[..., Any] | None = None,
    /,
    *,
    static: Iterable[str] = (),
    dynamic: Any = None,
    default_dtype: Any = None,
    precision: str | None = None,
) -> Any:
    """Makes an op of a function. Its keyword-only parameters, and those named in `static`, are constants.

    `dynamic={"x": (0,)}` compiles once for every size of axis 0 of `x`, and `{"x": {"key": (0,)}}` does
    so for one part of it. `default_dtype="float64"` makes float64 the floats that no array gives a type.
    `precision="high"` or `"medium"` lets sums of products trade accuracy for speed. The ops that this one calls
    inherit those two, unless they set their own.
    """
    make = functools.partial(Op, static=static, dynamic=dynamic, default_dtype=default_dtype, precision=precision)
    return make if function is None else make(function)
