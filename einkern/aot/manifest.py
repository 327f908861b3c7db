"""The TOML file that lists what to build: reading it, and checking its keys."""

from __future__ import annotations

import codecs
import dataclasses
import difflib
import re
import tomllib
import traceback
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from einkern.entries import names
from einkern.entries.entry import Entry
from einkern.errors import DeviceError, EinkernError
from einkern.ir.gpu import GpuTarget
from einkern.ir.target import Target
from einkern.runtime import prebuilt
from einkern.runtime.targets import gpu_named, host_target, target_named

FORMAT = 1

_MOST_BYTES = 16 << 20
_QUOTED = 80  # characters of a line
_TOP_KEYS = {"format": int, "targets": list, "paths": list, "op": list}
_KINDS = {int: "a whole number", str: "a string", bool: "true or false", list: "an array", dict: "a table"}


class ManifestError(EinkernError):
    """A manifest that cannot be built. The message is one line."""


@dataclass(frozen=True)
class Manifest:
    path: Path
    content: bytes
    targets: list[str]
    paths: list[str]
    entries: list[Entry]

    @staticmethod
    def read(path: Path) -> Manifest:
        try:
            top = _parse(content := _content(path))
        except OSError as problem:
            raise ManifestError(f"{path}: {problem.strerror}") from None
        except (ValueError, RecursionError) as problem:
            raise ManifestError(f"{path}: {problem}") from None
        manifest = Manifest(path, content, top.get("targets", []), top.get("paths", []), [])
        kinds = {key: type(value) for key, value in dataclasses.asdict(Entry()).items()}
        for number, table in enumerate(top["op"]):
            try:
                _check(table, kinds)
                if "name" not in table:
                    raise ValueError('it needs a name, as in name = "module:op"')
            except ValueError as problem:
                raise manifest._error(number, table.get("name", "no name"), problem) from None
            manifest.entries.append(Entry(**table))
        return manifest

    def machines(self, wanted: Sequence[str]) -> list[Target | GpuTarget]:
        """By default every level of this architecture, so that what is built does not depend on the builder's CPU."""
        levels = [name for name in prebuilt.PORTABLE if target_named(name).is_x86 == host_target().is_x86]
        given = wanted or self.targets or levels
        words = {word.strip().lower() for text in given for word in text.split(",")}
        try:
            machines = [gpu_named(word) or target_named(word) for word in sorted(words)]
        except DeviceError as problem:
            raise ManifestError(f"{self.path}: {problem}") from None
        return sorted(set(machines), key=lambda machine: machine.name)

    def searching(self, home: Path) -> AbstractContextManager[None]:
        """Makes its modules importable. `home` holds the manifest, or the built folder that it is in."""
        roots = [home, Path.cwd()]
        return names.searching([*roots, *(root / extra for root in roots for extra in self.paths)])

    @contextmanager
    def blaming(self, number: int) -> Iterator[None]:
        try:
            yield
        except Exception as problem:  # an op's body may raise anything
            raise self._error(number, self.entries[number].name, problem) from problem

    def _error(self, number: int, name: str, problem: BaseException) -> ManifestError:
        """An error in an op's body keeps the place that it quotes, and loses the quotation."""
        cause, _, rest = str(problem).partition("\n  at ")
        if not isinstance(problem, EinkernError | ValueError):
            cause = f"{type(problem).__name__}: {cause}"
        site = rest.partition("\n")[0]
        files = {frame.filename for frame in traceback.extract_tb(problem.__traceback__)}
        if site.rpartition(":")[0] in files:  # or else it is the line that asked for the build
            cause += f" (at {site})"
        return ManifestError(" ".join(f"{self.path}: op {number + 1} ({name}): {cause}".split()))


def is_manifest(path: Path) -> bool:
    """Whether this is a manifest, if only one with mistakes in its entries, or an empty file."""
    if not path.is_file():
        return False
    try:
        top = _tables(content := _content(path))
    except (ValueError, RecursionError):
        return False
    return not content.strip() or (top.keys() <= _TOP_KEYS.keys() and ("op" in top or top.get("format") == FORMAT))


def _content(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MOST_BYTES + 1)


def _tables(content: bytes) -> dict[str, Any]:
    if len(content) > _MOST_BYTES:
        raise ValueError(f"a manifest may have {_MOST_BYTES >> 20} MiB at most")
    try:
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as problem:
        line = content.count(b"\n", 0, problem.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file in that encoding") from None
    text = re.sub(r"\r+\n?", "\n", text)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as problem:
        raise ValueError(f"{problem}{_culprit(text, str(problem))}") from None


def _culprit(text: str, message: str) -> str:
    """The line, or its odd character: pasted text has spaces and quotes that only look like the plain ones."""
    place = re.search(r"line (\d+), column (\d+)", message)
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    found = line[int(place[2]) - 1 :][:1] if place else ""
    if found.isascii():
        return f": {line.strip()[:_QUOTED]}" if line.strip() else ""
    name = unicodedata.name(found, "character").lower()
    return f": there is a {name} (U+{ord(found):04X}); type it again with plain spaces, quotes and letters"


def _parse(content: bytes) -> dict[str, Any]:
    top = _tables(content)
    if type(top.get("format")) is int and top["format"] != FORMAT:
        raise ValueError(f"it has format {top['format']!r}, and this einkern reads format {FORMAT}")
    if isinstance(top.get("op"), dict):
        raise ValueError("an entry begins with [[op]], in double brackets")
    _check(top, _TOP_KEYS)
    if not (top.get("op") and all(isinstance(table, dict) for table in top["op"])):
        raise ValueError("it lists no op; each begins with a line [[op]]")
    if not all(isinstance(word, str) for word in top.get("targets", []) + top.get("paths", [])):
        raise ValueError("`targets` and `paths` are arrays of strings")
    return top


def _check(table: Mapping[str, Any], kinds: Mapping[str, type]) -> None:
    for key, value in table.items():
        if key not in kinds:
            near = difflib.get_close_matches(key.lower(), kinds, 1)
            hint = f"did you mean {near[0]!r}?" if near else f"the keys are {', '.join(kinds)}"
            hint = "it belongs above the first [[op]]" if key in _TOP_KEYS else hint
            raise ValueError(f"unknown key {key!r}; {hint}")
        if type(value) is not kinds[key]:
            hint = "; write it without quotes" if type(value) is str and kinds[key] in (int, bool) else ""
            raise ValueError(f"`{key}` must be {_KINDS[kinds[key]]}, not {value!r}{hint}")
