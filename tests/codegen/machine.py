"""Runs hand-built plans on this CPU, with no compiler and no runtime in between."""

import ctypes
import itertools
import mmap

import llvmlite.binding as llvm
import numpy as np

from einkern.codegen.cpu import assemble, emit_module
from einkern.ir import affine
from einkern.ir.dtypes import DTYPES
from einkern.ir.loops import Buffer, Fetch, Kernel, Loop, Plan, Shuffle, Store, Write
from einkern.ir.nodes import Axis
from einkern.runtime.targets import missing_features, target_named

TARGETS = [target_named(name) for name in ("x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64")]
RUNNABLE = [target for target in TARGETS if not missing_features(target)]

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
_JIT = llvm.create_lljit_compiler(use_jit_link=True)
_serials = itertools.count()
_ADDRESS = ctypes.c_void_p
_KERNEL = ctypes.CFUNCTYPE(None, _ADDRESS, _ADDRESS, ctypes.c_int64)


def load(plan, target):
    """A function of the plan's arrays and symbols. The process's own symbols are hidden, so a libm call fails."""
    builder = llvm.JITLibraryBuilder().add_object_img(assemble(emit_module(plan, target), target))
    library = builder.export_symbol("einkern_run").export_symbol("einkern_prepare").link(_JIT, f"t{next(_serials)}")
    workspace, scratch, frozen = (
        np.zeros(size + 1, np.uint8) for size in (plan.workspace_bytes, plan.scratch_bytes, plan.frozen_bytes)
    )

    @ctypes.CFUNCTYPE(None, _ADDRESS, _KERNEL, _ADDRESS, ctypes.c_int64)
    def launch(team, kernel, frame, tasks):
        for task in reversed(range(tasks)):
            kernel(frame, scratch.ctypes.data, task)

    def run(*args):
        cells = [arg if isinstance(arg, int) else arg.ctypes.data for arg in (*args, workspace, frozen)]
        frame = np.array(cells + [0] * 16, np.int64)
        team = np.array([ctypes.cast(launch, _ADDRESS).value, scratch.ctypes.data, 0, 1], np.int64)
        for entry in ("einkern_prepare", "einkern_run"):
            ctypes.CFUNCTYPE(None, _ADDRESS, _ADDRESS)(library[entry])(frame.ctypes.data, team.ctypes.data)

    return run


def argument(slot, dtype):
    return Buffer(f"array{slot}", dtype, "argument", slot)


def kernel(*body):
    return Kernel("test", Axis("task", 1), body, parallel=False)


def mapping_plan(function, dtypes, count, lanes):
    """Applies `function`, from fetched vectors to a list of expressions, to `count` vectors of each input."""
    step = Axis("step", count)
    offset = affine.multiply(step, lanes)
    results = function(*[Fetch(argument(slot, dtype), offset, None, lanes) for slot, dtype in enumerate(dtypes)])
    results = [value if value.lanes == lanes else Shuffle((value,), (0,) * lanes) for value in results]
    writes = tuple(Write(argument(len(dtypes) + at, value.dtype), offset, value) for at, value in enumerate(results))
    loop = Loop(step, affine.index(0), affine.index(count), (Store(writes),))
    return Plan(len(dtypes) + len(results), (), (kernel(loop),)), [value.dtype for value in results]


def mapped(function, arrays, target, lanes):
    """The results of `function` on each element of the arrays."""
    size = len(arrays[0])
    count = -(-size // lanes)
    plan, dtypes = mapping_plan(function, [DTYPES[array.dtype.name] for array in arrays], count, lanes)
    outputs = [np.zeros(count * lanes, dtype.numpy) for dtype in dtypes]
    load(plan, target)(*[np.resize(array, count * lanes) for array in arrays], *outputs)
    return [output[:size] for output in outputs]


def fenced(values, at_end):
    """A copy of `values` that ends, or starts, at a page which faults when touched."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    for fence in (0, 2 * page):
        assert ctypes.CDLL(None).mprotect(_ADDRESS(memory.ctypes.data + fence), ctypes.c_size_t(page), 0) == 0
    start = 2 * page - values.nbytes if at_end else page
    copy = memory[start : start + values.nbytes].view(values.dtype)
    copy[:] = values
    return copy
