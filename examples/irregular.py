"""Ops whose work depends on their data, each beside its twin in PyTorch. Running it checks one against the other.

`GALLERY` holds each op with its twin, and small arguments in float64.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F

import einkern as ek


@ek.op
def graph_attention(x: Any, weight: Any, a: Any, pointer: Any, source: Any) -> Any:
    """A layer of GAT. Node `n` attends to the nodes `source[pointer[n] : pointer[n + 1]]`; `a` is [2, F]."""
    h, n = x @ weight, ek.index("n", x.shape[0])
    e = ek.index("e", start=pointer[n], stop=pointer[n + 1])
    score = ek.nn.leaky_relu((h @ a[0])[n] + (h @ a[1])[source[e]], 0.2)
    return ek.tensor(n, ek.sum(ek.exp(score - ek.logsumexp(score, over=e)) * h[source[e]], over=e))


def graph_attention_twin(x: Any, weight: Any, a: Any, pointer: Any, source: Any) -> Any:
    h, target = x @ weight, torch.repeat_interleave(pointer.diff())
    score = F.leaky_relu((h @ a[0])[target] + (h @ a[1])[source], 0.2)
    peak = score.new_full((len(x),), -math.inf).scatter_reduce(0, target, score.detach(), "amax")
    share = (score - peak[target]).exp()
    share = share / torch.zeros_like(peak).index_add(0, target, share)[target]
    return torch.zeros_like(h).index_add(0, target, share[:, None] * h[source])


@ek.op
def packed_attention(query: Any, key: Any, value: Any, starts: Any) -> Any:
    """Causal attention on [heads, T, D], inside each of the documents that begin at `starts`."""
    h, i = ek.index("h"), ek.index("i", query.shape[1])
    j = ek.index("j", start=starts[ek.searchsorted(starts, i, side="right") - 1], stop=i + 1)
    score = query[h, i] @ key[h, j] / math.sqrt(query.shape[2])
    return ek.tensor((h, i), ek.sum(ek.exp(score - ek.logsumexp(score, over=j)) * value[h, j], over=j))


def packed_attention_twin(query: Any, key: Any, value: Any, starts: Any) -> Any:
    documents = zip(*(each.tensor_split(starts[1:], 1) for each in (query, key, value)), strict=True)
    return torch.cat([F.scaled_dot_product_attention(*document, is_causal=True) for document in documents], 1)


@ek.op
def paged_decode(query: Any, new: Any, cache: Any, pages: Any, lengths: Any) -> tuple[Any, Any]:
    """Appends a key and a value, `new` [B, 2, heads, D], to each sequence, and attends to all that it holds.

    `cache` is [pages, size, 2, heads, D], and `pages` lists those of each sequence. Give `cache` as its own `out`.
    """
    size, (b, h) = cache.shape[1], ek.indices("b h")
    cache = cache.at[pages[b, lengths[b] // size], lengths[b] % size].set(new[b], over=b)
    j = ek.index("j", stop=lengths[b] + 1)
    key, value = cache[pages[b, j // size], j % size, :, h]
    score = query[b, h] @ key / math.sqrt(query.shape[2])
    return ek.tensor((b, h), ek.sum(ek.exp(score - ek.logsumexp(score, over=j)) * value, over=j)), cache


def paged_decode_twin(query: Any, new: Any, cache: Any, pages: Any, lengths: Any) -> tuple[Any, Any]:
    size, results = cache.shape[1], []
    cache = cache.index_put((pages[torch.arange(len(new)), lengths // size], lengths % size), new)
    for row, own, length in zip(query, pages, lengths.tolist(), strict=True):
        key, value = cache[own[: length // size + 1]].flatten(0, 1)[: length + 1].permute(1, 2, 0, 3)
        results.append(F.scaled_dot_product_attention(row[:, None], key, value)[:, 0])
    return torch.stack(results), cache


@ek.op
def experts(x: Any, router: Any, up: Any, down: Any, *, k: int = 2) -> Any:
    """A mixture of experts. Each token goes to its best `k`, and none is dropped."""
    top, chosen = ek.top_k(x @ router, k)
    r = ek.index("r")
    pair = ek.argsort(chosen, axis=None)[r]  # an expert's tokens come together, while its weights are in the cache
    token, expert, gate = pair // k, chosen.ravel()[pair], ek.nn.softmax(top, 1).ravel()[pair]
    return ek.zeros_like(x).at[token].add(gate * (ek.nn.silu(x[token] @ up[expert]) @ down[expert]), over=r)


def experts_twin(x: Any, router: Any, up: Any, down: Any, *, k: int = 2) -> Any:
    top, chosen = (x @ router).topk(k)
    gate, total = top.softmax(1), torch.zeros_like(x)
    for expert in range(len(up)):
        token, rank = torch.where(chosen == expert)
        total = total.index_add(0, token, gate[token, rank, None] * (F.silu(x[token] @ up[expert]) @ down[expert]))
    return total


@ek.op
def sample_top_p(logits: Any, uniform: Any, p: float) -> Any:
    """For each row, draws among the fewest tokens whose probabilities reach `p`. `uniform` is in [0, 1)."""
    b = ek.index("b")
    order = ek.argsort(logits[b], descending=True)
    mass = ek.cumsum(ek.nn.softmax(logits[b], 0)[order])
    nucleus = mass[ek.searchsorted(mass[:-1], p)]
    return ek.tensor(b, order[ek.searchsorted(mass, uniform[b] * nucleus)])


def sample_top_p_twin(logits: Any, uniform: Any, p: float) -> Any:
    shares, order = logits.softmax(1).sort(descending=True, stable=True)
    mass = torch.where(shares.cumsum(1) - shares < p, shares, 0).cumsum(1)
    return order.gather(1, torch.searchsorted(mass, uniform[:, None] * mass[:, -1:]))[:, 0]


@ek.op
def suppress(boxes: Any, scores: Any, threshold: float, *, most: int = 16) -> Any:
    """Non-maximum suppression of `boxes` [N, 2, 2], low corner first. Gives those kept, best first, and then -1."""
    area = (boxes[:, 1] - boxes[:, 0]).prod(axis=1)

    def keep_the_best(carry: Any) -> Any:
        alive, kept, count = carry
        best = ek.argmax(ek.where(alive, scores, -math.inf))
        sides = ek.minimum(boxes[:, 1], boxes[best, 1]) - ek.maximum(boxes[:, 0], boxes[best, 0])
        shared = ek.maximum(sides, 0).prod(axis=1)
        alive = alive.at[best].set(False) & (shared <= threshold * (area + area[best] - shared))
        return alive, kept.at[count].set(best), count + 1

    start = ek.ones(scores.shape, "bool"), ek.full(most, -1, "int64"), 0
    return ek.while_loop(lambda carry: carry[0].any(), keep_the_best, start, max_steps=most)[1]


def suppress_twin(boxes: Any, scores: Any, threshold: float, *, most: int = 16) -> Any:
    area, left, kept = (boxes[:, 1] - boxes[:, 0]).prod(1), scores.argsort(descending=True, stable=True), []
    while len(left) and len(kept) < most:
        best, left = left[0], left[1:]
        sides = torch.minimum(boxes[left, 1], boxes[best, 1]) - torch.maximum(boxes[left, 0], boxes[best, 0])
        shared = sides.clamp(min=0).prod(1)
        left = left[shared / (area[left] + area[best] - shared) <= threshold]
        kept.append(int(best))
    return torch.tensor(kept + [-1] * (most - len(kept)))


RANDOM = torch.Generator().manual_seed(0)


def normal(*shapes: tuple[int, ...]) -> list[torch.Tensor]:
    return [torch.randn(shape, dtype=torch.float64, generator=RANDOM) for shape in shapes]


def uniform(*shape: int) -> torch.Tensor:
    return torch.rand(shape, dtype=torch.float64, generator=RANDOM)


GRAPH = torch.tensor([0, 3, 3, 4, 8, 10]), torch.tensor([1, 2, 4, 2, 0, 1, 1, 3, 0, 4])  # node 1 has no edges
PAGES = torch.tensor([[5, 1, 3], [2, -1, -1], [0, 6, -1]]), torch.tensor([9, 0, 4])

GALLERY = {
    graph_attention: (graph_attention_twin, (*normal((5, 3), (3, 7), (2, 7)), *GRAPH)),
    packed_attention: (packed_attention_twin, (*normal(*[(2, 13, 5)] * 3), torch.tensor([0, 4, 5, 11]))),
    paged_decode: (paged_decode_twin, (*normal((3, 2, 5), (3, 2, 2, 5), (7, 4, 2, 2, 5)), *PAGES)),
    experts: (experts_twin, normal((9, 5), (5, 4), (4, 5, 7), (4, 7, 5))),
    sample_top_p: (sample_top_p_twin, (*normal((40, 70)), uniform(40), 0.6)),
    suppress: (suppress_twin, (uniform(30, 2, 2).add(torch.tensor([[0], [1]])).cumsum(1), uniform(30), 0.4)),
}


def results_and_gradients(function: Any, args: Any) -> list[torch.Tensor]:
    args = [each.clone().requires_grad_(each.is_floating_point()) if torch.is_tensor(each) else each for each in args]
    results = function(*args)
    results = list(results) if isinstance(results, tuple) else [results]
    if not results[0].is_floating_point():
        return results
    floats = [each for each in args if each.requires_grad]
    return [*results, *torch.autograd.grad(sum(each.sin().sum() for each in results), floats)]


def main() -> None:
    for op, (twin, args) in GALLERY.items():
        ours, theirs = (results_and_gradients(function, args) for function in (op, twin))
        torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-10)
        print(f"{op.__name__:18} agrees with its twin in {len(ours)} results and gradients")


if __name__ == "__main__":
    main()
