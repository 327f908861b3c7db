"""The operators that PyTorch rewrites into those of the table, before it differentiates or splits a graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from einkern.aten.randomness import DECOMPOSITIONS as RANDOM
from einkern.aten.table import TABLE
from einkern.interop.releases import private_parts_of

with private_parts_of(torch):
    from torch._decomp import _core_aten_decompositions_post_autograd as core, get_decompositions

aten = torch.ops.aten

# Beyond those that lead to the core set.
_MORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional
    _native_batch_norm_legit addmv as_strided_copy batch_norm_backward diag dist hinge_embedding_loss ldexp
    margin_ranking_loss narrow_copy native_batch_norm rrelu_with_noise_backward unbind_copy
    upsample_bicubic2d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
"""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    found: dict[Any, Any] = {**core(), **get_decompositions([getattr(aten, name) for name in _MORE.split()])}
    return (
        {op: rule for op, rule in found.items() if op.name() not in TABLE}
        | RANDOM
        | {aten.masked_select.default: _masked_select}
    )


def _masked_select(x: torch.Tensor, mask: torch.Tensor) -> Any:
    """The table's entry takes a mask that does not broadcast, so that it can be counted."""
    return NotImplemented if x.shape == mask.shape else torch.masked_select(*torch.broadcast_tensors(x, mask))  # type: ignore[no-untyped-call]
