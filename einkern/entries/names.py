"""`module:attribute`, by which another process finds an object."""

import contextlib
import enum
import functools
import importlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from einkern.jit.op import Op
from einkern.jit.pickling import named

SCRIPTS = ("__main__", "__mp_main__")


def find(name: str) -> Any:
    """Imports it. Raises `ValueError`."""
    module_name, _, path = (part.strip() for part in name.partition(":"))
    if not (module_name and path):
        raise ValueError(f"{name!r} is not of the form 'module:name'")
    if module_name in SCRIPTS:
        raise ValueError(f"{module_name} is another module in each program; give the module's own name")
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as problem:
        raise ValueError(f"cannot import {module_name} ({type(problem).__name__}: {problem})") from problem
    try:
        return functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        ops = ", ".join(key for key, value in vars(module).items() if isinstance(value, Op))
        raise ValueError(f"{module_name} has no {path!r}" + (f"; its ops are {ops}" if ops else "")) from None


def find_op(name: str) -> Op:
    if not isinstance(found := find(name), Op):
        raise ValueError(f"{name} is a {type(found).__name__}, not an op; decorate it with `@ek.op`")
    return found


def name_of(thing: Any) -> str | None:
    """Prefers the outermost package that exports it, then any module that holds it."""
    home = str(getattr(thing, "__module__", ""))
    path = f"{type(thing).__qualname__}.{thing.name}" if isinstance(thing, enum.Enum) else ""
    path = path or getattr(thing, "__qualname__", "")
    packages = list(itertools.accumulate(home.split("."), "{}.{}".format))
    for package in packages:
        if named(package, path) is thing and package not in SCRIPTS:
            return f"{package}:{path}"
    for name in (*packages, *sorted(sys.modules)):
        for key, value in list(getattr(sys.modules.get(name), "__dict__", {}).items()):
            if value is thing and name not in SCRIPTS:
                return f"{name}:{key}"
    return None


def root_of(name: str) -> str | None:
    """The folder in `sys.path` from which this process imported the module in `name`."""
    top = sys.modules[name.partition(":")[0].partition(".")[0]]
    place = next(iter(getattr(top, "__path__", [])), None) or getattr(top, "__file__", None)
    return os.path.dirname(os.path.abspath(place)) if place and top.__name__ != "einkern" else None


@contextlib.contextmanager
def searching(folders: Iterable[Path]) -> Iterator[None]:
    added = [os.path.abspath(folder) for folder in folders]
    sys.path[:0] = added
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for folder in added:
            sys.path.remove(folder)
