"""The ops of `torch.nn.functional`, written in einkern's own language. Every gradient is derived."""

from einkern.nn.activations import (
    elu as elu,
    gelu as gelu,
    leaky_relu as leaky_relu,
    log_softmax as log_softmax,
    logsigmoid as logsigmoid,
    mish as mish,
    relu as relu,
    sigmoid as sigmoid,
    silu as silu,
    softmax as softmax,
    softplus as softplus,
    tanh as tanh,
)
from einkern.nn.attention import scaled_dot_product_attention as scaled_dot_product_attention
from einkern.nn.convolutions import (
    conv1d as conv1d,
    conv2d as conv2d,
    conv3d as conv3d,
    conv_transpose1d as conv_transpose1d,
    conv_transpose2d as conv_transpose2d,
    conv_transpose3d as conv_transpose3d,
)
from einkern.nn.ctc import ctc_loss as ctc_loss
from einkern.nn.layers import (
    dropout as dropout,
    embedding as embedding,
    embedding_bag as embedding_bag,
    linear as linear,
    one_hot as one_hot,
)
from einkern.nn.losses import (
    binary_cross_entropy_with_logits as binary_cross_entropy_with_logits,
    cross_entropy as cross_entropy,
    mse_loss as mse_loss,
    nll_loss as nll_loss,
    smooth_l1_loss as smooth_l1_loss,
)
from einkern.nn.normalisation import (
    batch_norm as batch_norm,
    batch_norm_train as batch_norm_train,
    group_norm as group_norm,
    layer_norm as layer_norm,
    local_response_norm as local_response_norm,
    rms_norm as rms_norm,
)
from einkern.nn.optimisers import adamw_step as adamw_step, sgd_step as sgd_step
from einkern.nn.padding import pad as pad
from einkern.nn.pooling import (
    adaptive_avg_pool1d as adaptive_avg_pool1d,
    adaptive_avg_pool2d as adaptive_avg_pool2d,
    adaptive_avg_pool3d as adaptive_avg_pool3d,
    avg_pool1d as avg_pool1d,
    avg_pool2d as avg_pool2d,
    avg_pool3d as avg_pool3d,
    max_pool1d as max_pool1d,
    max_pool2d as max_pool2d,
    max_pool3d as max_pool3d,
)
from einkern.nn.resampling import interpolate as interpolate, upscale as upscale
from einkern.nn.sampling import grid_sample as grid_sample

__all__ = sorted(name for name, value in globals().items() if callable(value))
