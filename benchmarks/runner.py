"""Runs a list of races from a command line. One that fails is reported, and stops none of the rest."""

import argparse
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import contest
import machine
import report
import timing
from contest import Outcome, Race


@dataclass
class Record:
    outcomes: list[Outcome] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def status(self) -> int:
        """For the shell. A missed target is a finding, not an error."""
        return int(bool(self.failures) or any(outcome.dropped for outcome in self.outcomes))


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a workload or a group")
    return parser


def select(parser: argparse.ArgumentParser, names: Iterable[str], groups: Mapping[str, str]) -> list[str]:
    """The workloads that `names` ask for, given the group of each; all of them if there are no names."""
    wanted, known = set(names), dict.fromkeys([*groups.values(), *groups])
    if unknown := wanted - known.keys():
        parser.error(f"nothing is named {' or '.join(sorted(unknown))}; choose from {', '.join(known)}")
    return [name for name, group in groups.items() if not wanted or wanted & {name, group}]


def run_all(names: Iterable[str], enter: Callable[[str], Race]) -> Record:
    record = Record()
    with timing.cold_cache():
        for name in names:
            try:
                race = enter(name)
                outcome = contest.run(race)
                outcome.floor, outcome.bound = machine.floor(race.flops, race.bytes_read, outcome.bytes_written)
                times = ", ".join(f"{each} {report.milliseconds(outcome.seconds(each))}" for each in outcome.rounds)
                print(f"{name:28} {outcome.ratio:6.2f}x  ms: {times}", file=sys.stderr, flush=True)
                record.outcomes.append(outcome)
            except Exception as problem:
                traceback.print_exc()
                record.failures[name] = contest.describe(problem)
    return record
