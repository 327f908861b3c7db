"""Faults planted in the compiler's use of temporary memory are found."""

from dataclasses import replace

import numpy as np
import pytest

import einkern as ek
from einkern.compiler import pipeline
from einkern.testing import Mismatch, check_op
from einkern.testing.workspace import call_guarded

X = np.random.default_rng(0).standard_normal((8, 64)).astype(np.float32)


def in_workspace(x):
    return ek.scan(lambda carry, row: (ek.tanh(carry + row) - carry[::-1], None), x[0], x)[0]


def in_scratch(x):
    return ek.nn.softmax(x, 1)


@pytest.fixture
def plant(monkeypatch, tmp_path):
    compile_program = pipeline.compile_program
    monkeypatch.setenv("EINKERN_CACHE_DIR", str(tmp_path))
    return lambda change: monkeypatch.setattr(pipeline, "compile_program", lambda *args: change(compile_program(*args)))


@pytest.mark.parametrize(
    ("function", "size", "memory"),
    [(in_workspace, "workspace_bytes", "its workspace"), (in_scratch, "scratch_bytes", "a thread's scratch memory")],
)
def test_an_overrun(plant, function, size, memory):
    plant(lambda plan: replace(plan, **{size: getattr(plan, size) - 128}))
    with pytest.raises(Mismatch, match=rf"it wrote outside {memory} of (\d+) bytes, at byte \1$"):
        check_op(function, X)


def test_a_read_of_what_was_never_written(plant):
    plant(lambda plan: replace(plan, steps=plan.steps[1:]))
    out = np.zeros(64, np.float32)
    assert call_guarded(ek.op(in_workspace), 0xFF, [X], {}, [out]) is None
    assert np.isnan(out).all()


def test_each_thread_has_scratch_of_its_own():
    op, x = ek.op(in_scratch), np.tile(X, (256, 4))
    compiled, out = op.compile(x), np.zeros_like(x)
    assert compiled.plan.scratch_bytes and compiled.kernels[0].parallel
    assert call_guarded(op, 0xFF, [x], {}, [out]) is None
    np.testing.assert_array_equal(out, op(x))
