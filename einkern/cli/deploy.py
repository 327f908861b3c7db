"""`einkern build`, `einkern export` and `einkern record`."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from einkern import aot
from einkern.cli.output import TakesTargets, counted, examples, json_option, print_json, print_table, progress_bar, size

_jobs_option = click.option(
    "--jobs", "-j", type=click.IntRange(min=1), help="Processes to compile in. Default: one for each core."
)


def _targets_option(names: str) -> Callable[[Any], Any]:
    rest = "One or several. Default: the manifest's, or else every level of this architecture."
    return click.option("--target", "-t", "targets", multiple=True, metavar="TARGET", help=f"{names} {rest}")


@click.command(
    cls=TakesTargets,
    epilog=examples(
        "einkern build kernels.toml --out kernels",
        "einkern build kernels.toml --out kernels --target x86-64-v3 --target sm_80",
        "einkern build kernels    # renews the folder after an upgrade",
        "einkern build kernels --check    # fails if an op has been edited since",
    ),
)
@click.argument("manifest", type=click.Path(path_type=Path))
@click.option("--out", "-o", type=click.Path(path_type=Path), metavar="DIR", help="The folder to make or update.")
@_targets_option("x86-64-v2, x86-64-v3, x86-64-v4+vnni, aarch64, sm_80, ... or cpu, for exactly this one.")
@_jobs_option
@click.option("--check", is_flag=True, help="Write nothing, and fail if anything would be compiled.")
@json_option
def build(
    manifest: Path, out: Path | None, targets: tuple[str, ...], jobs: int | None, check: bool, as_json: bool
) -> None:
    """Compile the ops in MANIFEST into a folder that can be shipped.

    MANIFEST is a TOML file, or a folder that this command made.
    """
    start = time.perf_counter()
    with progress_bar("Compiling") as progress, contextlib.redirect_stdout(sys.stderr):  # modules may print
        built = aot.build(manifest, out, targets, jobs=jobs, progress=progress, check=check)
    if as_json:
        return print_json([program._asdict() for program in built])
    groups: dict[tuple[str, str], list[aot.Built]] = {}
    for program in sorted(built, key=lambda program: (program.op, program.target)):
        groups.setdefault((program.op, program.target), []).append(program)
    rows = [
        (*place, len(group), sum(each.compiled for each in group), size(sum(each.size for each in group)))
        for place, group in groups.items()
    ]
    print_table(["op", "target", "programs", "compiled", "size"], rows)
    compiled, seconds = sum(program.compiled for program in built), time.perf_counter() - start
    click.echo(f"{out or manifest}: {compiled} compiled and {len(built) - compiled} up to date, in {seconds:.1f} s")


@click.command(
    cls=TakesTargets,
    epilog=examples(
        "einkern export kernels.toml --out build/kernels",
        "cc main.c -Ibuild build/kernels.o -lm -pthread",
        "einkern export kernels.toml --out arm/kernels --target aarch64 --target aarch64+dotprod",
    ),
)
@click.argument("manifest", type=click.Path(path_type=Path))
@click.option(
    "--out", "-o", type=click.Path(), required=True, metavar="NAME", help="Writes NAME.o, NAME.h and NAME.f90."
)
@_targets_option("CPUs of one architecture, named as for `einkern build`. A program takes the best that it can run.")
@_jobs_option
@json_option
def export(manifest: Path, out: str, targets: tuple[str, ...], jobs: int | None, as_json: bool) -> None:
    """Compile the ops in MANIFEST into an object file for C and Fortran.

    It comes with a header and a module, and needs no Python where it runs.
    """
    start = time.perf_counter()
    with progress_bar("Compiling") as progress, contextlib.redirect_stdout(sys.stderr):
        exported = aot.export(manifest, out, targets, jobs=jobs, progress=progress)
    if as_json:
        return print_json([function._asdict() for function in exported])
    print_table(["op", "symbol"], [(function.op, function.symbol) for function in exported])
    click.echo(f"{out}: {counted(len(exported), 'function')} exported, in {time.perf_counter() - start:.1f} s")


@click.command(
    context_settings={"allow_interspersed_args": False},
    epilog=examples(
        "einkern record --out kernels.toml -- python train.py --epochs 1", "einkern record -- pytest tests"
    ),
)
@click.option(
    "--out", "-o", type=click.Path(path_type=Path), default="kernels.toml", show_default=True, help="The manifest."
)
@click.argument("command", nargs=-1, required=True)
def record(out: Path, command: tuple[str, ...]) -> None:
    """Run COMMAND, and write a manifest of the ops that it ran.

    Its child processes count too. If it fails, so does this, and the manifest is left as it was. Stop a server with
    Ctrl-C or SIGTERM, and the manifest is written.
    """
    try:
        recorded = aot.record(command, out)
    except subprocess.CalledProcessError as failure:
        status = failure.returncode if failure.returncode > 0 else 128 - failure.returncode
        click.echo(f"Error: {command[0]} exited with status {status}, so {out} was not written", err=True)
        sys.exit(status)
    for problem in recorded.left_out:
        click.echo(f"Left out: {problem}", err=True)
    nothing = f"recorded nothing, as {command[0]} ran no op that a manifest can name"
    click.echo(f"{out}: {counted(recorded.entries, 'signature') if recorded.entries else nothing}", err=True)
