"""correlation_train in Numba, with its gradients derived by hand.

Every plane is zero-padded and flattened, so that a shift is one offset and the innermost loops are long, contiguous
and free of branches. A task takes a band of rows through all the channels and shifts, which keeps it in the cache.
Sizes are compiled in as constants, and several sums run together over the data that they share.
"""

from collections.abc import Callable, Sequence

import numba
import numpy as np
from contest import Contender

RADIUS, WIDTH = 4, 9
BAND = 4  # rows in a task
CHANNELS = 8  # taken together

serial, parallel = numba.njit(fastmath=True), numba.njit(fastmath=True, parallel=True)


def product_adder(length: int, sums: int, sum_step: int, terms: int, x_step: int, y_step: int) -> Callable:
    """For `totals[j, i] += x[i + k * x_step] * y[i + k * y_step + j * sum_step]`, with `j` and `k` unrolled."""
    behind = max(-y_step, 0) * (terms - 1)  # starting there spares the test for a negative subscript

    @serial
    def add(totals: np.ndarray, x: np.ndarray, x_at: int, y: np.ndarray, y_at: int) -> None:
        xs, ys = x[x_at:], y[y_at - behind :]
        for i in range(length):
            for j in range(sums):
                total = totals[j * length + i]
                for k in range(terms):
                    total += xs[i + k * x_step] * ys[i + behind + k * y_step + j * sum_step]
                totals[j * length + i] = total

    return add


@parallel
def pad(x: np.ndarray, planes: int) -> np.ndarray:
    """[N, C, H, W] as [N, planes * padded height * padded width]. Extra rows take the reads of a ragged last band."""
    batch, channels, height, width = x.shape
    padded = np.empty((batch, planes, height + 2 * RADIUS + BAND, width + 2 * RADIUS), np.float32)
    for task in numba.prange(batch * planes):
        n, c = divmod(np.int64(task), planes)
        padded[n, c] = 0
        for h in range(height if c < channels else 0):
            row, source = padded[n, c, h + RADIUS, RADIUS:], x[n, c, h]
            for w in range(width):
                row[w] = source[w]
    return padded.reshape(batch, -1)


def correlator(batch: int, channels: int, height: int, width: int) -> Callable:
    pitch, bands, scale = width + 2 * RADIUS, -(-height // BAND), np.float32(1 / channels)
    plane, length = (height + 2 * RADIUS + BAND) * pitch, BAND * pitch
    add_to_out = product_adder(length, WIDTH, 1, CHANNELS, plane, plane)
    add_to_da = product_adder(length, CHANNELS, plane, WIDTH, plane, 1)
    add_to_db = product_adder(length, CHANNELS, plane, WIDTH, plane - 1, -1)

    @serial
    def flush(totals: np.ndarray, planes: np.ndarray, top: int) -> None:
        """Stores the scaled band of each plane without its padding, and clears the totals."""
        for j in range(len(planes)):
            for h in range(min(BAND, height - top)):
                row, source = planes[j, top + h], totals[j * length + h * pitch :]
                for w in range(width):
                    row[w] = scale * source[w]
        for i in range(WIDTH * length):
            totals[i] = 0

    @parallel
    def correlate(a: np.ndarray, b: np.ndarray, g: np.ndarray, out: np.ndarray, da: np.ndarray, db: np.ndarray) -> None:
        """Fills `out`, `da` and `db` from the padded inputs and the padded gradient of the output."""
        for task in numba.prange(batch * bands):
            n, band = divmod(np.int64(task), bands)
            top, totals = band * BAND, np.zeros(WIDTH * length, np.float32)
            an, bn, gn, centre = a[n], b[n], g[n], (top + RADIUS) * pitch + RADIUS
            for u in range(WIDTH):
                shifted = centre + (u - RADIUS) * pitch - RADIUS
                for c in range(0, channels, CHANNELS):
                    add_to_out(totals, an, c * plane + centre, bn, c * plane + shifted)
                flush(totals, out[n, u], top)
            for c in range(0, channels, CHANNELS):
                for u in range(WIDTH):
                    shifted = centre + (u - RADIUS) * pitch - RADIUS
                    add_to_da(totals, gn, u * WIDTH * plane + centre, bn, c * plane + shifted)
                flush(totals, da[n, c : c + CHANNELS], top)
                for u in range(WIDTH):
                    shifted = centre - (u - RADIUS) * pitch + RADIUS
                    add_to_db(totals, gn, u * WIDTH * plane + shifted, an, c * plane + shifted)
                flush(totals, db[n, c : c + CHANNELS], top)

    return correlate


def contender(arrays: Sequence[np.ndarray], seed: np.ndarray) -> Contender:
    a, b = arrays
    correlate, planes = correlator(*a.shape), -(-a.shape[1] // CHANNELS) * CHANNELS

    def call() -> list[np.ndarray]:
        results = [np.empty_like(array) for array in (seed, a, b)]
        correlate(pad(a, planes), pad(b, planes), pad(seed.reshape(len(a), -1, *a.shape[2:]), WIDTH**2), *results)
        return results

    return Contender(call)
