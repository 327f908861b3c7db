"""Every op gives the values and gradients that PyTorch gives in float64."""

import ml_dtypes
import numpy as np
import pytest
from nn.oracle import expected

import einkern as ek
from einkern.testing.cases import CASES, SAMPLES, results

# As a share of the largest element. A half result rounds once, and the operands of its products may too.
TOLERANCES = {"float64": 1e-12, "float32": 4e-6, "float16": 2 * 2.0**-10, "bfloat16": 2 * 2.0**-7}


def assert_close(found, wanted, dtype):
    assert found.shape == wanted.shape
    if wanted.dtype.kind != "f":
        return np.testing.assert_array_equal(found, wanted, strict=True)
    assert found.dtype == dtype
    scale = np.abs(wanted[np.abs(wanted) < 1e3]).max(initial=0)  # so that huge elements hide nothing
    tolerance = TOLERANCES[dtype.name]
    np.testing.assert_allclose(found.astype("float64"), wanted, rtol=tolerance, atol=tolerance * scale)


def check(case, floats):
    outputs, cotangent, gradients = expected(case, floats)
    for found, wanted in zip(results(case.forward(*floats)), outputs, strict=True):
        assert_close(found, wanted, floats[0].dtype)
    for found, wanted in zip(case.backward()(cotangent, *floats), gradients, strict=True):
        if wanted is not None:
            assert_close(found, wanted, floats[0].dtype)


def channels_last(array):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if array.ndim > 2 else array


@pytest.mark.parametrize("case", CASES, ids=str)
def test_float64(case):
    check(case, case.floats())


@pytest.mark.parametrize(("number", "case"), list(enumerate(SAMPLES)), ids=str)
def test_narrower_types(number, case):
    """The two half types differ only in how they are loaded and stored, so the ops take them in turn."""
    for dtype in (np.float32, (np.float16, ml_dtypes.bfloat16)[number % 2]):
        check(case, [array.astype(dtype) for array in case.floats()])


@pytest.mark.parametrize("case", [case for case in SAMPLES if case.floats()[0].ndim > 2], ids=str)
def test_channels_last(case):
    check(case, [channels_last(array.astype("float32")) for array in case.floats()])


def test_the_table_has_every_op():
    in_their_own_tests = {"sgd_step", "adamw_step", "one_hot", "embedding_bag"}
    assert {case.name for case in SAMPLES} == set(ek.nn.__all__) - in_their_own_tests
