"""What the ops require of their arguments. Every error quotes the caller's line."""

from collections.abc import Collection
from typing import Any

from einkern import ShapeError, TraceError, Value
from einkern.language.checks import require_inside
from einkern.language.extents import assume, extent
from einkern.language.sites import error

_INSTEAD = {
    "inplace": "ops never change an argument, so pass it as out= too",
    "max_norm": "it would change `weight`",
    "reduce": "use `reduction`",
    "size_average": "use `reduction`",
}


def require(condition: object, message: str) -> None:
    if not condition:
        raise error(ShapeError, message)


def require_of_sizes(condition: bool | Value, message: str) -> None:
    """Sizes that are dynamic are checked at the call."""
    if isinstance(condition, Value):
        assume(condition)
    else:
        require(condition, message)


def refuse(**given: bool) -> None:
    """Raises for any of these options of PyTorch's that the caller asked for."""
    for name, asked in given.items():
        if asked:
            hint = f": {_INSTEAD[name]}" if name in _INSTEAD else ""
            raise error(TraceError, f"the option `{name}` is not supported{hint}")


def one_of(name: str, given: Any, choices: Collection[str]) -> None:
    require(given in tuple(choices), f"`{name}` must be one of {', '.join(map(repr, choices))}, not {given!r}")


def is_float(value: Value) -> bool:
    return value.dtype.kind not in "biu"


def require_float(**values: Value) -> None:
    for name, value in values.items():
        if not is_float(value):
            raise error(TraceError, f"`{name}` must hold floats, not {value.dtype}; convert it with .astype")


def require_integers(**values: Value) -> None:
    for name, value in values.items():
        if value.dtype.kind not in "iu":
            raise error(TraceError, f"`{name}` must hold integers, not {value.dtype}; convert it with .astype")


def require_below(numbers: Value, limit: int | Value, what: str) -> None:
    """Each run raises `BoundsError` for a number that is negative, or not below `limit`."""
    require_inside(numbers, extent(limit), what)


def require_shape(shape: tuple[int, ...], **values: Value | None) -> None:
    """A symbolic size is left to the subscripts that meet it."""
    for name, value in values.items():
        if value is not None:
            pairs = zip(value.shape, shape, strict=False)
            same = all(isinstance(a, Value) or isinstance(b, Value) or a == b for a, b in pairs)
            require(same and value.ndim == len(shape), f"`{name}` must have the shape {shape}, not {value.shape}")
