"""The object file: every routine's kernels for every target, their wrappers and the runtime, as one LLVM module."""

from collections.abc import Callable, Sequence
from functools import partial

import llvmlite.binding as llvm

from einkern.aot.manifest import Manifest, ManifestError
from einkern.aot.standalone import features
from einkern.aot.standalone.constants import Constants
from einkern.aot.standalone.interface import Interface
from einkern.aot.standalone.kernels import Part, compile_part
from einkern.aot.standalone.wrappers import PUBLIC, Wrapper, error_function
from einkern.aot.workers import compile_all
from einkern.codegen.cpu.assembler import machine_for, parse
from einkern.ir.target import Target
from einkern.language.sites import reporting_bugs
from einkern.runtime import templates
from einkern.runtime.lock import LOCK
from einkern.runtime.targets import architecture_of

_MOST_DATA_BYTES = 1792 << 20  # a program's code and static data must lie within 2 GiB


def object_file(
    source: Manifest,
    interfaces: Sequence[Interface],
    targets: Sequence[Target],
    jobs: int | None,
    progress: Callable[[int, int], object],
) -> bytearray:
    """`targets` come best first."""
    routines = [(number, routine) for number, interface in enumerate(interfaces) for routine in interface.routines]
    constants, baseline = Constants(routine.variant for _, routine in routines), features.baseline(targets[0])
    _require_room(source, constants.size)
    tasks = [
        (number, partial(compile_part, f"op.{name}.{level}", program, target, constants.releasable(variant).keys()))
        for number, (name, variant, *_) in routines
        for program in [variant.program(variant.results)]
        for level, target in enumerate(targets)
    ]
    # The last step is LLVM's, over all of them.
    parts = compile_all(source, tasks, jobs, lambda done, total: progress(done, total + 1))
    wrappers = [
        Wrapper(interfaces[number], routine, parts[at * len(targets) :][: len(targets)], constants, baseline)
        for at, (number, routine) in enumerate(routines)
    ]
    _require_room(source, constants.size + sum(wrapper.frozen_bytes for wrapper in wrappers))
    with reporting_bugs():
        texts = [constants.definition, features.best_level(targets)]
        texts += [text for wrapper in wrappers for text in wrapper.definitions()]
        texts += [text for interface in interfaces for text in error_function(interface, baseline)]
        runtime = "pool", "standalone", f"{architecture_of(baseline.triple)}_features"
        code = _link(templates.module(baseline, runtime, "\n\n".join(["", *texts])), parts, baseline)
    progress(len(tasks) + 1, len(tasks) + 1)
    return constants.fill(code)


def _require_room(source: Manifest, size: int) -> None:
    if size > _MOST_DATA_BYTES:
        raise ManifestError(
            f"{source.path}: its captured arrays and their packed copies take {size >> 20:,} MiB, and an object file"
            f" has room for {_MOST_DATA_BYTES >> 20:,}; pass the largest as arguments"
        )


def _link(source: str, parts: Sequence[Part], baseline: Target) -> bytes:
    """Only the public functions are left visible, so that any number of objects go into one program."""
    with LOCK:
        context = llvm.create_context()
        module = parse(source, context)
        for part in parts:
            module.link_in(parse(part.image.code.decode(), context))
        defined = [value for value in (*module.functions, *module.global_variables) if not value.is_declaration]
        for value in defined:
            if value.name.startswith(PUBLIC):
                continue
            value.name = f"einkern.{value.name}"
            if value.linkage == llvm.Linkage.external:
                value.linkage = "internal"
        for value in defined:
            value.name = value.name.removeprefix(PUBLIC)
        return bytes(machine_for(baseline).emit_object(module))
