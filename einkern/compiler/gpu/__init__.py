"""The GPU schedule. Each nest becomes one of four kinds of kernel, by which axes its reads depend on.

- `tiles`: a reduction whose operands are reused along two sets of axes, staged through shared memory.
- `row_fusion`: elementwise nests and reductions of rows, fused while each thread reads only what it wrote.
- `cooperative`: any other nest; a thread, or a team of them, computes a small tile of its outputs.
- `scatters`: additions at data-dependent places, each of which belongs to one thread.
"""
