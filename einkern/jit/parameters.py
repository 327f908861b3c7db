"""Which of a call's arguments are compile-time constants, and when two constants are the same."""

import copy
import dataclasses
import inspect
import struct
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from einkern.errors import TraceError
from einkern.language.sites import error, relay
from einkern.language.tree import flatten

_ANYTHING = inspect.signature(lambda *args, **kwargs: None)
_KNOWN_BY_VALUE = frozenset({int, bool, str, type(None)})


class Parameters:
    """The parameters of an op's function. Arguments travel as dictionaries by name, in the function's own order."""

    def __init__(self, function: Callable[..., Any], name: str, static: Iterable[str]) -> None:
        self._function, self._name = function, name
        try:
            self._signature = inspect.signature(function)
        except ValueError:
            self._signature = _ANYTHING
        declared = self._signature.parameters
        static = set(static)
        self._extra_positions = next((key for key, p in declared.items() if p.kind is p.VAR_POSITIONAL), "")
        self._extra_keywords = next((key for key, p in declared.items() if p.kind is p.VAR_KEYWORD), "")
        if "out" in declared:
            raise error(
                TraceError, f"{name} has a parameter named `out`, which is reserved for `{name}(..., out=array)`"
            )
        if (unknown := static - declared.keys()) and not self._extra_keywords:
            raise error(
                TraceError, f"static= names {sorted(unknown)}, but the parameters of {name} are {list(declared)}"
            )
        self.constant_names = frozenset(static | {key for key, p in declared.items() if p.kind is p.KEYWORD_ONLY})
        self.input_names = [key for key in declared if key not in self.constant_names]
        positional = [key for key, p in declared.items() if p.kind <= p.VAR_POSITIONAL]
        self._static_positions = [place for place, key in enumerate(positional) if key in static]
        self._has_static_rest = self._extra_positions in static

    def glance(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[list[Any], Hashable]:
        """The leaves of the inputs in the order passed, and a key for all else about the call. It binds nothing.

        Raises `TypeError` where only `split` will do.
        """
        if not (kwargs or self._static_positions):
            return flatten(args)
        if self._has_static_rest:
            raise TypeError
        inputs, keys = list(args), []
        for place in self._static_positions:
            if place < len(args):
                keys.append(constant_key(args[place]))
                inputs[place] = None
        for name, value in kwargs.items():
            if name in self.constant_names:
                keys.append(constant_key(value))
            else:
                inputs.append(value)
        leaves, structure = flatten(inputs)
        return leaves, (structure, *kwargs, *keys)

    def split(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """(inputs, constants) as passed. A default stays with the function, and is read once like a closure."""
        return self._partition(self._bind(args, kwargs).arguments)

    def for_inlining(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], with_defaults: bool
    ) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        """The call as `function(*inputs, **constants)`, which is how a gradient's rule takes it."""
        bound = self._bind(args, kwargs)
        if with_defaults:
            bound.apply_defaults()
        inputs, constants = self._partition(bound.arguments)
        rest = inputs.pop(self._extra_positions, ())

        def function(*values: Any, **constants: Any) -> Any:
            extra = {self._extra_positions: values[len(inputs) :]} if rest else {}
            return self.call(dict(zip(inputs, values, strict=False)) | extra, constants)

        return function, (*inputs.values(), *rest), constants

    def call(self, inputs: Mapping[str, Any], constants: Mapping[str, Any]) -> Any:
        args, kwargs = self.join(inputs, constants)
        return relay(self._function, *args, **kwargs)

    def join(self, inputs: Mapping[str, Any], constants: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The inverse of `split`."""
        declared = self._signature.parameters
        given = {**inputs, **constants}
        extras = {name: given.pop(name) for name in list(given) if name not in declared}
        bound = self._signature.bind_partial()
        bound.arguments.update(given)
        return bound.args, bound.kwargs | extras

    def key_of(self, constants: Mapping[str, Any]) -> Hashable:
        """Leaves out a constant that equals its default, since passing it changes nothing."""
        keys = []
        for name, value in constants.items():
            try:
                key = constant_key(value)
            except TypeError:
                raise error(
                    TraceError,
                    f"`{name}` is a compile-time constant of {self._name}, and cannot be or hold a mutable object such"
                    f" as this {type(value).__name__}; an array belongs in a positional parameter that is not static",
                ) from None
            if not self._is_default(name, key):
                keys.append((name, key))
        return tuple(keys)

    def _is_default(self, name: str, key: Hashable) -> bool:
        try:
            return constant_key(self._signature.parameters[name].default) == key
        except (KeyError, TypeError):
            return False

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        try:
            return self._signature.bind(*args, **kwargs)
        except TypeError as problem:
            raise error(TraceError, f"{self._name}{self._signature}: {problem}") from None

    def _partition(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        if self._extra_keywords in arguments:
            arguments.update(arguments.pop(self._extra_keywords))
        return arguments, {name: arguments.pop(name) for name in list(arguments) if name in self.constant_names}


def snapshot(constants: dict[str, Any]) -> dict[str, Any]:
    """A copy that later edits cannot reach. What `constant_key` does not look into stays the object it is."""
    return copy.deepcopy(constants, {id(part): part for part in flatten(constant_key(constants))[0]})


def constant_key(value: Any) -> Hashable:
    """Equal for two constants only if no function could tell them apart: 1, 1.0 and True differ, as do 0.0 and -0.0.

    Raises `TypeError` for one that could change unnoticed.
    """
    kind: Any = type(value)
    if kind in _KNOWN_BY_VALUE:
        return kind, value
    if isinstance(value, tuple | list | set | frozenset):
        return kind, *map(constant_key, value)
    if isinstance(value, dict):
        return kind, *map(constant_key, value), *map(constant_key, value.values())
    if isinstance(value, float | complex):
        return kind, struct.pack("dd", value.real, value.imag)
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if isinstance(value, slice | range):
        return kind, constant_key((value.start, value.stop, value.step))
    if dataclasses.is_dataclass(type(value)) and kind.__eq__ is not object.__eq__:
        return kind, *[constant_key(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if hasattr(value, "__dlpack__"):  # some arrays hash by identity
        raise TypeError
    hash(value)
    return kind, value
