"""Turns outcomes into Markdown, and puts it between the markers in docs/performance.md."""

import importlib.metadata
import platform
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import machine
import targets
from contest import OTHERS, OURS, PYTORCH, Outcome

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def figure(value: float) -> str:
    """Three significant digits, and no exponent."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def milliseconds(seconds: float) -> str:
    return figure(1e3 * seconds)


def setting(*packages: str) -> str:
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("einkern", "llvmlite", "numpy", *packages))
    return f"Measured on {machine.hardware()}, with Python {platform.python_version()}, {', '.join(versions)}."


def results(outcomes: Sequence[Outcome]) -> str:
    entered = {name for outcome in outcomes for name in (*outcome.rounds, *outcome.dropped)}
    variants, others = ([name for name in names if name in entered] for names in (PYTORCH, OTHERS))

    def time(outcome: Outcome, name: str) -> str:
        if name not in outcome.rounds:
            return "failed" if name in outcome.dropped else ""
        lead = f" ({figure(outcome.lead_over(name))}x)" if name in others else ""
        return milliseconds(outcome.seconds(name)) + lead

    def row(outcome: Outcome) -> list[str]:
        return [
            outcome.name,
            *(time(outcome, name) for name in (OURS, *variants)),
            f"**{figure(outcome.ratio)}x**",
            *(time(outcome, name) for name in others),
            f"{outcome.floor / outcome.seconds(OURS):.0%} of {outcome.bound}",
            f"{outcome.first_call:.2f} s",
        ]

    rows = []
    header = ["Workload", OURS, *variants, "Ratio", *others, "Share of limit", "First call"]
    for group in dict.fromkeys(outcome.group for outcome in outcomes):
        rows.append([f"*{group}*", *[""] * (len(header) - 1)])
        rows += [row(outcome) for outcome in outcomes if outcome.group == group]
    return table(header, rows)


def summary(outcomes: Sequence[Outcome]) -> str:
    return table(["Figure", "Measured"], [verdict[:2] for verdict in targets.verdicts(outcomes)])


def misses(outcomes: Sequence[Outcome], share: float = 1.0) -> str:
    """For whoever tunes the compiler. It is printed, and never published."""
    missed = [verdict for verdict in targets.verdicts(outcomes, share) if not verdict.met]
    return "\n".join(f"Missed: {name} is {measured}, and should be {target}" for name, measured, target, _ in missed)


def losses(outcomes: Sequence[Outcome], failures: Mapping[str, str]) -> str:
    """Every race that einkern did not win, and everything that could not be timed properly."""
    lines = [f"- **{name} failed** and is left out of the figures. {problem}" for name, problem in failures.items()]
    for outcome in outcomes:
        winner = min(outcome.rounds, key=outcome.lead_over)
        if (lead := outcome.lead_over(winner)) < 1:
            lines.append(f"- {outcome.name}: einkern has {lead:.2f} of the speed of {winner}.")
        lines += [f"- {outcome.name}: {peer} was not timed. {problem}" for peer, problem in outcome.dropped.items()]
    return "\n".join(lines) or "No peer was faster on any of these."


def publish(sections: Mapping[str, str], page: Path = PAGE) -> None:
    """Replaces what lies between `<!-- NAME -->` and `<!-- /NAME -->`, for each section."""
    text = page.read_text(encoding="utf-8")
    for name, content in sections.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        if opening not in text or closing not in text:
            raise ValueError(f"{page} lacks the markers {opening} and {closing}")
        text = f"{text[: text.index(opening)]}{opening}\n\n{content}\n\n{text[text.index(closing) :]}"
    page.write_text(text, encoding="utf-8")
