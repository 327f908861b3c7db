"""Nested lists, tuples and dicts, split into their leaves and a hashable structure. `None` is structure."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from einkern.language import limits

LEAF = "*"


def flatten(tree: Any) -> tuple[list[Any], Hashable]:
    leaves: list[Any] = []
    return leaves, _split(tree, leaves, 0)


def unflatten(structure: Hashable, leaves: Iterable[Any]) -> Any:
    return _join(structure, iter(leaves))


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, [function(leaf) for leaf in leaves])


def leaves_like(structure: Any, tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> list[Any] | None:
    """The leaves of `tree` in the order of `structure`, or None if it does not fit.

    Lists and tuples pass for each other, dicts may be in any order, and a part of `tree` that `is_leaf` stands for
    every leaf below its place.
    """
    if is_leaf(tree):
        return [tree] * count(structure)
    if structure is None:
        return [] if tree is None else None
    if structure == LEAF:
        return None if tree is None or isinstance(tree, list | tuple | dict) else [tree]
    _, keys, children = structure
    if keys is None:
        if not isinstance(tree, list | tuple) or len(tree) != len(children):
            return None
    elif not isinstance(tree, dict) or tree.keys() != set(keys):
        return None
    leaves = []
    for child, part in zip(children, tree if keys is None else [tree[key] for key in keys], strict=True):
        if (found := leaves_like(child, part, is_leaf)) is None:
            return None
        leaves += found
    return leaves


def count(structure: Any) -> int:
    """How many leaves `structure` has."""
    return 0 if structure is None else 1 if structure == LEAF else sum(map(count, structure[2]))


def describe(structure: Hashable) -> str:
    """Such as `(*, [*, None])`."""
    return repr(unflatten(structure, [...] * count(structure))).replace("Ellipsis", "*")


def _split(tree: Any, leaves: list[Any], depth: int) -> Hashable:
    if depth > limits.MAX_NESTING:
        raise limits.too_deep("lists, tuples and dicts", limits.MAX_NESTING)
    if tree is None:
        return None
    if isinstance(tree, dict):
        kind = OrderedDict if isinstance(tree, OrderedDict) else dict
        return kind, tuple(tree), tuple([_split(part, leaves, depth + 1) for part in tree.values()])
    if isinstance(tree, list | tuple):
        sequence = type(tree) if hasattr(tree, "_fields") else list if isinstance(tree, list) else tuple
        return sequence, None, tuple([_split(part, leaves, depth + 1) for part in tree])
    leaves.append(tree)
    return LEAF


def _join(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return None
    if structure == LEAF:
        return next(leaves)
    kind, keys, children = structure
    parts = [_join(child, leaves) for child in children]
    if keys is not None:
        return kind(zip(keys, parts, strict=True))
    return kind(parts) if kind in (list, tuple) else kind(*parts)
