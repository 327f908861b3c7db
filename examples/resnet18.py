"""ResNet-18 as one einkern op, with its trained weights captured as constants.

    python examples/resnet18.py [IMAGE] [--weights model.safetensors] [--labels config.json]

Needs the `examples` extra. The weights (timm/resnet18.a1_in1k) and the class names (microsoft/resnet-50) come
from Hugging Face unless local files are given. The default photograph is scikit-image's cat, by Stefan van der Walt.
"""

import argparse
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors import SafetensorError
from safetensors.numpy import load_file
from skimage import data

import einkern as ek

Weights = dict[str, np.ndarray]


def windows(x: Any, width: int, stride: int, fill: float) -> Any:
    """`x[n, c]` as the windows `[p, q, r, s]` that slide over it. Nothing is copied: this fuses with its reader."""
    n, c = ek.indices("n c")
    p, q = (ek.index(name, (size - 1) // stride + 1) for name, size in zip("pq", x.shape[2:], strict=True))
    r, s = ek.index("r", width), ek.index("s", width)
    return ek.tensor((n, c, p, q, r, s), x.padded(fill)[n, c, p * stride + r - width // 2, q * stride + s - width // 2])


def convolve(x: Any, w: Any, stride: int) -> Any:
    n, k, c, p, q, r, s = ek.indices("n k c p q r s")
    products = windows(x, w.shape[2], stride, 0)[n, c, p, q, r, s] * w[k, c, r, s]
    return ek.tensor((n, k, p, q), ek.sum(products, over=(c, r, s)))


def resnet18(weights: Weights) -> Callable[[np.ndarray], np.ndarray]:
    """The op from a batch of normalised images to their logits."""

    def layer(x: Any, conv: str, norm: str, stride: int = 1) -> Any:
        gain, bias, mean, variance = (
            ek.asarray(weights[f"{norm}.{name}"])[:, None, None]
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain * ek.rsqrt(variance + 1e-5)
        return convolve(x, ek.asarray(weights[f"{conv}.weight"]), stride) * scale + (bias - mean * scale)

    def block(x: Any, name: str) -> Any:
        shrinks = f"{name}.downsample.0.weight" in weights
        y = ek.maximum(layer(x, f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1), 0)
        y = layer(y, f"{name}.conv2", f"{name}.bn2")
        return ek.maximum(y + (layer(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if shrinks else x), 0)

    @ek.op
    def network(images: Any) -> Any:
        x = ek.maximum(layer(images, "conv1", "bn1", 2), 0)
        x = ek.max(windows(x, 3, 2, -math.inf), axis=(4, 5))
        for name in (f"layer{stage}.{n}" for stage in (1, 2, 3, 4) for n in (0, 1)):
            x = block(x, name)
        return ek.mean(x, axis=(2, 3)) @ ek.asarray(weights["fc.weight"]).T + weights["fc.bias"]

    return network


def load_weights(path: str | None = None) -> Weights:
    return load_file(path or hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def load_labels(path: str | None = None) -> dict[str, str]:
    config = Path(path or hf_hub_download("microsoft/resnet-50", "config.json"))
    return dict(json.loads(config.read_text(encoding="utf-8"))["id2label"])


def load_image(path: str | None = None) -> np.ndarray:
    """A batch of one: the central 95% square at 224 by 224, normalised as in training."""
    image = (Image.open(path) if path else Image.fromarray(data.chelsea())).convert("RGB")
    side = 0.95 * min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    pixels = np.asarray(image.resize((224, 224), Image.Resampling.BICUBIC, (left, top, left + side, top + side)))
    normalised = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(normalised.transpose(2, 0, 1)[None], np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", nargs="?")
    parser.add_argument("--weights", help="a safetensors file with the parameter names of torchvision or timm")
    parser.add_argument("--labels", help='a JSON file with an "id2label" table')
    options = parser.parse_args()
    try:
        image, weights, labels = load_image(options.image), load_weights(options.weights), load_labels(options.labels)
    except (OSError, SafetensorError) as problem:
        parser.exit(1, f"{parser.prog}: {problem}\n")

    network = resnet18(weights)
    for call in ("first call", "next call"):
        start = time.perf_counter()
        logits = network(image)[0]
        print(f"{call}: {1e3 * (time.perf_counter() - start):.1f} ms")
    chances = np.exp(logits - logits.max())
    for best in np.argsort(-logits)[:5]:
        print(f"{chances[best] / chances.sum():6.1%}  {labels[str(best)]}")


if __name__ == "__main__":
    main()
