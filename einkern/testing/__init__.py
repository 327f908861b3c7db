"""Checks an op's compiled code and its gradients, for use in any test suite."""

from einkern.testing.checker import Checker, check_op
from einkern.testing.comparison import Mismatch

__all__ = ["Checker", "Mismatch", "check_op"]
