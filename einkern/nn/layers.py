"""Dense layers, embeddings, one-hot codes and dropout."""

import einkern as ek
from einkern import Value
from einkern.nn._arguments import Number, integer, layer, like, probability
from einkern.nn._checks import refuse, require, require_below, require_float, require_integers


@layer()
def linear(input: Value, weight: Value, bias: Value | None = None) -> Value:
    """`input @ weight.T + bias`."""
    require(
        input.ndim and weight.ndim in (1, 2) and input.shape[-1] == weight.shape[-1],
        f"`input` [..., in] and `weight` [out, in] do not fit: they have the shapes {input.shape} and {weight.shape}",
    )
    output = input @ weight.T
    return output if bias is None else output + ek.broadcast_to(bias, output.shape)


@layer(static=("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"))
def embedding(
    input: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    """The rows of `weight` that `input` numbers. Row `padding_idx` gets no gradient."""
    refuse(max_norm=max_norm is not None, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)
    require(weight.ndim == 2, f"`weight` must have 2 axes, but has the shape {weight.shape}")
    rows, count = weight[input], weight.shape[0]
    if padding_idx is None:
        return rows
    require(
        -count <= integer("padding_idx", padding_idx) < count, f"`padding_idx` {padding_idx} is outside {count} rows"
    )
    return ek.where(input[..., None] == padding_idx % count, ek.stop_gradient(rows), rows)


@layer(static=("num_classes",))
def one_hot(tensor: Value, num_classes: int = -1) -> Value:
    """An int64 with a new last axis, which is 1 at the class in `tensor` and 0 at the others."""
    require_integers(tensor=tensor)
    require(
        isinstance(num_classes, Value) or integer("num_classes", num_classes) > 0,
        f"one_hot needs a `num_classes` of at least 1, not {num_classes}: a shape cannot depend on data",
    )
    require_below(tensor, num_classes, "the classes of one_hot")
    return ek.asarray(tensor[..., None] == ek.arange(num_classes), "int64")


@layer(static=("p", "training", "inplace"))
def dropout(
    input: Value, p: Number = 0.5, training: bool = True, inplace: bool = False, seed: Value | None = None
) -> Value:
    """Zeroes each element with probability `p`, and scales the rest by `1 / (1 - p)`.

    Which are zeroed depends only on `seed` and their row-major positions, so pass a new seed at each step.
    """
    refuse(inplace=inplace)
    if not (probability("p", p) and training):
        return input
    require_float(input=input)
    require(seed is not None, "dropout needs a `seed`: an integer that changes from step to step")
    kept = ek.random(seed, ek.arange(input.size).reshape(input.shape)) >= p
    return like(input, input * ek.where(kept, 1 / (1 - ek.asarray(p)), 0))
