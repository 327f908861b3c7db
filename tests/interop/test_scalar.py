import math
import re

import numba
import numpy as np
import processes
import pytest
import torch

import einkern as ek


@ek.scalar
def collatz_steps(n):
    steps = 0
    while n != 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


@ek.scalar(derivative=(lambda x, n: n * x ** (n - 1), None))
def power(x, n):
    result = 1.0
    for _ in range(n):
        result *= x
    return result


def numbers(*shape, dtype="float32"):
    return np.random.default_rng(0).uniform(0.5, 2, shape).astype(dtype)


@pytest.mark.parametrize("length", [1, 7, 27, 100])
def test_loops_and_branches_never_see_a_padding_lane(length):
    """From 0, the loop would never end."""
    n = np.arange(1, length + 1)
    wanted = [collatz_steps.__wrapped__(each) for each in n.tolist()]
    assert collatz_steps(n).tolist() == collatz_steps.reference(n).tolist() == wanted
    assert ek.op(lambda n: ek.sum(collatz_steps(n)))(n) == sum(wanted)


def test_it_is_inlined_into_one_kernel():
    fused = ek.op(lambda x, w: ek.sum(power(x * w, 3) + 1, axis=1))
    x, w = numbers(5, 37), numbers(37)
    np.testing.assert_allclose(fused(x, w), ((x * w).astype(float) ** 3 + 1).sum(1), rtol=1e-6)
    for target in ("cpu", "x86-64-v2", "aarch64"):
        compiled = fused.compile(x, w, target=target)
        assert len(compiled.kernels) == 1
        assert not re.search(r"call [^@\n]*@(power|scalar|part)", compiled.source)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_float_result_has_the_type_of_the_arguments(dtype):
    x = numbers(2, 9, dtype=dtype)
    np.testing.assert_array_equal(power(x, np.array([[1], [2]], "int8")), np.stack([x[0], x[1] * x[1]]), strict=True)


def test_bools_libm_defaults_and_other_scalars():
    @ek.scalar
    def is_steep(x, flip, limit=1.0):
        return (math.tan(x) + power(x, 2) > limit) != flip

    x, flip = numbers(19, dtype="float64"), np.arange(19) % 2 == 0
    np.testing.assert_array_equal(is_steep(x, flip), (np.tan(x) + x * x > 1) != flip, strict=True)
    assert ek.scalar(numba.njit(lambda x: x + 1))(np.ones(2)).tolist() == [2, 2]


def test_the_derivative_broadcasts_and_spares_a_branch_not_taken():
    root = ek.scalar(lambda x: math.sqrt(x), derivative=lambda x: 0.5 / math.sqrt(x))
    slope = ek.grad(lambda x: ek.sum(ek.where(x > 0, root(x), x)))
    assert slope(np.array([-1, 4], "float32")).tolist() == [1, 0.25]
    assert ek.jvp(lambda x: ek.where(x > 0, root(x), x), (np.float32([-1, 4]),), (2.0,))[1].tolist() == [2, 0.5]
    x = torch.tensor([1.5, 2.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: power(x, torch.tensor([[2], [3]])), x)


def test_the_same_code_with_two_derivatives():
    one, two = (ek.scalar(lambda x: x, derivative=slope) for slope in (lambda x: 1.0, lambda x: 2.0))
    assert ek.grad(lambda x: ek.sum(one(x) + two(x)))(np.ones(1)).tolist() == [3]


def test_with_no_derivative_only_the_gradient_fails():
    cube = ek.scalar(lambda x: x * x * x)
    y = cube(torch.full((2,), 2.0, requires_grad=True))
    assert y.tolist() == [8, 8]
    with pytest.raises(ek.TraceError, match="no derivative for `x`"):
        y.sum().backward()


@numba.njit
def raising(x):
    if x < 0:
        raise ValueError("negative")
    return x


def test_a_raise_gives_nan():
    guarded = ek.scalar(raising)
    for run in (guarded, guarded.reference):
        np.testing.assert_array_equal(run(np.array([1.0, -1.0])), [1, np.nan])


def test_unsigned_results_are_int64():
    product = ek.scalar(lambda a, b: a * b)
    x = np.array([200, 3], "uint8")
    for run in (product, product.reference):
        np.testing.assert_array_equal(run(x, x), np.array([40000, 9]), strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: int(raising(x)), "may raise"),
        (lambda x: np.arange(int(x)).sum(), "cannot allocate"),
        (lambda x: (x, x), "one real number"),
        (lambda x: x.nothing, "Numba cannot compile"),
        (lambda x: math.gamma(x), "numba_gamma"),
    ],
)
def test_what_a_kernel_cannot_do_is_refused(function, message):
    with pytest.raises(ek.TraceError, match=message):
        ek.scalar(function)(np.ones(2))


def test_cuda_refuses_it_by_name():
    with pytest.raises(ek.DeviceError, match="collatz_steps"):
        ek.op(lambda n: collatz_steps(n) + 1).compile(ek.spec(8, "int64"), target="sm_80")


def test_it_is_cached_by_its_code(tmp_path):
    code = """
        import sys
        @ek.scalar
        def shifted(x):
            return x + SHIFT
        assert "numba" not in sys.modules
        import numba
        for SHIFT in {}:
            numba.njit(lambda: 0)()
            print(ek.scalar(shifted.__wrapped__)(np.zeros(1))[0], *ek.cache_info())
    """
    assert processes.run(code.format([1]), EINKERN_CACHE_DIR=tmp_path) == "1.0 1 0"
    assert processes.run(code.format([2, 1]), EINKERN_CACHE_DIR=tmp_path) == "2.0 1 0\n1.0 1 1"
