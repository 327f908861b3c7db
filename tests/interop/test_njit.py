"""Ops called from `numba.njit` code."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import einkern as ek


@ek.op
def scale(x, gain, *, power=1):
    return x**power * gain


symmetrise = ek.op(lambda a: a + a.T)
take = ek.op(lambda x, at: x[at])
moments = ek.op(lambda pair, nothing: (ek.sum(pair[0], axis=0), [ek.sum(pair[0] * pair[1]), None]))
square = ek.op(lambda a: ek.tanh(a @ a))


def numbers(*shape, dtype="float32"):
    return np.arange(np.prod(shape), dtype=dtype).reshape(shape)


def python_calls_in(call):
    """The files of einkern's whose functions run."""
    files = set()
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    try:
        call()
    finally:
        sys.setprofile(None)
    return {file for file in files if file.startswith(os.path.dirname(ek.__file__))}


@numba.njit
def scaled(x, gain):
    return scale(x, gain, power=2)


@numba.njit
def scaled_into(x, y):
    return scale(x, 2, out=y)


def test_shapes_and_strides_may_change_and_python_runs_once_for_each():
    unaligned = np.frombuffer(bytearray(49), "float32", offset=1).reshape(3, 4)
    unaligned[:] = numbers(3, 4)
    views = [numbers(3, 4), numbers(5, 2), numbers(4, 6)[::-1, ::2], numbers(4, 6)[1:, ::3], numbers(0, 4)]
    for x in views:
        assert python_calls_in(lambda: scaled(x, 0.5))  # noqa: B023
    for x in views:
        assert not python_calls_in(lambda: scaled(x, 0.25))  # noqa: B023
    for x in [*views, unaligned]:
        np.testing.assert_array_equal(scaled(x, 3.0), x * x * 3, strict=True)


def test_tuples_none_and_numpy_scalars():
    x = numbers(3, 4)
    sums, (total, nothing) = numba.njit(lambda x: moments((x, np.float32(2)), None))(x)
    assert (sums.tolist(), total.shape, total[()], nothing) == (x.sum(0).tolist(), (), 2 * x.sum(), None)


def test_out_in_place_stays_native_and_an_overlap_is_copied():
    x = numbers(6)
    assert scaled_into(x, x).tolist() == [0, 2, 4, 6, 8, 10]
    assert not python_calls_in(lambda: scaled_into(x, x))
    x = numbers(100)
    scaled_into(x[:-1], x[1:])
    assert x[1:].tolist() == (2 * numbers(99)).tolist()
    assert numba.njit(lambda a: symmetrise(a, out=a))(numbers(2, 2) + 1).tolist() == [[2, 5], [5, 8]]


def test_errors_at_run_time_are_the_usual_ones():
    gather = numba.njit(lambda x, at: take(x, at))
    assert gather(numbers(4), np.array([3])).tolist() == [3]
    with pytest.raises(ek.BoundsError, match="subscript 4"):
        gather(numbers(4), np.array([4]))
    with pytest.raises(ek.ShapeError, match="where `out` has"):
        scaled_into(numbers(3), numbers(4))


def test_the_types_of_results_come_from_an_earlier_compile_if_no_made_up_size_fits():
    fold = ek.op(lambda x: x.reshape(5, 7))
    with pytest.raises(TypingError, match="first call or compile the op"):
        numba.njit(lambda x: fold(x))(numbers(35))
    fold.compile(ek.spec(35, "float32"))
    assert numba.njit(lambda x: fold(x))(numbers(35)).shape == (5, 7)


def test_a_rank_that_depends_on_the_shape_is_refused():
    squeeze = ek.op(lambda x: ek.squeeze(x))
    with pytest.raises(ek.TraceError, match="other dtypes or ranks"):
        numba.njit(lambda x: squeeze(x))(numbers(1, 3))


def test_a_constant_must_be_a_literal():
    with pytest.raises(TypingError, match="must be a literal"):
        numba.njit(lambda x, power: scale(x, 1.0, power=power))(numbers(3), 2.5)


def test_parallel_kernels_from_threads_without_the_gil():
    x = np.random.default_rng(0).standard_normal((128, 128), dtype="float32")
    call = numba.njit(lambda a: square(a), nogil=True)
    with ThreadPoolExecutor(3) as threads:
        assert all((y == square(x)).all() for y in threads.map(call, [x] * 30))


def test_a_float_stays_a_float64_where_that_is_the_default():
    shift = ek.op(lambda t: t + 0.1, default_dtype="float64")
    assert numba.njit(lambda t: shift(t))(288.123456789) == 288.123456789 + 0.1


def test_compiled_callers_see_a_retrace():
    w = np.ones(1)
    scale = ek.op(lambda x: x * w)
    caller = numba.njit(lambda x: scale(x))
    assert caller(np.ones(1))[0] == 1
    w[:] = 2
    scale.retrace()
    assert caller(np.ones(1))[0] == 2
