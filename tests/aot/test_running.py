"""Calls with a built folder: those that it serves, those that it serves by a copy, and those that it cannot."""

import itertools

import numba
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import einkern as ek

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype("float32")


def entry(name, *args, more=""):
    return f'[[op]]\nname = "flow:{name}"\nargs = {list(args)}\n{more}\n'


def test_a_miss_shows_the_nearest_signature_and_the_lines_that_mend_it(project):
    manifest = entry("scale", "f64[9,9,9]") + entry("scale", "f32[2,3]", more="constants = { gain = 4 }")
    project.build(manifest)
    with pytest.raises(ek.NotBuiltError) as miss:
        project.deploy().scale(np.ones((2, 5), "float32"), gain=4)
    reasons, lines = str(miss.value).split("\n\n")
    assert "The nearest built signature is scale(x=float32[2,3], gain=4)." in reasons
    assert lines == '[[op]]\nname = "flow:scale"\nargs = ["float32[2,5]"]\nconstants = { gain = 4 }'
    project.build(manifest + lines)
    assert (project.deploy().scale(np.ones((2, 5), "float32"), gain=4) == 12).all()


def test_an_edited_op_never_gets_the_old_code(project):
    project.build(entry("scale", "f32[2]"))
    flow = project.deploy()
    flow.GAIN = 5
    with pytest.raises(ek.NotBuiltError, match="its trace differs now"):
        flow.scale(np.ones(2, "float32"))
    with pytest.raises(ek.NotBuiltError, match="No manifest can name it: it is a lambda"):
        ek.op(lambda x: x + 1)(np.ones(2))


def test_with_compiling_on_the_folder_comes_first_and_the_rest_is_compiled(project):
    project.build(entry("scale", "f32[2]"))
    flow, before = project.deploy(jit=True), ek.cache_info()
    for size in (2, 3):
        assert (flow.scale(np.ones(size, "float32")) == 6).all()
    assert ek.cache_info() == (before.compiles + 1, before.disk_hits + 1)


@pytest.mark.parametrize("built", ["f32[6,4]", "f32[6,4] strides (1,6)", "f32[6,4] strides (1,any)"])
def test_other_layouts_are_copied_through_the_built_one(project, built):
    project.build(entry("scale", built))
    scale, whole = project.deploy().scale, normal(12, 12)
    views = [normal(6, 4), normal(4, 6).T, whole[::2, ::-3], whole[:6, :4], np.broadcast_to(whole[0, :4], (6, 4))]
    for x in views:
        assert_array_equal(scale(x), x * 2 * 3)
        for out in (np.zeros((6, 4), "float32"), np.zeros((4, 6), "float32").T, np.zeros_like(whole)[::-2, :4]):
            assert_array_equal(scale(x, out=out), x * 2 * 3)
    assert scale(views[0]).flags.c_contiguous
    assert torch.equal(scale(torch.tensor(views[1]).T.contiguous().T), torch.tensor(views[1] * 2 * 3))


def test_an_overlapping_out_and_run_time_checks_survive_the_copy(project):
    project.build(entry("symmetrise", "f32[5,5]") + entry("pick", "f32[4]", "i64[2]"))
    flow = project.deploy()
    for view in (lambda x: x, lambda x: x.T, lambda x: x[::-1]):
        x = normal(5, 5)
        wanted = x + x.T
        assert_array_equal(flow.symmetrise(x, out=view(x)), wanted)
    x = normal(4)[::-1]
    assert_array_equal(flow.pick(x, np.array([3, 0])), x[[3, 0]])
    for out in ({}, {"out": normal(2)}):
        with pytest.raises(ek.BoundsError):
            flow.pick(x, np.array([4, 0]), **out)


def test_numba_callers_get_the_copy_too(project):
    project.build(entry("scale", "f32[3]"))
    scale, x, out = project.deploy().scale, normal(6), normal(3)
    numba.njit(lambda x, out: scale(x[::2], out=out))(x, out)
    assert_array_equal(out, x[::2] * 2 * 3)


@pytest.mark.parametrize("jit", [False, True])
def test_backward_serves_any_subset_of_inputs(project, jit):
    project.build(entry("dense", "f32[9,7]", "f32[7,5]", "f32[5]", more="backward = true\ngradients = [[1, 2]]"))
    dense, compiles = project.deploy(jit).dense, ek.cache_info().compiles
    arrays = [normal(9, 7), normal(7, 5), normal(5)]
    layouts = [arrays] if jit else [arrays, [np.asfortranarray(array) for array in arrays]]
    for given, wanted in itertools.product(layouts, list(itertools.product([False, True], repeat=3))[1:]):
        ours = [torch.from_numpy(array).requires_grad_(want) for array, want in zip(given, wanted, strict=True)]
        x, w, b = theirs = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in ours]
        dense(*ours).sum().backward()
        torch.tanh(x @ w + b).sum().backward()
        assert [tensor.grad is not None for tensor in ours] == list(wanted)
        for found, expected in itertools.compress(zip(ours, theirs, strict=True), wanted):
            assert_allclose(found.grad, expected.grad, atol=1e-5)
    assert ek.cache_info().compiles == compiles


def test_backward_serves_a_loss_that_uses_one_result(project):
    project.build(entry("moments", "f32[4,6]", more="backward = true"))
    moments = project.deploy().moments
    for place, same in enumerate([lambda x: x.mean(1), lambda x: x.norm(dim=1)]):
        x = torch.tensor(normal(4, 6), requires_grad=True)
        (found,), (wanted,) = (torch.autograd.grad(y.sum(), x) for y in (moments(x)[place], same(x)))
        assert_allclose(found, wanted, atol=1e-6)


def test_a_missing_gradient_asks_for_backward(project):
    project.build(entry("scale", "f32[2]"))
    with pytest.raises(ek.NotBuiltError, match=r'args = \["float32\[2\]"\]\nbackward = true$'):
        project.deploy().scale(torch.ones(2, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("used", [(0, 1), (1,)])
def test_a_named_extent_serves_every_size_and_layout(project, used):
    project.build(entry("residual", "f32[N,3]", "f32[N,4]", "f32[3,4]", more="backward = true"))
    residual, w = project.deploy().residual, torch.tensor(normal(3, 4), requires_grad=True)
    for batch in (1, 7, 0, 4, 130):
        for x, skip in [(normal(batch, 3), normal(batch, 4)), (normal(3, batch).T, normal(batch, 8)[:, ::2])]:
            x, skip = torch.from_numpy(x), torch.from_numpy(skip)
            y = torch.tanh(x.double() @ w.double()) + skip
            ours, theirs = residual(x, skip, w), (y, (y * y).sum(1))
            assert_allclose(residual(x.numpy(), skip.numpy(), w.detach().numpy())[0], y.detach(), atol=1e-5)
            found, wanted = (torch.autograd.grad(sum(out[n].sum() for n in used), w)[0] for out in (ours, theirs))
            assert_allclose(found, wanted, atol=1e-4)


def test_a_loss_may_use_any_mix_of_many_results(project):
    project.build(entry("powers", "f32[2]", more="backward = true"))
    x = torch.tensor([0.0, 2], requires_grad=True)
    sum(project.deploy().powers(x)[:3]).sum().backward()
    assert x.grad.tolist() == [1, 17]
