"""What to write instead, for those who bring PyTorch's spellings to a language that follows NumPy's."""

import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from einkern import language  # its modules import this one
from einkern.errors import TraceError
from einkern.language.sites import Site, error, here

_CASTS = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16", "bool": "bool"}
_CASTS |= {"long": "int64", "int": "int32", "short": "int16", "char": "int8", "byte": "uint8"}
_BINARY = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "mm": "@", "bmm": "@", "dot": "@"}
_BINARY |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "remainder": "%"}
_BINARY |= {"logical_and": "&", "logical_or": "|", "logical_xor": "^"}

# As methods of a value, and as functions of `ek`.
_SPELLINGS = {
    **{name: f'x.astype("{dtype}")' for name, dtype in _CASTS.items()},
    **{name: f"x {sign} y" for name, sign in _BINARY.items()},
    **{name: f"ek.nn.{name}(x)" for name in ("relu", "gelu", "silu")},
    **{name: f"ek.nn.{name}(x, axis)" for name in ("softmax", "log_softmax")},
    **{f"new_{name}": f"ek.{name}(shape, dtype=x.dtype)" for name in ("zeros", "ones")},
    **dict.fromkeys(("to", "type", "type_as"), "x.astype(dtype)"),
    **dict.fromkeys(("view_as", "reshape_as", "unflatten"), "x.reshape(shape)"),
    **dict.fromkeys(("expand", "expand_as", "repeat"), "ek.broadcast_to(x, shape), or a subscript such as x[i % n]"),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), "ek.clip(x, min, max)"),
    **dict.fromkeys(("gather", "index_select", "take"), "a subscript, as in x[i, positions[i]]"),
    **dict.fromkeys(("narrow", "unbind"), "slices, as in x[:, :n]"),
    **dict.fromkeys(("chunk", "split"), "ek.split(x, count, axis), or give it a list of the places at which to cut"),
    **{f"arc{name}": f"ek.a{name}(x)" for name in ("sin", "cos", "tan")},
    **dict.fromkeys(("atan2", "arctan2"), "ek.atan2(y, x)"),
    "logaddexp": "ek.logaddexp(x, y)",
    "roll": "ek.roll(x, shift, axis)",
    **dict.fromkeys(("contiguous", "clone", "cpu", "cuda"), "x itself: a value has no memory until the op runs"),
    **dict.fromkeys(("cat", "concat"), "ek.concatenate(values, axis)"),
    **dict.fromkeys(("values", "amax", "amin"), "x.max(axis) or x.min(axis), which give the values alone"),
    "indices": "x.argmax(axis) or x.argmin(axis)",
    "unsqueeze": "ek.expand_dims(x, axis), or x[:, None]",
    "permute": "x.transpose(order), with a tuple of all the axes",
    "movedim": "ek.moveaxis(x, source, destination)",
    "masked_fill": "ek.where(mask, fill, x)",
    "index_add": "ek.scatter_add(shape, subscripts, x, over=index)",
    "detach": "ek.stop_gradient(x)",
    "backward": "ek.grad(function)",
    "logical_not": "~x",
    "reciprocal": "1 / x",
    "numel": "x.size",
    "dim": "x.ndim",
    "neg": "-x",
    "t": "x.T",
}

_KEYWORDS = {
    **dict.fromkeys(("dim", "dims"), "write axis="),
    **dict.fromkeys(("dim0", "dim1"), "write x.swapaxes(first, second)"),
    **dict.fromkeys(("start_dim", "end_dim"), "write x.reshape(shape)"),
    **dict.fromkeys(("unbiased", "correction"), "write ddof=1, or leave it out for the biased estimate"),
    **dict.fromkeys(("device", "requires_grad"), "leave it out"),
    "diagonal": "write k=",
    "shifts": "write shift=",
    "steps": "write num=",
    "keepdim": "write keepdims=",
}

_warned: dict[Any, Any] = {}  # lets `warnings` show each line once, however often it is traced


class _NoSuchAttribute(TraceError, AttributeError):
    """It is an `AttributeError` too, so that `hasattr` works."""


def spelling_of(name: str) -> str | None:
    name = name.removesuffix("_")  # PyTorch's in-place form
    return (
        f"ek.{name}(x)" if name not in _SPELLINGS and callable(getattr(language, name, None)) else _SPELLINGS.get(name)
    )


def no_attribute(name: str) -> AttributeError:
    message = f"a symbolic value has no attribute {name!r}"
    if name.startswith("_"):  # libraries probe for these
        return AttributeError(message)
    spelling = spelling_of(name)
    return error(_NoSuchAttribute, f"{message}; write {spelling}" if spelling else message)


def warn_of_idle_transpose(first: Any, second: Any) -> None:
    site = here()
    warnings.warn_explicit(
        f"transpose({first}, {second}) gives the order of all the axes, as in NumPy, and so changes nothing here."
        f" To exchange the two, as PyTorch does, write swapaxes({first}, {second})",
        UserWarning,
        *site,
        registry=_warned.setdefault(site.file, {}),
    )


@contextmanager
def explaining() -> Iterator[None]:
    """Adds the remedy to what Python itself says of a call that is spelled for PyTorch."""
    try:
        yield
    except TypeError as problem:
        frame, line = list(traceback.walk_tb(problem.__traceback__))[-1]
        site, (cause, _, quoted) = Site(frame.f_code.co_filename, line), str(problem).partition("\n")
        if not (remedy := _remedy(cause, site)):
            raise
        explained = TraceError(f"{cause}; {remedy}\n{quoted or site.quote()}")
        raise explained.with_traceback(problem.__traceback__) from None


def _remedy(cause: str, site: Site) -> str | None:
    if match := re.match(r"(Value\.)?(\w+)\(\) got an unexpected keyword argument '(\w+)'", cause):
        return _KEYWORDS.get(match[3]) if match[1] or hasattr(language, match[2]) else None
    if cause.startswith("Value.flatten() takes"):
        return _KEYWORDS["start_dim"]
    if re.match(r"(zeros|ones)\(\) takes|the dtype \d+ is not", cause):
        return "write the shape as one tuple, as in ek.zeros((2, 3))"
    return "write x.shape, or x.shape[axis]" if cause.endswith("is not callable") and ".size(" in site.text else None
