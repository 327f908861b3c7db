"""The loop IR: statements over flat buffers, with explicit vectors.

Its expressions are those of the tensor IR without `Load`, plus the four below. An `Apply` may mix scalars and
vectors of one length; the scalars are broadcast. An `Affine` is always a scalar.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from einkern.ir.dtypes import DType
from einkern.ir.nodes import Axis, Expr, Extent, Symbol

ALIGNMENT = 64  # of the workspace, of scratch and of frozen memory, and of every buffer in them
STREAMING_BYTES = 16  # NumPy's arrays are aligned to no more than this


class Buffer(NamedTuple):
    """Where a tensor lies.

    - "argument": the caller's array in slot `place`, aligned to its element size only.
    - "workspace": `place` bytes into memory that lasts one call and that all threads share.
    - "scratch": `place` bytes into memory that belongs to the thread and lasts one task.
    - "chain": `place` bytes into memory that lasts one chain of a `Repeat`. Its kernels' threads share it.
    - "shared": `place` bytes into memory that the threads of one GPU block share.
    - "frozen": `place` bytes into memory that `Plan.prepare` fills once.
    """

    name: str
    dtype: DType
    space: Literal["argument", "workspace", "scratch", "chain", "shared", "frozen"]
    place: int
    start: Extent = 0  # it begins this many elements further on


@dataclass(eq=False, repr=False)
class Fetch(Expr):
    """`lanes` elements from `offset` on, or one at each lane of a vector `offset` (int32 or int64).

    `mask` is None or a bool of `lanes` lanes. Where it is false nothing is read, the offset may be
    anything, and the result is zero.
    """

    buffer: Buffer
    offset: Expr
    mask: Expr | None
    lanes: int

    def __post_init__(self) -> None:
        self._inherit((self.offset,) if self.mask is None else (self.offset, self.mask))
        self.dtype = self.buffer.dtype
        self.bounds = self.dtype.limits
        self.reads = True


@dataclass(eq=False, repr=False)
class Shuffle(Expr):
    """The lanes `picks` of one or two `sources` of equal length laid end to end; a scalar is one lane."""

    sources: tuple[Expr, ...]
    picks: tuple[int, ...]

    def __post_init__(self) -> None:
        self._inherit(self.sources)
        self.dtype = self.sources[0].dtype
        self.bounds = self.dtype.limits
        self.lanes = len(self.picks)


@dataclass(eq=False, repr=False)
class Lanes(Expr):
    """A constant vector of integers or bools."""

    values: tuple[int, ...]
    dtype: DType

    def __post_init__(self) -> None:
        self.bounds = (min(self.values), max(self.values))
        self.lanes = len(self.values)


@dataclass(eq=False, repr=False)
class Register(Expr):
    """A variable. It is assigned before any loop or branch that updates it and that it outlives."""

    dtype: DType
    lanes: int
    unique = True

    def __post_init__(self) -> None:
        self.bounds = self.dtype.limits
        self.reads = True


class Assign(NamedTuple):
    """Computes every value in order, then sets every register to the last of its own. A scalar is broadcast."""

    pairs: tuple[tuple[Register, Expr], ...]


class Reload(NamedTuple):
    """A hint that what is fetched after this is read afresh, and not kept in a register from before."""


class Write(NamedTuple):
    """The counterpart of a `Fetch` of `value.lanes` lanes. Lanes are written in order."""

    buffer: Buffer
    offset: Expr
    value: Expr
    mask: Expr | None = None


class Store(NamedTuple):
    """Computes every value, then does every write.

    If `streaming`, they go past the caches where they can. Their offsets are then multiples of `STREAMING_BYTES`.
    """

    writes: tuple[Write, ...]
    streaming: bool = False


class Prefetch(NamedTuple):
    """A hint that these elements will soon be used. An offset may be anything."""

    places: tuple[tuple[Buffer, Expr], ...]
    is_near: bool = False  # into the first cache, which streams far ahead would fill


class Loop(NamedTuple):
    """`for axis in range(start, stop)`, which may be empty. On a GPU it may count the steps of a scan."""

    axis: Any
    start: Expr
    stop: Expr
    body: Block


class When(NamedTuple):
    condition: Expr
    body: Block


class Matrix(NamedTuple):
    """On matrix `registers`: "zero", "load", "store", or a dot product's name. "begin" and "end" go round all those."""

    action: str
    registers: tuple[int, ...] = ()
    place: tuple[Buffer, Expr, Expr] | None = None  # with the offset of the first row, and the step to the next


class Special:
    """A statement that only some targets have."""


Statement: TypeAlias = Assign | Store | Prefetch | Reload | Loop | When | Matrix | Special
Block: TypeAlias = tuple[Statement, ...]


class Kernel(NamedTuple):
    """Runs `body` once for each value of `task`, in any order, on several threads if `parallel`."""

    name: str
    task: Axis
    body: Block
    parallel: bool
    notes: str = ""  # what it computes and why it looks as it does, for people
    flops: int = 0  # useful arithmetic in one launch: a product and its sum count 2, an elementary function 1
    traffic: int = 0  # bytes of the distinct tensors that one launch reads or writes outside scratch memory
    # Equal kernels share one `body`. This says what stands here for the buffers and symbols that it names.
    arguments: Mapping[Any, Any] = {}
    copies: tuple[int, int] | None = None  # the slots of an input and an output: it is skipped where they are one


class Repeat(NamedTuple):
    """Runs `steps` for `symbol` in `range(times)`, in order, but only while the bool in `running` is true."""

    symbol: Symbol
    times: Expr
    steps: tuple[Step, ...]
    running: Buffer | None = None
    sizes: tuple[tuple[Symbol, Buffer], ...] = ()  # each is read as a step begins
    chain: Expr | None = None  # if any, the steps come in chains of this length, which may run side by side


Step: TypeAlias = Kernel | Repeat


@dataclass(frozen=True)
class Plan:
    """A compiled program. `prepare` runs once and reads only frozen arrays; `steps` run on every call.

    `hazards` lists the (output slot, input slot) pairs that must not overlap in memory, with True where it
    is enough for the two to be the very same view. Pairs that it leaves out may overlap in any way.
    """

    arrays: int  # how many slots hold arrays
    symbols: tuple[Symbol, ...]  # the slots after them
    steps: tuple[Step, ...]
    prepare: tuple[Step, ...] = ()
    workspace_bytes: Extent = 0
    scratch_bytes: Extent = 0  # for each thread
    frozen_bytes: int = 0
    hazards: dict[tuple[int, int], bool] = field(default_factory=dict)
    chain_bytes: Extent = 0  # at the end of a thread's scratch memory
    spent: dict[int, int] = field(default_factory=dict)  # by slot, how many steps of `prepare` are all that need it
    account: Any = None  # what each kernel is for (`compiler.accounts`), if a ledger was open


def kernels_of(steps: tuple[Step, ...]) -> list[Kernel]:
    return [kernel for step in steps for kernel in (kernels_of(step.steps) if isinstance(step, Repeat) else [step])]


def is_parallel(steps: tuple[Step, ...]) -> bool:
    return any(bool(x.chain) or is_parallel(x.steps) if isinstance(x, Repeat) else x.parallel for x in steps)
