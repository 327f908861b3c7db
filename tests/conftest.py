import gc
import os
import shutil
import sys
from pathlib import Path

import pytest
from fuzz.machines import verify_passes
from verifier import verify

import einkern as ek
from einkern.language import tracing

sys.path += [str(Path(__file__).parent.parent / folder) for folder in ("benchmarks", "examples")]
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # or one worker's idle threads spin on the other's core
gc.set_threshold(1_000_000)  # most of the compiler's nodes die by their counts, if they are given the time


def pytest_addoption(parser):
    parser.addoption("--strict-tools", action="store_true", help="fail the tests that would skip for want of a program")


def pytest_collection_finish():
    gc.freeze()  # so that a collection does not go through all that was imported


@pytest.fixture(autouse=True, scope="session")
def private_cache_and_verified_passes(tmp_path_factory):
    """Everything compiles afresh, and the verifier runs after every pass."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EINKERN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        verify_passes(patch)
        yield


@pytest.fixture
def verified_traces(monkeypatch):
    """Sends the IR of every trace through the verifier."""
    finish = tracing.finish

    def finish_and_verify(results):
        finished = finish(results)
        verify(finished)
        return finished

    monkeypatch.setattr(tracing, "finish", finish_and_verify)


@pytest.fixture
def interpret(verified_traces):
    """`interpret(function, *args)` calls a function as an op, on the interpreter."""
    return lambda function, *args, **kwargs: ek.op(function).reference(*args, **kwargs)


@pytest.fixture(params=["reference", "compiled"])
def run(request, interpret):
    """`run(function, *args)` calls a function as an op: once on the interpreter, and once compiled."""
    if request.param == "reference":
        return interpret
    return lambda function, *args, **kwargs: ek.op(function)(*args, **kwargs)


@pytest.fixture
def needs(pytestconfig):
    """`needs(*programs)` skips a test that needs more than the README asks for, or with --strict-tools fails it."""

    def check(*programs):
        if missing := [name for name in programs if not shutil.which(name)]:
            give_up = pytest.fail if pytestconfig.getoption("strict_tools") else pytest.skip
            give_up(f"needs {' and '.join(missing)} on PATH, which .ci/run installs")

    return check
