"""An entry, and its text."""

import json
import re
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Entry:
    """One `[[op]]`, in TOML's own types."""

    name: str = ""
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    literals: dict[str, str] = field(default_factory=dict)
    objects: dict[str, str] = field(default_factory=dict)
    backward: bool = False
    gradients: list[list[int]] = field(default_factory=list)
    symbol: str = ""  # its name in C

    def __str__(self) -> str:
        return "\n".join(["[[op]]", *(f"{key} = {toml(value)}" for key, value in vars(self).items() if value)])


def toml(value: Any) -> str:
    """On one line, which TOML's writers do not offer for tables."""
    if isinstance(value, dict):
        keys = [key if re.fullmatch(r"[\w-]+", key, re.ASCII) else toml(key) for key in value]
        return "{ " + ", ".join(f"{key} = {toml(part)}" for key, part in zip(keys, value.values(), strict=True)) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml, value)) + "]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
