"""The `einkern` command."""

import io
import sys
from typing import Any

import click

import einkern
from einkern.cli.cache import cache
from einkern.cli.check import check
from einkern.cli.deploy import build, export, record
from einkern.cli.info import info
from einkern.cli.output import examples
from einkern.language.sites import reporting_bugs


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        """A terminal's encoding may lack the letters of a path or an op."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*args, **options)

    def invoke(self, context: click.Context) -> Any:
        """What a user can put right is reported without a traceback."""
        try:
            with reporting_bugs():
                return super().invoke(context)
        except (BrokenPipeError, einkern.InternalError):
            raise
        except MemoryError as problem:
            raise click.ClickException(f"out of memory. {problem}".strip()) from problem
        except (einkern.EinkernError, OSError) as problem:
            raise click.ClickException(str(problem)) from problem


@click.group(
    cls=_Commands,
    commands=[build, export, record, check, cache, info],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=examples(
        "einkern record --out kernels.toml -- python train.py",
        "einkern build kernels.toml --out kernels",
        "EINKERN_PREBUILT=kernels EINKERN_JIT=0 python train.py",
    ),
)
@click.version_option(einkern.__version__, prog_name="einkern")
def main() -> None:
    """Build kernels ahead of time, export them to C, check them, and look after the cache."""
