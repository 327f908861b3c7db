"""The read-only folders that `einkern build` makes, and which of their code this machine may run.

A folder holds an index, its manifest, and a subfolder of cache entries for each target.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from einkern import switches
from einkern.errors import EinkernError
from einkern.ir.gpu import GpuTarget
from einkern.ir.target import Target
from einkern.runtime import cache
from einkern.runtime.targets import architecture_of, gpu_named, host_target

FORMAT = 1
INDEX, MANIFEST = "einkern.json", "einkern.toml"
PORTABLE = ("x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64")
RUNTIME = b"runtime"  # in place of a program's fingerprint


class Signature(NamedTuple):
    """What was built, for messages and for finding a stand-in. Only a key ever selects code."""

    name: str
    call: str
    trace: str  # the program's fingerprint
    takes: str  # the dtypes and shapes of the arguments
    gives: str  # and those of the results
    strides: list[list[int | None]]  # of both
    wanted: list[bool]  # the gradients, if this is half of one


class Folder(NamedTuple):
    path: Path
    targets: list[str]
    cpus: list[Target]  # in full, so that the keys are the builder's. One that is not a target has only the runtime
    signatures: list[Signature]
    entries: list[str]  # their paths within the folder, so that a lost one can be noticed

    @staticmethod
    def open(path: Path) -> Folder:
        """Raises `EinkernError` unless `path` is a folder that this release built."""
        try:
            index = json.loads((path / INDEX).read_bytes())
            if index["format"] != FORMAT:
                raise EinkernError(
                    f"{path} has format {index['format']}, and this einkern reads {FORMAT}; {_renew(path)}"
                )
            if index["release"] != cache.release():  # first, since the rest of the index may differ between releases
                releases = f"another release of einkern or LLVM ({index['release']}; this is {cache.release()})"
                raise EinkernError(f"{path} is stale: it was built by {releases}; {_renew(path)}")
            cpus, signatures = [Target(**cpu) for cpu in index["cpus"]], [Signature(**s) for s in index["signatures"]]
            return Folder(path, index["targets"], cpus, signatures, index["entries"])
        except OSError as problem:
            raise EinkernError(f"{path} is not a folder from `einkern build` ({INDEX}: {problem.strerror})") from None
        except (ValueError, KeyError, TypeError):
            raise EinkernError(f"{path / INDEX} is damaged; {_renew(path)}") from None

    def to_index(self) -> bytes:
        index: dict[str, Any] = {"format": FORMAT, "release": cache.release(), "targets": self.targets}
        index["cpus"] = list(map(dataclasses.asdict, self.cpus))
        index["signatures"] = [signature._asdict() for signature in self.signatures]
        index["entries"] = self.entries
        return json.dumps(index, default=repr).encode() + b"\n"

    def stand_ins(self, target: Target | GpuTarget) -> list[Target] | list[GpuTarget]:
        """Its targets whose code runs where that for `target` does, the best first."""
        if isinstance(target, GpuTarget):
            built = sorted((gpu.capability for gpu in map(gpu_named, self.targets) if gpu), reverse=True)
            return [dataclasses.replace(target, capability=n) for n in built if n <= target.capability]
        if target != host_target():
            return [cpu for cpu in self.cpus if cpu == target]
        return sorted((cpu for cpu in self.cpus if _needs(cpu) <= _needs(target)), key=lambda cpu: -len(_needs(cpu)))

    def entry(self, content: bytes, target: Target | GpuTarget) -> Path:
        return cache.path_in(self.path / target.name, cache.key_for(content, target))


def may_compile() -> bool:
    return switches.is_on("EINKERN_JIT", default=True)


def read(content: bytes, target: Target | GpuTarget) -> bytes | None:
    entries = map(cache.load, entries_for(content, target))
    return next((entry.payload for entry in entries if entry), None)


def entries_for(content: bytes, target: Target | GpuTarget) -> Iterator[Path]:
    return (folder.entry(content, built) for folder in folders() for built in folder.stand_ins(target))


def signatures() -> list[Signature]:
    return [signature for folder in folders() for signature in folder.signatures]


def folders() -> list[Folder]:
    return [found for found in listed() if isinstance(found, Folder)]


def listed() -> list[Folder | str]:
    """For each path in EINKERN_PREBUILT, the folder or why it cannot be used."""
    return listed_in(os.environ.get("EINKERN_PREBUILT", ""))


@functools.lru_cache(maxsize=1)
def listed_in(paths: str) -> list[Folder | str]:
    found: list[Folder | str] = []
    for path in filter(None, paths.split(os.pathsep)):
        try:
            found.append(Folder.open(Path(os.path.expanduser(path)).absolute()))
        except EinkernError as problem:
            found.append(str(problem))
        if isinstance(found[-1], str) and may_compile():  # or else a miss will say it
            warnings.warn(f"EINKERN_PREBUILT: {found[-1]}", RuntimeWarning, stacklevel=1)
    return found


def _needs(target: Target) -> set[str]:
    system = "darwin" if "darwin" in target.triple else "linux"
    features = [feature for feature in target.features.split(",") if feature.startswith("+")]
    return {architecture_of(target.triple), system, *features}


def _renew(path: Path) -> str:
    return f"renew it with `einkern build {path}`"
