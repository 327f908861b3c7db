"""Checkpoints and forward mode on a GPU."""

import pytest
from gpu_checks import check, normal, with_gradients

import einkern as ek

pytestmark = pytest.mark.usefixtures("gpu")


@ek.checkpoint
def layer(x, w):
    return x + ek.tanh(x @ w) @ w.T


def test_checkpoints_in_a_row_and_in_a_scan():
    def network(x, ws):
        return ek.scan(lambda x, w: (layer(x, w), None), layer(x, ws[0]), ws)[0]

    check(*with_gradients(network, normal(5, 4, dtype="float64"), normal(3, 4, 6, dtype="float64") / 3))


def test_forward_mode_through_a_while_loop():
    def grown(x):
        return ek.while_loop(lambda y: y.max() < 9, lambda y: y * y + 1, ek.sort(x))

    check(lambda x, t: ek.jvp(grown, (x,), (t,)), *normal(2, 7, dtype="float64"))
