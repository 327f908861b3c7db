"""Races einkern against PyTorch on ten ops outside workloads.py, to see whether its speed comes from general rules.

Their sizes are awkward, and they were written after the compiler was tuned. Once it is tuned on them, write ten more.
With no arguments this rewrites its tables in docs/performance.md. With any, it only prints.
"""

import sys
from functools import partial
from typing import Any

import entries
import report
import runner
import timing
import torch
import torch.nn.functional as F
from contest import COMPILED, PYTORCH
from targets import HELD_OUT_SHARE
from torch import Tensor
from workloads import Workload

import einkern as ek


def gated_linear(x: Any, w: Any, gate: Any) -> Any:
    i, j, k = ek.indices("i j k")
    opening = ek.sigmoid(ek.sum(x[i, k] * gate[j, k], over=k) / 16)
    return ek.tensor((i, j), ek.sum(x[i, k] * w[j, k], over=k) * opening)


def causal_conv(x: Any, w: Any) -> Any:
    """WaveNet's: three taps into the past, five samples apart."""
    n, k, c, r = ek.indices("n k c r")
    t = ek.index("t", x.shape[2])
    return ek.tensor((n, k, t), ek.sum(x.padded(0)[n, c, t + 5 * (r - 2)] * w[k, c, r], over=(c, r)))


def grouped_5x3(x: Any, w: Any) -> Any:
    """Seven groups, and no padding."""
    n, k, c, r, s = ek.indices("n k c r s")
    p, q = ek.index("p", x.shape[2] - 4), ek.index("q", x.shape[3] - 2)
    pixel = x[n, k // (w.shape[0] // 7) * w.shape[1] + c, p + r, q + s]
    return ek.tensor((n, k, p, q), ek.sum(pixel * w[k, c, r, s], over=(c, r, s)))


def biased_attention(q: Any, k: Any, v: Any, bias: Any) -> Any:
    """Few queries look at many keys, with one bias for all the heads."""
    scores = ek.einsum("hid,hjd->hij", q, k) * q.shape[2] ** -0.5 + bias
    weights = ek.exp(scores - ek.max(scores, axis=2, keepdims=True))
    return weights @ v / ek.sum(weights, axis=2, keepdims=True)


def biased_attention_torch(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q[None], k[None], v[None], bias)[0]


def residual_norm(x: Any, branch: Any, scale: Any) -> Any:
    i, j = ek.indices("i j")
    total = x[i, j] + scale[j] * branch[i, j]
    centred = total - ek.mean(total, over=j)
    return ek.tensor((i, j), centred / ek.sqrt(ek.mean(centred**2, over=j) + 1e-5))


def mish(x: Any, bias: Any) -> Any:
    y = x + bias[:, None, None]
    return y * ek.tanh(ek.log1p(ek.exp(y)))


def response_norm(library: Any, x: Any, gain: Any) -> Any:
    """ConvNeXt V2's: each channel's energy, relative to the mean of all."""
    energy = library.sqrt((x * x).sum((2, 3)))
    return x + x * (gain * energy / energy.mean(1)[:, None])[:, :, None, None]


def dilate(x: Any, shape: Any) -> Any:
    """Grey-scale dilation, with a learnt 5 by 5 shape for each channel."""
    n, c, r, s = ek.indices("n c r s")
    p, q = ek.index("p", x.shape[2] - 4), ek.index("q", x.shape[3] - 4)
    return ek.tensor((n, c, p, q), ek.max(x[n, c, p + r, q + s] + shape[c, r, s], over=(r, s)))


def dilate_torch(x: Tensor, shape: Tensor) -> Tensor:
    # Not Tensor.unfold: taken twice, its gradient corrupts the heap under torch.compile in PyTorch 2.13.
    n, c, h, w = x.shape
    return (F.unfold(x, 5).view(n, c, 25, h - 4, w - 4) + shape.view(c, 25, 1, 1)).amax(2)


def locally_connected(x: Any, w: Any) -> Any:
    """Each channel and pixel has 3 by 3 weights of its own."""
    n, c, p, q, r, s = ek.indices("n c p q r s")
    return ek.tensor((n, c, p, q), ek.sum(x.padded(0)[n, c, p + r - 1, q + s - 1] * w[c, r, s, p, q], over=(r, s)))


def locally_connected_torch(x: Tensor, w: Tensor) -> Tensor:
    return (F.unfold(x, 3, padding=1).view(-1, *w.shape) * w).sum((2, 3))


def additive_scores(library: Any, queries: Any, keys: Any, v: Any) -> Any:
    """Bahdanau's attention scores: a hidden layer for every pair of a query and a key."""
    return (library.tanh(queries[:, :, None] + keys[:, None]) * v).sum(3)


def suite(small: bool = False) -> list[Workload]:
    def size(full: int, little: int) -> int:
        return little if small else full

    height, width, rows, features = size(47, 7), size(61, 11), size(467, 17), size(419, 13)
    channels, outputs, samples, keys = size(89, 5), size(101, 7), size(1301, 29), size(1153, 19)
    return [
        Workload("gated_linear_train", "vendor", [(rows, features), *[(size(601, 9), features)] * 2],
                 gated_linear, lambda x, w, gate: F.linear(x, w) * (F.linear(x, gate) / 16).sigmoid(),
                 True, terms=2 * rows * size(601, 9) * features),
        Workload("causal_conv_train", "vendor", [(5, channels, samples), (outputs, channels, 3)],
                 causal_conv, lambda x, w: F.conv1d(F.pad(x, (10, 0)), w, dilation=5),
                 True, terms=5 * samples * outputs * channels * 3),
        Workload("grouped_5x3", "vendor", [(11, 7 * 13, height, width), (7 * 19, 13, 5, 3)],
                 grouped_5x3, lambda x, w: F.conv2d(x, w, groups=7),
                 images=True, terms=11 * (height - 4) * (width - 2) * 7 * 19 * 13 * 15),
        Workload("biased_attention", "vendor", [(11, outputs, 88), (11, keys, 88), (11, keys, 88), (outputs, keys)],
                 biased_attention, biased_attention_torch, terms=11 * outputs * keys * 2 * 88),
        Workload("residual_norm_train", "fused", [*[(size(5003, 7), features)] * 2, (features,)],
                 residual_norm, lambda x, branch, scale: F.layer_norm(x + scale * branch, (features,)), True),
        Workload("mish_train", "fused", [(11, channels, height, width), (channels,)],
                 mish, lambda x, bias: F.mish(x + bias[:, None, None]), True, images=True),
        Workload("response_norm_train", "fused", [(11, channels, height, width), (channels,)],
                 partial(response_norm, ek), partial(response_norm, torch), True, images=True),
        Workload("dilate_train", "custom", [(3, channels, height, width), (channels, 5, 5)],
                 dilate, dilate_torch, True, terms=3 * channels * (height - 4) * (width - 4) * 25),
        Workload("locally_connected_train", "custom", [(13, 23, height, width), (23, 3, 3, height, width)],
                 locally_connected, locally_connected_torch, True, terms=13 * 23 * height * width * 9),
        Workload("additive_scores_train", "custom", [(7, width, 131), (7, outputs, 131), (131,)],
                 partial(additive_scores, ek), partial(additive_scores, torch), True, terms=7 * width * outputs * 131),
    ]  # fmt: skip


def main() -> int:
    parser = runner.parser_for(__doc__)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    options = parser.parse_args()
    workloads = {work.name: work for work in suite()}
    names = runner.select(parser, options.names, {name: work.group for name, work in workloads.items()})
    peers = {*PYTORCH} - ({COMPILED} if options.no_compile else set())
    record = runner.run_all(names, lambda name: entries.workload_race(workloads[name], peers))
    parts = [
        report.results(record.outcomes),
        report.summary(record.outcomes),
        report.losses(record.outcomes, record.failures),
        report.setting("torch"),
    ]
    print("", *parts, report.misses(record.outcomes, HELD_OUT_SHARE), sep="\n\n")
    if record.outcomes and not (options.names or options.no_compile):
        report.publish({"held-out": "\n\n".join(parts)})
    return record.status


if __name__ == "__main__":
    timing.restart_with_warm_heap()
    sys.exit(main())
