"""Passes that restate a reduction keep its value."""

import numpy as np
import pytest

import einkern as ek

PRODUCTS = {
    "a negated operand": lambda a, b, row, term: -a * b,
    "a negated product": lambda a, b, row, term: -(a * b),
    "two negations": lambda a, b, row, term: -a * term * -b,
    "a common factor": lambda a, b, row, term: a * -row * b,
    "a common divisor": lambda a, b, row, term: a * b / row,
    "a divisor that varies": lambda a, b, row, term: -(a / term) * b * row,
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_regrouped_sum_of_products(name):
    def body(a, b, row, term):
        i, j, k = ek.indices("i j k")
        return ek.tensor((i, j), ek.sum(PRODUCTS[name](a[i, k], b[k, j], row[i], term[k]), over=k))

    random = np.random.default_rng(0)
    a, b, row, term = (random.choice([-4.0, -1, 2, 8], shape) for shape in [(12, 20), (20, 16), 12, 20])
    wanted = PRODUCTS[name](a[:, :, None], b, row[:, None, None], term[:, None]).sum(axis=1)
    np.testing.assert_array_equal(ek.op(body)(a, b, row, term), wanted)


def test_a_short_last_chunk_adds_nothing_to_any_reduction():
    op = ek.op(lambda x: ((-x).max(), x.min(), x.prod(), x.sum()), dynamic={"x": (0,)})
    assert [int(result) for result in op(np.array([2.0, 3, 4]))] == [-2, 2, 24, 9]
