import json
import os
import shutil

import numpy as np
import processes
import pytest
from processes import ROOT

import einkern as ek
from einkern import aot
from einkern.aot import builder
from einkern.runtime import cache
from einkern.runtime.targets import missing_features, target_named

SCALE = '[[op]]\nname = "flow:scale"\nargs = ["float32[2,3]"]\n'
DENSE = '[[op]]\nname = "flow:dense"\nargs = ["f32[40,30]", "f32[30,20]", "f32[20]"]\nbackward = true\n'
X = np.ones((2, 3), "float32")

x86_only = pytest.mark.skipif(bool(missing_features(target_named("x86-64-v3"))), reason="needs two levels of x86-64")


def test_the_example_trains_from_a_moved_read_only_folder(project):
    example = ROOT / "examples" / "deploy"
    aot.build(example / "kernels.toml", project.kernels, project.lowest)
    moved = project.kernels.rename(project.folder / "else where")
    for path in [moved, *moved.rglob("*")]:
        path.chmod(0o555)
    before = project.files(moved)
    code = """
    import sys, train
    train.main()
    print([name for name in sys.modules if name.startswith(("einkern.compiler", "einkern.codegen"))])
    """
    report, loaded = processes.run(code, example, EINKERN_PREBUILT=moved, EINKERN_JIT=0, PATH="").splitlines()
    assert float(report.split()[1].rstrip(",")) < 0.1 and report.endswith(", 0 compiles") and loaded == "[]"
    assert project.files(moved) == before and not project.cache.exists()


def test_a_build_is_the_same_to_the_byte_anywhere(project):
    targets = ["x86-64-v4", "aarch64", "sm_80"]
    project.build(DENSE, targets)
    other = project.folder / "other"
    other.mkdir()
    for name in ("flow.py", "kernels.toml"):
        shutil.copy(name, other)
    code = f"from einkern import aot; aot.build('kernels.toml', 'out', {targets[::-1]}, jobs=1)"
    processes.run(code, other, PYTHONHASHSEED=7, EINKERN_TARGET=project.lowest)
    assert project.files(other / "out") == project.files()
    assert str(project.folder).encode() not in b"".join(project.files().values())


def test_only_what_is_new_is_compiled_and_only_its_own_files_are_deleted(project):
    project.build(SCALE, [project.lowest, "sm_80"])
    (notes := project.kernels / project.lowest / "notes.einkern").write_text("mine")
    built = project.build(SCALE + SCALE.replace("2,3", "7"))
    assert [program.compiled for program in built] == [False, False, True]
    assert not any(program.compiled for program in project.build(SCALE))
    assert len(project.files()) == 5 and notes.exists() and not (project.kernels / "sm_80").exists()


def test_a_failure_leaves_the_folder_whole(project, monkeypatch):
    project.build(SCALE)
    before = project.files()
    with pytest.raises(aot.ManifestError):
        project.build(DENSE + SCALE.replace("scale", "product"))
    with pytest.raises(aot.ManifestError, match=r"op 1 \(flow:scale\): .*sm_12"):
        project.build(SCALE, ["sm_12"])
    monkeypatch.setattr(builder, "generate", lambda *_: os._exit(1))
    with pytest.raises(ek.EinkernError, match="crashed or was killed"):
        project.build(DENSE)
    assert project.files() == before


def test_the_command_prints_a_table_or_json(project):
    project.write(f'targets = ["aarch64"]\n{SCALE}')
    table = project.command("build", "kernels.toml", "--out", "kernels").output.splitlines()
    assert table[2].split()[:4] == ["flow:scale", "aarch64", "1", "1"] and "2 compiled and 0 up to date" in table[-1]
    listed = json.loads(project.command("build", "kernels", "--json").stdout)
    assert [(each["op"], each["compiled"]) for each in listed] == [("runtime", False), ("flow:scale", False)]


def test_a_stale_folder_says_so_and_can_be_renewed(project, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(cache, "release", lambda: "source 0, LLVM 1")
        project.build(SCALE)
    project.manifest.unlink()
    with pytest.raises(ek.NotBuiltError, match=r"is stale: .*LLVM 1.*renew it with `einkern build .*kernels`"):
        project.deploy().scale(X)
    assert "is stale" in project.command("cache", "verify", "kernels").output
    assert project.command("build", "kernels").exit_code == 0
    assert (project.deploy().scale(X) == 6).all() and len(project.files()) == 4


@pytest.mark.parametrize(
    ("index", "cause"), [(None, "is not a folder from"), ("{", "is damaged"), ('{"format": 9}', "has format 9")]
)
def test_an_unusable_folder_is_a_warning_while_compiling_is_on(project, index, cause):
    project.kernels.mkdir()
    if index:
        (project.kernels / "einkern.json").write_text(index)
    with pytest.warns(RuntimeWarning, match=cause):
        assert (project.deploy(jit=True).scale(X) == 6).all()


def test_a_damaged_entry_is_never_run_and_is_mended(project):
    project.build(SCALE)
    for path in project.kernels.glob("*/*.einkern"):
        path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ek.NotBuiltError, match="is damaged; mend it"):
        project.deploy().scale(X)
    path.unlink()
    verdict = project.command("cache", "verify", "kernels")
    assert verdict.exit_code == 1 and "is missing" in verdict.output and "is damaged" in verdict.output
    aot.build(project.kernels)
    assert (project.deploy().scale(X) == 6).all()


@x86_only
def test_the_best_target_that_may_run_is_loaded(project, monkeypatch):
    project.build(SCALE, ["x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64"])
    opened, load = [], cache.load
    monkeypatch.setattr(cache, "load", lambda path: opened.append(path.parent.name) or load(path))
    for ceiling in ("x86-64-v2", "x86-64-v3"):
        monkeypatch.setenv("EINKERN_TARGET", ceiling)
        opened.clear()
        assert (project.deploy().scale(X) == 6).all() and set(opened) == {ceiling}


@x86_only
def test_code_for_a_greater_machine_is_refused(project, monkeypatch):
    project.build(SCALE, ["x86-64-v4", "aarch64", "sm_90"])
    monkeypatch.setenv("EINKERN_TARGET", "x86-64-v3")
    with pytest.raises(ek.NotBuiltError, match="has code for aarch64, sm_90, x86-64-v4, none of which runs here"):
        project.deploy().scale(X)


def test_several_targets_may_follow_one_flag(project):
    project.write(SCALE)
    result = project.command("build", "--target", "x86-64-v2", "aarch64", "kernels.toml", "--out", "kernels", "--json")
    assert {each["target"] for each in json.loads(result.stdout)} == {"x86-64-v2", "aarch64"}
