"""Ranges, writes, sorts and while loops go with every transformation, and every way of calling an op."""

import numpy as np
import pytest
import torch
from irregular_uses import TWINS, arguments, by_autograd, with_gradient
from oracles import assert_close, assert_matches_torch, assert_second_order_matches_torch

import einkern as ek
from einkern import aot

each_use = pytest.mark.parametrize(("op", "twin"), TWINS.items(), ids=[op.__name__ for op in TWINS])


@each_use
def test_second_derivatives(run, op, twin):
    x, ids = arguments(7)
    assert_second_order_matches_torch(run, lambda x: op(x, ids), lambda x: twin(x, torch.tensor(ids)), x)


@each_use
def test_each_mapped_example_has_its_own_result_and_gradient(run, op, twin):
    examples = [arguments(7, seed) for seed in range(3)]
    found = run(ek.vmap(with_gradient(op)), *map(np.stack, zip(*examples, strict=True)))
    assert_close(np.stack(found, 1), [by_autograd(twin, *example) for example in examples])


@each_use
def test_inside_a_scan(run, op, twin):
    ids = np.stack([arguments(7, seed)[1] for seed in range(3)])

    def ours(x):
        return ek.scan(lambda x, ids: (op(x, ids) / 2, x), x, ids)[0]

    def theirs(x):
        for row in torch.tensor(ids):
            x = twin(x, row) / 2
        return x

    assert_matches_torch(run, ours, theirs, arguments(7)[0])


@each_use
def test_one_kernel_serves_every_size(op, twin):
    both, before = ek.op(with_gradient(op), dynamic={"x": (0,)}), sum(ek.cache_info())
    for size in (7, 0, 1, 2, 131):
        assert_close(np.stack(both(*arguments(size))), by_autograd(twin, *arguments(size)))
    assert sum(ek.cache_info()) == before + 1


@each_use
def test_views_as_arguments_and_as_out(op, twin):
    memory, ids = arguments(14)
    x, ids = memory[::-2], ids[::2] // 2
    wanted = by_autograd(twin, x, ids)[0]
    assert_close(op(np.asfortranarray(x), ids.repeat(2)[::2]), wanted)
    assert op(x, ids, out=x) is x
    assert_close(x, wanted)
    assert_close(memory[::2], arguments(14)[0][::2])


@each_use
def test_autograd_eagerly_and_under_torch_compile(op, twin):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, ids: op(x, ids), fullgraph=True, backend="aot_eager")
    for function in (op, compiled):
        assert_close(np.stack(by_autograd(function, *arguments(7))), by_autograd(twin, *arguments(7)))


def test_a_built_folder_serves_forward_and_backward(tmp_path, monkeypatch):
    entry = '[[op]]\nname = "irregular_uses:{}"\nargs = ["f64[N,3]", "i64[N]"]\nbackward = true\n'
    (tmp_path / "kernels.toml").write_text("".join(entry.format(op.__name__) for op in TWINS))
    aot.build(tmp_path / "kernels.toml", tmp_path / "built", ["cpu"])
    monkeypatch.setenv("EINKERN_PREBUILT", str(tmp_path / "built"))
    monkeypatch.setenv("EINKERN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("EINKERN_JIT", "0")
    for op, twin in TWINS.items():
        fresh = ek.op(op.__wrapped__, dynamic={"x": (0,)})
        for size in (7, 60):
            assert_close(np.stack(by_autograd(fresh, *arguments(size))), by_autograd(twin, *arguments(size)))
        if op.__name__ != "order":
            with pytest.raises(ek.BoundsError, match=r"irregular_uses\.py"):
                fresh(np.ones((2, 3)), np.array([0, -9]))
