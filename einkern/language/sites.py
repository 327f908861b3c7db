"""Places in the user's source, for error messages."""

import linecache
import os
import sys
from typing import NamedTuple, TypeVar

E = TypeVar("E", bound=Exception)

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Site(NamedTuple):
    file: str
    line: int

    def quote(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"  at {self.file}:{self.line}" + (f"\n    {text}" if text else "")

    def error(self, kind: type[E], message: str) -> E:
        return kind(f"{message}\n{self.quote()}")


def here() -> Site:
    """The innermost line now running that belongs to neither einkern nor a library that called back into it."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or frame.f_globals.get("__name__", "").startswith(("numpy.", "torch.", "contextlib"))
    ):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)


def error(kind: type[E], message: str) -> E:
    """An exception that quotes the user's current line."""
    return here().error(kind, message)
