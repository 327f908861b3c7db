"""What an op turns to when it meets another library or a built folder. `einkern/plugins.py` fills these in."""

from collections.abc import Callable
from typing import Any

adapter_for: Callable[[type], Any]  # for arrays of this type in the host's memory; None if NumPy's will do
gpu_adapter: Callable[[], Any]
capture: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # a call of an op that `torch.compile` is tracing
numba_type: Callable[[Any], Any]  # of an op
refuse: Callable[[Any], Exception]  # a `Job` that no source serves
record: Callable[[Any], None]  # a `Job` that was served
