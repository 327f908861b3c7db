"""A compiled program as the cache holds it: object code, and what running it takes."""

from __future__ import annotations

import json
from typing import NamedTuple

from einkern.ir.formulas import Formula, spell
from einkern.ir.loops import Plan, Repeat, is_parallel


class Image(NamedTuple):
    code: bytes
    workspace_bytes: Formula = 0
    scratch_bytes: Formula = 0
    frozen_bytes: int = 0
    hazards: tuple[tuple[int, int, bool], ...] = ()  # the items of `Plan.hazards`
    parallel: bool = False
    repeats: bool = False

    @staticmethod
    def of(plan: Plan, code: bytes) -> Image:
        steps = plan.prepare + plan.steps
        return Image(
            code,
            spell(plan.workspace_bytes, plan.symbols),
            spell(plan.scratch_bytes, plan.symbols),
            plan.frozen_bytes,
            hazards=tuple((*pair, same_view) for pair, same_view in plan.hazards.items()),
            parallel=is_parallel(steps),
            repeats=any(isinstance(step, Repeat) for step in steps),
        )

    def to_bytes(self) -> bytes:
        """A line of JSON, then the code."""
        return json.dumps(self[1:]).encode() + b"\n" + self.code

    @staticmethod
    def from_bytes(payload: bytes) -> Image:
        line, _, code = payload.partition(b"\n")
        image = Image(code, *json.loads(line))
        return image._replace(hazards=tuple(map(tuple, image.hazards)))  # type: ignore[arg-type]
