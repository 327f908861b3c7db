"""Compiles a manifest into a folder. Nothing is written until all of it has been traced and compiled."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from einkern.aot.manifest import Manifest, ManifestError
from einkern.aot.programs import variants_of
from einkern.aot.workers import compile_all
from einkern.errors import EinkernError, NotBuiltError
from einkern.ir.gpu import GpuTarget
from einkern.ir.nodes import Program
from einkern.ir.target import Target
from einkern.jit.compiled import assemble, generate
from einkern.jit.fallback import signature_of
from einkern.jit.variant import Variant
from einkern.language.sites import reporting_bugs
from einkern.runtime import cache, eviction, native, prebuilt
from einkern.runtime.targets import gpu_named, is_portable, target_named

_Machine = Target | GpuTarget
_BASELINES = ["x86-64-v2", "aarch64"]


class Built(NamedTuple):
    """One program for one target."""

    op: str  # as the manifest names it, or "runtime"
    target: str
    size: int
    compiled: bool  # or else the folder had it already


class _Job(NamedTuple):
    number: int | None  # of its entry in the manifest
    op: str
    target: _Machine
    make: Callable[[], bytes]


def build(
    manifest: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    targets: Iterable[str] = (),
    *,
    jobs: int | None = None,
    progress: Callable[[int, int], object] = lambda done, total: None,
    check: bool = False,
) -> list[Built]:
    """Builds the kernels of `manifest` in the folder `out`. Given a built folder as `manifest`, it renews that.

    `jobs` counts processes, and `progress` hears how many programs have been compiled, and how many must be.
    With `check` it writes nothing, and raises `NotBuiltError` if the folder lacks anything.
    """
    path, wanted = Path(manifest), [targets] if isinstance(targets, str) else list(targets)
    home = path.parent
    if path.is_dir():
        if not (path / prebuilt.MANIFEST).exists():
            raise ManifestError(f"{path}: it is neither a manifest nor a built folder, which holds {prebuilt.MANIFEST}")
        out, wanted, path = out or path, wanted or _earlier_targets(path), path / prebuilt.MANIFEST
    source = Manifest.read(path)
    if out is None:
        raise ManifestError(f"{path}: say which folder to build it in, with --out")
    machines = source.machines(wanted)
    cpus = [cpu for cpu in machines if isinstance(cpu, Target)] or list(map(target_named, _BASELINES))
    folder = prebuilt.Folder(Path(out), [machine.name for machine in machines], cpus, [], [])

    work = {
        folder.entry(prebuilt.RUNTIME, cpu): _Job(None, "runtime", cpu, partial(native.assembled, cpu)) for cpu in cpus
    }
    with source.searching(home):
        for number, entry in enumerate(source.entries):
            with source.blaming(number):
                for variant in variants_of(entry):
                    program, signature = variant.program(variant.results), signature_of(variant)
                    folder.signatures.append(signature)
                    for target in (each for machine in machines for each in _conventions(machine, variant)):
                        job = _Job(number, entry.name, target, partial(_image, program, target))
                        work.setdefault(folder.entry(bytes.fromhex(signature.trace), target), job)

    kept = {place: found.payload for place in work if (found := cache.load(place))}
    missing = {place: job for place, job in work.items() if place not in kept}
    if check:
        _require_complete(folder, missing.values())
        return [Built(job.op, job.target.name, len(kept[place]), False) for place, job in work.items()]
    tasks = [(job.number, job.make) for job in missing.values()]
    made = dict(zip(missing, compile_all(source, tasks, jobs, progress), strict=True))
    try:
        _write(folder, source, work, made)
    except OSError as problem:
        raise EinkernError(f"cannot write to {out}: {problem.strerror}") from problem
    prebuilt.listed_in.cache_clear()  # this process may be running from that folder
    payloads = kept | made
    return [Built(job.op, job.target.name, len(payloads[place]), place in made) for place, job in work.items()]


def _require_complete(folder: prebuilt.Folder, missing: Iterable[_Job]) -> None:
    try:
        found = prebuilt.Folder.open(folder.path)
    except EinkernError as problem:
        raise NotBuiltError(str(problem)) from None
    lacking: dict[str, dict[str, None]] = {}
    for job in missing:
        lacking.setdefault(job.op, {})[job.target.name] = None
    lines = [f"  {op} for {', '.join(targets)}" for op, targets in lacking.items()]
    if not lines and not set(folder.targets) <= set(found.targets):
        lines.append("  its index, which lists other targets")
    if lines:
        raise NotBuiltError("\n".join([f"{folder.path} is out of date. Without --check, this would build:", *lines]))


def _earlier_targets(path: Path) -> list[str]:
    """Every format of the index has these. The subfolders tell, if it is damaged."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return list(map(str, json.loads((path / prebuilt.INDEX).read_bytes())["targets"]))
    return [subfolder.name for subfolder in _subfolders(path)]


def _subfolders(path: Path) -> list[Path]:
    return [
        child
        for child in sorted(path.iterdir())
        if child.name == "cpu" or is_portable(child.name) or gpu_named(child.name)
    ]


def _conventions(machine: _Machine, variant: Variant) -> list[_Machine]:
    """A GPU takes numbers by value, and 0-d arrays too if they are on the host."""
    if isinstance(machine, Target):
        return [machine]
    numbers = tuple([slot for slot, layout in enumerate(variant.arguments) if layout.weak])
    scalars = tuple([slot for slot, layout in enumerate(variant.arguments) if not layout.shape])
    return [GpuTarget(machine.capability, by_value) for by_value in (numbers, scalars)]


@reporting_bugs()
def _image(program: Program, target: _Machine) -> bytes:
    return assemble(*generate(program, target), target)


def _write(folder: prebuilt.Folder, source: Manifest, work: dict[Path, _Job], made: dict[Path, bytes]) -> None:
    """Adds, then switches the index, then deletes: wherever it stops, the folder is the old one or the new."""
    for place, payload in made.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        cache.store(place, cache.Entry(f"{work[place].target.name} {work[place].op}", payload))
    folder.entries.extend(f"{place.parent.name}/{place.name}" for place in work)
    cache.replace(folder.path / prebuilt.MANIFEST, source.content)
    cache.replace(folder.path / prebuilt.INDEX, folder.to_index())
    for subfolder in _subfolders(folder.path):
        eviction.delete(file for file in eviction.files_in(subfolder) if file.path not in work)
        with contextlib.suppress(OSError):
            subfolder.rmdir()
