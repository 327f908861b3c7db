"""`ek.debug_nans` on arrays that lie on a GPU."""

import numpy as np
import pytest

import einkern as ek


@pytest.mark.parametrize("in_place", [False, True])
def test_the_line_and_the_position(gpu, in_place):
    @ek.op
    def logs(x, shift):
        return ek.log(x.T - shift)

    x = ek.to_device(np.float32([[2, 0], [2, 2]]), "cuda")
    with (
        ek.debug_nans(),
        pytest.raises(FloatingPointError, match=r"log\(-1.0\), at position \[1, 0\]\n.*\n.*x.T - shift"),
    ):
        logs(x, 1.0, out=x if in_place else None)
