"""Rewrites of the tensor IR that every target shares. Each takes a `Program` and returns an equal one."""

import functools
from collections.abc import Callable
from dataclasses import replace

from einkern.ir import traverse
from einkern.ir.nodes import Node, Program

Pass = Callable[[Program], Program]


def rewritten(program: Program, rule: Callable[[Node, Node], Node | None]) -> Program:
    """As `traverse.rewrite`."""
    return replace(program, results=traverse.rewrite(program.results, rule))


def local_pass(rule: Callable[[Node], Node | None]) -> Pass:
    """A pass that shows `rule` each node, leaves first, and puts what it returns, if anything, in that node's place."""
    return functools.wraps(rule)(lambda program: rewritten(program, lambda node, _: rule(node)))
