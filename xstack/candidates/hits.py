"""Exposures in which a track's light is sharper than the PSF: cosmic rays too faint or too wide for ingest to mask."""

import numpy as np
from numpy.typing import NDArray

from xstack.simd import kernel

_MOST_PIXELS, _MOST_SHARE = 4, 0.65  # A hit is as many pixels as hold no more than this of a point source's S/N².
_LEAST_PEAK = 3.5  # S/N of its brightest pixel
_LEAST_POWER, _PER_PIXEL = 16.0, 5.0  # S/N² of all, and more for each, as noise has more ways to make a larger one
_BETTER, _MARGIN = 1.1, 2.5  # by which it must beat the PSF: a factor on S/N², and a sum for each pixel


@kernel
def _hit_size(psf: NDArray) -> int:
    middle, square = len(psf) // 2, psf.astype(np.float64) ** 2
    shares = np.cumsum(np.sort(square[middle - 1 : middle + 2, middle - 1 : middle + 2].flatten())[::-1]) / square.sum()
    return min(int((shares <= _MOST_SHARE).sum()), _MOST_PIXELS)


@kernel
def _point_power(data: NDArray, weight: NDArray, psf: NDArray, y: int, x: int) -> float:
    """S/N² of a point source in the middle of one pixel."""
    a, b, middle = 0.0, 1e-30, len(psf) // 2
    for row in range(max(y - middle, 0), min(y + middle + 1, data.shape[0])):
        for column in range(max(x - middle, 0), min(x + middle + 1, data.shape[1])):
            light = psf[middle + row - y, middle + column - x]
            a, b = a + weight[row, column] * light * data[row, column], b + weight[row, column] * light * light
    return max(a, 0.0) ** 2 / b


@kernel
def hits(data: NDArray, weight: NDArray, psf: NDArray, where: NDArray, curve: NDArray, reach: float) -> NDArray:
    """For each stamp, whether a few pixels within `reach` of `where` explain it better than a point source does.

    The source may be on the track, with the pair in `curve`, or on the brightest pixel, as when a track is curved.
    """
    found, near = np.zeros(len(data), np.bool_), np.empty(9)
    for i in range(len(data)):
        peak, top, left = _LEAST_PEAK**2, 0, 0
        for y in range(max(int(where[i, 1] - reach) + 1, 1), min(int(where[i, 1] + reach) + 1, data.shape[1] - 1)):
            for x in range(max(int(where[i, 0] - reach) + 1, 1), min(int(where[i, 0] + reach) + 1, data.shape[2] - 1)):
                own = weight[i, y, x] * data[i, y, x] * abs(data[i, y, x])
                if own > peak:
                    peak, top, left = own, y, x
        if top == 0:
            continue
        for k in range(9):
            y, x = top + k // 3 - 1, left + k % 3 - 1
            near[k] = weight[i, y, x] * max(data[i, y, x], 0) ** 2
        size = _hit_size(psf[i])
        power, on_track = np.sort(near)[9 - size :].sum(), max(curve[0, i], 0) ** 2 / (curve[1, i] + 1e-30)
        if power > _LEAST_POWER + _PER_PIXEL * size:
            point = max(on_track, _point_power(data[i], weight[i], psf[i], top, left))
            found[i] = power > _BETTER * point + _MARGIN * size
    return found
