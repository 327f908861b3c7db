"""Equal subexpressions are computed once, equal kernels are compiled once, and unequal ones are never confused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einkern as ek
from einkern.compiler import pipeline
from einkern.compiler.schedule import Schedule, Tiling
from einkern.jit.arguments import layout_of
from einkern.jit.bench import Rebuilt
from einkern.jit.launcher import launcher

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def flops(function, *args):
    return sum(kernel.flops for kernel in ek.op(function).compile(*args).kernels)


def distinct(compiled):
    return len({id(kernel.body) for kernel in compiled.kernels})


PIECES = {
    "product": lambda a, b: a @ b,
    "scan": lambda a, b: ek.scan(lambda carry, row: (ek.tanh(carry * row), carry), b[0], a)[1],
    "scatter": lambda a, b: ek.scatter_add((5,), (abs(a[0, (n := ek.index("n"))]).astype("int64"),), b[0, n], over=n),
}


@pytest.mark.parametrize("piece", PIECES.values(), ids=PIECES)
def test_what_is_written_twice_is_computed_once(piece):
    def once(a, b):
        value = piece(a, b)
        return ek.tanh(value), ek.exp(value)

    a, b = np.clip(normal(2, 64, 64), -4, 4) / 4
    assert flops(lambda a, b: (ek.tanh(piece(a, b)), ek.exp(piece(a, b))), a, b) == flops(once, a, b)


def test_pieces_that_differ_in_one_thing_stay_apart():
    def variations(a, b):
        scans = [ek.scan(lambda c, row: (c * row + 1, c), first, a)[0] for first in (a[0], b[0])]
        return a @ b, b @ a, a @ b.T, a.sum(0), a.sum(1), a.max(0), a * 0.0, a * -0.0, *scans

    a, b = np.round(normal(2, 9, 9))
    op = ek.op(variations)
    for got, want in zip(op(a, b), op.reference(a, b), strict=True):
        assert_array_equal(got, want)
    assert np.signbit(op(a, b)[7]).tolist() == np.signbit(a * -0.0).tolist()


def network(weights, x):
    for weight in weights:
        x = x + ek.tanh(ek.nn.layer_norm(x, x.shape[1:]) @ weight)
    return x


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
@pytest.mark.parametrize("dynamic", [None, {"x": (0,)}], ids=["static", "dynamic"])
def test_more_layers_need_no_more_code(dynamic, target):
    op = ek.op(network, dynamic=dynamic)
    few, many = (op.compile([ek.spec((768, 768))] * n, ek.spec((512, 768)), target=target) for n in (4, 12))
    assert distinct(few) == distinct(many) and len(many.kernels) > 2 * len(few.kernels)
    assert "as before, with" in many.explain()


@pytest.mark.parametrize("dynamic", [None, {"x": (0,)}], ids=["static", "dynamic"])
def test_equal_layers_each_use_their_own_arrays(dynamic):
    stacked, wide, x = normal(6, 512, 512) / 30, normal(512, 1536) / 30, normal(100, 512)
    views = [stacked[0], stacked[1].T, wide[:, :1024:2], wide[:, ::3], wide[::-1, 1::3], stacked[0]]
    op = ek.op(lambda weights, x: network(weights, x), dynamic=dynamic)
    for weights in (list(stacked), stacked, views):
        assert_allclose(op(weights, x), op.reference(weights, x), atol=2e-5)
        assert "as before" in op.compile(weights, x).explain()


def test_the_slices_of_one_array_share_a_kernel():
    few, many = (ek.op(network).compile(ek.spec((n, 768, 768)), ek.spec((512, 768))) for n in (4, 12))
    assert distinct(few) == distinct(many)


def test_a_slice_is_not_the_view_that_it_was_taken_from():
    x = normal(3, 4096)
    want = np.stack([x[2]] * 3) * 2 + x
    assert_array_equal(ek.op(lambda x: x[2] * 2 + x)(x, out=x), want)


def test_equal_scans_share_their_kernels():
    def recurrent(weights, x):
        for weight in weights:
            x = ek.scan(lambda h, row: (ek.tanh(h @ weight + row),) * 2, ek.zeros((4, 32)), x)[1]  # noqa: B023
        return x

    op, x = ek.op(recurrent), normal(7, 4, 32)
    few, many = (list(normal(n, 32, 32) / 6) for n in (3, 6))
    assert distinct(op.compile(few, x)) == distinct(op.compile(many, x))
    assert_allclose(op(many, x), op.reference(many, x), atol=1e-5)


def test_a_schedule_can_be_handed_back_with_a_change():
    a, b = normal(2, 80, 80)
    flat, leaves = ek.op(lambda a, b: a @ b)._parse((a, b), {})
    variant, schedule = flat.variant(tuple(map(layout_of, leaves))), Schedule(keeps_options=True)
    Rebuilt(variant, schedule)
    digest, decision = next(iter(schedule.decisions.items()))
    assert isinstance(decision.options[0], Tiling) and str(decision.options[0]) in str(schedule)
    for rank in (1, len(decision.options) // 2, len(decision.options) - 1):
        code = Rebuilt(variant, schedule.taking(digest, rank))
        tile = str(decision.options[rank]).partition("; packs")[0]
        assert any(tile in kernel.notes for kernel in code.plan.steps)
        assert_allclose(launcher(variant, leaves, code)(leaves), a @ b, atol=1e-4)


def test_a_chain_of_reshapes_is_short_code_on_every_target():
    def shuffled(x):
        for rows in (6, 10, 15, 14, 35) * 2:
            x = x.reshape(rows, -1).T * 1.5
        return x

    op, x = ek.op(shuffled), normal(210, 100)
    assert_array_equal(op(x), shuffled(x))
    for target in ("x86-64-v3", "x86-64-v4"):
        source = op.compile(x, target=target).source
        assert source.count("udiv") < 100 and " x i64>" not in "".join(x for x in source.splitlines() if "udiv" in x)


def test_the_variable_dumps_each_pass_that_changed_the_program(monkeypatch, capsys):
    monkeypatch.setenv("EINKERN_DUMP", "1")
    for _ in range(2):  # the second op is found in the cache
        ek.op(lambda a: (ek.tanh(a @ a), ek.exp(a @ a)))(normal(5, 5))
        titles = [line[2:] for line in capsys.readouterr().err.splitlines() if line.startswith("# ")]
        assert titles[:2] == ["traced", "after merge_common_subexpressions"] and titles[-2:] == ["schedule", "loop IR"]
        assert f"after {pipeline.separate_scans.__name__}" not in titles
