"""What is said to those who write PyTorch in an op's body, and when the fault is einkern's own."""

import warnings

import numpy as np
import pytest

import einkern as ek
from einkern.compiler import pipeline
from einkern.language import tracing

X = np.arange(6.0).reshape(2, 3)

HABITS = [
    (lambda x: x.sum(dim=0), "axis="),
    (lambda x: ek.mean(x, dim=0), "axis="),
    (lambda x: x.max(0, keepdim=True), "keepdims="),
    (lambda x: x.var(unbiased=False), "ddof=1"),
    (lambda x: x.unsqueeze(0), r"ek\.expand_dims"),
    (lambda x: x.exp(), r"ek\.exp\(x\)"),
    (lambda x: x.exp_(), r"ek\.exp\(x\)"),
    (lambda x: x.softmax(0), r"ek\.nn\.softmax"),
    (lambda x: x.split(2), r"ek\.split"),
    (lambda x: x.arcsin(), r"ek\.asin\(x\)"),
    (lambda x: ek.triu(x, diagonal=1), "k="),
    (lambda x: x.float(), r'astype\("float32"\)'),
    (lambda x: x.permute(1, 0), "transpose"),
    (lambda x: x.flatten(1), "reshape"),
    (lambda x: x.size(0), r"x\.shape"),
    (lambda x: x + ek.zeros(2, 3), "one tuple"),
    (lambda x: x[None].transpose(1, 2), r"swapaxes\(1, 2\)"),
]


@pytest.mark.parametrize(("body", "spelling"), HABITS)
def test_a_habit_is_told_the_spelling_and_the_line(body, spelling):
    with pytest.raises(ek.EinkernError, match=spelling) as raised:
        ek.op(body)(X)
    assert f"test_habits.py:{body.__code__.co_firstlineno}" in str(raised.value)


def test_a_function_that_pytorch_names_otherwise():
    with pytest.raises(AttributeError, match=r"ek\.concatenate"):
        ek.cat  # noqa: B018


@pytest.mark.parametrize("axes", [(0, 1), (-2, -1)])
def test_a_transpose_that_does_nothing_warns(axes):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert ek.op(lambda x: x.transpose(*axes))(X).tolist() == X.tolist()
    assert [("swapaxes" in str(each.message), each.filename) for each in caught] == [(True, __file__)]


@pytest.mark.filterwarnings("error")
def test_other_transposes_do_not():
    op = ek.op(lambda x: (x.transpose((0, 1)), ek.transpose(x, (0, 1)), x.transpose(1, 0), x[None].transpose(0, 1, 2)))
    assert [part.shape for part in op(X)] == [(2, 3), (2, 3), (3, 2), (1, 2, 3)]


@pytest.mark.parametrize(
    ("module", "name", "target"),
    [(tracing, "finish", "cpu"), (pipeline, "run_pass", "cpu"), (pipeline, "run_pass", "sm_80")],
)
def test_an_unforeseen_exception_is_einkerns_bug(monkeypatch, tmp_path, module, name, target):
    monkeypatch.setenv("EINKERN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(module, name, divmod)
    with pytest.raises(ek.InternalError, match=r"(?s)bug in einkern.*report it.*test_habits\.py") as raised:
        ek.op(lambda x: x + 1).compile(X, target=target)
    assert isinstance(raised.value.__cause__, TypeError)


def test_an_exception_of_the_users_own_stays_as_it_is():
    with pytest.raises(KeyError):
        ek.op(lambda x: {}["missing"])(X)
    with pytest.raises(ek.TraceError, match="positional argument"):
        ek.op(lambda x: ek.scan(lambda carry: carry, 0.0, x))(X)
    with pytest.raises(ek.TraceError, match="too many"):
        ek.scalar(lambda x: x)(X, X)


def test_a_default_dtype_is_a_wide_float():
    with pytest.raises(ek.TraceError, match="float32 or float64, not int32"):
        ek.op(lambda x: x, default_dtype="int32")
