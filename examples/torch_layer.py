"""A layer that PyTorch lacks, as one op inside an `nn.Module`, trained on handwritten digits beside its plain twin.

The layer is a radial convolution: minus the distance from each patch to each filter. Nothing registers it with PyTorch,
and no one writes its gradient.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import einkern as ek

EPOCHS, BATCH, HELD_OUT = 6, 32, 357


@ek.op
def distance(x: Any, weight: Any) -> Any:
    n, k, c, r, s = ek.indices("n k c r s")
    p, q = ek.index("p", x.shape[2]), ek.index("q", x.shape[3])
    gap = x.padded(0)[n, c, p + r - 1, q + s - 1] - weight[k, c, r, s]
    return ek.tensor((n, k, p, q), -ek.sqrt(1 + ek.sum(gap * gap, over=(c, r, s))))


def distance_in_torch(x: Tensor, weight: Tensor) -> Tensor:
    gap = F.unfold(x, 3, padding=1)[:, None] - weight.flatten(1)[:, :, None]
    return -(1 + (gap * gap).sum(2)).sqrt().unflatten(2, x.shape[2:])


class RadialConv(nn.Module):
    def __init__(self, function: Callable[..., Any], inputs: int, outputs: int) -> None:
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(0.3 * torch.randn(outputs, inputs, 3, 3))

    def forward(self, x: Tensor) -> Any:
        return self.function(x, self.weight)


def network(function: Callable[..., Any]) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.ReLU(),
        RadialConv(function, 8, 16),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 8 * 8, 10),
    )


def digits() -> tuple[Tensor, Tensor]:
    """The 1,797 images of 8 by 8 pixels that come with scikit-learn, shuffled, and their labels."""
    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    return torch.tensor(data.images[:, None] / 16, dtype=torch.float32)[order], torch.tensor(data.target)[order]


def train(model: nn.Module, images: Tensor, labels: Tensor) -> tuple[float, float]:
    """The first loss, and the seconds of the last epoch, by when everything is compiled."""
    optimiser, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(EPOCHS):
        start = time.perf_counter()
        for x, y in zip(images.split(BATCH), labels.split(BATCH), strict=True):
            optimiser.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    return losses[0], time.perf_counter() - start


def main() -> None:
    images, labels = digits()
    for name, function in (("einkern", distance), ("PyTorch", distance_in_torch)):
        model = network(function)
        first_loss, seconds = train(model, images[HELD_OUT:], labels[HELD_OUT:])
        with torch.inference_mode():
            accuracy = (model.eval()(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean()
        print(f"{name}: first loss {first_loss:.5f}, held-out accuracy {accuracy:.1%}, {seconds * 1e3:.0f} ms an epoch")


if __name__ == "__main__":
    main()
