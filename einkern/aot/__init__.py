"""Ahead of time: `record` writes a manifest from a run. Of a manifest, `build` makes a folder of kernels for Python,
and `export` an object file for C and Fortran."""

from einkern.aot.builder import Built, build
from einkern.aot.exporter import Exported, export
from einkern.aot.manifest import ManifestError
from einkern.aot.recorder import Recorded, record

__all__ = ["Built", "Exported", "ManifestError", "Recorded", "build", "export", "record"]
