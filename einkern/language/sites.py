"""Places in the user's source, for error messages, and whether an exception is the user's or einkern's own."""

import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from einkern.errors import EinkernError, InternalError, TraceError

E = TypeVar("E", bound=Exception)

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = sys.stdlib_module_names | {"numpy", "llvmlite"}  # what they raise is the fault of whoever called them


class Site(NamedTuple):
    file: str
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def quote(self) -> str:
        return f"  at {self.file}:{self.line}" + (f"\n    {self.text}" if self.text else "")

    def error(self, kind: type[E], message: str) -> E:
        return kind(f"{message}\n{self.quote()}")


def here() -> Site:
    """The user's line that is now running."""
    frame = users_frame()
    return Site(frame.f_code.co_filename, frame.f_lineno)


def users_frame() -> FrameType:
    """The innermost that belongs to neither einkern nor a library that called back into it."""
    frame = sys._getframe(2)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or frame.f_globals.get("__name__", "").partition(".")[0] in ("numpy", "torch", "contextlib")
    ):
        frame = frame.f_back
    return frame


def error(kind: type[E], message: str) -> E:
    """An exception that quotes the user's current line."""
    return here().error(kind, message)


def relay(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A call whose function or arguments the user chose, so that it is no bug of einkern's if they do not fit."""
    try:
        return function(*args, **kwargs)
    except TypeError as problem:
        if problem.__traceback__ and problem.__traceback__.tb_next:  # the function began to run
            raise
        raise error(TraceError, str(problem)) from None


@contextmanager
def reporting_bugs() -> Iterator[None]:
    """Turns what einkern's own code raises by accident into an `InternalError`. It serves as a decorator too."""
    try:
        yield
    except (EinkernError, MemoryError, RecursionError, OSError, ImportError, Warning):
        raise
    except Exception as problem:
        frames = [frame for frame, _ in traceback.walk_tb(problem.__traceback__)]
        frames = [frame for frame in frames if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES]
        if not frames[-1].f_code.co_filename.startswith(_PACKAGE) or frames[-1].f_code is relay.__code__:
            raise
        raise error(
            InternalError,
            f"this is a bug in einkern, not in your code: {type(problem).__name__}: {problem}. Please report it to"
            " einkern's maintainers, with this traceback, the op's source and the output of `einkern info`",
        ) from problem
