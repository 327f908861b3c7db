"""Rewrites of the tensor IR that every target shares. Each takes a `Program` and returns an equal one."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

from einkern.ir import traverse
from einkern.ir.nodes import Axis, Expr, Load, Node, Program, Stage

Pass = Callable[[Program], Program]


class Distinct(Stage):
    """A stage that gets memory of its own, even if it could be inlined or another has the same definition."""

    unique = True

    @staticmethod
    def like(stage: Stage) -> "Distinct":
        return Distinct(stage.axes, stage.over, stage.combiner, stage.body)


def stored(value: Expr, axes: Iterable[Axis]) -> Load:
    """`value`, as an element of a tensor of its own with those of `axes` that it depends on."""
    used = tuple(axis for axis in axes if axis in value.axes)
    return Load(Distinct(used, (), None, value), used, False)


def rewritten(program: Program, rule: Callable[[Node, Node], Node | None]) -> Program:
    """As `traverse.rewrite`."""
    return replace(program, results=traverse.rewrite(program.results, rule))


def local_pass(rule: Callable[[Node], Node | None]) -> Pass:
    """A pass that shows `rule` each node, leaves first, and puts what it returns, if anything, in that node's place."""
    return functools.wraps(rule)(lambda program: rewritten(program, lambda node, _: rule(node)))
