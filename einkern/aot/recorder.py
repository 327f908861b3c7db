"""Writes a manifest from a real run. Each process of the run leaves notes in a folder that _EINKERN_RECORD names."""

import contextlib
import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from einkern.aot.commands import run_until_stopped
from einkern.aot.manifest import FORMAT, is_manifest
from einkern.entries import names
from einkern.entries.calls import entry_for
from einkern.entries.entry import Entry, toml
from einkern.errors import EinkernError
from einkern.jit.variant import Variant
from einkern.runtime import cache


class Recorded(NamedTuple):
    entries: int
    left_out: list[str]  # each names an op, the reason and the remedy


def record(command: Sequence[str], out: str | os.PathLike[str]) -> Recorded:
    """Runs `command`, and writes to `out` a manifest of the ops that it and its children ran.

    If the command fails, this raises `subprocess.CalledProcessError` and leaves `out` as it was. Ctrl-C and SIGTERM are
    no failure. Only a manifest is replaced, and never by an empty one.
    """
    path = Path(out)
    _require_replaceable(path)
    with tempfile.TemporaryDirectory(prefix="einkern-record-") as folder:
        environment = os.environ | {"_EINKERN_RECORD": folder, "EINKERN_JIT": "1", "EINKERN_PREBUILT": ""}
        run_until_stopped(command, environment)
        notes = [json.loads(file.read_bytes()) for file in Path(folder).glob("*.json")]

    entries = _merged([Entry(**note["entry"]) for note in notes if "entry" in note])
    # What autograd derives for a loss that leaves results unused comes with `backward = true`.
    covered = {note["name"].replace(".forward", ".backward") for note in notes if note.get("entry", {}).get("backward")}
    problems = [note for note in notes if "problem" in note and not (note["derived"] and note["name"] in covered)]
    left_out = sorted({note["problem"] for note in problems})
    head = [f"format = {FORMAT}"]
    if paths := _paths({note["root"] for note in notes if note.get("root")}, path.parent):
        head.append(f"paths = {toml(paths)}")
    head += [f"# Left out: {' '.join(problem.split())}" for problem in left_out]
    _require_replaceable(path)  # the command may have written there
    if entries or not path.exists():
        cache.replace(path, "\n\n".join(["\n".join(head), *map(str, entries)]).encode() + b"\n")
    return Recorded(len(entries), left_out)


def note(variant: Variant, folder: str) -> None:
    """Written at once and whole, since a worker may never run its exit handlers."""
    op = variant.request and variant.request.op
    found: dict[str, Any] = {"name": variant.name, "derived": not op}
    try:
        entry = entry_for(variant)
        found |= {"entry": vars(entry), "root": names.root_of(entry.name)}
    except ValueError as problem:
        found["problem"] = f"{_introduce(op) if op else variant.name}: {problem}"
    with contextlib.suppress(FileNotFoundError):  # a daemon may outlive the recording
        cache.replace(Path(folder, f"{os.urandom(16).hex()}.json"), json.dumps(found).encode())


def _require_replaceable(path: Path) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise EinkernError(f"cannot write a manifest to {path}")
    if path.exists() and not is_manifest(path):
        raise EinkernError(f"{path} is not a manifest, so it is left alone; record to a new file, such as kernels.toml")


def _introduce(op: Any) -> str:
    code = getattr(op.__wrapped__, "__code__", None)
    is_users = code and not code.co_filename.startswith(str(Path(__file__).parents[1]))
    return str(op.__name__) + (
        f" ({os.path.basename(code.co_filename)}:{code.co_firstlineno})" if code and is_users else ""
    )


def _merged(entries: Sequence[Entry]) -> list[Entry]:
    """One for each signature, in an order that does not depend on the run."""
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(str(dataclasses.replace(entry, backward=False, gradients=[])), []).append(entry)
    return [
        dataclasses.replace(
            group[0],
            backward=any(entry.backward for entry in group),
            gradients=list(map(list, sorted({tuple(places) for entry in group for places in entry.gradients}))),
        )
        for _, group in sorted(groups.items())
    ]


def _paths(roots: set[str], home: Path) -> list[str]:
    """Where the run found modules that a build beside the manifest would not."""
    installed = [entry for entry in sys.path if entry.startswith((sys.prefix, sys.base_prefix)) or "-packages" in entry]
    known = {os.path.realpath(entry) for entry in (str(home), *installed)}
    return sorted(
        os.path.relpath(root, os.path.realpath(home)) for root in {os.path.realpath(root) for root in roots} - known
    )
