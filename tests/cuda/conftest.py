"""The tests here run on the stand-in, or with EINKERN_TEST_GPU=1 on a real GPU."""

import pytest
from gpu_checks import ON_HARDWARE, allocate_exactly
from standin import StandIn


@pytest.fixture(scope="session")
def loaded_standin(tmp_path_factory):
    return StandIn(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def standin(request, monkeypatch):
    """For tests that look at the driver's calls, or plant faults. Kernels are compiled for it in place of NVRTC."""
    if ON_HARDWARE:
        pytest.skip("needs the stand-in as the driver")
    standin = request.getfixturevalue("loaded_standin")
    standin.replace_nvrtc(monkeypatch)
    standin.take_log()
    yield standin
    standin.clear_fault()


@pytest.fixture
def gpu(request, monkeypatch):
    """Either kind of GPU."""
    if not ON_HARDWARE:
        request.getfixturevalue("standin")
    allocate_exactly(monkeypatch)
