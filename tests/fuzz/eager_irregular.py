"""`eager.py` with ranges, indexed writes, sorts and while loops. It too imports nothing from einkern."""

import builtins
import functools
import itertools
import math

import numpy as np
import torch
from fuzz import eager
from fuzz.eager import Key, Value, free_in, reached

_ABSURD = 1 << 20  # no axis is this long, and a range that may be is always read without padding


def __getattr__(name):
    return getattr(eager, name)


def _lift(x):
    return x if isinstance(x, Value) else Value(torch.tensor(x))


class Range(Value):
    def __init__(self, start, stop):
        rows = free_in(start, stop)
        first, last = (_lift(end).full(rows).long()[..., None] for end in (start, stop))
        is_run = (first < last) & reached(rows, 1)
        if (is_run & (last.double() - first.double() > _ABSURD)).any() or (is_run & (first > _ABSURD)).any():
            raise IndexError("out of bounds")
        length = torch.where(is_run, last - first, 0)
        self.key = Key(builtins.max([1, *length.flatten().tolist()]))
        super().__init__(first + torch.arange(self.key.extent), (*rows, self.key))
        self.key.reached = Value(torch.arange(self.key.extent) < length, self.free)


def index(name, extent=None, start=0, stop=None):
    return eager.index(name, extent) if stop is None else Range(start, stop)


def _reduction(name, over_ranges):
    """`over_ranges` reduces the last axis of some terms, of which it is told which ones count."""

    def reduce(x, axis=None, keepdims=False, over=(), **options):
        x = _lift(x)
        if x.free and not over:
            return Value(getattr(eager, name)(Value(x.data), len(x.free) + axis, keepdims).data, x.free)
        if not builtins.any(isinstance(i, Range) for i in over):
            return getattr(eager, name)(x, axis, keepdims, over)
        gone = [i.key for i in over]
        free = [key for key in free_in(x, *over) if key not in gone]
        terms = x.full([*free, *gone])
        counts = reached([*free, *gone]).expand(terms.shape).flatten(len(free))
        result = over_ranges(terms.flatten(len(free)), counts, **options)
        if name.startswith("arg"):
            result = torch.where(counts.any(-1), over[0].full([*free, *gone])[..., 0] + result, -1)
        return Value(result, free)

    return reduce


def _worst(x, greatest):
    """What loses to everything in a search for the `greatest`, or else for the least."""
    if x.dtype == torch.bool:
        return not greatest
    limits = (-math.inf, math.inf) if x.is_floating_point() else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return limits[not greatest]


def _position(greatest, x, counts):
    x = torch.where(counts, x, _worst(x, greatest))
    return (torch.argmax if greatest else torch.argmin)(x.byte() if x.dtype == torch.bool else x, -1)


def _extreme(greatest, x, counts, initial=None):
    x = torch.where(counts, x, _worst(x, greatest))
    if initial is not None:
        x = torch.cat([torch.full_like(x[..., :1], initial), x], -1)
    return x.gather(-1, _position(greatest, x, torch.tensor(True))[..., None])[..., 0]


def _sum(x, counts):
    return torch.where(counts, x, 0).sum(-1)


def _prod(x, counts):
    """By halves, whose derivatives of every order are right at zeros."""
    x = torch.where(counts, x if x.is_floating_point() else x.long(), 1)  # as torch.prod widens
    while x.shape[-1] > 1:
        x = torch.nn.functional.pad(x, [0, x.shape[-1] % 2], value=1)
        x = x[..., ::2] * x[..., 1::2]
    return x[..., 0]


def _mean(x, counts):
    return _sum(x, counts) / counts.sum(-1)


def _var(x, counts):
    return _mean(torch.where(counts, x - _mean(x, counts)[..., None], 0) ** 2, counts)


for _name, _function in {
    "sum": _sum,
    "prod": _prod,
    "mean": _mean,
    "var": _var,
    "std": lambda x, counts: _var(x, counts).sqrt(),
    "logsumexp": lambda x, counts: torch.where(counts, x, -math.inf).logsumexp(-1),
    "any": lambda x, counts: (x & counts).any(-1),
    "all": lambda x, counts: (x | ~counts).all(-1),
    "max": functools.partial(_extreme, True),
    "min": functools.partial(_extreme, False),
    "argmax": functools.partial(_position, True),
    "argmin": functools.partial(_position, False),
}.items():
    globals()[_name] = _reduction(_name, _function)

_WRITES = {
    "set": lambda x, counts: x.gather(-1, counts.sum(-1, keepdim=True) - 1)[..., 0],
    "add": _sum,
    "multiply": _prod,
    "max": functools.partial(_extreme, True),
    "min": functools.partial(_extreme, False),
}


class _Writes:
    """`x.at`, and then `x.at[subscripts]`."""

    def __init__(self, x, subscripts=None):
        self.x, self.subscripts = x, subscripts

    def __getitem__(self, subscripts):
        return _Writes(self.x, subscripts)

    def __getattr__(self, name):
        return functools.partial(_write, _WRITES[name], self.x, self.subscripts)


Value.at = property(_Writes)


def _write(combine, x, subscripts, value, over=(), mode="raise"):
    value, gone = _lift(value).astype(x.dtype), [i.key for i in over]
    keys, places, inside = x.locate(subscripts, mode == "raise", [value, *over])
    rank, free = inside.ndim - len(keys), [key for key in keys if key not in gone]
    old, flat = x.full(free), torch.tensor(0)
    own = [Value(torch.arange(key.extent), [key]).spread(keys, rank) for key in free]
    for place, size in zip([*own, *places], old.shape, strict=True):
        flat = flat * size + place

    def in_order(data):
        return Value(data.expand(inside.shape), keys).full([*free, *gone]).flatten()

    lands = in_order(inside & reached(keys, rank))
    flat, terms = in_order(flat)[lands], in_order(value.spread(keys, rank))[lands]
    return Value(_combined(combine, old.flatten(), flat, terms).reshape(old.shape), free)


def _combined(combine, old, places, terms):
    """Each place that is hit gets a row: its old value, and then its terms in order."""
    if not len(places):
        return old
    places, order = places.sort(stable=True)
    hit, lengths = places.unique_consecutive(return_counts=True)
    columns = torch.arange(lengths.max())
    rows = terms[order][((lengths.cumsum(0) - lengths)[:, None] + columns).clamp(max=len(places) - 1)]
    counts = torch.arange(len(columns) + 1) <= lengths[:, None]
    return old.index_put((hit,), combine(torch.cat([old[hit][:, None], rows], -1), counts).to(old.dtype))


def _axis(x, axis):
    return len(x.free) + axis % len(x.shape)


def _keys(x):
    """For NumPy, which puts NaN last and takes the two zeros for equal."""
    return (x.data.detach().double() if x.dtype.is_floating_point else x.data.long()).numpy()


def argsort(x, axis=-1, descending=False):
    ranks = np.unique(_keys(x), return_inverse=True)[1].reshape(x.data.shape)
    return Value(torch.tensor(np.argsort(-ranks if descending else ranks, _axis(x, axis), stable=True)), x.free)


def take_along_axis(x, positions, axis):
    free = free_in(x, positions)
    data, places, along = x.full(free), positions.full(free).long(), len(free) + axis % len(x.shape)
    if ((places < 0) | (places >= data.shape[along])).any():
        raise IndexError("out of bounds")
    return Value(data.take_along_dim(places, along), free)


def sort(x, axis=-1, descending=False):
    return take_along_axis(x, argsort(x, axis, descending), axis)


def top_k(x, k, axis=-1, largest=True):
    positions = Value(argsort(x, axis, largest).data.narrow(_axis(x, axis), 0, k), x.free)
    return take_along_axis(x, positions, axis), positions


def searchsorted(a, v, side="left"):
    return Value(torch.tensor(np.searchsorted(_keys(a), _keys(v), side)), v.free)


def nonzero(x, size, fill_value=0):
    places = torch.cat([x.data.nonzero(), torch.full((size, x.data.ndim), fill_value)])[:size]
    return tuple(map(Value, places.unbind(1)))


def while_loop(cond, body, init, max_steps=None):
    """Runs each value of the free indices on its own, so only the carry, which is a tuple, may have any."""
    free, lanes = free_in(*init), []
    sizes = [key.extent for key in free]
    for point in itertools.product(*map(range, sizes)):
        carry, steps = tuple(Value(_lift(x).full(free)[point]) for x in init), 0
        while steps != max_steps and cond(carry).data:
            carry, steps = body(carry), steps + 1
        lanes.append(carry)
    stacks = [torch.stack([x.data for x in leaf]) for leaf in zip(*lanes, strict=True)]
    return tuple(Value(data.reshape([*sizes, *data.shape[1:]]), free) for data in stacks)
