"""What the cost model decided, as data: it prints, and it can be handed back to the compiler with a change."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from einkern.compiler.nests import Nest, Tile


class Tiling(NamedTuple):
    """How a nest runs. Axes go by their positions in `nest.axes + nest.over`, so equal nests can share this."""

    cycles: float
    names: tuple[str, ...]
    extents: tuple[str, ...]
    loops: tuple[int, ...]  # outermost first
    tile: tuple[tuple[int, int], ...]  # each unrolled axis, with its size
    vector: int | None
    lanes: int
    period: int
    packed: tuple[int, ...]  # positions among the nest's operands

    def apply(self, nest: Nest) -> Nest:
        axes = nest.axes + nest.over
        vector = None if self.vector is None else axes[self.vector]
        tile = Tile({axes[at]: size for at, size in self.tile}, vector, self.lanes, self.period)
        loops, count = tuple(axes[at] for at in self.loops), len(nest.axes)
        reduction = nest.reduction and replace(nest.reduction, over=loops[count:])
        return replace(nest, axes=loops[:count], reduction=reduction, tile=tile, cycles=self.cycles)

    @staticmethod
    def of(nest: Nest, original: Nest, packed: Iterable[int] = ()) -> "Tiling":
        """The one that makes `nest` of `original`."""
        axes, tile = original.axes + original.over, nest.tile
        names = tuple(axis.name for axis in axes)
        extents = tuple("range" if axis.is_ragged else str(axis.extent) for axis in axes)
        loops = tuple(map(axes.index, nest.axes + nest.over))
        sizes = tuple((axes.index(axis), size) for axis, size in tile.sizes.items())
        vector = axes.index(tile.vector) if tile.vector else None
        return Tiling(nest.cycles, names, extents, loops, sizes, vector, tile.lanes, tile.period, tuple(packed))

    def __str__(self) -> str:
        parts = ["loops (" + ", ".join(f"{self.names[at]}:{self.extents[at]}" for at in self.loops) + ")"]
        if self.vector is not None:
            rows = "".join(f"{size} of {self.names[at]} x " for at, size in self.tile if at != self.vector)
            vectors = f"{dict(self.tile)[self.vector] // self.lanes} x {self.lanes} lanes"
            parts.append(f"register tile {rows}{vectors} along {self.names[self.vector]}")
        parts += ["each phase of its repeating subscripts is computed apart"] * bool(self.period)
        parts += [f"packs operands {list(self.packed)}"] * bool(self.packed)
        return "; ".join(parts)


class Blocking(NamedTuple):
    """How a kernel is cut into tasks: the block that each takes along each axis of its last nest."""

    cycles: float
    blocks: tuple[int, ...]
    text: str

    def __str__(self) -> str:
        return self.text


Choice = TypeVar("Choice", bound=Tiling | Blocking)


class Decision(NamedTuple):
    subject: str
    options: tuple[Any, ...]  # the one that was taken, then any others by their cycles


@dataclass
class Schedule:
    """A decision for each distinct nest and kernel, by its digest. Compiling fills in those that it lacks."""

    decisions: dict[Hashable, Decision] = field(default_factory=dict)
    keeps_options: bool = False

    def decide(
        self, digest: Hashable, subject: Callable[[], str], options: Callable[[bool], Iterable[Choice]]
    ) -> Choice:
        """`options(False)` gives the model's choice, and `options(True)` all that it chooses from."""
        if digest not in self.decisions:
            others = sorted(options(True), key=lambda option: option.cycles) if self.keeps_options else []
            distinct: dict[str, Choice] = {}
            for option in (*options(False), *others):
                distinct.setdefault(str(option), option)
            self.decisions[digest] = Decision(subject(), tuple(distinct.values()))
        taken: Choice = self.decisions[digest].options[0]
        return taken

    def taking(self, digest: Hashable, rank: int) -> "Schedule":
        """A schedule that leaves all to the model, but for another option in this one decision."""
        subject, options = self.decisions[digest]
        return Schedule({digest: Decision(subject, (options[rank],))})

    def __str__(self) -> str:
        return "\n".join(f"{subject}\n    {options[0]}" for subject, options in self.decisions.values())
