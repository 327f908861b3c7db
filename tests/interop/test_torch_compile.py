import dataclasses
import math

import numpy as np
import processes
import pytest
import torch
import torch._dynamo.testing

import einkern as ek


@ek.op(static=("axis",))
def normalise(x, gain, axis, *, eps=1e-5):
    centred = x - ek.mean(x, axis=axis, keepdims=True)
    variance = ek.mean(centred * centred, axis=axis, keepdims=True)
    return {"y": gain * centred * ek.rsqrt(variance + eps), "variance": variance}


def model(x, gain, axis, eps):
    return normalise(x.sin(), gain, axis, eps=eps)["y"].cos()


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def assert_like_eager(compiled, function, x, *rest):
    ours, theirs = compiled(x, *rest), function(x, *rest)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_no_graph_break_as_shapes_numbers_and_constants_change(backend):
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for rows, gain, axis, eps in [(3, 2.0, 1, 0.1), (3, 3.0, 1, 0.1), (5, 4.0, 0, 0.2), (5, 4.0, 1, 0.3)]:
        assert_like_eager(compiled, model, torch.randn(rows, 4, requires_grad=True), gain, axis, eps)


def test_inductor_with_channels_last():
    swish = ek.op(lambda x, gain: x * ek.sigmoid(ek.sum(x * gain, axis=1, keepdims=True)))

    def twice(x):
        return swish(swish(x, x).transpose(2, 3), x.transpose(2, 3))

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert_like_eager(torch.compile(twice, fullgraph=True), twice, x)


def test_modules_that_differ_only_in_their_op():
    class Layer(torch.nn.Module):
        def __init__(self, op):
            super().__init__()
            self.op = op

        def forward(self, x):
            return self.op(x) + 1

    for gain in (2, 3):
        layer = Layer(ek.op(lambda x, gain=gain: x * gain))
        assert torch.compile(layer, fullgraph=True, backend="aot_eager")(torch.ones(1)).item() == gain + 1


def test_none_and_constants_that_are_objects():
    @dataclasses.dataclass(frozen=True)
    class Gain:
        value: float

    apply = ek.op(lambda x, nothing, *, function, gain: (function(x) * gain.value, nothing))
    compiled = torch.compile(lambda x, f, g: apply(x, None, function=f, gain=g), fullgraph=True, backend="aot_eager")
    for function, gain, wanted in [(ek.abs, Gain(2), 6), (ek.sign, Gain(2), -2), (ek.sign, Gain(5), -5)]:
        y, nothing = compiled(torch.tensor(-3.0), function, gain)
        assert (y.item(), nothing) == (wanted, None)


def test_out_and_the_library():
    def step(x, y):
        ek.nn.relu(ek.nn.softmax(x, dim=0) - 0.3, out=y)
        return y + 1

    x, y = torch.randn(4), torch.empty(4)
    torch.testing.assert_close(torch.compile(step, fullgraph=True, backend="aot_eager")(x, y), y + 1)
    torch.testing.assert_close(y, (x.softmax(0) - 0.3).relu())


def test_a_check_still_raises():
    take = ek.op(lambda x, at: x[at])
    compiled = torch.compile(lambda x, at: take(x, at), fullgraph=True, backend="aot_eager")
    assert compiled(torch.arange(3.0), torch.tensor([2])).tolist() == [2]
    with pytest.raises(ek.BoundsError):
        compiled(torch.arange(3.0), torch.tensor([3]))


@pytest.mark.parametrize(("fullgraph", "kind"), [(False, ek.ShapeError), (True, torch._dynamo.exc.Unsupported)])
def test_a_mistake_is_named(fullgraph, kind):
    product = ek.op(lambda x, y: x @ y)
    compiled = torch.compile(lambda x, y: product(x, y) + 1, fullgraph=fullgraph, backend="aot_eager")
    with pytest.warns(RuntimeWarning, match=r"(?s)\(2, 5\).*test_torch_compile\.py"), pytest.raises(kind):
        compiled(torch.ones(2, 5), torch.ones(6, 4))


def test_numpy_arguments_run_outside_the_graph():
    double = ek.op(lambda x: 2 * x)
    assert torch.compile(lambda x: double(x) + 1, backend="eager")(np.ones(2)).tolist() == [3, 3]


def test_export():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return model(x, 2.0, 1, 0.1)

    x = torch.randn(3, 4)
    torch.testing.assert_close(torch.export.export(Layer(), (torch.zeros(3, 4),)).module()(x), Layer()(x))


def test_the_first_call_of_all_may_be_a_compiled_one():
    code = """
        double = ek.op(lambda x: 2 * x)
        import torch
        print(torch.compile(lambda x: double(x), fullgraph=True, backend="aot_eager")(torch.ones(1)).item())
    """
    assert processes.run(code) == "2.0"


def test_a_new_float_does_not_compile_the_graph_again():
    scale, x = ek.op(lambda x, rate: x * rate), torch.ones(2, dtype=torch.float64, requires_grad=True)
    compiled = torch.compile(lambda x, rate: scale(x, rate), fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=2):
        for rate in (0.1, 0.2, 0.3, 0.4):
            y = compiled(x, rate)
            assert y.tolist() == torch.autograd.grad(y.sum(), x)[0].tolist() == [rate, rate]


def test_a_retrace_reaches_a_compiled_function():
    w = np.ones(1, np.float32)
    scale, x = ek.op(lambda x: x * w), torch.ones(1, requires_grad=True)
    compiled = torch.compile(lambda x: scale(x), fullgraph=True, backend="aot_eager")
    for value in (1, 2, 3):
        w[:] = value
        scale.retrace()
        assert compiled(x).item() == torch.autograd.grad(compiled(x), x)[0].item() == value


def counted(function, backend="aot_eager"):
    """With a count of the graphs that it has needed."""
    counter = torch._dynamo.testing.CompileCounterWithBackend(backend)
    return torch.compile(function, dynamic=True, fullgraph=True, backend=counter), counter


def windows(x):
    i, r = ek.index("i", (x.shape[0] - 3) // 2 + 1), ek.index("r", 3)
    return ek.tensor(i, ek.sum(x[2 * i + r] ** 2, over=r))


SHAPED = {
    "rows": lambda x: ek.nn.softmax(x, 1),
    "product": lambda x: ek.tanh(x @ x.T),
    "windows": windows,
    "flat": lambda x: ek.concatenate([x, x[1:] ** 2]).reshape(-1),
    "unused": lambda x: (x.sum(0) ** 2, ek.exp(x), x.argmax(1)),
    "width in Python": lambda x: x / math.sqrt(x.shape[1]),
}


@pytest.mark.parametrize("name", SHAPED)
def test_symbolic_sizes_pass_through_an_op(name):
    op = ek.op(SHAPED[name])

    def function(x):
        y = op(x.sin())
        return (y[0] if name == "unused" else y).cos()

    compiled, counter = counted(function)
    for rows in (7, 12, 9):
        assert_like_eager(compiled, function, torch.randn(rows, 4, requires_grad=True))
    assert counter.frame_count == 1


def test_symbolic_sizes_under_inductor_in_any_layout():
    def function(x, gain):
        return normalise(x[:, 1:].transpose(0, 2), gain, 0)["y"] + 1

    compiled, counter = counted(function, "inductor")
    for size, gain in ((5, 2.5), (8, 3.5)):
        assert_like_eager(compiled, function, torch.randn(size, size + 2, 3, requires_grad=True), gain)
    assert counter.frame_count == 1


def test_a_branch_on_a_size_makes_a_graph_for_each_side():
    op = ek.op(lambda x, y: (x + y)[:2] if x.shape[0] > 5 else x + y)
    compiled, counter = counted(lambda x, y: op(x, y))
    assert [len(compiled(torch.ones(n), torch.ones(n))) for n in (3, 7, 4, 9)] == [3, 2, 4, 2]
    assert counter.frame_count == 2
    assert len(compiled(torch.ones(3), torch.ones(1))) == 3


def test_a_size_that_numpy_needs_is_fixed_alone():
    op = ek.op(lambda x: x * np.hanning(x.shape[1]).astype("float32"))
    compiled, counter = counted(lambda x: op(x))
    for shape in ((3, 5), (4, 5), (4, 6)):
        torch.testing.assert_close(compiled(torch.ones(shape)), op(torch.ones(shape)))
    assert counter.frame_count == 2


def test_a_size_that_depends_on_data():
    double = ek.op(lambda x: 2 * x)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled, _ = counted(lambda x: double(x[x > 0]))
        assert [compiled(torch.tensor(x)).tolist() for x in ([1.0, -1, 2], [-1.0, -1, -1])] == [[2, 4], []]


def test_symbolic_sizes_into_out():
    def step(x, y):
        return ek.nn.relu(x, out=y) + 1

    compiled, counter = counted(step)
    for size in (3, 5):
        y = torch.empty(size)
        assert compiled(-torch.ones(size), y).tolist() == (y + 1).tolist() == [1] * size
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dim(strict):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return ek.nn.layer_norm(x.sin(), 4).cos()

    sizes = {"x": {0: torch.export.Dim("rows")}}
    exported = torch.export.export(Layer(), (torch.zeros(3, 4),), dynamic_shapes=sizes, strict=strict).module()
    for rows in (5, 1):
        assert_like_eager(exported, Layer(), torch.randn(rows, 4, requires_grad=True))
