"""Attention."""

import math

import einkern as ek
from einkern import Value
from einkern.nn._arguments import Number, layer, like, probability
from einkern.nn._checks import require, require_float
from einkern.nn.activations import peak
from einkern.nn.layers import dropout


@layer(static=("dropout_p", "is_causal", "enable_gqa"))
def scaled_dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: Number = 0.0,
    is_causal: bool = False,
    scale: Number | None = None,
    enable_gqa: bool = False,
    seed: Value | None = None,
) -> Value:
    """`softmax(query @ key.mT * scale + mask) @ value`. A query that may see no key gives zeros."""
    require_float(query=query, key=key, value=value)
    least = 3 if enable_gqa else 2
    shapes = f"{query.shape}, {key.shape} and {value.shape}"
    require(min(query.ndim, key.ndim, value.ndim) >= least, f"the shapes {shapes} must each have {least} axes or more")
    require(attn_mask is None or not is_causal, "pass `attn_mask` or `is_causal`, not both")
    probability("dropout_p", dropout_p)
    if enable_gqa:
        key, value = (_shared_among(query.shape[-3], heads) for heads in (key, value))

    scores = query @ key.mT * (1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale)
    if is_causal:
        i, j = ek.index("i", query.shape[-2]), ek.index("j", key.shape[-2])
        attn_mask = ek.tensor((i, j), j <= i)
    if attn_mask is not None:
        scores = _masked(scores, attn_mask)

    highest = peak(scores, -1)
    weights = ek.exp(scores - ek.where(highest == -math.inf, 0, highest))
    total = ek.sum(weights, -1, keepdims=True)
    return like(query, dropout(weights, dropout_p, seed=seed) @ value / ek.where(total == 0, 1, total))


def _masked(scores: Value, mask: Value) -> Value:
    mask = ek.broadcast_to(mask, scores.shape)
    if mask.dtype == bool:
        return ek.where(mask, scores, -math.inf)
    require_float(attn_mask=mask)
    return scores + mask


def _shared_among(queries: int, heads: Value) -> Value:
    """Repeats each head for its group of the query's heads."""
    count = heads.shape[-3]
    require(count and queries % count == 0, f"{queries} query heads cannot share {count} key or value heads evenly")
    batch, h = ek.indices(heads.ndim - 3), ek.index("h", queries)
    return ek.tensor((*batch, h), heads[(*batch, h // (queries // count))])
