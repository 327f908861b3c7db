"""Finds the user's line for each node of a trace, by tracing again with a ledger open."""

from einkern.ir import provenance, traverse
from einkern.ir.nodes import Const, Node, Tensor
from einkern.ir.provenance import Origins
from einkern.jit.variant import Variant, parameters_for
from einkern.language.sites import users_frame

STALE = "the op's body no longer does what it did when it was traced, so its lines are unknown; see `op.retrace()`"


def origins_in(variant: Variant) -> Origins | None:
    """For the nodes of the first trace, which is what runs. None if the body now does something else."""
    general, ledger = variant.general, provenance.Ledger({}, users_frame)
    try:
        with provenance.keeping(ledger):
            again = general.record(parameters_for(general.arguments))
    except Exception:  # it ran once, so what it reads has changed, and it may object to that in any way
        return None
    old, new = _skeleton(*general.tensors), _skeleton(*again.results, *(check.tensor for check in again.checks))
    if list(map(_kind, old)) != list(map(_kind, new)):
        return None
    literals: Origins = {node: origins for node, origins in ledger.origins.items() if isinstance(node, Const)}
    return literals | {
        node: ledger.origins[twin] for node, twin in zip(old, new, strict=True) if twin in ledger.origins
    }


def _skeleton(*roots: Tensor) -> list[Node]:
    """Without literals, so that a global number that has changed does no harm."""
    return [node for node in traverse.nodes(*roots) if not isinstance(node, Const)]


def _kind(node: Node) -> tuple[type, str]:
    return type(node), str(getattr(node, "op", ""))
