"""`einkern check`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import timeit
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import click

import einkern as ek
from einkern.aot.workers import forked
from einkern.cli.info import gpu_name
from einkern.cli.output import TakesTargets, counted, examples, json_option, print_json, print_table, progress_bar
from einkern.language.tree import flatten
from einkern.runtime.targets import gpu_named, missing_features, target_named

if TYPE_CHECKING:
    from einkern.cli.trials import Trial

_TIMED_CALLS = 20


class Verdict(NamedTuple):
    op: str
    target: str
    problem: str | None
    seconds: float | None  # of the quickest call


@click.command(
    cls=TakesTargets,
    epilog=examples(
        "einkern check --grad",
        "einkern check conv2d softmax --target cpu --target x86-64-v2 --bench",
        "einkern check flow.ops:correlation --arg 'float32[2,8,9,11]' --arg 'float32[2,8,9,11]'",
        "einkern check kernels.toml",
    ),
)
@click.argument("subjects", nargs=-1, metavar="[MODULE:OP | MANIFEST]...")
@click.option("--arg", "args", multiple=True, help="An argument of the op, as a manifest spells it. May be repeated.")
@click.option(
    "--target", "-t", "targets", multiple=True, help="May be repeated. Default: cpu, and cuda if there is one."
)
@click.option("--grad", is_flag=True, help="Check gradients too.")
@click.option("--bench", is_flag=True, help="Time each call too.")
@click.option("--jobs", "-j", type=click.IntRange(min=1), help="Processes to check in. Default: one for each core.")
@json_option
def check(
    subjects: Sequence[str],
    args: Sequence[str],
    targets: Sequence[str],
    grad: bool,
    bench: bool,
    jobs: int | None,
    as_json: bool,
) -> None:
    """Compare compiled ops with the interpreter in float64. Fails on a mismatch.

    With no op named, it checks all of ek.nn on this machine.
    """
    from einkern.cli.trials import trials_for

    targets = _runnable(targets)
    with contextlib.redirect_stdout(sys.stderr):  # modules may print
        trials = list(trials_for(subjects, args))
    verdicts: list[Verdict] = []
    with progress_bar("Checking") as progress:
        for target in targets:  # in processes of its own, since an op keeps the code that it has loaded
            tasks = [functools.partial(_judge, trial, target, grad, bench) for trial in trials]
            found: dict[int, Verdict] = {}
            for place, outcome in forked(tasks, 1 if bench else jobs):
                found[place] = outcome.result()
                progress(len(verdicts) + len(found), len(trials) * len(targets))
            verdicts += [found[place] for place in sorted(found)]
    if as_json:
        print_json([verdict._asdict() for verdict in verdicts])
    else:
        _report(verdicts, targets)
    sys.exit(any(verdict.problem for verdict in verdicts))


def _runnable(names: Sequence[str]) -> list[str]:
    ((_, outcome),) = forked([gpu_name])  # CUDA cannot be used by the children of a process that has used it
    gpu = outcome.result()
    for name in names:
        if name == "cuda" or gpu_named(name):
            if not gpu or name not in ("cuda", gpu):
                raise ek.DeviceError(f"cannot run {name} here, where the GPU is {gpu or 'missing'}")
        elif lacking := missing_features(target_named(name)):
            raise ek.DeviceError(f"cannot run {name} on this CPU, which lacks {', '.join(lacking)}")
    return list(dict.fromkeys(names)) or ["cpu", *["cuda"] * bool(gpu)]


def _judge(trial: Trial, target: str, grad: bool, bench: bool) -> Verdict:
    from einkern.testing import Checker

    on_gpu = target == "cuda" or gpu_named(target) is not None
    if not on_gpu and target != "cpu":
        os.environ["EINKERN_TARGET"] = target
    # Finite differences test a gradient's rule, not a machine, and some of ek.nn's cases sit on kinks.
    is_users = not trial.op.__module__.startswith("einkern.")
    run: Callable[..., Any] = _through_gpu if on_gpu else Checker.run
    try:
        Checker(gradients=grad, finite_differences=is_users, views=not on_gpu, run=run).check(
            trial.op, *trial.args, **trial.kwargs
        )
    except Exception as problem:  # the other ops still get their turn
        return Verdict(trial.name, target, f"{type(problem).__name__}: {problem}", None)
    if not bench:
        return Verdict(trial.name, target, None, None)
    call = functools.partial(run, trial.op, *trial.args, **trial.kwargs)
    return Verdict(trial.name, target, None, min(timeit.repeat(call, number=1, repeat=_TIMED_CALLS)))


def _through_gpu(op: ek.Op, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    inputs, constants = op._parameters.split(args, kwargs)
    args, kwargs = op._parameters.join(ek.to_device(inputs, "cuda"), constants)
    if out is None:
        return ek.to_device(op(*args, **kwargs), "cpu")
    results = ek.to_device(op(*args, **kwargs, out=ek.to_device(out, "cuda")), "cpu")
    for output, result in zip(flatten(out)[0], flatten(results)[0], strict=True):
        output[...] = result
    return out


def _report(verdicts: Sequence[Verdict], targets: Sequence[str]) -> None:
    def cell(op: str, target: str) -> str:
        own = [verdict for verdict in verdicts if (verdict.op, verdict.target) == (op, target)]
        if failed := sum(bool(verdict.problem) for verdict in own):
            return f"FAILED {failed} of {len(own)}"
        seconds = sum(verdict.seconds or 0 for verdict in own)
        return f"ok ({len(own)})" + (f" {seconds * 1e6:.1f} us" if seconds else "")

    ops = dict.fromkeys(verdict.op for verdict in verdicts)
    print_table(["op", *targets], [(op, *(cell(op, target) for target in targets)) for op in ops])
    failures = [f"{verdict.op} on {verdict.target}: {verdict.problem}" for verdict in verdicts if verdict.problem]
    click.echo("\n".join([*failures, f"{counted(len(verdicts), 'check')}, {len(failures)} failed"]))
