"""Attention-like formulas, whose scores are made again in tiles and never stored."""

import math

import numpy as np
import pytest
from gpu_checks import assert_close, check, normal, run, with_gradients

import einkern as ek
from einkern.compiler import costs
from einkern.compiler.gpu import sweeps


@pytest.fixture(autouse=True)
def small_is_large(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("EINKERN_CACHE_DIR", str(tmp_path))
    for name, value in {"SWEPT_ELEMENTS": 64, "SWEPT_POINTS": 64, "SWEPT_GROWTH": 0.01, "MASKED_GROWTH": 0.01}.items():
        monkeypatch.setattr(costs, name, value)


def causal(q, k, v):
    return ek.nn.scaled_dot_product_attention(q, k, v, is_causal=True)


def heads(length, depth, dtype="float32"):
    return [(normal(1, length + n, depth)[:, n:] / 2).astype(dtype) for n in range(3)]


def chains_in(op, *arguments):
    compiled = op.compile(*arguments, target="sm_86")
    return [kernel.notes for kernel in compiled.kernels if "a block takes" in kernel.notes]


@pytest.mark.parametrize(("length", "depth", "dtype"), [(150, 20, "float32"), (70, 5, "float64")])
def test_causal_attention_and_its_gradients(length, depth, dtype):
    function, *arguments = with_gradients(causal, *heads(length, depth, dtype))
    assert len(chains_in(check(function, *arguments), *arguments)) >= 4


def test_attention_skips_masked_tiles_unless_a_value_there_would_show():
    op, (q, k, v) = ek.op(causal), heads(130, 16)
    assert "minimum over" in op.compile(q, k, v, target="sm_86").explain()  # the hull of the mask
    for spoilt in (0, math.nan, math.inf):
        v[0, -1, 3] = spoilt
        found, wanted = run(op, q, k, v), op.reference(q, k, v)
        assert np.isnan(wanted[0, 0, 3]) == (spoilt != 0)
        assert_close(found, wanted)


@pytest.mark.parametrize(
    ("dtype", "precision", "kind", "error"),
    [
        (np.float16, "highest", "float16", 2e-3),
        (np.float32, "high", "TF32", 3e-3),
        (np.float32, "medium", "bfloat16", 2e-2),
    ],
)
def test_attention_on_tensor_cores(dtype, precision, kind, error):
    function, *arguments = with_gradients(causal, *heads(80, 24, dtype))
    op = ek.op(function, precision=precision)
    assert_close(run(op, *arguments), op.reference(*arguments), error)
    assert all(f"tensor cores, of {kind}" in notes for notes in chains_in(op, *arguments) or [""])


def test_a_recomputed_score_has_one_value_in_every_reader():
    def readers(x, w, labels):
        scores = x @ w.T
        best, picked = scores.max(axis=1), ek.take_along_axis(scores, labels[:, None], 1)[:, 0]
        return (scores == best[:, None]).sum(axis=1), (scores == best[:, None]).sum(axis=0).sum(), picked - best

    x, w = normal(70, 24), normal(200, 24)
    op, labels = ek.op(readers, precision="high"), (x @ w.T).argmax(1)
    rows, total, gaps = run(op, x, w, labels)
    assert chains_in(op, x, w, labels) and set(rows) == {1} and total == 70 and np.median(gaps) == 0


def test_a_loss_with_few_rows_is_cut_along_its_columns(monkeypatch):
    monkeypatch.setattr(sweeps, "_FEWEST_TILES", 2)
    labels = np.random.default_rng(0).integers(300, size=70)
    loss = lambda x, w: ek.nn.cross_entropy(x @ w.T, ek.asarray(labels))  # noqa: E731
    function, *arguments = with_gradients(loss, normal(70, 20) / 4, normal(300, 20))
    assert "part" in check(function, *arguments).compile(*arguments, target="sm_86").explain()


def test_attention_over_ranges_is_tiled_and_sees_nothing_outside_them():
    def attend(q, k, v):
        h, i, d, o = ek.indices("h i d o")
        query = q[h, i, d]
        j = ek.index("j", start=ek.asarray(first)[i], stop=ek.minimum(i + 1, 140))
        score = ek.sum(query * k[h, j, d], over=d)
        return ek.tensor((h, i, o), ek.sum(ek.exp(score - ek.logsumexp(score, over=j)) * v[h, j, o], over=j))

    first, (q, k, v) = np.repeat([2, 70, 149], [70, 75, 5]), heads(150, 16)
    k[0, 140:] = v[0, 140:] = v[0, 0] = math.nan
    function, *arguments = with_gradients(attend, q, k, v)
    op = check(function, *arguments)
    assert len(chains_in(op, *arguments)) >= 4 and "owners" not in op.compile(*arguments, target="sm_86").explain()


def test_one_cubin_serves_attention_at_every_length():
    op, before = ek.op(causal, dynamic=dict.fromkeys("qkv", (1,))), sum(ek.cache_info())
    for length in (100, 1, 64, 131):
        assert_close(run(op, *heads(length, 16)), ek.op(causal).reference(*heads(length, 16)))
    assert sum(ek.cache_info()) == before + 1 and chains_in(op, *heads(131, 16))


def test_what_tiles_cannot_take_is_swept_in_blocks_of_rows(monkeypatch):
    def biased(q, k, bias):
        i, j = ek.arange(q.shape[1])[:, None], ek.arange(k.shape[1])
        return ek.logsumexp(q @ k.mT + bias[i - j + k.shape[1]], axis=2)

    function, *arguments = with_gradients(biased, normal(2, 100, 4), normal(2, 90, 4), normal(190))
    monkeypatch.setattr(sweeps, "_HUGE", 64)
    monkeypatch.setattr(sweeps, "_BLOCK", 1024)
    assert check(function, *arguments).compile(*arguments, target="sm_86").workspace_bytes < 4 * 2 * 100 * 90 // 2
