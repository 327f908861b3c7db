import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import einkern as ek
from einkern.jit import overlap

increment = ek.op(lambda x: x + 1)
both = ek.op(lambda x: (x + 1, {"double": x * 2}))


def numbers(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


@pytest.mark.parametrize(
    "select",
    [
        lambda whole: whole.reshape(-1)[:57].reshape(3, 19),
        lambda whole: whole.reshape(-1)[:57].reshape(19, 3).T,
        lambda whole: whole[2:5, 1:20],
        lambda whole: whole[8:2:-2, 37::-2],
        lambda whole: as_strided(whole, (3, 19), (8, 12)),
        lambda whole: whole.view(">f4")[:3, :19],
        lambda whole: whole.view("u1")[:3, 1:77].view("f4"),
    ],
    ids=["dense", "transposed", "cropped", "reversed", "interleaved", "big-endian", "unaligned"],
)
def test_any_strides_and_nothing_written_outside(select):
    x, whole, expected = numbers(3, 19), np.zeros((10, 40), "float32"), np.zeros((10, 40), "float32")
    out = select(whole)
    assert increment(x, out=out) is out
    select(expected)[...] = x + 1
    assert whole.tobytes() == expected.tobytes()


def test_nested_outputs_and_no_second_trace():
    traces = []
    probe, x = ek.op(lambda x: traces.append(x) or both(x)), numbers(6)
    probe(x)
    pairs = np.empty((6, 2), "float32")
    out = pairs[:, 0], {"double": pairs[:, 1]}
    assert probe(x, out=out) is out
    assert_array_equal(pairs.T, [x + 1, x * 2])
    assert len(traces) == 1


def test_a_dense_output_compiles_nothing_new():
    x = numbers(11)
    increment(x)
    before = ek.cache_info()
    assert_array_equal(increment(x, out=x), numbers(11) + 1)
    assert_array_equal(increment(x, out=None), numbers(11) + 2)
    assert ek.cache_info() == before


def test_an_output_that_is_read_elsewhere():
    x = np.array([[1, 2], [3, 4]], "float32")
    ek.op(lambda x: x + x.T)(x, out=x)
    assert_array_equal(x, [[2, 5], [5, 8]])


@pytest.mark.parametrize(
    ("source", "destination"),
    [
        (np.s_[:-1], np.s_[1:]),
        (np.s_[1:], np.s_[:-1]),
        (np.s_[:], np.s_[::-1]),
        (np.s_[:100], np.s_[::2]),
        (np.s_[::2], np.s_[1::2]),
        (np.s_[::2], np.s_[::2]),
        (np.s_[:100], np.s_[99:199]),
    ],
)
def test_inputs_are_read_first(source, destination):
    x, expected = numbers(200), numbers(200)
    increment(x[source], out=numbers(200)[destination])  # the same strides, without the overlap
    increment(x[source], out=x[destination])
    expected[destination] = expected[source] + 1
    assert_array_equal(x, expected)


def test_overlap_across_dtypes():
    x = np.arange(400, dtype="int16")
    ek.op(lambda x: x.astype("int32"))(x[:200], out=x.view("int32"))
    assert_array_equal(x.view("int32"), np.arange(200))


def test_outputs_that_swap_their_inputs():
    a, b = numbers(70), -numbers(70)
    ek.op(lambda a, b: (b, a))(a, b, out=(a, b))
    assert_array_equal([a, b], [-numbers(70), numbers(70)])


@pytest.mark.parametrize(("source", "destination"), [(np.s_[:], np.s_[:]), (np.s_[::2], np.s_[1::2])])
def test_no_copy_where_none_is_needed(source, destination):
    x = numbers(1 << 20)
    increment(x[source], out=x[destination])
    tracemalloc.start()
    try:
        increment(x[source], out=x[destination])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes // 16


def test_outputs_that_overlap_each_other_are_refused():
    x, whole = numbers(4), np.zeros(8, "float32")
    both(x, out=(whole[:4], {"double": whole[4:]}))
    for second in (whole[:4], whole[3:7]):
        with pytest.raises(ek.ShapeError, match="overlap each other"):
            both(x, out=(whole[:4], {"double": second}))


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros((3, 2), "float32"), ek.ShapeError, r"\(2, 3\) where `out` has \(3, 2\)"),
        (np.zeros((1, 2, 3), "float32"), ek.ShapeError, "shape"),
        (np.zeros((2, 3), "float64"), ek.TraceError, "float32 where `out` has float64"),
        ((np.zeros((2, 3), "float32"),), ek.ShapeError, "structure"),
        (np.frombuffer(bytes(24), "float32").reshape(2, 3), ek.ShapeError, "read-only"),
        (as_strided(np.zeros(3, "float32"), (2, 3), (0, 4)), ek.ShapeError, "overlaps itself"),
        (as_strided(np.zeros(5, "float32"), (2, 3), (8, 4)), ek.ShapeError, "overlaps itself"),
        (1.0, ek.TraceError, "number"),
    ],
)
def test_a_wrong_output_is_refused(out, error, message):
    increment(numbers(2, 3), out=numbers(2, 3))
    with pytest.raises(error, match=message):
        increment(numbers(2, 3), out=out)


def test_out_inside_an_op_is_refused():
    with pytest.raises(ek.TraceError, match="out="):
        ek.op(lambda x: increment(x, out=x))(numbers(2))


def test_views_of_one_array_are_compared_once_and_again_when_they_move(monkeypatch):
    op, cache, compared = ek.op(lambda past: [row[::-1] + 1 for row in past]), np.zeros((5, 4, 9)), []
    may_overlap = overlap.may_overlap
    monkeypatch.setattr(overlap, "may_overlap", lambda *pair: compared.append(1) or may_overlap(*pair))
    past, counts = list(cache[:, :, :4]), []
    for start in (4, 4, 2):  # the last overlaps the inputs, with the same shapes and strides
        cache[...] = np.arange(cache.size).reshape(cache.shape)
        want = cache[:, ::-1, :4] + 1
        op(past, out=list(cache[:, :, start : start + 4]))
        np.testing.assert_array_equal(cache[:, :, start : start + 4], want)
        counts.append(len(compared))
    assert 0 < counts[0] == counts[1] < counts[2]


def test_a_read_only_twin_of_an_earlier_output_is_refused():
    double, out = ek.op(lambda x: {"a": 2 * x, "b": 3 * x}), {"b": np.zeros(3), "a": np.zeros(3)}
    for _ in range(2):
        assert [part.tolist() for part in double(np.ones(3), out=out).values()] == [[3] * 3, [2] * 3]
    out["a"].flags.writeable = False
    with pytest.raises(ek.ShapeError, match="read-only"):
        double(np.ones(3), out=out)
