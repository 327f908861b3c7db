"""ResNet-18 in plain PyTorch: the oracle and the peer of examples/resnet18.py."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F


def resnet18(
    weights: dict[str, np.ndarray], memory_format: torch.memory_format = torch.contiguous_format, compiles: bool = False
) -> Callable[[np.ndarray], np.ndarray]:
    tensors = {name: torch.from_numpy(array) for name, array in weights.items()}
    tensors |= {name: t.contiguous(memory_format=memory_format) for name, t in tensors.items() if t.ndim == 4}

    def layer(x: torch.Tensor, conv: str, norm: str, stride: int = 1) -> torch.Tensor:
        w = tensors[f"{conv}.weight"]
        statistics = (tensors[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, w, None, stride, w.shape[2] // 2), *statistics)

    def forward(x: torch.Tensor) -> torch.Tensor:
        x = F.max_pool2d(layer(x.contiguous(memory_format=memory_format), "conv1", "bn1", 2).relu_(), 3, 2, 1)
        for name in (f"layer{stage}.{n}" for stage in (1, 2, 3, 4) for n in (0, 1)):
            shrinks = f"{name}.downsample.0.weight" in tensors
            y = layer(x, f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1).relu_()
            y = layer(y, f"{name}.conv2", f"{name}.bn2")
            x = y.add_(layer(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if shrinks else x).relu_()
        return F.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"])

    run = torch.compile(forward, dynamic=False) if compiles else forward

    @torch.inference_mode()
    def network(images: np.ndarray) -> np.ndarray:
        return run(torch.from_numpy(images)).numpy()

    return network
