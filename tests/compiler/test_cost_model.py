"""What the cost model makes of an access."""

from einkern.compiler.cpu.cost_model import _period
from einkern.ir import affine
from einkern.ir.nodes import Axis, Symbol


def test_lanes_follow_a_pattern_only_if_it_is_known_when_compiling():
    row = Axis("row", 96)
    assert _period(affine.floordiv(row, 3), row, 16) == 48
    assert _period(affine.multiply(row, Symbol("N")), row, 16) == 0
