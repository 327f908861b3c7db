"""Trains a darknet-style network on handwritten digits. Forward, backward and update are one op, run in place.

    python examples/train_convnet.py [--epochs N]

Needs the `examples` extra. The digits are scikit-learn's copy of the UCI set by E. Alpaydin and C. Kaynak.
"""

import argparse
import math
import time
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from tqdm import tqdm

import einkern as ek

BATCH, RATE, MOMENTUM, DECAY = 32, 0.03, 0.9, 5e-4
SHAPES = [(16, 1, 3, 3), (32, 16, 3, 3), (10, 32 * 2 * 2)]

Layers = list[dict[str, Any]]  # each has a "weight" and a "bias"


def logits(layers: Layers, x: Any) -> Any:
    *convolutions, connected = layers
    for layer in convolutions:
        x = ek.nn.conv2d(x, layer["weight"], layer["bias"], padding=1)
        x = ek.nn.max_pool2d(ek.nn.leaky_relu(x, 0.1), 2)
    return ek.nn.linear(x.reshape(x.shape[0], -1), connected["weight"], connected["bias"])


@ek.op
def train_step(layers: Layers, updates: Layers, images: Any, labels: Any, lr: Any) -> tuple[Layers, Layers, Any]:
    """Gives the new layers and updates, by darknet's rule, and the loss before the step."""
    loss, gradients = ek.value_and_grad(lambda layers: ek.nn.cross_entropy(logits(layers, images), labels))(layers)
    for layer, update, gradient in zip(layers, updates, gradients, strict=True):
        for name, decay in [("weight", DECAY), ("bias", 0)]:
            update[name] += -gradient[name]
            layer[name] = layer[name] * (1 - lr * decay) + lr * update[name]
            update[name] *= MOMENTUM
    return layers, updates, loss


@ek.op
def accuracy(layers: Layers, images: Any, labels: Any) -> Any:
    return ek.mean(ek.argmax(logits(layers, images), axis=1) == labels)


def initial_layers(rng: np.random.Generator) -> Layers:
    return [
        {
            "weight": rng.standard_normal(shape, np.float32) * math.sqrt(2 / math.prod(shape[1:])),
            "bias": np.zeros(shape[0], np.float32),
        }
        for shape in SHAPES
    ]


def train(images: np.ndarray, labels: np.ndarray, epochs: int, rng: np.random.Generator) -> Layers:
    layers = initial_layers(rng)
    updates = [{name: np.zeros_like(array) for name, array in layer.items()} for layer in layers]
    loss, batches = np.zeros((), np.float32), len(images) // BATCH
    progress = tqdm(range(epochs), unit="epoch")
    for epoch in progress:
        lr = RATE * (1 - epoch / epochs)  # a run-time scalar, so one kernel serves every epoch
        for batch in rng.permutation(len(images))[: batches * BATCH].reshape(batches, BATCH):
            train_step(layers, updates, images[batch], labels[batch], lr, out=(layers, updates, loss))
        progress.set_postfix(loss=f"{loss:.4f}", refresh=False)
    return layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0, help="of the split, the first weights and the batches")
    options = parser.parse_args()

    digits, rng = load_digits(), np.random.default_rng(options.seed)
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target
    held_out, seen = np.split(rng.permutation(len(images)), [len(images) // 5])

    start = time.perf_counter()
    layers = train(images[seen], labels[seen], options.epochs, rng)
    print(f"trained on {len(seen)} images in {time.perf_counter() - start:.2f} s, compiling included")
    print(f"accuracy on {len(held_out)} held-out images: {accuracy(layers, images[held_out], labels[held_out]):.1%}")


if __name__ == "__main__":
    main()
