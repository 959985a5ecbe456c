"""Widen the filter of packed likelihood pixels, for the screen of long trails."""

import numpy as np
from numpy.typing import NDArray

from xstack.engine.cutouts import Cutouts
from xstack.likelihood.codes import KNEE
from xstack.simd import kernel

_LEAST_COVER, _SAMPLES = 0.2, 20_000
_MEDIAN_SIZE = 0.6745  # of a unit Gaussian


@kernel
def _box_means(packed: NDArray, half: int, snr: NDArray, root: NDArray) -> None:
    """The weighted mean S/N and the rms weight in a square about each pixel, by running sums."""
    height, width = packed.shape
    down, area = np.zeros((2, width + 2 * half + 1), np.int32), np.float32((2 * half + 1) ** 2)
    for y in range(-half, height):
        for row, sign in ((y + half, 1), (y - half - 1, -1)):
            if 0 <= row < height:
                for x in range(width):
                    own, code = np.int32(packed[row, x] >> 8), np.int32(min(int(np.int8(packed[row, x])), KNEE))
                    down[0, half + x] += sign * own * code
                    down[1, half + x] += sign * own * own
        if y < 0:
            continue
        a, b = np.int64(down[0, : 2 * half].sum()), np.int64(down[1, : 2 * half].sum())
        for x in range(width):
            a, b = a + down[0, x + 2 * half], b + down[1, x + 2 * half]
            snr[y, x], root[y, x] = a, b
            a, b = a - down[0, x], b - down[1, x]
        for x in range(width):
            root[y, x] = np.sqrt(root[y, x] / area)
            snr[y, x] /= area * root[y, x] + np.float32(1e-3)


@kernel
def _pack(snr: NDArray, root: NDArray, gain: float, out: NDArray) -> None:
    for p in range(len(out)):
        code = np.int32(np.rint(min(max(snr[p] * np.float32(gain), np.float32(-KNEE)), np.float32(KNEE))))
        out[p] = np.int32(root[p] + np.float32(0.5)) << 8 | code & 255


def blurred(cutouts: Cutouts, sigma: float, blur: int, steps: int) -> Cutouts:
    """As if filtered with a PSF `blur` times as wide. Each exposure's noise is measured anew, and is `steps` again."""
    values, half = np.zeros_like(cutouts.values), max(round(sigma * np.sqrt(3 * (blur**2 - 1)) - 0.5), 1)
    lags = np.arange(-2 * half, 2 * half + 1)
    white = steps * ((2 * half + 1 - np.abs(lags)) @ np.exp(-((lags / (2 * sigma)) ** 2))) / (2 * half + 1) ** 2
    room = np.empty((2, (cutouts.layout[:, 2] * cutouts.layout[:, 4]).max()), np.float32)
    for start, _, rows, _, columns in cutouts.layout.tolist():
        if size := rows * columns:
            (snr, root), own = room[:, :size], slice(start, start + size)
            _box_means(
                cutouts.values[own].reshape(rows, columns), half, *(each.reshape(rows, columns) for each in (snr, root))
            )
            some = slice(None, None, 2 * (size // _SAMPLES) + 1)
            seen = np.abs(snr[some][root[some] > _LEAST_COVER * root[some].max()])
            _pack(snr, root, steps / max(white, np.median(seen) / _MEDIAN_SIZE if len(seen) else 0), values[own])
    return cutouts._replace(values=values)
