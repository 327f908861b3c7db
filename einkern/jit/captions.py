"""The words that `explain()` and `bench` share: lines of source, launches and temporaries."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from einkern.ir import formulas, traverse
from einkern.ir.loops import Repeat, Step
from einkern.ir.nodes import MAX_EXTENT
from einkern.ir.provenance import Origin
from einkern.jit.layout import Sizes
from einkern.jit.variant import abridge
from einkern.language.sites import Site

if TYPE_CHECKING:
    from einkern.compiler.accounts import Account

_MOST_TEMPORARIES = 5


def caption(origin: Origin, name: str) -> str:
    """Such as `gradient of model.py:12: y = x @ w`. The op's `name` stands for lines that are not the user's."""
    text = name
    if line := origin.rule or origin.line:
        site = Site(*line)
        text = f"{os.path.basename(site.file)}:{site.line}" + (f": {abridge(site.text)}" if site.text else "")
    return f"gradient rule at {text}" if origin.rule else f"gradient of {text}" if origin.is_gradient else text


def captions(origins: Sequence[Origin], name: str) -> list[str]:
    return list(dict.fromkeys(caption(origin, name) for origin in origins)) or [name]


def launches(steps: Sequence[Step], sizes: Sizes, loops: tuple[Repeat, ...] = ()) -> Iterator[str]:
    """For each kernel, how often a call launches it; nothing if it is in no loop."""
    for step in steps:
        if isinstance(step, Repeat):
            yield from launches(step.steps, sizes, (*loops, step))
            continue
        count, is_open = 1, False
        for loop in loops:
            is_known = all(node in sizes for node in traverse.symbols(loop.times))
            times = formulas.value(loop.times, sizes) if is_known else MAX_EXTENT
            count, is_open = (count, True) if times >= MAX_EXTENT else (count * times, is_open)
        most = "up to " if any(loop.running for loop in loops) and (count > 1 or not is_open) else ""
        often = f"launched {most}{'once' if count == 1 else f'{count:,} times'}"
        yield (
            "" if not loops else f"{often} for each step of a loop that data ends" if is_open else f"{often}, in a loop"
        )


def temporaries(account: Account, sizes: Sizes, name: str, at_load: int) -> list[str]:
    """The largest, under a heading. The first `at_load` kernels of `account` have no number."""
    lines = []
    for each in sorted(account.temporaries, key=lambda each: -each.size(sizes))[:_MOST_TEMPORARIES]:
        text = f"  {each.size(sizes):,} bytes: {each.name}, {each.tensor.dtype}{each.shape(sizes)}"
        if each.last_reader >= at_load:
            text += f", kept until kernel {each.last_reader - at_load + 1}"
        lines.append(f"{text}, for {caption(each.origin, name)}")
    return ["largest temporaries", *lines] if lines else []
