"""The whole compiler: the passes in order, then the target's schedule."""

from collections.abc import Callable, Sequence

from einkern.compiler.cpu.lowering import schedule
from einkern.compiler.passes.axes import normalise_axes
from einkern.compiler.passes.horizontal_fusion import merge_sibling_reductions
from einkern.compiler.passes.inlining import inline_stages
from einkern.compiler.passes.materialise import materialise_shared_values
from einkern.compiler.passes.reductions import (
    drop_trivial_reductions,
    gather_sparse_scatters,
    merge_nested_reductions,
    regroup_products,
    unroll_short_reductions,
)
from einkern.compiler.passes.scans import separate_scans
from einkern.compiler.passes.scatters import widen_long_scatters
from einkern.compiler.passes.split_reductions import split_long_reductions
from einkern.ir.loops import Plan
from einkern.ir.nodes import Program
from einkern.ir.target import Target

Pass = Callable[[Program], Program]

# Every target starts with these, and goes on with a list of its own.
FIRST_PASSES: list[Pass] = [
    separate_scans,
    drop_trivial_reductions,
    materialise_shared_values,
    gather_sparse_scatters,
    widen_long_scatters,
    inline_stages,
    merge_nested_reductions,
    regroup_products,
]

CPU_PASSES: list[Pass] = [
    unroll_short_reductions,
    inline_stages,
    normalise_axes,
    merge_sibling_reductions,
    split_long_reductions,
]


def optimise(program: Program, then: Sequence[Pass] = CPU_PASSES) -> Program:
    for rewrite in (*FIRST_PASSES, *then):
        program = run_pass(rewrite, program)
    return program


def run_pass(rewrite: Pass, program: Program) -> Program:
    """Every pass goes through here, so that tests can verify or print what it made."""
    return rewrite(program)


def compile_program(program: Program, target: Target) -> Plan:
    return schedule(optimise(program), len(program.inputs) + len(program.outputs), target)
