"""The Fortran module. It holds interfaces and constants alone, so nothing of it has to be linked."""

import re
import textwrap
from collections.abc import Iterator, Sequence

from einkern.aot.standalone.header import MARK, description, notation, wrapped
from einkern.aot.standalone.interface import Interface, Parameter, Status
from einkern.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType

_MOST_AXES = 15
_WIDTH = 112  # a line may have 132 characters, with its indent and its ampersand
_ARITHMETIC = re.compile(r"-?\w+( [-+*] \w+)*")

_TOP = """\
! {mark}
! Link with {stem}.o, and take care that compiling this file does not write over that: `gfortran -fsyntax-only`.
!
! The functions are those of {stem}.h. Dimensions are reversed, and values that are subscripts count from 0.
! `workspace` is c_null_ptr, or c_loc of an array with as many bytes as NAME_workspace gives.
! NAME_error gives the address of a C string.
module {module}
  implicit none

{statuses}

  interface
"""


def module_name(stem: str, functions: Sequence[str]) -> str:
    """Fortran lets no module have the name of a function."""
    name = stem
    while name.lower() in map(str.lower, functions):
        name += "_module"
    return name


def status_names(stem: str) -> dict[str, Status]:
    """Each module has its own, or a program that used two could name neither's."""
    return {f"{stem}_{status.name.lower()}": status for status in Status}


def fortran_module(stem: str, module: str, interfaces: Sequence[Interface]) -> str:
    statuses = "\n".join(
        f"  integer, parameter :: {name} = {status.value}" for name, status in status_names(stem).items()
    )
    bodies = "\n\n".join("\n".join(lines) for interface in interfaces for lines in _functions(interface))
    top = _TOP.format(mark=MARK, stem=stem, module=module, statuses=statuses)
    return f"{top}{textwrap.indent(bodies, '    ')}\n  end interface\nend module {module}\n"


def _functions(interface: Interface) -> Iterator[list[str]]:
    extents = {name: _declaration(Parameter(name, INT64, None)) for name in interface.extents}
    threads = {"threads": "integer(c_int), value :: threads"}
    for routine in interface.routines:
        dummies = extents | {parameter.name: _declaration(parameter) for parameter in routine.parameters}
        dummies |= {"workspace": "type(c_ptr), value :: workspace"} | threads
        notes = [f"{x.name} is {notation(x)} in C." for x in routine.parameters if _is_unlike_c(x)]
        comment = [f"! {line}" for line in description(interface, routine) + notes]
        yield comment + _function(routine.name, "integer(c_int)", dummies)
        yield _function(f"{routine.name}_workspace", "integer(c_size_t)", extents | threads)
    yield _function(f"{interface.symbol}_error", "type(c_ptr)", {"code": "integer(c_int), value :: code"})


def _function(name: str, result: str, dummies: dict[str, str]) -> list[str]:
    body = [*dummies.values(), f"{result} :: {name}"]
    kinds = sorted({kind for line in body for kind in re.findall(r"[(_](c_\w+)", line.partition("::")[0])})
    body = [f"use, intrinsic :: iso_c_binding, only: {', '.join(kinds)}", "implicit none", *body]
    head = wrapped(f"function {name}({', '.join(dummies)})", "    ", _WIDTH)
    binding = f'bind(c, name="{name}")'
    head[-1:] = [f"{head[-1]} {binding}"] if len(head[-1] + binding) < _WIDTH else [head[-1], f"    {binding}"]
    lines = [_continued(head), *(_continued(wrapped(f"  {line}", "      ", _WIDTH)) for line in body)]
    return [*lines, f"end function {name}"]


def _continued(lines: Sequence[str]) -> str:
    return " &\n".join(lines)


def _declaration(parameter: Parameter) -> str:
    if parameter.shape is None:
        return f"{_type(parameter.dtype)}, value :: {parameter.name}"
    dimensions = ", ".join(reversed(parameter.shape)) if _can_declare(parameter.shape) else "*"
    intent = "out" if parameter.is_result else "in"
    return f"{_type(parameter.dtype)}, intent({intent}) :: {parameter.name}{f'({dimensions})' if dimensions else ''}"


def _can_declare(shape: Sequence[str]) -> bool:
    """Any other array is of assumed size, which takes the same arguments."""
    numbers = [int(number) for size in shape for number in re.findall(r"\b\d+", size)]
    is_plain = all(_ARITHMETIC.fullmatch(size) and len(size) < _WIDTH // 2 for size in shape)
    return is_plain and len(shape) <= _MOST_AXES and max(numbers, default=0) <= INT32.limits[1]


def _is_unlike_c(parameter: Parameter) -> bool:
    return parameter.dtype.is_half or parameter.dtype.name == "uint8" or not _can_declare(parameter.shape or ())


def _type(dtype: DType) -> str:
    known = {BOOL: "logical(c_bool)", FLOAT32: "real(c_float)", FLOAT64: "real(c_double)"}
    return known.get(dtype, f"integer(c_int{8 * dtype.size}_t)")
