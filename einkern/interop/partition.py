"""The forward/backward partition: an op and its gradient as two programs.

Both are cut from one trace. The forward half stores the reductions and scans that the gradient reads, unless they are
larger than all of the op's arguments and results together. All else is computed again, where it fuses. Of a
checkpoint it stores the tensors at the edge, whatever their size.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from einkern.interop.derived import Mask, linearised
from einkern.interop.losses import in_two_steps
from einkern.ir import build, formulas, ranges, scans, traverse
from einkern.ir.barriers import Kept
from einkern.ir.nodes import Array, Load, Node, Scanned, Scatter, Sort, Stage, Symbol, Tensor
from einkern.jit.fallback import signature_of, twins, types_of
from einkern.jit.flat_op import FlatOp
from einkern.jit.layout import Layout, Layouts, result_layout
from einkern.jit.variant import Variant, parameters_for
from einkern.language import tracing, tree
from einkern.language.checks import Check
from einkern.language.operands import whole
from einkern.language.sites import reporting_bugs
from einkern.runtime import prebuilt

_LANES = 16  # of the widest vectors


class Partition(NamedTuple):
    """`forward` takes the leaves and returns the results' leaves, then what it stores.

    `backward` takes the `saved` ones of the leaves and those outputs, then a cotangent for each float result. It
    returns the wanted gradients. No gradient of any order reads a leaf that is not saved.
    """

    forward: Variant
    backward: Variant
    saved: tuple[int, ...]  # numbers come before arrays
    structure: Hashable  # of the op's results
    is_float: Mask  # for each of them


def partition(flat: FlatOp, layouts: Layouts, wanted: Mask) -> Partition:
    if (general := flat.general(layouts)) is None:
        return _cut(flat, layouts, wanted)
    variant, sizes = general
    pair: Partition = flat.derived(_cut, variant.arguments, wanted)
    if not (pair.forward.admits(sizes) and pair.backward.admits(sizes)):
        return _cut(flat, layouts, wanted)
    return pair._replace(forward=pair.forward.sized(sizes), backward=pair.backward.sized(sizes))


def built_gradients(flat: FlatOp, layouts: Layouts, wanted: Mask) -> Mask:
    """The fewest gradients that a built folder has together and that include the `wanted` ones, or else those."""
    signatures, general = prebuilt.signatures(), flat.general(layouts)
    place = f"{flat.name}.forward", types_of(general[0].arguments if general else layouts)
    masks = {tuple(built.wanted) for built in signatures if (built.name, built.takes) == place}
    for mask in sorted(masks, key=lambda mask: (sum(mask), mask)):
        if all(has or not needs for has, needs in zip(mask, wanted, strict=True)):
            backward = flat.derived(partition, layouts, mask).backward
            traces = (signature_of(each).trace for each in ([backward] if prebuilt.may_compile() else twins(backward)))
            if not {built.trace for built in signatures}.isdisjoint(traces):  # for any target: that is not known yet
                return mask
    return wanted


@reporting_bugs()
def _cut(flat: FlatOp, layouts: Layouts, wanted: Mask) -> Partition:
    joint = _Joint(flat, layouts, wanted)
    texts, reason = flat.texts(layouts), f"gradients wanted for {[at for at, want in enumerate(wanted) if want]}"
    outputs = [*joint.results, *(tensor for tensor in joint.stored if tensor not in joint.stand_ins)]
    forward = joint.variant(f"{flat.name}.forward", joint.inputs, layouts, outputs, joint.early, texts, reason)
    count = len(joint.results)
    forward.results = (*forward.results[:count], *map(_filling_vectors, forward.results[count:]))

    places = [at for at, array in enumerate(joint.inputs) if array in joint.reads]
    sources: dict[Tensor, int] = {joint.inputs[at]: at for at in sorted(places, key=lambda at: not layouts[at].weak)}
    for tensor in joint.stored:
        sources[tensor] = len(layouts) + outputs.index(joint.stand_ins.get(tensor, tensor))
    arguments = (*((layouts + forward.results)[at] for at in sources.values()), *joint.cotangents.values())
    taken = [*sources, *joint.cotangents]
    backward = joint.variant(f"{flat.name}.backward", taken, arguments, joint.gradients, joint.late, texts, reason)
    forward.request = backward.request = flat.request(layouts, wanted)
    is_float = tuple(result.dtype.is_float for result in joint.results)
    return Partition(forward, backward, tuple(sources.values()), joint.structure, is_float)


class _Joint:
    """The one trace. Its `late` checks depend on cotangents, and its `early` ones do not."""

    def __init__(self, flat: FlatOp, layouts: Layouts, wanted: Mask) -> None:
        self.cotangents: dict[Tensor, Layout] = {}
        parameters = parameters_for(layouts)
        self.inputs = [parameter.array for parameter in parameters]
        # The backward half may need a dynamic extent that none of its arguments has.
        self._symbols = [size for array in self.inputs for size in array.shape if isinstance(size, Symbol)]

        def both(*values: Any) -> Any:
            out, pull = linearised(flat, values, wanted)
            results, self.structure = tree.flatten(out)
            seeds = [self._cotangent(result, layouts) if result.element.is_float else None for result in results]
            return results, pull(seeds)

        traced = tracing.trace(both, parameters)
        self.results, self.gradients = tree.unflatten(traced.structure, traced.results)
        self._captured, self._assumed = traced.captured, traced.assumed

        order = traverse.nodes(*traced.results, *(check.tensor for check in traced.checks))
        late = _dependents(order, set(self.cotangents))
        self.early = tuple(check for check in traced.checks if check.tensor not in late)
        self.late = tuple(check for check in traced.checks if check.tensor in late)
        self.reads = set(traverse.nodes(*self.gradients, *(check.tensor for check in traced.checks)))
        known_early = _dependents(order, set(self.inputs)) - late
        self._room = sum(map(_elements, (*self.inputs, *self.results)))
        self.stored = self._worth_storing(known_early)
        if self._repeats_much(known_early) and (found := in_two_steps(self.gradients, *self.cotangents)):
            self.stored, self.gradients = list(dict.fromkeys(found[0])), found[1]
        self.stand_ins = {source: result for result in self.results if (source := _copied_by(result))}

    def variant(
        self,
        name: str,
        taken: Sequence[Tensor],
        arguments: Layouts,
        results: Sequence[Tensor],
        checks: Sequence[Check],
        texts: dict[str, str],
        reason: str,
    ) -> Variant:
        """Computes `results`, with an argument in place of each tensor in `taken`."""
        roots = [*results, *(check.tensor for check in checks)]
        read = set(_down_to(roots, set(taken)))
        captured = [(array, values) for array, values in self._captured if array in read]

        def record(parameters: Sequence[tracing.Parameter]) -> tracing.Traced:
            arrays: dict[Node, Array] = {old: new.array for old, new in zip(taken, parameters, strict=True)}
            for slot, (array, _) in enumerate(captured, len(parameters)):
                arrays[array] = Array(slot, array.dtype, array.shape, array.strides, True)
            moved = _replaced(roots, arrays)
            return tracing.Traced(
                moved[: len(results)],
                tree.flatten(tuple(range(len(results))))[1],
                tuple((arrays[array], values) for array, values in captured),
                tuple(check.moved_to(tensor) for check, tensor in zip(checks, moved[len(results) :], strict=True)),
                self._assumed,
            )

        return Variant(name, record, arguments, texts, reason, self._symbols)

    def _cotangent(self, result: Any, layouts: Layouts) -> Any:
        layout = result_layout(result.element, result.extents, layouts)
        array = layout.as_array(-1 - len(self.cotangents))
        self.cotangents[array] = layout
        return whole(array)

    def _repeats_much(self, known_early: set[Node]) -> bool:
        """Whether it is a loss whose backward half would compute a large contraction again."""
        if self.late or [cotangent.shape for cotangent in self.cotangents] != [()]:
            return False
        again = [node for node in _down_to(self.gradients, set(self.stored)) if node in known_early]
        return any(isinstance(node, Stage) and node.over and _elements(node) > 2 * self._room for node in again)

    def _worth_storing(self, known_early: set[Node]) -> list[Tensor]:
        """The last of the eligible tensors on each way to a gradient."""
        roots = [*self.gradients, *(check.tensor for check in self.late)]
        eligible: set[Node] = {
            node
            for node, in_loops in scans.loop_variables(*roots).items()
            if node in known_early and not in_loops
            if isinstance(node, Kept)
            or (_can_be_stored(node) and _elements(cast(Tensor, node)) <= self._room * _spares(node))
        }
        return [cast(Tensor, node) for node in _down_to(roots, eligible) if node in eligible]


def _spares(node: Node) -> int:
    """A record gets more room, since without it a whole loop runs again."""
    return 2 if isinstance(node, Scanned) else 1


def _can_be_stored(node: Node) -> bool:
    """A float extreme must have the very bits of one of its terms, and another program may round those otherwise."""
    match node:
        case Stage(over=(), body=Load(Scanned() as record, (step, *_))) if not record.is_final and step.axes:
            return 2 * _elements(node) <= _elements(record)  # a few of its steps
    if isinstance(node, Stage | Scatter):
        is_extreme = node.dtype.is_float and node.combiner in ("maximum", "minimum")
        return bool(node.over) and not is_extreme and not ranges.is_ragged(node)
    return isinstance(node, Sort | Scanned)


def _filling_vectors(layout: Layout) -> Layout:
    """Memory between the halves has a fixed order, so a short axis, such as a window's, must not be the innermost."""

    def waste(axis: int) -> float:
        return -layout.shape[axis] % _LANES / max(layout.shape[axis], 1)

    order = layout.order
    if len(order) > 1 and waste(order[-1]) > waste(order[-2]) + 0.25:
        turned = Layout.dense(layout.dtype, layout.shape, (*order[:-2], order[-1], order[-2]))
        return turned.with_extents(layout.traced_shape)
    return layout


def _copied_by(result: Tensor) -> Tensor | None:
    match result:
        case Stage(axes, (), None, Load(source, subscripts, False)) if source.shape == result.shape:
            if all(axis is subscript or axis.extent == 1 for axis, subscript in zip(axes, subscripts, strict=True)):
                return source
    return None


def _elements(tensor: Tensor) -> int:
    return formulas.typical_count(tensor.shape)


def _dependents(order: Sequence[Node], sources: set[Node]) -> set[Node]:
    found = set(sources)
    for node in order:
        if not found.isdisjoint(node.children):
            found.add(node)
    return found


def _down_to(roots: Sequence[Node], ends: set[Node]) -> list[Node]:
    return traverse.postorder(roots, lambda node: () if node in ends else node.children)


def _replaced(roots: Sequence[Tensor], arrays: Mapping[Node, Array]) -> tuple[Tensor, ...]:
    """Every root comes out as a stage, and no scan gives a result that nothing reads any more."""
    moved = traverse.rewrite(roots, lambda _, original: arrays.get(original))
    stages = [root if isinstance(root, Stage) and not root.over else build.copy_of(root) for root in moved]
    return scans.drop_unused_results(stages)
