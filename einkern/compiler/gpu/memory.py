"""Where the elements of each tensor lie, and which of them one access can move together."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from einkern.compiler.layouts import Storage, scale
from einkern.compiler.measures import known
from einkern.ir import affine, build, traverse
from einkern.ir.gpu import VECTOR_BYTES
from einkern.ir.loops import Buffer
from einkern.ir.nodes import MAX_EXTENT, Axis, Expr, Extent, Load, Tensor

_SECTOR = 8  # elements: lanes further apart than this share no memory transaction


@dataclass(eq=False, repr=False)
class Held(Tensor):
    """A row-major array in registers or shared memory."""

    buffer: Buffer
    shape: tuple[Extent, ...]
    unique = True

    def __post_init__(self) -> None:
        self.dtype = self.buffer.dtype

    def __getitem__(self, subscripts: Iterable[Expr]) -> Load:
        return Load(self, tuple(subscripts), False)


@dataclass
class Memory:
    """Intermediates are dense, and row-major unless `storage` has a layout for them."""

    storage: Storage
    unaligned: tuple[int, ...] = ()  # as in `GpuTarget`
    by_value: tuple[int, ...] = ()
    buffers: dict[Tensor, Buffer] = field(default_factory=dict)
    assumed: Mapping[Expr, Expr] = field(default_factory=dict)  # for a symbol, an equal that shows its factors

    def buffer(self, tensor: Tensor) -> Buffer:
        return tensor.buffer if isinstance(tensor, Held) else self.buffers[tensor]

    def strides(self, tensor: Tensor) -> tuple[Extent, ...]:
        array = self.storage.array(tensor)
        strides = array.strides if array else build.dense_strides(tensor.shape, self.storage.layout(tensor).order)
        return tuple(map(self.assuming, strides))

    def assuming(self, size: Extent) -> Extent:
        return (
            size if isinstance(size, int) or not self.assumed else affine.extent(traverse.replace(size, self.assumed))
        )

    def offset(self, access: Load) -> Expr:
        return affine.add(*map(scale, access.subscripts, self.strides(access.tensor)))

    def is_same_place(self, first: Load, second: Load) -> bool:
        """Whether the two are always equally far into their tensors."""
        if first.guarded or second.guarded or first.dtype.size != second.dtype.size:
            return False
        return affine.subtract(self.offset(first), self.offset(second)) is affine.index(0)

    def distance(self, access: Load, axis: Axis) -> int:
        """Roughly how far `access` moves for each step of `axis`."""
        total = 0
        for subscript, stride in zip(access.subscripts, self.strides(access.tensor), strict=True):
            step = affine.coefficient(subscript, axis)
            is_arbitrary = not isinstance(stride, int) and stride.bounds[0] < 0  # a view's, and not a dynamic extent
            total += abs((1 if step is None else step) * (MAX_EXTENT if is_arbitrary else known(stride)))
        return total

    def outermost_first(self, axes: Iterable[Axis], access: Load) -> tuple[Axis, ...]:
        return tuple(sorted(axes, key=lambda axis: -(self.distance(access, axis) or math.inf)))

    def transactions(self, loads: Iterable[Load], axis: Axis) -> int:
        """The relative cost of `loads` when the lanes of a warp lie along `axis`."""
        return sum(min(self.distance(load, axis), _SECTOR) for load in loads)

    def width(self, access: Load, axis: Axis) -> int:
        """How many consecutive values of `axis` one aligned access can cover, all inside the tensor or all outside."""
        array = self.storage.array(access.tensor)
        if array and array.slot in self.unaligned:
            return 1
        positions, sizes = [self.offset(access)], [axis.extent, VECTOR_BYTES // access.dtype.size]
        for subscript, size in zip(access.subscripts, access.tensor.shape, strict=True) if access.guarded else ():
            if axis in subscript.axes and build.inside([subscript], [size]) is not build.TRUE:
                positions.append(subscript)
                sizes.append(self.assuming(size))
        for position in positions:
            if affine.coefficient(position, axis) != 1:
                return 1
            sizes.append(affine.subtract(position, axis))
        return math.gcd(*map(affine.common_factor, sizes))


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
