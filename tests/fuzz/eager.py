"""The notation once more, run eagerly by PyTorch. It imports nothing from einkern, and has what random programs use.

A value is a tensor with one leading axis for each free index. Gradients are PyTorch's own.
"""

import builtins
import functools
import math
import operator

import ml_dtypes
import numpy as np
import torch

_OPERATORS = "add sub mul truediv mod pow and or xor lshift rshift lt le gt ge eq ne neg abs invert"
_FUNCTIONS = "maximum minimum sign floor ceil round exp expm1 log log1p sqrt rsqrt sin cos tanh sigmoid erf"
_REDUCTIONS = "sum prod mean logsumexp argmax argmin any all"


def run(function, arrays):
    torch.set_num_threads(1)
    values = [Value(_from_numpy(x)) if hasattr(x, "dtype") else x for x in arrays]
    return [_to_numpy(result.data.detach()) for result in function(*values)]


def _from_numpy(x):
    return torch.tensor(np.array(x, np.int64 if x.dtype.kind == "i" else np.float64)).to(getattr(torch, x.dtype.name))


def _to_numpy(x):
    return x.float().numpy().astype(ml_dtypes.bfloat16) if x.dtype == torch.bfloat16 else x.numpy()


class Value:
    def __init__(self, data, free=(), fill=None):
        self.data, self.free, self.fill = data, tuple(free), fill

    shape = property(lambda self: tuple(self.data.shape[len(self.free) :]))
    dtype = property(lambda self: self.data.dtype)

    def spread(self, free, rank=None):
        """The data with an axis for each of `free`, of size 1 if it lacks that index, then `rank` positional axes."""
        own = [key for key in free if key in self.free]
        data = self.data.permute([*map(self.free.index, own), *range(len(own), self.data.ndim)])
        leading = [key.extent if key in own else 1 for key in free]
        rank = rank or len(self.shape)
        data = data.reshape([*leading, *[1] * (rank - len(self.shape)), *self.shape])
        if data.is_floating_point() and builtins.any(key.reached for key in free):
            return torch.where(reached(free, rank), data, 0)  # no NaN beyond a range gets in, or back in a gradient
        return data

    def full(self, free):
        return self.spread(free).expand([*(key.extent for key in free), *self.shape])

    def astype(self, dtype):
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        if self.dtype.is_floating_point and not dtype.is_floating_point and dtype != torch.bool:
            return Value(self.data.double().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype), self.free)
        return Value(self.data.to(dtype), self.free)

    def padded(self, fill):
        return Value(self.data, self.free, fill)

    def reshape(self, shape):
        return Value(self.data.reshape(shape))

    def transpose(self, order):
        return Value(self.data.permute(order))

    def __getitem__(self, subscripts):
        free, places, inside = self.locate(subscripts, checked=self.fill is None)
        if not self.data.numel():
            return Value(self.data.new_full(inside.shape, self.fill or 0), free)
        rank = inside.ndim - len(free)
        own = [Value(torch.arange(key.extent), [key]).spread(free, rank) for key in self.free]
        data = self.data[(*own, *places)].expand(inside.shape)
        return Value(data if self.fill is None else torch.where(inside, data, data.new_tensor(self.fill)), free)

    def locate(self, subscripts, checked, others=()):
        """The free indices of what is selected, its place on each axis, and whether that place was in bounds."""
        subscripts = subscripts if isinstance(subscripts, tuple) else (subscripts,)
        subscripts = _without_slices(subscripts, self.shape, wraps=checked)
        free = free_in(self, *others, *subscripts)
        shape = torch.broadcast_shapes(*(subscript.shape for subscript in subscripts))
        places = [subscript.spread(free, len(shape)).long() for subscript in subscripts]
        inside = torch.ones([*(key.extent for key in free), *shape], dtype=torch.bool)
        for place, size in zip(places, self.shape, strict=True):
            inside = inside & (place >= 0) & (place < size)
        if checked and (~inside & reached(free, len(shape))).any():
            raise IndexError("out of bounds")
        return free, [place.clamp(0, size - 1) for place, size in zip(places, self.shape, strict=True)], inside


def _without_slices(subscripts, shape, wraps):
    """A value for every axis. They broadcast to the shape that NumPy selects."""
    subscripts = [*subscripts, *[slice(None)] * (len(shape) - len(subscripts))]
    picked = [axis for axis, subscript in enumerate(subscripts) if not isinstance(subscript, slice)]
    block = builtins.max(
        (len(x.shape) for x in subscripts if isinstance(x, Value) and not isinstance(x, Index)), default=0
    )
    before = picked[0] if picked and picked[-1] - picked[0] < len(picked) else 0
    slices, seen, values = len(shape) - len(picked), 0, []
    for subscript, size in zip(subscripts, shape, strict=True):
        if isinstance(subscript, slice):
            seen += 1
            value = Value(torch.tensor(range(size)[subscript], dtype=torch.int64))
            after = slices - seen + block * (seen <= before)
        elif isinstance(subscript, Value):
            value, after = subscript.taking(size) if isinstance(subscript, Index) else subscript, slices - before
        else:
            value, after = Value(torch.tensor(subscript + size * (wraps and subscript < 0))), 0
        values.append(Value(value.data.reshape([*value.data.shape, *[1] * after]), value.free))
    return values


class Key:
    """What makes an index itself. An index cannot serve, since `==` compares its values.

    That of a range is as long as its longest row, and has a value which says what points each row has `reached`.
    """

    def __init__(self, extent):
        self.extent, self.reached = extent, None


def reached(free, rank=0):
    """Whether each point lies within all the ranges among `free`."""
    masks = [key.reached.spread(free, rank) for key in free if key.reached]
    return functools.reduce(operator.and_, masks, torch.tensor(True))


class Index(Value):
    def __init__(self, name, extent=None):
        self.key = Key(extent)
        self.free = (self.key,)

    data = property(lambda self: torch.arange(self.key.extent))

    def taking(self, extent):
        self.key.extent = extent if self.key.extent is None else self.key.extent
        return self


def free_in(*operands):
    return tuple(dict.fromkeys(key for x in operands if isinstance(x, Value) for key in x.free))


def _elementwise(function):
    def apply(*operands):
        values = [x for x in operands if isinstance(x, Value)]
        free, rank = free_in(*values), builtins.max(len(x.shape) for x in values)
        dtype = functools.reduce(torch.promote_types, [x.dtype for x in values])
        tensors = [
            x.spread(free, rank).to(dtype) if isinstance(x, Value) else torch.tensor(x, dtype=dtype) for x in operands
        ]
        return Value(function(*tensors), free)

    return apply


for _name in _OPERATORS.split():
    _apply = _elementwise(getattr(operator, f"__{_name}__"))
    setattr(Value, f"__{_name}__", _apply)
    setattr(Value, f"__r{_name}__", lambda self, other, apply=_apply: apply(other, self))
Value.__floordiv__ = _elementwise(lambda a, b: torch.div(a, b, rounding_mode="floor"))
Value.__rfloordiv__ = _elementwise(lambda a, b: torch.div(b, a, rounding_mode="floor"))
Value.__matmul__ = lambda a, b: Value(a.data @ b.data)

for _name in _FUNCTIONS.split():
    globals()[_name] = _elementwise(getattr(torch, _name))

index = Index


def clip(x, low, high):
    return _elementwise(lambda x, low, high: torch.minimum(torch.maximum(x, low), high))(x, low, high)


def where(condition, yes, no):
    return _elementwise(lambda condition, yes, no: torch.where(condition != 0, yes, no))(condition, yes, no)


def tensor(indices, value):
    return Value(value.full([i.key for i in indices]))


def _reduction(function):
    """`function` reduces the last axis, into which all the reduced ones are flattened in row-major order."""

    def reduce(x, axis=None, keepdims=False, over=None):
        if over:
            gone = [i.key for i in over]
            free = [key for key in x.free if key not in gone]
            return Value(function(x.full([*free, *gone]).flatten(len(free))), free)
        axes = range(len(x.shape)) if axis is None else sorted(np.atleast_1d(axis).tolist())
        kept = [n for n in range(len(x.shape)) if n not in axes]
        sizes = [*(x.shape[n] for n in kept), math.prod(x.shape[n] for n in axes)]
        data = function(x.data.permute([*kept, *axes]).reshape(sizes))
        return Value(data.reshape([1 if n in axes else size for n, size in enumerate(x.shape)]) if keepdims else data)

    return reduce


for _name in _REDUCTIONS.split():
    globals()[_name] = _reduction(functools.partial(getattr(torch, _name), dim=-1))
var = _reduction(lambda x: x.var(-1, correction=0) if x.numel() else x.sum(-1))
# By way of its position, so that the first extreme takes all of the gradient.
max = _reduction(lambda x: x.gather(-1, x.argmax(-1, keepdim=True))[..., 0])
min = _reduction(lambda x: x.gather(-1, x.argmin(-1, keepdim=True))[..., 0])


def concatenate(parts, axis):
    return Value(torch.cat([part.data for part in parts], axis))


def stack(parts, axis):
    return Value(torch.stack([part.data for part in parts], axis))


def cumsum(x, axis):
    return Value(x.data.cumsum(axis))


def einsum(subscripts, *operands):
    return Value(torch.einsum(subscripts, *(x.data for x in operands)))


def scatter_add(shape, subscripts, value, over):
    free = [i.key for i in over]
    places = tuple(subscript.full(free) for subscript in subscripts)
    return Value(torch.zeros(shape, dtype=value.dtype).index_put(places, value.full(free), accumulate=True))


def scan(step, carry, xs, reverse):
    ys = [None] * xs.shape[0]
    for t in sorted(range(xs.shape[0]), reverse=reverse):
        carry, ys[t] = step(carry, Value(xs.data[t]))
    if not ys:  # each step would give something like the carry
        like = (carry[0] if isinstance(carry, tuple) else carry).data
        return carry, Value(like.new_empty((0, *like.shape)))
    return carry, stack(ys, 0)


def arange(length):
    return Value(torch.arange(length))


class op:
    """A function of two values, with a rule."""

    def __init__(self, function):
        self.function = function

    def defvjp(self, rule):
        self.rule = rule

    def __call__(self, *values):
        class Ruled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, *inputs):
                output = self.function(*map(Value, inputs)).data
                ctx.save_for_backward(output, *inputs)
                return output

            @staticmethod
            def backward(ctx, cotangent):
                return tuple(x.data for x in self.rule(*map(Value, (cotangent, *ctx.saved_tensors))))

        return Value(Ruled.apply(*(x.data for x in values)))


def vmap(function, in_axis, out_axis):
    def mapped(*xs):
        rows = zip(*(x.data.unbind(in_axis) for x in xs), strict=True)
        return stack([function(*map(Value, row)) for row in rows], out_axis)

    return mapped


def vjp(function, *primals):
    leaves = [x.data.clone() if x.data.requires_grad else x.data.clone().requires_grad_() for x in primals]
    results = function(*map(Value, leaves))

    def pullback(cotangents):
        pairs = [(y.data, dy.data) for y, dy in zip(results, cotangents, strict=True) if y.data.requires_grad]
        ys, dys = zip(*pairs, (leaves[0] * 1, torch.zeros_like(leaves[0])), strict=True)  # never none at all
        return [Value(x) for x in torch.autograd.grad(ys, leaves, dys, create_graph=True, materialize_grads=True)]

    return results, pullback
