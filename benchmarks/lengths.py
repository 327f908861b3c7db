"""Plots the time and the memory of causal attention and its gradient against the length, for the page of recipes.

python benchmarks/lengths.py
"""

import statistics

import lean_cases
import memory
import report
import timing
from irregular_cases import Case, normal
from irregular_ops import checked_calls
from lean_ops import training_call

LENGTHS, HEADS, ROUNDS = (512, 1024, 2048, 4096, 8192, 16384), 4, 5
LONGEST_STORED = 8192  # beyond which the scores of the plain formula need over 16 GiB
PAGE = report.PAGE.with_name("recipes.md")
FORMULAS = {
    "plain": (lean_cases.causal, lean_cases.causal_twin),
    "soft cap": (lean_cases.capped, lean_cases.capped_twin),
}
LINES = {
    ("plain", "ours"): ("einkern, plain", "#0072b2", "-"),
    ("plain", "theirs"): ("PyTorch, plain: its fused kernel", "#d55e00", "-"),
    ("soft cap", "ours"): ("einkern, soft cap", "#0072b2", "--"),
    ("soft cap", "theirs"): ("PyTorch, soft cap: the formula", "#d55e00", "--"),
}


def case_of(formula, length):
    return Case(*FORMULAS[formula], lambda: [normal(1, HEADS, length, 64, grad=True) for _ in "qkv"])


def first_large_call(formula, who, length):
    training_call(case_of(formula, 8), who)()
    return training_call(case_of(formula, length), who)


def measure(length):
    """The seconds and the bytes for each line."""
    lines = [line for line in LINES if line != ("soft cap", "theirs") or length <= LONGEST_STORED]
    rounds = timing.take_turns({line: training_call(case_of(line[0], length), line[1]) for line in lines}, ROUNDS)
    return {
        line: (statistics.median(rounds[line]), memory.peak_bytes(first_large_call, *line, length)) for line in lines
    }


def draw(found, path):
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "einkern"})
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    for at, (title, unit) in enumerate([("Time, ms", 1e-3), ("Memory, MiB", 2**20)]):
        for line, (label, colour, dashes) in LINES.items():
            points = [(length, each[line][at] / unit) for length, each in found.items() if line in each]
            panels[at].loglog(*zip(*points, strict=True), dashes, marker="o", color=colour, label=label)
        panels[at].set(title=title, xlabel="Length")
        panels[at].set_xticks(list(found), [f"{length:,}" for length in found])
        panels[at].yaxis.set_major_formatter("{x:,.0f}")
        panels[at].minorticks_off()
        panels[at].grid(color="#ddd")
    figure.legend(handles=panels[0].lines, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main():
    timing.restart_with_warm_heap()
    for formula in FORMULAS:
        checked_calls(case_of(formula, LENGTHS[1]))
    found = {length: measure(length) for length in LENGTHS}
    draw(found, PAGE.with_name("lengths.svg"))

    def cell(figures):
        return f"{report.milliseconds(figures[0])} ms, {figures[1] / 2**20:,.0f} MiB" if figures else ""

    rows = [[f"{length:,}", *(cell(each.get(line)) for line in LINES)] for length, each in found.items()]
    table = report.table(["Length", *(label for label, _, _ in LINES.values())], rows)
    report.publish({"lengths": f"{table}\n\n{report.setting('torch')}"}, PAGE)


if __name__ == "__main__":
    main()
