"""Writes random ops that have a value for each pair of a row and a column, and then reduce it, as attention does."""

import random

from fuzz.draft import Size
from fuzz.programs import Program

SCORES = [
    "q @ k.mT",
    "q @ k.mT / 2",
    "(q.reshape(-1, q.shape[2]) @ k[0].T).reshape(*q.shape[:2], -1)",
    "ek.einsum('hid,hjd->hij', q, k)",
    "-((q[:, :, None] - k[:, None]) ** 2).sum(axis=3)",
    "(q[:, :, None] + k[:, None]).max(axis=3)",
    "q @ k.mT * (q @ v.mT)",
]
CHANGES = [
    "3 * ek.tanh(s)",
    "s - abs(i - j) / 9",
    "s + v[:, ek.clip(j - i, -1, 1) + 1, :1][..., 0]",
    "s + bias[(i - j) % len(bias)]",
    "s + bias[i - j + k.shape[1]]",
    "s + v[:, None, :, 0]",
    "s * q[..., :1]",
    "s - s.mean(axis=2, keepdims=True)",
    "s - s.mean(axis=1, keepdims=True)",
    "s + ek.stop_gradient(q @ v.mT)",
    "ek.where(j == labels[:, None], s + 1, s)",
    "ek.einsum('hij,hg->gij', s, bias[: len(s) ** 2].reshape(len(s), -1))",
]
MASKS = [
    "j <= i",
    "j < i",
    "j > i + 3",
    "abs(i - j) < 5",
    "(j <= i) & (i - j < 7)",
    "(j < 2) | (i // 6 == j // 6)",
    "i // 8 == j // 8",
    "labels[:, None] >= j",
    "groups[j] == labels[:, None] % 3",
    "groups[j] < 2",
    "j <= i + 4 * ek.arange(len(q))[:, None, None]",
]
MASKINGS = [
    "ek.where({mask}, s, -math.inf)",
    "ek.where(~({mask}), -1e30, s)",
    "s + ek.where({mask}, 0, -math.inf)",
    "s + ek.where({mask}, 0, -1e30)",
]
SOFTMAXES = [
    "ek.nn.softmax(s, 2)",
    "(w := ek.exp(s - s.max(axis=2, keepdims=True))) / w.sum(axis=2, keepdims=True)",
    "ek.exp(s - ek.logsumexp(s, axis=2, keepdims=True))",
    "(w := ek.exp(s)) / (1 + w.sum(axis=2, keepdims=True))",
    "ek.nn.softmax(s, 1)",
    "ek.nn.softmax(s.reshape(-1, s.shape[2]), 1).reshape(s.shape)",
    "ek.nn.softmax(ek.concatenate([s, q[..., :1]], 2), 2)[..., :-1]",
    "ek.nn.softmax(ek.concatenate([q[..., :2], s], 2), 2)[..., 2:]",
    "ek.sigmoid(s)",
    "ek.maximum(s, 0) ** 2",
]
AFTER = ["ek.where({mask}, p, 0)", "p * ({mask})", "p * p", "p * (q @ v.mT)"]
RESULTS = [
    "p @ v",
    "p @ v",
    "p @ v + q",
    "p.mT @ q",
    "p @ (p.mT @ q)",
    "p.sum(axis=1)",
    "(p @ v).sum(axis=0)",
    "(p * p).sum()",
    "p.max(axis=2)",
    "ek.logsumexp(s, axis=2)",
    "ek.take_along_axis(p, ek.broadcast_to(labels[:, None], (*p.shape[:2], 1)), 2)",
    "ek.nn.cross_entropy(p[0], labels)",
    "ek.nn.cross_entropy(p[:, :-1].reshape(-1, p.shape[2]), ek.concatenate([labels[1:]] * len(p)))",
    "p[:, 2:, 1:] @ v[:, 1:]",
    "ek.logsumexp(p.reshape(-1, p.shape[2]), axis=1)",
    "(p.reshape(-1, p.shape[2]) @ v[0]).reshape(q.shape).sum(axis=1)",
]


def pair_program(seed, dynamic=False):
    chance = random.Random(seed)
    pick, dtype = chance.choice, chance.choice(["float64", "float64", "float32"])
    heads, depth, rows = pick([1, 2, 3, 4]), pick([2, 3, 5, 8]), chance.randrange(12, 50)
    lengths = (rows, chance.randrange(3, 9), chance.randrange(3, 60)) if dynamic else ()
    rows = Size(rows, "N") if dynamic else rows
    columns = pick([rows, chance.randrange(12, 60)])
    shared = pick([n for n in (1, 1, 2, heads) if heads % n == 0])

    def maybe(share, choices):
        return [pick(choices).format(mask=pick(MASKS))] * (chance.random() < share)

    steps = [pick(SCORES), *maybe(0.4, CHANGES), *maybe(0.2, CHANGES), *maybe(0.7, MASKINGS), *maybe(0.1, MASKINGS)]
    body = [
        "q = ek.moveaxis(q, 0, 1)",
        f"k, v = (x[ek.arange({heads}) // {shared}] for x in (k, v))" if shared > 1 else "pass",
        "i, j = ek.arange(q.shape[1])[:, None], ek.arange(k.shape[1])",
        *(f"s = {step}" for step in steps),
        *(f"p = {step}" for step in (pick(SOFTMAXES), *maybe(0.25, AFTER))),
        f"return [{', '.join([pick(RESULTS), *maybe(0.25, RESULTS)])}]",
    ]
    lines = ["def f(x0, x1, x2, x3, labels, groups):", "    def formula(q, k, v, bias):"]
    lines += [f"        {line}" for line in body]
    if chance.random() < 0.75:
        lines.append("    out, pullback = ek.vjp(formula, x0, x1, x2, x3)")
        lines.append("    found = pullback([ek.cos(ek.arange(x.size).reshape(x.shape)).astype(x.dtype) for x in out])")
        lines.append(f"    return [{pick(['', '*out, '])}*found[{pick(['', '', '1'])}:{pick(['', '', '2'])}]]")
    else:
        lines.append("    return formula(x0, x1, x2, x3)")

    shapes = (rows, heads, depth), *[(heads // shared, columns, depth)] * 2, (128,)
    inputs = [(shape, dtype, pick(["dense", "dense", "permuted"]), 0, 0) for shape in shapes]
    inputs += [
        ((rows,), "int64", "dense", 0, 2 if isinstance(columns, Size) else 11),
        ((columns,), "int64", "dense", 0, 2),
    ]
    setup = [*maybe(0.5, ["x5.sort()"]), *maybe(0.15, [f"x{n}.flat[5] = np.nan" for n in range(3)])]
    return Program("\n".join(lines), inputs, True, lengths, setup=tuple(setup))
