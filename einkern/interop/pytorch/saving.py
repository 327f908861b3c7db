"""How a saved graph names an op and its constants, and which ops of another process that may mean."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from einkern.entries import names
from einkern.entries.calls import entry_named, flat_op_for
from einkern.entries.entry import Entry
from einkern.errors import TraceError
from einkern.interop.pytorch.private import jit_tracer
from einkern.interop.pytorch.sizes import Axes
from einkern.jit.flat_op import FlatOp
from einkern.jit.layout import Layouts
from einkern.jit.op import LIVE_OPS, Op
from einkern.jit.variant import Request
from einkern.runtime import cache

FORMAT = 1


def is_saving() -> bool:
    return torch.compiler.is_exporting() or bool(jit_tracer())


def address_of(request: Request, axes: Axes) -> dict[str, Any]:
    address = {"format": FORMAT, "release": cache.release(), "axes": axes}
    if request.op is None:
        return address | {"obstacle": "PyTorch derived it, for torch.func or a gradient"}
    try:
        entry = entry_named(names.name_of(request.op) or "", request)
    except ValueError as problem:
        return address | {"obstacle": str(problem)}
    return address | {
        "qualname": _qualname(request.op),
        "entry": {key: part for key, part in dataclasses.asdict(entry).items() if part},
    }


def candidates(address: dict[str, Any]) -> Iterator[tuple[FlatOp, Layouts]]:
    """The op that importing finds, and then each that this process has made under the same name.

    If there is none, it raises `ValueError` with the reason.
    """
    if address.get("format", FORMAT) != FORMAT:
        raise ValueError("a later einkern saved it, in a format that this one cannot read; upgrade")
    if "entry" not in address:
        raise ValueError(address.get("obstacle", "only torch.export and torch.jit.trace make graphs that can be saved"))
    entry = Entry(**address["entry"])
    reason = f"no op here is called {address['qualname']}; make it before the graph runs"
    ops = [op for held in list(LIVE_OPS.values()) if (op := held()) and _qualname(op) == address["qualname"]]
    try:
        ops = [names.find_op(entry.name), *ops] if entry.name else ops
    except ValueError as problem:
        reason = str(problem)
    if not ops:
        raise ValueError(reason)
    for op in dict.fromkeys(ops):
        with contextlib.suppress(ValueError, TraceError):  # it has other parameters
            yield flat_op_for(entry, op)


def _qualname(op: Op) -> str:
    return getattr(op, "__qualname__", op.__name__)
