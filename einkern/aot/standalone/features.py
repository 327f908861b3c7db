"""How an object file tells which of its targets a CPU runs."""

from collections.abc import Sequence
from dataclasses import replace

from einkern.codegen.cpu.function import Function
from einkern.codegen.cpu.values import constant, constants
from einkern.ir.target import Target
from einkern.runtime.targets import architecture_of

# The bit of each feature, in each word of `@features`.
_WORDS: dict[str, list[dict[str, int]]] = {
    "x86_64": [
        {"sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20}  # leaf 1, ecx
        | {"movbe": 22, "popcnt": 23, "xsave": 26, "avx": 28, "f16c": 29},
        {"bmi": 3, "avx2": 5, "bmi2": 8}  # leaf 7, ebx
        | {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
        {"avx512vbmi": 1, "avx512vbmi2": 6, "avx512vnni": 11},  # leaf 7, ecx
        {"amx-bf16": 22, "amx-tile": 24, "amx-int8": 25},  # leaf 7, edx
        {"avxvnni": 4, "avx512bf16": 5},  # leaf 7.1, eax
        {"sahf": 0, "lzcnt": 5},  # leaf 0x80000001, ecx
        {"avx": 2, "avx512f": 7, "amx-tile": 18},  # XCR0, whose bits for one set of registers go together
    ],
    "aarch64": [{"fp-armv8": 0, "neon": 1, "dotprod": 20}, {"bf16": 14}],  # HWCAP and HWCAP2
}
_LANES = 8
_OLDEST = {"x86_64": "x86-64", "aarch64": "generic"}


def for_linux(target: Target) -> Target:
    return replace(target, triple=f"{architecture_of(target.triple)}-unknown-linux-gnu")


def baseline(target: Target) -> Target:
    """For the code that chooses, which must run on any CPU of the architecture."""
    return replace(target, name="baseline", cpu=_OLDEST[architecture_of(target.triple)], features="")


def tested(target: Target) -> list[str]:
    """Those of its features that an object file can ask a CPU about. Its code is allowed no others."""
    return sorted({name for word in _WORDS[architecture_of(target.triple)] for name in word if target.has(name)})


def attributes(target: Target) -> str:
    """Of a function for `target`, in a module for the baseline."""
    features = ",".join(f"+{name}" for name in tested(target))
    return f'"target-cpu"="{baseline(target).cpu}" "tune-cpu"="{target.cpu}" "target-features"="{features}"'


def best_first(targets: Sequence[Target]) -> list[Target]:
    return sorted(targets, key=lambda target: (-len(tested(target)), target.name != "cpu", target.name))


def best_level(targets: Sequence[Target]) -> str:
    """The function that gives the place of the first of `targets` that the CPU runs, or else their number."""
    f = Function(targets[0])
    found = f.call("features", [], "i32", _LANES)
    for level, target in enumerate(targets):
        words = _WORDS[architecture_of(target.triple)]
        masks = [sum(1 << bit for name, bit in word.items() if target.has(name)) for word in words]
        wanted, lower = constants(masks + [0] * (_LANES - len(masks)), "i32"), f.fresh("lower")
        lacks = f.any(f.compare("ne", f.binary("and", found, wanted), wanted))
        f.leave_unless(f.binary("xor", lacks, 1), lower)
        if target.has("amx-int8"):
            f.leave_unless(f.call("request_matrix_registers", [], "i1"), lower)
        f.leave(constant(level, "i32"), lower)
    return f.definition("internal i32 @best_level()", constant(len(targets), "i32"))
