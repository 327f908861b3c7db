"""Ahead of time: `record` writes a manifest from a run, and `build` makes a folder of kernels from a manifest."""

from einkern.aot.builder import Built, build
from einkern.aot.manifest import ManifestError
from einkern.aot.recorder import Recorded, record

__all__ = ["Built", "ManifestError", "Recorded", "build", "record"]
