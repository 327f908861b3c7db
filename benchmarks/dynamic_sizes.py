"""One dynamic kernel against a static one for each shape, from the smallest shapes to the largest.

Run it on an idle machine. Each figure is the dynamic kernel's time over the static one's.
"""

import sys

import numpy as np
import timing

import einkern as ek

random = np.random.default_rng(0)
NEVER = -1e30  # the log of a chance of nothing


def normal(*shape):
    return random.standard_normal(shape, "float32")


def boxes(*shape):
    corner = random.random((*shape, 2), "float32")
    return np.concatenate([corner, corner + random.random((*shape, 2), "float32")], -1)


def attention(x, w):
    q, k, v = ((x @ w[n]).reshape(*x.shape[:2], 6, -1).swapaxes(1, 2) for n in range(3))
    return ek.nn.scaled_dot_product_attention(q, k, v).swapaxes(1, 2).reshape(x.shape) @ w[3]


def convolution(x, w):
    return ek.nn.relu(ek.nn.conv2d(x, w, padding=1))


def perceptron(x, up, down):
    return x + ek.nn.gelu(ek.nn.layer_norm(x, x.shape[1:]) @ up.T) @ down.T


def detection_loss(guesses, truths, scores):
    def area(box):
        return (box[..., 2] - box[..., 0]) * (box[..., 3] - box[..., 1])

    a, b = guesses[:, :, None, :], truths[:, None, :, :]
    sides = [ek.maximum(ek.minimum(a[..., n + 2], b[..., n + 2]) - ek.maximum(a[..., n], b[..., n]), 0) for n in (0, 1)]
    shared = sides[0] * sides[1]
    overlap = shared / (area(a) + area(b) - shared + 1e-6)
    return ((ek.sigmoid(scores) - overlap.max(2)) ** 2).mean() + (1 - overlap.max(1)).mean()


def ctc_loss(logits, labels):
    t, b = ek.indices("t b")
    s = ek.index("s", 2 * labels.shape[1] + 1)
    label, before = (ek.where(s % 2 == 1, labels.padded(0)[b, s // 2 - back], 0) for back in (0, 1))
    emitted = ek.tensor((t, b, s), ek.nn.log_softmax(logits, -1)[t, b, label])
    may_skip = ek.tensor((b, s), (s % 2 == 1) & (label != before))

    def step(alpha, emission):
        padded = alpha.padded(NEVER)
        paths = alpha[b, s], padded[b, s - 1], ek.where(may_skip[b, s], padded[b, s - 2], NEVER)
        most = ek.maximum(paths[0], ek.maximum(paths[1], paths[2]))
        return ek.tensor((b, s), most + ek.log(sum(ek.exp(path - most) for path in paths))) + emission, None

    alpha, _ = ek.scan(step, ek.tensor((b, s), ek.where(s < 1, 0.0, NEVER) + 0 * emitted[0, b, s]), emitted)
    return -ek.logsumexp(alpha[:, -2:], 1).mean()


CASES = {
    "attention": (
        attention,
        {"x": (0, 1)},
        lambda batch, length: (normal(batch, length, 384), normal(4, 384, 384) / 20),
        [(1, 12), (32, 17), (8, 128), (1, 2048)],
    ),
    "convolution": (
        convolution,
        {"x": (0, 2, 3)},
        lambda batch, height, width: (normal(batch, 64, height, width), normal(64, 64, 3, 3)),
        [(1, 14, 14), (64, 7, 7), (8, 56, 56), (1, 200, 300)],
    ),
    "perceptron": (
        perceptron,
        {"x": (0,)},
        lambda rows: (normal(rows, 576), normal(1536, 576) / 24, normal(576, 1536) / 40),
        [(1,), (16,), (128,), (2048,)],
    ),
    "detection_loss": (
        lambda guesses, truths, scores: ek.value_and_grad(detection_loss, (0, 2))(guesses, truths, scores)[1],
        {"guesses": (0, 1), "truths": (1,)},
        lambda batch, guesses, truths: (boxes(batch, guesses), boxes(batch, truths), normal(batch, guesses)),
        [(1, 300, 5), (64, 100, 7), (8, 2000, 20), (2, 20000, 50)],
    ),
    "ctc_loss": (
        lambda logits, labels: ek.value_and_grad(ctc_loss)(logits, labels),
        {"logits": (0, 1), "labels": (0, 1)},
        lambda time, batch, labels: (normal(time, batch, 32), random.integers(1, 32, (batch, labels))),
        [(50, 1, 10), (30, 128, 5), (200, 16, 40), (1000, 4, 150)],
    ),
}


def cost(static, dynamic, arguments):
    results = [op(*arguments) for op in (dynamic, static)]
    for got, want in zip(*(x if isinstance(x, tuple) else (x,) for x in results), strict=True):
        if not np.linalg.norm(got - want) < 1e-3 * np.linalg.norm(want):
            raise SystemExit("the two disagree")
    rounds = timing.take_turns({"static": lambda: static(*arguments), "dynamic": lambda: dynamic(*arguments)})
    return timing.median_ratio(rounds["dynamic"], rounds["static"])


def main():
    timing.restart_with_warm_heap()
    for name in sys.argv[1:] or CASES:
        body, axes, inputs, shapes = CASES[name]
        static, dynamic = ek.op(body), ek.op(body, dynamic=axes)
        print(f"{name:16}", *(f"{list(shape)} {cost(static, dynamic, inputs(*shape)):.2f}x  " for shape in shapes))


if __name__ == "__main__":
    main()
