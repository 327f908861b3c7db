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


def video_conv(x: Any, w: Any) -> Any:
    """3 by 3 by 3, with a stride of 2 in space but not in time."""
    n, k, c, d, r, s = ek.indices("n k c d r s")
    t, p, q = ek.index("t", x.shape[2]), ek.index("p", (x.shape[3] + 1) // 2), ek.index("q", (x.shape[4] + 1) // 2)
    voxel = x.padded(0)[n, c, t + d - 1, 2 * p + r - 1, 2 * q + s - 1]
    return ek.tensor((n, k, t, p, q), ek.sum(voxel * w[k, c, d, r, s], over=(c, d, r, s)))


def row_conv(x: Any, w: Any) -> Any:
    """Inception's 1 by 7."""
    n, k, c, p, s = ek.indices("n k c p s")
    q = ek.index("q", x.shape[3])
    return ek.tensor((n, k, p, q), ek.sum(x.padded(0)[n, c, p, q + s - 3] * w[k, c, 0, s], over=(c, s)))


def shared_key_attention(q: Any, k: Any, v: Any) -> Any:
    """Four heads of queries share each head of keys and values."""
    h, i, j, d, e = ek.indices("h i j d e")
    score = ek.sum(q[h, i, d] * k[h // 4, j, d], over=d) * q.shape[2] ** -0.5
    weight = ek.exp(score - ek.logsumexp(score, over=j))
    return ek.tensor((h, i, e), ek.sum(weight * v[h // 4, j, e], over=j))


def shared_key_attention_torch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q[None], k[None], v[None], enable_gqa=True)[0]


def instance_norm_leaky(x: Any, gain: Any, bias: Any) -> Any:
    n, c, h, w = ek.indices("n c h w")
    centred = x[n, c, h, w] - ek.mean(x[n, c, h, w], over=(h, w))
    y = centred / ek.sqrt(ek.mean(centred**2, over=(h, w)) + 1e-5) * gain[c] + bias[c]
    return ek.tensor((n, c, h, w), ek.where(y > 0, y, 0.2 * y))


def instance_norm_leaky_torch(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return F.leaky_relu(F.instance_norm(x, weight=gain, bias=bias), 0.2)


def snake(library: Any, x: Any, log_rate: Any) -> Any:
    """A periodic activation with a learnt rate for each channel."""
    rate = library.exp(log_rate / 4)[:, None]
    return x + library.sin(rate * x) ** 2 / rate


def cosine_similarity(a: Any, b: Any) -> Any:
    a, b = (x / ek.maximum(ek.sqrt(ek.sum(x * x, axis=1, keepdims=True)), 1e-8) for x in (a, b))
    return ek.sum(a * b, axis=1)


def dynamic_conv(x: Any, logits: Any) -> Any:
    """Each token and head has a causal filter of its own, normalised by a softmax."""
    n, t, h, d, r = ek.indices("n t h d r")
    weight = ek.exp(logits[n, t, h, r] - ek.logsumexp(logits[n, t, h, r], over=r))
    return ek.tensor((n, t, h, d), ek.sum(weight * x.padded(0)[n, t + r - 14, h, d], over=r))


def dynamic_conv_torch(x: Tensor, logits: Tensor) -> Tensor:
    windows = F.pad(x, (0, 0, 0, 0, 14, 0)).unfold(1, 15, 1)
    return (windows * logits.softmax(3)[:, :, :, None]).sum(4)


def potential(library: Any, places: Any, charges: Any) -> Any:
    """The softened potential at each particle, from all of them."""
    squares = ((places[:, :, None] - places[:, None]) ** 2).sum(3)
    return (charges[:, None] * library.rsqrt(squares + 0.1)).sum(2)


def stereo_costs(left: Any, right: Any) -> Any:
    """The L1 distance between features, at each of 23 disparities."""
    n, c, h, w = ek.indices("n c h w")
    d = ek.index("d", 23)
    return ek.tensor((n, d, h, w), ek.sum(abs(left[n, c, h, w] - right.padded(0)[n, c, h, w - d]), over=c))


def stereo_costs_torch(left: Tensor, right: Tensor) -> Tensor:
    padded, width = F.pad(right, (22, 0)), right.shape[3]
    return torch.stack([(left - padded[..., 22 - d : 22 - d + width]).abs().sum(1) for d in range(23)], 1)


def suite(small: bool = False) -> list[Workload]:
    def size(full: int, little: int) -> int:
        return little if small else full

    height, width, tokens, features = size(53, 7), size(59, 11), size(509, 17), size(389, 13)
    channels, outputs, samples = size(97, 5), size(83, 7), size(4999, 29)
    return [
        Workload("experts_train", "vendor", [(7, size(211, 5), features), (7, size(331, 9), features)],
                 lambda x, w: ek.einsum("eti,eoi->eto", x, w), lambda x, w: x @ w.mT,
                 True, terms=7 * size(211 * 331, 5 * 9) * features),
        Workload("video_conv", "vendor", [(2, 19, 11, height, width), (37, 19, 3, 3, 3)],
                 video_conv, lambda x, w: F.conv3d(x, w, stride=(1, 2, 2), padding=1),
                 images=True, terms=2 * 11 * ((height + 1) // 2) * ((width + 1) // 2) * 37 * 19 * 27),
        Workload("row_conv_train", "vendor", [(11, channels, 17, 19), (outputs, channels, 1, 7)],
                 row_conv, lambda x, w: F.conv2d(x, w, padding=(0, 3)),
                 True, images=True, terms=11 * 17 * 19 * outputs * channels * 7),
        Workload("shared_key_attention", "vendor", [(12, tokens, 72), (3, tokens, 72), (3, tokens, 72)],
                 shared_key_attention, shared_key_attention_torch, terms=12 * tokens * tokens * 2 * 72),
        Workload("instance_norm_leaky_train", "fused", [(7, channels, height, width), (channels,), (channels,)],
                 instance_norm_leaky, instance_norm_leaky_torch, True, images=True),
        Workload("snake_train", "fused", [(5, channels, samples), (channels,)],
                 partial(snake, ek), partial(snake, torch), True),
        Workload("cosine_similarity_train", "fused", [(size(3001, 7), size(769, 37))] * 2,
                 cosine_similarity, F.cosine_similarity, True),
        Workload("dynamic_conv_train", "custom", [(3, tokens, 7, 61), (3, tokens, 7, 15)],
                 dynamic_conv, dynamic_conv_torch, True, terms=3 * tokens * 7 * 61 * 15),
        Workload("potential_train", "custom", [(7, tokens, 3), (7, tokens)],
                 partial(potential, ek), partial(potential, torch), True, terms=7 * tokens * tokens * 4),
        Workload("stereo_costs_train", "custom", [(2, 29, height, size(157, 31))] * 2,
                 stereo_costs, stereo_costs_torch, True, terms=2 * 29 * height * size(157, 31) * 23),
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
        report.summary(record.outcomes, HELD_OUT_SHARE),
        report.losses(record.outcomes, record.failures),
        report.setting("torch"),
    ]
    print("", *parts, sep="\n\n")
    if record.outcomes and not (options.names or options.no_compile):
        report.publish({"held-out": "\n\n".join(parts)})
    return record.status


if __name__ == "__main__":
    timing.restart_with_warm_heap()
    sys.exit(main())
