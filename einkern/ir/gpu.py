"""What the loop IR needs on a GPU.

A `Kernel` is one launch, and its body has a `Threads` for each version of it. Nothing is a vector: a thread keeps
several values in a "scratch" buffer, which ends up in registers because only `Unrolled` axes subscript it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from einkern.errors import DeviceError
from einkern.ir import build
from einkern.ir.dtypes import DType
from einkern.ir.loops import Block, Buffer, Kernel, Special, Write
from einkern.ir.nodes import Axis, Combiner, Expr, Extent, Node, Symbol

WARP = 32
VECTOR_BYTES = 16  # the widest access
FRAGMENT = 16  # the side of a tensor core's matrices
MOST_SHARED_BYTES = 48 << 10  # of a block, on every architecture
MOST_BLOCKS = (1 << 31) - 1


@dataclass(frozen=True)
class GpuTarget:
    """An architecture, and what a kernel must know about its arrays besides their layouts."""

    capability: int  # 80 for sm_80
    by_value: tuple[int, ...] = ()  # the slots of the 0-d inputs that come from the host, as parameters
    unaligned: tuple[int, ...] = ()  # the slots whose address is not a multiple of `VECTOR_BYTES`

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"


@dataclass(eq=False, repr=False)
class Parameter(Expr):
    """The input in `slot`, which is passed by value."""

    name: str
    slot: int
    dtype: DType

    def __post_init__(self) -> None:
        self.bounds = self.dtype.limits
        self.reads = True


@dataclass(eq=False, repr=False)
class Exchange(Expr):
    """`value` in the lane whose number is this one's XOR `distance`. The whole warp must evaluate it together."""

    value: Expr
    distance: int

    def __post_init__(self) -> None:
        self._inherit((self.value,))
        self.dtype = self.value.dtype
        self.bounds = self.dtype.limits
        self.reads = True


@dataclass(eq=False, repr=False)
class Tf32(Expr):
    """A float32 that is rounded to the 11 bits that a tensor core takes of it."""

    value: Expr

    def __post_init__(self) -> None:
        self._inherit((self.value,))
        self.dtype = self.value.dtype

    def rebuilt(self, children: Sequence[Any]) -> Node:
        return Tf32(children[0])


@dataclass(frozen=True)
class Fragments:
    """An array of matrices that a warp holds between its lanes: `left[row, k] * right[k, column]`, or their sum.

    `dtype` is that of the operands, and float32 stands for `Tf32`. A sum is always of float32.
    """

    name: str
    role: Literal["left", "right", "sum"]
    dtype: DType
    count: int
    row_major: bool = True  # in the memory that it is loaded from

    @property
    def depth(self) -> int:
        """The terms of one product."""
        return 2 * FRAGMENT // self.dtype.size


@dataclass(frozen=True)
class Threads(Special):
    """Runs `body` on a thread for each value of `axis`, at once, in a block for each value of `block`.

    `arrays` are the scratch and shared buffers, with their sizes. They and the fragments start undefined.
    """

    block: Axis
    blocks: Extent  # to launch
    axis: Axis
    parameters: tuple[Buffer | Parameter | Symbol, ...]  # what the launch passes, in order
    written: frozenset[Buffer]
    arrays: tuple[tuple[Buffer, int], ...]
    fragments: tuple[Fragments, ...]
    body: Block
    needs_registers: bool = False  # more than it needs other blocks beside it on its processor
    serves: Expr = build.TRUE  # the sizes at which this is the version to launch


@dataclass(frozen=True)
class Unrolled(Special):
    axis: Axis
    body: Block


@dataclass(frozen=True)
class Bind(Special):
    """Runs `body` with `axis` equal to `value`, which is not negative, unless that is beyond its extent."""

    axis: Axis
    value: Expr
    body: Block


@dataclass(frozen=True)
class Let(Special):
    symbol: Symbol
    value: Expr
    body: Block


@dataclass(frozen=True)
class Copy(Special):
    """Moves `count` elements in one access, so both offsets are multiples of it. Where `mask` is false, zeros."""

    to: Buffer
    to_offset: Expr
    source: Buffer
    source_offset: Expr
    count: int
    mask: Expr | None = None


@dataclass(frozen=True)
class Atomic(Special):
    """Combines an integer with what is there, which comes to the same in any order."""

    combiner: Combiner
    write: Write


@dataclass(frozen=True)
class Break(Special):
    """Leaves the innermost loop."""


@dataclass(frozen=True)
class Barrier(Special):
    """Waits for all the threads of the block or warp, and for what they have written."""

    scope: Literal["block", "warp"] = "block"


@dataclass(frozen=True)
class MoveFragment(Special):
    """Loads an operand from shared memory, or stores a sum there. Its rows or columns are `stride` apart."""

    fragments: Fragments
    which: Expr
    buffer: Buffer
    offset: Expr
    stride: int


@dataclass(frozen=True)
class MultiplyFragments(Special):
    """`total += left @ right`, each given as an array and a position in it."""

    total: tuple[Fragments, Expr]
    left: tuple[Fragments, Expr]
    right: tuple[Fragments, Expr]


@dataclass(frozen=True)
class ClearFragments(Special):
    """Sets sums to zero, having added them to others if there are any."""

    fragments: Fragments
    into: Fragments | None = None


def require_launchable(blocks: int) -> None:
    if blocks > MOST_BLOCKS:
        raise DeviceError(f"a kernel would need {blocks:,} blocks, more than a GPU can launch; use smaller arrays")


def versions_of(kernel: Kernel) -> dict[str, Threads]:
    """By the names of their functions."""
    versions = [version for version in kernel.body if isinstance(version, Threads)]
    return dict(zip((kernel.name, f"{kernel.name}_aligned"), versions, strict=False))
