"""LLVM IR text to machine code. Only LLVM's back end runs: the text is already vectorised and hoisted."""

from functools import cache

import llvmlite.binding as llvm

from einkern.ir.target import Target


def assemble(source: str, target: Target) -> bytes:
    """A position-independent object file. Only an `External` operator or a timer needs symbols from the C library."""
    return bytes(machine_for(target).emit_object(parse(source)))


def parse(source: str, context: llvm.ContextRef | None = None) -> llvm.ModuleRef:
    # The global context would keep every constant of every module until the process ends.
    module = llvm.parse_assembly(source, context or llvm.create_context())
    module.verify()
    return module


@cache
def machine_for(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )
