"""One trace of an `ek.nn` op serves images of any size."""

import numpy as np
import pytest
import torch

import einkern as ek

WEIGHT = torch.linspace(-1, 1, 36, dtype=torch.float64).reshape(2, 2, 3, 3)
CALLS = {
    "conv": lambda nn, x: nn.conv2d(x, WEIGHT, stride=2, padding=1),
    "conv_transpose": lambda nn, x: nn.conv_transpose2d(x, WEIGHT, stride=2),
    "max_pool": lambda nn, x: nn.max_pool2d(x, 2, padding=1, ceil_mode=True),
    "avg_pool": lambda nn, x: nn.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "adaptive_avg_pool": lambda nn, x: nn.adaptive_avg_pool2d(x, (1, 3)),
    "nearest": lambda nn, x: nn.interpolate(x, scale_factor=(2, 3)),
    "bilinear": lambda nn, x: nn.interpolate(x, scale_factor=2, mode="bilinear"),
    "corners": lambda nn, x: nn.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
    "grid_sample": lambda nn, x: nn.grid_sample(x, x.swapaxes(1, 3).swapaxes(1, 2), "bilinear", "reflection", True),
    **{
        mode: lambda nn, x, mode=mode: nn.pad(x, (1, 2, 2, -1), mode)
        for mode in ("constant", "reflect", "replicate", "circular")
    },
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_values_and_gradients(call):
    traces = []

    @ek.op(dynamic={"x": (0, 2, 3)})
    def both(x):
        y, pullback = ek.vjp(lambda x: call(ek.nn, x), x)
        traces.append(x.shape)
        return y, pullback(y)[0]

    counts = set()
    for shape in [(3, 2, 6, 7), (1, 2, 5, 4)]:
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        want = call(torch.nn.functional, x)
        torch.testing.assert_close(both.reference(x), (want, *torch.autograd.grad(want, x, want)))
        counts.add(len(traces))
    assert len(counts) == 1


def test_dropout_picks_as_at_a_static_size():
    x = np.ones((2, 3, 4, 5))
    general = ek.op(ek.nn.dropout, dynamic={"input": (0, 2, 3)})
    np.testing.assert_array_equal(general.reference(x, seed=1), ek.nn.dropout.reference(x, seed=1))


def test_an_image_that_is_too_small_is_refused():
    pool = ek.op(ek.nn.max_pool2d, dynamic={"input": (1, 2)})
    assert pool.reference(np.ones((1, 5, 6)), 3, 1).shape == (1, 3, 4)
    for height in (1, 2):
        with pytest.raises(ek.ShapeError, match="does not fit"):
            pool.reference(np.ones((1, height, 6)), 3, 1)
