"""A built folder serves calls on a GPU, and `einkern check` reaches one."""

import numpy as np
import pytest
from click.testing import CliRunner
from gpu_checks import assert_close, normal, run

import einkern as ek
from einkern import aot
from einkern.cli import main

MANIFEST = """
[[op]]
name = "einkern.nn:sgd_step"
args = ["f32[5,7]", "f32[5,7]", "f32[5,7]", "{rate}"]
"""


@pytest.mark.parametrize(("rate", "spelled"), [(0.5, "float"), (np.float32(0.5), "f32[]")])
def test_what_was_built_serves_later_gpus_only(standin, tmp_path, monkeypatch, rate, spelled):
    (tmp_path / "kernels.toml").write_text(MANIFEST.format(rate=spelled))
    for folder, targets in {"wrong": ["sm_89", "sm_90"], "cubin": ["sm_75", "sm_80"], "ptx": ["sm_75"]}.items():
        aot.build(tmp_path / "kernels.toml", tmp_path / folder, targets)
    monkeypatch.setenv("EINKERN_JIT", "0")
    monkeypatch.setenv("EINKERN_CACHE_DIR", str(tmp_path / "cache"))
    step, arrays = ek.op(ek.nn.sgd_step.__wrapped__), [normal(5, 7) * gain for gain in (1, 2, 3)]

    monkeypatch.setenv("EINKERN_PREBUILT", str(tmp_path / "wrong"))
    with pytest.raises(ek.NotBuiltError, match="none of which runs here, on sm_86"):
        run(step, *arrays, rate)
    for kind in ("cubin", "ptx"):
        monkeypatch.setenv("EINKERN_PREBUILT", str(tmp_path / kind))
        step = ek.op(ek.nn.sgd_step.__wrapped__)
        assert_close(run(step, *arrays, rate), step.reference(*arrays, rate))
        assert [line for line in standin.take_log() if line.startswith("load")] == [f"load {kind}"]


@ek.op(dynamic={"x": (0,)})
def centred(x):
    return x - x.mean(axis=0)


def test_a_built_cubin_serves_every_size(standin, tmp_path, monkeypatch):
    (tmp_path / "kernels.toml").write_text(f'[[op]]\nname = "{__name__}:centred"\nargs = ["f32[N,3]"]')
    aot.build(tmp_path / "kernels.toml", tmp_path / "built", ["sm_80"])
    monkeypatch.setenv("EINKERN_JIT", "0")
    monkeypatch.setenv("EINKERN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("EINKERN_PREBUILT", str(tmp_path / "built"))
    for x in (normal(1, 3), normal(50, 3)):
        assert_close(run(centred, x), x - x.mean(axis=0))


def test_check_finds_the_gpu(standin):
    result = CliRunner().invoke(main, ["check", "sgd_step", "--grad"], catch_exceptions=False)
    heading, _, row, summary = result.output.splitlines()
    assert (heading.split(), row.count("ok (1)"), summary) == (["op", "cpu", "cuda"], 2, "2 checks, 0 failed")
