"""PyTorch's ATen operators, as a table of a few lines of einkern's language each."""

from einkern.aten import (  # noqa: F401
    creation,
    indexing,
    layers,
    ordering,
    pointwise,
    products,
    reductions,
    shaping,
    transformers,
)
from einkern.aten.table import TABLE as TABLE, Entry as Entry, Result as Result
