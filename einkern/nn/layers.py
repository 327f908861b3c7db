"""Dense layers, embeddings, one-hot codes and dropout."""

import math

import einkern as ek
from einkern import Value
from einkern.nn._arguments import Number, integer, layer, like, probability
from einkern.nn._checks import one_of, refuse, require, require_below, require_float, require_integers, require_shape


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
    rows = weight[input]
    if padding_idx is None:
        return rows
    return ek.where(input[..., None] == _padding_row(padding_idx, weight), ek.stop_gradient(rows), rows)


@layer(static=("max_norm", "norm_type", "scale_grad_by_freq", "mode", "sparse", "include_last_offset", "padding_idx"))
def embedding_bag(
    input: Value,
    weight: Value,
    offsets: Value | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Value:
    """The sum, mean or maximum of the rows of `weight` in each bag: a row of `input`, or its part from an offset on.

    A bag with nothing in it but `padding_idx` gives zeros.
    """
    refuse(max_norm=max_norm is not None, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)
    one_of("mode", mode, ("sum", "mean", "max"))
    require_integers(input=input)
    require(weight.ndim == 2, f"`weight` must have 2 axes, but has the shape {weight.shape}")
    require(per_sample_weights is None or mode == "sum", f"`per_sample_weights` needs the mode 'sum', not {mode!r}")
    require_shape(input.shape, per_sample_weights=per_sample_weights)
    if offsets is None:
        require(input.ndim == 2, f"without `offsets`, `input` must have 2 axes, but has the shape {input.shape}")
        bag, item = ek.index("bag", input.shape[0]), ek.index("item", input.shape[1])
        place: tuple[Value, ...] = bag, item
    else:
        require_integers(offsets=offsets)
        require(
            input.ndim == offsets.ndim == 1,
            f"`input` and `offsets` must each have 1 axis, but have the shapes {input.shape} and {offsets.shape}",
        )
        bag = ek.index("bag", offsets.shape[0] - include_last_offset)
        item = ek.index("item", start=offsets[bag], stop=offsets.astype("int64").padded(input.shape[0])[bag + 1])
        place = (item,)
    row = weight[input[place]]
    counts = True if padding_idx is None else input[place] != _padding_row(padding_idx, weight)
    if mode == "max":
        peak = ek.max(ek.where(counts, row, -math.inf), over=item, initial=-math.inf)
        return ek.tensor(bag, ek.where(ek.any(counts, over=item), peak, 0))
    total = ek.sum(
        ek.where(counts, row if per_sample_weights is None else row * per_sample_weights[place], 0), over=item
    )
    return like(weight, ek.tensor(bag, total if mode == "sum" else total / ek.maximum(ek.sum(counts, over=item), 1)))


def _padding_row(padding_idx: int, weight: Value) -> int:
    count: int = weight.shape[0]
    require(
        -count <= integer("padding_idx", padding_idx) < count, f"`padding_idx` {padding_idx} is outside {count} rows"
    )
    return padding_idx % count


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
