"""What fuses, seen through `.kernels`, `.workspace_bytes` and `.explain()`. Nothing here is run at full size."""

import itertools
import math
import re

import numpy as np
import pytest
import torch
from workloads import conv, suite

import einkern as ek

TARGETS = ["x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64"]
WORKLOADS = {work.name: work for work in suite()}


def compiled(function, *shapes, target="cpu"):
    return ek.op(function).compile(*(ek.spec(shape, "float32") for shape in shapes), target=target)


def workload(name, target="cpu"):
    return compiled(WORKLOADS[name].ours, *WORKLOADS[name].shapes, target=target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("batch", "channels", "side"), [(8, 64, 56), (2, 16, 33)])
def test_bias_and_relu_cost_a_convolution_no_memory_and_no_kernel(target, batch, channels, side):
    shapes = (batch, channels, side, side), (channels, channels, 3, 3), (channels,)
    plain = compiled(lambda x, w, _: conv(x, w, pad=1), *shapes, target=target)
    fused = compiled(lambda x, w, b: ek.maximum(conv(x, w, pad=1) + b[:, None, None], 0), *shapes, target=target)
    assert len(fused.kernels) <= len(plain.kernels)
    assert fused.workspace_bytes - plain.workspace_bytes < 4 * math.prod(shapes[0]) / 8
    assert "then add/maximum on the accumulators" in fused.explain()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(4096, 1000), (64, 1000), (19, 7), (100_000, 10), (300, 20_000)])
def test_softmax_is_one_kernel(target, shape):
    softmax = compiled(WORKLOADS["softmax"].ours, shape, target=target)
    assert len(softmax.kernels) == 1
    assert softmax.workspace_bytes < 1 << 20


@pytest.mark.parametrize("target", TARGETS)
def test_attention_never_holds_its_scores(target):
    assert workload("attention", target).workspace_bytes < 4 * 12 * 1024 * 1024 / 4


@pytest.mark.parametrize("target", TARGETS)
def test_padding_is_made_block_by_block(target):
    assert workload("conv3x3", target).workspace_bytes < 4 * 8 * 64 * 56 * 56 / 8


def test_a_heavy_epilogue_works_on_blocks():
    assert workload("linear_gelu").workspace_bytes < 4 * 512 * 3072 / 2


def test_an_elementwise_chain_is_one_loop():
    chain = compiled(lambda x, y: ek.tanh(x.T * 2 + y)[::-1] - ek.exp(y), (300, 500), (500, 300))
    assert (len(chain.kernels), chain.workspace_bytes) == (1, 0)


def test_phrasings_of_one_product_get_one_schedule():
    def indexed(a, b):
        i, j, k = ek.indices("i j k")
        return ek.tensor((i, j), ek.sum(a[i, k] * b[k, j], over=k))

    def nested(a, b):
        i, j, k, m = *ek.indices("i j"), ek.index("k", 16), ek.index("m", 16)
        return ek.tensor((i, j), ek.sum(ek.sum(b[16 * k + m, j] * a[i, 16 * k + m], over=m), over=k))

    phrasings = [indexed, nested, lambda a, b: a @ b, lambda a, b: (a[:, :, None] * b).sum(axis=1)]
    phrasings += [lambda a, b: ek.einsum("ik,kj->ij", a, b), lambda a, b: (b.T @ a.T).T]
    plans = [compiled(function, (384, 256), (256, 512)) for function in phrasings]
    assert len({(len(plan.kernels), plan.workspace_bytes, plan.source.count("call")) for plan in plans}) == 1


@pytest.mark.parametrize(
    ("target", "lanes", "fewest"),
    [("x86-64-v2", 4, 8), ("x86-64-v3", 8, 12), ("x86-64-v4", 16, 24), ("aarch64", 4, 20)],
)
def test_tiles_fill_the_registers_of_the_target(target, lanes, fewest):
    assert workload("matmul", target).source.count(f"phi <{lanes} x float>") >= fewest


def test_grouped_channels_leave_no_division_in_the_tile():
    explained = compiled(lambda x, w: conv(x, w, pad=1, groups=8), (2, 64, 20, 20), (64, 8, 3, 3)).explain()
    assert "k0:8" in explained
    assert "k1:8" in explained


def test_captured_weights_are_packed_at_load():
    weights = np.ones((512, 256), np.float32)
    layer = compiled(lambda x: x @ (2 * ek.asarray(weights)).T, (64, 256))
    assert (len(layer.kernels), layer.workspace_bytes) == (1, 0)
    assert "at load" in layer.explain()


def test_layers_share_their_workspace():
    def network(x, w):
        for _ in range(12):
            x = ek.tanh(x.T @ w)
        return x

    assert compiled(network, (512, 512), (512, 512)).workspace_bytes < 5 * 4 * 512 * 512


def training_step(name):
    work = WORKLOADS[name]
    specs = [ek.spec(shape, "float32") for shape in work.shapes]
    output = tuple(work.theirs(*map(torch.zeros, work.shapes)).shape)
    return work.op().compile(ek.spec(output, "float32"), *specs), [output, *work.shapes]


@pytest.mark.parametrize("name", ["correlation_train", "adder_conv_train", "involution_train"])
def test_a_custom_gradient_needs_less_than_twice_its_inputs_and_outputs(name):
    step, shapes = training_step(name)
    assert step.workspace_bytes < 2 * 2 * 4 * sum(map(math.prod, shapes))


def test_both_gradients_of_a_strided_grouped_convolution_are_tiled_gathers():
    lines = training_step("grouped_stride2_train")[0].explain().splitlines()
    assert not any("scatter" in line for line in lines)
    tiles = [tile for line, tile in itertools.pairwise(lines) if re.search(r"= sum over \(.*\) of mul", line)]
    assert len(tiles) >= 3  # the forward pass, and at least one sum for each gradient
    assert all(re.search(r"register tile \d+ of \w+ x .* lanes", tile) for tile in tiles)


def test_workspace_grows_with_the_batch_and_no_faster():
    work = WORKLOADS["window_attention_train"]
    small, large = (work.op().compile(*[ek.spec((heads, 1024, 64))] * 4).workspace_bytes for heads in (8, 80))
    assert large <= 12 * small


@pytest.mark.parametrize(("target", "lanes"), [("x86-64-v3", 8), ("x86-64-v4", 16)])
def test_a_product_of_narrowed_factors_fills_its_vectors(target, lanes):
    op = ek.op(lambda a, b: a.astype("float32") @ b.astype("float32"))
    notes = op.compile(*[ek.spec((256, 256), "float64")] * 2, target=target).kernels[-1].notes
    assert re.search(rf"sum over.*\n.* x {lanes} lanes", notes)


@pytest.mark.parametrize("target", TARGETS)
def test_rows_that_will_be_sorted_are_contiguous(target):
    def nearest(query, points):
        i, j = ek.indices("i j")
        return ek.top_k(ek.tensor((i, j), ((query[i] - points[j]) ** 2).sum()), 16)[0]

    assert re.search(r"sub/mul.*\n.* lanes along j", compiled(nearest, (512, 3), (4096, 3), target=target).explain())


@pytest.mark.parametrize("target", TARGETS)
def test_no_block_of_a_dynamic_row_reduces_the_whole_row_again(target):
    op = ek.op(lambda x: ek.nn.softmax(x, -1), dynamic={"x": (0, 1)})
    tasks = [kernel.notes.splitlines()[0] for kernel in op.compile(ek.spec((64, 512)), target=target).kernels]
    assert all("parallel tasks" in line and "N1" not in line for line in tasks)
