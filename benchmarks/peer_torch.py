"""A workload in PyTorch, as a peer and as the reference."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from contest import Call, Contender
from workloads import Workload


def as_call(
    forward: Callable, arrays: Sequence[np.ndarray], seed: np.ndarray | None, prepare: Callable = lambda t: t
) -> Call:
    tensors = [prepare(torch.from_numpy(array)).requires_grad_(seed is not None) for array in arrays]
    if seed is None:
        return lambda: [forward(*tensors)]
    cotangent = prepare(torch.from_numpy(seed))

    def call() -> list[torch.Tensor]:
        out = forward(*tensors)
        return [out.detach(), *torch.autograd.grad(out, tensors, cotangent)]

    return call


def eager(work: Workload, arrays: Sequence[np.ndarray], seed: np.ndarray | None) -> Contender:
    return Contender(as_call(work.theirs, arrays, seed))


def channels_last(work: Workload, arrays: Sequence[np.ndarray], seed: np.ndarray | None) -> Contender:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous(memory_format=formats.get(tensor.ndim, torch.contiguous_format))

    return Contender(as_call(work.theirs, arrays, seed, convert))


def compiled(work: Workload, arrays: Sequence[np.ndarray], seed: np.ndarray | None) -> Contender:
    torch.compiler.reset()  # or workloads that share a function would reach its limit of recompiles
    return Contender(as_call(torch.compile(work.theirs, dynamic=False), arrays, seed))


def oracles(work: Workload, arrays: Sequence[np.ndarray], seed: np.ndarray | None) -> list[Call]:
    return [lambda: as_call(work.theirs, arrays, seed, torch.Tensor.double)(), as_call(work.theirs, arrays, seed)]
