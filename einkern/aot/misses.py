"""What to say when a kernel was not built, and compiling is off."""

import difflib
import textwrap
from collections.abc import Iterator

from einkern.entries.calls import entry_for
from einkern.errors import NotBuiltError
from einkern.ir.gpu import GpuTarget
from einkern.ir.target import Target
from einkern.jit.fallback import signature_of
from einkern.jit.sources import Job
from einkern.jit.variant import Variant
from einkern.runtime import prebuilt

_LONGEST_CALL = 400


def not_built(job: Job) -> NotBuiltError:
    variant, target = job.variant, job.target
    call = textwrap.shorten(signature_of(variant).call, _LONGEST_CALL, placeholder=" ...")
    lines = [f"{call} was not built, and EINKERN_JIT=0 forbids compiling it."]
    obstacles = list(_obstacles(job.fingerprint, target))
    lines += obstacles
    if not obstacles or any(_serves(folder, target) for folder in prebuilt.folders()):
        lines += _advice(variant)
    return NotBuiltError("\n".join(lines))


def _obstacles(content: bytes, target: Target | GpuTarget) -> Iterator[str]:
    for folder in prebuilt.listed():
        if isinstance(folder, str):
            yield folder
        elif not _serves(folder, target):
            machine = target.name if isinstance(target, GpuTarget) else target.cpu
            yield f"{folder.path} has code for {', '.join(folder.targets)}, none of which runs here, on {machine}."
    for path in prebuilt.entries_for(content, target):
        if path.exists():
            yield f"{path} is damaged; mend it with `einkern build {path.parents[1]}`."
    if isinstance(target, GpuTarget) and target.unaligned:
        yield "An array does not start on a 16-byte boundary, as built kernels need; pass a copy of it."


def _serves(folder: prebuilt.Folder, target: Target | GpuTarget) -> bool:
    return any(built.name in folder.targets for built in folder.stand_ins(target))


def _advice(variant: Variant) -> Iterator[str]:
    own, signatures = signature_of(variant), prebuilt.signatures()
    stem = variant.name.removesuffix(".forward").removesuffix(".backward")
    kin = [built for built in signatures if built.name == own.name] or [s for s in signatures if s.name == stem]
    if any(built.trace == own.trace for built in kin):
        yield "It is in a folder's index, but its file or its target is not; `einkern cache verify FOLDER` tells."
    elif own._replace(trace="") in [built._replace(trace="") for built in kin]:
        yield "That signature was built, but its trace differs now: the op, or something that it reads, has changed."
    elif kin:
        nearest = max(kin, key=lambda built: difflib.SequenceMatcher(None, own.call[:2000], built.call[:2000]).ratio())
        yield f"The nearest built signature is {textwrap.shorten(nearest.call, _LONGEST_CALL, placeholder=' ...')}."
    else:
        yield f"No signature of {stem} was built." if signatures else "EINKERN_PREBUILT names no built folder."
    try:
        yield f"Have this in the manifest, and run `einkern build`:\n\n{entry_for(variant)}"
    except ValueError as problem:
        yield f"No manifest can name it: {problem}."
