"""The docs are true. Their Python examples run, each page from top to bottom in one namespace."""

import re

import pytest
from processes import ROOT

import einkern as ek
from einkern.compiler import pipeline

BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PAGES = [page for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback points into the page
        exec(compile(padding + block[1], str(page), "exec"), namespace)


def test_no_page_installs_from_an_index_or_shows_our_targets():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        assert not re.search(r"pip install \W?einkern|\| (Figure|Measured) \| (Limit|Target) \|", page.read_text()), (
            page
        )


def test_the_cuda_page_names_the_passes_that_a_gpu_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("EINKERN_CACHE_DIR", str(tmp_path))
    names, run_pass = set(), pipeline.run_pass
    monkeypatch.setattr(pipeline, "run_pass", lambda step, program: names.add(step.__name__) or run_pass(step, program))
    ek.op(lambda x: x + 1).compile(ek.spec((3,), "float32"), target="sm_80")
    sentence = re.search(r"The GPU shares.*?except (.*?), and", (ROOT / "docs/cuda.md").read_text(), re.DOTALL)[1]
    assert set(re.findall(r"`(\w+)`", sentence)) == {step.__name__ for step in pipeline.CPU_PASSES} - names
