"""Calls of the `ek.nn` ops, for any back end to run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf, nan
from typing import Any

import numpy as np

import einkern as ek
from einkern.testing.buffers import Data

_rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Case:
    name: str
    args: tuple[Any, ...]
    options: dict[str, Any]
    sample: bool  # also worth running in the narrower dtypes, and channels-last

    def __str__(self) -> str:
        def show(item: Any) -> str:
            return "x".join(map(str, item.shape)) or "scalar" if isinstance(item, np.ndarray) else str(item)

        parts = [*map(show, self.args), *(f"{key}={show(item)}" for key, item in self.options.items())]
        return "-".join([self.name, *parts]).replace(" ", "")

    def floats(self) -> list[Data]:
        """The arrays that have gradients, in float64."""
        return [item for item in (*self.args, *self.options.values()) if _is_float(item)]

    def call(
        self, function: Callable[..., Any], floats: Iterable[Any], convert: Callable[[Data], Any] = np.asarray
    ) -> Any:
        """`function` with these in place of `floats()`, and the other arrays through `convert`."""
        supply = iter(floats)

        def given(item: Any) -> Any:
            return next(supply) if _is_float(item) else convert(item) if isinstance(item, np.ndarray) else item

        args = [given(item) for item in self.args]  # a lazy `*map(...)` would draw after the keywords
        return function(*args, **{key: given(item) for key, item in self.options.items()})

    def forward(self, *floats: Any) -> Any:
        return self.call(getattr(ek.nn, self.name), floats)

    def backward(self) -> ek.Op:
        """The op from (cotangent, *floats) to the gradient of each float, through the first result."""
        return ek.op(
            lambda cotangent, *floats: ek.vjp(lambda *xs: results(self.forward(*xs))[0], *floats)[1](cotangent)
        )


def results(outcome: Any) -> tuple[Any, ...]:
    return outcome if isinstance(outcome, tuple) else (outcome,)


def _is_float(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind == "f"


def case(name: str, *args: Any, sample: bool = False, **options: Any) -> Case:
    return Case(name, args, options, sample)


def x(*shape: int) -> Data:
    return np.asarray(_rng.standard_normal(shape))


def positive(*shape: int) -> Data:
    return _rng.uniform(0.5, 2, shape)


def ties(*shape: int) -> Data:
    return _rng.integers(-1, 2, shape).astype(float)


def chances(*shape: int) -> Data:
    weights = positive(*shape)
    return np.asarray(weights / weights.sum(min(1, len(shape) - 1), keepdims=True))


def holes(array: Data, value: float, *places: int | tuple[int, ...]) -> Data:
    for place in places:
        array[place] = value
    return array


KINKS = np.array([0.0, -0.0, 1e-30, -1e-30, 1, -1, 19.9, 20, 20.1, -20, 100, -100, 800, -800, 1e30, -1e30])
SPECIAL = np.array([nan, inf, -inf, 1.0])
LABELS = np.array([2, 0, 4, 4, 1, 3, 2])
IGNORED = np.array([2, -100, 4, 4, -100, 3, 2])
PIXEL_LABELS = _rng.integers(0, 5, (2, 3, 7))
TOKENS = np.array([[1, 6, 1], [0, 5, 6]])
SEEN = holes(_rng.random((5, 7)) < 0.6, False, 2)  # query 2 sees nothing
SMOOTH = ("sigmoid", "tanh", "relu", "leaky_relu", "elu", "gelu", "silu", "softplus", "logsigmoid", "mish")
TRANSCRIPTS = np.array([[1, 1, 3, 2], [4, 2, -1, -1], [-1, -1, -1, -1]])  # of 4, 2 and 0 labels
PADDINGS = ("zeros", "border", "reflection")

ACTIVATIONS = [
    *(case(name, x(3, 37), sample=True) for name in SMOOTH),
    *(case(name, KINKS) for name in SMOOTH),
    case("relu", SPECIAL),
    case("leaky_relu", SPECIAL, 0.2),
    case("elu", np.array([inf, -inf, -1, 0]), 0.5),
    case("gelu", x(3, 37), approximate="tanh", sample=True),
    case("gelu", KINKS, approximate="tanh"),
    case("softplus", KINKS, 2, 5),
    case("softplus", x(19), beta=-0.5),
    *(case(name, x(3, 5, 7, 9), dim, sample=dim == 1) for name in ("softmax", "log_softmax") for dim in (0, 1, -1)),
    *(case(name, 1e4 * x(3, 37), 1) for name in ("softmax", "log_softmax")),
    case("softmax", holes(x(4, 5), -inf, (0, 1), 2), 1),
    case("softmax", x(3, 5, 7)),
    case("softmax", x(), 0),
    case("softmax", x(3, 0), 1),
    case("log_softmax", x(3, 5)),
    case("log_softmax", x(0, 5), 1),
]

CONVOLUTIONS = [
    case("conv1d", x(2, 3, 19), x(5, 3, 3), x(5), sample=True),
    case("conv1d", x(4, 19), x(6, 2, 4), None, 3, 2, 2, 2),
    case("conv1d", x(2, 3, 11), x(5, 3, 4), padding="same", dilation=3),
    case("conv1d", x(2, 3, 2), x(5, 3, 3), stride=2, padding=5),
    case("conv2d", x(2, 3, 9, 11), x(5, 3, 3, 3), x(5), padding=1, sample=True),
    case("conv2d", x(2, 6, 9, 11), x(9, 2, 3, 2), x(9), (2, 3), [1, 2], (2, 1), 3, sample=True),
    case("conv2d", x(2, 5, 9, 7), x(10, 1, 3, 3), stride=2, padding=1, groups=5),
    case("conv2d", x(3, 7, 9), x(5, 3, 2, 3), x(5), padding="same"),
    case("conv2d", x(1, 7, 5, 9), x(3, 7, 1, 1), stride=2, padding="valid"),
    case("conv2d", x(0, 3, 5, 5), x(2, 3, 3, 3), x(2)),
    case("conv3d", x(2, 4, 5, 7, 9), x(6, 2, 3, 3, 3), x(6), padding=1, groups=2, sample=True),
    case("conv3d", x(3, 5, 7, 9), x(2, 3, 2, 1, 3), None, (1, 2, 3), (1, 0, 2), (2, 1, 1)),
    case("conv_transpose1d", x(2, 3, 9), x(3, 5, 3), x(5), 2, 1, 1, sample=True),
    case("conv_transpose1d", x(4, 9), x(4, 3, 2), output_padding=2, groups=2, dilation=3),
    case("conv_transpose1d", x(2, 3, 5), x(3, 2, 2), stride=5, padding=3),
    case("conv_transpose2d", x(2, 3, 5, 7), x(3, 5, 4, 4), x(5), 2, 1, sample=True),
    case("conv_transpose2d", x(2, 6, 5, 7), x(6, 3, 3, 2), x(9), (2, 3), (1, 0), (1, 2), 3, (2, 1)),
    case("conv_transpose3d", x(2, 2, 3, 5, 3), x(2, 3, 3, 2, 3), x(3), (2, 1, 2), (1, 0, 1), sample=True),
]

POOLS = [
    case("max_pool1d", x(2, 3, 17), 2, 2, 1, ceil_mode=True, sample=True),
    case("max_pool1d", ties(3, 17), 3, 2, 1, 2, True, True),
    case("max_pool1d", x(2, 3, 2), 3, 2, ceil_mode=True),
    case("max_pool2d", x(2, 3, 9, 11), 3, 2, 1, sample=True),
    case("max_pool2d", ties(2, 3, 9, 11), (3, 2), (1, 2), (1, 0), (2, 1), return_indices=True),
    case("max_pool2d", holes(x(3, 9, 11), nan, (0, 4, 4), (1, 0, 0)), [2], ceil_mode=True, return_indices=True),
    case("max_pool2d", x(0, 3, 5, 5), 2),
    case("max_pool3d", x(2, 3, 5, 7, 9), (2, 3, 3), 2, 1, ceil_mode=True, sample=True),
    case("avg_pool1d", x(2, 3, 17), 2, 2, 1, True, sample=True),
    case("avg_pool1d", x(3, 18), 5, 3, 2, True, False),
    case("avg_pool2d", x(2, 3, 9, 11), 2, sample=True),
    case("avg_pool2d", x(2, 3, 10, 11), (3, 4), 2, 1, True),
    case("avg_pool2d", x(3, 10, 11), (3, 4), 2, 1, True, False),
    case("avg_pool2d", x(2, 3, 9, 11), 3, 2, 1, divisor_override=5),
    case("avg_pool3d", x(2, 3, 5, 7, 9), 3, (1, 2, 3), 1, True, False, sample=True),
    case("adaptive_avg_pool1d", x(3, 7), 11, sample=True),
    case("adaptive_avg_pool2d", x(2, 3, 9, 11), (4, 7), sample=True),
    case("adaptive_avg_pool2d", x(2, 3, 9, 11), 1),
    case("adaptive_avg_pool2d", holes(x(3, 9, 11), inf, (0, 3, 3)), (None, 4)),
    case("adaptive_avg_pool3d", x(2, 3, 5, 7, 9), (2, 3, 3), sample=True),
]

RESAMPLING = [
    case("upscale", x(2, 3, 5, 7), (2, 3, 10, 14), sample=True),
    case("upscale", x(11, 7, 5, 2), (13, 11, 7, 5)),
    case("upscale", x(14, 21), [2, 3]),
    case("interpolate", x(2, 3, 5, 7), scale_factor=2, sample=True),
    case("interpolate", x(2, 3, 5, 7), (8, 3)),
    case("interpolate", x(2, 3, 9), None, 1.7),
    case("interpolate", x(1, 2, 3, 5, 7), 4, mode="nearest-exact"),
    case("interpolate", x(2, 3, 5, 7), scale_factor=(1.5, 0.6), mode="nearest-exact"),
    case("interpolate", x(2, 3, 9), 14, mode="linear"),
    case("interpolate", x(2, 3, 5, 7), scale_factor=2, mode="bilinear", sample=True),
    case("interpolate", x(2, 3, 5, 7), (11, 3), mode="bilinear", align_corners=True),
    case("interpolate", x(2, 3, 1, 7), (3, 1), mode="bilinear", align_corners=True),
    case("interpolate", x(2, 3, 5, 7), scale_factor=(1.7, 2**0.5), mode="bilinear"),
    case("interpolate", x(2, 3, 5, 7), scale_factor=1.7, mode="bilinear", recompute_scale_factor=True),
    case("interpolate", x(1, 2, 3, 5, 7), (5, 3, 9), mode="trilinear"),
    case("interpolate", x(2, 3, 5, 7), (9, 4), mode="bicubic", sample=True),
    case("interpolate", x(2, 3, 5, 7), scale_factor=2, mode="bicubic", align_corners=True),
    case("interpolate", x(2, 3, 9, 7), scale_factor=0.5, mode="area"),
    case("grid_sample", x(2, 3, 5, 7), x(2, 4, 9, 2), sample=True),
    *(
        case("grid_sample", x(2, 3, 5, 7), 2 * x(2, 4, 9, 2), mode, padding, corners)
        for mode in ("bilinear", "nearest", "bicubic")
        for padding in PADDINGS
        for corners in (False, True)
    ),
    *(case("grid_sample", x(2, 2, 3, 5, 4), x(2, 3, 2, 5, 3), "bilinear", padding) for padding in PADDINGS),
    case("grid_sample", x(2, 2, 3, 5, 4), x(2, 3, 2, 5, 3), "nearest", "reflection", True),
    *(case("grid_sample", x(1, 2, 5, 3), ties(1, 6, 7, 2), "bilinear", padding, True) for padding in PADDINGS),
    case("grid_sample", x(1, 2, 4, 6), ties(1, 6, 7, 2), "nearest"),
    case("grid_sample", x(1, 2, 4, 6), ties(1, 6, 7, 2), "bicubic", align_corners=True),
    case("grid_sample", x(1, 2, 1, 3), x(1, 3, 1, 2), "bicubic", "reflection", True),
    case("grid_sample", x(0, 2, 3, 3), x(0, 3, 1, 2)),
    case("pad", x(2, 3, 5, 7), (1, 2, 3, 0), sample=True),
    case("pad", x(3, 5, 7), [2, -1, -2, 3, 1, 1], "constant", -2.5),
    *(case("pad", x(2, 3, 5, 7), (3, 6, 4, 1), mode) for mode in ("reflect", "replicate", "circular")),
    *(case("pad", x(3, 9), (-2, 4), mode, 0) for mode in ("reflect", "replicate", "circular")),
]

NORMALISATIONS = [
    case("layer_norm", x(3, 5, 37), (37,), x(37), x(37), sample=True),
    case("layer_norm", 100 + x(3, 5, 7), [5, 7], eps=0.1),
    case("layer_norm", x(7), (7,), None, x(7)),
    case("rms_norm", x(3, 5, 37), (37,), x(37), sample=True),
    case("rms_norm", 1e-8 * x(3, 5, 7), (5, 7)),
    case("rms_norm", x(3, 7), (7,), None, 0.1),
    case("group_norm", x(2, 6, 5, 7), 3, x(6), x(6), sample=True),
    case("group_norm", x(3, 9), 1, eps=0.1),
    case("batch_norm", x(3, 5, 7, 9), x(5), positive(5), x(5), x(5), sample=True),
    case("batch_norm", x(3, 5), x(5), positive(5), eps=0.1),
    case("batch_norm", x(3, 5, 7), None, None, x(5), x(5), True),
    case("batch_norm_train", x(3, 5, 7, 9), x(5), x(5), sample=True),
    case("batch_norm_train", x(7, 5), None, None, 0.1),
    case("local_response_norm", x(2, 7, 5, 9), 5, 0.1, 0.75, 2, sample=True),
    case("local_response_norm", x(2, 7, 5), 4, alpha=0.5, beta=0.6),
    case("local_response_norm", x(2, 3, 2, 3, 5), 9),
]

LAYERS = [
    case("linear", x(3, 5, 19), x(7, 19), x(7), sample=True),
    case("linear", x(19), x(7, 19)),
    case("linear", x(5, 19), x(19)),
    case("linear", x(5, 0), x(7, 0), x(7)),
    case("embedding", TOKENS, x(7, 5), sample=True),
    case("embedding", TOKENS.astype("int32"), x(7, 5), -1),
    case("dropout", x(3, 7), 0.3, False, sample=True),
    case("dropout", x(3, 7), 0.0),
    case("scaled_dot_product_attention", x(2, 3, 5, 9), x(2, 3, 7, 9), x(2, 3, 7, 11), sample=True),
    case("scaled_dot_product_attention", x(3, 5, 9), x(3, 7, 9), x(3, 7, 9), is_causal=True, scale=0.7),
    case("scaled_dot_product_attention", x(2, 3, 5, 9), x(1, 3, 7, 9), x(2, 1, 7, 3), SEEN),
    case("scaled_dot_product_attention", x(5, 9), x(7, 9), x(7, 3), np.where(SEEN, x(5, 7), -inf)),
    case("scaled_dot_product_attention", x(2, 6, 5, 9), x(2, 2, 7, 9), x(2, 2, 7, 3), enable_gqa=True),
    case("scaled_dot_product_attention", x(2, 5, 9), x(2, 0, 9), x(2, 0, 3)),
]

LOSSES = [
    case("mse_loss", x(3, 37), x(3, 37), sample=True),
    case("mse_loss", x(3, 7), x(7), reduction="sum"),
    case("mse_loss", x(3, 7), x(3, 7), reduction="none"),
    case("mse_loss", x(3, 7), x(3, 7), weight=positive(3, 7)),
    case("smooth_l1_loss", x(3, 37), x(3, 37), sample=True),
    case("smooth_l1_loss", x(3, 7), x(7), reduction="sum", beta=0.3),
    *(case("smooth_l1_loss", ties(3, 7), ties(3, 7), reduction="none", beta=beta) for beta in (0.0, 1.0)),
    case("binary_cross_entropy_with_logits", x(3, 37), chances(3, 37), sample=True),
    case("binary_cross_entropy_with_logits", KINKS[:-2], chances(14), reduction="none"),
    case("binary_cross_entropy_with_logits", x(3, 7), ties(3, 7) ** 2, positive(3, 1), pos_weight=positive(7)),
    case("ctc_loss", x(9, 3, 5), TRANSCRIPTS, np.array([9, 6, 4]), np.array([4, 2, 0]), sample=True),
    case("ctc_loss", x(9, 3, 5), np.array([1, 1, 3, 0, 4]), np.array([7, 9, 1]), np.array([3, 1, 1]), 2, "none"),
    case("ctc_loss", x(5, 3, 5), TRANSCRIPTS, np.array([4, 2, 0]), np.array([4, 2, 0]), 0, "sum", True),
    case("nll_loss", x(7, 5), IGNORED, positive(5), sample=True),
    case("cross_entropy", x(7, 5), LABELS, sample=True),
    case("cross_entropy", 1e4 * x(7, 5), LABELS.astype("uint8"), reduction="sum"),
    case("cross_entropy", holes(x(7, 5), -inf, (0, 0), (1, 0)), IGNORED, reduction="none"),
    case("cross_entropy", x(7, 5), IGNORED, positive(5), label_smoothing=0.2),
    case("cross_entropy", x(7, 5), np.full(7, -100)),
    case("cross_entropy", x(2, 5, 3, 7), PIXEL_LABELS, positive(5), ignore_index=3, sample=True),
    case("cross_entropy", x(2, 5, 3, 7), PIXEL_LABELS, reduction="none", label_smoothing=0.1),
    case("cross_entropy", x(5), np.array(3)),
    case("cross_entropy", x(0, 5), LABELS[:0]),
    case("cross_entropy", x(3, 5, 7), chances(3, 5, 7), positive(5), label_smoothing=0.1),
    case("cross_entropy", x(5), chances(5), reduction="none"),
]

# PyTorch has no functions to compare these with, so they are not among the `CASES`.
OPTIMISERS = [
    case("sgd_step", x(3, 37), x(3, 37), x(3, 37), 0.1, 0.9, 0.01, sample=True),
    case("adamw_step", x(3, 37), x(3, 37), x(3, 37), positive(3, 37), 3, 0.01, sample=True),
]

CASES = [*ACTIVATIONS, *CONVOLUTIONS, *POOLS, *RESAMPLING, *NORMALISATIONS, *LAYERS, *LOSSES]
SAMPLES = [entry for entry in CASES if entry.sample]
