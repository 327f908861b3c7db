"""Nodes that say how to differentiate a part of a program. They last only as long as its trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from einkern.errors import TraceError
from einkern.ir.nodes import Axis, Extent, Node, Tensor
from einkern.ir.ranges import Range

# (call, the cotangent of each output, batch, ranges) -> the cotangent of each input. None is zero. The axes of `batch`
# lead every cotangent, and `ranges` are those of ragged outputs.
Rule: TypeAlias = Callable[
    ["Call", Sequence[Tensor | None], tuple[Axis, ...], Sequence[Range]], Sequence[Tensor | None]
]


class NotDifferentiable(TraceError):
    """Raised without the user's line, which only the caller knows."""


@dataclass(eq=False, repr=False)
class Call(Node):
    """Gives `outputs`, whose cotangents go to `inputs` by `rule` alone. With no inputs, it stops them."""

    rule: Rule | None
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    def __post_init__(self) -> None:
        self.children = (*self.inputs, *self.outputs)

    @property
    def is_variable(self) -> bool:
        return isinstance(self.rule, _PassOn)

    def rebuilt(self, children: Sequence[Any]) -> Node:
        count = len(self.inputs)
        return Call(self.rule, tuple(children[:count]), tuple(children[count:]))


@dataclass(eq=False, repr=False)
class Output(Tensor):
    call: Call
    position: int

    def __post_init__(self) -> None:
        self.dtype, self.children = self.call.outputs[self.position].dtype, (self.call,)

    @property
    def shape(self) -> tuple[Extent, ...]:  # type: ignore[override]
        return self.call.outputs[self.position].shape

    def rebuilt(self, children: Sequence[Any]) -> Node:
        return Output(children[0], self.position)


def constant(tensor: Tensor) -> Tensor:
    """The same elements, with no gradient."""
    return Output(Call(None, (), (tensor,)), 0)


def variable(tensor: Tensor) -> Tensor:
    """The same elements and gradient in a tensor unlike any other, so that its uses can be told apart."""
    return Output(Call(_PassOn(), (tensor,), (tensor,)), 0)


class _PassOn:
    """The rule of a variable. Each has its own instance, which keeps it from being interned with another."""

    def __call__(self, call: Call, cotangents: Sequence[Tensor | None], *_: object) -> Sequence[Tensor | None]:
        return cotangents
