"""The real CuPy, JAX and Numba, which need a GPU. `test_gpu_streams.py` has imitations of them."""

import numpy as np
import pytest
from gpu_checks import ON_HARDWARE, assert_close, whole

import einkern as ek

pytestmark = pytest.mark.skipif(not ON_HARDWARE, reason="needs a GPU")

X = whole(40, 24)
gram = ek.op(lambda x: ek.maximum(x @ x.T, 0) @ x)


def test_cupy_on_a_stream_and_in_a_graph():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.asarray(X)
        assert_close(gram(x[::2]).get(), gram(X[::2]))
        stream.begin_capture()
        result = gram(x)
        graph = stream.end_capture()
        x *= 2
        graph.launch(stream)
        assert_close(result.get(), gram(2 * X))


def test_jax_may_drop_an_argument_at_once(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    results = [gram(jnp.asarray(X) * gain) + 1 for gain in range(20)]
    assert_close([np.asarray(each) for each in results], [gram(X * gain) + 1 for gain in range(20)])


def test_numba_on_a_stream():
    cuda = pytest.importorskip("numba.cuda")
    assert_close(ek.to_device(gram(cuda.to_device(X, stream=cuda.stream())), "cpu"), gram(X))
