"""The table of operators, against PyTorch's own samples. `opinfo.py` runs them all, at more length."""

import re

import opinfo
import pytest
import torch

from einkern.aten import TABLE
from einkern.aten.decompositions import decompositions

NAMES = """
    __getitem__ __rpow__ __rsub__ _native_batch_norm_legit _softmax_backward_data abs acos acosh add addbmm addcdiv
    addcmul addmm addmv addr all amax amin aminmax any arange argmax argmin argsort as_strided as_strided_scatter asin
    asinh atan atan2 atanh baddbmm bernoulli bfloat16 block_diag bmm bool broadcast_to bucketize cat cauchy cdist ceil
    chunk clamp clamp_max clamp_min clone constant_pad_nd copysign cos cosh count_nonzero cross cummax cummin cumprod
    cumsum deg2rad diag diag_embed diagonal diagonal_scatter diff dist div.floor_rounding div.no_rounding_mode
    div.trunc_rounding dot double einsum empty empty_like eq erf erfc exp exp2 expand expm1 exponential eye fill flatten
    flip float_power floor floor_divide fmax fmin fmod frac frexp full full_like gather ge gt half heaviside hypot
    index_add index_copy index_put index_reduce.amax index_reduce.mean index_select inner int isclose isfinite isin
    isinf isnan isneginf isposinf kron kthvalue ldexp le lerp linalg.vector_norm linspace log log10 log1p log2
    log_softmax logaddexp logaddexp2 logcumsumexp logical_and logical_not logical_or logical_xor logit logspace
    logsumexp lt masked_fill masked_scatter masked_select matmul max.binary max.reduction_no_dim max.reduction_with_dim
    maximum mean median min.binary min.reduction_no_dim min.reduction_with_dim minimum mm movedim mul mv nan_to_num
    nanmean nanmedian nansum narrow native_dropout_backward native_layer_norm ne neg new_full new_ones new_zeros
    nextafter nonzero nonzero_static norm normal ones ones_like outer permute pow prod put rad2deg rand_like randint
    randn reciprocal remainder repeat repeat_interleave reshape roll rot90 round round.decimals_3 rsqrt rsub
    scalar_tensor scatter scatter_add scatter_reduce.amin scatter_reduce.mean scatter_reduce.prod searchsorted select
    select_scatter sgn sigmoid sign signbit sin sinc sinh slice slice_scatter softmax sort special.entr special.ndtr
    split split_with_sizes sqrt square squeeze stack std std_mean sub sum t take take_along_dim tan tanh tensordot tile
    topk trace transpose tril triu trunc unbind unflatten unfold uniform unsqueeze var var_mean view where xlogy zeros
"""
LAYERS = """
    adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d avg_pool3d batch_norm bilinear binary_cross_entropy
    binary_cross_entropy_with_logits celu conv1d conv2d conv_transpose2d cross_entropy dropout elu embedding
    embedding_bag gelu glu grid_sample group_norm hardsigmoid hardswish hardtanh huber_loss interpolate.bilinear
    interpolate.nearest kl_div l1_loss leaky_relu linear logsigmoid max_pool2d mish mse_loss nll_loss pad.reflect
    pad.replicate pdist pixel_shuffle prelu relu relu6 rms_norm rrelu scaled_dot_product_attention silu softplus unfold
"""
OF_INTEGERS = """
    __rmod__ baddbmm bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor cumsum
    div.floor_rounding div.trunc_rounding fmod gcd lcm mm pow sin sum
"""
FLOATS = [*NAMES.split(), *(f"nn.functional.{name}" for name in LAYERS.split())]
GRAPHS = [(torch.float32, FLOATS[start : start + 12]) for start in range(0, len(FLOATS), 12)]
GRAPHS += [(torch.int32, OF_INTEGERS.split())]


@pytest.mark.parametrize(("dtype", "names"), GRAPHS, ids=[names[0] for _, names in GRAPHS])
def test_results_and_gradients_are_those_of_eager(dtype, names):
    cases = {name: opinfo.samples_of(name, dtype, 1) for name in names}
    assert all(cases.values())
    opinfo.compare(cases)


def test_overlapping_windows_of_dynamic_sizes():
    opinfo.compare({"as_strided_copy": opinfo.samples_of("as_strided_copy", torch.float32, 3)}, dynamic=True)


def test_the_core_set_is_covered():
    """But for transforms, and what computes nothing or never reaches a back end."""
    exempt = re.compile(r"aten::(_fft|sym_|_local_scalar_dense|resize_|as_strided|.*\.out$)")
    names = {
        name.split("::")[1].partition(".")[0] for name in torch._C._dispatch_get_all_op_names() if "aten::" in name
    }
    packets = [getattr(torch.ops.aten, name) for name in names]
    core = [
        op
        for packet in packets
        for op in (getattr(packet, name) for name in packet.overloads())
        if torch.Tag.core in op.tags
    ]
    left = [op for op in core if op.name() not in TABLE and op not in decompositions() and not op._can_decompose()]
    assert len(core) > 180 and [op for op in left if not exempt.match(op.name())] == []
