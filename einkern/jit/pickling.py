"""Pickling what a decorator made of a function."""

import functools
import inspect
import io
import pickle
import sys
import traceback
import types
from typing import Any, Self

_SUFFIX = "._portable_function"


class Decorated:
    """Pickles by name only if importing its module makes the same thing again, as for a `def` at the top of one.

    A name can be given to another op, which a worker that imports the module would never hear of. So all others pickle
    as their state, which holds `_portable_function`. If `pickle` cannot find that by name, cloudpickle takes it whole.
    """

    __wrapped__: Any
    _rule: Any
    _is_importable: bool

    def __reduce_ex__(self, protocol: Any) -> Any:
        if (name := self._global_name()) and self.__module__ != "__main__":
            return name
        if all(map(_pickle_finds, (self._portable_function, self._rule))):
            return self._as_state()
        return pickle.loads, (_by_value(self),)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __copy__(self) -> Self:
        return self

    @functools.cached_property
    def _portable_function(self) -> Any:
        """The function under a name that leads to it. Its own name now leads to this object."""
        function, name = self.__wrapped__, self._global_name()
        return _renamed(function, name + _SUFFIX) if name and isinstance(function, types.FunctionType) else function

    @staticmethod
    def _restored(function: Any) -> Any:
        name = getattr(function, "__qualname__", "")
        return _renamed(function, name.removesuffix(_SUFFIX)) if name.endswith(_SUFFIX) else function

    def _as_state(self) -> Any:
        return object.__reduce_ex__(self, 2)

    def _global_name(self) -> str | None:
        name = getattr(self, "__qualname__", "")
        return name if self._is_importable and named(self.__module__, name) is self else None

    def _is_being_imported(self) -> bool:
        """Whether the top level of its module is running, and its function was written there."""
        code = getattr(inspect.unwrap(self.__wrapped__), "__code__", None)
        is_nested = code is not None and code.co_flags & inspect.CO_NESTED
        is_ours = str(self.__module__).startswith("einkern.")  # whose factories hold nothing that varies
        return (is_ours or not is_nested) and any(
            frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == self.__module__
            for frame, _ in traceback.walk_stack(sys._getframe(1))
        )


def named(module: str, path: str) -> Any:
    """What a dotted path in an imported module leads to now, or None."""
    return functools.reduce(lambda owner, part: getattr(owner, part, None), path.split("."), sys.modules.get(module))


def _pickle_finds(part: Any) -> bool:
    return not isinstance(part, types.FunctionType) or named(part.__module__, part.__qualname__) is part


def _by_value(root: Decorated) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """Keeps every op in the one stream, since a function may refer to its own op."""

        def reducer_override(self, thing: Any) -> Any:
            if isinstance(thing, Decorated) and (thing.__module__ == "__main__" or not thing._global_name()):
                return thing._as_state()
            return super().reducer_override(thing)

    stream = io.BytesIO()
    try:
        Pickler(stream).dump(root)
    except (TypeError, pickle.PicklingError) as problem:
        raise pickle.PicklingError(
            f"{root!r} is not a `def` at the top of a module, so it is pickled with all that it refers to: {problem}"
        ) from problem
    return stream.getvalue()


def _renamed(function: types.FunctionType, name: str) -> types.FunctionType:
    twin = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__, twin.__module__, twin.__doc__ = function.__kwdefaults__, function.__module__, function.__doc__
    twin.__name__, twin.__qualname__ = function.__name__, name
    twin.__dict__.update(function.__dict__)
    return twin
