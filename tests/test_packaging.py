import os
import shutil
import subprocess
import sys
import zipfile

import processes
from processes import ROOT


def test_the_import_is_light():
    heavy = ("numba", "torch", "ml_dtypes", "einkern.compiler", "einkern.codegen")
    assert processes.run(f"import sys; print([name for name in sys.modules if name.startswith({heavy})])") == "[]"


def test_the_wheel_runs_the_quickstart_and_a_model_outside_the_checkout_with_an_empty_path(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "einkern", source / "einkern", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    assert sorted(os.listdir(site))[0] == "einkern" and len(os.listdir(site)) == 2
    assert (site / "einkern" / "py.typed").exists()

    shutil.copy(ROOT / "examples" / "quickstart.py", tmp_path)
    code = "import runpy; print(ek.__file__); runpy.run_path('quickstart.py', run_name='__main__')"
    output = processes.run(code, cwd=tmp_path, PYTHONPATH=site, PATH="", EINKERN_CACHE_DIR=tmp_path / "cache")
    assert output.startswith(str(site))
    assert "matches NumPy" in output and "kernel 1 of" in output

    code = """
        import torch
        torch.manual_seed(0)
        model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()), torch.randn(4, 8)
        torch.compile(model, backend="einkern", options={"fallback": False})(x).sum().backward()
        torch.testing.assert_close(model[0].weight.grad, torch.autograd.grad(model(x).sum(), model[0].weight)[0])
        print(ek.__file__, *ek.cache_info())
    """
    for counts in ("2 0", "0 2"):  # a second process compiles nothing
        output = processes.run(code, cwd=tmp_path, PYTHONPATH=site, PATH="", EINKERN_CACHE_DIR=tmp_path / "cache")
        assert output.startswith(str(site)) and output.endswith(counts)
    assert "[torch_dynamo_backends]" in next(site.glob("*/entry_points.txt")).read_text()
