"""The keys of `torch.compile(options=...)`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from einkern.errors import TraceError

_CHOICES: dict[str, tuple[Any, ...]] = {
    "freeze": (False, True),
    "fallback": (False, True),
    "precision": ("highest", "high", "medium"),
}


class Options(NamedTuple):
    freeze: bool = False
    fallback: bool = True
    precision: str = "highest"

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Options":
        for key, value in given.items():
            if key not in _CHOICES:
                raise TraceError(f"einkern's back end has no option {key!r}; it has {', '.join(_CHOICES)}")
            if value not in _CHOICES[key]:
                raise TraceError(f"the option {key} is one of {', '.join(map(repr, _CHOICES[key]))}, not {value!r}")
        return Options(**given)
