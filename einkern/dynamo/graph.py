"""One of AOTAutograd's graphs, as a function."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from einkern.dynamo import nodes, sizes
from einkern.dynamo.counts import with_counts
from einkern.dynamo.fetching import Env, fetcher
from einkern.dynamo.nodes import name_of, value_of
from einkern.dynamo.options import Options
from einkern.dynamo.plan import CONTROL_FLOW, Plan, Setting
from einkern.interop.profiling import profiles_of


class Graph:
    """`kind` says what it is for. The inputs at the places `static` are parameters and buffers to freeze."""

    def __init__(self, module: GraphModule, kind: str, options: Options, static: Collection[int] = ()) -> None:
        *everything, output = with_counts(module.graph).nodes
        self._kind, self._inputs = kind, [node for node in everything if node.op == "placeholder"]
        self._constants = {node: _attribute(module, node, options) for node in everything if node.op == "get_attr"}
        calls = [node for node in everything if node.op == "call_function" and not nodes.is_guarded(node)]
        written = {node.all_input_nodes[0] for node in calls if nodes.mutates(node)}
        frozen = {self._inputs[at] for at in static if _is_fixed(self._inputs[at])} - written
        known: set[Any] = set()
        bindings = {node: found for node in everything if (found := sizes.bindings(value_of(node), known))}
        self._bindings = [(node, *pair) for node in self._inputs for pair in bindings.get(node, ())]

        setting = Setting(kind, options, frozen, bindings, sizes.ranges_of([*map(value_of, everything)]))
        self._plan = Plan(setting, calls, output.all_input_nodes, {})
        outputs = tree_leaves(output.args[0])
        self._fetch = fetcher(outputs, self._plan.lazy)
        # Autograd forbids a write to a view that a custom function made, where the model may have made none.
        results = enumerate(outputs) if kind == "forward" else ()
        self._detached = [at for at, node in results if isinstance(node, Node) and nodes.is_view(node)]

    def __call__(self, arguments: list[Any]) -> list[Any]:
        """It empties `arguments`, so that each is freed after its last use."""
        env: Env = dict(zip(self._inputs, arguments, strict=True))
        env.update(self._constants)
        arguments.clear()
        for node, symbol, find in self._bindings:
            env[symbol] = find(env[node])
        for profile in profiles_of(self._kind):
            profile.graphs[self._kind] += 1
        self._plan(env)
        results = list(self._fetch(env))
        for at in self._detached:
            results[at] = results[at].detach()
        return results


def _attribute(module: GraphModule, node: Node, options: Options) -> Any:
    """A constant tensor, or the body of a loop or a branch."""
    found = operator.attrgetter(str(node.target))(module)
    if isinstance(found, GraphModule) and all(name_of(user) in CONTROL_FLOW for user in node.users):
        graph = Graph(found, "inner", options)
        return lambda *arguments: tuple(graph(list(arguments)))
    return found


def _is_fixed(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor) and not sizes.expressions_in(value_of(node))
