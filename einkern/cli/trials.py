"""The calls that `einkern check` makes: from `ek.nn`'s table, from a manifest, or with made-up arguments."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import einkern as ek
from einkern.aot.manifest import Manifest
from einkern.entries import names
from einkern.entries.calls import arguments_for
from einkern.entries.entry import Entry
from einkern.entries.notation import Argument
from einkern.jit.arguments import Spec
from einkern.testing import cases

_SIZES = (37, 19, 9, 5, 3)  # of every axis, by rank: odd, so that vectors have tails
_DYNAMIC_SIZE = 5


class Trial(NamedTuple):
    name: str
    op: ek.Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def trials_for(subjects: Sequence[str], args: Sequence[str]) -> Iterator[Trial]:
    table = [*cases.CASES, *cases.OPTIMISERS]
    if not subjects:
        yield from (_from_table(case) for case in table if case.sample)
    for subject in subjects:
        own = [case for case in table if subject in (case.name, f"einkern.nn:{case.name}")]
        if subject.endswith(".toml"):
            yield from _from_manifest(Manifest.read(Path(subject)))
        elif own and not args:
            yield from map(_from_table, own)
        else:
            try:
                with names.searching([Path.cwd()]):
                    name = f"einkern.nn:{subject}" if own and ":" not in subject else subject
                    yield from [_from_entry(Entry(name, list(args)))] if args else _guessed(name)
            except (ValueError, ek.EinkernError) as problem:
                raise ek.EinkernError(f"{subject}: {str(problem).splitlines()[0]}") from problem


def _from_table(case: cases.Case) -> Trial:
    args, kwargs = case.call(lambda *args, **kwargs: (args, kwargs), [x.astype("float32") for x in case.floats()])
    return Trial(case.name, getattr(ek.nn, case.name), args, kwargs)


def _from_manifest(manifest: Manifest) -> Iterator[Trial]:
    with manifest.searching(manifest.path.parent):
        for number, entry in enumerate(manifest.entries):
            with manifest.blaming(number):
                trial = _from_entry(entry)
            yield trial


def _from_entry(entry: Entry) -> Trial:
    op, random = names.find_op(entry.name), np.random.default_rng(0)
    args, kwargs = arguments_for(entry, op, lambda argument: _made_up(argument, random))
    op.reference(*args, **kwargs)  # a mistake in the arguments is not a mismatch
    return Trial(entry.name, op, args, kwargs)


def _guessed(name: str) -> list[Trial]:
    """Float arrays of one shape for the parameters that have no default, at each rank that the op takes."""
    parameters = inspect.signature(names.find_op(name).__wrapped__).parameters.values()
    count = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    trials = []
    for rank, size in enumerate(_SIZES, 1):
        with contextlib.suppress(Exception):  # the body may object in any way
            trials.append(_from_entry(Entry(name, [f"float32{[size] * rank}"] * count)))
    if not trials:
        raise ValueError("it does not take float arrays of one shape; give each argument with --arg, or use a manifest")
    return trials


def _made_up(argument: Argument, random: np.random.Generator) -> Any:
    """Integers are 0 or 1, so that they serve as subscripts."""
    layout = argument.layout
    if not isinstance(argument.given, Spec):
        return {"float": 0.5, "int": 1, "bool": True}[layout.dtype.kind]
    shape = [_DYNAMIC_SIZE if axis in dict(argument.given.named) else size for axis, size in enumerate(layout.shape)]
    values = random.standard_normal(shape) if layout.dtype.is_float else random.integers(0, 2, shape)
    return np.asarray(values).astype(layout.dtype.numpy)
