"""Kernels for programs that have no Python: their functions in C, the object file, the header and the module."""
