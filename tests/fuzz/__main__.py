"""Checks many random programs: `python tests/fuzz --help`. A seed names the same program on every machine."""

import random
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "cuda"))

import click
import pytest
from fuzz import checks, irregular_checks
from fuzz.irregular import irregular_program
from fuzz.machines import CPUS, small_gpu, verify_passes
from fuzz.pairs import pair_program
from fuzz.workers import outcomes
from fuzz.writer import random_program
from gpu_checks import allocate_exactly
from standin import StandIn

import einkern as ek

MACHINES = [*CPUS, "gpu", "small-gpu", "interpreter", "repeated"]
FIRST_MIXED_SEED = 1_000_000  # those below it are pinned in tests


def prepare(machine, patch, folder):
    """Returns the name of the check to run there."""
    patch.setenv("EINKERN_CACHE_DIR", folder)
    verify_passes(patch)
    if machine == "interpreter":
        return "check_interpreter"
    if machine == "small-gpu":
        small_gpu(patch)
    if machine.endswith("gpu"):
        StandIn(folder).replace_nvrtc(patch)
        allocate_exactly(patch)
        return "check_on_gpu"
    if machine == "repeated":
        CPUS["tiny"](patch)
        return "check_repeated"
    CPUS[machine](patch)
    return "check_on_cpu"


def search(check, title, program_of, seeds, jobs, seconds):
    """Reports as it goes, and returns the seeds that failed."""
    failed = []
    for done, (seed, problem) in enumerate(outcomes(check, seeds, jobs, seconds), 1):
        if problem:
            failed.append(seed)
            click.echo(f"\n{title}: seed {seed} FAILED\n{program_of(seed)}\n{problem}\n")
        if done % 100 == 0 or done == len(seeds):
            failures = f"; failed: {' '.join(map(str, sorted(failed)))}" if failed else ""
            click.echo(f"{title}: {done - len(failed)} of {done} agree, from seed {seeds[0]}{failures}")
    return failed


@click.command(context_settings={"show_default": True})
@click.argument("machines", nargs=-1, type=click.Choice(MACHINES))
@click.option("--first", type=int, help="The first seed.  [default: a new one]")
@click.option("--count", default=2000, help="Programs for each machine.")
@click.option("--dynamic/--static", default=None, help="Programs with a dynamic axis.  [default: every fifth seed]")
@click.option(
    "--irregular/--regular",
    default=None,
    help="Programs with ranges, indexed writes, sorts or while loops.  [default: every third seed from a million]",
)
@click.option("--pairs", is_flag=True, help="Only attention-like programs, which PyTorch's twin cannot run.")
@click.option("--jobs", default=ek.get_num_threads(), help="Processes.")
@click.option("--seconds", default=120, help="CPU time after which a program counts as hung.")
def main(machines, first, count, dynamic, irregular, pairs, jobs, seconds):
    """Checks random programs on each of MACHINES, or on all of them.

    Compiled code is compared with the interpreter, and the interpreter with PyTorch. The GPU is the stand-in.
    """
    first = random.randrange(10**9) if first is None else first
    failed = []

    def is_irregular(seed):
        return not pairs and seed >= FIRST_MIXED_SEED and seed % 3 == 2 if irregular is None else irregular

    def program_of(seed):
        write = pair_program if pairs else irregular_program if is_irregular(seed) else random_program
        return write(seed, seed % 5 == 4 if dynamic is None else dynamic)

    def check(name, seed):
        getattr(irregular_checks if is_irregular(seed) else checks, name)(program_of(seed))

    for machine in machines or MACHINES:
        with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
            check_seed = partial(check, prepare(machine, patch, folder))
            failed += search(check_seed, machine, program_of, range(first, first + count), jobs, seconds)
    sys.exit(bool(failed))


main(prog_name="python tests/fuzz")
