"""Nodes that say how to differentiate a part of a program. They last only as long as its trace."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from einkern.errors import TraceError
from einkern.ir.nodes import Axis, Extent, Node, Tensor
from einkern.ir.ranges import Range

_serials = itertools.count()


class NotDifferentiable(TraceError):
    """Raised without the user's line, which only the caller knows."""


@dataclass(eq=False, repr=False)
class Call(Node):
    """Gives `outputs`, whose cotangents go to `inputs` by `rule` alone. With no rule, it stops them."""

    rule: CustomRule | Checkpoint | _PassOn | None
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    def __post_init__(self) -> None:
        self.children = (*self.inputs, *self.outputs)

    @property
    def is_variable(self) -> bool:
        return isinstance(self.rule, _PassOn)

    @property
    def keeping(self) -> Keeping | None:
        """That of the checkpoint at whose edge this stands, if any."""
        return self.rule.keeping if isinstance(self.rule, Checkpoint | _PassOn) else None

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


def known_as(tensor: Tensor, value: Tensor, probe: Tensor) -> Tensor:
    """`tensor`, whose elements are read from `value`. `probe` gets the same cotangent as it does."""
    return Output(Call(_PassOn(), (tensor, probe), (value,)), 0)


def keepable(tensor: Tensor, keeping: Keeping) -> Tensor:
    """A variable at the edge of a checkpoint."""
    return Output(Call(_PassOn(keeping), (tensor,), (tensor,)), 0)


class CustomRule(ABC):
    """A user's gradient. None is zero, and the axes of `batch` lead every cotangent and tangent."""

    @abstractmethod
    def pull(
        self, call: Call, cotangents: Sequence[Tensor | None], batch: tuple[Axis, ...], spans: Sequence[Range]
    ) -> Sequence[Tensor | None]:
        """The cotangent of each input. `spans` are the ranges of ragged outputs."""

    @abstractmethod
    def push(self, call: Call, tangents: Sequence[Tensor | None], batch: tuple[Axis, ...]) -> Sequence[Tensor | None]:
        """The tangent of each output."""


@dataclass(eq=False)
class Keeping:
    """Whether a checkpoint has been differentiated. Only then are the tensors at its edge stored."""

    is_needed: bool = False


class Checkpoint:
    """The rule of a call whose gradient is that of a copy. Its outputs are its `results`, then their closure.

    It has no inputs, as the gradient of a scan would give each step its own copy of those.
    """

    results = 0

    def __init__(self, keeping: Keeping) -> None:
        self.keeping, self.serial = keeping, next(_serials)

    def is_after(self, call: Call) -> bool:
        """Whether `call` is a variable from outside. A copy of it would hide its uses from the gradient by it."""
        return isinstance(call.rule, _PassOn) and call.rule.serial < self.serial


class _PassOn:
    """The rule of a variable. Each has its own instance, which keeps it from being interned with another."""

    def __init__(self, keeping: Keeping | None = None) -> None:
        self.keeping, self.serial = keeping, next(_serials)
