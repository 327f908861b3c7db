"""The tests here run on the stand-in, or with EINKERN_TEST_GPU=1 on a real GPU.

With EINKERN_TEST_GPU=pytorch, a CUDA build of PyTorch runs on the stand-in too.
"""

import functools
import tempfile

import pytest
from gpu_checks import ON_HARDWARE, WITH_PYTORCH, allocate_exactly
from standin import StandIn


@functools.cache
def _loaded():
    folder = tempfile.TemporaryDirectory()
    return StandIn(folder.name), folder


if WITH_PYTORCH:
    _loaded()[0].serve_pytorch()


@pytest.fixture
def standin(monkeypatch):
    """For tests that look at the driver's calls, or plant faults. Kernels are compiled for it in place of NVRTC."""
    if ON_HARDWARE:
        pytest.skip("needs the stand-in as the driver")
    standin = _loaded()[0]
    standin.replace_nvrtc(monkeypatch)
    standin.take_log()
    yield standin
    standin.reset()


@pytest.fixture
def gpu(request, monkeypatch):
    """Either kind of GPU."""
    if not ON_HARDWARE:
        request.getfixturevalue("standin")
    allocate_exactly(monkeypatch)
