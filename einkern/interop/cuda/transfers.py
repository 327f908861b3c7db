"""`to_device`."""

import re
from typing import Any

import numpy as np

from einkern.errors import DeviceError
from einkern.interop.cuda.places import Place
from einkern.jit.arguments import is_on_gpu, view_as_numpy
from einkern.language.sites import error
from einkern.language.tree import map_leaves
from einkern.runtime.cuda import arrays, bindings
from einkern.runtime.cuda.driver import DEFAULT_STREAM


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
            place = Place.of([leaf])
            if name[0] in ("cuda", f"cuda:{place.driver.ordinal}"):
                return leaf
            host = arrays.download(place.view(leaf.detach() if hasattr(leaf, "detach") else leaf))
        else:
            host = view_as_numpy(leaf)
        if name[0] == "cpu":
            return host
        driver = bindings.primary_driver(int(name[1]) if name[1] else bindings.current_ordinal())
        return arrays.upload(host, driver, DEFAULT_STREAM)

    return map_leaves(move, array)
