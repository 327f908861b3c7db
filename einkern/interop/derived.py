"""The forms that a framework's transforms ask for. They are ordinary ops, so they can be transformed again."""

from collections.abc import Callable, Sequence
from typing import Any

from einkern.jit.form import Form
from einkern.language import Value, gradients, zeros_like
from einkern.language.tree import flatten, map_leaves, unflatten

Mask = tuple[bool, ...]


def linearised(form: Form, values: Sequence[Any], wanted: Mask) -> tuple[Any, Callable[[Sequence[Any]], Any]]:
    """The results, and a function from a cotangent or None for each of their leaves to the `wanted` gradients."""
    out, pull = gradients.vjp(lambda *primals: form.inline(spread(primals, wanted, values)), chosen(values, wanted))
    return out, lambda cotangents: pull(unflatten(flatten(out)[1], cotangents))


def pullback(form: Form, wanted: Mask, given: Mask) -> Form:
    """From the leaves, then the `given` cotangents, to the `wanted` gradients. It computes the op again."""

    def backward(values: Sequence[Any]) -> Any:
        return linearised(form, values[: len(wanted)], wanted)[1](spread(values[len(wanted) :], given))

    return form.transformed("backward", backward, form.dynamic and [*form.dynamic, *[("cotangent", ())] * sum(given)])


def pushforward(form: Form, given: Mask) -> Form:
    """From the leaves, then the `given` tangents, to a tangent or None for each result."""

    def forward(values: Sequence[Any]) -> Any:
        out, pull = linearised(form, values[: len(given)], given)
        results: list[Value] = flatten(out)[0]
        # A pullback is linear, so at any cotangent its own pullback is the derivative.
        _, push = gradients.vjp(pull, [map_leaves(zeros_like, results)])
        return push(tuple(values[len(given) :]))[0]

    return form.transformed("jvp", forward)


def batched(form: Form, axes: tuple[int | None, ...]) -> Form:
    """Mapped over these axes of the leaves, to axis 0 of every result."""
    return form.transformed("vmap", lambda values: gradients.vmap(lambda *rows: form.inline(rows), values, {}, axes, 0))


def chosen(items: Sequence[Any], mask: Mask) -> list[Any]:
    return [item for item, is_chosen in zip(items, mask, strict=True) if is_chosen]


def spread(items: Sequence[Any], mask: Mask, others: Sequence[Any] | None = None) -> list[Any]:
    """The inverse of `chosen`. The gaps are filled from the same places in `others`, or with None."""
    remaining = iter(items)
    return [next(remaining) if is_chosen else others[at] if others else None for at, is_chosen in enumerate(mask)]
