"""Which line of the user's made each node. Nodes are interned and shared, so that is kept apart from them.

Nothing is kept unless a `Ledger` is open. It then sees every node that its thread makes, and books it to

- the node that `traverse` is rebuilding or replacing, so that no pass needs to know of this;
- the derivative of the node that reverse mode has in hand;
- the user's line that is running; or, failing all of those, whatever made its operands.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

from einkern.ir.nodes import OBSERVERS, Expr, Node

Line: TypeAlias = tuple[str, int]
Rule: TypeAlias = Callable[[Any, Any], Any]


class Origin(NamedTuple):
    line: Line | None = None  # in a gradient, the forward line. None in an op that is all einkern's own code
    derivative_of: Node | None = None
    rule: Line | None = None  # the line of a gradient rule

    @property
    def is_gradient(self) -> bool:
        return self.derivative_of is not None


Origins: TypeAlias = dict[Node, tuple[Origin, ...]]  # several, if several lines make the very same node


class Ledger:
    """`caller` finds the innermost frame of the user's, if the user's code will run."""

    def __init__(self, origins: Origins, caller: Callable[[], FrameType | None] = lambda: None) -> None:
        self.origins, self._caller = origins, caller
        self.subject: Node | None = None  # what is being rebuilt or differentiated
        self._cause: tuple[Origin, ...] = ()
        self._outside = caller()  # any other frame has been entered since the cause was set

    def note(self, node: Node) -> None:
        if _thread.ledger is not self:
            return
        frame, known = self._caller(), self.origins.get(node, ())
        line = (frame.f_code.co_filename, frame.f_lineno) if frame and frame is not self._outside else None
        if line and not self._cause:
            self.origins[node] = known if Origin(line) in known else (*known, Origin(line))
        elif not known:
            self.origins[node] = (self._cause[0]._replace(rule=line),) if line else self._inherited(node)

    def _inherited(self, node: Node) -> tuple[Origin, ...]:
        if self._cause and self._cause[0].line:
            return self._cause
        parts = [child for child in reversed(node.children) if not isinstance(child, Expr) or child.reads]
        below = [origin for part in parts for origin in self.origins.get(part, ())]
        found = max(below, key=lambda origin: (origin.line is not None, origin.is_gradient), default=Origin())
        return (self._cause[0]._replace(line=found.line) if self._cause else found,)

    @contextmanager
    def standing_for(self, node: Node, cause: tuple[Origin, ...] = ()) -> Iterator[None]:
        """What is made meanwhile has this cause, or else the origins of `node`."""
        outer = self.subject, self._cause, self._outside
        self.subject, self._cause, self._outside = node, cause or self.origins.get(node, self._cause), self._caller()
        try:
            yield
        finally:
            self.subject, self._cause, self._outside = outer

    def derivatives(self, nodes: Iterable[Node]) -> Iterator[Node]:
        for node in nodes:
            with self.standing_for(node, (first(self.origins, node)._replace(derivative_of=node),)):
                yield node


class _Thread(threading.local):
    ledger: Ledger | None = None


_thread = _Thread()


def current() -> Ledger | None:
    return _thread.ledger


@contextmanager
def keeping(ledger: Ledger) -> Iterator[Ledger]:
    outer, _thread.ledger = _thread.ledger, ledger
    OBSERVERS.append(ledger.note)
    try:
        yield ledger
    finally:
        OBSERVERS.remove(ledger.note)
        _thread.ledger = outer


def first(origins: Origins, node: Node) -> Origin:
    return origins.get(node, (Origin(),))[0]


def inheriting(rule: Rule) -> Rule:
    """`rule(node, original)`, with what it makes booked to `original`."""
    if not (ledger := _thread.ledger):
        return rule

    def booked(node: Node, original: Node) -> Any:
        with ledger.standing_for(original):
            return rule(node, original)

    return booked


def differentiating(nodes: Iterable[Node]) -> Iterable[Node]:
    """`nodes`, with what is made during the turn of each booked to its derivative."""
    return _thread.ledger.derivatives(nodes) if _thread.ledger else nodes
