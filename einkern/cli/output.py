"""What the commands share: options, and how they print."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import click
from rich import box, filesize
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table

_TARGET = re.compile(r"cpu|cuda|x86-64-v\d|aarch64|sm_\d+", re.IGNORECASE)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for a script.")


class TakesTargets(click.Command):
    """Reads `--target a b` as `--target a --target b`."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            follows = words[-2:-1] in (["--target"], ["-t"])
            words += ["--target", word] if follows and _TARGET.fullmatch(word) else [word]
        return super().parse_args(context, words)


def examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)  # \b tells click not to wrap


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000)
    with console.capture() as drawn:
        console.print(table)
    click.echo("\n".join(map(str.rstrip, drawn.get().splitlines())))


def size(count: int) -> str:
    unit, suffix = filesize.pick_unit_and_suffix(count, ["B", "KiB", "MiB", "GiB", "TiB"], 1024)
    return f"{count / unit:.{int(unit > 1)}f} {suffix}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of (done, total). The bar is drawn on a terminal only, and by no thread, so forking is safe."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    options = {"transient": True, "auto_refresh": False, "redirect_stdout": False, "disable": not console.is_terminal}
    with Progress(*columns, console=console, **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)
