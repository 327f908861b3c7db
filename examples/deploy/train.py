"""Learns to tell three spirals apart. From this folder:

einkern record --out kernels.toml -- python train.py
einkern build kernels.toml --out kernels
EINKERN_PREBUILT=kernels EINKERN_JIT=0 python train.py
"""

import numpy as np
from model import predict, train_step

import einkern as ek

CLASSES, HIDDEN, BATCH, STEPS = 3, 64, 128, 1500

random = np.random.default_rng(0)


def spirals(count: int) -> tuple[np.ndarray, np.ndarray]:
    labels, radius = random.integers(0, CLASSES, count), random.uniform(0.2, 2, count)
    angle = 2 * np.pi * labels / CLASSES + 2 * radius + random.normal(0, 0.15, count)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).astype("float32"), labels


def main() -> None:
    shapes = {"w1": (HIDDEN, 2), "b1": (HIDDEN,), "w2": (CLASSES, HIDDEN), "b2": (CLASSES,)}
    params = {name: random.normal(0, shape[-1] ** -0.5, shape).astype("float32") for name, shape in shapes.items()}
    for step in range(STEPS):
        params, loss = train_step(params, *spirals(BATCH), 0.5 * (1 - step / STEPS))
    points, labels = spirals(1000)
    accuracy = np.mean(predict(params, points) == labels)
    print(f"loss {loss:.3f}, accuracy {accuracy:.1%}, {ek.cache_info().compiles} compiles")


if __name__ == "__main__":
    main()
