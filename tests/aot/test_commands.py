import json
import os
import subprocess
import sys

import numpy as np
import pytest

import einkern as ek
from einkern.cli import main
from einkern.compiler import pipeline
from einkern.runtime import eviction
from einkern.runtime.targets import host_target


@pytest.mark.parametrize("words", ["", *main.commands, *(f"cache {name}" for name in main.commands["cache"].commands)])
def test_help_shows_examples(project, words):
    assert f"einkern {words}" in project.command(*words.split(), "--help").output.partition("Examples:")[2]


def test_info(project):
    project.build('[[op]]\nname = "flow:scale"\nargs = ["f32[2]"]')
    project.deploy()
    facts = json.loads(subprocess.check_output([sys.executable, "-m", "einkern", "info", "--json"]))
    assert (facts["cpu"], facts["jit"], facts["cache"]) == (host_target().cpu, False, str(project.cache))
    assert facts["prebuilt"] == [f"{project.kernels} has {project.lowest}; this CPU runs {project.lowest}"]
    assert "cache limit     1.0 GiB" in project.command("info").output


def test_check_prints_an_op_by_target_table(project):
    result = project.command("check", "adamw_step", "flow:symmetrise", "-t", "cpu", "-t", project.lowest, "--bench")
    heading, _, optimiser, own, summary = result.output.splitlines()
    assert heading.split() == ["op", "cpu", project.lowest] and result.exit_code == 0
    assert optimiser.count("ok (1)") == own.count("ok (5)") == own.count(" us") == 2
    assert summary == "12 checks, 0 failed"


def test_check_takes_arguments_or_a_manifest(project):
    project.write('[[op]]\nname = "flow:pick"\nargs = ["f32[4]", "i64[9]"]')
    for words in (["kernels.toml"], ["flow:pick", "--arg", "f32[4]", "--arg", "i64[9]"]):
        (verdict,) = json.loads(project.command("check", *words, "--grad", "--json", "-t", "cpu").stdout)
        assert verdict == {"op": "flow:pick", "target": "cpu", "problem": None, "seconds": None}
    assert "give each argument with --arg" in project.command("check", "flow:pick").output
    foreign = "aarch64" if host_target().is_x86 else "x86-64-v2"
    assert f"cannot run {foreign} on this CPU" in project.command("check", "-t", foreign).output


def test_check_fails_on_wrong_code(project, monkeypatch):
    flow, compile_program = project.deploy(jit=True), pipeline.compile_program
    monkeypatch.delenv("EINKERN_PREBUILT")
    wrong = flow.scale.compile(ek.spec(9), gain=5)._program
    monkeypatch.setattr(pipeline, "compile_program", lambda _, *rest: compile_program(wrong, *rest))
    result = project.command("check", "flow:scale", "--arg", "f32[9]", "-t", "cpu")
    assert result.exit_code == 1 and "FAILED 1 of 1" in result.output and "flow:scale on cpu: Mismatch" in result.output


def test_a_terminal_that_lacks_a_letter(project):
    project.write('[[op]]\nname = "flow:scale"\nargs = ["f32[2]"]')
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "EINKERN_CACHE_DIR": "\u6838"}
    for words in (
        ["build", "kernels.toml", "--out", "\u6838", "-t", project.lowest],
        ["cache", "ls", "\u6838"],
        ["info"],
    ):
        assert rb"\u6838" in subprocess.check_output([sys.executable, "-m", "einkern", *words], env=environment)


def test_check_says_when_memory_is_short(project):
    result = project.command("check", "flow:scale", "--arg", "f32[1000000,1000000,100]")
    assert result.exit_code == 1 and result.output.startswith("Error: out of memory. Unable to allocate")


def test_an_unforeseen_exception_is_einkerns_bug(project, monkeypatch):
    monkeypatch.setattr(eviction, "limit", divmod)
    with pytest.raises(ek.InternalError, match="bug in einkern"):
        project.command("info")


def test_build_check_fails_if_anything_would_be_compiled(project):
    project.build('[[op]]\nname = "flow:scale"\nargs = ["f32[2]"]')
    built = project.files()
    assert project.command("build", "kernels", "--check").exit_code == 0
    assert "is not a folder from" in project.command("build", "kernels.toml", "--out", "new", "--check").output

    with (project.folder / "flow.py").open("a") as source:
        source.write("\n@ek.op\ndef scale(x):\n    return x - 1\n")
    project.deploy(jit=True).scale(np.ones(2, "float32"))  # the developer's own cache has it
    assert project.command("cache", "verify", "kernels").exit_code == 0
    result = project.command("build", "kernels", "--check")
    assert result.exit_code == 1 and f"flow:scale for {project.lowest}" in result.output
    assert project.files() == built and not (project.folder / "new").exists()
