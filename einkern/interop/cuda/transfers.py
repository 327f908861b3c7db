"""`to_device`."""

import re
from typing import Any

import numpy as np

from einkern.errors import DeviceError
from einkern.interop.cuda.libraries import library_of
from einkern.jit.arguments import adapter_of, is_on_gpu, view_as_numpy
from einkern.language.sites import error
from einkern.language.tree import map_leaves
from einkern.runtime.cuda import arrays
from einkern.runtime.cuda.driver import current_ordinal, primary_driver


def to_device(array: Any, device: str) -> Any:
    """`array` on "cuda", "cuda:N" or "cpu", where it is a NumPy array. One that is there already is not copied.

    Lists, tuples and dicts of arrays move together, and Python numbers stay as they are.
    """
    name = re.fullmatch(r"cpu|cuda(?::(\d{1,4}))?", str(device))
    if name is None:
        raise error(DeviceError, f'unknown device {device!r}; the devices are "cpu", "cuda" and "cuda:N"')

    def move(leaf: Any) -> Any:
        if isinstance(leaf, int | float) and not isinstance(leaf, np.generic):
            return leaf
        if is_on_gpu(leaf):
            if name[0] in ("cuda", f"cuda:{library_of(leaf).driver(leaf).ordinal}"):
                return leaf
            host = adapter_of(leaf).read(leaf)
            if host is None:
                raise error(DeviceError, f"this {type(leaf).__name__} has a shape, but no data to read")
        else:
            host = view_as_numpy(leaf)
        if name[0] == "cpu":
            return host
        return arrays.upload(host, primary_driver(int(name[1]) if name[1] else current_ordinal()))

    return map_leaves(move, array)
