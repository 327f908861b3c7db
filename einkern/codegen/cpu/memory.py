"""Loads and stores: plain, masked, gathered and scattered."""

from contextlib import nullcontext
from typing import NamedTuple, TypeAlias

from einkern.codegen.cpu.function import Function
from einkern.codegen.cpu.values import Value, constant, constants, element_of, stored_element_of, type_of
from einkern.ir.dtypes import BOOL, DType
from einkern.ir.loops import STREAMING_BYTES

LONGEST_GUARDED = 64  # lanes
LONGEST_ROW = 512  # bytes
ZEROS = f"@zeros = private unnamed_addr constant [{LONGEST_GUARDED + LONGEST_ROW // 8} x i64] zeroinitializer"
STREAM_FENCE = "call void @llvm.x86.sse.sfence()"

LaneMask: TypeAlias = Value | tuple[bool, ...]  # a plain tuple is known when compiling


class Mask(NamedTuple):
    """`each` lane's own condition; beside a constant one there may be a scalar `guard` for all the lanes."""

    each: LaneMask
    guard: Value | None = None


def load(f: Function, pointer: Value, dtype: DType, lanes: int, mask: Mask) -> Value:
    """`pointer` is that of the first lane, or a vector with one for each."""
    if _is_empty(mask.each):
        return constant(0, element_of(dtype), lanes)
    value = _load(f, pointer, dtype, lanes, mask)
    return f.compare("ne", value, 0) if dtype is BOOL else value


def store(f: Function, pointer: Value, dtype: DType, value: Value, mask: Mask) -> None:
    if _is_empty(mask.each):
        return
    value = f.convert("zext", value, stored_element_of(dtype))
    with f.branch(mask.guard, {}) if mask.guard else nullcontext():
        if run := _plain_run(f, pointer, dtype, mask.each, is_store=True):
            f.do(f"store {f.shuffle([value], run)}, {_at(f, pointer, dtype, run.start)}, align {dtype.size}")
        else:
            name = _masked("store" if pointer.lanes == 1 else "scatter", value, pointer)
            f.do(f"call void @{name}({value}, {_aligned(pointer, dtype)}, {_as_value(mask.each)})")


def or_zeros(f: Function, pointer: Value, guard: Value) -> Value:
    return f.select(guard, pointer, f.broadcast(Value("@zeros", "ptr"), pointer.lanes))


def prefetch(f: Function, pointer: Value, is_near: bool) -> None:
    f.do(f"call void @llvm.prefetch.p0({pointer}, i32 0, i32 {3 if is_near else 2}, i32 1)")


def can_stream(f: Function, base: Value) -> Value:
    return f.compare("eq", f.binary("and", f.convert("ptrtoint", base, "i64"), STREAMING_BYTES - 1), 0)


def stream(f: Function, pointer: Value, value: Value) -> None:
    """A store that neither reads its line first nor keeps it. Other threads see it only after `STREAM_FENCE`."""
    f.do(f"store {value}, {pointer}, align {STREAMING_BYTES}, !nontemporal !{{i32 1}}")


def _load(f: Function, pointer: Value, dtype: DType, lanes: int, mask: Mask) -> Value:
    element = stored_element_of(dtype)
    if mask.guard:
        pointer = or_zeros(f, pointer, mask.guard)
    if run := _plain_run(f, pointer, dtype, mask.each, is_store=False):
        source = _at(f, pointer, dtype, run.start)
        value = f.let(f"load {type_of(element, len(run))}, {source}, align {dtype.size}", element, len(run))
        picks = [lane - run.start if lane in run else len(run) for lane in range(lanes)]
        return f.shuffle([value, constant(0, element, len(run))], picks)
    zero = constant(0, element, lanes)
    name = _masked("load" if pointer.lanes == 1 else "gather", zero, pointer)
    return f.call(name, [_aligned(pointer, dtype), _opaque(f, mask.each, dtype), zero], element, lanes)


def _opaque(f: Function, mask: LaneMask, dtype: DType) -> Value:
    """On AVX2, LLVM loads every lane of a register whose mask it finds to be empty only late. The fence hides that."""
    if not isinstance(mask, Value) or f.target.has_avx512 or not _masks_are_fast(f, dtype, is_store=False):
        return _as_value(mask)
    bits = f"i{8 * dtype.size}"
    signs = f.convert("bitcast", f.convert("sext", mask, bits), "float" if dtype.size == 4 else "double")
    return f.compare("slt", f.convert("bitcast", f.intrinsic("arithmetic.fence", signs), bits), 0)


def _is_empty(mask: LaneMask) -> bool:
    return not isinstance(mask, Value) and not any(mask)


def _masks_are_fast(f: Function, dtype: DType, is_store: bool) -> bool:
    # AVX2 masks only wide elements, and its masked stores are microcoded on many of AMD's cores.
    return f.target.has_avx512 or (f.target.has_masks and dtype.size >= 4 and not is_store)


def _plain_run(f: Function, pointer: Value, dtype: DType, mask: LaneMask, is_store: bool) -> range | None:
    """The lanes of a constant mask, if they are neighbours and an unmasked access to just them is the faster."""
    if isinstance(mask, Value) or pointer.lanes > 1:
        return None
    run = range(mask.index(True), mask.index(True) + sum(mask))
    if not all(mask[lane] for lane in run):
        return None
    is_one_piece = len(run) == len(mask) or (run.start == 0 and len(run).bit_count() == 1)
    return run if is_one_piece or not _masks_are_fast(f, dtype, is_store) else None


def _at(f: Function, pointer: Value, dtype: DType, lane: int) -> Value:
    return f.advance(pointer, stored_element_of(dtype), constant(lane, "i64")) if lane else pointer


def _as_value(mask: LaneMask) -> Value:
    return mask if isinstance(mask, Value) else constants(mask, "i1")


def _aligned(pointer: Value, dtype: DType) -> str:
    return f"{pointer.type} align {dtype.size} {pointer.name}"


def _masked(access: str, value: Value, pointer: Value) -> str:
    return f"llvm.masked.{access}.{value.suffix}.{pointer._replace(element='p0').suffix}"
