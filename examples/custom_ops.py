"""A gallery of ops that PyTorch has no kernel for, each in a few lines. Running it checks their gradients.

`GALLERY` holds each op with small arguments in float64.
"""

import math
from typing import Any

import numpy as np

import einkern as ek


@ek.op
def correlation(a: Any, b: Any, *, radius: int = 4) -> Any:
    """FlowNet's cost volume: how well each pixel of `a` matches the pixels of `b` around it."""
    n, c, h, w = ek.indices("n c h w")
    u, v = ek.index("u", 2 * radius + 1), ek.index("v", 2 * radius + 1)
    shifted = b.padded(0)[n, c, h + u - radius, w + v - radius]
    return ek.tensor((n, u, v, h, w), ek.mean(a[n, c, h, w] * shifted, over=c))


@ek.op
def involution(x: Any, kernel: Any) -> Any:
    """Each pixel has its own `kernel` [N, groups, R, S, H, W], which the channels of a group share."""
    n, c, h, w, r, s = ek.indices("n c h w r s")
    group = c // (x.shape[1] // kernel.shape[1])
    pixel = x.padded(0)[n, c, h + r - kernel.shape[2] // 2, w + s - kernel.shape[3] // 2]
    return ek.tensor((n, c, h, w), ek.sum(pixel * kernel[n, group, r, s, h, w], over=(r, s)))


@ek.op
def deformable_conv(x: Any, offset: Any, weight: Any) -> Any:
    """A convolution whose taps move by `offset` [N, R, S, 2, H, W], rows first, and read between pixels."""
    n, k, c, h, w, r, s = ek.indices("n k c h w r s")
    row = h + r - weight.shape[2] // 2 + offset[n, r, s, 0, h, w]
    column = w + s - weight.shape[3] // 2 + offset[n, r, s, 1, h, w]
    pixel = sum(a * b * x.padded(0)[n, c, i, j] for i, a in neighbours(row) for j, b in neighbours(column))
    return ek.tensor((n, k, h, w), ek.sum(pixel * weight[k, c, r, s], over=(c, r, s)))


def neighbours(position: Any) -> list[tuple[Any, Any]]:
    """The integers either side of `position`, each with its weight in a linear interpolation."""
    below = ek.floor(position)
    return [(below.astype("int64"), 1 - (position - below)), (below.astype("int64") + 1, position - below)]


@ek.op
def locally_connected(x: Any, weight: Any) -> Any:
    """A convolution that shares nothing: `weight` [K, C, R, S, P, Q] has a filter for each output pixel."""
    n, k, c, p, q, r, s = ek.indices("n k c p q r s")
    return ek.tensor((n, k, p, q), ek.sum(x[n, c, p + r, q + s] * weight[k, c, r, s, p, q], over=(c, r, s)))


def compare_patches(x: Any, weight: Any, penalty: Any) -> Any:
    """Minus the total `penalty` of the differences between each patch of `x` and each filter."""
    n, k, c, r, s = ek.indices("n k c r s")
    p, q = ek.index("p", x.shape[2]), ek.index("q", x.shape[3])
    pixel = x.padded(0)[n, c, p + r - weight.shape[2] // 2, q + s - weight.shape[3] // 2]
    return ek.tensor((n, k, p, q), -ek.sum(penalty(pixel - weight[k, c, r, s]), over=(c, r, s)))


@ek.op
def adder_conv(x: Any, weight: Any) -> Any:
    """AdderNet's convolution: minus the L1 distance from each patch to each filter."""
    return compare_patches(x, weight, ek.abs)


@adder_conv.defvjp
def adder_surrogate(cotangent: Any, output: Any, x: Any, weight: Any) -> tuple[Any, Any]:
    """The true slope is a sign, which trains badly. AdderNet uses the difference itself, clipped to 1 for `x`."""
    (for_x,) = ek.vjp(lambda x: compare_patches(x, weight, huber), x)[1](cotangent)
    (for_weight,) = ek.vjp(lambda weight: compare_patches(x, weight, half_square), weight)[1](cotangent)
    return for_x, for_weight


def half_square(difference: Any) -> Any:
    return difference * difference / 2


def huber(difference: Any) -> Any:
    return ek.where(abs(difference) <= 1, half_square(difference), abs(difference) - 0.5)


@ek.op
def neighbourhood_attention(query: Any, key: Any, value: Any, *, size: int = 3) -> Any:
    """Each pixel of [heads, H, W, D] attends to the nearest `size` by `size`. At an edge the window moves inwards."""
    g, h, w, d, e = ek.indices("g h w d e")
    r, s = ek.index("r", size), ek.index("s", size)
    i = ek.clip(h - size // 2, 0, key.shape[1] - size) + r
    j = ek.clip(w - size // 2, 0, key.shape[2] - size) + s
    score = ek.sum(query[g, h, w, d] * key[g, i, j, d], over=d) / math.sqrt(query.shape[3])
    share = ek.exp(score - ek.logsumexp(score, over=(r, s)))
    return ek.tensor((g, h, w, e), ek.sum(share * value[g, i, j, e], over=(r, s)))


@ek.op
def log_matmul(a: Any, b: Any) -> Any:
    """The product of matrices of log-probabilities, as in hidden Markov models and CRFs."""
    i, j, k = ek.indices("i j k")
    return ek.tensor((i, j), ek.logsumexp(a[i, k] + b[k, j], over=k))


@ek.op
def selective_scan(x: Any, delta: Any, a: Any, b: Any, c: Any) -> Any:
    """Mamba's recurrence, on `x` and `delta` [T, N, D], `a` [D, S], and `b` and `c` [T, N, S]."""

    def step(state: Any, inputs: Any) -> tuple[Any, Any]:
        x, delta, b, c = inputs
        n, d, s = ek.indices("n d s")
        new = ek.exp(delta[n, d] * a[d, s]) * state[n, d, s] + delta[n, d] * b[n, s] * x[n, d]
        return ek.tensor((n, d, s), new), ek.tensor((n, d), ek.sum(new * c[n, s], over=s))

    return ek.scan(step, ek.zeros((x.shape[1], *a.shape), x.dtype), (x, delta, b, c))[1]


def random_arrays(*shapes: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    return tuple(rng.standard_normal(shape) for shape in shapes)


def scan_arguments() -> tuple[np.ndarray, ...]:
    x, delta, a, b, c = random_arrays((9, 2, 5), (9, 2, 5), (5, 3), (9, 2, 3), (9, 2, 3))
    return x, abs(delta), -abs(a), b, c  # so that the state decays


GALLERY = {
    correlation: random_arrays((2, 3, 7, 9), (2, 3, 7, 9)),
    involution: random_arrays((2, 6, 7, 9), (2, 2, 3, 3, 7, 9)),
    deformable_conv: random_arrays((2, 3, 7, 9), (2, 3, 3, 2, 7, 9), (5, 3, 3, 3)),
    locally_connected: random_arrays((2, 3, 7, 9), (5, 3, 3, 3, 5, 7)),
    adder_conv: random_arrays((2, 3, 7, 9), (5, 3, 3, 3)),
    neighbourhood_attention: random_arrays((2, 7, 9, 5), (2, 7, 9, 5), (2, 7, 9, 3)),
    log_matmul: random_arrays((7, 9), (9, 5)),
    selective_scan: scan_arguments(),
}

# For each argument of an op with a surrogate gradient, the function whose true gradient that is.
SURROGATES = {
    adder_conv: [
        ek.op(lambda x, weight: compare_patches(x, weight, huber)),
        ek.op(lambda x, weight: compare_patches(x, weight, half_square)),
    ]
}


def gradients(op: ek.Op, args: tuple[np.ndarray, ...], cotangent: np.ndarray) -> tuple[np.ndarray, ...]:
    return ek.op(lambda cotangent, *args: ek.vjp(op, *args)[1](cotangent))(cotangent, *args)


def gradient_error(op: ek.Op, args: tuple[np.ndarray, ...], step: float = 1e-6) -> float:
    """The worst relative gap between a gradient and a central difference, along a random direction of each argument."""
    rng = np.random.default_rng(1)
    cotangent, errors = rng.standard_normal(op(*args).shape), []
    for n, gradient in enumerate(gradients(op, args, cotangent)):
        function, direction = SURROGATES[op][n] if op in SURROGATES else op, rng.standard_normal(gradient.shape)
        ahead, behind = (function(*args[:n], args[n] + move * direction, *args[n + 1 :]) for move in (step, -step))
        slope = np.vdot(cotangent, ahead - behind) / (2 * step)
        errors.append(abs(np.vdot(gradient, direction) / slope - 1))
    return float(np.max(errors))


def main() -> None:
    for op, args in GALLERY.items():
        error = gradient_error(op, args)
        print(f"{op.__name__:24} gives {op(*args).shape!s:16} gradient error {error:.0e}")
        if not error < 1e-6:
            raise SystemExit(f"the gradient of {op.__name__} is wrong")


if __name__ == "__main__":
    main()
