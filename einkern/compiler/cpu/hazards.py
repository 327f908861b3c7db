"""Which inputs a kernel still needs when it writes an output, so that `out=` copies only when it must."""

from collections.abc import Iterator

from einkern.compiler.cpu.bounds import stays_within
from einkern.compiler.cpu.groups import Group
from einkern.compiler.layouts import Storage
from einkern.compiler.nests import Nest
from einkern.ir import traverse
from einkern.ir.nodes import Array, Load


def overlaps(group: Group, writer: int, output: Array, storage: Storage) -> Iterator[tuple[Array, bool]]:
    """As `Lowering.overlaps`. What an earlier member read, another task may not have read yet."""
    for position, reader in enumerate(group.members):
        for load, region in reader.reads:
            if not isinstance(source := load.tensor, Array):
                continue
            if position >= writer:
                yield (
                    source,
                    position == writer
                    and not reader.nest.whole
                    and _same_element(load, source, output, reader.nest, storage),
                )
            elif max(group.counts, default=1) > 1:
                is_own_part = _same_view(source, output) and stays_within(
                    region, group.members[writer].written, group.counts
                )
                yield source, is_own_part


def _same_element(load: Load, source: Array, output: Array, nest: Nest, storage: Storage) -> bool:
    if nest.colliding is not None or (
        nest.reduction and load in traverse.loads(nest.reduction.body, *nest.stops.values())
    ):
        return False
    if _same_view(source, output):
        return load.subscripts == nest.subscripts
    same_offset = storage.offset(source, load.subscripts) is storage.offset(output, nest.subscripts)
    return same_offset and source.dtype.size == output.dtype.size


def _same_view(source: Array, output: Array) -> bool:
    """Whether the two are one view, given that the arrays that they were derived from are."""
    pairs = zip(source.strides, output.strides, strict=False)
    alike = all(a == b or not (isinstance(a, int) or isinstance(b, int)) for a, b in pairs)
    return alike and source.shape == output.shape and source.dtype.size == output.dtype.size
