import collections
import functools
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import einkern as ek

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", ml_dtypes.bfloat16, "float32", "float64"]


def numbers(*shape, dtype="float32"):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_goes_in_and_comes_out(dtype):
    x = (numbers(3, 7) % 5).astype(dtype)
    mirror = ek.op(lambda x: x[:, ::-1])
    for result in (mirror(x), mirror(x), mirror.reference(x), mirror(x, out=np.empty_like(x))):
        assert_array_equal(result, x[:, ::-1], strict=True)


def test_dtypes_of_one_size_are_told_apart():
    double = ek.op(lambda x: x + x)
    for dtype in ["float16", ml_dtypes.bfloat16, "int16", ">i2", "float16"]:
        assert_array_equal(double(numbers(8, dtype=dtype)).astype("float32"), 2 * numbers(8))


def test_nested_arguments_and_results():
    Pair = collections.namedtuple("Pair", "low high")

    @ek.op
    def nested(tree, nothing, pair):
        return {"sum": [tree["a"] + tree["b"][0], nothing], "pair": Pair(pair.high, tree["b"][1] * pair.low)}

    a, b = numbers(4), numbers(4) + 10
    for run in (nested, nested, nested.reference):
        result = run({"a": a, "b": (b, 3.0)}, None, Pair(b, a))
        assert list(result) == ["sum", "pair"] and result["sum"][1] is None
        assert_array_equal(result["sum"][0], a + b)
        assert_array_equal(result["pair"].low, a)
        assert_array_equal(result["pair"].high, 3 * b)


def test_dicts_in_another_order_are_not_confused():
    difference = ek.op(lambda tree: tree["a"] - tree["b"])
    a, b = numbers(4), numbers(4) ** 2
    assert_array_equal(difference({"a": a, "b": b}), a - b)
    assert_array_equal(difference({"b": b, "a": a}), a - b)


def test_none_between_arrays():
    affine = ek.op(lambda x, gain, bias: (x if gain is None else x * gain) + (0 if bias is None else bias))
    x, y = numbers(4), numbers(4) + 3
    for _ in range(2):
        assert_array_equal(affine(x, None, y), x + y)
        assert_array_equal(affine(x, y, None), x * y)


def test_no_arguments_and_no_results():
    count, nothing = ek.op(lambda: ek.arange(3)), ek.op(lambda x: None)
    for _ in range(2):
        assert_array_equal(count(), np.arange(3))
        assert nothing(numbers(3)) is None


def test_python_numbers_are_run_time_scalars():
    traces = []

    @ek.op
    def step(x, rate, count, flag):
        traces.append(rate)
        return ek.where(flag, x * rate, x + count)

    x = numbers(5)
    assert_array_equal(step(x, 0.5, 3, True), x * 0.5, strict=True)
    before = ek.cache_info()
    assert_array_equal(step(x, 0.25, 3, True), x * 0.25)
    assert_array_equal(step(x, 0.25, -7, False), x - 7)
    assert_array_equal(step(x, flag=True, count=0, rate=4.0), x * 4)
    assert len(traces) == 1 and ek.cache_info() == before


def test_python_numbers_keep_every_bit():
    add = ek.op(lambda x, number: x + number)
    for number in (2**63 - 1, -(2**63), 2**53 + 1):
        assert add(np.zeros((), "int64"), number) == number
    assert add(np.zeros((), "float64"), 0.1) == 0.1
    with pytest.raises(ek.TraceError, match="int64"):
        add(np.zeros((), "int64"), 2**63)


def test_numpy_scalars_are_arrays_and_not_weak():
    scale = ek.op(lambda x, factor: x * factor)
    assert scale(numbers(3), 2.0).dtype == np.float32
    assert scale(numbers(3), np.float64(2)).dtype == np.float64
    assert_array_equal(scale(np.float32(3), np.int8(2)), np.array(6, "float32"), strict=True)


def test_every_kind_of_parameter():
    @ek.op(static=("power", "sign"))
    def mixed(power, /, x, shift=1, *rest, scale=2, **extra):
        return extra.get("sign", 1) * (x**power + shift + sum(rest)) * scale + extra.get("bias", 0)

    x = numbers(4)
    assert_array_equal(mixed(2, x), (x**2 + 1) * 2)
    assert_array_equal(mixed(1, x), (x + 1) * 2)
    assert_array_equal(mixed(2, x, 5, x, 1.0, scale=3, sign=-1, bias=x), -(x**2 + 6 + x) * 3 + x)


def test_partials_methods_and_ops_of_ops():
    class Layer:
        gain = 3

        @ek.op(static="self")
        def forward(self, x):
            return x * self.gain

    x = numbers(4)
    assert_array_equal(Layer().forward(x), 3 * x)
    assert_array_equal(ek.op(functools.partial(lambda x, y: x + y, y=x))(x), 2 * x)
    assert_array_equal(ek.op(ek.op(lambda x, *, k: x * k))(x, k=5), 5 * x)


def test_a_captured_array_is_copied_when_traced():
    def frozen(weights):
        return ek.op(lambda x: x * (ek.asarray(weights) + 1))

    x, weights = numbers(6), numbers(6)
    first = frozen(weights)
    assert_array_equal(first(x), x * (x + 1))
    weights += 100
    assert_array_equal(first(x), x * (x + 1))
    assert_array_equal(first(x, out=np.empty(12, "float32")[::2]), x * (x + 1))
    compiles = ek.cache_info().compiles
    assert_array_equal(frozen(weights)(x), x * (x + 101))
    assert ek.cache_info().compiles == compiles


def test_an_op_inside_an_op_is_inlined():
    inner, x = ek.op(lambda x, *, k=2: x * k), numbers(4)
    inner(x)

    @ek.op
    def outer(y):
        (i,) = ek.indices(1)
        return ek.tensor((i,), inner(x)[i] + inner(y, k=3)[i])

    assert_array_equal(outer(x), 5 * x)
    assert len(outer.compile(x).kernels) == 1


def test_run_time_checks_raise_on_every_path():
    @ek.op
    def pick(x, labels):
        (n,) = ek.indices(1)
        return ek.tensor((n,), x[labels[n]])

    x = numbers(4)
    for run in (pick, pick, pick.reference, functools.partial(pick, out=np.empty(2, "float32"))):
        assert_array_equal(run(x, np.array([3, 0])), [3, 0])
        with pytest.raises(ek.BoundsError):
            run(x, np.array([3, 4]))


def test_calls_leak_no_references():
    add, x, number = ek.op(lambda x, y, z: (x + y, x)), numbers(8), 1.5
    add(x, number, None)
    watched = (x, x.dtype, number)
    before = list(map(sys.getrefcount, watched))
    for _ in range(100):
        add(x, number, None)
    assert list(map(sys.getrefcount, watched)) == before
    assert sys.getrefcount(add(x, number, None)[0]) == sys.getrefcount((np.empty(8), None)[0])


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("text", "static="),
        (1j, "not complex"),
        (np.zeros(2, "complex64"), "complex64 is not supported"),
        (np.zeros(2, "uint32"), "uint32 is not supported"),
        (np.array([None]), "object is not supported"),
        (np.ma.masked_array([1.0, 2.0], [True, False]), "mask"),
        (torch.zeros(2).to_sparse(), "not sparse"),
        (ek.spec(2, "float32"), "op.compile"),
    ],
)
def test_arguments_that_are_refused(argument, message):
    with pytest.raises(ek.TraceError, match=message):
        ek.op(lambda x: x)(argument)


def test_a_value_that_escaped_its_op():
    escaped = []
    identity = ek.op(lambda x: escaped.append(x) or x)
    identity.reference(numbers(2))
    with pytest.raises(ek.TraceError, match="escaped"):
        identity(escaped[0])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ek.op(lambda x, out: x), "reserved"),
        (lambda: ek.op(static=("axes",))(lambda x, axis: x), "axes"),
        (lambda: ek.op(lambda x: x, dynamic={"y": (0,)}), "dynamic= names"),
        (lambda: ek.op(lambda x: x, dynamic="x"), "dynamic= gives axes by parameter"),
        (lambda: ek.op(("axis",)), "takes a function"),
        (lambda: ek.op(lambda x, y: x)(1.0), "missing a required argument: 'y'"),
        (lambda: ek.spec((2,), "float33"), "float33"),
    ],
)
def test_mistakes_in_declaring_and_calling(mistake, message):
    with pytest.raises(ek.TraceError, match=message):
        mistake()


@pytest.mark.parametrize("rows", [1 << 22, 1 << 40])
def test_a_result_that_cannot_be_allocated(rows):
    huge = ek.op(lambda x: (x + 1, ek.zeros((rows, 1 << 23)) + x))
    with pytest.raises(MemoryError):
        huge(np.float32(1))


def test_compile_takes_an_input_named_target():
    compiled = ek.nn.mse_loss.compile(input=ek.spec(3), target=ek.spec(3))
    assert repr(compiled) == "<mse_loss(input=float32[3], target=float32[3]), compiled for cpu>"
