"""Turns what users write where a value is wanted (numbers, outside arrays) into values."""

import sys
from typing import Any

import numpy as np

from einkern import language  # its modules import this one
from einkern.errors import TraceError
from einkern.ir import affine, build, traverse
from einkern.ir.dtypes import BFLOAT16, BOOL, DTYPES, FLOAT32, FLOAT64, INT64, DType
from einkern.ir.nodes import Array, Axis, Const, Expr, Extent, Load, Tensor
from einkern.language import context
from einkern.language.sites import error
from einkern.language.value import Origin, Padded, Value


def lift(operand: Any) -> Value:
    if isinstance(operand, Value):
        trace = context.current() if context.active() else None
        if operand.trace is not trace:
            raise _escaped(operand, "the op that made it")
        if operand.scope and operand.scope != trace.scope[: len(operand.scope)]:
            raise _escaped(operand, "the step of its scan")
        return operand
    if isinstance(operand, np.integer | np.bool_):  # these are mostly sizes, which subscripts need to see
        element = element_type(operand.dtype)
        return Value(build.const(int(operand), element), (), element)
    if isinstance(operand, int | float) and not isinstance(operand, np.generic):
        return _number(operand)
    if is_array(operand):
        return _capture(operand)
    if isinstance(operand, Padded):
        raise error(TraceError, f"{operand} has no shape of its own, and must be subscripted")
    if isinstance(operand, language.updates.Places | language.updates.Writes):
        raise error(
            TraceError,
            f"{operand} is only a place; write to it with .set, .add, .multiply, .max or .min, or read x[...]",
        )
    if isinstance(operand, list | tuple | range):
        return language.creation.asarray(operand)
    raise error(TraceError, f"expected a value, a number or an array, not a {type(operand).__name__}")


def is_array(operand: Any) -> bool:
    return isinstance(operand, np.ndarray | np.generic) or hasattr(operand, "__dlpack__")


def element_type(given: Any) -> DType:
    """The type that a name, or a dtype of NumPy's or PyTorch's, stands for."""
    if isinstance(given, DType):
        return given
    if given is float:
        return context.current().default_dtype if context.active() else FLOAT32
    name = str(given).removeprefix("torch.")
    if name not in DTYPES and given is not None:
        try:
            name = np.dtype(given).name
        except (TypeError, ValueError):
            name = repr(given)
    if name not in DTYPES:
        raise error(TraceError, f"the dtype {name} is not supported; these are: {', '.join(DTYPES)}")
    return DTYPES[name]


def computed_as(element: DType) -> DType:
    return FLOAT32 if element.is_half else element


def subscripts_of(value: Value) -> tuple[Expr, ...]:
    """What stands for each positional axis in `value.expr`."""
    return tuple([affine.index(0) if axis.extent == 1 else axis for axis in value.axes])


def spread_over(shape: tuple[Extent, ...], expr: Expr, value: Value) -> Expr:
    """`expr`, with the axes of `shape` for those of `value`, whose dynamic extents may be spelled otherwise."""
    if value.extents == shape[len(shape) - value.ndim :]:
        return expr
    pairs = zip(value.axes[::-1], value.trace.axes(shape)[::-1], strict=False)
    moves: dict[Axis, Expr] = {
        old: new for old, new in pairs if old is not new and old in expr.axes and old.extent != 1
    }
    return traverse.substitute(expr, moves) if moves else expr


def whole(tensor: Tensor, origin: Origin = Origin.DATA) -> Value:
    """The value that has the elements of `tensor`."""
    subscripts = [affine.index(0) if axis.extent == 1 else axis for axis in context.current().axes(tensor.shape)]
    expr = build.cast(Load(tensor, tuple(subscripts), False), computed_as(tensor.dtype))
    return Value(expr, tensor.shape, tensor.dtype, origin=origin)


def _number(number: float) -> Value:
    if isinstance(number, int) and INT64.wrap(number) != number:
        raise error(TraceError, f"{number} does not fit in an int64")
    element = BOOL if isinstance(number, bool) else INT64 if isinstance(number, int) else FLOAT64
    return Value(Const(float(number) if element.is_float else int(number), element), (), element, origin=Origin.NUMBERS)


def _capture(source: Any) -> Value:
    trace = context.current()
    data = _copied(source)
    if seen := trace.last_capture.get(id(source)):
        array, earlier = trace.captured[seen[0]]
        if (earlier.dtype, earlier.shape) == (data.dtype, data.shape) and earlier.tobytes() == data.tobytes():
            return whole(array)
    trace.last_capture[id(source)] = len(trace.captured), source
    return whole(frozen_array(element_type(data.dtype), data.shape, data))


def frozen_array(element: DType, shape: tuple[int, ...], data: np.ndarray[Any, Any]) -> Array:
    """A new input of the trace, row-major, which holds `data` on every call."""
    trace = context.current()
    array = Array(trace.parameters + len(trace.captured), element, shape, build.dense_strides(shape), True)
    trace.captured.append((array, data))
    return array


def _copied(source: Any) -> np.ndarray[Any, Any]:
    torch = sys.modules.get("torch")
    if torch and isinstance(source, torch.Tensor):
        if source.requires_grad:
            raise error(
                TraceError,
                "a captured tensor is frozen, so this one, which requires grad, would get none. "
                "Pass it as an argument, or capture tensor.detach()",
            )
        if hasattr(source, "fake_mode") or source.is_meta:
            raise error(TraceError, "this tensor has no data to capture; under torch.compile, make it outside the op")
        element = element_type(source.dtype)
        with torch._C._DisableTorchDispatch():  # `torch.compile` would make a fake of each step
            source = source.cpu().resolve_neg()
            source = source.view(torch.int16).numpy().view(element.numpy) if element is BFLOAT16 else source.numpy()
    elif isinstance(source, np.ma.MaskedArray) if "numpy.ma" in sys.modules else False:
        raise error(TraceError, "a masked array cannot be captured; use its .filled()")
    elif not isinstance(source, np.ndarray | np.generic):
        source = np.from_dlpack(source)
    return np.array(source, element_type(source.dtype).numpy, order="C")


def _escaped(value: Value, home: str) -> TraceError:
    return error(TraceError, f"{value} has escaped from {home}. It was made\n{value.site.quote()}\nand is used")
