"""Places tensors in one block of memory. Those that are never alive together share a place."""

from bisect import insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

from einkern.ir import affine, build
from einkern.ir.nodes import Extent, Tensor

Lifetimes = dict[Tensor, tuple[int, int]]  # first and last use


@dataclass(frozen=True)
class Memory:
    places: dict[Tensor, Extent]  # in bytes
    size: Extent

    def locate(self, tensor: Tensor) -> tuple[int, Extent]:
        """The place of `tensor` as so many bytes, and then so many of its elements."""
        fixed = affine.terms(self.places[tensor])[1]
        return fixed, _exactly(affine.subtract(self.places[tensor], fixed), tensor.dtype.size)


def use(lifetimes: Lifetimes, tensors: Iterable[Tensor], time: int) -> None:
    for tensor in tensors:
        lifetimes[tensor] = (lifetimes.get(tensor, (time,))[0], time)


def lay_out(lifetimes: Lifetimes, elements: Callable[[Tensor], Extent], alignment: int) -> Memory:
    """Tensors of known size come first. The others take turns in slots, each as large as its largest tenant."""
    sizes = {t: affine.product(affine.pieces(elements(t), alignment // t.dtype.size), alignment) for t in lifetimes}
    fixed = {tensor: size for tensor, size in sizes.items() if isinstance(size, int)}
    known, slots = _first_fit(lifetimes, fixed), _first_fit(lifetimes, {t: 1 for t in sizes if t not in fixed})
    places: dict[Tensor, Extent] = dict(known.items())
    end: Extent = max((place + fixed[tensor] for tensor, place in known.items()), default=0)
    for slot in sorted(set(slots.values())):
        tenants = [tensor for tensor, place in slots.items() if place == slot]
        places.update(dict.fromkeys(tenants, end))
        lines = dict.fromkeys(_exactly(sizes[tensor], alignment) for tensor in tenants)
        end = affine.extent(affine.add(end, affine.multiply(reduce(build.larger, lines), alignment)))
    return Memory(places, end)


def _first_fit(lifetimes: Lifetimes, sizes: dict[Tensor, int]) -> dict[Tensor, int]:
    """The largest go first, so that no small one is left in the middle of the room that a large one needs."""
    places: dict[Tensor, int] = {}
    taken: list[tuple[int, int, int, int]] = []  # from where to where, and from when to when
    for tensor in sorted(sizes, key=sizes.__getitem__, reverse=True):
        (born, dies), place = lifetimes[tensor], 0
        for start, end in [(start, end) for start, end, first, last in taken if first <= dies and born <= last]:
            if place + sizes[tensor] <= start:
                break
            place = max(place, end)
        places[tensor] = place
        insort(taken, (place, place + sizes[tensor], born, dies))
    return places


def _exactly(size: Extent, unit: int) -> Extent:
    """`size / unit`, where every term of `size` is a multiple of `unit`."""
    terms, offset = affine.terms(size)
    return affine.extent(affine.combine([(term, factor // unit) for term, factor in terms], offset // unit))
