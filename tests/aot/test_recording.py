import functools
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import tomllib

import processes
import pytest
from processes import ROOT

from einkern import aot

CALLS = """
import multiprocessing, subprocess, sys
import numpy as np, einkern as ek, flow

def ones(*shape):
    return np.ones(shape, "float32")

def child():
    flow.scale(ones(4), gain=-0.0)

if __name__ == "__main__":
    tree = {"x": ones(2, 3).T, "ys": [ones(6, 2)[::2], None]}
    flow.everything(tree, None, 1, late=np.float32(1), shape=(2, 1), mode=flow.Mode.DOWN, then=ek.nn.relu)
    flow.everything(tree, 0, 0.5, shape=[2])
    for batch in (5, 9):
        flow.residual(ones(3, batch).T, ones(batch, 2), ones(3, 2))
    flow.slope(ones(3, 2), ones(4, 3))
    ek.nn.max_pool1d(ones(2, 8), np.int64(2))
    forked = multiprocessing.get_context("fork").Process(target=child)
    forked.start()
    forked.join()
    assert forked.exitcode == 0
    subprocess.run([sys.executable, "-c", "import flow, numpy; flow.scale(numpy.ones(5))"], check=True)
"""


def record(project, script, out="kernels.toml"):
    (project.folder / "run.py").write_text(textwrap.dedent(script))
    return project.command("record", "--out", out, "--", sys.executable, "run.py")


def test_what_is_recorded_builds_and_then_runs_without_compiling(project):
    result = record(project, CALLS)
    assert (result.exit_code, result.output) == (0, "kernels.toml: 7 signatures\n")
    names = [entry["name"] for entry in tomllib.loads(project.manifest.read_text())["op"]]
    ours = ["everything", "everything", "residual", "scale", "scale", "slope"]
    assert names == ["einkern.nn:max_pool1d", *(f"flow:{name}" for name in ours)]
    assert '"float32[N,2]"' in project.manifest.read_text()
    aot.build(project.manifest, project.kernels, project.lowest)
    shutil.rmtree(project.cache)
    code = "import runpy; runpy.run_path('run.py', run_name='__main__')"
    processes.run(code, EINKERN_PREBUILT=project.kernels, EINKERN_JIT=0)
    assert not project.cache.exists()


def test_the_example_has_the_manifest_that_a_run_records(project, monkeypatch):
    example = shutil.copytree(ROOT / "examples" / "deploy", project.folder / "example")
    monkeypatch.chdir(example)
    assert aot.record([sys.executable, "train.py"], "recorded.toml") == (2, [])
    assert (example / "recorded.toml").read_text() == (example / "kernels.toml").read_text()


def test_gradients_and_what_cannot_be_named(project):
    script = """
    import collections, torch, einkern as ek, flow
    x, w, b = torch.ones(2, 3), torch.ones(3, 4, requires_grad=True), torch.ones(4, requires_grad=True)
    flow.moments(flow.dense(x, w, b))[0].sum().backward()
    torch.func.vmap(flow.scale)(x)
    flow.everything(dict(x=x, ys=collections.namedtuple("Ys", "first")(x)), 0, 1.0)
    @ek.op
    def local(x):
        return x + 1
    local(x)
    """
    (project.folder / "build").mkdir()
    result = record(project, script, "build/kernels.toml")
    manifest = tomllib.loads((project.folder / "build" / "kernels.toml").read_text())
    assert manifest["paths"] == [".."]
    assert [(entry["name"], entry["backward"], entry.get("gradients")) for entry in manifest["op"]] == [
        ("flow:dense", True, [[1, 2]]),
        ("flow:moments", True, None),
    ]
    named_tuple, in_main, derived, _ = result.output.splitlines()
    assert "named tuple Ys; pass a dict" in named_tuple and "scale.vmap: PyTorch derived it" in derived
    assert "local (run.py:7): it is defined in __main__" in in_main and "move it to a module" in in_main


def test_a_failed_run_leaves_the_manifest_alone(project):
    project.write("format = 1  # earlier")
    assert record(project, "raise SystemExit(3)").exit_code == 3
    assert "cannot run ./missing" in project.command("record", "--", "./missing").output
    assert project.manifest.read_text() == "format = 1  # earlier"


@pytest.mark.parametrize("content", [b"import flow\n", b"rate = 1\n", b"# Notes\n", b"[project]\n", b"\x80\x02"])
def test_only_a_manifest_is_replaced(project, content):
    project.manifest.write_bytes(content)
    result = record(project, "open('ran', 'w')")
    assert result.exit_code == 1 and "kernels.toml is not a manifest" in result.output
    assert project.manifest.read_bytes() == content and not (project.folder / "ran").exists()


def test_nor_is_what_the_command_wrote(project):
    assert record(project, "open('weights', 'w').write('0.5')", "weights").exit_code == 1
    assert (project.folder / "weights").read_text() == "0.5"


def test_a_run_without_ops_says_so_and_keeps_the_manifest(project):
    project.write(earlier := '[[op]]\nname = "flow:scale"')
    assert "recorded nothing" in record(project, "pass").output
    assert project.manifest.read_text() == earlier


@pytest.mark.parametrize(
    ("number", "whom"), [(signal.SIGINT, "all"), (signal.SIGINT, "us"), (signal.SIGTERM, "us"), (signal.SIGTERM, "it")]
)
def test_a_server_that_is_stopped_is_recorded(project, number, whom):
    server = "import os, time, numpy, flow; flow.scale(numpy.ones(5)); print(os.getpid(), flush=True); time.sleep(200)"
    command = [sys.executable, "-m", "einkern", "record", "--", sys.executable, "-c", server]
    interruptible = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores Ctrl-C
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, preexec_fn=interruptible) as ours:
        os.kill({"it": int(ours.stdout.readline()), "us": ours.pid, "all": -ours.pid}[whom], number)
        assert ours.wait(100) == 0
    assert tomllib.loads(project.manifest.read_text())["op"] == [{"name": "flow:scale", "args": ["float64[5]"]}]


def test_a_graph_with_symbolic_sizes_is_recorded_and_runs_from_the_folder(project):
    script = """
    import torch, flow
    step = torch.compile(lambda x: flow.moments(x.sin()), dynamic=True, fullgraph=True, backend="aot_eager")
    for rows in (3, 5):
        x = torch.randn(rows, 4, requires_grad=True)
        ours, theirs = (torch.autograd.grad(sum(map(torch.sum, y)), x) for y in (step(x), flow.moments(x.sin())))
        torch.testing.assert_close(ours, theirs)
    """
    assert record(project, script).output == "kernels.toml: 2 signatures\n"
    aot.build(project.manifest, project.kernels, project.lowest)
    shutil.rmtree(project.cache)
    processes.run("import run", EINKERN_PREBUILT=project.kernels, EINKERN_JIT=0)
