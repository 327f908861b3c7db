"""Making an op and calling it leave the caller's arrays free to go at once, without the garbage collector."""

import gc
import weakref

import numpy as np
import pytest
import torch

import einkern as ek

CALLS = {
    "plain": lambda x: ek.op(lambda x: x + 1)(x),
    "dynamic": lambda x: ek.op(lambda x: x.sum(), dynamic={"x": (0,)})(x),
    "out": lambda x: ek.op(lambda x: x + 1)(x, out=x),
    "gradient": lambda x: ek.grad(lambda x: ek.scan(lambda c, x: (c * x, c), 1.0, x)[0])(x),
    "autograd": lambda x: ek.op(lambda x: x * x)(torch.from_numpy(x).requires_grad_()).sum().backward(),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_first_call_holds_no_frame_of_its_caller(call):
    def caller():
        call(x := np.ones(3, np.float32))
        return weakref.ref(x)

    caller()  # an import may leave cycles of its own
    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()
