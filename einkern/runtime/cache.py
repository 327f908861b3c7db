"""The disk cache: one checksummed file for each entry, renamed into place, with no locks.

An entry that is missing, damaged or unreadable is a miss, so the worst that a broken cache costs is a compile.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from einkern.ir.gpu import GpuTarget
from einkern.ir.target import Target
from einkern.runtime import eviction

_MAGIC = b"einkern\x02"  # the last byte is the version of this format
_HEADER_BYTES = len(_MAGIC) + hashlib.sha256().digest_size


class Entry(NamedTuple):
    label: str  # one line, for people
    payload: bytes


def folder() -> Path:
    if chosen := os.environ.get("EINKERN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    import platformdirs

    return platformdirs.user_cache_path("einkern")


def key_for(content: bytes, target: Target | GpuTarget) -> str:
    """Names what this release of einkern and of LLVM make of `content` for `target`."""
    return hashlib.sha256(repr((content, target, release())).encode()).hexdigest()


@functools.cache
def release() -> str:
    """All that a key takes from this installation."""
    return f"source {_source_digest()[:32]}, LLVM {'.'.join(map(str, llvm.llvm_version_info))}"


def read(key: str) -> bytes | None:
    path = path_in(folder(), key)
    if (entry := load(path)) is None:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by this time, since many disks do not keep that of the last read
    return entry.payload


def write(key: str, payload: bytes, label: str = "") -> OSError | None:
    """Returns what went wrong, if anything did: a full or read-only disk must not fail a call."""
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        eviction.make_room(folder(), len(payload))
        store(path_in(folder(), key), Entry(label, payload))
    except OSError as problem:
        return problem
    return None


def path_in(parent: Path, key: str) -> Path:
    return parent / f"{key}.einkern"


def load(path: Path) -> Entry | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    body = content[_HEADER_BYTES:]
    if content[:_HEADER_BYTES] != _header(path.stem, body):
        return None
    label, _, payload = body.partition(b"\n")
    return Entry(label.decode(), payload)


def store(path: Path, entry: Entry) -> None:
    body = " ".join(entry.label.split()).encode(errors="replace") + b"\n" + entry.payload
    replace(path, _header(path.stem, body) + body)


def replace(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, whatever becomes of this process."""
    replace_all({path: content})


def replace_all(files: Mapping[Path, bytes | bytearray]) -> None:
    """None is replaced until all have been written."""
    partials = {path: path.with_suffix(f".{os.urandom(8).hex()}.partial") for path in files}
    try:
        for path, content in files.items():
            partials[path].write_bytes(content)
        for path, partial in partials.items():
            partial.replace(path)
    except BaseException:
        for partial in partials.values():
            with contextlib.suppress(OSError):
                partial.unlink()
        raise


def _header(key: str, body: bytes) -> bytes:
    """The checksum covers the key too, so that an entry under another's name is refused."""
    return _MAGIC + hashlib.sha256(key.encode() + body).digest()


def _source_digest() -> str:
    """Of einkern's own files, which are read but not imported."""
    digest = hashlib.sha256()
    for parent, folders, names in os.walk(Path(__file__).parents[1]):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".ll")):
                with open(os.path.join(parent, name), "rb", buffering=0) as file:
                    digest.update(name.encode() + b"\0" + file.read())
    return digest.hexdigest()
