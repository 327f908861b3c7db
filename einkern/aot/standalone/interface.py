"""What one entry of a manifest is to C: its functions, their parameters, and the messages for their statuses."""

import enum
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from einkern.aot.standalone.identifiers import Scope
from einkern.entries import names
from einkern.entries.calls import differentiable, layouts_for, leaves_for
from einkern.entries.entry import Entry
from einkern.entries.notation import Argument
from einkern.interop.derived import chosen, pullback
from einkern.ir import affine, traverse
from einkern.ir.dtypes import DType
from einkern.ir.nodes import Apply, Expr, Extent, Symbol
from einkern.ir.operators import External
from einkern.ir.printer import show
from einkern.jit.arguments import Spec
from einkern.jit.layout import Layouts
from einkern.jit.variant import Variant
from einkern.language.checks import Check
from einkern.language.sites import here


class Status(enum.IntEnum):
    BAD_EXTENT = 1
    NO_MEMORY = 2
    OLD_CPU = 3
    FAILED_CHECK = 4  # and on: each check has its own


class Parameter(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[str, ...] | None  # None for a number, which is passed by value
    is_result: bool = False


class Routine(NamedTuple):
    """Its parameters stand for the variant's arguments, and then its results."""

    name: str
    variant: Variant
    parameters: list[Parameter]
    statuses: list[int]  # for each of the variant's checks


class Interface(NamedTuple):
    entry: Entry
    symbol: str
    extents: list[str]  # the names of the dynamic ones, which every routine takes first
    sizes: dict[Symbol, list[str | int]]  # the names and numbers that the manifest has where the trace has this symbol
    routines: list[Routine]  # forward, and perhaps backward
    conditions: list[str]  # on the extents, for people
    messages: list[str]  # by status


def function_names(symbol: str, entry: Entry) -> list[str]:
    routines = [symbol, f"{symbol}_backward"] if _has_backward(entry) else [symbol]
    return [*routines, *(f"{name}_workspace" for name in routines), f"{symbol}_error"]


def interface_of(entry: Entry, symbol: str, module: str, targets: Sequence[str]) -> Interface:
    """Traces the op. Raises `ValueError` for what C cannot call."""
    flat, leaves = leaves_for(entry, names.find_op(entry.name))
    if any(leaf.has_strides for leaf in leaves):
        raise ValueError("an exported function takes C-contiguous arrays; leave out `strides`, and transpose in the op")
    flat = flat.untraced()
    forward = flat.variant(layouts_for(flat, leaves)).general

    scope = Scope([module, *function_names(symbol, entry)])
    named = dict.fromkeys(name for leaf in leaves if isinstance(leaf.given, Spec) for _, name in leaf.given.named)
    extents = {name: scope.name(name) for name in named}
    sizes = _sizes(leaves, forward.arguments, extents)
    spell = _Speller(sizes)

    def parameters(wanted: Sequence[str], layouts: Layouts, are_results: bool) -> list[Parameter]:
        return [
            Parameter(scope.name(name), x.dtype, None if x.weak else tuple(map(spell, x.traced_shape)), are_results)
            for name, x in zip(wanted, layouts, strict=True)
        ]

    shown = flat.show(range(len(leaves))).items()
    paths = [path for key, part in shown if key not in flat.op._parameters.constant_names for path in _paths(key, part)]
    inputs, results = parameters(paths, forward.arguments, False), forward.assemble(range(len(forward.results)))
    variants = {symbol: (forward, parameters([*_paths("result", results)], forward.results, True))}
    if _has_backward(entry):
        wanted, given = differentiable(forward.arguments), tuple([x.dtype.is_float for x in forward.results])
        if not (any(wanted) and any(given)):
            raise ValueError("`backward` needs an argument that is an array of floats, and a result that is")
        seeds = tuple(chosen(forward.results, given))
        backward = flat.derived(pullback, wanted, given).trace(forward.arguments + seeds)
        cotangents = parameters(chosen([*_paths("cotangent", results)], given), seeds, False)
        gradients = parameters([f"{x.name}_gradient" for x in chosen(inputs, wanted)], backward.results, True)
        variants[f"{symbol}_backward"] = backward, cotangents + gradients

    conditions = list(dict.fromkeys(text for variant, _ in variants.values() for text in _conditions(variant, spell)))
    messages = [
        "no error",
        f"{symbol} cannot serve these extents" + (f": it needs {' and '.join(conditions)}" if conditions else ""),
        f"there is not enough memory for the workspace of {symbol}",
        f"this CPU is too old for {symbol}, which was exported for {', '.join(targets)}",
    ]
    routines = []
    for name, (variant, outputs) in variants.items():
        _require_own_code(variant)
        texts = [spell.message(check) for check in variant.run_time_checks]
        messages += [text for text in dict.fromkeys(texts) if text not in messages]
        routines.append(Routine(name, variant, inputs + outputs, list(map(messages.index, texts))))
    return Interface(entry, symbol, list(extents.values()), sizes, routines, conditions, messages)


def doubtful_lengths(variant: Variant) -> list[Expr]:
    """Those that some dynamic extents may make negative."""
    return [length for length in variant.lengths if length.bounds[0] < 0]


def _has_backward(entry: Entry) -> bool:
    return entry.backward or bool(entry.gradients)


def _sizes(leaves: Sequence[Argument], layouts: Layouts, extents: dict[str, str]) -> dict[Symbol, list[str | int]]:
    sizes: dict[Symbol, dict[str | int, None]] = {}
    for leaf, layout in zip(leaves, layouts, strict=True):
        for axis, size in enumerate(layout.traced_shape):
            if isinstance(size, Symbol) and isinstance(leaf.given, Spec):
                name = dict(leaf.given.named).get(axis)
                sizes.setdefault(size, {})[extents[name] if name else leaf.given.shape[axis]] = None
    return {symbol: list(words) for symbol, words in sizes.items()}


class _Speller:
    """Writes extents as the manifest does."""

    def __init__(self, sizes: dict[Symbol, list[str | int]]) -> None:
        self.sizes = sizes
        named = {word: Symbol(word, s.bounds) for s, words in sizes.items() for word in words if isinstance(word, str)}
        self._replacements: dict[Expr, Expr] = {
            symbol: named[word] if isinstance(word, str) else affine.index(word) for symbol, (word, *_) in sizes.items()
        }

    def __call__(self, extent: Extent) -> str:
        *definitions, text = show(traverse.replace(affine.index(extent), self._replacements)).splitlines()
        return f"({text}, where {', '.join(definitions)})" if definitions else text

    def message(self, check: Check) -> str:
        """A check within `ek.nn` has only the line that asked for the export, which must not change its bytes."""
        words = {symbol.name: str(word) for symbol, (word, *_) in self.sizes.items()}
        text = re.sub(r"\w+", lambda word: words.get(word[0], word[0]), check.summary)
        return text if check.site == here() else f"{text} (at {os.path.basename(check.site.file)}:{check.site.line})"


def _conditions(variant: Variant, spell: _Speller) -> Iterator[str]:
    for symbol, (first, *others) in spell.sizes.items():
        if isinstance(first, str):
            yield f"{symbol.bounds[0]} <= {first} <= {symbol.bounds[1]}"
        yield from (f"{first} == {other}" for other in others)
    yield from (f"{spell(length)} >= 0" for length in doubtful_lengths(variant))
    yield from (f"{spell(gap)} == 0" if gap.dtype.kind == "int" else f"not ({spell(gap)})" for gap in variant.assumed)


def _paths(name: str, part: Any) -> Iterator[str]:
    """A name for each leaf."""
    if isinstance(part, dict | list | tuple):
        keys = part if isinstance(part, dict) else getattr(part, "_fields", range(len(part)))
        for key, inner in zip(keys, part.values() if isinstance(part, dict) else part, strict=True):
            yield from _paths(f"{name}_{key}", inner)
    elif part is not None:
        yield name


def _require_own_code(variant: Variant) -> None:
    for node in traverse.nodes(*variant.tensors):
        if isinstance(node, Apply) and isinstance(node.op, External):
            raise ValueError(
                f"it calls the `ek.scalar` function {node.op.name}, whose code needs Numba; write that in the op itself"
            )
