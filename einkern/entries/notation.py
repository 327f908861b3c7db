"""How a manifest spells an argument: `float32[2,N,8]`, `int64[4,5] strides (1,4)`, `float` or `None`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from einkern.ir.dtypes import DTYPES
from einkern.jit.arguments import Spec, layout_of, spec
from einkern.jit.layout import Layout

_ARGUMENT = re.compile(r"\s*([\w.]+)\s*(?:[\[(]([^\])]*)[\])])?\s*(?:strides\s*=?\s*[\[(]([^\])]*)[\])])?\s*")
_NUMBERS = {"float": 0.0, "int": 0, "bool": False}
_SHORT_KINDS = {"f": "float", "fp": "float", "bf": "bfloat", "i": "int", "u": "uint"}
_NICKNAMES = {"half": "float16", "double": "float64", "long": "int64", "bool_": "bool"}


@dataclass(frozen=True)
class Argument:
    given: Spec | float  # as `op.compile` would take it
    layout: Layout
    has_strides: bool = False


def parse_tree(value: Any, make: Callable[[Argument], Any]) -> Any:
    """Lists and tables of arguments, with `make(argument)` for each leaf. Raises `ValueError`."""
    if isinstance(value, list):
        return [parse_tree(part, make) for part in value]
    if isinstance(value, dict):
        return {key: parse_tree(part, make) for key, part in value.items()}
    argument = Argument(value, layout_of(value)) if isinstance(value, int | float) else _parse(str(value))
    return None if argument is None else make(argument)


def spell_tree(value: Any) -> Any:
    """The inverse of `parse_tree`. Raises `ValueError` for a structure that TOML cannot hold."""
    if value is None or isinstance(value, Layout):
        return repr(value)
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise ValueError("an argument is a dict whose keys are not strings; give it strings for keys")
        return {key: spell_tree(part) for key, part in value.items()}
    if hasattr(value, "_fields"):
        raise ValueError(f"an argument is the named tuple {type(value).__name__}; pass a dict or a plain tuple")
    return [spell_tree(part) for part in value]


def _parse(text: str) -> Argument | None:
    if not (match := _ARGUMENT.fullmatch(text)):
        raise ValueError(f"{text!r} is not an argument such as 'float32[2,3]', 'float' or 'None'")
    name, shape, strides = match[1].lower(), match[2], match[3]
    if shape is None and strides is None:
        if name in ("none", "null"):
            return None
        if name in _NUMBERS:
            return Argument(_NUMBERS[name], layout_of(_NUMBERS[name]))
    given = spec([_extent(word, text) for word in _words(shape or "")], _dtype(name, text))
    if strides is None:
        return Argument(given, layout_of(given))
    return Argument(given, _strided(given, _words(strides), text), has_strides=True)


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.strip().removesuffix(",").split(",")] if text.strip() else []


def _extent(word: str, text: str) -> int | str:
    if word.isidentifier():
        return word
    if not re.fullmatch(r"\d+(_\d+)*", word):
        raise ValueError(f"{word!r} in {text!r} is neither a size nor the name of a dynamic one")
    return int(word)


def _dtype(name: str, text: str) -> str:
    name = re.sub(r"^(np|numpy|torch|jnp|ml_dtypes)\.", "", name)
    name = re.sub(r"^[a-z]+(?=\d)", lambda kind: _SHORT_KINDS.get(kind[0], kind[0]), _NICKNAMES.get(name, name))
    if name not in DTYPES:
        raise ValueError(f"the dtype of {text!r} is not one of {', '.join(DTYPES)}")
    return name


def _strided(given: Spec, words: list[str], text: str) -> Layout:
    if len(words) != len(given.shape) or not all(re.fullmatch(r"-?\d+|any", word) for word in words):
        raise ValueError(f"{text!r} needs {len(given.shape)} strides, each a number of elements or `any`")
    # No dense array has a negative stride, so such an axis gets its stride at run time.
    strides = [-1 if word == "any" else int(word) for word in words]
    if given.named and "any" not in words:  # beside a dynamic extent, numbers can only tell the order of the axes
        return Layout.dense(given.dtype, given.shape, sorted(range(len(words)), key=lambda axis: -strides[axis]))
    return Layout.strided(given.dtype, given.shape, strides)
