"""Places tensors in one block of memory. Those that are never alive together share a place."""

from dataclasses import dataclass
from functools import reduce

from einkern.ir import affine, build
from einkern.ir.nodes import Extent, Tensor

Lifetimes = dict[Tensor, tuple[int, int]]  # first and last use


@dataclass(frozen=True)
class Arena:
    places: dict[Tensor, int]
    size: int


@dataclass(frozen=True)
class Memory:
    places: dict[Tensor, Extent]  # in bytes
    size: Extent

    def locate(self, tensor: Tensor) -> tuple[int, Extent]:
        """The place of `tensor` as so many bytes, and then so many of its elements."""
        fixed = affine.terms(self.places[tensor])[1]
        return fixed, _exactly(affine.subtract(self.places[tensor], fixed), tensor.dtype.size)


def lay_out(lifetimes: Lifetimes, sizes: dict[Tensor, Extent], alignment: int) -> Memory:
    """Tensors of known size come first. The others take turns in slots, each as large as its largest tenant."""
    fixed = {tensor: size for tensor, size in sizes.items() if isinstance(size, int)}
    arena = allocate({tensor: life for tensor, life in lifetimes.items() if tensor in fixed}, fixed)
    slots = allocate(
        {tensor: life for tensor, life in lifetimes.items() if tensor not in fixed}, dict.fromkeys(sizes, 1)
    )
    places: dict[Tensor, Extent] = dict(arena.places.items())
    end: Extent = arena.size
    for slot in range(slots.size):
        tenants = [tensor for tensor, place in slots.places.items() if place == slot]
        places.update(dict.fromkeys(tenants, end))
        lines = dict.fromkeys(_exactly(sizes[tensor], alignment) for tensor in tenants)
        end = affine.extent(affine.add(end, affine.multiply(reduce(build.larger, lines), alignment)))
    return Memory(places, end)


def allocate(lifetimes: Lifetimes, sizes: dict[Tensor, int]) -> Arena:
    """First fit, in order of first use."""
    places: dict[Tensor, int] = {}
    live: list[Tensor] = []
    for tensor, (first, _) in lifetimes.items():
        live = sorted((other for other in live if lifetimes[other][1] >= first), key=places.__getitem__)
        place = 0
        for other in live:
            if place + sizes[tensor] <= places[other]:
                break
            place = places[other] + sizes[other]
        places[tensor] = place
        live.append(tensor)
    return Arena(places, max((place + sizes[tensor] for tensor, place in places.items()), default=0))


def _exactly(size: Extent, unit: int) -> Extent:
    """`size / unit`, where every term of `size` is a multiple of `unit`."""
    terms, offset = affine.terms(size)
    return affine.extent(affine.combine([(term, factor // unit) for term, factor in terms], offset // unit))
