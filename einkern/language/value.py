"""The one kind of value that an op's body handles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NoReturn

from einkern import language  # its modules import this one, so they are reached through it, when called
from einkern.errors import ShapeError, TraceError
from einkern.ir import affine
from einkern.ir.dtypes import INT64, DType
from einkern.ir.nodes import Axis, Const, Expr, Extent, in_order
from einkern.language import context, habits, limits
from einkern.language.sites import Site, error, here, relay

NO_INDICES: frozenset[Axis] = frozenset()


class Origin(IntEnum):
    """What a value is made of, which decides whether its type yields to another's."""

    NUMBERS = 0
    INDICES = 1  # and numbers
    DATA = 2


def _operator(name: str) -> Callable[[Value, Any], Value]:
    return lambda self, other: language.elementwise.binary(name, self, other)


def _reflected(name: str) -> Callable[[Value, Any], Value]:
    return lambda self, other: language.elementwise.binary(name, other, self)


def _reduction(name: str) -> Callable[..., Value]:
    return lambda self, *args, **options: relay(getattr(language.reductions, name), self, *args, **options)


_NUMPY_OPERATORS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "power": "pow",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "left_shift": "shl",
    "right_shift": "shr",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
}


class Value:
    """A symbolic array with a `dtype`, a positional `shape`, and a set of free indices.

    `expr` is one element, as a function of the free indices and of the trace's axes for `extents`; an axis of size 1
    does not appear in it. It is a float32 where `element` is a half type.
    """

    __slots__ = ("element", "expr", "extents", "free", "origin", "scope", "site", "trace")

    def __init__(
        self,
        expr: Expr,
        extents: tuple[Extent, ...],
        element: DType,
        free: frozenset[Axis] = NO_INDICES,
        origin: Origin = Origin.DATA,
    ) -> None:
        self.expr = expr
        self.extents = extents
        self.element = element
        self.free = free
        self.origin = origin
        self.trace = context.current()
        self.scope = self.trace.scope
        self.site = here()
        self.trace.made.append(expr)
        limits.require_nodes(len(self.trace.made))
        limits.require_rank(len(extents) + len(free))

    @property
    def dtype(self) -> Any:
        """A NumPy dtype. A weak float reports the op's default, which it becomes if it meets nothing else."""
        return language.promotion.settled_type(self).numpy

    @property
    def shape(self) -> tuple[Any, ...]:
        """The sizes of the positional axes: ints, or symbolic values for dynamic axes."""
        return tuple([size_of(extent) for extent in self.extents])

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def size(self) -> Any:
        return size_of(affine.product(*self.extents))

    @property
    def weak(self) -> bool:
        return self.origin is Origin.NUMBERS or (self.origin is Origin.INDICES and self.element.is_float)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.trace.axes(self.extents)

    def like(self, expr: Expr, extents: tuple[Extent, ...] | None = None, free: frozenset[Axis] | None = None) -> Value:
        """A value of the same type with other elements."""
        extents = self.extents if extents is None else extents
        return Value(expr, extents, self.element, self.free if free is None else free, self.origin)

    def __repr__(self) -> str:
        free = f" with free {language.extents.show_indices(in_order(self.free))}" if self.free else ""
        return f"<{'weak ' if self.weak else ''}{self.dtype}{list(self.extents)}{free}>"

    def __getitem__(self, key: Any) -> Value:
        return language.subscripts.subscript(self, key)

    def padded(self, fill: Any = 0) -> Padded:
        """For subscripting: a read outside the bounds gives `fill`."""
        return Padded(self, fill)

    @property
    def at(self) -> language.updates.Places:
        """For indexed writes: `x.at[subscripts].set(v)` is a changed copy."""
        return language.updates.Places(self)

    def astype(self, dtype: Any) -> Value:
        return language.promotion.astype(self, dtype)

    def view(self, *dtype: Any) -> Value:
        return language.bits.view(self, _unpacked(dtype))

    def reshape(self, *shape: Any) -> Value:
        return language.shaping.reshape(self, _unpacked(shape))

    def transpose(self, *axes: Any) -> Value:
        moved = language.shaping.transpose(self, _unpacked(axes) if axes else None)
        if len(axes) == 2 and language.extents.positions(axes, 2) == (0, 1):
            habits.warn_of_idle_transpose(*axes)
        return moved

    def swapaxes(self, axis1: int, axis2: int) -> Value:
        return language.shaping.swapaxes(self, axis1, axis2)

    def squeeze(self, axis: Any = None) -> Value:
        return language.shaping.squeeze(self, axis)

    def flatten(self) -> Value:
        return self.reshape(-1)

    ravel = flatten

    def copy(self) -> Value:
        return +self

    def clip(self, min: Any = None, max: Any = None) -> Value:
        return language.elementwise.clip(self, min, max)

    def round(self) -> Value:
        return language.elementwise.round(self)

    def argsort(self, axis: int | None = -1, descending: bool = False) -> Value:
        return language.ordering.argsort(self, axis, descending)

    def cumsum(self, axis: int | None = None, dtype: Any = None) -> Value:
        return language.cumulative.cumsum(self, axis, dtype)

    def cumprod(self, axis: int | None = None, dtype: Any = None) -> Value:
        return language.cumulative.cumprod(self, axis, dtype)

    @property
    def T(self) -> Value:
        return self.transpose()

    @property
    def mT(self) -> Value:
        return self.swapaxes(-1, -2)

    sum, prod, mean = _reduction("sum"), _reduction("prod"), _reduction("mean")
    max, min = _reduction("max"), _reduction("min")
    argmax, argmin = _reduction("argmax"), _reduction("argmin")
    any, all = _reduction("any"), _reduction("all")
    var, std = _reduction("var"), _reduction("std")

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _operator("mod"), _reflected("mod")
    __pow__, __rpow__ = _operator("pow"), _reflected("pow")
    __and__, __rand__ = _operator("and"), _reflected("and")
    __or__, __ror__ = _operator("or"), _reflected("or")
    __xor__, __rxor__ = _operator("xor"), _reflected("xor")
    __lshift__, __rlshift__ = _operator("shl"), _reflected("shl")
    __rshift__, __rrshift__ = _operator("shr"), _reflected("shr")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Any:
        return False if other is None else language.elementwise.binary("eq", self, other)

    def __ne__(self, other: Any) -> Any:
        return True if other is None else language.elementwise.binary("ne", self, other)

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Value, Value]:
        return other // self, other % self

    def __matmul__(self, other: Any) -> Value:
        return language.products.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Value:
        return language.products.matmul(other, self)

    def __neg__(self) -> Value:
        return language.elementwise.unary("neg", self)

    def __pos__(self) -> Value:
        return self.like(language.operands.lift(self).expr)

    def __invert__(self) -> Value:
        return language.elementwise.unary("not", self)

    def __abs__(self) -> Value:
        return language.elementwise.abs(self)

    def __len__(self) -> int:
        if not self.extents:
            raise error(TraceError, f"{self} has no positional axis to count or loop over")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Value]:
        return iter([self[position] for position in range(len(self))])

    def __bool__(self) -> bool:
        action = "decide an `if`, `and`, `or`, `not`, `min` or `max`; use ek.where, &, |, ~ or ek.maximum"
        return bool((language.elementwise.truth(self) if self._is_size else self)._number(action))

    def __index__(self) -> int:
        return self._number(
            "be a Python number. Use ek functions for math's; ek.asarray(table)[i] to subscript an outside array; "
            "and a keyword-only parameter for a number that sets a size or a count"
        )

    __int__ = __trunc__ = item = tolist = __index__

    def __float__(self) -> float:
        return float(self.__index__())

    def __format__(self, spec: str) -> str:
        return self._refuse("be formatted as a number") if spec else repr(self)

    def __round__(self, digits: int | None = None) -> NoReturn:
        self._refuse("go through Python's round; use ek.round")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        self._refuse("be assigned to; make a changed copy with x.at[...].set(v), or choose with ek.where")

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        self._refuse("become a NumPy array. To subscript an outside array with it, write ek.asarray(array)[...]")

    def __array_function__(self, function: Any, *args: Any) -> NoReturn:
        self._refuse(f"go through np.{function.__name__}; use the ek functions")

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, **options: Any) -> Value:
        """NumPy sends `array + value` here."""
        if method == "__call__" and not options and not isinstance(inputs[0], Value):
            if function.__name__ == "matmul":
                return language.products.matmul(*inputs)
            if function.__name__ in _NUMPY_OPERATORS:
                return language.elementwise.binary(_NUMPY_OPERATORS[function.__name__], *inputs)
        self.__array_function__(function)

    @classmethod
    def __torch_function__(cls, function: Any, *args: Any, **options: Any) -> NoReturn:
        raise error(TraceError, f"a symbolic value cannot go through PyTorch's {function.__name__}; use ek functions")

    if not TYPE_CHECKING:  # or else mypy would take any name for an attribute

        def __getattr__(self, name: str) -> NoReturn:
            raise habits.no_attribute(name)

    @property
    def _is_size(self) -> bool:
        return self.weak and not (self.extents or self.free or self.expr.reads)

    def _number(self, action: str) -> int:
        number = language.extents.specialised(self.expr) if language.operands.lift(self)._is_size else None
        return self._refuse(action) if number is None else number

    def _refuse(self, action: str) -> NoReturn:
        language.operands.lift(self)  # having escaped is the better explanation
        is_dynamic = self._is_size and not isinstance(self.expr, Const)
        what = f"{self.expr}, which comes from a dynamic extent," if is_dynamic else self
        raise error(TraceError, f"{what} is symbolic, with no contents until the op runs, so it cannot {action}")


class Index(Value):
    """A variable that runs from 0 up to its extent. As a number it is an int64."""

    __slots__ = ("axis", "inferred_at")

    def __init__(self, name: str, extent: Extent | None) -> None:
        self.axis = Axis(name, extent)
        self.inferred_at: Site | None = None
        super().__init__(self.axis, (), INT64, self.axis.axes, Origin.INDICES)
        self.trace.indices.append(self.axis)

    @property
    def name(self) -> str:
        return self.axis.name

    @property
    def extent(self) -> Any:
        return size_of(language.extents.known(self.axis))

    def __repr__(self) -> str:
        return f"<{language.extents.show_indices([self.axis])}>"

    def meet(self, size: Extent, where: str) -> None:
        """Takes or confirms the extent, on subscripting bare the axis that `where` names."""
        if not self.axis.settled:
            self.axis.settle(size)
            self.inferred_at = here()
        elif self.inferred_at and not language.extents.agree(self.axis.extent, size):
            raise error(
                ShapeError,
                f"index {self.name} subscripts {where}, of size {size}, but it took the extent {self.axis.extent}\n"
                f"{self.inferred_at.quote()}\nand the two must agree",
            )


class Padded:
    """A value that gives `fill` when it is read outside its bounds."""

    __iter__ = None  # Python would otherwise subscript it for ever

    def __init__(self, value: Value, fill: Any) -> None:
        self._value = value
        self._fill = language.operands.lift(fill)

    def __getitem__(self, key: Any) -> Value:
        return language.subscripts.subscript(self._value, key, self._fill)

    def __repr__(self) -> str:
        return f"{self._value}.padded(...)"


def size_of(extent: Extent) -> Any:
    return extent if isinstance(extent, int) else Value(affine.index(extent), (), INT64, origin=Origin.NUMBERS)


def _unpacked(arguments: tuple[Any, ...]) -> Any:
    return arguments[0] if len(arguments) == 1 else arguments
