"""Activations. At a kink, each takes the side whose gradient PyTorch gives."""

import math
from typing import Any

import einkern as ek
from einkern import Value
from einkern.nn._arguments import Number, integer, is_empty, layer
from einkern.nn._checks import one_of, refuse, require_float


@layer()
def sigmoid(input: Value) -> Value:
    """`1 / (1 + exp(-input))`."""
    return ek.sigmoid(input)


@layer()
def tanh(input: Value) -> Value:
    """The hyperbolic tangent."""
    return ek.tanh(input)


@layer(static=("inplace",))
def relu(input: Value, inplace: bool = False) -> Value:
    """`max(input, 0)`, with gradient 0 at 0."""
    refuse(inplace=inplace)
    return ek.where(input <= 0, 0, input)


@layer(static=("inplace",))
def leaky_relu(input: Value, negative_slope: Number = 0.01, inplace: bool = False) -> Value:
    """`input` where it is positive, and `negative_slope * input` elsewhere."""
    refuse(inplace=inplace)
    return ek.where(input > 0, input, negative_slope * input)


@layer(static=("inplace",))
def elu(input: Value, alpha: Number = 1.0, inplace: bool = False) -> Value:
    """`input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    refuse(inplace=inplace)
    return ek.where(input <= 0, alpha * ek.expm1(input), input)


@layer(static=("approximate",))
def gelu(input: Value, approximate: str = "none") -> Value:
    """`input` times the standard normal distribution function of it."""
    one_of("approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":
        return 0.5 * input * (1 + ek.tanh(math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)))
    return 0.5 * input * (1 + ek.erf(input * math.sqrt(0.5)))


@layer(static=("inplace",))
def silu(input: Value, inplace: bool = False) -> Value:
    """`input * sigmoid(input)`."""
    refuse(inplace=inplace)
    return input * ek.sigmoid(input)


@layer()
def softplus(input: Value, beta: Number = 1, threshold: Number = 20) -> Value:
    """`log(1 + exp(beta * input)) / beta`, or `input` itself where `beta * input` is above `threshold`."""
    return ek.where(beta * input > threshold, input, ek.log1p(ek.exp(beta * input)) / beta)


@layer()
def logsigmoid(input: Value) -> Value:
    """The logarithm of `sigmoid`, which stays finite where that underflows."""
    require_float(input=input)
    return -ek.logaddexp(0, -input)


@layer(static=("inplace",))
def mish(input: Value, inplace: bool = False) -> Value:
    """`input * tanh(softplus(input))`."""
    refuse(inplace=inplace)
    return input * ek.tanh(ek.logaddexp(0, input))


@layer(static=("dim", "_stacklevel", "dtype"))
def softmax(input: Value, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Value:
    """`exp(input)`, scaled to sum to 1 along `dim`."""
    shifted, axis = _below_peak(input, dim, dtype)
    weights = ek.exp(shifted)
    return weights / ek.sum(weights, axis, keepdims=True)


@layer(static=("dim", "_stacklevel", "dtype"))
def log_softmax(input: Value, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Value:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    shifted, axis = _below_peak(input, dim, dtype)
    return shifted - ek.log(ek.sum(ek.exp(shifted), axis, keepdims=True))


def peak(scores: Value, axis: int | None) -> Value:
    """The shift that keeps `exp` from overflowing. It cancels from the result, so it takes no gradient."""
    if axis is not None and -scores.ndim <= axis < scores.ndim and is_empty(scores.shape[axis]):
        return ek.zeros((), scores.dtype)
    return ek.max(ek.stop_gradient(scores), axis, keepdims=True)


def _below_peak(input: Value, dim: int | None, dtype: Any) -> tuple[Value, int | None]:
    scores = input if dtype is None else input.astype(dtype)
    require_float(input=scores)
    implicit = 0 if scores.ndim in (0, 1, 3) else 1
    position = implicit if dim is None else integer("dim", dim)
    axis = None if scores.ndim == 0 and position in (0, -1) else position
    return scores - peak(scores, axis), axis
