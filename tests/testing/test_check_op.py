"""`check_op` passes ops that are right, however they round, and names the fault in a back end or a rule that is not."""

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from oracles import normal

import einkern as ek
from einkern.testing import Checker, Mismatch, check_op


def f32(*shape, seed=0):
    return normal(*shape, dtype=np.float32, seed=seed)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_an_op_with_constants_among_its_arguments(dtype):
    check_op(ek.nn.conv1d, normal(2, 3, 9, dtype=dtype), normal(4, 3, 3, dtype=dtype), None, 2, padding=1)


def test_nested_arguments_numbers_integers_and_tensors():
    def lookup(tables, ids, scale):
        rows = tables["rows"][ids] * scale + tables["bias"]
        return {"rows": rows, "best": (rows.argmax(), None), "empty": rows[:0]}

    check_op(lookup, {"rows": torch.randn(5, 3, requires_grad=True), "bias": np.float16(1)}, np.array([4, 0, 4]), 0.5)


EDGES = np.array([-2, 0, 0, 1, 1, 100, 0.3, 0.3], np.float32)
RIGHT = {
    "a sum that cancels": (lambda x: (x - x.mean()).sum(), f32(3000)),
    "a gradient that is zero but for rounding": (lambda x: ek.nn.softmax(x, 1).sum(1), f32(5, 40)),
    "kinks, ties and jumps": (lambda x: (ek.nn.relu(x), abs(x), x[3:5].max(), ek.floor(x), ek.sign(x)), EDGES),
    "results out of range": (lambda x: (ek.log(x), ek.exp(x), x * np.float32(np.inf)), EDGES),
    "rounding on the way": (lambda x: (x * x).astype("float16").astype("float32") * 3, f32(9)),
}


@pytest.mark.parametrize("name", RIGHT)
def test_no_false_alarm(name):
    Checker(views=False).check(*RIGHT[name])


def test_no_false_alarm_where_only_compiled_sums_round():
    op = ek.op(lambda x: x * (ek.nn.softmax(x, 1).sum(1, keepdims=True) - 1))
    for seed in range(20):
        Checker(views=False, gradients=False).check(op, f32(5, 40, seed=seed))


@ek.op
def scaled(x):
    return x * 3


def beyond(array):
    """The element after the first row."""
    return as_strided(array, (array.shape[1] + 1,), array.strides[1:])[-1:]


def one_element_off(op, x, out=None):
    y = op(x, out=out)
    y[2, 5] *= 1 + 1e-4
    return y


def ignores_strides(op, x, out=None):
    return op(x.ravel("K").reshape(x.shape), out=out)


def skips_the_tail(op, x, out=None):
    return op(x) if out is None else op(x[:, :-1], out=out[:, :-1])


def writes_too_far(op, x, out=None):
    if out is not None:
        beyond(out[-1:])[...] = 0
    return op(x, out=out)


def reads_too_far(op, x, out=None):
    return op(x) if out is None else np.add(op(x), 0 * beyond(x[-1:]), out=out)


def changes_its_argument(op, x, out=None):
    y = op(x, out=out)
    x[0, 1] *= 1 if out is None else -1
    return y


@pytest.mark.parametrize(
    ("back_end", "report"),
    [
        (one_element_off, r"^scaled\(x=float32\[3, 7\]\): result differs .* in 1 of 21 elements.*\n  \[2, 5\] is "),
        (ignores_strides, "on column-major arrays.*differs"),
        (skips_the_tail, r"in 3 of 21 elements, first at \[0, 6\]. They are never written"),
        (writes_too_far, "wrote outside result, at byte 84"),
        (reads_too_far, "memory outside the arguments"),
        (changes_its_argument, "wrote to byte 7 of the argument x"),
        (lambda op, x: op(x).astype(np.float64), r"is float64\[3, 7\]"),
    ],
)
def test_a_faulty_back_end(back_end, report):
    with pytest.raises(Mismatch, match=report):
        Checker(gradients=False, run=back_end).check(scaled, f32(3, 7))


def test_a_fault_in_the_compiled_gradient_only():
    def back_end(op, *args, **kwargs):
        results = op(*args, **kwargs)
        return results if op is scaled else [-gradient for gradient in results]

    with pytest.raises(AssertionError, match="the gradient of x differs from the interpreter"):
        Checker(run=back_end).check(scaled, f32(3, 7))


@pytest.mark.parametrize("error", [1.01, 0, np.nan])
def test_a_rule_that_is_wrong_at_one_element_among_kinks(error):
    op = ek.op(lambda x, w: abs(x) * w)
    is_wrong = np.arange(300).reshape(10, 30) == 217
    op.defvjp(lambda g, y, x, w: (g * ek.sign(x) * w * ek.where(is_wrong, error, 1), g * abs(x)))
    x, w = f32(10, 30), f32(10, 30, seed=1)
    x[0, :3] = 0
    with pytest.raises(Mismatch, match=r"the gradient of x is \S+ at \[7, 7\].*finite differences give"):
        Checker(views=False).check(op, x, w)
    Checker(views=False, finite_differences=False).check(op, x, w)
