"""Teaches a small perceptron four logic gates, with the pairs of each mini-batch run concurrently, as Fiats does.

The cost is written for one input-output pair. `vmap` gives each pair its own cost and gradient, and a parallel
reduction sums them. Its order is fixed by the shapes, so the number of threads does not change a bit.
"""

import hashlib
from itertools import pairwise
from typing import Any

import numpy as np

import einkern as ek

INPUTS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], np.float32)
GATES = {"AND": [0, 0, 0, 1], "OR": [0, 1, 1, 1], "NAND": [1, 1, 1, 0], "XOR": [0, 1, 1, 0]}

Layers = list[tuple[Any, Any]]  # weights and biases


def infer(layers: Layers, x: Any) -> Any:
    """For one input."""
    for weights, biases in layers:
        x = ek.sigmoid(weights @ x + biases)
    return x


def cost(layers: Layers, x: Any, y: Any) -> Any:
    return ek.sum((infer(layers, x) - y) ** 2) / 2


@ek.op
def train_step(layers: Layers, m: Layers, v: Layers, step: Any, xs: Any, ys: Any) -> tuple[Layers, Layers, Layers, Any]:
    """One step of Adam. Gives the new layers and moments, and the mean cost before the step."""
    costs, gradients = ek.vmap(ek.value_and_grad(cost), in_axes=(None, 0, 0))(layers, xs, ys)
    means = [(ek.mean(weights, axis=0), ek.mean(biases, axis=0)) for weights, biases in gradients]
    return *ek.nn.adamw_step(layers, means, m, v, step, lr=0.05, weight_decay=0), ek.mean(costs)


predict = ek.op(lambda layers, xs: ek.vmap(infer, in_axes=(None, 0))(layers, xs))


def train(sizes: list[int], xs: np.ndarray, ys: np.ndarray, steps: int) -> Layers:
    rng = np.random.default_rng(0)
    layers = [(rng.standard_normal((b, a), np.float32), np.zeros(b, np.float32)) for a, b in pairwise(sizes)]
    m, v = ([(np.zeros_like(weights), np.zeros_like(biases)) for weights, biases in layers] for _ in range(2))
    mean_cost = np.zeros((), np.float32)
    for step in range(1, steps + 1):
        train_step(layers, m, v, step, xs, ys, out=(layers, m, v, mean_cost))
    return layers


def learn_gate(truth: list[int]) -> np.ndarray:
    """What the trained network answers for each row of `INPUTS`."""
    layers = train([2, 3, 3, 1], INPUTS, np.array(truth, np.float32)[:, None], steps=3000)
    return predict(layers, INPUTS)[:, 0]


def fingerprint(threads: int) -> str:
    """A hash of the bits that a wider network learns from a batch large enough to share among `threads`."""
    xs = np.random.default_rng(1).standard_normal((16384, 16), np.float32)
    before = ek.get_num_threads()
    ek.set_num_threads(threads)
    try:
        layers = train([16, 32, 32, 4], xs, (xs[:, :4] * xs[:, 4:8] > 0).astype(np.float32), steps=10)
    finally:
        ek.set_num_threads(before)
    return hashlib.sha256(b"".join(array.tobytes() for layer in layers for array in layer)).hexdigest()[:16]


def main() -> None:
    for name, truth in GATES.items():
        answers = learn_gate(truth)
        print(f"{name:4}", *(f"{answer:.4f}" for answer in answers), f" error {np.abs(answers - truth).max():.4f}")
    for threads in (1, 2, 5):
        print(f"threads: {threads}  weights: {fingerprint(threads)}")


if __name__ == "__main__":
    main()
