"""Where machine code comes from: a built folder, the disk cache, or the compiler."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from einkern import progress, switches
from einkern.ir.canonical import fingerprint
from einkern.ir.gpu import GpuTarget
from einkern.ir.target import Target
from einkern.jit import hooks
from einkern.jit.compiled import Compiled
from einkern.jit.layout import Layouts
from einkern.jit.memo import once
from einkern.jit.variant import Variant, abridge
from einkern.runtime import cache, prebuilt
from einkern.runtime.targets import host_target

T = TypeVar("T")

_counts: Counter[str] = Counter()


class CacheInfo(NamedTuple):
    compiles: int
    disk_hits: int


def cache_info() -> CacheInfo:
    """How many op signatures this process has compiled, and how many it has found on disk."""
    return CacheInfo(_counts["compiles"], _counts["disk_hits"])


class Job(NamedTuple):
    """A variant that needs code, for these layouts of its results."""

    variant: Variant
    results: Layouts
    target: Target | GpuTarget
    compiled: Compiled
    fingerprint: bytes


Source: TypeAlias = Callable[[Job], bytes | None]  # gives an image, as the cache holds it


def _from_compiler(job: Job) -> bytes | None:
    if not prebuilt.may_compile():
        return None
    variant, target, start = job.variant, job.target, time.perf_counter()
    with progress.watching(variant.name, "loading the compiler", variant.seconds):
        image = job.compiled._image()
    problem = cache.write(cache.key_for(job.fingerprint, target), image, f"{target.name} {variant.call}")
    if switches.is_on("EINKERN_LOG"):
        reason = (
            variant.reason if job.results == variant.results else f"out={abridge(repr(variant.assemble(job.results)))}"
        )
        reason += f", for {target.name}" if target != host_target() else ""
        line = f"einkern: compiled {variant.name} in {time.perf_counter() - start:.3f} s: {reason}"
        print(line + (f" (not cached: {problem})" if problem else ""), file=sys.stderr)
    return image


SOURCES: list[tuple[Source, str]] = [
    (lambda job: prebuilt.read(job.fingerprint, job.target), "disk_hits"),
    (lambda job: cache.read(cache.key_for(job.fingerprint, job.target)), "disk_hits"),
    (_from_compiler, "compiles"),
]


def build(variant: Variant, results: Layouts, target: Target | GpuTarget) -> tuple[Compiled, bytes]:
    """With the image from the first source that has one. Raises `NotBuiltError` if none has."""
    general, results = variant.general, variant.generalised(results)

    def find() -> tuple[Compiled, bytes]:
        program = general.program(results)
        job = Job(general, results, target, Compiled(program, target, general), fingerprint(program))
        for source, count in SOURCES:
            if image := source(job):
                _counts[count] += 1
                hooks.record(job)
                if switches.is_on("EINKERN_DUMP"):
                    job.compiled._make()
                return job.compiled, image
        raise hooks.refuse(job)

    compiled, image = once(general.built, (results, target), find)
    return compiled._at(variant.sizes), image


def load(variant: Variant, results: Layouts, where: Hashable, link: Callable[[], T]) -> T:
    """What `link` makes of the image. It is kept for each device, and all the sizes of dynamic axes share it."""
    executable: Any = once(variant.general.loaded, (variant.generalised(results), where), link)
    return executable  # type: ignore[no-any-return]
