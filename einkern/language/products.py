"""`@` and `einsum`, as sums over indices."""

from collections import Counter
from typing import Any

from einkern.errors import ShapeError, TraceError
from einkern.ir import affine
from einkern.ir.dtypes import BOOL
from einkern.ir.nodes import Extent
from einkern.language import extents, reductions
from einkern.language.binding import tensor
from einkern.language.operands import lift
from einkern.language.promotion import common_type, converted
from einkern.language.sites import error
from einkern.language.value import Index, Value


def matmul(a: Any, b: Any) -> Value:
    """The matrix product of the last two axes, as NumPy's. Leading axes broadcast."""
    left, right = lift(a), lift(b)
    if not left.ndim or not right.ndim or not extents.agree(left.extents[-1], right.extents[-min(right.ndim, 2)]):
        shapes = f"{extents.show_shape(left.extents)} @ {extents.show_shape(right.extents)}"
        raise error(ShapeError, f"the shapes in {shapes} do not make a matrix product")
    rows, columns = "i" * (left.ndim > 1), "j" * (right.ndim > 1)
    return einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", left, right)


def einsum(subscripts: str, *operands: Any) -> Value:
    """As NumPy's. Operands are contracted two at a time, the pair with the smallest result first."""
    if not isinstance(subscripts, str) or not operands:
        raise error(TraceError, "einsum takes a string of subscripts, then its operands")
    values = [lift(operand) for operand in operands]
    inputs, output = _parse(subscripts, values)
    sizes = _sizes(subscripts, inputs, values)
    indices = {label: Index(label, sizes[label]) for label in dict.fromkeys([*output, *sizes])}
    element, origin = common_type(values)

    terms = []
    for labels, value in zip(inputs, values, strict=True):
        key = tuple(0 if size == 1 != sizes[n] else indices[n] for n, size in zip(labels, value.extents, strict=True))
        terms.append((converted(value, element, origin)[key], set(labels)))

    def needed(*places: int) -> set[str]:
        """The labels of these terms that another term or the output still needs."""
        others = set(output).union(*(labels for place, (_, labels) in enumerate(terms) if place not in places))
        return others & set().union(*(terms[place][1] for place in places))

    def cost(places: tuple[int, ...]) -> float:
        size = affine.product(*(sizes[label] for label in needed(*places)))
        return size if isinstance(size, int) else size.bounds[1]

    while True:
        pairs = [(first, second) for second in range(len(terms)) for first in range(second)]
        places = min(pairs, key=cost) if pairs else (0,)
        kept, present = needed(*places), set().union(*(terms[place][1] for place in places))
        term = terms[places[0]][0] * terms[places[-1]][0] if pairs else terms[0][0]
        if over := [index for label, index in indices.items() if label in present - kept]:
            total = reductions.any(term, over=over) if element is BOOL else reductions.sum(term, over=over)
            term = converted(total, element, origin)
        terms = [(term, kept), *(other for place, other in enumerate(terms) if place not in places)]
        if len(terms) == 1:
            return tensor([indices[label] for label in output], term)


def _parse(subscripts: str, values: list[Value]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. Those that `...` stands for count from the right."""
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    specs = given.split(",")
    if len(specs) != len(values):
        raise error(ShapeError, f"{subscripts!r} names {len(specs)} operands, but there are {len(values)}")

    def labels(spec: str, hidden: int) -> list[str]:
        before, dots, after = spec.partition("...")
        if not all(letter.isalpha() for letter in before + after):
            raise error(ShapeError, f"{subscripts!r} holds something other than letters and one ... an operand")
        return [*before, *(f"b{n}" for n in range(hidden, 0, -1) if dots), *after]

    inputs = [labels(spec, value.ndim - len(spec) + 3) for spec, value in zip(specs, values, strict=True)]
    for spec, names, value in zip(specs, inputs, values, strict=True):
        if len(names) != value.ndim:
            raise error(ShapeError, f"{spec!r} in {subscripts!r} does not name each axis of {value}")
    counts = Counter(label for names in inputs for label in names)
    once = sorted(label for label, count in counts.items() if count == 1 and len(label) == 1)
    output = labels(wanted if arrow else "..." + "".join(once), sum(len(label) > 1 for label in counts))
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise error(ShapeError, f"the result in {subscripts!r} repeats a label, or has one that no operand has")
    return inputs, output


def _sizes(subscripts: str, inputs: list[list[str]], values: list[Value]) -> dict[str, Extent]:
    sizes: dict[str, Extent] = {}
    for labels, value in zip(inputs, values, strict=True):
        own: dict[str, Extent] = {}
        for label, size in zip(labels, value.extents, strict=True):
            if extents.is_unit(sizes.get(label, 1)):
                sizes[label] = size
            broadcasts = extents.is_unit(size) or extents.agree(size, sizes[label])
            if not (broadcasts and extents.agree(own.setdefault(label, size), size)):
                shapes = " and ".join(extents.show_shape(value.extents) for value in values)
                what = f"the sizes of {label}" if len(label) == 1 else "the leading sizes"
                raise error(ShapeError, f"{what} disagree in {subscripts!r}, with shapes {shapes}")
    return sizes
