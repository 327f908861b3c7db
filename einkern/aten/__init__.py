"""PyTorch's ATen operators, as a table of a few lines of einkern's language each."""

from einkern.aten import creation, indexing, layers, ordering, pointwise, products, reductions, shaping  # noqa: F401
from einkern.aten.table import TABLE as TABLE, Entry as Entry, Result as Result
