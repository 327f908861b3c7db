"""`x.view(dtype)` gives the bytes that NumPy's gives."""

import ml_dtypes
import numpy as np
import pytest
from oracles import assert_same, normal

import einkern as ek

TYPES = ["uint8", "int8", "int16", "int32", "int64", "float16", ml_dtypes.bfloat16, "float32", "float64"]
BYTES = np.random.default_rng(0).integers(0, 256, (3, 296), np.uint8)
BYTES[0, :16] = [1, 0x7C, 0x81, 0x7F, 1, 0, 0xF0, 0x7F, *[0] * 7, 0x80]  # signalling NaNs, and a negative zero


def assert_same_bytes(got, want):
    assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())


@pytest.mark.parametrize("dtype", TYPES)
def test_every_pair_of_types(run, dtype):
    results = run(lambda x: [x.view(other) for other in TYPES], BYTES.view(dtype))
    for other, got in zip(TYPES, results, strict=True):
        assert_same_bytes(got, BYTES.view(other))


def test_the_order_is_logical(run):
    x = normal(4, 6, dtype="float32")
    wide, narrow, rows = run(
        lambda x: (x.T.view("int64"), x[:, ::-2].view("uint8"), ek.vmap(lambda row: row.view("int16"), 1)(x)), x
    )
    assert_same(wide, x.T.copy().view("int64"))
    assert_same(narrow, x[:, ::-2].copy().view("uint8"))
    assert_same(rows, x.T.copy().view("int16"))


def test_a_value_is_first_rounded_to_its_type(run):
    x = normal(37, dtype="float16")
    assert_same(run(lambda x: (x * 3).view("int16"), x), (x * 3).view("int16"))


def test_constants_scalars_and_empty_axes(run):
    def views(x):
        return ek.ones(2).view("int32"), ek.arange(2).view("float64"), x[0].view("int64"), x[:1].view("int32")

    x = normal(3)
    wanted = np.ones(2, "float32").view("int32"), np.arange(2).view("float64"), x[0].view("int64"), x[:1].view("int32")
    for got, want in zip(run(views, x), wanted, strict=True):
        assert_same(got, want)
    empty = run(lambda x: (x.view("int64"), x.view("int8")), np.zeros((2, 0), "float32"))
    assert [part.shape for part in empty] == [(2, 0), (2, 0)]


def test_the_gradient_is_zero(run):
    x = normal(5)
    assert_same(run(ek.grad(lambda x: ek.sum(x * x.view("float64") + x.view("int64").view("float64"))), x), x)


def test_a_dynamic_last_axis():
    op = ek.op(lambda x: (x.view("uint8"), x.view("int64")), dynamic={"x": (0, 1)})
    for shape in [(3, 6), (5, 2), (2, 38)]:
        x = normal(*shape, dtype="float32")
        for got, want in zip(op(x), (x.view("uint8"), x.view("int64")), strict=True):
            assert_same(got, want)
    with pytest.raises(ek.ShapeError, match="multiple of 2"):
        op(normal(3, 5, dtype="float32"))


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        (lambda x: x.view(-1), ek.TraceError, "reshape"),
        (lambda x: x.view(3, 1), ek.TraceError, "reshape"),
        (lambda x: x.view(x.shape), ek.TraceError, "reshape"),
        (lambda x: x.view(bool), ek.TraceError, "bool"),
        (lambda x: (x > 0).view("uint8"), ek.TraceError, "bool"),
        (lambda x: ek.asarray(1.0).view("int32"), ek.TraceError, "no type of its own"),
        (lambda x: x.view("uint32"), ek.TraceError, "not supported"),
        (lambda x: x.view("float64"), ek.ShapeError, "multiple of 2"),
        (lambda x: x[0].view("int16"), ek.ShapeError, "no positional axis"),
    ],
)
def test_mistakes(interpret, body, kind, message):
    with pytest.raises(kind, match=rf"(?s){message}.*test_bits\.py:{body.__code__.co_firstlineno}"):
        interpret(body, np.ones(3, "float32"))
