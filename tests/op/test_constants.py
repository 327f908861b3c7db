import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einkern as ek


@dataclasses.dataclass
class Options:
    gain: float


def test_equal_numbers_of_different_types_get_their_own_kernels():
    scale, x = ek.op(lambda x, *, gain: x * gain), np.array([True, False])
    for _ in range(2):
        assert [scale(x, gain=gain).dtype.name for gain in (1, 1.0, True)] == ["int64", "float32", "bool"]


def test_the_sign_of_zero_is_kept():
    scale, x = ek.op(lambda x, gain: x * gain, static=("gain",)), np.ones(2, "float32")
    for _ in range(2):
        assert not np.signbit(scale(x, 0.0)).any() and not np.signbit(scale(x, gain=0.0)).any()
        assert np.signbit(scale(x, -0.0)).all() and np.signbit(scale(x, gain=-0.0)).all()


def test_each_distinct_constant_is_traced_once():
    def constants():
        plain = [1, 1.0, True, 0.0, -0.0, float("nan"), None, "1", np.float32(1), np.int64(1), np.float32, abs]
        nested = [(1,), (1.0,), [1], {1}, {True}, {"a": 0.0}, {"a": -0.0}, slice(1), slice(1.0), ((1,), 2), ((1, 2),)]
        return [*plain, *nested, Options(1), Options(1.0)]

    seen = []
    probe = ek.op(lambda x, *, option: seen.append(option) or x)
    for constant in constants() + constants():
        probe(np.ones(2), option=constant)
    assert repr(seen) == repr(constants())


def test_passing_a_default_changes_nothing():
    seen = []
    probe = ek.op(lambda x, *, a=4, b=5: seen.append((a, b)) or x)
    for constants in ({}, {"a": 4}, {"b": 5, "a": 4}, {"a": 5}, {"b": 4}, {"a": 5, "b": 4}, {"b": 4, "a": 5}):
        probe(np.ones(2), **constants)
    assert seen == [(4, 5), (5, 5), (4, 4), (5, 4)]


def test_a_constant_that_is_changed_in_place():
    scale, gains, x = ek.op(lambda x, *, gains: x * sum(gains)), [1.0], np.ones(2)
    assert_array_equal(scale(x, gains=gains), x)
    gains.append(2.0)
    assert_array_equal(scale(x, gains=gains), 3 * x)


@pytest.mark.parametrize("constant", [np.ones(2), [np.ones(2)], bytearray(2)])
def test_a_constant_that_could_change_unnoticed_is_refused(constant):
    shift = ek.op(lambda x, *, bias: x + bias)
    shift(np.ones(2), bias=1.0)
    with pytest.raises(ek.TraceError, match="`bias` is a compile-time constant"):
        shift(np.ones(2), bias=constant)
