"""Runs an op on the GPU and compares it with the interpreter."""

import os

import numpy as np

import einkern as ek
from einkern.language.tree import flatten, map_leaves
from einkern.runtime.cuda import pool

ON_HARDWARE = os.environ.get("EINKERN_TEST_GPU") == "1"
WITH_PYTORCH = os.environ.get("EINKERN_TEST_GPU") == "pytorch"

# As a share of the largest element. A half result rounds once, and may land on the other side of a tie.
TOLERANCES = {"float64": 1e-12, "float32": 4e-6, "float16": 2.0**-10, "bfloat16": 2.0**-7}


class Foreign:
    """Another library's array on a GPU, with the strides and the alignment of the NumPy array that it copies."""

    def __init__(self, array, stream=None):
        reaches = [stride * max(size - 1, 0) for stride, size in zip(array.strides, array.shape, strict=True)]
        start = -sum(reach for reach in reaches if reach < 0)
        start += (array.ctypes.data - start) % 16
        memory = np.zeros(start + sum(reach for reach in reaches if reach > 0) + array.itemsize, np.uint8)
        if array.size:
            np.ndarray(array.shape, array.dtype, memory, start, array.strides)[...] = array
        self.memory = ek.to_device(memory, "cuda")
        address = self.memory.__cuda_array_interface__["data"][0] + start
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "strides": array.strides,
            "typestr": array.dtype.str,
            "data": (address, False),
            "stream": stream,
        }

    def view(self, offset=0, **changes):
        """The same memory from `offset` bytes on, with other entries in its interface."""
        other = object.__new__(Foreign)
        other.memory, interface = self.memory, self.__cuda_array_interface__
        other.__cuda_array_interface__ = interface | {"data": (interface["data"][0] + offset, False)} | changes
        return other


def allocate_exactly(monkeypatch):
    """Every array is new memory of its exact size, so that no slack or stale data hides a fault."""
    take = pool.Pool.take
    monkeypatch.setattr(pool, "size_class", lambda size: max(size, 1))
    monkeypatch.setattr(pool.Pool, "take", lambda self, size: self.release() or take(self, size))


def on_gpu(arguments):
    """`to_device` would close the gaps in a view, so those go as foreign arrays."""

    def move(leaf):
        is_view = isinstance(leaf, np.ndarray) and not (leaf.flags.forc and leaf.ctypes.data % 16 == 0)
        return Foreign(leaf) if is_view and leaf.dtype.kind != "V" else ek.to_device(leaf, "cuda")

    return map_leaves(move, arguments)


def run(op, *arguments, **constants):
    results = op(*on_gpu(arguments), **constants)
    assert all(result.device == "cuda:0" for result in flatten(results)[0])
    return ek.to_device(results, "cpu")


def assert_close(found, wanted, tolerance=None):
    for got, want in zip(flatten(found)[0], flatten(wanted)[0], strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.name not in TOLERANCES:
            np.testing.assert_array_equal(got, want)
            continue
        share = TOLERANCES[want.dtype.name] if tolerance is None else tolerance
        got, want = got.astype("float64"), want.astype("float64")
        np.testing.assert_allclose(got, want, rtol=share, atol=share * np.abs(want[np.abs(want) < 1e6]).max(initial=0))


def check(function, *arguments, tolerance=None):
    op = ek.op(function)
    assert_close(run(op, *arguments), op.reference(*arguments), tolerance)
    return op


def with_gradients(function, *floats):
    """A function that also gives the gradient of each argument, and its arguments, which begin with a cotangent."""
    first = flatten(ek.op(function).reference(*floats))[0][0]
    cotangent = np.asarray(np.random.default_rng(1).standard_normal(first.shape)).astype(first.dtype)

    def both(cotangent, *floats):
        def main_and_rest(*floats):
            main, *rest = flatten(function(*floats))[0]
            return main, rest

        out, pullback, rest = ek.vjp(main_and_rest, *floats, has_aux=True)
        return out, rest, pullback(cotangent)

    return both, cotangent, *floats


def normal(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def whole(*shape, dtype="float32"):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype)
