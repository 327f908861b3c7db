"""`einkern cache`."""

import sys
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from einkern.cli.output import counted, examples, json_option, print_json, print_table, size
from einkern.errors import EinkernError
from einkern.runtime import cache as store, eviction, prebuilt
from einkern.runtime.eviction import File

_DAY_SECONDS = 24 * 60 * 60

_folder_argument = click.argument(
    "folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path)
)


@click.group(epilog=examples("einkern cache ls", "einkern cache prune --max-size 200M", "einkern cache verify kernels"))
def cache() -> None:
    """List, verify and shrink the cache of compiled ops."""


@cache.command(epilog=examples("einkern cache ls", "einkern cache ls kernels --json"))
@_folder_argument
@json_option
def ls(folder: Path | None, as_json: bool) -> None:
    """List the entries of the cache, or of a built FOLDER."""
    entries = list(map(_describe, _entries(folder)))
    if as_json:
        return print_json(entries)
    rows = [(e["key"][:12], e["target"], size(e["size"]), e["used"][:16].replace("T", " "), e["op"]) for e in entries]
    if rows:
        print_table(["key", "target", "size", "last used", "op"], rows)
    total = size(sum(entry["size"] for entry in entries))
    click.echo(f"{folder or store.folder()}: {counted(len(entries), 'entry', 'entries')}, {total}")


@cache.command(epilog=examples("einkern cache verify", "einkern cache verify kernels"))
@_folder_argument
@json_option
def verify(folder: Path | None, as_json: bool) -> None:
    """Check every entry of the cache, or of a built FOLDER. Fails if one is damaged."""
    files = _entries(folder)
    problems = [f"{file.path} is damaged" for file in files if not store.load(file.path)]
    remedy = "einkern cache prune"
    if folder and _is_built(folder):
        remedy = f"einkern build {folder}"
        try:
            paths = [folder / name for name in prebuilt.Folder.open(folder).entries]
            problems += [f"{path} is missing" for path in paths if not path.exists()]
        except EinkernError as problem:
            problems = [str(problem)]  # another release's entries may be in another format
    if as_json:
        print_json({"entries": len(files), "problems": problems})
    else:
        verdict = f"{counted(len(problems), 'problem')}; run `{remedy}`" if problems else "all whole"
        click.echo("\n".join([*problems, f"{counted(len(files), 'entry', 'entries')}, {verdict}"]))
    sys.exit(1 if problems else 0)


@cache.command(epilog=examples("einkern cache prune", "einkern cache prune --max-size 200M --older-than 30"))
@click.option("--max-size", type=eviction.parse_size, metavar="SIZE", help="Default: EINKERN_CACHE_SIZE, or 1G.")
@click.option("--older-than", type=click.FloatRange(min=0), metavar="DAYS", help="Also those unused for this long.")
@json_option
def prune(max_size: int | None, older_than: float | None, as_json: bool) -> None:
    """Delete damaged entries, then the least recently used beyond the limit."""
    oldest = -float("inf") if older_than is None else time.time() - older_than * _DAY_SECONDS
    files = eviction.files_in(store.folder())
    useless = {file for file in files if not file.is_partial and (file.used < oldest or not store.load(file.path))}
    most = eviction.limit() if max_size is None else max_size
    _delete([*useless, *eviction.surplus([file for file in files if file not in useless], most)], as_json)


@cache.command(epilog=examples("einkern cache clear"))
@json_option
def clear(as_json: bool) -> None:
    """Delete every entry, and nothing that einkern did not write."""
    _delete(eviction.files_in(store.folder()), as_json)


def _is_built(folder: Path) -> bool:
    return (folder / prebuilt.INDEX).exists() or (folder / prebuilt.MANIFEST).exists()


def _entries(folder: Path | None) -> list[File]:
    folders = sorted(folder.iterdir()) if folder and _is_built(folder) else [folder or store.folder()]
    return [file for each in folders for file in eviction.files_in(each) if not file.is_partial]


def _describe(file: File) -> dict[str, Any]:
    entry = store.load(file.path)
    target, _, op = entry.label.partition(" ") if entry else ("", "", "(damaged)")
    used = datetime.fromtimestamp(file.used).astimezone().isoformat(timespec="seconds")
    return {"key": file.path.stem, "op": op, "target": target, "size": file.size, "used": used, "whole": bool(entry)}


def _delete(files: Sequence[File], as_json: bool) -> None:
    eviction.delete(files)
    freed = sum(file.size for file in files)
    if as_json:
        return print_json({"deleted": len(files), "bytes": freed})
    click.echo(f"{store.folder()}: deleted {counted(len(files), 'file')}, {size(freed)}")
