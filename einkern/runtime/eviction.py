"""Keeps the cache within its size, by deleting the entries that were used longest ago."""

import contextlib
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from einkern.errors import EinkernError

_OURS = re.compile(r"[0-9a-f]{64}\.(einkern|[0-9a-f]{16}\.partial)")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)
_DEFAULT_LIMIT = "1G"
_SCANS_PER_LIMIT = 64  # how often the folder is listed, on average, while its limit in bytes is written
_WRITING_SECONDS = 3600  # a partial file that is older has lost its writer


class File(NamedTuple):
    used: float
    size: int
    path: Path

    @property
    def is_partial(self) -> bool:
        return self.path.suffix == ".partial"


def limit() -> int:
    try:
        return parse_size(os.environ.get("EINKERN_CACHE_SIZE", "").strip() or _DEFAULT_LIMIT)
    except ValueError as problem:
        raise EinkernError(f"EINKERN_CACHE_SIZE: {problem}") from None


def parse_size(text: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ValueError(f"{text!r} is not a size such as 500M or 2G")
    return int(float(match[1]) * (1 << 10 * " kmgt".index((match[2] or " ").lower())))


def files_in(folder: Path) -> list[File]:
    """The plain files with names that only einkern gives, the most recently used first."""
    files = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as listing:
        for item in listing:
            if _OURS.fullmatch(item.name) and item.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):  # another process may be evicting too
                    files.append(File(item.stat().st_mtime, item.stat().st_size, Path(item.path)))
    return sorted(files, reverse=True)


def surplus(files: Iterable[File], size: int) -> list[File]:
    """What must go for the rest to fit in `size` bytes, and what killed writers have left."""
    doomed = []
    for file in files:
        if not file.is_partial:
            size -= file.size
        if time.time() - file.used > _WRITING_SECONDS if file.is_partial else size < 0:
            doomed.append(file)
    return doomed


def delete(files: Iterable[File]) -> None:
    for file in files:
        file.path.unlink(missing_ok=True)


def make_room(folder: Path, size: int) -> None:
    """Listing a large folder costs more than a compile. Doing so by chance needs no count that processes share."""
    most = limit()
    if int.from_bytes(os.urandom(4)) / 2**32 * most <= size * _SCANS_PER_LIMIT:
        delete(surplus(files_in(folder), most - size))
