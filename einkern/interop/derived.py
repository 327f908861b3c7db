"""The derived ops that a framework's transforms ask for. They are ordinary ones, so they can be transformed again."""

from collections.abc import Callable, Sequence
from typing import Any

from einkern.jit.flat_op import FlatOp
from einkern.jit.layout import Layouts, Sizes
from einkern.jit.memo import once
from einkern.jit.variant import Variant
from einkern.language import gradients, tangents
from einkern.language.tree import flatten, unflatten

Mask = tuple[bool, ...]


def linearised(flat: FlatOp, values: Sequence[Any], wanted: Mask) -> tuple[Any, Callable[[Sequence[Any]], Any]]:
    """The results, and a function from a cotangent or None for each of their leaves to the `wanted` gradients."""
    out, pull = gradients.vjp(lambda *primals: flat.inline(spread(primals, wanted, values)), chosen(values, wanted))
    return out, lambda cotangents: pull(unflatten(flatten(out)[1], cotangents))


def pullback(flat: FlatOp, wanted: Mask, given: Mask) -> FlatOp:
    """From the leaves, then the `given` cotangents, to the `wanted` gradients. It computes the op again."""

    def backward(values: Sequence[Any]) -> Any:
        return linearised(flat, values[: len(wanted)], wanted)[1](spread(values[len(wanted) :], given))

    dynamic = flat.dynamic and [*flat.dynamic, *[("cotangent", ())] * sum(given)]
    derived = _Pullback.of(flat, "backward", backward, dynamic)
    derived.given = given
    return derived


class _Pullback(FlatOp):
    """A cotangent has the extents of its result. Those may be any arithmetic on dynamic ones, which no tie can say."""

    parent: FlatOp
    given: Mask

    def general(self, layouts: Layouts) -> tuple[Variant, Sizes] | None:
        count = len(layouts) - sum(self.given)
        if not (found := self.parent.general(layouts[:count])):
            return None
        (forward, sizes), cotangents = found, layouts[count:]
        pairs = list(zip(cotangents, chosen(forward.results, self.given), strict=True))
        if any(cotangent.shape != result.at(sizes).shape for cotangent, result in pairs):
            return None
        symbolic = (*forward.arguments, *(cotangent.with_extents(result.traced_shape) for cotangent, result in pairs))
        variant = once(self.variants, symbolic, lambda: self.trace(symbolic), traces=True)
        return (variant, sizes) if variant.admits(sizes) else None


def pushforward(flat: FlatOp, given: Mask) -> FlatOp:
    """From the leaves, then the `given` tangents, to a tangent or None for each result."""

    def forward(values: Sequence[Any]) -> Any:
        leaves, primals = values[: len(given)], chosen(values[: len(given)], given)
        # PyTorch lets a tangent have another dtype than its primal.
        pushed = [
            gradients.cotangent_for(*pair, "a tangent") for pair in zip(primals, values[len(given) :], strict=True)
        ]
        return tangents.jvp(lambda *own: flatten(flat.inline(spread(own, given, leaves)))[0], primals, pushed)[1]

    return FlatOp.of(flat, "jvp", forward)


def batched(flat: FlatOp, axes: tuple[int | None, ...]) -> FlatOp:
    """Mapped over these axes of the leaves, to axis 0 of every result."""
    return FlatOp.of(flat, "vmap", lambda values: gradients.vmap(lambda *rows: flat.inline(rows), values, {}, axes, 0))


def chosen(items: Sequence[Any], mask: Mask) -> list[Any]:
    return [item for item, is_chosen in zip(items, mask, strict=True) if is_chosen]


def spread(items: Sequence[Any], mask: Mask, others: Sequence[Any] | None = None) -> list[Any]:
    """The inverse of `chosen`. The gaps are filled from the same places in `others`, or with None."""
    remaining = iter(items)
    return [next(remaining) if is_chosen else others[at] if others else None for at, is_chosen in enumerate(mask)]
