"""Reading an image at positions that are data."""

import math

import einkern as ek
from einkern import Index, Value
from einkern.nn._arguments import layer, like
from einkern.nn._checks import one_of, require, require_float, require_of_sizes, require_shape
from einkern.nn.resampling import cubic_kernel


@layer(static=("mode", "padding_mode", "align_corners"))
def grid_sample(
    input: Value,
    grid: Value,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Value:
    """`input` [N, C, *sizes] at the points of `grid` [N, *places, 2 or 3], which are (x, y, z) from -1 to 1."""
    one_of("mode", mode, ("bilinear", "nearest", "bicubic"))
    one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    require_float(input=input, grid=grid)
    rank = input.ndim - 2
    require(
        rank in (2, 3) and grid.ndim == input.ndim,
        f"`input` and `grid` must both have 4 axes or both 5, but have the shapes {input.shape} and {grid.shape}",
    )
    require(rank == 2 or mode != "bicubic", f"the mode 'bicubic' cannot sample the shape {input.shape}")
    require_shape((input.shape[0], *grid.shape[1:-1], rank), grid=grid)
    if grid.dtype.itemsize < input.dtype.itemsize or grid.dtype.itemsize == 2:  # a half type cannot hold every size
        grid = grid.astype("float64" if input.dtype == "float64" else "float32")

    (n, c), places = ek.indices("n c"), ek.indices(rank)
    taps = [ek.index(f"r{axis}", {"nearest": 1, "bilinear": 2, "bicubic": 4}[mode]) for axis in range(rank)]
    subscripts, weights = [], []
    for axis, (size, tap) in enumerate(zip(input.shape[2:], taps, strict=True)):
        require_of_sizes(size > 0, f"cannot sample an empty axis of {input.shape}")
        point = grid[(n, *places, rank - 1 - axis)]
        subscript, weight = _tap(point, size, tap, mode, padding_mode, bool(align_corners))
        subscripts.append(subscript)
        weights.append(weight)
    total = ek.sum(math.prod(weights) * input.padded(0)[(n, c, *subscripts)], over=taps)
    return like(input, ek.tensor((n, c, *places), total))


def _tap(point: Value, size: int, tap: Index, mode: str, padding: str, corners: bool) -> tuple[Value, Value]:
    """Along one axis, the element that `tap` reads for `point`, and its weight."""
    position = (point + 1) * ((size - 1) / 2) if corners else (point + 1) * (size / 2) - 0.5
    if mode == "bicubic":  # here the padding applies to each tap, and otherwise to the point
        left = ek.floor(position)
        place = _brought_inside(left + (tap - 1), size, padding, corners)
        return _subscript(place), cubic_kernel(tap, position - left)
    position = _brought_inside(position, size, padding, corners)
    if mode == "nearest":
        return _subscript(ek.round(position)), ek.ones_like(position)
    fraction = position - ek.floor(position)
    return _subscript(ek.floor(position)) + tap, ek.where(tap == 0, 1 - fraction, fraction)


def _brought_inside(position: Value, size: int, padding: str, corners: bool) -> Value:
    if padding == "zeros":
        return position
    if padding == "reflection":
        mirror, period = (0, 2 * ek.maximum(size - 1, 1)) if corners else (-0.5, 2 * size)
        distance = abs(position - mirror)
        distance -= ek.floor(distance / period) * period
        position = ek.minimum(distance, period - distance) + mirror
    return ek.where(position <= 0, 0, ek.where(position >= size - 1, size - 1, position))  # no gradient on the edge


def _subscript(place: Value) -> Value:
    """By way of int32, so that adding a tap to a point that is far outside cannot overflow."""
    return place.astype("int32").astype("int64")
