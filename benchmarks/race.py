"""Races einkern against PyTorch, JAX, ONNX Runtime and Numba, on workloads.py and on ResNet-18.

With no arguments it runs everything, and rewrites its tables and chart in docs/performance.md, which gives the
method. With any, it only prints. Run it on an idle machine, after `pip install -r benchmarks/requirements.txt`.
"""

import importlib.util
import sys

import chart
import entries
import machine
import report
import runner
import timing
from contest import COMPILED, OTHERS, PYTORCH, Race
from workloads import suite


def main() -> int:
    parser = runner.parser_for(__doc__)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    parser.add_argument("--only-pytorch", action="store_true", help="leave out JAX, ONNX Runtime and Numba")
    options = parser.parse_args()
    workloads = {work.name: work for work in suite()}
    groups = {name: work.group for name, work in workloads.items()} | dict.fromkeys(entries.RESNET_BATCHES, "network")
    names = runner.select(parser, options.names, groups)
    peers = {*PYTORCH, *(() if options.only_pytorch else OTHERS)} - ({COMPILED} if options.no_compile else set())
    if not options.only_pytorch and not all(map(importlib.util.find_spec, ("jax", "onnx", "onnxruntime"))):
        parser.error("some peers are missing: run `pip install -r benchmarks/requirements.txt`, or use --only-pytorch")

    def enter(name: str) -> Race:
        return entries.workload_race(workloads[name], peers) if name in workloads else entries.resnet_race(name, peers)

    record = runner.run_all(names, enter)
    sections = {
        "results": report.results(record.outcomes),
        "summary": report.summary(record.outcomes),
        "losses": report.losses(record.outcomes, record.failures),
    }
    print("", *sections.values(), report.misses(record.outcomes), sep="\n\n")
    if record.outcomes and not (options.names or options.no_compile or options.only_pytorch):
        sections["setting"] = f"{report.setting('torch', 'jax', 'onnxruntime', 'numba')}\n{machine.limits()}"
        sections["chart"] = "![The speed of einkern and of each other peer, relative to PyTorch](performance.svg)"
        report.PAGE.with_suffix(".svg").write_text(chart.draw(record.outcomes), encoding="utf-8")
        report.publish(sections)
    return record.status


if __name__ == "__main__":
    timing.restart_with_warm_heap()
    sys.exit(main())
