"""The whole compiler on one page: the passes over the tensor IR, then a target's schedule and lowering."""

import sys
from collections.abc import Callable
from typing import Any

from einkern import progress, switches
from einkern.compiler.cpu.lowering import CpuLowering
from einkern.compiler.passes import Pass, for_target, reductions
from einkern.compiler.passes.axes import normalise_axes
from einkern.compiler.passes.concatenations import select_disjoint_terms
from einkern.compiler.passes.cse import merge_common_subexpressions, merge_sorts
from einkern.compiler.passes.dense_sweeps import sweep_large_reductions
from einkern.compiler.passes.disjoint_ranges import check_whole_axes
from einkern.compiler.passes.grouping import group_rows
from einkern.compiler.passes.horizontal_fusion import merge_sibling_reductions
from einkern.compiler.passes.inlining import inline_stages
from einkern.compiler.passes.integers import narrow_integers
from einkern.compiler.passes.materialise import materialise_shared_values
from einkern.compiler.passes.narrow_products import use_dot_products
from einkern.compiler.passes.range_sweeps import sweep_ranges
from einkern.compiler.passes.recurrences import find_recurrences
from einkern.compiler.passes.scans import sample_records, separate_scans
from einkern.compiler.passes.scatters import arrange_scatters
from einkern.compiler.passes.slices import slice_arrays
from einkern.compiler.passes.sorts import prepare_sorts
from einkern.compiler.passes.split_reductions import split_long_reductions
from einkern.compiler.passes.updates import gather_sparse_scatters, merge_scatters, read_before_writing, update_halves
from einkern.compiler.passes.winograd import filter_minimally
from einkern.compiler.schedule import Schedule
from einkern.ir.canonical import fingerprint
from einkern.ir.gpu import GpuTarget
from einkern.ir.loops import Plan
from einkern.ir.nodes import Program
from einkern.ir.printer import show_plan, show_program
from einkern.ir.target import Target

FIRST_PASSES: list[Pass] = [
    merge_common_subexpressions,
    separate_scans,
    reductions.drop_trivial_reductions,
]
FUSING_PASSES: list[Pass] = [
    materialise_shared_values,
    update_halves,
    gather_sparse_scatters,
    inline_stages,
    reductions.merge_nested_reductions,
    reductions.regroup_products,
]


def cpu_passes(target: Target) -> list[Pass]:
    return [
        sweep_ranges,
        *FUSING_PASSES,
        sweep_large_reductions,
        find_recurrences,
        sample_records,
        check_whole_axes,
        merge_scatters,
        arrange_scatters,
        group_rows,
        merge_sorts,
        prepare_sorts,
        reductions.unroll_short_reductions,
        inline_stages,
        select_disjoint_terms,
        read_before_writing,
        normalise_axes,
        for_target(filter_minimally, target),
        merge_sibling_reductions,
        split_long_reductions,
        narrow_integers,
        for_target(use_dot_products, target),
        slice_arrays,
    ]


def _gpu_passes() -> list[Pass]:
    from einkern.compiler.gpu.lowering import GPU_PASSES

    return FUSING_PASSES + GPU_PASSES


def compile_program(program: Program, target: Target | GpuTarget, schedule: Any = None) -> Plan:
    """It takes the decisions that `schedule` has, and adds the others to it."""
    arrays = len(program.inputs) + len(program.outputs)
    if isinstance(target, GpuTarget):
        from einkern.compiler.gpu.lowering import GpuLowering

        return GpuLowering(optimise(program, target), target, schedule).plan(program, arrays)
    schedule = schedule or Schedule()
    plan = CpuLowering(optimise(program, target), target, schedule).plan(program, arrays)
    _dump("schedule", lambda: str(schedule))
    _dump("loop IR", lambda: show_plan(plan))
    return plan


def optimise(program: Program, target: Target | GpuTarget) -> Program:
    _dump("traced", lambda: show_program(program))
    for rewrite in FIRST_PASSES + (cpu_passes(target) if isinstance(target, Target) else _gpu_passes()):
        program = run_pass(rewrite, program)
    return program


def run_pass(rewrite: Pass, program: Program) -> Program:
    """Every pass goes through here, so that tests can verify what it made."""
    progress.report(rewrite.__name__)
    new = rewrite(program)
    _dump(f"after {rewrite.__name__}", lambda: fingerprint(new) != fingerprint(program) and show_program(new))
    return new


def _dump(title: str, show: Callable[[], object]) -> None:
    if switches.is_on("EINKERN_DUMP") and (text := show()):
        print(f"# {title}\n{text}\n", file=sys.stderr)
