"""Formulas with a huge intermediate, written plainly, each with what one would write in PyTorch, and its arguments."""

import math

import torch
import torch.nn.functional as F
from irregular_cases import Case, normal

import einkern as ek


def attending(scored):
    """Attention whose scores are `scored(products, i, j, *more)`."""

    def attention(q, k, v, *more):
        i = ek.arange(q.shape[2])
        score = scored(q @ k.mT / math.sqrt(q.shape[3]), i[:, None], i, *more)
        weight = ek.exp(score - score.max(axis=3, keepdims=True))
        return weight / weight.sum(axis=3, keepdims=True) @ v

    return attention


def attending_twin(scored):
    def attention(q, k, v, *more):
        i = torch.arange(q.shape[2])
        return scored(q @ k.mT / math.sqrt(q.shape[3]), i[:, None], i, *more).softmax(3) @ v

    return attention


def masked_twin(mask):
    def attention(q, k, v, *more):
        i = torch.arange(q.shape[2])
        return F.scaled_dot_product_attention(q, k, v, mask(i[:, None], i, *more))

    return attention


causal = attending(lambda s, i, j: ek.where(j <= i, s, -math.inf))
capped = attending(lambda s, i, j: ek.where(j <= i, 30 * ek.tanh(s / 30), -math.inf))
capped_twin = attending_twin(lambda s, i, j: (30 * (s / 30).tanh()).masked_fill(j > i, -math.inf))


def causal_twin(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape != k.shape)


def grouped(q, k, v):
    return ek.nn.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def by_offset(s, i, j, table):
    return s + table[:, i - j + s.shape[3] - 1]


def both_ways(cross_entropy, arange):
    def loss(a, b):
        score, labels = a @ b.T / 10, arange(len(a))
        return cross_entropy(score, labels) + cross_entropy(score.T, labels)

    return loss


def distillation(log_softmax, exp):
    def loss(x, w, teacher_x, teacher_w):
        p, q = log_softmax(teacher_x @ teacher_w.T, -1), log_softmax(x @ w.T, -1)
        return (exp(p) * (p - q)).sum(axis=1)

    return loss


def lstm(x, w_in, w_state):
    width = w_state.shape[1]

    def step(carry, x):
        z = x + carry[0] @ w_state.T
        i, f, g, o = (z[:, n * width : (n + 1) * width] for n in range(4))
        c = ek.sigmoid(f) * carry[1] + ek.sigmoid(i) * ek.tanh(g)
        h = ek.sigmoid(o) * ek.tanh(c)
        return (h, c), h

    return ek.scan(step, (ek.zeros((x.shape[1], width), x.dtype),) * 2, x @ w_in.T)[1]


def lstm_twin(x, w_in, w_state):
    zero = x.new_zeros(1, x.shape[1], w_state.shape[1])
    return torch.lstm(x, (zero, zero), (w_in, w_state), False, 1, 0.0, True, False, False)[0]


def gated_memory(q, k, v, gate):
    def step(state, inputs):
        q, k, v, gate = inputs
        state = state * ek.sigmoid(gate)[..., None] + k[..., None] * v[:, None]
        return state, (q[..., None] * state).sum(axis=1)

    return ek.scan(step, ek.zeros((*q.shape[1:], v.shape[2]), q.dtype), (q, k, v, gate))[1]


def gated_memory_twin(*inputs):
    state, out = 0, []
    for q, k, v, gate in zip(*inputs, strict=True):
        state = state * gate.sigmoid()[..., None] + k[..., None] * v[:, None]
        out.append((q[:, None] @ state)[:, 0])
    return torch.stack(out)


def suite(small=False):
    length, words, width = (19, 50, 8) if small else (2048, 16_000, 128)

    def trained(*shapes, scale=1.0):
        return [normal(*shape, scale=scale, grad=True) for shape in shapes]

    def heads(shared=1):
        return trained((1, 8, length, 64), *[(1, 8 // shared, length, 64)] * 2)

    def classifier(grad=True):
        return normal(length, width, grad=grad), normal(words, width, scale=0.05, grad=grad)

    return {
        "causal": Case(causal, causal_twin, heads),
        "unmasked": Case(attending(lambda s, i, j: s), F.scaled_dot_product_attention, heads),
        "grouped_heads": Case(grouped, causal_twin, lambda: heads(shared=4)),
        "window": Case(
            attending(lambda s, i, j: ek.where((j <= i) & (i - j < 256), s, -math.inf)),
            masked_twin(lambda i, j: (j <= i) & (i - j < 256)),
            heads,
        ),
        "documents": Case(
            attending(lambda s, i, j, document: ek.where(document[i] == document[j], s, -math.inf)),
            masked_twin(lambda i, j, document: document[i] == document[j]),
            lambda: (*heads(), torch.randint(6, (length,)).sort().values),
        ),
        "soft_cap": Case(capped, capped_twin, heads),
        "learned_bias": Case(
            attending(by_offset), attending_twin(by_offset), lambda: heads() + trained((8, 2 * length))
        ),
        "cross_entropy": Case(
            lambda x, w, labels: ek.nn.cross_entropy(x @ w.T, labels),
            lambda x, w, labels: F.cross_entropy(x @ w.T, labels),
            lambda: (*classifier(), torch.randint(words, (length,))),
        ),
        "contrastive": Case(
            both_ways(ek.nn.cross_entropy, ek.arange),
            both_ways(F.cross_entropy, torch.arange),
            lambda: trained(*[(2 * length, width)] * 2),
        ),
        "distillation": Case(
            distillation(ek.nn.log_softmax, ek.exp),
            distillation(F.log_softmax, torch.exp),
            lambda: (*classifier(), *classifier(grad=False)),
        ),
        "kernel_sum": Case(
            lambda x, y, w: ek.exp(-((x[:, None] - y) ** 2).sum(axis=2)) @ w,
            lambda x, y, w: (-torch.cdist(x, y).square()).exp() @ w,
            lambda: trained((4 * length, 3), (2 * length, 3), (2 * length, 4)),
        ),
        "lstm": Case(
            lstm, lstm_twin, lambda: trained((length // 4, 16, 2 * width), *[(8 * width, 2 * width)] * 2, scale=0.04)
        ),
        "gated_memory": Case(gated_memory, gated_memory_twin, lambda: trained(*[(length // 2, 8, 64)] * 4)),
    }
