"""A long compile says how far it has got, on a terminal only."""

import io
import sys
import time

import numpy as np
import pytest

import einkern as ek
from einkern import progress
from einkern.compiler import pipeline


class Terminal(io.StringIO):
    def isatty(self):
        return True


def wait_for(text, stream):
    deadline = time.monotonic() + 30
    while text not in stream.getvalue() and time.monotonic() < deadline:
        time.sleep(0.01)


def test_each_stage_is_shown_and_the_line_is_erased(monkeypatch):
    def body(x):
        wait_for("tracing", terminal)
        return x + 17.25

    def slow_pass(program):
        wait_for("slow_pass", terminal)
        return program

    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(pipeline, "FIRST_PASSES", [slow_pass, *pipeline.FIRST_PASSES])
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    ek.op(body)(np.ones(3))
    shown = terminal.getvalue()
    assert "einkern: compiling body" in shown and "s: tracing" in shown and "s: slow_pass" in shown
    assert shown.endswith("\r\x1b[K") and "\n" not in shown


@pytest.mark.parametrize(("stream", "patience"), [(io.StringIO, 0), (Terminal, 1000)], ids=["a file", "quick"])
def test_otherwise_nothing_is_shown(stream, patience, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", patience)
    monkeypatch.setattr(sys, "stderr", output := stream())
    ek.op(lambda x: time.sleep(0.05) or x + 18.25 + patience)(np.ones(3))
    assert output.getvalue() == ""
