import itertools
import pickle

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from numpy.testing import assert_array_equal

import einkern as ek


def numbers(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


def channels_last(x):
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def read_only(x):
    x.flags.writeable = False
    return x


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def packed_field(x):
    records = np.zeros(x.shape, [("value", "f4"), ("tag", "u1")])
    records["value"] = x
    return records["value"]


VIEWS = {
    "transposed": numbers(19, 5).T,
    "reversed": numbers(5, 19)[::-1, ::-1],
    "odd strides": numbers(15, 57)[::3, ::3],
    "cropped": numbers(7, 30)[1:6, 2:21],
    "cropped and transposed": numbers(30, 7)[2:21, 1:6].T,
    "broadcast rows": np.broadcast_to(numbers(19), (5, 19)),
    "broadcast scalar": np.broadcast_to(np.float32(3), (5, 19)),
    "windows": sliding_window_view(numbers(23), 19),
    "read-only": read_only(numbers(5, 19)),
    "unaligned": unaligned(numbers(5, 19)),
    "big-endian": numbers(5, 19).astype(">f4"),
    "odd byte strides": packed_field(numbers(5, 19)),
    "unpickled": pickle.loads(pickle.dumps(numbers(5, 19))),
}


@ek.op
def doubled_and_summed(x):
    return x * 2, ek.sum(x, axis=1), ek.argmax(x)


def check(view):
    dense = np.array(view, "float32", order="C")
    for run in (doubled_and_summed, doubled_and_summed, doubled_and_summed.reference):
        doubled, sums, position = run(view)
        assert type(doubled) is np.ndarray and doubled.flags.forc and doubled.flags.writeable and doubled.flags.owndata
        assert_array_equal(doubled, dense * 2, strict=True)
        assert_array_equal(sums, dense.sum(axis=1))
        assert position == dense.argmax()


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_as_its_contiguous_copy(name):
    check(VIEWS[name])


def test_a_memory_map(tmp_path):
    numbers(5, 19).tofile(tmp_path / "data")
    check(np.memmap(tmp_path / "data", "float32", "r", shape=(5, 19)))


def test_views_with_gaps_share_a_kernel_whatever_their_strides():
    traces = []
    double = ek.op(lambda x: traces.append(x) or x * 2)
    for width in range(5, 300):
        view = numbers(3, width)[::-1, :4]
        assert_array_equal(double(view), view * 2)
    assert len(traces) == 1


def test_axes_of_size_zero_or_one_do_not_count():
    traces = []
    double = ek.op(lambda x: traces.append(x.shape) or x * 2)
    row = numbers(1, 6)
    for view in (row, numbers(6, 1).T, as_strided(row, strides=(-400, 4)), numbers(4, 6)[2:3]):
        assert_array_equal(double(view), view * 2)
    for view in (np.zeros((0, 6, 2), "float32"), numbers(2, 12, 4)[:, ::2].T[:0]):
        assert double(view).shape == (0, 6, 2)
    assert traces == [(1, 6), (0, 6, 2)]


def test_a_result_is_never_its_argument():
    x = numbers(4)
    first, second = ek.op(lambda x: (x, x))(x)
    assert_array_equal([first, second], [x, x])
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations((x, first, second), 2))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_an_elementwise_result_keeps_its_argument_s_order(order):
    x = numbers(2, 3, 4).transpose(order)
    result = ek.op(lambda bias, x: x + bias)(np.ones((1, 1, 1), "float32"), x)
    assert_array_equal(result, x + 1)
    assert result.strides == x.strides


@pytest.mark.parametrize("shape", [(2, 3, 4, 6), (1, 3, 4, 6), (2, 3, 1, 6)])
def test_channels_last_stays_channels_last(shape):
    taller = ek.op(lambda x: ek.concatenate([x, x], axis=2))
    x = channels_last(numbers(*shape))
    for view in (x, x[..., 1:-1]):
        result = taller(view)
        assert_array_equal(result, np.concatenate([view, view], axis=2))
        assert result.transpose(0, 2, 3, 1).flags.c_contiguous


def test_results_of_row_major_arguments_are_row_major():
    assert ek.op(lambda x: x.transpose(2, 0, 1))(numbers(2, 3, 4)).flags.c_contiguous
    assert ek.op(lambda a, b: a @ b)(numbers(2, 3), numbers(4, 3).T).flags.c_contiguous
