"""Reverse mode, as one walk from results to sources.

Expressions and tensors are walked together, as one graph. An expression that several stages share is so
differentiated once, and the gradient is as large as the program, not as the sum of its stages' bodies.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from einkern.autodiff import derivatives, extremes, loops
from einkern.autodiff.calls import Call, Output
from einkern.autodiff.reads import Reads
from einkern.autodiff.terms import Term, summed, total, zero_like
from einkern.errors import TraceError
from einkern.ir import affine, build, traverse
from einkern.ir.nodes import Apply, Axis, Expr, Load, Node, Scan, Scanned, Scatter, Stage, Tensor


class NotDifferentiable(TraceError):
    """Raised without the user's line, which only the caller knows."""


def gradients(
    results: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    sources: Sequence[Tensor],
    batch: tuple[Axis, ...] = (),
) -> list[Tensor | None]:
    """The cotangent of each of `sources`, given those of `results`. None is zero.

    Several are found at once if there is a `batch`: new axes that lead every cotangent, given or returned.
    """
    walk = _Walk(results, sources, batch)
    for result, cotangent in zip(results, cotangents, strict=True):
        walk.give(result, cotangent)
    walk.run()
    return [walk.cotangent(source) for source in sources]


class _Walk:
    def __init__(self, results: Sequence[Node], sources: Sequence[Tensor], batch: tuple[Axis, ...]) -> None:
        self._sources: set[Node] = set(sources)
        self._batch = batch
        self._reads = Reads(batch)
        self._terms: dict[Node, list[Term]] = defaultdict(list)  # a tensor's have one axis for each of its own
        self._parts: dict[Node, dict[int, Tensor | None]] = defaultdict(dict)  # of a scan or call, by position
        # The dynamic extents that every path from the results to a node runs over, and those of the node in hand.
        self._extents: dict[Node, frozenset[Expr]] = {}
        self._behind: frozenset[Expr] = frozenset()
        self._active: dict[Node, None] = {}  # what depends on a source, leaves first
        for node in traverse.postorder(results, self._inputs):
            if node in self._sources or any(child in self._active for child in self._inputs(node)):
                self._active[node] = None

    def give(self, tensor: Tensor, cotangent: Tensor | None) -> None:
        if cotangent is not None and tensor in self._active:
            axes = build.fresh_axes(tensor.shape)
            self._add(tensor, Term(axes, Load(cotangent, (*self._batch, *axes), False), clean=not self._behind))

    def cotangent(self, tensor: Tensor) -> Tensor | None:
        if tensor not in self._terms:
            return None
        axes = tensor.axes if isinstance(tensor, Stage) else self._terms[tensor][0].domain
        value = total([self._over(axes, term) for term in self._terms[tensor]]).settled
        return self._as_tensor(axes, value)

    def run(self) -> None:
        for node in reversed(self._active):
            if node in self._sources or not (node in self._terms or node in self._parts):
                continue
            self._behind = self._extents[node]
            match node:
                case Expr():
                    self._expression(node)
                case Stage():
                    self._stage(node)
                case Scatter():
                    self._send(node.body, Term(node.over, self._read(node, node.subscripts, guarded=True)))
                case Scanned(owner, position) | Output(owner, position):
                    self._parts[owner][position] = self.cotangent(node)
                    self._reach(owner, self._behind)
                case Scan():
                    for tensor, cotangent in loops.pull_back(node, self._parts[node], self._batch, gradients):
                        self.give(tensor, cotangent)
                case Call():
                    self._call(node)

    def _inputs(self, node: Node) -> Sequence[Node]:
        """The nodes that a gradient can reach from `node`."""
        if node in self._sources or (isinstance(node, Expr | Tensor) and not node.dtype.is_float):
            return ()
        match node:
            case Call(None):
                return ()
            case Apply(op) if op in derivatives.STEPS:
                return ()
        return node.children

    def _send(self, node: Expr, term: Term | None) -> None:
        if term and node in self._active and all(axis.extent != 0 for axis in term.domain):
            self._add(node, term)

    def _add(self, node: Node, term: Term) -> None:
        """A sum over no elements sends nothing on, so its zero must not become NaN in a later derivative."""
        own = {axis.extent for axis in term.domain if isinstance(axis.extent, Expr)}
        self._reach(node, self._behind | own)
        if not term.clean and (summed_over := sorted(self._behind - own, key=str)):
            happens = build.all_of(build.apply("lt", affine.index(0), extent) for extent in summed_over)
            term = replace(term, value=build.where(happens, term.value, zero_like(term.value)))
        self._terms[node].append(term)

    def _reach(self, node: Node, extents: frozenset[Expr]) -> None:
        self._extents[node] = self._extents.get(node, extents) & extents

    def _expression(self, node: Expr) -> None:
        terms = _merged(self._terms.pop(node))
        if isinstance(node, Load):
            self._terms[node.tensor] += [self._reads.pull_back(node, term) for term in terms]
            self._reach(node.tensor, self._behind)
            return
        assert isinstance(node, Apply)
        if not self._reads.overlaps(node):
            terms = _merged([self._reads.sum_to(node, term) for term in terms])
        for term in terms:
            for position, arg in enumerate(node.args):
                if arg in self._active:
                    self._send(arg, derivatives.pull_back(node, position, term))

    def _stage(self, stage: Stage) -> None:
        if not stage.over:
            term = total([self._over(stage.axes, term) for term in self._terms[stage]])
            used = stage.body.axes | term.value.axes | term.live.axes
            domain = tuple(axis for axis in stage.axes if axis.extent != 1 or axis in used)
            self._send(stage.body, Term(domain, term.value, term.live, term.exact, term.clean))
            return
        term = Term((*stage.axes, *stage.over), self._read(stage, stage.axes))
        if stage.combiner == "mul":
            term = term.times(loops.product_of_others(stage))
        elif stage.combiner != "add":
            first = Load(extremes.first_extreme(stage), stage.axes, False)
            term = term.only(build.apply("eq", first, extremes.narrow_position(stage.over)))
        self._send(stage.body, term)

    def _call(self, call: Call) -> None:
        assert call.rule
        below = traverse.postorder(
            call.children, lambda node: self._inputs(node) if node in self._active and node not in call.inputs else ()
        )
        if any(node in self._sources and node not in call.inputs for node in below):
            raise NotDifferentiable(
                "an op with a gradient rule of its own closes over a value that is being differentiated, "
                "for which the rule gives nothing; pass the value as an argument"
            )
        cotangents = [self._parts[call].get(position) for position in range(len(call.outputs))]
        for tensor, cotangent in zip(call.inputs, call.rule(call, cotangents, self._batch), strict=True):
            self.give(tensor, cotangent)

    def _read(self, tensor: Tensor, subscripts: Sequence[Expr], guarded: bool = False) -> Expr:
        cotangent = self.cotangent(tensor)
        assert cotangent
        return build.load(cotangent, (*self._batch, *subscripts), guarded)

    def _over(self, axes: tuple[Axis, ...], term: Term) -> Term:
        """A tensor's cotangent with its axes renamed."""
        used = term.value.axes | term.live.axes
        if all(old is new or old not in used for old, new in zip(term.domain, axes, strict=True)):
            return Term(axes, term.value, term.live, term.exact, term.clean)
        subscripts = [affine.index(0) if axis.extent == 1 else axis for axis in axes]
        value = Load(self._as_tensor(term.domain, term.settled), (*self._batch, *subscripts), False)
        return summed(axes, value, has_gaps=term.live is not build.TRUE)

    def _as_tensor(self, axes: tuple[Axis, ...], value: Expr) -> Tensor:
        stage = build.elementwise((*self._batch, *axes), value)
        if isinstance(value, Load) and (value.subscripts, value.tensor.shape) == (stage.axes, stage.shape):
            return value.tensor
        return stage


def _merged(terms: Sequence[Term]) -> list[Term]:
    """One term for each domain."""
    groups: dict[frozenset[Axis], list[Term]] = defaultdict(list)
    for term in terms:
        groups[frozenset(term.domain)].append(term)
    return [total(group) for group in groups.values()]
