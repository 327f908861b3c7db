"""An op at one signature: its trace, and the program that the compiler takes."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from einkern.errors import ShapeError, TraceError
from einkern.ir import formulas, traverse
from einkern.ir.nodes import Expr, Extent, Program, Ragged, Scan, Scatter, Sort, Stage, Symbol, Tensor
from einkern.jit.arguments import Item
from einkern.jit.layout import Layouts, NumpyArray, Sizes, result_layout
from einkern.language import tracing
from einkern.language.checks import Check
from einkern.language.sites import error, reporting_bugs
from einkern.language.splicing import splice
from einkern.language.tree import leaves_like, unflatten
from einkern.language.value import Value
from einkern.runtime.executable import Executable, require_addressable
from einkern.runtime.image import Image

Record = Callable[[Sequence[tracing.Parameter]], tracing.Traced]

_LONGEST_TEXT = 120  # of one argument in a message


class Request(NamedTuple):
    """The call that a variant serves, from which a manifest's entry can be written."""

    op: Any  # None for one that a transform derived
    arguments: dict[str, Any]  # by name, with layouts for leaves
    layouts: Layouts
    wanted: tuple[bool, ...] = ()  # the gradients, if the variant is half of one


class Variant:
    """Its outputs are the op's results, then one integer for each run-time check."""

    request: Request | None = None

    def __init__(
        self,
        name: str,
        record: Record,
        arguments: Layouts,
        texts: dict[str, str],
        reason: str,
        symbols: Iterable[Symbol] = (),
    ) -> None:
        """Calls `record`. `texts` shows each argument; `reason` says why this one is new.

        `symbols` are any that the trace may use besides the extents of the arguments.
        """
        self.name, self.arguments, self.texts, self.reason = name, arguments, texts, reason
        parameters, start = parameters_for(arguments), time.monotonic()
        traced, self.record = record(parameters), record
        self.seconds = time.monotonic() - start
        self.structure, self._checks = traced.structure, traced.checks
        self._inputs = (*(parameter.array for parameter in parameters), *(array for array, _ in traced.captured))
        self.frozen = [values for _, values in traced.captured]
        self.tensors = (*traced.results, *(check.tensor for check in traced.checks))
        extents = [size for layout in arguments for size in layout.extents or () if not isinstance(size, int)]
        self._symbols = tuple(symbols)
        self.lengths = _dynamic_lengths(self.tensors) if extents or self._symbols else []
        self.assumed = traced.assumed
        parts = traverse.subexpressions(*extents, *self.lengths, *self._symbols)
        self.sizes: Sizes = {symbol: symbol.typical for symbol in parts if isinstance(symbol, Symbol)}
        self._general: Variant | None = None
        layouts = [result_layout(t.dtype, t.shape, arguments) for t in self.tensors]
        self.results, self.checks = tuple(layouts[: len(traced.results)]), tuple(layouts[len(traced.results) :])
        for layout in () if self.sizes else self.results:
            require_addressable(layout.size_in_bytes, f"a result of {name}, {layout}")
        self.built: dict[Hashable, Any] = {}  # by `sources`
        self.loaded: dict[Hashable, Any] = {}

    @property
    def call(self) -> str:
        return f"{self.name}({', '.join(f'{name}={abridge(text)}' for name, text in self.texts.items())})"

    @property
    def run_time_checks(self) -> Sequence[Check]:
        return self._checks

    @property
    def first_output_slot(self) -> int:
        return len(self._inputs)

    def at(self, arguments: Layouts) -> Variant:
        """The same trace, for arguments with other strides."""
        with reporting_bugs():
            return Variant(self.name, self.record, arguments, self.texts, self.reason, self._symbols)

    def admits(self, sizes: Sizes) -> bool:
        """Whether the trace holds at `sizes`: its assumptions do, and no extent is negative."""
        return (
            all(symbol.bounds[0] <= size <= symbol.bounds[1] for symbol, size in sizes.items())
            and not any(formulas.value(gap, sizes) for gap in self.assumed)
            and all(formulas.value(length, sizes) >= 0 for length in self.lengths)
        )

    def sized(self, sizes: Sizes) -> Variant:
        """This variant with numbers for its dynamic extents. The two share their trace and their code."""
        sized = copy.copy(self)
        sized._general, sized.sizes = self, {symbol: sizes[symbol] for symbol in self.sizes}
        sized.arguments, sized.results = (tuple(x.at(sizes) for x in group) for group in (self.arguments, self.results))
        for layout in sized.results:
            require_addressable(layout.size_in_bytes, f"a result of {self.name}, {layout}")
        return sized

    def with_frozen(self, arrays: Sequence[NumpyArray]) -> Variant:
        """The same code, with these for the first of the frozen arrays."""
        other = copy.copy(self)
        other.frozen, other.loaded = [*arrays, *self.frozen[len(arrays) :]], {}
        return other

    def splice(self, arguments: Sequence[Value]) -> list[Value]:
        """Its results, as values of the trace that is being recorded."""
        return splice(self.tensors[: len(self.results)], self._checks, self._inputs, arguments, self.frozen)

    @property
    def general(self) -> Variant:
        return self._general or self

    def generalised(self, results: Layouts) -> Layouts:
        """What these layouts of its results are to `general`."""
        if not self._general:
            return results
        triples = zip(results, self.results, self._general.results, strict=True)
        return tuple(own if given == usual else given.with_extents(own.traced_shape) for given, usual, own in triples)

    def link(self, image: Image, results: Layouts, exports: Sequence[str] = ()) -> Executable:
        symbols = len(self.sizes) + sum(layout.strides.count(None) for layout in self.arguments + results)
        return Executable(image, len(self.arguments), self.frozen, len(self.tensors), symbols, exports)

    def interpret(self, items: Sequence[Item]) -> Any:
        from einkern.ir.interpreter import interpret

        inputs = [np.asarray(item, layout.dtype.numpy) for item, layout in zip(items, self.arguments, strict=True)]
        with reporting_bugs():
            outputs = interpret(self.tensors, dict(enumerate(inputs + self.frozen)), self.sizes)
        return self.assemble(self.verified(outputs))

    def verified(self, outputs: Sequence[Any]) -> Sequence[Any]:
        """`outputs` without the outcomes of the checks, which come last, unless one of those failed."""
        count = len(outputs) - len(self._checks)
        for check, outcome in zip(self._checks, outputs[count:], strict=True):
            check.verify(int(outcome))
        return outputs[:count]

    def assemble(self, results: Sequence[Any], /) -> Any:
        return unflatten(self.structure, results)

    def leaves_of(self, out: Any) -> list[Any]:
        """The arrays in `out`, in the order of the results."""
        leaves = leaves_like(self.structure, out)
        if leaves is None:
            results = abridge(repr(self.assemble(self.results)))
            raise error(ShapeError, f"`out` must have the structure of what {self.name} returns: {results}")
        return leaves

    def program(self, results: Layouts) -> Program:
        if self._general:
            return self._general.program(self.generalised(results))
        outputs = tuple(layout.as_array(slot) for slot, layout in enumerate(results + self.checks, len(self._inputs)))
        strides = [step for array in self._inputs + outputs for step in array.strides if isinstance(step, Symbol)]
        return Program(self._inputs, outputs, self.tensors, tuple(dict.fromkeys([*self.sizes, *strides])))


def parameters_for(arguments: Layouts) -> list[tracing.Parameter]:
    return [tracing.Parameter(layout.as_array(slot), layout.weak) for slot, layout in enumerate(arguments)]


def _dynamic_lengths(roots: Sequence[Tensor]) -> list[Expr]:
    found: list[Extent] = []
    for node in traverse.nodes(*roots):
        found += node.shape if isinstance(node, Tensor) else [node.length] if isinstance(node, Scan) else []
        axes = node.over if isinstance(node, Stage | Scatter) else [node.along] if isinstance(node, Sort) else []
        found += [axis.extent for axis in axes]
    lengths = [extent for extent in dict.fromkeys(found) if not isinstance(extent, int | Ragged)]
    if odd := [length for length in lengths if not formulas.can_spell(length)]:
        raise error(TraceError, f"an extent must be integer arithmetic on dynamic ones, and {odd[0]} is not")
    return lengths


def abridge(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _LONGEST_TEXT else line[: _LONGEST_TEXT - 3] + "..."
