"""A network with one hidden layer that stands in for a costly step of chemistry."""

import einkern as ek


@ek.op(dynamic={"u": (0,)})
def reaction(u, weights):
    """The change of each cell's concentration in one time step. It is 0 at 0 and 1, whatever has been learnt."""
    cell, unit = ek.indices("cell unit")
    hidden = ek.tanh(weights[0, unit] * u[cell] + weights[1, unit])
    return u * (1 - u) * ek.tensor((cell,), ek.sum(weights[2, unit] * hidden, over=unit))
