"""Tensors share a place in the workspace only if they are never alive together."""

import numpy as np

import einkern as ek


def test_what_is_made_before_a_loop_outlives_its_last_reader_in_the_step():
    def body(xs):
        bias = xs.max(axis=0)

        def step(h, x):
            for addend in (bias, x, x):
                h = ek.cumsum(h + addend, 0) % 7  # an inner loop keeps the layers in separate kernels
            return h, h

        return ek.scan(step, xs[0], xs)[1]

    op, xs = ek.op(body), np.random.default_rng(0).integers(-9, 4, (5, 40)).astype(np.float32)
    np.testing.assert_array_equal(op(xs), op.reference(xs))
