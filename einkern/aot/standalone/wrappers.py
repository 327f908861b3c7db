"""The functions that C calls, in LLVM IR. They check the extents, choose a target, fill a frame and enter the runtime.

Each is called `public.NAME` here and its helpers `op.NAME.*`, so that no name of a user's can meet the runtime's.
"""

import ctypes
from collections.abc import Iterator, Sequence

from einkern.aot.standalone.constants import Constants
from einkern.aot.standalone.interface import Interface, Routine, Status, doubtful_lengths
from einkern.aot.standalone.kernels import Part
from einkern.aot.standalone.sizes import evaluate
from einkern.codegen.cpu.function import Function
from einkern.codegen.cpu.values import Value, constant, element_of
from einkern.ir import affine, formulas
from einkern.ir.dtypes import BOOL
from einkern.ir.loops import ALIGNMENT
from einkern.ir.nodes import Extent
from einkern.ir.target import Target
from einkern.language.checks import PASSED
from einkern.runtime import records
from einkern.runtime.executable import ADDRESSABLE_BYTES

PUBLIC = "public."

_MADV_DONTNEED, _MADV_HUGEPAGE = 4, 14
_NEW_CALL = f"%call = alloca [{ctypes.sizeof(records.Call)} x i8], align 8"


class Wrapper:
    """Of one routine. It has a part for each target, the best first."""

    def __init__(
        self, interface: Interface, routine: Routine, parts: Sequence[Part], constants: Constants, baseline: Target
    ) -> None:
        self._interface, self._routine, self._parts, self._constants = interface, routine, parts, constants
        self._name, self._variant, self._baseline = f"op.{routine.name}", routine.variant, baseline
        self._extents = {name: Value(f"%extent{n}", "i64") for n, name in enumerate(interface.extents)}
        self._symbols = [self._size(interface.sizes[symbol][0]) for symbol in self._variant.sizes]
        self.frozen_bytes = max(part.image.frozen_bytes for part in parts)

    def definitions(self) -> Iterator[str]:
        yield f"@{self._name}.frozen = internal global [{self.frozen_bytes} x i8] zeroinitializer, align {ALIGNMENT}"
        yield f"@{self._name}.is_prepared = internal global i8 0"
        for level, part in enumerate(self._parts):
            yield from (f"declare void @{name}(ptr, ptr)" for name in (part.run, *part.prepare))
            yield self._prepare(level, part)
        yield from (self._plan(), self._workspace(), self._call())

    def _size(self, word: str | int) -> Value:
        return self._extents[word] if isinstance(word, str) else constant(word, "i64")

    def _head(self, kind: str, name: str, *rest: object) -> str:
        return f"{kind} @{name}({', '.join(map(str, [*self._extents.values(), *rest]))})"

    def _prepare(self, level: int, part: Part) -> str:
        f, addresses = Function(self._baseline), self._constants.addresses(self._variant)
        sizes = self._constants.releasable(self._variant)
        f.do(f"call void @advise(ptr @{self._name}.frozen, i64 {part.image.frozen_bytes}, i32 {_MADV_HUGEPAGE})")
        for piece, spent in part.prepare.items():
            f.do(f"call void @{piece}(ptr %frame, ptr %team)")
            for slot in spent:
                f.do(f"call void @advise({addresses[slot]}, i64 {sizes[slot]}, i32 {_MADV_DONTNEED})")
        return f.definition(f"internal void @{self._name}.{level}.prepare(ptr %frame, ptr %team)")

    def _plan(self) -> str:
        """Fills a `records.Call` and returns 0, or returns a status. Its tests are those of `Variant.admits`."""
        f, variant = Function(self._baseline), self._variant
        bad_extent, no_memory = Status.BAD_EXTENT.name, Status.NO_MEMORY.name

        def require(extent: Extent, predicate: str, limit: int) -> None:
            value = evaluate(f, formulas.spell(extent, list(variant.sizes)), self._symbols, bad_extent)
            f.leave_unless(f.compare(predicate, value, limit), bad_extent)

        for symbol, (first, *others) in self._interface.sizes.items():
            require(symbol, "sge", symbol.bounds[0])
            require(symbol, "sle", symbol.bounds[1])
            for other in others:
                f.leave_unless(f.compare("eq", self._size(first), self._size(other)), bad_extent)
        for gap in variant.assumed:
            require(gap, "eq", 0)
        for length in doubtful_lengths(variant):
            require(length, "sge", 0)
        for layout in variant.results:
            require(affine.product(layout.dtype.size, *layout.traced_shape), "ult", ADDRESSABLE_BYTES)

        slots = variant.first_output_slot + len(variant.tensors) + len(self._symbols)
        f.do(f"store i64 {slots}, ptr %call->workspace_slot")
        f.do(f"store ptr @{self._name}.is_prepared, ptr %call->is_prepared")
        chosen = f.call("choose_level", [], "i32")
        for level, (image, run, _) in enumerate(self._parts):
            f.leave_unless(f.compare("eq", chosen, level), lower := f.fresh("lower"))
            workspace, scratch = (
                evaluate(f, size, self._symbols, no_memory) for size in (image.workspace_bytes, image.scratch_bytes)
            )
            f.leave_unless(f.compare("ult", f.binary("or", workspace, scratch), ADDRESSABLE_BYTES), no_memory)
            lines = f.binary("and", f.binary("add", scratch, records.LINE_BYTES - 1), -records.LINE_BYTES)
            f.do(f"store {workspace}, ptr %call->workspace_bytes")
            f.do(f"store {lines}, ptr %call->scratch_bytes")
            f.do(f"store {constant(image.parallel, 'i1')}, ptr %call->parallel")
            f.do(f"store ptr @{run}, ptr %call->run")
            f.do(f"store ptr @{self._name}.{level}.prepare, ptr %call->prepare")
            f.leave(_status(0), lower)
        f.leave(_status(Status.OLD_CPU), bad_extent)
        f.leave(_status(Status.BAD_EXTENT), no_memory)
        return f.definition(self._head("internal i32", f"{self._name}.plan", "ptr %call"), _status(Status.NO_MEMORY))

    def _planned(self, f: Function) -> Value:
        """Goes to the label `refused` unless the status that it gives is 0."""
        f.do(_NEW_CALL)
        status = f.call(f"{self._name}.plan", [*self._extents.values(), "ptr %call"], "i32")
        f.leave_unless(f.compare("eq", status, 0), "refused")
        return status

    def _workspace(self) -> str:
        f = Function(self._baseline)
        self._planned(f)
        f.leave(f.call("memory_needed", ["ptr %call", "i32 %threads"], "i64"), "refused")
        return f.definition(
            self._head("i64", f"{PUBLIC}{self._routine.name}_workspace", "i32 %threads"), constant(0, "i64")
        )

    def _call(self) -> str:
        f, count = Function(self._baseline), len(self._variant.arguments)
        parameters, cells = [], []
        for n, parameter in enumerate(self._routine.parameters):
            if parameter.shape is None:
                # A caller need only set the lowest byte of a bool.
                value = Value(f"%number{n}", "i8" if parameter.dtype is BOOL else element_of(parameter.dtype))
                cell = f.let("alloca i64, align 8", "ptr")
                f.do(f"store {value}, {cell}")
            else:
                value = cell = Value(f"%array{n}", "ptr")
            parameters.append(value)
            cells.append(cell)
        outcomes = [f.let("alloca i64, align 8", "ptr") for _ in self._routine.statuses]
        frozen = self._constants.addresses(self._variant).values()
        slots = [*cells[:count], *frozen, *cells[count:], *outcomes, *self._symbols]
        slots += ["ptr null", f"ptr @{self._name}.frozen"]
        frame = f.let(f"alloca i64, i64 {len(slots)}, align 8", "ptr")

        status = self._planned(f)
        for slot, content in enumerate(slots):
            f.do(f"store {content}, {f.advance(frame, 'i64', constant(slot, 'i64'))}")
        ran = f.call("run", ["ptr %call", frame, "ptr %workspace", "i32 %threads"], "i1")
        result = _status(0)
        for outcome, failure in reversed(list(zip(outcomes, self._routine.statuses, strict=True))):
            result = f.select(f.compare("eq", f.let(f"load i64, {outcome}", "i64"), PASSED), result, failure)
        f.leave(f.select(ran, result, Status.NO_MEMORY), "refused")
        head = self._head("i32", PUBLIC + self._routine.name, *parameters, "ptr %workspace", "i32 %threads")
        return f.definition(head, status)


def error_function(interface: Interface, baseline: Target) -> Iterator[str]:
    f, texts = Function(baseline), []
    for n, message in enumerate([*interface.messages, f"{interface.symbol} has no such status"]):
        content = message.encode(errors="replace") + b"\0"
        texts.append(Value(f"@op.{interface.symbol}.message{n}", "ptr"))
        escaped = "".join(f"\\{byte:02X}" for byte in content)
        yield f'{texts[-1].name} = private constant [{len(content)} x i8] c"{escaped}"'
    found = texts.pop()
    for status, text in enumerate(texts):
        found = f.select(f.compare("eq", Value("%code", "i32"), status), text, found)
    yield f.definition(f"ptr @{PUBLIC}{interface.symbol}_error(i32 %code)", found)


def _status(status: int) -> Value:
    return constant(status, "i32")
