"""Races formulas with a huge intermediate against PyTorch eager, forward and backward, in time and in memory.

python benchmarks/lean_ops.py [NAME ...]    With no names, it rewrites their table in the docs.
"""

import statistics
import sys

import lean_cases
import memory
import report
import timing
import torch
from irregular_ops import checked_calls

import einkern as ek


def training_call(case, who):
    arguments, function = case.make(), ek.op(lambda *a: case.ours(*a)) if who == "ours" else case.theirs

    def call():
        out = function(*arguments)
        return torch.autograd.grad(out, [each for each in arguments if each.requires_grad], torch.ones_like(out))

    return call


def first_large_call(name, who):
    """A small one has loaded the libraries."""
    training_call(lean_cases.suite(small=True)[name], who)()
    return training_call(lean_cases.suite()[name], who)


def main():
    timing.restart_with_warm_heap()
    cases, rows, ratios = lean_cases.suite(), [], []
    for name in sys.argv[1:] or cases:
        calls = checked_calls(cases[name])
        rounds = timing.take_turns_undisturbed(calls)
        ours, theirs = (statistics.median(rounds[who]) for who in calls)
        ratios.append(theirs / ours)
        rows.append([name, report.milliseconds(ours), report.milliseconds(theirs), f"**{report.figure(ratios[-1])}x**"])
        rows[-1] += [f"{memory.peak_bytes(first_large_call, name, who) / 2**20:,.0f}" for who in calls]
        print("{:24} {:>8} {:>8} {} {:>8} {:>8}".format(*rows[-1]), flush=True)
    rows.append(["geometric mean", "", "", f"**{report.figure(statistics.geometric_mean(ratios))}x**", "", ""])
    if not sys.argv[1:]:
        table = report.table(["Workload", "einkern, ms", "eager, ms", "Ratio", "einkern, MiB", "eager, MiB"], rows)
        report.publish({"lean": f"{table}\n\n{report.setting('torch')}"})


if __name__ == "__main__":
    main()
