"""Control flow that passes build out of while loops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from einkern.ir import build
from einkern.ir.dtypes import BOOL
from einkern.ir.nodes import Expr, Extent, Load, LoopCounter, Scanned, Scatter, Size, Stage, State, Sweep, Tensor, While


def unless(works: Expr, fast: Sequence[Tensor], slow: Callable[[Expr], Sequence[Tensor]]) -> list[Tensor]:
    """`fast`, or if that does not work, the tensors that `slow(true)` gives: a while loop of one step or none.

    Only what depends on that `true` lies in the loop, and so costs nothing where it is not needed.
    """
    flag, step = State(BOOL, ()), LoopCounter("retry", (0, 0))
    states = (*(State(tensor.dtype, tensor.shape) for tensor in fast), flag)
    initial = (*map(build.copy_of, fast), build.elementwise((), build.apply("not", works)))
    updated = (*map(build.copy_of, slow(Load(flag, (), False))), build.elementwise((), build.FALSE))
    return [Scanned(While(step, 1, states, initial, updated, ()), position) for position in range(len(fast))]


def sweep(
    step: LoopCounter,
    length: Extent,
    sizes: Mapping[Size, tuple[Expr, Expr]],
    running: tuple[Expr, Expr],
    writes: Sequence[Scatter],
) -> list[Tensor]:
    """What each of `writes` comes to if it starts from its initial value, and then runs at every step.

    The sizes, and whether to go on, are each given for the first step and for the next.
    """
    scalars = [[build.elementwise((), value) for value in pair] for pair in (*sizes.values(), running)]
    pairs: list[tuple[State, Stage, Stage]] = [(State(first.dtype, ()), first, later) for first, later in scalars]
    for write in writes:
        state = State(write.dtype, write.shape)
        later = write.rebuilt([build.load(state, write.axes), *write.children[1:]])
        pairs.insert(-1, (state, build.elementwise(write.axes, write.initial), build.copy_of(later)))
    states, initial, updated = zip(*pairs, strict=True)
    loop = Sweep(step, length, states, initial, updated, (), tuple(sizes))
    return [Scanned(loop, position) for position in range(len(sizes), len(states) - 1)]
