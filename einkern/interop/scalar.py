"""`ek.scalar`: a Python function of numbers as an elementwise operator. Numba is imported when one is first traced."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from einkern.errors import TraceError
from einkern.ir import build
from einkern.ir.dtypes import DType
from einkern.ir.nodes import Expr
from einkern.ir.operators import External
from einkern.jit.op import Op
from einkern.language import Value
from einkern.language.elementwise import combined
from einkern.language.operands import computed_as, lift
from einkern.language.promotion import common_type, convert
from einkern.language.sites import error

_Function = Callable[..., Any]
_Derivative = _Function | Sequence[_Function | None] | None


class Scalar(Op):
    """An op that applies its function to each element of its arguments, which broadcast."""

    def __init__(self, function: _Function, derivative: _Derivative = None) -> None:
        function = getattr(function, "py_func", function)  # of what `numba.njit` made
        if not inspect.isfunction(function):
            raise error(TraceError, f"`scalar` takes a Python function, not {function!r}")
        self._signature = inspect.signature(function)
        if any(p.kind > p.POSITIONAL_OR_KEYWORD for p in self._signature.parameters.values()):
            raise error(TraceError, f"the parameters of the scalar {function.__name__} must be plain positional ones")
        super().__init__(functools.wraps(function)(lambda *args, **kwargs: self._elementwise(args, kwargs)))
        self.__wrapped__ = function
        self._operators: dict[tuple[DType, ...], External] = {}

        count = len(self._signature.parameters)
        parts = [None] * count if derivative is None else [derivative] if callable(derivative) else derivative
        if len(parts) != count:
            raise error(TraceError, f"`derivative` of {self.__name__} needs {count} functions, one for each parameter")
        self._derivatives = [part if part is None or isinstance(part, Scalar) else Scalar(part) for part in parts]

    @property
    def _numba_type_(self) -> Any:
        """In `njit` code, and so in other scalars, it is a function of numbers."""
        return self._dispatcher._numba_type_

    def __getstate__(self) -> tuple[Any, ...]:
        return self._portable_function, self._derivatives, self._rule

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        function, derivatives, rule = state
        Scalar.__init__(self, self._restored(function), derivatives)
        self._rule, self._is_importable = rule, False

    def retrace(self) -> None:
        """Numba reads globals once too, so it compiles the function and its derivatives again."""
        vars(self).pop("_dispatcher", None)
        self._operators.clear()
        super().retrace()
        for derivative in filter(None, self._derivatives):
            derivative.retrace()

    @functools.cached_property
    def _dispatcher(self) -> Any:
        from einkern.interop.numba_ir import jit

        return jit(self.__wrapped__)

    def _elementwise(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        """Floats meet in their common type. Integers and bools keep theirs, since they count and choose."""
        bound = self._parameters._bind(args, kwargs)
        bound.apply_defaults()
        values = [lift(argument) for argument in bound.args]
        if not values:
            raise error(TraceError, f"the scalar {self.__name__} needs at least one parameter")
        element, origin = common_type(values, floating=True)
        result = self._apply([convert(value, element) if value.element.is_float else value.expr for value in values])
        if result.dtype.is_float:
            return combined(build.cast(result, computed_as(element)), values, element, origin)
        return combined(result, values, result.dtype, origin)

    def _apply(self, args: Sequence[Expr]) -> Expr:
        from einkern.interop.numba_ir import compile_scalar

        dtypes = tuple([arg.dtype for arg in args])
        if dtypes not in self._operators:
            dtype, source, evaluate = compile_scalar(self._dispatcher, dtypes)
            self._operators[dtypes] = External(self.__name__, source, dtype, evaluate, self._slope)
        return build.apply(self._operators[dtypes], *args)

    def _slope(self, position: int, args: Sequence[Expr]) -> Expr:
        if (derivative := self._derivatives[position]) is None:
            raise error(
                TraceError,
                f"the scalar {self.__name__} has no derivative for `{list(self._signature.parameters)[position]}`; give"
                " one as `@ek.scalar(derivative=...)`, or pass that argument through `ek.stop_gradient`",
            )
        return derivative._apply(args)


def scalar(function: _Function | None = None, /, *, derivative: _Derivative = None) -> Any:
    """Makes an elementwise function of a Python function of numbers. Numba compiles it into the calling op's kernels.

    `derivative` is a function of the same numbers, or a tuple with one, or None, for each parameter.
    """
    return functools.partial(Scalar, derivative=derivative) if function is None else Scalar(function, derivative)
