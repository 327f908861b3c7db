"""Ops inside `numba.njit` code: their typing, and the code of a call. `call_sites` has the rest."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types

from einkern.errors import EinkernError
from einkern.interop.call_sites import ENTRY_HEAD, MOST_CHECKS, CallSite, Slot
from einkern.interop.releases import private_parts_of
from einkern.ir.dtypes import BOOL, FLOAT64, INT64
from einkern.jit.op import Op
from einkern.language.checks import PASSED
from einkern.language.operands import element_type
from einkern.language.tree import flatten, map_leaves
from einkern.runtime.native import native

with private_parts_of(numba):
    from numba.core import cgutils
    from numba.core.errors import TypingError
    from numba.core.imputils import lower_builtin
    from numba.core.typing.templates import AbstractTemplate, signature
    from numba.np.arrayobj import _empty_nd_impl
    from numba.np.numpy_support import from_dtype

_WORD = ir.IntType(64)


@functools.cache  # compiled code points into what this makes, and Numba never unloads that code
def type_of(op: Op) -> Any:
    calls: dict[Any, _Call] = {}

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = op
        prefer_literal = True

        def generic(self, args: tuple[Any, ...], kws: dict[str, Any]) -> Any:
            names = [*(f"_{position}" for position in range(len(args))), *kws]
            kinds = (*args, *kws.values())
            try:
                call = _Call(op, kinds, list(kws))
            except EinkernError as problem:
                raise TypingError(str(problem)) from None
            calls.setdefault((kinds, *names), call)
            parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
            return signature(call.result, *kinds).replace(pysig=inspect.Signature(parameters))

        @classmethod
        def get_impl_key(cls, sig: Any) -> Any:
            return calls[sig.args, *sig.pysig.parameters].key

    return types.Function(Template)


class _Leaf:
    """An array or number among a call's arguments, and the way to it through tuples."""

    def __init__(self, kind: Any, path: tuple[int, ...]) -> None:
        self.kind, self.path = kind, path


class _Bound(NamedTuple):
    """An array or number as a kernel takes it. All are words."""

    address: Any
    shape: Sequence[Any] = ()
    strides: Sequence[Any] = ()


class _Call:
    """One op at one list of Numba's types. The last of them are passed by these `keywords`."""

    def __init__(self, op: Op, kinds: tuple[Any, ...], keywords: list[str]) -> None:
        trees = [_tree(kind, (position,)) for position, kind in enumerate(kinds)]
        count = len(kinds) - len(keywords)
        kwargs = dict(zip(keywords, trees[count:], strict=True))
        out = kwargs.pop("out", None)
        inputs, constants = op._parameters.split(tuple(trees[:count]), kwargs)
        flat, self._inputs = op._parse(*op._parameters.join(inputs, map_leaves(_constant, constants)))
        self._outputs: list[_Leaf] = flatten(out)[0]
        if not all(isinstance(leaf.kind, types.Array) and leaf.kind.mutable for leaf in self._outputs):
            raise TypingError(f"`out` of {flat.name} must hold writable arrays")
        self._out = None if out is None else count + keywords.index("out")
        self._site = site = CallSite(
            flat, list(map(_slot, self._inputs)), None if out is None else map_leaves(_slot, out)
        )
        self._fresh = [types.Array(from_dtype(slot.dtype.numpy), slot.rank, "C") for slot in site.fresh]
        self.result = _result_type(site.assemble(self._fresh)) if self._out is None else kinds[self._out]
        self.key = self.lower
        lower_builtin(self.key, types.VarArg(types.Any))(self.lower)

    def lower(self, context: Any, builder: Any, sig: Any, args: Sequence[Any]) -> Any:
        site, leaves = self._site, [*self._inputs, *self._outputs]
        bound = [_bind(context, builder, leaf, args) for leaf in leaves]
        key = _words(builder, list(_key(builder, bound, site.slots, len(self._inputs))))
        entry = self._find(context, builder, key)

        sizes = (_cell(builder, entry, place) for place in range(ENTRY_HEAD + site.key_words, 1 << 20))
        fresh = [
            _empty_nd_impl(context, builder, kind, [next(sizes) for _ in range(kind.ndim)]) for kind in self._fresh
        ]
        outcomes = _words(builder, [_WORD(PASSED)] * MOST_CHECKS)
        addresses = _words(
            builder,
            [
                *(each.address for each in bound),
                *(builder.ptrtoint(array.data, _WORD) for array in fresh),
                *(builder.ptrtoint(builder.gep(outcomes, [_WORD(at)]), _WORD) for at in range(MOST_CHECKS)),
            ],
        )
        owned = [(kind, array._getvalue()) for kind, array in zip(self._fresh, fresh, strict=True)]

        launcher, outputs = _cell(builder, entry, 1), _cell(builder, entry, 2)
        ran = cgutils.alloca_once_value(builder, cgutils.false_bit)
        builder.store(cgutils.false_bit, ran)
        with builder.if_then(cgutils.is_not_null(builder, launcher), likely=True):
            enter = ir.FunctionType(ir.IntType(32), [_WORD, _WORD.as_pointer(), _WORD, _WORD]).as_pointer()
            callee = builder.bitcast(context.add_dynamic_addr(builder, native().enter, "einkern"), enter)
            status = builder.call(callee, [launcher, addresses, _WORD(len(self._inputs)), outputs])
            builder.store(cgutils.is_not_null(builder, status), ran)
        with builder.if_then(builder.not_(builder.load(ran)), likely=False):
            _ask_python(context, builder, site.callbacks["run"], [entry, addresses], owned)
        failures = [builder.icmp_signed("!=", _cell(builder, outcomes, at), _WORD(PASSED)) for at in range(MOST_CHECKS)]
        with builder.if_then(functools.reduce(builder.or_, failures), likely=False):
            _ask_python(context, builder, site.callbacks["verify"], [entry, outcomes], owned)

        if self._out is None:
            return _result_value(context, builder, self.result, iter([value for _, value in owned]))
        context.nrt.incref(builder, self.result, args[self._out])
        return args[self._out]

    def _find(self, context: Any, builder: Any, key: Any) -> Any:
        """The site's entry for `key`. Python makes one the first time."""
        site = self._site
        head = builder.bitcast(context.add_dynamic_addr(builder, site.head_address, "einkern"), _WORD.as_pointer())
        before = builder.block
        walk, compare, add, found = (builder.append_basic_block(name) for name in ("walk", "compare", "add", "found"))
        builder.branch(walk)

        builder.position_at_end(walk)
        link = builder.phi(head.type)
        entry = builder.inttoptr(builder.load_atomic(link, "acquire", 8), head.type)
        builder.cbranch(cgutils.is_null(builder, entry), add, compare)

        builder.position_at_end(compare)
        pairs = [(_cell(builder, entry, ENTRY_HEAD + at), _cell(builder, key, at)) for at in range(site.key_words)]
        same = functools.reduce(builder.and_, [builder.icmp_signed("==", *pair) for pair in pairs], cgutils.true_bit)
        builder.cbranch(same, found, walk)

        builder.position_at_end(add)
        _ask_python(context, builder, site.callbacks["add"], [key], [])
        for source, block in ((head, before), (entry, compare), (head, builder.block)):
            link.add_incoming(source, block)
        builder.branch(walk)
        builder.position_at_end(found)
        return entry


def _tree(kind: Any, path: tuple[int, ...]) -> Any:
    if isinstance(kind, types.BaseTuple):
        parts = [_tree(part, (*path, position)) for position, part in enumerate(kind)]
        return kind.instance_class(*parts) if isinstance(kind, types.BaseNamedTuple) else tuple(parts)
    return None if kind is types.none else _Leaf(kind, path)


def _constant(leaf: _Leaf) -> Any:
    if not isinstance(leaf.kind, types.Literal):
        raise TypingError(
            f"in njit code, an op's constant must be a literal int, bool or str, not {leaf.kind};"
            " fix any other outside, as in `ek.op(lambda x: f(x, eps=1e-5))`"
        )
    return leaf.kind.literal_value


def _slot(leaf: _Leaf) -> Slot:
    """Numba's float64, int64 and bool stand for Python's numbers, and its other scalars for NumPy's."""
    kind = types.unliteral(leaf.kind)
    if isinstance(kind, types.Array):
        return Slot(element_type(str(kind.dtype)), kind.ndim)
    if not isinstance(kind, types.Number | types.Boolean):
        raise TypingError(f"in njit code, an op takes arrays, numbers, None and tuples of them, not {kind}")
    dtype = element_type(str(kind))
    return Slot(dtype, 0, weak=dtype in (BOOL, INT64, FLOAT64))


def _result_type(results: Any) -> Any:
    if isinstance(results, dict):
        raise TypingError("in njit code, an op cannot return a dict")
    if isinstance(results, list | tuple):
        return types.BaseTuple.from_types(
            list(map(_result_type, results)), type(results) if hasattr(results, "_fields") else None
        )
    return types.none if results is None else results


def _result_value(context: Any, builder: Any, kind: Any, arrays: Iterator[Any]) -> Any:
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder, kind, [_result_value(context, builder, part, arrays) for part in kind])
    return context.get_dummy_value() if kind is types.none else next(arrays)


def _bind(context: Any, builder: Any, leaf: _Leaf, args: Sequence[Any]) -> _Bound:
    value = functools.reduce(builder.extract_value, leaf.path[1:], args[leaf.path[0]])
    if isinstance(leaf.kind, types.Array):
        array = context.make_array(leaf.kind)(context, builder, value)
        sizes = (cgutils.unpack_tuple(builder, part, leaf.kind.ndim) for part in (array.shape, array.strides))
        return _Bound(builder.ptrtoint(array.data, _WORD), *sizes)
    kind = types.unliteral(leaf.kind)
    stored = context.get_value_as_data(builder, kind, context.cast(builder, value, leaf.kind, kind))
    place = cgutils.alloca_once(builder, stored.type)
    builder.store(stored, place)
    return _Bound(builder.ptrtoint(place, _WORD))


def _key(builder: Any, bound: Sequence[_Bound], slots: Sequence[Slot], inputs: int) -> Iterator[Any]:
    """As `CallSite` reads it."""
    spans = []
    for (address, shape, strides), slot in zip(bound, slots, strict=True):
        yield from (builder.and_(address, _WORD(slot.dtype.size - 1)), *shape, *strides)
        low, high = address, builder.add(address, _WORD(slot.dtype.size))
        for size, stride in zip(shape, strides, strict=True):
            reach = builder.mul(builder.sub(size, _WORD(1)), stride)
            is_back = builder.icmp_signed("<", reach, _WORD(0))
            low = builder.select(is_back, builder.add(low, reach), low)
            high = builder.select(is_back, high, builder.add(high, reach))
        spans.append((address, low, high))
    for position, (address, low, high) in list(enumerate(spans))[inputs:]:
        for other, start, end in spans[:position]:
            meets = builder.and_(builder.icmp_unsigned("<", low, end), builder.icmp_unsigned("<", start, high))
            relation = builder.select(builder.icmp_unsigned("==", address, other), _WORD(1), _WORD(2))
            yield builder.select(meets, relation, _WORD(0))


def _words(builder: Any, values: Sequence[Any]) -> Any:
    words = cgutils.alloca_once(builder, _WORD, size=max(len(values), 1))
    for at, value in enumerate(values):
        builder.store(value, builder.gep(words, [_WORD(at)]))
    return words


def _cell(builder: Any, words: Any, at: int) -> Any:
    return builder.load(builder.gep(words, [_WORD(at)]))


def _ask_python(context: Any, builder: Any, callback: Any, pointers: Sequence[Any], owned: Sequence[Any]) -> None:
    """Calls `callback` on addresses. If it raises, releases the `owned` values and passes the exception on."""
    api = context.get_python_api(builder)
    state = api.gil_ensure()
    numbers = [api.long_from_ssize_t(builder.ptrtoint(pointer, _WORD)) for pointer in pointers]
    result = api.call_function_objargs(context.add_dynamic_addr(builder, id(callback), "einkern"), numbers)
    for reference in (*numbers, result):
        api.decref(reference)
    api.gil_release(state)
    with builder.if_then(cgutils.is_null(builder, result), likely=False):
        for kind, value in owned:
            context.nrt.decref(builder, kind, value)
        context.call_conv.return_exc(builder)
