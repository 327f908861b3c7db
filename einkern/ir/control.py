"""The loops that passes build."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from einkern.ir import affine, build
from einkern.ir.dtypes import BOOL
from einkern.ir.nodes import (
    Axis,
    Expr,
    Extent,
    Load,
    LoopCounter,
    Scanned,
    Scatter,
    Size,
    State,
    Sweep,
    Tensor,
    While,
)


def unless(works: Expr, fast: Sequence[Tensor], slow: Callable[[Expr], Sequence[Tensor]]) -> list[Tensor]:
    """`fast`, or if that does not work, the tensors that `slow(true)` gives: a while loop of one step or none.

    Only what depends on that `true` lies in the loop, and so costs nothing where it is not needed.
    """
    flag, step = State(BOOL, ()), LoopCounter("retry", (0, 0))
    states = (*(State(tensor.dtype, tensor.shape) for tensor in fast), flag)
    initial = (*map(build.copy_of, fast), build.elementwise((), build.apply("not", works)))
    updated = (*map(build.copy_of, slow(Load(flag, (), False))), build.elementwise((), build.FALSE))
    return [Scanned(While(step, 1, states, initial, updated, ()), position) for position in range(len(fast))]


def retried(attempt: Callable[[Expr], tuple[Sequence[Tensor], Expr]]) -> list[Tensor]:
    """The tensors of `attempt(false)` if it says that they are sound, and else those of `attempt(true)`.

    Unlike the two ways of `unless`, both run the same code.
    """
    step = LoopCounter("retry", (0, 1))
    tensors, is_sound = attempt(build.apply("eq", step, affine.index(1)))
    states = (*(State(tensor.dtype, tensor.shape) for tensor in tensors), State(BOOL, ()))
    zeros = [build.zeros(tensor.shape, tensor.dtype) for tensor in tensors]
    initial = (*zeros, build.elementwise((), build.TRUE))
    updated = (*map(build.copy_of, tensors), build.elementwise((), build.apply("not", is_sound)))
    return [Scanned(While(step, 2, states, initial, updated, ()), position) for position in range(len(tensors))]


def sweep(steps: Axis, sizes: Mapping[Size, Expr], writes: Sequence[Scatter], chain: Extent) -> list[Tensor]:
    """What each of `writes` comes to if it starts from its initial value, and then runs at every one of `steps`.

    The value of each size is given in terms of that axis.
    """
    which, value = Axis("which", len(sizes)), affine.index(0)
    for position, given in enumerate(sizes.values()):
        value = build.where(build.apply("eq", which, affine.index(position)), given, value)
    table = build.elementwise((steps, which), value)
    states = [State(tensor.dtype, tensor.shape) for tensor in (table, *writes)]
    initial, updated = [table], [build.copy_of(states[0])]
    for write, state in zip(writes, states[1:], strict=True):
        initial.append(build.elementwise(write.axes, write.initial))
        updated.append(build.copy_of(write.rebuilt([build.load(state, write.axes), *write.children[1:]])))
    counter = LoopCounter(steps.name, steps.bounds)
    loop = Sweep(counter, steps.extent, tuple(states), tuple(initial), tuple(updated), (), tuple(sizes), chain)
    return [Scanned(loop, position) for position in range(1, len(states))]
