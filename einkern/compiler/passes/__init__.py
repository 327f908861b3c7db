"""Rewrites of the tensor IR that every target shares. Each takes a `Program` and returns an equal one."""

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from einkern.ir import traverse
from einkern.ir.nodes import Array, Axis, Expr, Load, Node, Program, Stage, State, Symbol
from einkern.ir.target import Target

Pass = Callable[[Program], Program]
N = TypeVar("N", bound=Node)
_walks: weakref.WeakKeyDictionary[Program, list[Node]] = weakref.WeakKeyDictionary()


class Distinct(Stage):
    """A stage that gets memory of its own, even if it could be inlined or another has the same definition."""

    unique = True

    @staticmethod
    def like(stage: Stage) -> "Distinct":
        return Distinct(stage.axes, stage.over, stage.combiner, stage.body, stage.precision)


class Ordered(Distinct):
    """One that lies in memory as its axes go, with the lanes of its vectors along the last."""


def stored(value: Expr, axes: Iterable[Axis]) -> Load:
    """`value`, as an element of a tensor of its own with those of `axes` that it depends on."""
    used = tuple(axis for axis in axes if axis in value.axes)
    return Load(Distinct(used, (), None, value), used, False)


def nodes_of(program: Program) -> list[Node]:
    """Leaves first. Most passes change nothing, so they share one walk."""
    if program not in _walks:
        _walks[program] = traverse.nodes(*program.results)
    return _walks[program]


def frozen_among(program: Program) -> set[Node]:
    """The nodes that are the same on every call."""
    found: set[Node] = set()
    for node in nodes_of(program):
        if (
            node.frozen
            if isinstance(node, Array)
            else not isinstance(node, Symbol | State) and found.issuperset(node.children)
        ):
            found.add(node)
    return found


def rewritten(program: Program, rule: Callable[[Node, Node], Node | None]) -> Program:
    """As `traverse.rewrite`."""
    results = traverse.rewrite(program.results, rule, order=nodes_of(program))
    return program if results == program.results else replace(program, results=results)


def local_pass(rule: Callable[[Node], Node | None]) -> Pass:
    """A pass that shows `rule` each node, leaves first, and puts what it returns, if anything, in that node's place."""
    return functools.wraps(rule)(lambda program: rewritten(program, lambda node, _: rule(node)))


def needs(kind: type[Node]) -> Callable[[Pass], Pass]:
    """For a pass that has nothing to do in a program without such a node."""
    return lambda run: functools.wraps(run)(
        lambda program: run(program) if any(isinstance(node, kind) for node in nodes_of(program)) else program
    )


def for_target(run: Callable[[Program, Target], Program], target: Target) -> Pass:
    return functools.wraps(run)(lambda program: run(program, target))


def pass_over(kind: type[N]) -> Callable[[Callable[[N], Node | None]], Pass]:
    """As `local_pass`, for a rule about one kind of node."""

    def make(rule: Callable[[N], Node | None]) -> Pass:
        return needs(kind)(
            local_pass(functools.wraps(rule)(lambda node: rule(node) if isinstance(node, kind) else None))
        )

    return make
