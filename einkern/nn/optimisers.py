"""Steps of `torch.optim`'s optimisers, on parameters nested in lists, tuples and dicts."""

from collections.abc import Callable
from typing import Any

import einkern as ek
from einkern import Value
from einkern.nn._arguments import Number, like
from einkern.nn._checks import require, require_float, require_shape


@ek.op
def sgd_step(params: Any, grads: Any, velocity: Any, lr: Number, momentum: Number = 0, weight_decay: Number = 0) -> Any:
    """One step of `torch.optim.SGD`. Gives (params, velocity). The velocity starts as zeros, or None."""

    def update(param: Value, grad: Value, velocity: Value) -> tuple[Value, ...]:
        velocity = _add_scaled(_add_scaled(grad, weight_decay, param), momentum, velocity)
        return param - lr * velocity, velocity

    return _each_parameter(update, params, grads=grads, velocity=velocity)


@ek.op
def adamw_step(
    params: Any,
    grads: Any,
    m: Any,
    v: Any,
    step: Value,
    lr: Number,
    betas: tuple[Number, Number] = (0.9, 0.999),
    eps: Number = 1e-8,
    weight_decay: Number = 0.01,
) -> Any:
    """Step number `step`, from 1, of `torch.optim.AdamW`. Gives (params, m, v). The moments start as zeros, or None."""
    require(len(betas) == 2, f"`betas` must be two numbers, not {len(betas)}")
    beta1, beta2 = betas
    count = step.astype("float64")  # in float32, 1 - 0.999 has only four good digits
    rate, correction = lr / (1 - beta1**count), ek.rsqrt(1 - beta2**count)

    def update(param: Value, grad: Value, m: Value, v: Value) -> tuple[Value, ...]:
        dtype = "float64" if param.dtype == "float64" else "float32"
        m, v = m + (1 - beta1) * (grad - m), beta2 * v + (1 - beta2) * grad * grad
        change = rate.astype(dtype) * m / (ek.sqrt(v) * correction.astype(dtype) + eps)
        return param * (1 - lr * weight_decay) - change, m, v

    return _each_parameter(update, params, grads=grads, m=m, v=v)


def _add_scaled(x: Value, factor: Number, y: Value) -> Value:
    """`x + factor * y`, where a factor of 0 switches `y` off even if it is not finite."""
    return ek.where(factor == 0, x, x + factor * y)


def _each_parameter(update: Callable[..., tuple[Value, ...]], params: Any, **others: Any) -> tuple[Any, ...]:
    """The new parameters and each new state, nested as `params` is. `others` are the gradients, then the states."""
    if params is None:
        return (None,) * len(others)
    if isinstance(params, Value):
        return _updated(update, params, others)
    keys = list(params) if isinstance(params, dict) else range(len(params))
    for name, other in others.items():
        require(other is None or _nested_alike(params, other), f"`{name}` must be nested as `params` is")
    parts = [
        _each_parameter(update, params[key], **{name: tree and tree[key] for name, tree in others.items()})
        for key in keys
    ]
    return tuple(_nested_as(params, [part[n] for part in parts]) for n in range(len(others)))


def _updated(update: Callable[..., tuple[Value, ...]], param: Value, others: dict[str, Any]) -> tuple[Value, ...]:
    """A parameter with no gradient stays as it is. All keep their dtypes, so that they can be updated in place."""
    for name, other in others.items():
        require(other is None or isinstance(other, Value), f"`{name}` must be nested as `params` is")
    require_shape(param.shape, **others)
    grad, *given = others.values()
    states = [ek.zeros_like(param) if state is None else state for state in given]
    if grad is None:
        return param, *states
    require_float(params=param)
    return tuple(map(like, (param, *states), update(param, grad, *states)))


def _nested_alike(params: Any, other: Any) -> bool:
    if isinstance(params, dict):
        return isinstance(other, dict) and other.keys() == params.keys()
    return isinstance(other, list | tuple) and len(other) == len(params)


def _nested_as(params: Any, parts: list[Any]) -> Any:
    if isinstance(params, dict):
        return type(params)(zip(params, parts, strict=True))
    return params._make(parts) if hasattr(params, "_make") else type(params)(parts)
