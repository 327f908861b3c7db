"""`public_surface.txt` lists what every later release must keep. Run this file to print today's list."""

import inspect
import re
from pathlib import Path

import click

import einkern as ek
from einkern.cli import main

# These classes have other attributes, which are the compiler's own.
MEMBERS = {
    ek.Op: "compile defvjp reference retrace",
    ek.Compiled: "explain kernels source workspace_bytes",
    ek.Index: "extent name",
    ek.Value: "T all any argmax argmin argsort astype at clip copy cumprod cumsum dtype flatten mT max mean min ndim"
    " padded prod ravel reshape round shape size squeeze std sum swapaxes transpose var view",
}


def describe(name, thing):
    if isinstance(thing, type) and issubclass(thing, Exception):
        return f"{name}: {', '.join(base.__name__ for base in thing.__bases__)}"
    if not callable(thing) or thing in MEMBERS:
        return name
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(thing).parameters.values()]
    return name + re.sub(r"<.*?(?<!lambda)>", "...", str(inspect.Signature(parameters)))


def commands(name, command):
    options = [word for each in command.params if isinstance(each, click.Option) for word in each.opts]
    yield " ".join([name, *options])
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", inner)


def surface():
    for module in (ek, ek.nn, ek.aot, ek.testing):
        yield from (describe(f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)
    for owner, names in MEMBERS.items():
        yield from (describe(f"{owner.__name__}.{name}", getattr(owner, name)) for name in names.split())
    yield from commands("$ einkern", main)
    for path in Path(ek.__file__).parent.rglob("*.py"):
        yield from re.findall(r'"(EINKERN_[A-Z_]+)"', path.read_text())


def test_nothing_public_is_lost_or_added_unnoticed():
    assert sorted(set(surface())) == Path(__file__).with_name("public_surface.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*sorted(set(surface())), sep="\n")
