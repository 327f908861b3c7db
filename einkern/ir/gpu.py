"""What the loop IR needs on a GPU.

A `Kernel` is one launch, its `task` is the block, and its body is one `Threads`. Nothing is a vector: a thread keeps
several values in a "scratch" buffer, which ends up in registers because only `Unrolled` axes subscript it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from einkern.errors import DeviceError
from einkern.ir.dtypes import DType
from einkern.ir.loops import Block, Buffer, Kernel, Special
from einkern.ir.nodes import Axis, Expr, Symbol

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


@dataclass(frozen=True)
class Fragments:
    """An array of matrices that a warp holds between its lanes: `left[row, k] * right[k, column]`, or their sum."""

    name: str
    role: Literal["left", "right", "sum"]
    dtype: DType
    count: int
    row_major: bool = True  # in the memory that it is loaded from


@dataclass(frozen=True)
class Threads(Special):
    """Runs `body` on a thread for each value of `axis`, at once. `arrays` are the scratch and shared buffers, with
    their sizes; they start undefined. The fragments of a sum start at zero."""

    axis: Axis
    parameters: tuple[Buffer | Parameter | Symbol, ...]  # what the launch passes, in order
    written: frozenset[Buffer]
    arrays: tuple[tuple[Buffer, int], ...]
    fragments: tuple[Fragments, ...]
    body: Block
    needs_registers: bool = False  # more than it needs other blocks beside it on its processor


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
class Copy(Special):
    """Moves `count` elements in one access, so both offsets are multiples of it. Where `mask` is false, zeros."""

    to: Buffer
    to_offset: Expr
    source: Buffer
    source_offset: Expr
    count: int
    mask: Expr | None = None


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


def require_launchable(blocks: int) -> None:
    if blocks > MOST_BLOCKS:
        raise DeviceError(f"a kernel would need {blocks:,} blocks, more than a GPU can launch; use smaller arrays")


def threads_of(kernel: Kernel) -> Threads:
    (threads,) = kernel.body
    assert isinstance(threads, Threads)
    return threads
