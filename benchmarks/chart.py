"""Draws outcomes as an SVG: a bar for einkern and a mark for each other peer, against the fastest PyTorch."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from contest import JAX, NUMBA, ONNX, OTHERS, OURS, Outcome

WIDTH, LEFT, RIGHT, TOP, ROW = 860, 190, 70, 78, 19
SLOWEST = 1 / 8  # a peer slower than this is drawn hollow, at the edge
COLOURS = {OURS: "#0072b2", JAX: "#d55e00", ONNX: "#009e73", NUMBA: "#cc79a7"}
SHAPES = {OURS: "m-6-6h12v12h-12z", JAX: "m0-5l5 9h-10z", ONNX: "m0-6l6 6l-6 6l-6-6z", NUMBA: "m-4-4h8v8h-8z"}


def text(x: float, y: float, words: str, anchor: str = "start", weight: str = "normal") -> str:
    return f'<text x="{x:.1f}" y="{y + 4}" text-anchor="{anchor}" font-weight="{weight}">{escape(words)}</text>'


def mark(x: float, y: float, contender: str, hollow: bool = False) -> str:
    fill, stroke = ("white", COLOURS[contender]) if hollow else (COLOURS[contender], "white")
    return f'<path d="M{x:.1f} {y}{SHAPES[contender]}" fill="{fill}" stroke="{stroke}"/>'


def speeds(outcome: Outcome) -> dict[str, float]:
    names = [name for name in (OURS, *OTHERS) if name in outcome.rounds]
    return {name: outcome.seconds(outcome.rival) / outcome.seconds(name) for name in names}


def draw(outcomes: Sequence[Outcome]) -> str:
    groups = list(dict.fromkeys(outcome.group for outcome in outcomes))
    bottom = TOP + ROW * (len(groups) + len(outcomes))
    fastest = max(speed for outcome in outcomes for speed in speeds(outcome).values())
    low, high = round(math.log2(SLOWEST)), max(math.ceil(math.log2(fastest)), 1)

    def place(speed: float) -> float:
        return LEFT + (WIDTH - LEFT - RIGHT) * (max(math.log2(speed), low) - low) / (high - low)

    def frame() -> Iterator[str]:
        yield f'<rect width="{WIDTH}" height="{bottom + 10}" fill="white"/>'
        yield text(10, 16, "Speed relative to the fastest PyTorch variant (log scale; right is faster)", weight="bold")
        for n, name in enumerate(COLOURS):
            yield mark(LEFT + 130 * n, 40, name) + text(LEFT + 130 * n + 12, 40, name)
        yield mark(LEFT + 520, 40, JAX, hollow=True) + text(LEFT + 532, 40, "off the scale")
        for power in range(low, high + 1):
            x = place(2**power)
            yield f'<path d="M{x:.1f} {TOP - 4}V{bottom}" stroke="{"#ddd" if power else "#222"}"/>'
            yield text(x, TOP - 14, f"{2**power}x" if power >= 0 else f"1/{2**-power}", "middle")

    def row(outcome: Outcome, y: float) -> Iterator[str]:
        yield text(LEFT - 14, y, outcome.name, "end")
        yield f'<path d="M{place(1):.1f} {y}H{place(outcome.ratio):.1f}" stroke="{COLOURS[OURS]}" stroke-width="12"/>'
        yield text(WIDTH - 14, y, f"{outcome.ratio:.2f}x", "end")
        for name, speed in speeds(outcome).items():
            if name != OURS:
                yield mark(place(speed), y, name, hollow=speed < SLOWEST)

    parts, heights = list(frame()), iter(range(TOP + ROW // 2, bottom, ROW))
    for group in groups:
        parts.append(text(10, next(heights), group, weight="bold"))
        for outcome in outcomes:
            if outcome.group == group:
                parts += row(outcome, next(heights))
    size = f'width="{WIDTH}" viewBox="0 0 {WIDTH} {bottom + 10}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">'
    return "\n".join([opening, *parts, "</svg>\n"])
