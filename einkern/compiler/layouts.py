"""How tensors lie in memory. The caller's arrays come with strides; all the rest is the compiler's to arrange."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from einkern.compiler.measures import known, round_up
from einkern.ir import affine
from einkern.ir.loops import ALIGNMENT
from einkern.ir.nodes import Array, Expr, Extent, LoopCounter, Node, Size, State, Symbol, Tensor

ALIASING_STRIDE = 2048  # bytes: rows a multiple of this apart compete for the same few cache sets


@dataclass(frozen=True)
class Layout:
    """Dimensions in `order`, outermost first. With a `panel`, the last is cut into strips that wide, which
    lie one after another: a register tile then reads its strip from front to back."""

    order: tuple[int, ...]
    panel: int = 0

    @functools.lru_cache(maxsize=1024)  # noqa: B019  (dynamic extents make polynomials, which are slow to multiply)
    def arrange(self, shape: tuple[Extent, ...], itemsize: int) -> tuple[list[Extent], Extent, Extent]:
        """The strides, the stride from panel to panel, and the number of elements to allocate."""
        line = ALIGNMENT // itemsize
        strides: list[Extent] = [0] * len(shape)
        step: Extent = 1
        for dim in reversed(self.order):
            if known(step) * itemsize % ALIASING_STRIDE == 0 and shape[dim] != 1:
                step = affine.extent(affine.add(step, line))
            strides[dim] = step
            step = affine.product(step, self.panel if self.panel and dim == self.order[-1] else shape[dim])
            if dim == self.order[-1] != self.order[0] and 4 * round_up(known(step), line) <= 5 * known(step):
                step = affine.product(affine.pieces(step, line), line)
        panels = affine.pieces(shape[self.order[-1]], self.panel) if self.panel else 1
        return strides, step, affine.product(step, panels)

    def offset(self, subscripts: Sequence[Expr], shape: tuple[Extent, ...], itemsize: int) -> Expr:
        strides, panel_stride, _ = self.arrange(shape, itemsize)
        parts = list(zip(subscripts, strides, strict=True))
        if self.panel:
            across = subscripts[self.order[-1]]
            parts[self.order[-1]] = (affine.mod(across, self.panel), 1)
            parts.append((affine.floordiv(across, self.panel), panel_stride))
        return affine.add(*(scale(subscript, stride) for subscript, stride in parts))


@dataclass
class Storage:
    """What has been decided about each tensor so far."""

    outputs: dict[Tensor, Array]
    layouts: dict[Tensor, Layout] = field(default_factory=dict)
    frozen: set[Tensor] = field(default_factory=set)
    _offsets: dict[tuple[Node, ...], Expr] = field(default_factory=dict)

    def array(self, tensor: Tensor) -> Array | None:
        """The caller's array that holds `tensor`, if one does."""
        return tensor if isinstance(tensor, Array) else self.outputs.get(tensor)

    def is_frozen(self, tensor: Tensor) -> bool:
        return tensor.frozen if isinstance(tensor, Array) else tensor in self.frozen

    def is_settled(self, tensor: Tensor) -> bool:
        return tensor in self.layouts or self.array(tensor) is not None

    def layout(self, tensor: Tensor) -> Layout:
        dims = range(len(tensor.shape))
        if array := self.array(tensor):
            return Layout(tuple(sorted(dims, key=lambda dim: -_magnitude(array.strides[dim]))))
        return self.layouts.get(tensor) or Layout(tuple(dims))

    def describe(self, node: Node) -> tuple[object, ...] | None:
        """For `canonical`: all that a schedule may know of a tensor or symbol, whichever of its kind it is."""
        if isinstance(node, Symbol):
            is_extent = node.bounds[0] >= 0 and not isinstance(node, LoopCounter)
            return node.bounds, node.typical, node.name if is_extent else node.most if isinstance(node, Size) else None
        if not isinstance(node, Tensor):
            return None
        place = array.strides if (array := self.array(node)) else self.layouts.get(node)
        return node.dtype, node.shape, place, array is node, isinstance(node, State), self.is_frozen(node)

    def offset(self, tensor: Tensor, subscripts: Sequence[Expr]) -> Expr:
        """Where an element lies when the tensor is stored whole. Its layout must be settled."""
        key = (tensor, *subscripts)
        if key not in self._offsets:
            if array := self.array(tensor):
                self._offsets[key] = affine.add(*map(scale, subscripts, array.strides))
            else:
                self._offsets[key] = self.layout(tensor).offset(subscripts, tensor.shape, tensor.dtype.size)
        return self._offsets[key]


def _magnitude(stride: Extent) -> float:
    return math.inf if stride == 0 or isinstance(stride, Symbol) else abs(known(stride))


def scale(subscript: Expr, stride: Extent) -> Expr:
    """Term by term, so that a run-time stride leaves the axes of a subscript apart."""
    if isinstance(stride, int):
        return affine.multiply(subscript, stride)
    terms, offset = affine.terms(subscript)
    products = [(affine.multiply(term, stride), factor) for term, factor in terms]
    return affine.combine([*products, (stride, offset)])
