"""Whole models agree with eager, for inference and training, at fixed and dynamic shapes."""

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_trains_like_eager, compiled, step
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import einkern as ek


def convnet():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, groups=8)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(20, 16), nn.LayerNorm(16)
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 20)

    def forward(self, ids):
        x = self.norm(self.embed(ids))
        q, k, v = (part.unflatten(-1, (2, 8)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).view(x.shape)
        return F.cross_entropy(self.out(F.gelu(x + mixed)).flatten(0, 1), ids.roll(1, 1).flatten())


def test_a_convnet_trains_and_keeps_its_running_statistics():
    assert_trains_like_eager(convnet(), (torch.randn(4, 3, 8, 8),), (torch.randn(4, 3, 8, 8),))


def test_a_decoder_trains_at_every_size_with_one_compile():
    calls = [(torch.randint(20, shape),) for shape in ((3, 5), (2, 70), (9, 2))]
    assert_trains_like_eager(Decoder(), *calls, dynamic=True)


def test_channels_last_stays_so_at_every_size():
    model = convnet()[:5].eval().to(memory_format=torch.channels_last)
    ours, counts = compiled(model, dynamic=True, freeze=True), set()
    for shape in ((2, 3, 10, 12), (5, 3, 9, 21)):
        x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
        with torch.no_grad():
            assert_close(ours(x), model(x), check_stride=True)
        counts.add(ek.cache_info())
    assert len(counts) == 1


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_layers_of_torch_nn(norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first).eval()
    attention, x = layer.self_attn, torch.randn(2, 5, 16)
    padding, future = torch.arange(5) >= torch.tensor([[3], [5]]), torch.ones(5, 5, dtype=torch.bool).triu(1)

    def both(x):
        flags = layer.activation_relu_or_gelu == 2, norm_first, layer.norm1.eps
        weights = attention.in_proj_weight, attention.in_proj_bias, *attention.out_proj.parameters()
        rest = [p for part in (layer.norm1, layer.norm2, layer.linear1, layer.linear2) for p in part.parameters()]
        return (
            torch._transformer_encoder_layer_fwd(x, 16, 2, *weights, *flags, *rest, padding, 1),
            torch._native_multi_head_attention(x, x, x, 16, 2, *weights, future, True, norm_first, 0),
        )

    with torch.no_grad():
        assert_close(compiled(both)(x), both(x))


def test_autocast():
    model, x = Decoder(), torch.randint(20, (2, 6))
    with torch.autocast("cpu", torch.bfloat16):
        assert_trains_like_eager(model, (x,), tolerance=2e-2)
        assert compiled(model.out)(torch.ones(16)).dtype is torch.bfloat16


def test_attention_keeps_no_scores_for_its_gradient():
    sizes, q = [], torch.randn(1, 2, 96, 8, requires_grad=True)
    attend = compiled(lambda q: F.scaled_dot_product_attention(q, q, q, dropout_p=0.1, is_causal=True))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        attend(q)
    assert 0 < max(sizes) <= q.numel()


@pytest.mark.parametrize("wrap", [lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)])
def test_dropout_has_one_mask_for_both_passes_and_follows_the_seed(wrap):
    drop, x = compiled(lambda x: wrap(lambda x: F.dropout(x.exp(), 0.25), x)), torch.zeros(64, 64, requires_grad=True)
    torch.manual_seed(1)
    first, second = drop(x), drop(x)
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    assert (
        abs((first == 0).float().mean() - 0.25) < 0.03 and abs(((first + second) == 0).float().mean() - 0.0625) < 0.02
    )
    torch.manual_seed(1)
    assert torch.equal(drop(x), first)


def test_random_operators_have_the_moments_of_eager():
    def draws(x):
        fills = [
            x.clone().uniform_(1, 3),
            x.clone().normal_(1, 2),
            x.clone().exponential_(2),
            x.clone().geometric_(0.4),
        ]
        others = [torch.rand_like(x), torch.randn(x.shape), torch.randint(3, 9, x.shape), torch.bernoulli(x + 0.3)]
        return torch.stack([*fills, *others, torch.normal(x + 5, x + 1)]), torch.randperm(50)

    (ours, order), (theirs, _) = compiled(draws)(torch.zeros(40_000)), draws(torch.zeros(40_000))
    assert_close(torch.std_mean(ours, 1), torch.std_mean(theirs, 1), rtol=0.03, atol=0.03)
    assert (ours.corrcoef() - torch.eye(9)).abs().max() < 0.03
    assert order.tolist() != sorted(order.tolist()) == list(range(50))


def test_writes_to_inputs_and_to_their_views():
    def update(cache, row, at, other):
        before = cache.sum(1)
        cache.index_copy_(0, at, row[None] * 2)
        cache[:, 0] += 1
        other.copy_(other.t() + cache[:3, :3])
        return before

    ours, theirs = (
        [torch.arange(20.0).view(4, 5), torch.ones(5), torch.tensor([2]), torch.eye(3).flip(0).triu()] for _ in "ab"
    )
    version = ours[0]._version
    for _ in range(2):
        assert_close((compiled(update)(*ours), ours), (update(*theirs), theirs))
    assert ours[0]._version > version


def test_equal_results_are_separate_and_a_view_stays_a_view():
    x = torch.arange(6.0)
    *results, view, base, part = compiled(lambda x: (x.clone(), x * 1, x * 2, x * 2, x[1:], y := x + 1, y[2:]))(x)
    assert len({tensor.data_ptr() for tensor in (x, *results)}) == 5
    view.zero_(), base.fill_(7)
    assert not x.any() and part.tolist() == [7] * 4


def test_a_result_may_be_written_to_while_training():
    linear, x = nn.Linear(4, 4, bias=False), torch.randn(2, 3, 4)
    assert_close(*(torch.autograd.grad(f(x).relu_().sum(), linear.weight) for f in (compiled(linear), linear)))


def test_inputs_that_no_kernel_can_read_as_they_are():
    class Tagged(torch.Tensor):
        pass

    double = compiled(lambda x: x.mul_(2) + 1)
    unaligned = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1).fill_(3)
    for x in (unaligned, torch.full((4,), 3.0).as_subclass(Tagged), torch.full((8,), 3.0)[::2]):
        assert double(x).tolist() == [7] * 4 and x.tolist() == [6] * 4


def test_sizes_and_numbers_that_come_from_data():
    def pick(x, count):
        kept = x[x > 0]
        return kept.sum() * kept.shape[0] + x[: count.item()].sum() + x.max().item(), x.nonzero()

    ours = compiled(pick)
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        for x in (torch.tensor([1.0, -2, 0, 4]), torch.zeros(4), torch.tensor([0.0, 0, 0, 5])):
            assert_close(ours(x, torch.tensor(3)), pick(x, torch.tensor(3)))


def test_branches_and_loops():
    def function(x):
        halved = torch.while_loop(lambda x: x.sum() > 1, lambda x: (x / 2,), (x,))[0]
        return torch.cond(x[0] > 2, lambda x: x.sin(), lambda x: x.cos(), (halved,))

    ours = compiled(function)
    for x in (torch.tensor([9.0, 4]), torch.tensor([0.1, 0.2])):
        assert_close(ours(x), function(x))


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x, ids: F.embedding(ids - 1, x), IndexError),
        (lambda x, ids: x[ids + 3], IndexError),
        (lambda x, ids: x.gather(1, ids[None] + 3), RuntimeError),
        (lambda x, ids: F.cross_entropy(x, ids + 3), IndexError),
        (lambda x, ids: 7 // ids, RuntimeError),
    ],
)
def test_what_eager_raises_is_raised_with_the_line_of_the_model(function, kind):
    x, ids = torch.ones(3, 3), torch.tensor([1, 0, 1])
    with pytest.raises(kind):
        function(x, ids)
    with pytest.raises(kind, match=rf"test_models.py:{function.__code__.co_firstlineno}\n"):
        compiled(function)(x, ids)


GAINS = torch.arange(4.0)


@ek.op
def rounded(x, scale):
    return ek.round(x * scale) / scale


rounded.defvjp(lambda cotangent, _, x, scale: (3 * cotangent, None))


@ek.op(dynamic={"x": (0,)})
def smoothed(x, ids):
    return ek.scan(lambda total, row: (total / 2 + row,) * 2, ek.zeros(x.shape[1:]), x[ids] * GAINS)[1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_ops_are_inlined_with_their_rules_and_checks(dynamic):
    running = ek.op(lambda x: ek.cumsum(x, 0) * GAINS)

    def function(x, ids):
        return running(running(smoothed(rounded(x.sin(), 4.0), ids))).cos()

    x, ids = torch.randn(6, 4, requires_grad=True), torch.tensor([5, 0, 2])
    ours = assert_trains_like_eager(function, (x, ids), dynamic=dynamic)
    assert ek.profile(step, ours, x, ids).graphs == {"forward": 1, "backward": 1}
    with pytest.raises(IndexError, match=r"ek\.scan"):
        ours(x, ids + 1)


def test_an_op_fuses_with_the_layer_before_it():
    linear = nn.Linear(8, 8).requires_grad_(False)
    report = ek.profile(compiled(lambda x: rounded(linear(x), 2.0) + 1, freeze=True), torch.randn(8, 8))
    assert len(report.timings) == 1 and report.compiled["einkern.run"] == 1
