"""The user's lines in `explain()` and `ek.bench`."""

import re

import numpy as np
import pytest

import einkern as ek
from einkern.compiler import pipeline
from einkern.compiler.passes import local_pass
from einkern.ir import build
from einkern.ir.nodes import Apply


def network(x, w, v):
    hidden = x @ w  # one
    active = ek.tanh(hidden)  # two
    y = active @ v  # three
    return (y * y).sum()  # four


def recur(w, xs):
    return ek.scan(lambda h, x: (ek.tanh(w @ h + x), None), xs[0], xs)[0]  # step


def titles(text):
    print(text)
    return [line for line in text.splitlines() if re.match(r"kernel \d+ of", line)]


@pytest.mark.parametrize("target", ["x86-64-v3", "sm_80"])
def test_kernels_and_temporaries_have_lines(target):
    specs = map(ek.spec, [(512, 256), (256, 384), (384, 128)])
    compiled = ek.grad(network, (1, 2)).compile(*specs, target=target)
    source, text = compiled.source, compiled.explain()
    kernels = titles(text)
    assert len(kernels) == len(compiled.kernels) and all("test_source_lines.py:" in title for title in kernels)
    assert "gradient" not in kernels[0]
    for mark in ("one", "two", "three"):
        assert re.search(rf"gradient of test_source_lines.py:\d+: .*# {mark}", text)
    assert re.search(r"largest temporaries\n  [\d,]+ bytes: t\d+, float32\[.*test_source_lines.py:\d+", text)
    assert "test_source_lines" not in source and source == compiled.source


def test_equal_programs_share_code_and_not_lines():
    first = ek.op(lambda x: ek.exp(x) * 3.25)  # first
    second = ek.op(lambda x: ek.exp(x) * 3.25)  # second
    for spec in (ek.spec(()), ek.spec(8)):
        one, compiles = first.compile(spec), ek.cache_info().compiles
        assert titles(one.explain())[0].endswith("# first")
        assert titles(second.compile(spec).explain())[0].endswith("# second")
        assert ek.cache_info().compiles == compiles


def test_equal_kernels_each_have_their_own_line():
    def twice(x, w, v):
        x = ek.tanh(w @ x.T)  # lower
        return ek.tanh(v @ x.T)  # upper

    kernels = titles(ek.op(twice).compile(*[ek.spec((512, 512))] * 3, target="x86-64-v3").explain())
    assert kernels[0].endswith("# lower") and kernels[-1].endswith("# upper")


def test_a_new_pass_keeps_lines_without_knowing_of_them(monkeypatch):
    @local_pass
    def respell(node):
        if isinstance(node, Apply) and node.op == "exp":
            return build.apply("add", build.apply("expm1", *node.args), build.const(1, node.dtype))
        return None

    def body(x):
        y = ek.exp(x)  # respelt
        return y * x

    monkeypatch.setattr(pipeline, "FIRST_PASSES", [respell, *pipeline.FIRST_PASSES])
    text = ek.op(body).compile(ek.spec(13)).explain()
    assert "expm1" in text and titles(text)[0].endswith("# respelt")


def test_a_layer_alone_goes_by_its_name():
    assert titles(ek.nn.softmax.compile(ek.spec((4, 8)), -1).explain())[0].endswith(": softmax")


@pytest.mark.parametrize("target", ["x86-64-v3", "sm_80"])
def test_explain_counts_launches(target):
    op = ek.op(recur, dynamic={"xs": (0,)})
    assert "launched 37 times" in op.compile(ek.spec((2048, 2048)), ek.spec((37, 2048)), target=target).explain()
    for most, words in ((9, "launched up to 9 times"), (None, "launched once for each step of a loop that data ends")):
        halve = ek.op(lambda x, most=most: ek.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x, most))
        assert words in halve.compile(ek.spec(100_000), target=target).explain()


def test_bench_measures_launches_and_prints_once(capsys):
    halve = ek.op(lambda x: ek.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x))  # loop
    timings = ek.bench(halve, np.full(1000, 32, np.float32))
    assert max(timing.launches for timing in timings) == 5
    assert "# loop" in capsys.readouterr().out and repr(timings) == f"<timings of {len(timings)} kernels>"
    name, seconds, flops, traffic = first = timings[0]
    assert (name, seconds, flops, traffic) == (first.name, first.seconds, first.flops, first.traffic)


def test_bench_tells_gradients_apart(capsys):
    timings = ek.bench(ek.grad(network, 1), *np.ones((3, 256, 256), np.float32))
    assert timings[-1].is_gradient and timings[0].lines[0] in capsys.readouterr().out
    assert any(line.startswith("gradient of") and line.endswith("# one") for line in timings[-1].lines)


def test_bench_counts_a_dynamic_op_at_the_sizes_of_the_call():
    op = ek.op(lambda x: x * 2 + 1, dynamic={"x": (0,)})
    for rows in (1, 300):
        (timing,) = ek.bench(op, x := np.ones((rows, 10), np.float32))
        assert (timing.flops, timing.traffic) == (2 * x.size, 2 * x.nbytes)
