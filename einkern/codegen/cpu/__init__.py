"""The CPU back end: a plan becomes LLVM IR text, and that text becomes object code."""

from einkern.codegen.cpu.assembler import assemble
from einkern.codegen.cpu.module import CLOCKS, emit_module, emit_part

__all__ = ["CLOCKS", "assemble", "emit_module", "emit_part"]
