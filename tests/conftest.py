import sys
from pathlib import Path

import pytest
from fuzz.machines import verify_passes

import einkern as ek
from einkern.ir.verifier import verify
from einkern.language import tracing

sys.path += [str(Path(__file__).parent.parent / folder) for folder in ("benchmarks", "examples")]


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
