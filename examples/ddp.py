"""Data-parallel training of a model with an op in it, checked against the same training in one process.

    torchrun --standalone --nproc-per-node=2 examples/ddp.py

The op needs nothing for this. The ranks compile into one cache folder, with no locks.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch_layer import RadialConv, digits, distance

STEPS, BATCH = 20, 48


def network() -> nn.Module:
    """In float64, so that the order in which gradients are summed barely shows."""
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 3, padding=1), RadialConv(distance, 4, 8), nn.GroupNorm(8, 8), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8 * 8 * 8, 10)).double()


def train(model: nn.Module, images: Tensor, labels: Tensor, rank: int = 0, ranks: int = 1) -> Tensor:
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(STEPS):
        share = slice(step * BATCH + rank, (step + 1) * BATCH, ranks)
        optimiser.zero_grad()
        F.cross_entropy(model(images[share].double()), labels[share]).backward()
        optimiser.step()
    return parameters_to_vector(model.parameters()).detach()


def main() -> None:
    if "RANK" not in os.environ:
        raise SystemExit(f"run this as: torchrun --standalone --nproc-per-node=2 {__file__}")
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if BATCH % ranks:
        raise SystemExit(f"the ranks must divide the batch of {BATCH}")
    images, labels = digits()
    together = train(nn.parallel.DistributedDataParallel(network()), images, labels, rank, ranks)
    dist.destroy_process_group()

    moved = (together - parameters_to_vector(network().parameters())).abs().max()
    gap = (together - train(network(), images, labels)).abs().max()
    print(
        f"rank {rank} of {ranks}: parameters moved by up to {moved:.2f}, to within {gap:.0e} of one process\n", end=""
    )
    if not gap < 1e-12:
        raise SystemExit("the runs differ")


if __name__ == "__main__":
    main()
