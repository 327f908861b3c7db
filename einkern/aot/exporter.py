"""Compiles a manifest into an object file, a C header and a Fortran module. Nothing is written until all are made."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from einkern.aot.manifest import Manifest, ManifestError
from einkern.aot.standalone import fortran, header, identifiers
from einkern.aot.standalone.interface import function_names, interface_of
from einkern.errors import EinkernError
from einkern.ir.target import Target
from einkern.runtime import cache
from einkern.runtime.lock import LOCK

_SUFFIXES = ".o", ".h", ".f90"


class Exported(NamedTuple):
    """A function that computes an op, or its gradients."""

    op: str  # as the manifest names it
    symbol: str
    declaration: str  # in C


def export(
    manifest: str | os.PathLike[str],
    out: str | os.PathLike[str],
    targets: Iterable[str] = (),
    *,
    jobs: int | None = None,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> list[Exported]:
    """Writes the ops of `manifest` to the files `out` with the suffixes .o, .h and .f90.

    `jobs` counts processes, and `progress` hears how many steps have been taken, and how many must be.
    """
    with LOCK:  # or a fork could leave the child the compiler half imported
        from einkern.aot.standalone import features, linking

    source, stem = Manifest.read(Path(manifest)), _stem(out)
    cpus = _cpus(source, [targets] if isinstance(targets, str) else list(targets))
    cpus = features.best_first(list(map(features.for_linux, cpus)))
    levels = [cpu.cpu if cpu.name == "cpu" else cpu.name for cpu in reversed(cpus)]
    symbols, functions = _symbols(source, stem.name)
    module, interfaces = fortran.module_name(stem.name, functions), []
    with source.searching(source.path.parent):
        for number, (entry, symbol) in enumerate(zip(source.entries, symbols, strict=True)):
            with source.blaming(number):
                interfaces.append(interface_of(entry, symbol, module, levels))
    contents = (
        linking.object_file(source, interfaces, cpus, jobs, progress),
        header.header(stem.name, levels, interfaces).encode(),
        fortran.fortran_module(stem.name, module, interfaces).encode(),
    )
    _write(dict(zip(map(stem.with_suffix, _SUFFIXES), contents, strict=True)))
    return [
        Exported(interface.entry.name, routine.name, header.declaration(interface, routine))
        for interface in interfaces
        for routine in interface.routines
    ]


def _stem(out: str | os.PathLike[str]) -> Path:
    text, remedy = os.fspath(out), "give the files a name, as in --out build/kernels"
    folder, name = os.path.split(text)
    if name in ("", ".", ".."):
        raise ManifestError(f"--out {text} names only a folder; {remedy}")
    name = next((name.removesuffix(suffix) for suffix in _SUFFIXES if name.endswith(suffix)), name)
    try:
        what = f"--out {text} also names the Fortran module, and"
        identifiers.require_identifier(name, what, "choose another", identifiers.LONGEST_STEM)
    except ValueError as problem:
        raise ManifestError(str(problem)) from None
    return Path(folder, name)


def _cpus(source: Manifest, wanted: Sequence[str]) -> list[Target]:
    machines = source.machines(wanted)
    cpus = [machine for machine in machines if isinstance(machine, Target)]
    if gpus := [machine.name for machine in machines if machine not in cpus]:
        raise ManifestError(
            f"{source.path}: {gpus[0]} is a GPU, and only CPUs can be exported for; choose with --target"
        )
    if len({cpu.is_x86 for cpu in cpus}) > 1:
        raise ManifestError(
            f"{source.path}: an object file is for one architecture, and the targets are"
            f" {', '.join(cpu.name for cpu in cpus)}; choose with --target, and export once for each"
        )
    return cpus


def _symbols(source: Manifest, stem: str) -> tuple[list[str], list[str]]:
    """That of each entry, and the names of all the functions."""
    symbols: list[str] = []
    owners: dict[str, tuple[int, str]] = {}  # by a function's name in lower case
    for number, entry in enumerate(source.entries):
        own = re.sub(r"[.\s]+", "_", entry.name.rpartition(":")[2].strip())
        symbols.append(entry.symbol or f"{stem}_{own}")
        remedy = "choose another `symbol`" if entry.symbol else 'give it a name of its own, as in symbol = "name"'
        with source.blaming(number):
            for name in function_names(symbols[-1], entry):
                identifiers.require_function_name(name, remedy)
                if name.lower() in fortran.status_names(stem.lower()):
                    raise ValueError(f"the symbol {name!r} is that of a status in the Fortran module; {remedy}")
                owner, twin = owners.setdefault(name.lower(), (number, name))
                if owner != number:
                    likeness = "too" if twin == name else f"as {twin}, and Fortran ignores case"
                    raise ValueError(f"op {owner + 1} has the symbol {name} {likeness}; {remedy}")
    return symbols, [name for _, name in owners.values()]


def _write(files: dict[Path, bytes | bytearray]) -> None:
    """One option names three files, so it is easy to hit a source file of the user's."""
    try:
        for path in filter(Path.exists, files):
            with path.open("rb") as file:
                first_line = file.readline(1024)
            if first_line and path.suffix != ".o" and header.MARK.encode() not in first_line:
                raise ManifestError(f"{path} is not from `einkern export`; delete it, or choose another --out")
        next(iter(files)).parent.mkdir(parents=True, exist_ok=True)
        cache.replace_all(files)
    except OSError as problem:
        raise EinkernError(f"cannot write to {problem.filename or next(iter(files))}: {problem.strerror}") from problem
