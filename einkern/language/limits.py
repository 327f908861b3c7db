"""How large a trace may be. Each limit is far above real use, and turns a crash or an endless wait into an error."""

from einkern.errors import ShapeError, TraceError
from einkern.language.sites import error

MAX_RANK = 32  # positional axes and free indices together; a gradient can double them, and NumPy stops at 64
MAX_NODES = 500_000
MAX_NESTING = 64  # of lists, tuples and dicts; and of ops, transformations and scans
MAX_SCAN_NESTING = 8  # each level may trace the one inside it twice


def require_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise error(ShapeError, f"a value may have {MAX_RANK} axes and free indices together, not {rank}")


def require_nodes(count: int) -> None:
    if count > MAX_NODES:
        raise error(
            TraceError,
            f"this op has grown beyond {MAX_NODES:,} operations. A Python loop is unrolled: "
            "write it with ek.scan or with indices, or split the op",
        )


def too_deep(what: str, limit: int) -> TraceError:
    return error(TraceError, f"{what} may nest only {limit} deep")
