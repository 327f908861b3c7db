"""The ops of `torch.nn.functional`, written in einkern's own language. Every gradient is derived."""

from einkern.nn.activations import elu, gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, softplus, tanh
from einkern.nn.attention import scaled_dot_product_attention
from einkern.nn.convolutions import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from einkern.nn.layers import dropout, embedding, linear
from einkern.nn.losses import cross_entropy, mse_loss, nll_loss
from einkern.nn.normalisation import batch_norm, batch_norm_train, group_norm, layer_norm, local_response_norm, rms_norm
from einkern.nn.optimisers import adamw_step, sgd_step
from einkern.nn.padding import pad
from einkern.nn.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from einkern.nn.resampling import interpolate, upscale

__all__ = [
    "adamw_step",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "batch_norm_train",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "group_norm",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "linear",
    "local_response_norm",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mse_loss",
    "nll_loss",
    "pad",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "sgd_step",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
    "upscale",
]
