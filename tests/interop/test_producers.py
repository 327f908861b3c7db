"""Arrays that offer only DLPack or the buffer protocol."""

import array
import gc
import types
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import einkern as ek
from einkern.jit.arguments import view_as_numpy

double = ek.op(lambda x: 2 * x)


class Producer:
    def __init__(self, source):
        self.source = source

    def __dlpack__(self, **options):
        return self.source.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.source.__dlpack__()


class WithNamespace(Producer):
    def __array_namespace__(self):
        return types.SimpleNamespace(from_dlpack=WithNamespace)


@pytest.mark.parametrize("kind", [Producer, OldProducer])
def test_views_are_read_in_place_and_given_back(kind):
    base = np.arange(24.0)
    for x in (base.reshape(4, 6)[::-1, 1::2], base[3, ...], base[:0]):
        np.testing.assert_array_equal(double(kind(x)), 2 * x, strict=False)
        assert not x.size or np.shares_memory(view_as_numpy(kind(x)), x)
    alive = weakref.ref(base)
    del base, x
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.uint8, torch.int32])
def test_dtypes(dtype):
    y = ek.op(lambda x: x)(Producer(torch.tensor([0, 1], dtype=dtype)))
    assert (y.dtype.name, y.tolist()) == (str(dtype).removeprefix("torch."), [0, 1])


def test_results_go_back_through_the_array_api():
    y = ek.op(lambda a, b: [a + b])(np.ones(2), WithNamespace(np.ones(2)))[0]
    assert type(y) is WithNamespace and y.source.tolist() == [2, 2]


def test_out_needs_a_producer_that_allows_writing():
    y = np.zeros(2)
    double(np.ones(2), out=Producer(y))
    assert y.tolist() == [2, 2]
    for frozen in (OldProducer(y), Producer(np.broadcast_to(y, 2)), memoryview(y).toreadonly()):
        with pytest.raises(ek.ShapeError, match="read-only"):
            double(np.ones(2), out=frozen)


def test_buffers():
    values = array.array("f", [1, 2, 3])
    assert double(values, out=values) is values
    assert double(memoryview(values)[::-1]).tolist() == [12, 8, 4]
    np.testing.assert_array_equal(double(b"\1\2"), np.array([2, 4], "uint8"), strict=True)
    values.append(0)  # which an export that was never released would refuse


def test_ml_dtypes():
    x = np.array([1.5, 3], ml_dtypes.bfloat16)
    np.testing.assert_array_equal(double(x), x + x, strict=True)
    assert ek.op(lambda a, b: a + b)(x, torch.ones(2, dtype=torch.bfloat16)).tolist() == [2.5, 4]


def test_what_is_refused():
    class Elsewhere(Producer):
        def __dlpack_device__(self):
            return 7, 0

    class Tracer:
        __dlpack__ = None

    with pytest.raises(ek.TraceError, match="Tracer has no data"):
        double(Tracer())
    with pytest.raises(ek.DeviceError, match="Elsewhere"):
        double(Elsewhere(np.ones(2)))
    with pytest.raises(ek.TraceError, match="complex64"):
        double(Producer(np.ones(2, "complex64")))
