"""Python's `//` and `%` on floats, from C's exact remainder. A zero divisor gives what it does in NumPy."""

from einkern.compiler.elementary.terms import Term, apply, where, with_sign_of


def mod(x: Term, y: Term) -> Term:
    remainder, overshoots = _truncated_remainder(x, y)
    return with_sign_of(abs(where(overshoots, remainder + y, remainder)), y)


def floordiv(x: Term, y: Term) -> Term:
    remainder, overshoots = _truncated_remainder(x, y)
    nearly_whole = (x - remainder) / y
    nearly_whole = where(overshoots, nearly_whole - 1, nearly_whole)
    below = apply("floor", nearly_whole)
    whole = where(nearly_whole - below > 0.5, below + 1, below)
    return where(y.equals(0), x / y, with_sign_of(abs(whole), x / y))


def _truncated_remainder(x: Term, y: Term) -> tuple[Term, Term]:
    """The remainder that has the sign of x, and whether its quotient is one above the floor."""
    size = apply("remainder", abs(x), abs(y))
    return with_sign_of(size, x), (size > 0) & ((x < 0) ^ (y < 0))
