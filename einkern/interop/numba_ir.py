"""What Numba makes of a scalar function, cut down to one LLVM function that is the same text in every process."""

import ctypes
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np

from einkern.codegen.cpu.function import Function
from einkern.codegen.cpu.values import Value, element_of, stored_element_of
from einkern.errors import TraceError
from einkern.interop.releases import private_parts_of
from einkern.ir.dtypes import BOOL, DTYPES, INT64, DType
from einkern.ir.operators import External
from einkern.language.sites import error
from einkern.runtime.lock import LOCK
from einkern.runtime.targets import host_target

with private_parts_of(numba):
    from numba.core.errors import NumbaError
    from numba.np.numpy_support import from_dtype

_RAISES = "einkern_raises"  # never defined: it stays in a module only if LLVM cannot rule a raise out
_MANGLED = re.compile(r"_ZN\w+")  # holds a count of the functions compiled so far
_PREAMBLE = re.compile(r"^(;|source_filename|target ).*\n", re.MULTILINE)


def jit(function: Callable[..., Any]) -> Any:
    return numba.njit(function, error_model="numpy", boundscheck=False, debug=False, no_cfunc_wrapper=True)


def compile_scalar(dispatcher: Any, dtypes: Sequence[DType]) -> tuple[DType, str, Callable[..., Any]]:
    """The type of the result, the LLVM IR, and the same function on NumPy arrays."""
    name, parameters = dispatcher.__name__, tuple(from_dtype(dtype.numpy) for dtype in dtypes)
    try:
        dispatcher.compile(parameters)
    except NumbaError as problem:
        raise error(TraceError, f"Numba cannot compile the scalar {name} for {list(dtypes)}: {problem}") from None
    with private_parts_of(numba):
        compiled = dispatcher.overloads[parameters]
        returned, entry_point = numba.types.unliteral(compiled.signature.return_type), compiled.entry_point
        stored = str(compiled.target_context.get_data_type(returned))
        text, callee = compiled.library.get_llvm_str(), compiled.fndesc.mangled_name
    if not isinstance(returned, numba.types.Integer | numba.types.Float | numba.types.Boolean):
        raise error(TraceError, f"the scalar {name} must return one real number on every path, not {returned}")
    dtype = DTYPES.get(str(returned), INT64)

    with LOCK:
        module = _alone(text + _entry(callee, dtypes, stored, dtype))
    if objection := _objection_to(module):
        raise error(TraceError, f"the scalar {name} {objection}")
    numbers: dict[str, str] = {}
    source = _MANGLED.sub(lambda found: numbers.setdefault(found[0], f"part{len(numbers)}"), str(module))

    def at_one_point(*args: float) -> Any:
        try:
            result = entry_point(*args)
        except Exception:
            return math.nan
        return INT64.wrap(result) if dtype is INT64 else result

    def evaluate(*arrays: Any) -> Any:
        return np.asarray(np.frompyfunc(at_one_point, len(arrays), 1)(*arrays)).astype(dtype.numpy)

    return dtype, _PREAMBLE.sub("", source), evaluate


def _entry(callee: str, dtypes: Sequence[DType], stored: str, dtype: DType) -> str:
    """Calls in Numba's convention: bools are bytes, the result comes through memory, and a status is returned."""
    f, element = Function(host_target()), element_of(dtype)
    parameters = [Value(f"%in{position}", element_of(each)) for position, each in enumerate(dtypes)]
    args = [f.convert("zext", value, stored_element_of(each)) for value, each in zip(parameters, dtypes, strict=True)]
    place, exception = f.let(f"alloca {stored}", "ptr"), f.let("alloca ptr", "ptr")
    raised = f.compare("ne", f.call(f'"{callee}"', [place, exception, *args], "i32"), 0)
    result = f.convert("trunc" if dtype is BOOL else "zext", f.let(f"load {stored}, {place}", stored), element)
    if dtype.is_float:
        result = f.select(raised, math.nan, result)
    else:
        with f.branch(raised, {}):
            f.do(f"call void @{_RAISES}()")
    head = f"define {element} @{External.ENTRY}({', '.join(map(str, parameters))}) {{"
    return "\n".join([f"declare void @{_RAISES}()", head, "entry:", *f.region.lines, f"ret {result}", "}"])


def _alone(source: str) -> Any:
    """The entry, with all that it calls inlined and all else removed."""
    module = llvm.parse_assembly(re.sub(r"\bnoinline\b", "alwaysinline", source), llvm.create_context())
    for value in (*module.functions, *module.global_variables):
        if value.name != External.ENTRY and not value.is_declaration:
            value.linkage = "internal"
    machine = llvm.Target.from_default_triple().create_target_machine()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    builder.getModulePassManager().run(module, builder)
    return module


def _objection_to(module: Any) -> str | None:
    values = [*module.functions, *module.global_variables]
    needs = [value.name for value in values if value.is_declaration and not value.name.startswith("llvm.")]
    if any(name.startswith("NRT_") for name in needs):
        return "makes an array, a list or a string, and a kernel cannot allocate"
    if any(name.startswith(("Py", "_Py")) for name in needs):
        return "prints or calls Python, and a kernel cannot"
    if " inttoptr " in str(module) or any(value.name.startswith("numba.dynamic") for value in values):
        return "holds an address, such as that of a large array or a C function, which cannot be cached"
    if _RAISES in needs:
        return "may raise, which gives NaN in a kernel, so it must return a float"
    process = ctypes.CDLL(None)
    if missing := [name for name in needs if not hasattr(process, name)]:
        return f"needs {', '.join(missing)} from Numba's own library, which kernels do not link"
    return None
