"""The message of `debug_nans`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from einkern.ir import affine, traverse
from einkern.ir.arithmetic import Data
from einkern.ir.blame import Culprit, blame
from einkern.ir.nodes import Apply, Array, Axis, Const, Expr, Node, Scan, Scatter, Stage, Tensor, in_order
from einkern.ir.provenance import Origin, Origins, first
from einkern.jit.flat_op import FlatOp
from einkern.jit.origins import STALE, origins_in
from einkern.jit.variant import Variant
from einkern.language.sites import Site, reporting_bugs

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_REDUCTIONS = {"add": "sum", "mul": "product", "maximum": "max", "minimum": "min", "set": "write"}
_MOST_TRIES = 3  # results in which the interpreter looks for the NaN that compiled code gave


@reporting_bugs()
def report(flat: FlatOp, variant: Variant, arguments: Sequence[Data], outputs: Sequence[Data], call: Site) -> str:
    """For `outputs`, of which one has a NaN. `call` stands for lines that are not the user's."""
    origins, names = origins_in(variant), dict(_paths(variant.assemble(range(len(outputs))), "result"))
    arrays, culprit = dict(enumerate([*arguments, *variant.frozen])), None
    for at in [at for at, output in enumerate(outputs) if (output != output).any()][:_MOST_TRIES]:
        position = tuple(map(int, np.unravel_index(np.argmax(outputs[at] != outputs[at]), outputs[at].shape)))
        if culprit := blame(variant.tensors[at], position, arrays, variant.sizes):
            break
    trail = culprit.trail if culprit else [variant.tensors[at]]
    origin = _origin(trail, origins or {}, variant.tensors[at])
    if not culprit:
        cause = "`op.reference` has none there, so it comes of rounding, or of the order of a sum that overflows"
    else:
        cause = f"it {_story(culprit, origin, origins or {}, flat, len(arguments))}"
    lines = [f"{variant.name} gave a NaN in {_element(names[at], position)}: {cause}"]
    lines.append((Site(*origin.line) if origin.line else call).quote())
    if origin.rule:
        lines += ["  by its gradient rule", Site(*origin.rule).quote()]
    if culprit and (source := culprit.infinity):
        before = _origin(source.trail, origins or {}, variant.tensors[at])
        where = ", on line {1} of {0}".format(*before.line) if before.line and _computes(source.trail[-1]) else ""
        lines.append(f"  the infinity {_story(source, before, origins or {}, flat, len(arguments))}{where}")
    return "\n".join(lines if origins is not None else [*lines, f"  ({STALE})"])


def _origin(trail: Sequence[Node], origins: Origins, result: Tensor) -> Origin:
    """Of the operation that made the NaN, or that first took it from an array."""
    if isinstance(end := trail[-1], Array) or (isinstance(end, Const) and not first(origins, end).line):
        readers = [n for n, node in enumerate(trail) if _computes(node)]
        trail = trail[: readers[-1] + 1] if readers else trail[:-1]
    node, options = trail[-1], origins.get(trail[-1], (Origin(),))
    if len(options) == 1 or len(trail) == 1:
        return options[0]
    # Several lines make this very value. A line that uses it up, as in a `where`, is not the one that passed it on.
    own = {origin.line for origin in origins.get(trail[-2], ())}
    spent = {first(origins, user).line for user in traverse.nodes(result) if node in user.children}
    return min(options, key=lambda origin: (origin.line not in own, origin.line in spent))


def _computes(node: Node) -> bool:
    if isinstance(node, Stage | Scatter):
        return node.combiner is not None
    return isinstance(node, Apply) and node.op != "cast"


def _story(culprit: Culprit, origin: Origin, origins: Origins, flat: FlatOp, arguments: int) -> str:
    if isinstance(array := culprit.trail[-1], Array):
        return _arrival(flat, array, culprit.position, arguments)
    return _making(culprit, origin, origins)


def _arrival(flat: FlatOp, array: Array, position: Sequence[int], count: int) -> str:
    if array.slot >= count:
        return f"came in with an array that the op captures, at {list(position)}"
    while flat.parent:
        flat = flat.parent
    own = len(flat.dynamic)  # which has an entry for each leaf
    if array.slot >= own:
        return f"came in with the gradient of a result, at {_element('cotangent', position)}"
    parts = [(name, part) for name, part in flat.show(range(own)).items() if name in dict(flat.dynamic)]
    name = dict(path for name, part in parts for path in _paths(part, name))[array.slot]
    return f"came in with the argument {name}" + (f", at {_element(name, position)}" if position else "")


def _making(culprit: Culprit, origin: Origin, origins: Origins) -> str:
    node, operands = culprit.trail[-1], list(map(str, culprit.operands))
    axes = node.axes if isinstance(node, Expr) and node.axes else frozenset(culprit.point)
    if isinstance(node, Apply):
        is_infix = node.op in _SIGNS
        what = f" {_SIGNS[node.op]} ".join(operands) if is_infix else f"{_name(node)}({', '.join(operands)})"
    else:
        terms = f"terms that include {' and '.join(operands)}" if operands else "no terms"
        what = f"the constant {node.value}" if isinstance(node, Const) else f"a {_name(node)} of {terms}"
    text = f"was made by {what}"
    if forward := origin.derivative_of:
        text += f" in the gradient of {name}" if (name := _name(forward)) else " in the gradient"
    places = [*_steps(culprit, origins), *_indices(culprit, axes, origins)]
    return text + (f", at {', '.join(places)}" if places else "")


def _name(node: Node) -> str:
    if isinstance(node, Apply):
        return f"`{_SIGNS[node.op]}`" if node.op in _SIGNS else str(node.op)
    return _REDUCTIONS.get(node.combiner or "", "") if isinstance(node, Stage | Scatter) else ""


def _steps(culprit: Culprit, origins: Origins) -> Iterator[str]:
    """Counted as the user's loops run. A gradient runs them backwards, or takes all of their steps as an axis."""
    for axis, at in culprit.point.items():
        if _is_time(axis, origins):
            yield f"step {at}"
    for scan, (step, length) in culprit.steps.items():
        from_end = affine.subtract(affine.add(scan.length, -1), scan.step)
        is_backward = first(origins, scan).is_gradient and from_end in traverse.nodes(scan)
        yield f"step {length - 1 - step if is_backward else step}"


def _is_time(axis: Axis, origins: Origins) -> bool:
    loop = first(origins, axis).derivative_of
    return isinstance(loop, Scan) and str(axis.extent) == str(loop.length)


def _indices(culprit: Culprit, axes: frozenset[Axis], origins: Origins) -> Iterator[str]:
    """The named ones, then the position along the others, with `:` where the value is broadcast or reduced."""
    point, unnamed = culprit.point, []
    for axis in in_order(axes):
        if first(origins, axis).is_gradient and not first(origins, axis).rule:
            unnamed += [] if axis.position or _is_time(axis, origins) else [str(point[axis])]
        elif not axis.position:
            yield f"{axis.name}={point[axis]}"
    known = {axis.position: axis for axis in point if axis.position and (axis in axes or axis.extent == 1)}
    reduced = [axis.position for axis in node.over] if isinstance(node := culprit.trail[-1], Stage) and known else []
    unnamed += [str(point[known[n]]) if n in known else ":" for n in range(min([0, *known, *reduced]), 0)]
    if unnamed:
        yield f"position [{', '.join(unnamed)}]"


def _paths(tree: Any, name: str) -> Iterator[tuple[int, str]]:
    """Each leaf, which is a number, and how to write it."""
    if isinstance(tree, dict | list | tuple):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _paths(part, f"{name}.{tree._fields[key]}" if hasattr(tree, "_fields") else f"{name}[{key!r}]")
    elif tree is not None:
        yield tree, name


def _element(name: str, position: Sequence[int]) -> str:
    return f"{name}{list(position)}" if position else name
