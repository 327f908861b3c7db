"""From an entry to a call of an op, and back."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from einkern import transforms
from einkern.entries import literals, names, notation
from einkern.entries.entry import Entry
from einkern.jit.flat_op import FlatOp
from einkern.jit.layout import Layouts
from einkern.jit.op import Op
from einkern.jit.parameters import constant_key
from einkern.jit.variant import Request, Variant


def flat_op_for(entry: Entry, op: Op) -> tuple[FlatOp, Layouts]:
    flat, leaves = leaves_for(entry, op)
    return flat, layouts_for(flat, leaves)


def leaves_for(entry: Entry, op: Op) -> tuple[FlatOp, tuple[notation.Argument, ...]]:
    return op._parse(*arguments_for(entry, op, lambda argument: argument))


def layouts_for(flat: FlatOp, leaves: Sequence[notation.Argument]) -> Layouts:
    return flat.resolved(tuple([leaf.given for leaf in leaves]), tuple([leaf.layout for leaf in leaves]))


def arguments_for(
    entry: Entry, op: Op, make: Callable[[notation.Argument], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Their leaves come from `make`."""
    parameters = op._parameters
    constants = _tuples(entry.constants)
    constants |= {key: _literal(key, text) for key, text in entry.literals.items()}
    constants |= {key: names.find(str(name)) for key, name in entry.objects.items()}
    if strays := sorted(constants.keys() - parameters.constant_names):
        known = ", ".join(sorted(parameters.constant_names)) or "none"
        raise ValueError(f"`{strays[0]}` is not a compile-time constant of {op.__name__}, whose constants are: {known}")

    places, rest = _positions(op, constants)
    given = dict(zip(places, entry.args, strict=False))
    if extra := entry.args[len(places) :]:
        if not rest:
            raise ValueError(f"it has {len(entry.args)} args, and {op.__name__} takes only ({', '.join(places)})")
        given[rest] = extra
    if twice := sorted(entry.kwargs.keys() & {*given, *constants}):
        raise ValueError(f"`{twice[0]}` is given twice")
    given = {
        key: _tuples(value) if key in parameters.constant_names else notation.parse_tree(value, make)
        for key, value in (given | entry.kwargs).items()
    }
    return parameters.join(given, constants)


def entry_for(variant: Variant) -> Entry:
    """Raises `ValueError`, with the reason and then the remedy, for what no manifest can hold."""
    if not (request := variant.request) or not request.op:
        raise ValueError("PyTorch derived it for torch.func, forward mode or a second derivative; leave the JIT on")
    if not (name := names.name_of(request.op)):
        raise ValueError(_why_nameless(request.op))
    return entry_named(name, request)


def entry_named(name: str, request: Request) -> Entry:
    op: Op = request.op
    constants = {key: value for key, value in request.arguments.items() if key in op._parameters.constant_names}
    inputs = {key: notation.spell_tree(value) for key, value in request.arguments.items() if key not in constants}

    places, rest = _positions(op, constants)
    args = []
    while places and places[0] in inputs:
        args.append(inputs.pop(places.pop(0)))
    args += inputs.pop(rest, [])
    wanted = [place for place, is_wanted in enumerate(request.wanted) if is_wanted]
    entry = Entry(name, args, inputs, backward=bool(wanted))
    if wanted and request.wanted != differentiable(request.layouts):
        entry.gradients.append(wanted)
    for key, value in constants.items():
        _add_constant(entry, key, value)
    return entry


def differentiable(layouts: Layouts) -> tuple[bool, ...]:
    return tuple([layout.dtype.is_float and not layout.weak for layout in layouts])


def _positions(op: Op, constants: dict[str, Any]) -> tuple[list[str], str]:
    """The parameters that `args` fills, and the name of `*args`."""
    declared = op._parameters._signature.parameters
    places = [key for key, p in declared.items() if p.kind < inspect.Parameter.VAR_POSITIONAL and key not in constants]
    return places, op._parameters._extra_positions


def _tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tuples(part) for key, part in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _literal(key: str, text: Any) -> Any:
    try:
        return literals.parse(text)
    except ValueError:
        raise ValueError(f"`{key}` in `literals` must be a Python literal in a string, not {text!r}") from None


def _add_constant(entry: Entry, key: str, value: Any) -> None:
    if _is_toml(value):
        entry.constants[key] = value
        return
    with contextlib.suppress(ValueError):
        if constant_key(_literal(key, repr(value))) == constant_key(value):
            entry.literals[key] = repr(value)
            return
    if not (name := names.name_of(value)):
        raise ValueError(
            f"its constant `{key}` is a {type(value).__name__} that is neither a literal nor importable;"
            " pass a literal, or give this object a name at the top of a module"
        )
    entry.objects[key] = name


def _is_toml(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_toml(part) for key, part in value.items())
    return all(map(_is_toml, value)) if type(value) is tuple else type(value) in (bool, int, float, str)


def _why_nameless(op: Op) -> str:
    if op.__module__ in names.SCRIPTS:
        return "it is defined in __main__, which no other process can import; move it to a module and import it"
    if op.__module__ == transforms.__name__:
        return (
            f"ek.{'jvp' if op.__name__.startswith('jvp(') else 'vjp'} makes its own ops; call it inside an op of yours"
        )
    kind = "a lambda" if op.__name__ == "<lambda>" else "made inside a function"
    kind = "made by a transformation" if isinstance(op, transforms._Derived) else kind
    return f"it is {kind}, and no module holds it by name; assign it to a name at the top of a module"
