"""The workloads as a JAX user writes them, under `jax.jit`. Images are channels-last, as XLA prefers."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from contest import Contender
from jax import Array, lax
from workloads import Workload


def conv(x: Array, w: Array, stride: int = 1, pad: int = 0, groups: int = 1) -> Array:
    """With `feature_group_count`, XLA takes seconds over the gradients, so groups are taken apart here."""
    rank = x.ndim - 2
    if groups == x.shape[-1]:
        return depthwise(x, w, stride, pad)
    if groups > 1:
        parts = zip(jnp.split(x, groups, -1), jnp.split(w, groups, -1), strict=True)
        return jnp.concatenate([conv(*part, stride, pad) for part in parts], -1)
    layouts = ("NHWC", "HWIO", "NHWC") if rank == 2 else ("NDHWC", "DHWIO", "NDHWC")
    return lax.conv_general_dilated(x, w, (stride,) * rank, [(pad, pad)] * rank, dimension_numbers=layouts)


def depthwise(x: Array, w: Array, stride: int, pad: int) -> Array:
    x = jnp.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    height, breadth = x.shape[1] - w.shape[0] + 1, x.shape[2] - w.shape[1] + 1
    return sum(x[:, r : r + height : stride, s : s + breadth : stride] * w[r, s, 0] for r, s in np.ndindex(w.shape[:2]))


def max_pool(x: Array, width: int, stride: int, pad: int = 0) -> Array:
    padding = ((0, 0), (pad, pad), (pad, pad), (0, 0))
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, width, width, 1), (1, stride, stride, 1), padding)


def gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=False)


def attention(q: Array, k: Array, v: Array) -> Array:
    return jax.nn.softmax(q @ k.mT / math.sqrt(q.shape[2])) @ v


def layer_norm(x: Array, gain: Array, bias: Array) -> Array:
    return (x - x.mean(1, keepdims=True)) * lax.rsqrt(x.var(1, keepdims=True) + 1e-5) * gain + bias


def lrn(x: Array) -> Array:
    squares = jnp.pad(x * x, ((0, 0), (2, 2), (0, 0), (0, 0)))
    return x / (2 + 0.1 * sum(squares[:, r : r + x.shape[1]] for r in range(5)) / 5) ** 0.75


def convnet(x: Array, w1: Array, w2: Array, w3: Array) -> Array:
    for w in (w1, w2):
        x = max_pool(jax.nn.leaky_relu(conv(x, w, pad=1) / w.shape[2], 0.1), 2, 2)
    return jax.nn.log_softmax(jnp.moveaxis(x, 3, 1).reshape(len(x), -1) @ w3 / 64)


def shifts(x: Array, width: int) -> list[Array]:
    """Each shift of the zero-padded image `x` under a square window, row by row."""
    height, breadth = x.shape[-2:]
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(width // 2, width // 2)] * 2)
    return [x[..., r : r + height, s : s + breadth] for r in range(width) for s in range(width)]


def correlation(a: Array, b: Array) -> Array:
    return jnp.stack([(a * shifted).mean(1) for shifted in shifts(b, 9)], 1).reshape(len(a), 9, 9, *a.shape[2:])


def adder_conv(x: Array, w: Array) -> Array:
    columns = jnp.stack(shifts(x, 3), 2)[:, None]
    return -abs(columns - w.reshape(*w.shape[:2], 9, 1, 1)).sum((2, 3))


def involution(x: Array, kernel: Array) -> Array:
    grouped = x.reshape(*kernel.shape[:2], -1, *x.shape[2:])
    terms = (shifted * kernel[:, :, None, tap // 7, tap % 7] for tap, shifted in enumerate(shifts(grouped, 7)))
    return sum(terms).reshape(x.shape)


def window_attention(q: Array, k: Array, v: Array) -> Array:
    j = np.arange(q.shape[1])[:, None] + np.arange(33) - 16
    keys, values = (t[:, j.clip(0, q.shape[1] - 1)] for t in (k, v))
    score = jnp.einsum("hid,hird->hir", q, keys) / math.sqrt(q.shape[2])
    weight = jax.nn.softmax(jnp.where((j >= 0) & (j < q.shape[1]), score, -jnp.inf))
    return jnp.einsum("hir,hire->hie", weight, values)


FORWARDS: dict[str, Callable[..., Array]] = {
    "matmul": jnp.matmul,
    "linear_gelu": lambda x, w, b: gelu(x @ w.T + b),
    "attention": attention,
    "softmax": jax.nn.softmax,
    "layer_norm_train": layer_norm,
    "bias_gelu_train": lambda x, b: gelu(x + b),
    "lrn_train": lrn,
    "max_pool_train": lambda x: max_pool(x, 3, 2, 1),
    "upscale_train": lambda x: x.repeat(2, 1).repeat(2, 2),
    "convnet_train": convnet,
    "perceptron_train": lambda x, a, b, c: jax.nn.sigmoid(jax.nn.sigmoid(x @ a) @ b) @ c,
    "correlation_train": correlation,
    "adder_conv_train": adder_conv,
    "involution_train": involution,
    "max_plus": lambda a, b: (a[:, :, None] + b).max(1),
    "window_attention_train": window_attention,
}


def contender(work: Workload, arrays: Sequence[np.ndarray], seed: np.ndarray | None) -> Contender:
    forward = partial(conv, **work.convolution) if work.convolution is not None else FORWARDS[work.name]

    def order(position: int, rank: int) -> list[int]:
        """Of the axes of one input. The first is an image, and any later one of its rank is a filter."""
        if not work.images or rank < 4:
            return list(range(rank))
        return [0, *range(2, rank), 1] if position == 0 else [*range(2, rank), 1, 0]

    def convert(position: int, array: np.ndarray) -> Array:
        return jnp.asarray(array.transpose(order(position, array.ndim)))

    def restore(results: Sequence[Array]) -> list[np.ndarray]:
        pairs = zip((0, *range(len(results) - 1)), results, strict=True)
        return [np.asarray(result).transpose(np.argsort(order(n, result.ndim))) for n, result in pairs]

    @jax.jit
    def run(cotangent: Array | None, *inputs: Array) -> list[Array]:
        if cotangent is None:
            return [forward(*inputs)]
        out, pullback = jax.vjp(forward, *inputs)
        return [out, *pullback(cotangent)]

    arguments = None if seed is None else convert(0, seed), *map(convert, range(len(arrays)), arrays)
    return Contender(lambda: [result.block_until_ready() for result in run(*arguments)], restore)
