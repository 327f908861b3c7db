"""Refuses a release of another library that einkern cannot work with."""

import contextlib
import re
from collections.abc import Iterator
from types import ModuleType

from einkern.errors import EinkernError

OLDEST_TORCH = (2, 11)


def release_of(library: ModuleType) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", library.__version__)[:2]))


@contextlib.contextmanager
def private_parts_of(library: ModuleType, oldest: tuple[int, ...] = ()) -> Iterator[None]:
    """Round the first use of what any release of `library` is free to rename."""
    refusal = f"einkern does not work with {library.__name__} {library.__version__}"
    if release_of(library) < oldest:
        raise EinkernError(f"{refusal}; install {'.'.join(map(str, oldest))} or newer")
    try:
        yield
    except (ImportError, AttributeError) as problem:
        raise EinkernError(
            f"{refusal} ({problem}); upgrade einkern, or install an earlier {library.__name__}"
        ) from None
