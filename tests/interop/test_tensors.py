"""Tensors in and out, below autograd."""

import numpy as np
import processes
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import einkern as ek

add = ek.op(lambda a, b: a + b)
copy = ek.op(lambda x: x)
DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def numbers(*shape):
    return torch.arange(np.prod(shape, dtype=int), dtype=torch.float32).reshape(shape)


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype(name):
    x = numbers(3, 5).to(getattr(torch, name))
    for _ in range(2):
        torch.testing.assert_close(add(x, x), x + x, rtol=0, atol=0)
    torch.testing.assert_close(add.reference(x, x), x + x, rtol=0, atol=0)


VIEWS = {
    "transposed": lambda: numbers(4, 6).T,
    "sliced": lambda: numbers(4, 6)[1:, ::2],
    "expanded": lambda: numbers(1, 6).expand(4, 6),
    "unfolded": lambda: numbers(9).unfold(0, 4, 1),
    "0-d": lambda: numbers(6)[3],
    "empty": lambda: numbers(0, 6),
    "negated lazily": lambda: torch.complex(numbers(4), numbers(4)).conj().imag,
    "unaligned": lambda: torch.frombuffer(
        bytearray(b"\0" + numbers(4).numpy().tobytes()), dtype=torch.float32, offset=1
    ),
    "all zeros with no memory": lambda: torch._efficientzerotensor(4),
    "parameter": lambda: torch.nn.Parameter(numbers(4), requires_grad=False),
}


@pytest.mark.parametrize("make", VIEWS.values(), ids=VIEWS)
def test_views(make):
    x = make()
    wanted = x + 1
    for _ in range(2):
        assert torch.equal(add(x, 1), wanted)
    assert torch.equal(add(x, 1, out=torch.empty(x.shape)), wanted)


def test_a_lazy_negation_is_told_from_a_view_with_the_same_strides():
    z = torch.complex(numbers(4), numbers(4))
    assert torch.equal(copy(z.imag), numbers(4))
    assert torch.equal(copy(z.conj().imag), -numbers(4))


def test_channels_last_stays():
    x = numbers(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert add(x, x).stride() == x.stride()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nothing_is_copied(dtype):
    x = torch.ones(8, 3, 64, 64, dtype=dtype).contiguous(memory_format=torch.channels_last)[::2]
    with torch.profiler.profile(profile_memory=True) as profile:
        add(x, x)
    assert not [event.name for event in profile.events() if "copy" in event.name or event.cpu_memory_usage]


def test_arguments_stay_resizable():
    x = numbers(4)
    add(x, x), add.reference(x, x), add(x, x, out=x)
    assert x.resize_(100).shape == (100,)


def test_nested_arguments_none_and_other_arrays():
    mix = ek.op(lambda pair, nothing, named: {"sum": pair[0] + pair[1] + named["gain"], "none": nothing})
    for second in (numbers(3), np.arange(3, dtype="float32"), np.arange(3, dtype="float32")[::-1].copy()[::-1]):
        result = mix((numbers(3), second), None, {"gain": 0.5})
        assert torch.equal(result["sum"], 2 * numbers(3) + 0.5) and result["none"] is None
    skip = ek.op(lambda a, nothing, b: a - b)
    assert [skip(numbers(2), None, 1).tolist() for _ in range(3)] == [[-1, 0]] * 3


def test_a_tensor_shares_its_kernel_with_numpy():
    triple = ek.op(lambda x: 3 * x)
    triple(np.ones(5, "float32"))
    before = ek.cache_info()
    triple(numbers(5))
    assert ek.cache_info() == before


def test_out_overlapping_an_input():
    symmetrise = ek.op(lambda a: a + a.T)
    x = torch.tensor([[1.0, 2], [3, 4]])
    assert symmetrise(x, out=x) is x
    assert x.tolist() == [[2, 5], [5, 8]]
    y = numbers(6)
    add(y[:5], 10, out=y[1:])
    assert y.tolist() == [0, 10, 11, 12, 13, 14]
    add(y, 1, out=y.detach())
    assert y.tolist() == [1, 11, 12, 13, 14, 15]


def test_out_of_another_kind():
    assert add(numbers(2), 1, out=np.empty(2, "float32")).tolist() == [1, 2]
    assert add(np.ones(2, "float32"), 1, out=torch.empty(2)).tolist() == [2, 2]


def test_outputs_that_are_refused():
    with pytest.raises(ek.ShapeError, match="overlaps itself"):
        add(numbers(3), 1, out=torch.empty(1).expand(3))
    with pytest.raises(ek.ShapeError, match="shape"):
        add(numbers(3), 1, out=torch.empty(4))
    with pytest.raises(ek.TraceError, match="float64"):
        add(numbers(3), 1, out=torch.empty(3, dtype=torch.float64))


def test_a_gather_is_checked():
    take = ek.op(lambda x, at: x[at])
    assert take(numbers(4), torch.tensor([3])).tolist() == [3]
    with pytest.raises(ek.BoundsError):
        take(numbers(4), torch.tensor([4]))


def test_tensors_that_are_refused():
    with pytest.raises(ek.TraceError, match="complex64"):
        copy(torch.zeros(2, dtype=torch.complex64))
    freed = numbers(4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ek.DeviceError, match="no data"):
        copy(freed)


def test_meta_tensors_compile_nothing():
    outer = ek.op(lambda a, b: a[:, None] * b)
    x = torch.empty(5, device="meta", requires_grad=True)
    before = ek.cache_info()
    y = outer(x, torch.empty(7, dtype=torch.float64, device="meta"))
    y.sum().backward()
    assert (y.shape, y.dtype, y.is_meta, x.grad.is_meta) == ((5, 7), torch.float64, True, True)
    assert ek.cache_info() == before


def test_a_default_device_changes_nothing():
    x = numbers(3)
    with torch.device("meta"):
        y = add(x, 1)
    assert y.tolist() == [1, 2, 3]


def test_a_subclass_comes_back():
    class Image(torch.Tensor):
        pass

    y = add(numbers(3).as_subclass(Image), 1)
    assert type(y) is Image and y.tolist() == [1, 2, 3]


def test_a_dispatch_mode_sees_the_call():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **kwargs)

    x = numbers(3)
    add(x, x)
    with Watch():
        y = add(x, x)
    assert "einkern::run" in seen and y.tolist() == [0, 2, 4]


def test_tensors_run_on_pytorchs_threads_with_the_same_bits():
    code = """
        import os, torch
        square = ek.op(lambda a: ek.tanh(a @ a))
        x = torch.randn(256, 256)
        torch.ones(1 << 20).exp()
        threads = len(os.listdir("/proc/self/task"))
        y = square(x)
        print(len(os.listdir("/proc/self/task")) - threads, torch.get_num_threads())
        print((square(x.numpy()) == y.numpy()).all(), len(os.listdir("/proc/self/task")) - threads)
        for count in (1, 3):
            torch.set_num_threads(count)
            print(torch.equal(square(x), y))
        if (child := os.fork()) == 0:
            os._exit(0 if (square(x).numpy() == y.numpy()).all() else 1)
        print(os.waitpid(child, 0)[1])
    """
    printed = processes.run(code, EINKERN_NUM_THREADS=2, OMP_NUM_THREADS=2)
    assert printed.split() == ["0", "2", "True", "1", "True", "True", "0"]


def test_a_worker_that_wakes_late_shares_no_scratch_with_pytorchs_threads():
    code = """
        import torch
        square, double = ek.op(lambda a: ek.tanh(a @ a)), ek.op(lambda a: 2 * a)
        x, small = torch.randn(256, 256) / 16, np.ones(1 << 18, np.float32)
        y, wrong = square(x), 0
        assert "parallel tasks" in double.compile(small).explain()
        for _ in range(3000):
            double(small)  # over before the worker is awake, which then finds the next launch
            wrong += not torch.equal(square(x), y)
        print(wrong)
    """
    assert processes.run(code, EINKERN_NUM_THREADS=2, OMP_NUM_THREADS=2).split() == ["0"]
