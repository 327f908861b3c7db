"""Random operators, as a seed from PyTorch's generator and a pure function of it.

So `torch.manual_seed` governs them, and a backward pass that keeps the seed can draw the same numbers again. They are
not the numbers that eager PyTorch would draw.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}

_SEEDS = -(1 << 63), (1 << 63) - 1
_WIDEST_RANGE = 1 << 32  # of integers: 48 random bits then favour none by more than 1 in 65,536

_library = torch.library.Library("einkern", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("uniform(Tensor seed, SymInt[] size, ScalarType dtype) -> Tensor")  # type: ignore[no-untyped-call]
torch.library.register_fake(
    "einkern::uniform", lambda seed, size, dtype: seed.new_empty(size, dtype=dtype), lib=_library
)


def seed_on(device: Any) -> Tensor:
    return torch.randint(*_SEEDS, (), device=device)


def draws_seed(node: torch.fx.Node) -> bool:
    return node.target is aten.randint.low and node.args[:2] == _SEEDS


def _decomposes(*operators: Any) -> Callable[[Callable[..., Any]], Any]:
    """A generator of the caller's own, or a complex type, is left to PyTorch."""

    def register(rule: Callable[..., Any]) -> Any:
        @functools.wraps(rule)
        def checked(*args: Any, generator: Any = None, **options: Any) -> Any:
            dtypes = [options.get("dtype"), *(arg.dtype for arg in args if isinstance(arg, Tensor))]
            is_left = generator is not None or any(dtype and dtype.is_complex for dtype in dtypes)
            return NotImplemented if is_left else rule(*args, **options)

        DECOMPOSITIONS.update(dict.fromkeys(operators, checked))
        return rule

    return register


@_decomposes(aten.rand.default, aten.rand.generator)
def _rand(size: Sequence[Any], dtype: Any = None, device: Any = None, **_: Any) -> Any:
    return torch.ops.einkern.uniform(seed_on(device), size, dtype or torch.get_default_dtype())


@_decomposes(aten.randn.default, aten.randn.generator)
def _randn(size: Sequence[Any], dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    """Box and Muller's transform."""
    dtype = dtype or torch.get_default_dtype()
    radius, turn = (_rand(size, torch.promote_types(dtype, torch.float32), device) for _ in range(2))
    return (torch.sqrt(-2 * torch.log1p(-radius)) * torch.cos(2 * math.pi * turn)).to(dtype)


@_decomposes(aten.randint.low)
def _randint(low: Any, high: Any, size: Sequence[Any], dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if not 0 < high - low <= _WIDEST_RANGE:
        return NotImplemented
    return ((_rand(size, torch.float64, device) * (high - low)).long() + low).to(dtype or torch.int64)


@_decomposes(aten.randperm.default, aten.randperm.generator)
def _randperm(count: Any, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    return _rand([count], torch.float64, device).argsort().to(dtype or torch.int64)


def _like(draw: Callable[..., Any]) -> Callable[..., Any]:
    def like(x: Tensor, *args: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
        drawn = draw(*args, x.shape, dtype or x.dtype, device or x.device)
        if drawn is NotImplemented:
            return drawn
        order = options.get("memory_format") or torch.preserve_format
        return aten.copy(torch.empty_like(x, dtype=drawn.dtype, device=drawn.device, memory_format=order), drawn)

    return like


def _fractions(x: Tensor) -> Any:
    """In [0, 1), and at least as fine as a float32."""
    return _rand(x.shape, torch.promote_types(x.dtype, torch.float32), x.device)


def _fills(*operators: Any) -> Callable[[Callable[..., Any]], Any]:
    """For the functional forms of `x.uniform_()` and its kin."""
    return lambda rule: _decomposes(*operators)(lambda x, *args: aten.copy(x, rule(x, *args)))


_decomposes(aten.randint.default)(functools.partial(_randint, 0))
_decomposes(aten.rand_like.default)(_like(_rand))
_decomposes(aten.randn_like.default)(_like(_randn))
_decomposes(aten.randint_like.default)(_like(functools.partial(_randint, 0)))
_decomposes(aten.randint_like.low_dtype)(_like(_randint))
_fills(aten.uniform.default)(lambda x, low=0, high=1: low + (high - low) * _rand(x.shape, x.dtype, x.device))
_fills(aten.normal_functional.default)(lambda x, mean=0, std=1: mean + std * _randn(x.shape, x.dtype, x.device))
_fills(aten.log_normal.default)(lambda x, mean=1, std=2: torch.exp(mean + std * _randn(x.shape, x.dtype, x.device)))
_fills(aten.cauchy.default)(lambda x, median=0, sigma=1: median + sigma * torch.tan(math.pi * (_fractions(x) - 0.5)))
_fills(aten.exponential.default)(lambda x, rate=1: _exponential(x) / rate)
_fills(aten.geometric.default)(lambda x, p: torch.ceil(_exponential(x) / -math.log1p(-p)))
_fills(aten.bernoulli.p, aten.bernoulli.Tensor)(lambda x, p=0.5: _fractions(x) < p)
_fills(aten.bernoulli.default)(lambda p: _fractions(p) < p)


def _exponential(x: Tensor) -> Tensor:
    """Never 0, since samplers divide by it or take its logarithm."""
    return -torch.log1p(-_fractions(x).clamp_min(2.0**-60))


@_decomposes(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def _normal(mean: Any, std: Any = 1) -> Any:
    model = mean + std
    return mean + std * _randn(model.shape, model.dtype, model.device)


@_decomposes(aten.normal.float_float)
def _normal_of_size(mean: float, std: float, size: Sequence[Any], **options: Any) -> Any:
    return mean + std * _randn(size, **options)


@_decomposes(aten.rrelu_with_noise_functional.default)
def _rrelu(x: Tensor, noise: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False) -> Any:
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2), noise.clone()
    slopes = torch.where(x > 0, 1, low + (high - low) * _fractions(x)).to(x.dtype)
    return x * slopes, slopes


@_decomposes(aten.native_dropout.default)
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _fractions(x) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept
