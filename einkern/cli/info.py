"""`einkern info`."""

import importlib.metadata
import os
import platform
import warnings
from typing import Any

import click

import einkern
from einkern.cli.output import examples, json_option, print_json, size
from einkern.runtime import cache, eviction, prebuilt
from einkern.runtime.targets import host_target, missing_features, target_named

_PACKAGES = ("numpy", "llvmlite", "numba", "torch", "cuda-bindings", "pycuda")


@click.command(epilog=examples("einkern info", "EINKERN_PREBUILT=kernels einkern info --json"))
@json_option
def info(as_json: bool) -> None:
    """Show versions, this machine's targets, the cache and the built folders."""
    host, files = host_target(), eviction.files_in(cache.folder())
    with warnings.catch_warnings(action="ignore"):  # what is wrong with a folder is in the report
        folders = list(map(_describe, prebuilt.listed()))
    facts: dict[str, Any] = {
        "einkern": einkern.__version__,
        "release": cache.release(),
        "python": platform.python_version(),
        "packages": {name: version for name in _PACKAGES if (version := _version(name))},
        "cpu": host.cpu,
        "vector_bytes": host.vector_bytes,
        "targets": [name for name in prebuilt.PORTABLE if not missing_features(target_named(name))],
        "threads": einkern.get_num_threads(),
        "gpu": gpu_name(),
        "jit": prebuilt.may_compile(),
        "cache": str(cache.folder()),
        "cache_entries": sum(not file.is_partial for file in files),
        "cache_bytes": sum(file.size for file in files),
        "cache_limit_bytes": eviction.limit(),
        "prebuilt": folders,
        "variables": {name: value for name, value in sorted(os.environ.items()) if name.startswith("EINKERN_")},
    }
    if as_json:
        return print_json(facts)
    for name, value in facts.items():
        if name.startswith("cache") and name.endswith("bytes"):
            name, value = name.replace("cache_bytes", "cache_size").removesuffix("_bytes"), size(value)
        elif isinstance(value, dict):
            value = ", ".join(f"{key}={part}" for key, part in value.items())
        elif isinstance(value, list):
            value = ("\n" + " " * 16 if name == "prebuilt" else ", ").join(value)
        click.echo(f"{name.replace('_', ' '):16}{'none' if value in ('', None) else value}")


def _describe(folder: prebuilt.Folder | str) -> str:
    if isinstance(folder, str):
        return folder
    usable = [cpu.name for cpu in folder.stand_ins(host_target()) if cpu.name in folder.targets]
    return f"{folder.path} has {', '.join(folder.targets)}; this CPU runs {usable[0] if usable else 'none of them'}"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def gpu_name() -> str | None:
    from einkern.runtime.cuda.driver import primary_driver

    try:
        return f"sm_{primary_driver(0).capability}"
    except einkern.DeviceError:
        return None
