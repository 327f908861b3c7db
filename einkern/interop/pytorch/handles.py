"""The string by which a graph's `einkern::run` says what to run.

It is JSON that describes the work by content, since Inductor's cache and other processes know a call by nothing else.
"""

import hashlib
import itertools
import json
from typing import Any

from einkern.ir.canonical import fingerprint
from einkern.jit.memo import hold_weakly
from einkern.jit.variant import Variant

_DIGITS = 32
_serials = itertools.count()


# Weak references, each to a `Runner` or a `Node`.
CALLEES: dict[str, Any] = {}


def handle_for(callee: object, content: dict[str, Any]) -> str:
    """A serial number tells apart two ops with equal content, each of which has its own lines and lifetime."""
    handle = json.dumps({**content, "serial": next(_serials)})
    hold_weakly(CALLEES, handle, callee)
    return handle


def content_of(*variants: Variant) -> dict[str, Any]:
    """What the first gives, and digests of what they all compute."""
    traces, data = hashlib.sha256(), hashlib.sha256()
    for variant in variants:
        traces.update(fingerprint(variant.program(variant.results)))
    for array in variants[0].frozen:
        data.update(array.tobytes())
    digests = {"traces": traces.hexdigest()[:_DIGITS], "data": data.hexdigest()[:_DIGITS]}
    return {"op": variants[0].name, "results": repr(list(variants[0].results)), **digests}
