"""Plugs other libraries and built folders into the JIT, which knows none of them. Each loads when first needed."""

import os
import sys
from typing import Any

from einkern.interop.torch_operator import define_with_torch
from einkern.jit import hooks
from einkern.jit.arguments import Adapter
from einkern.jit.op import Op
from einkern.jit.sources import Job


def adapter_for(kind: type) -> Adapter | None:
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        define_with_torch()  # in case another import hook was asked before ours
        from einkern.interop.pytorch import TENSORS

        return TENSORS
    if hasattr(kind, "__dlpack__"):
        from einkern.interop.dlpack import PRODUCERS

        return PRODUCERS
    return None


def gpu_adapter() -> Adapter:
    from einkern.interop.cuda.calls import GPU_ARRAYS

    return GPU_ARRAYS


def capture(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from einkern.interop.pytorch.capture import capture

    return capture(op, args, kwargs)


def numba_type(op: Op) -> Any:
    from einkern.interop.njit import type_of

    return type_of(op)


def refuse(job: Job) -> Exception:
    from einkern.aot.misses import not_built

    return not_built(job)


def record(job: Job) -> None:
    if folder := os.environ.get("_EINKERN_RECORD"):
        from einkern.aot.recorder import note

        note(job.variant, folder)


hooks.adapter_for, hooks.gpu_adapter, hooks.capture = adapter_for, gpu_adapter, capture
hooks.numba_type, hooks.refuse, hooks.record = numba_type, refuse, record
define_with_torch()
