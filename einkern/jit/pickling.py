"""Pickling what a decorator made of a function."""

import functools
import sys
import types
from typing import Any, Self

_SUFFIX = "._portable_function"


class Decorated:
    """Pickles by name where another process can import it. Elsewhere it pickles as its state, which holds
    `_portable_function`: `pickle` takes that by name, and cloudpickle by value.
    """

    __wrapped__: Any

    def __reduce_ex__(self, protocol: Any) -> Any:
        name = self._global_name()
        return name if name and self.__module__ != "__main__" else super().__reduce_ex__(max(protocol, 2))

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

    def _global_name(self) -> str | None:
        module: Any = sys.modules.get(self.__module__)
        path = getattr(self, "__qualname__", "")
        if functools.reduce(lambda owner, part: getattr(owner, part, None), path.split("."), module) is self:
            return path
        return next((name for name, value in list(getattr(module, "__dict__", {}).items()) if value is self), None)


def _renamed(function: types.FunctionType, name: str) -> types.FunctionType:
    twin = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__, twin.__module__, twin.__doc__ = function.__kwdefaults__, function.__module__, function.__doc__
    twin.__name__, twin.__qualname__ = function.__name__, name
    twin.__dict__.update(function.__dict__)
    return twin
