"""The loop IR as CUDA C, and CUDA C as a cubin."""

from einkern.codegen.cuda.module import emit_module as emit_module
from einkern.codegen.cuda.nvrtc import assemble as assemble
