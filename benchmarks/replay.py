"""Lists the kernels of the benchmark workloads that differ from those of an earlier commit. It times nothing.

python benchmarks/replay.py          # against HEAD: a refactoring should change none
python benchmarks/replay.py main~3
"""

import dataclasses
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
TARGETS = ("x86-64-v3", "x86-64-v4", "sm_90")


def digest(code: str) -> str:
    """Of a kernel's text, with its comments dropped and its variables numbered."""
    numbers: dict[str, str] = {}
    text = re.sub(r"(?m)^//.*\n|kernel\d+_\w+", "", code)
    text = re.sub(r"\b[A-Za-z_][\w']*+(?!\()", lambda name: numbers.setdefault(name[0], f"_{len(numbers)}"), text)
    return hashlib.sha256(text.strip().encode()).hexdigest()


def record() -> dict[str, list[str]]:
    """A digest for each kernel that the importable einkern makes, by workload and target."""
    import held_out
    import workloads

    from einkern.ir.printer import show_plan

    found = {}
    for work in (*workloads.suite(), *held_out.suite()):
        op, arguments = work.op(), (work.seed(), *work.inputs())
        for target in TARGETS:
            compiled = op.compile(*arguments, target=target)
            if target.startswith("sm_"):
                texts = re.findall(r'(?ms)^extern "C".*?^}', compiled.source)
            else:
                distinct = [kernel for kernel in compiled.kernels if not getattr(kernel, "arguments", None)]
                plans = (dataclasses.replace(compiled.plan, prepare=(), steps=(k,)) for k in distinct)
                texts = [show_plan(plan).split("\n", 2)[2] for plan in plans]
            found[f"{work.name} for {target}"] = list(map(digest, texts))
    return found


def start(tree: Path, cache: str) -> subprocess.Popen[bytes]:
    environment = os.environ | {"PYTHONPATH": str(tree), "EINKERN_CACHE_DIR": cache}
    return subprocess.Popen([sys.executable, __file__, "--record"], env=environment, stdout=subprocess.PIPE)


def main(revision: str = "HEAD") -> int:
    with tempfile.TemporaryDirectory() as old, tempfile.TemporaryDirectory() as cache:
        archive = subprocess.check_output(["git", "archive", revision, "einkern"], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", old], input=archive, check=True)
        runs = [start(tree, cache) for tree in (Path(old), ROOT)]
        before, after = (json.loads(run.communicate()[0]) for run in runs)
    changed = [name for name in after if set(after[name]) != set(before[name])]
    for name in changed:
        new = sum((Counter(after[name]) - Counter(before[name])).values())
        print(f"{name}: {len(before[name])} distinct kernels, then {len(after[name])}, of which {new} are new")
    print(f"{len(changed)} of {len(after)} programs differ from {revision}")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(print(json.dumps(record())) if sys.argv[1:] == ["--record"] else main(*sys.argv[1:]))
