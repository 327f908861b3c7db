"""einkern: a JIT compiler for neural-network ops."""

import os as _os
import sys as _sys
import typing as _typing

if _sys.platform == "win32" or not hasattr(_os, "register_at_fork"):
    raise ImportError("einkern runs on Linux and macOS; on Windows, use it in WSL 2")

from einkern import plugins as _plugins  # noqa: F401
from einkern.errors import (
    BoundsError as BoundsError,
    DeviceError as DeviceError,
    DivisionError as DivisionError,
    EinkernError as EinkernError,
    InternalError as InternalError,
    NotBuiltError as NotBuiltError,
    ShapeError as ShapeError,
    TraceError as TraceError,
)
from einkern.jit.arguments import spec as spec
from einkern.jit.compiled import Compiled as Compiled
from einkern.jit.op import Op as Op, op as op
from einkern.jit.sources import cache_info as cache_info
from einkern.jit.watching import debug_nans as debug_nans
from einkern.language import *  # noqa: F403
from einkern.language import habits as _habits
from einkern.runtime.threads import get_num_threads as get_num_threads, set_num_threads as set_num_threads
from einkern.transforms import (
    checkpoint as checkpoint,
    grad as grad,
    hessian as hessian,
    jacobian as jacobian,
    jvp as jvp,
    value_and_grad as value_and_grad,
    vjp as vjp,
    vmap as vmap,
)

__version__ = "0.2.0"

if _typing.TYPE_CHECKING:
    from einkern import aot as aot, nn as nn, testing as testing
    from einkern.interop.cuda.transfers import to_device as to_device
    from einkern.interop.profiling import profile as profile
    from einkern.interop.scalar import scalar as scalar
    from einkern.jit.bench import bench as bench
else:
    __all__ = [name for name, value in globals().items() if callable(value) and name[0] != "_"]
    __all__ += ["aot", "bench", "nn", "profile", "scalar", "testing", "to_device"]

    def __getattr__(name: str) -> object:
        """These are imported when they are first used."""
        match name:
            case "aot":
                import einkern.aot as found
            case "nn":
                import einkern.nn as found
            case "testing":
                import einkern.testing as found
            case "scalar":
                from einkern.interop.scalar import scalar as found
            case "bench":
                from einkern.jit.bench import bench as found
            case "profile":
                from einkern.interop.profiling import profile as found
            case "to_device":
                from einkern.interop.cuda.transfers import to_device as found
            case _:
                hint = f"; write {spelling}" if (spelling := _habits.spelling_of(name)) else ""
                raise AttributeError(f"module 'einkern' has no attribute {name!r}{hint}")
        return found

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
