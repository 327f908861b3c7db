"""An ATen graph as steps: segments that einkern compiles, and calls that are left to PyTorch.

Views and arithmetic on sizes belong to no step. Each segment that uses one traces it, and PyTorch works it out only
where a call or an output needs it. So a view stays a view, and none is copied from one segment to the next.
"""

import operator
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from einkern.dynamo import nodes as kinds, sizes
from einkern.dynamo.counts import with_counts
from einkern.dynamo.nodes import SIZE_QUERIES, name_of, value_of
from einkern.dynamo.options import Options
from einkern.dynamo.segment import Segment, Untraceable
from einkern.errors import BoundsError, DivisionError, TraceError
from einkern.ir import traverse

Env = dict[Any, Any]  # the value of each node that is live, and of each of sympy's symbols

WATCHERS: list[Any] = []  # see `profiling`


class ModelBoundsError(BoundsError, RuntimeError):
    """PyTorch raises an `IndexError` for some operators, and a `RuntimeError` for others."""


class ModelDivisionError(DivisionError, RuntimeError):
    """PyTorch raises a `RuntimeError`."""


class Graph:
    """`kind` says what it is for. The inputs at the places `static` are parameters and buffers to freeze."""

    def __init__(self, module: GraphModule, kind: str, options: Options, static: Collection[int] = ()) -> None:
        self.kind, self.options = kind, options
        everything = list(with_counts(module.graph).nodes)
        self._placeholders = [node for node in everything if node.op == "placeholder"]
        self._constants = {node: self._attribute(module, node) for node in everything if node.op == "get_attr"}
        self._results = everything[-1].args[0]
        calls = [n for n in everything if n.op == "call_function" and name_of(n) != "aten::_assert_tensor_metadata"]
        written = {node.all_input_nodes[0] for node in calls if kinds.mutates(node)}
        self.frozen = {
            node
            for at, node in enumerate(self._placeholders)
            if at in static and node not in written and _is_fixed(node)
        }
        known: set[Any] = set()
        self.bindings = {node: found for node in everything if (found := sizes.bindings(value_of(node), known))}
        self._bindings = [(node, *pair) for node in self._placeholders for pair in self.bindings.get(node, ())]
        fakes = (getattr(tensor, "fake_mode", None) for tensor in kinds.tensors_of(*everything))
        self.ranges = next((mode.shape_env.var_to_range for mode in fakes if mode and mode.shape_env), {})
        self._plan = Plan(self, calls, everything[-1].all_input_nodes, {})
        self._fetch = _fetcher(self._results, self._plan.lazy)
        # Autograd forbids a write to a view that a custom function made, and the model may not have made one.
        self._detached = [
            at
            for at, node in enumerate(self._results)
            if kind == "forward" and node in self._plan.lazy and kinds.is_view(node)
        ]

    def __call__(self, arguments: list[Any]) -> list[Any]:
        """It empties `arguments`, so that each is freed after its last use."""
        env: Env = dict(zip(self._placeholders, arguments, strict=True))
        env.update(self._constants)
        arguments.clear()
        for node, symbol, find in self._bindings:
            env[symbol] = find(env[node])
        for watcher in WATCHERS:
            watcher.entered(self)
        self._plan(env)
        results: list[Any] = list(self._fetch(env))
        for at in self._detached:
            results[at] = results[at].detach()
        return results

    def _attribute(self, module: GraphModule, node: Node) -> Any:
        """A constant tensor, or the body of a loop or a branch."""
        found = operator.attrgetter(str(node.target))(module)
        if isinstance(found, GraphModule) and all(name_of(user) in _CONTROL_FLOW for user in node.users):
            graph = Graph(found, "inference", self.options)
            return lambda *arguments: tuple(graph(list(arguments)))
        return found


class Plan:
    """Steps that compute `wanted` from `calls`. `obstacles` are those that only a trace has brought to light."""

    def __init__(self, graph: Graph, calls: Sequence[Node], wanted: Sequence[Node], obstacles: dict[Node, str]) -> None:
        self.graph = graph
        found = {node: kinds.obstacle(node) for node in calls if not (kinds.is_item(node) or kinds.is_formula(node))}
        found |= {node: found[node] or "its size depends on data" for node in found if node in graph.bindings}
        self._left = {node: why for node, why in (found | obstacles).items() if why}
        self._left |= {node: "" for node in calls if kinds.is_item(node) and node.args[0] in self._left}
        self.lazy = {
            node for node in calls if node not in self._left and (kinds.is_formula(node) or kinds.is_view(node))
        }
        _announce({node: why for node, why in self._left.items() if _falls_back(node)}, graph.options)

        groups = self._groups([node for node in calls if node not in self.lazy])
        live, self._steps = set(kinds.sources(wanted, self.lazy)), list[tuple[Callable[[Env], None], list[Node]]]()
        for group in reversed(groups):
            reads = self._reads(group)
            outputs = [node for node in group if node in live or kinds.mutates(node)]
            if group[0] in self._left or outputs:
                step = (
                    _Call(self, group[0], self._left[group[0]])
                    if group[0] in self._left
                    else _Kernels(self, group, outputs)
                )
                self._steps.insert(0, (step, [node for node in reads if node not in live and node not in group]))
                live.update(reads)

    def __call__(self, env: Env) -> None:
        for step, dead in self._steps:
            step(env)
            for node in dead if step is not self._steps[-1][0] else ():
                del env[node]

    def _reads(self, group: Sequence[Node]) -> list[Node]:
        return kinds.sources([arg for node in group for arg in node.all_input_nodes], self.lazy)

    def _groups(self, calls: Sequence[Node]) -> list[list[Node]]:
        """Each device has one segment open. It closes when something outside needs it, or writes to an input."""
        done: list[list[Node]] = []
        open_on: dict[torch.device | None, list[Node]] = {}
        homes: dict[Node, list[Node]] = {}
        for node in calls:
            if kinds.is_item(node) and node not in self._left:
                homes[node] = homes[node.all_input_nodes[0]]
                homes[node].append(node)
                continue
            device = None if node in self._left else kinds.device_of(node)
            needed = [homes.get(source) for source in self._reads([node])]
            for other, group in list(open_on.items()):
                if other != device and (kinds.mutates(node) or any(group is home for home in needed)):
                    done.append(open_on.pop(other))
            if device is None:
                done.append([node])
            else:
                homes[node] = open_on.setdefault(device, [])
                homes[node].append(node)
        return [*done, *open_on.values()]


class _Kernels:
    """A segment, or once that has failed to trace, a plan that goes round the nodes at fault."""

    def __init__(self, plan: Plan, group: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._graph, self._instead = plan.graph, None

        def views(node: Node) -> list[Node]:
            return [arg for arg in node.all_input_nodes if arg in plan.lazy and kinds.is_view(arg)]

        self._formulas = [node for node in plan.lazy if kinds.is_formula(node)]
        nodes = sorted(traverse.postorder(group, views))
        self.segment = Segment(f"{plan.graph.kind}_graph", nodes, outputs, plan.graph.frozen, plan.graph.ranges)
        self._arguments = (
            _fetcher(self.segment.inputs, plan.lazy),
            *map(_getter, (self.segment.frozen, self.segment.symbols)),
        )

    def __call__(self, env: Env) -> None:
        segment = self.segment
        if self._instead:
            return self._instead(env)
        arguments = [fetch(env) for fetch in self._arguments]
        try:
            for watcher in WATCHERS:
                watcher.compiled(self._graph, segment, *arguments)
            env.update(zip(segment.outputs, segment(*arguments), strict=True))
        except Untraceable as problem:
            calls, kept = (
                sorted([*segment.nodes, *self._formulas]),
                [*segment.outputs, *segment.inputs, *segment.frozen],
            )
            self._instead = Plan(self._graph, calls, kept, problem.args[0])
            self._instead(env)
        except BoundsError as problem:
            raise ModelBoundsError(*problem.args) from None
        except DivisionError as problem:
            raise ModelDivisionError(*problem.args) from None


class _Call:
    def __init__(self, plan: Plan, node: Node, obstacle: str) -> None:
        self._graph, self.node, self.bindings = plan.graph, node, plan.graph.bindings.get(node, ())
        self._obstacle = obstacle if _falls_back(node) else None
        self._target: Any = _CONTROL_FLOW.get(name_of(node), node.target)
        self._fetch = _fetcher(node.all_input_nodes, plan.lazy)

    def __call__(self, env: Env) -> None:
        node, start = self.node, time.perf_counter()
        given = dict(zip(node.all_input_nodes, self._fetch(env), strict=True)).__getitem__
        env[node] = value = self._target(*map_arg(node.args, given), **map_arg(node.kwargs, given))
        for symbol, find in self.bindings:
            env[symbol] = find(value)
        for watcher in WATCHERS if self._obstacle else ():
            watcher.fell_back(self._graph, node, self._obstacle, time.perf_counter() - start)


def _while_loop(holds: Any, step: Any, carried: Sequence[Any], others: Sequence[Any]) -> Any:
    while any(holds(*carried, *others)):
        carried = step(*carried, *others)
    return tuple(carried)


_CONTROL_FLOW = {
    "cond": lambda test, chosen, otherwise, operands: (chosen if test else otherwise)(*operands),
    "while_loop": _while_loop,
}


def _falls_back(node: Node) -> bool:
    return kinds.computes(node) and name_of(node) not in _CONTROL_FLOW


def _is_fixed(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor) and not sizes.expressions_in(value_of(node))


def _announce(obstacles: dict[Node, str], options: Options) -> None:
    firsts = {name_of(node): node for node in reversed(obstacles)}
    sites = {node: kinds.site_of(node) for node in sorted(firsts.values())}
    lines = [f"{name_of(node).replace('::', '.')}: {obstacles[node]}\n{site.quote()}" for node, site in sites.items()]
    if lines and not options.fallback:
        raise TraceError("\n".join(["these cannot be compiled, and the option `fallback` is False:", *lines]))
    if lines:
        text = "\n".join(["einkern leaves these to PyTorch, and compiles what is around them:", *lines])
        warnings.warn_explicit(text, RuntimeWarning, *next(iter(sites.values())))


def _getter(keys: Sequence[Any]) -> Callable[[Env], tuple[Any, ...]]:
    return operator.itemgetter(*keys) if len(keys) > 1 else lambda env: tuple([env[key] for key in keys])


def _fetcher(wanted: Sequence[Any], lazy: Collection[Node]) -> Callable[[Env], tuple[Any, ...]]:
    """From what is live to the values of `wanted`, where anything but a node stands for itself."""
    nodes = [node for node in wanted if isinstance(node, Node)]
    if len(nodes) == len(wanted) and not any(node in lazy for node in nodes):
        return _getter(wanted)

    def operands(node: Node) -> list[Node]:
        return [arg for arg in node.all_input_nodes if arg in lazy and name_of(node) not in SIZE_QUERIES]

    order = [(node, _evaluator(node)) for node in traverse.postorder([n for n in nodes if n in lazy], operands)]

    def fetch(env: Env) -> tuple[Any, ...]:
        for node, evaluate in order:
            env[node] = evaluate(env)
        values = tuple([env[node] if isinstance(node, Node) else node for node in wanted])
        for node, _ in order:
            del env[node]
        return values

    return fetch


def _evaluator(node: Node) -> Callable[[Env], Any]:
    target: Any = node.target
    if name_of(node) in SIZE_QUERIES:  # the tensor may never be stored
        expr, (tensor, *rest) = sizes.expression(value_of(node)), node.args
        return lambda env: target(env[tensor], *rest) if tensor in env else sizes.evaluate(expr, env)
    return lambda env: target(*map_arg(node.args, env.__getitem__), **map_arg(node.kwargs, env.__getitem__))
