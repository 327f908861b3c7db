"""The C header."""

import re
import textwrap
from collections.abc import Iterator, Sequence

from einkern.aot.standalone.interface import Interface, Parameter, Routine, Status

MARK = "Written by `einkern export`, which will write it again."

_TYPES = {"bool": "bool", "float16": "uint16_t", "bfloat16": "uint16_t", "float32": "float", "float64": "double"}
_WIDTH = 120

_TOP = """\
// {mark}
// Link with {stem}.o, -lm and -pthread. It runs on {targets}.
//
// Arrays are C-contiguous, and a result overlaps no other array. Half types are passed as their bits.
// `threads` counts the caller, and 0 means every core that it may run on. It changes no result.
// `workspace` has at least as many bytes as NAME_workspace gives for the same extents and threads, at any alignment.
// Calls that run at the same time need one each. If it is null, the call allocates one.
// A function returns 0, or a status that NAME_error describes. Its results are then of no use.

#ifndef EINKERN_DECLARES_{first}
#define EINKERN_DECLARES_{first}

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Each check in an op, such as that of a subscript, has its own status from EINKERN_FAILED_CHECK up.
{statuses}

#ifdef __cplusplus
extern "C" {{
#endif"""
_BOTTOM = """\
#ifdef __cplusplus
}
#endif

#endif
"""


def header(stem: str, targets: Sequence[str], interfaces: Sequence[Interface]) -> str:
    statuses = "\n".join(f"#define EINKERN_{status.name} {status.value}" for status in Status)
    top = _TOP.format(mark=MARK, stem=stem, targets=" or ".join(targets), first=interfaces[0].symbol, statuses=statuses)
    return "\n\n".join([top, *(part for interface in interfaces for part in _declarations(interface)), _BOTTOM])


def declaration(interface: Interface, routine: Routine) -> str:
    parameters = [*_extents(interface), *map(_parameter, routine.parameters), "void *workspace", "int threads"]
    return f"int {routine.name}({', '.join(parameters)});"


def description(interface: Interface, routine: Routine) -> list[str]:
    """What a routine computes, in lines of plain ASCII."""
    entry, is_backward = interface.entry, routine.name != interface.symbol
    constants = [f"{key}={value}" for key, value in (entry.constants | entry.literals | entry.objects).items()]
    title = ("The gradients of " if is_backward else "") + entry.name
    title += f", with {', '.join(constants)}." if constants else "."
    title += f" It needs {' and '.join(interface.conditions)}." if interface.conditions else ""
    return textwrap.wrap(re.sub(r"[^ -~]|\\", "?", title), _WIDTH - 8)


def wrapped(text: str, indent: str, width: int = _WIDTH) -> list[str]:
    """Broken only after commas."""
    glued = re.sub(r"(?<!,) ", "\0", text)
    lines = textwrap.wrap(glued, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def _declarations(interface: Interface) -> Iterator[str]:
    for routine in interface.routines:
        width = max((len(parameter.name) for parameter in routine.parameters), default=0)
        table = [f"  {'out' if x.is_result else 'in':3}  {x.name:{width}}  {notation(x)}" for x in routine.parameters]
        sizing = f"size_t {routine.name}_workspace({', '.join([*_extents(interface), 'int threads'])});"
        comment = [f"// {line}" for line in description(interface, routine) + table]
        yield "\n".join([*comment, *wrapped(declaration(interface, routine), "    "), *wrapped(sizing, "    ")])
    yield f"const char *{interface.symbol}_error(int code);"


def notation(parameter: Parameter) -> str:
    """As a manifest has it."""
    return parameter.dtype.kind if parameter.shape is None else f"{parameter.dtype}[{', '.join(parameter.shape)}]"


def _extents(interface: Interface) -> list[str]:
    return [f"int64_t {name}" for name in interface.extents]


def _parameter(parameter: Parameter) -> str:
    kind = _TYPES.get(parameter.dtype.name, f"{parameter.dtype}_t")
    if parameter.shape is None:
        return f"{kind} {parameter.name}"
    return f"{'' if parameter.is_result else 'const '}{kind} *{parameter.name}"
