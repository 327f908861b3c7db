"""Finds the values of nodes while a graph runs. A lazy one, such as a view, is worked out where it is wanted."""

import operator
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from einkern.dynamo import sizes
from einkern.dynamo.nodes import SIZE_QUERIES, name_of, value_of
from einkern.ir import traverse

Env = dict[Any, Any]  # the value of each node that is live, and of each of sympy's symbols
Fetch = Callable[[Env], tuple[Any, ...]]


def sources(wanted: Iterable[Node], lazy: Container[Node]) -> list[Node]:
    """What has to be live for them to be fetched."""
    return [node for node in _needed(wanted, lazy) if node not in lazy]


def getter(keys: Sequence[Any]) -> Fetch:
    return operator.itemgetter(*keys) if len(keys) > 1 else lambda env: tuple([env[key] for key in keys])


def fetcher(wanted: Sequence[Any], lazy: Container[Node]) -> Fetch:
    """Anything in `wanted` but a node stands for itself."""
    nodes = [node for node in wanted if isinstance(node, Node)]
    order = [(node, _evaluator(node)) for node in _needed(nodes, lazy) if node in lazy]
    if len(nodes) == len(wanted) and not order:
        return getter(wanted)

    def fetch(env: Env) -> tuple[Any, ...]:
        for node, evaluate in order:
            env[node] = evaluate(env)
        values = tuple([env[node] if isinstance(node, Node) else node for node in wanted])
        for node, _ in order:
            del env[node]
        return values

    return fetch


def _needed(wanted: Iterable[Node], lazy: Container[Node]) -> list[Node]:
    def operands(node: Node) -> list[Node]:
        return node.all_input_nodes if node in lazy and name_of(node) not in SIZE_QUERIES else []

    return traverse.postorder(wanted, operands)


def _evaluator(node: Node) -> Callable[[Env], Any]:
    target: Any = node.target
    if name_of(node) in SIZE_QUERIES:  # of a tensor that may never be stored
        expr, (tensor, *rest) = sizes.expression(value_of(node)), node.args
        return lambda env: target(env[tensor], *rest) if tensor in env else sizes.evaluate(expr, env)
    return lambda env: target(*map_arg(node.args, env.__getitem__), **map_arg(node.kwargs, env.__getitem__))
