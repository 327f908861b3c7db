"""The GPU schedule. Each nest becomes part of one of six kinds of kernel, by which axes its reads depend on.

- `products`: a reduction whose operands are reused along two sets of axes, staged through shared memory.
- `chains`: reductions of a contraction that is made in tiles and never stored.
- `row_fusion`: elementwise nests and reductions of rows, fused while each thread reads only what it wrote.
- `cooperative`: any other nest; a thread, or a team of them, computes a small tile of its outputs.
- `scatters`: updates at data-dependent places.
- `loops`: a whole loop whose steps are small.
"""
