"""The HTML of a compiled op, and `ek.bench`."""

import html
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import einkern as ek

layers = ek.op(lambda x, w: ek.tanh(w @ x.T) @ w.T)


def test_the_html_holds_the_plan_and_the_code():
    compiled = layers.compile(ek.spec((256, 256)), ek.spec((256, 256)))
    page = compiled._repr_html_()
    text = "\n".join(ElementTree.fromstring(page.replace("<br>", "\n")).itertext())
    assert all(line in text for line in compiled.explain().splitlines())
    assert compiled.source in text
    assert html.escape("<lambda>") in page
    assert page.count("<details") == len(compiled.kernels) + 2


def test_bench_has_a_row_for_each_kernel(capsys):
    x = torch.ones(256, 256)
    timings = ek.bench(layers, x, x)
    header, *rows, total = capsys.readouterr().out.partition("largest temporaries")[0].splitlines()
    names = [kernel.name for kernel in layers.compile(x, x).kernels]
    assert [timing.name for timing in timings] == [row.split()[1] for row in rows] == names
    assert header.split()[1:] == ["ms", "GFLOP/s", "GB/s", "launches", "source"] and total.startswith("total")
    assert 4 * 256**3 <= sum(timing.flops for timing in timings) <= 4.1 * 256**3
    assert all(timing.seconds > 0 and timing.traffic >= x.nbytes for timing in timings)


def test_bench_counts_every_step_of_a_scan():
    recur = ek.op(lambda w, xs: ek.scan(lambda h, x: (w @ h + x, None), xs[0], xs)[0])
    assert sum(timing.flops for timing in ek.bench(recur, np.eye(8), np.ones((100, 8)))) >= 100 * 2 * 64


def test_bench_raises_what_a_call_would():
    with pytest.raises(ek.BoundsError):
        ek.bench(ek.op(lambda x, at: x[at]), np.ones(2), 2)
    with pytest.raises(ek.TraceError, match="takes an op"):
        ek.bench(np.tanh, np.ones(2))
