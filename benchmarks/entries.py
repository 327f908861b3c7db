"""Enters einkern and its peers for each race. A peer other than PyTorch is imported only if it is asked for."""

import importlib
import sys
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import peer_torch
import resnet18_torch
import torch
from contest import CHANNELS_LAST, COMPILED, EAGER, JAX, NUMBA, ONNX, Contender, Race
from workloads import Workload

RESNET_BATCHES = {"resnet18_batch1": 1, "resnet18_batch8": 8}
RESNET_MULTIPLY_ADDS = 1_814_073_344  # for one image

sys.path.append(str(Path(__file__).parent.parent / "examples"))


def later(module: str, function: str, *arguments: Any) -> Callable[[], Contender]:
    return lambda: getattr(importlib.import_module(module), function)(*arguments)


def workload_race(work: Workload, wanted: Collection[str]) -> Race:
    arrays, seed, op = work.inputs(), work.seed(), work.op()
    peers: dict[str, Callable[[], Contender]] = {EAGER: partial(peer_torch.eager, work, arrays, seed)}
    if work.images:
        peers[CHANNELS_LAST] = partial(peer_torch.channels_last, work, arrays, seed)
    peers[COMPILED] = partial(peer_torch.compiled, work, arrays, seed)
    peers[JAX] = later("peer_jax", "contender", work, arrays, seed)
    if not work.backward:
        peers[ONNX] = later("peer_onnx", "contender", work, arrays)
    if work.name == "correlation_train":
        peers[NUMBA] = later("peer_numba", "contender", arrays, seed)
    return Race(
        work.name,
        work.group,
        lambda: op(seed, *arrays),
        {name: make for name, make in peers.items() if name in wanted},
        peer_torch.oracles(work, arrays, seed),
        work.flops,
        sum(array.nbytes for array in (seed, *arrays) if array is not None),
    )


def resnet_race(name: str, wanted: Collection[str]) -> Race:
    import resnet18

    batch = RESNET_BATCHES[name]
    weights, images = resnet18.load_weights(), resnet18.load_image().repeat(batch, axis=0)
    ours = resnet18.resnet18(weights)

    def in_torch(memory_format: torch.memory_format, compiles: bool = False) -> Contender:
        network = resnet18_torch.resnet18(weights, memory_format, compiles)
        return Contender(lambda: [network(images)])

    peers: dict[str, Callable[[], Contender]] = {
        EAGER: partial(in_torch, torch.contiguous_format),
        CHANNELS_LAST: partial(in_torch, torch.channels_last),
        COMPILED: partial(in_torch, torch.channels_last, compiles=True),
        ONNX: later("peer_onnx", "resnet18", weights, images),
    }
    return Race(
        name,
        "network",
        lambda: [ours(images)],
        {peer: make for peer, make in peers.items() if peer in wanted},
        [peers[EAGER]().call],
        2 * batch * RESNET_MULTIPLY_ADDS,
        images.nbytes + sum(array.nbytes for array in weights.values()),
    )
