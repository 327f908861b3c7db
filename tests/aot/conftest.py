import importlib
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

from einkern import aot
from einkern.cli import main
from einkern.runtime.targets import host_target


class Project:
    """The current folder, with `flow.py` and an empty cache."""

    lowest = "x86-64-v2" if host_target().is_x86 else "aarch64"

    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch
        self.manifest, self.kernels, self.cache = folder / "kernels.toml", folder / "kernels", folder / "cache"

    def write(self, text):
        self.manifest.write_text(textwrap.dedent(text))

    def build(self, text, targets=()):
        self.write(text)
        return aot.build(self.manifest, self.kernels, targets or [self.lowest])

    def deploy(self, jit=False):
        """The ops, as a new process that is given the built folder would see them."""
        self._monkeypatch.setenv("EINKERN_PREBUILT", str(self.kernels))
        self._monkeypatch.setenv("EINKERN_JIT", str(int(jit)))
        self._monkeypatch.syspath_prepend(self.folder)
        sys.modules.pop("flow", None)
        return importlib.import_module("flow")

    def command(self, *words):
        return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)

    def files(self, folder=None):
        folder = folder or self.kernels
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def project(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("flow.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EINKERN_CACHE_DIR", str(tmp_path / "cache"))
    yield Project(tmp_path, monkeypatch)
    sys.modules.pop("flow", None)
