"""Find the stars of one exposure, and mask what is too sharp to have come through the optics."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from xstack.cube.schema import WEIGHT_STEPS
from xstack.simd import any_greater, kernel, load, splat

FWHM_PER_SIGMA = 2.3548
_MOST_STARS = 300
_LEAST_SNR = 12
_NARROWEST = 0.7  # px: the least sigma of a window that still spans pixels
_LANES = 16


@dataclass(frozen=True)
class Stars:
    """Point sources, brightest first."""

    xy: NDArray
    snr: NDArray
    isolated: NDArray
    fwhm: float


@kernel
def _above(row: NDArray, level: float, columns: NDArray) -> NDArray:
    """The columns of a row that exceed a level which few do."""
    count, least = 0, splat(np.float32(level), _LANES)
    for start in range(0, len(row), _LANES):
        if start + _LANES > len(row) or any_greater(load(row, start, _LANES), least):
            for x in range(max(start, 2), min(start + _LANES, len(row) - 2)):
                columns[count] = x
                count += row[x] > level
    return columns[:count]


@kernel
def _peaks(image: NDArray, noise: float) -> NDArray:
    """Rows of (x, y, the light in a 3 x 3 ring) for local maxima that are more than one hot pixel."""
    found, count = np.empty((image.size // 64 + 1, 3)), 0
    columns = np.empty(image.shape[1], np.int64)
    for y in range(2, image.shape[0] - 2):
        for x in _above(image[y], 4 * noise, columns):
            peak, ring, highest = image[y, x], -image[y, x], True
            for j in range(-1, 2):
                for i in range(-1, 2):
                    other = image[y + j, x + i]
                    ring += other
                    highest &= other < peak or (other == peak and 3 * j + i >= 0)
            if highest and ring > max(8 * noise, 0.4 * peak) and count < len(found):
                found[count, 0], found[count, 1], found[count, 2] = x, y, ring
                count += 1
    return found[:count]


@kernel
def adaptive_moments(image: NDArray, weight: NDArray, x: float, y: float, sigma: float, least: float) -> tuple:
    """Fit a round Gaussian. Returns x, y, sigma, amplitude and the ratio of the axes; sigma is NaN on failure."""
    for _ in range(40):
        reach = int(3.5 * sigma + 1.5)
        left, top = int(x + 0.5) - reach, int(y + 0.5) - reach
        if min(left, top) < 0 or left + 2 * reach >= image.shape[1] or top + 2 * reach >= image.shape[0]:
            break
        across = np.exp(-0.5 * ((np.arange(left, left + 2 * reach + 1) - x) / sigma) ** 2)
        light = mx = my = mxx = myy = mxy = lost = 0.0
        for j in range(2 * reach + 1):
            dy = top + j - y
            down = np.exp(-0.5 * (dy / sigma) ** 2)
            for i in range(2 * reach + 1):
                dx, window = left + i - x, down * across[i]
                value = window * image[top + j, left + i]
                lost += window if weight[top + j, left + i] == 0 else 0.0
                light, mx, my = light + value, mx + value * dx, my + value * dy
                mxx, myy, mxy = mxx + value * dx * dx, myy + value * dy * dy, mxy + value * dx * dy
        if not (light > 0 and mxx + myy > 0):
            break
        # Under a window as wide as the source, moments are half their true values.
        step_x, step_y, width = 2 * mx / light, 2 * my / light, max(np.sqrt((mxx + myy) / light), least)
        done = max(abs(step_x), abs(step_y), abs(width - sigma)) < 2e-3 * sigma
        damping = min(1.0, sigma / (np.hypot(step_x, step_y) + 1e-9)) * 0.8
        x, y, sigma = x + damping * step_x, y + damping * step_y, width
        if not 0.35 < sigma < 25 or (done and lost > 0.05 * sigma**2):
            break
        if done:
            stretch = min(2 * np.hypot(mxx - myy, 2 * mxy) / (mxx + myy), 0.99)
            return x, y, sigma, light / (np.pi * sigma**2), np.sqrt((1 + stretch) / (1 - stretch))
    return x, y, np.nan, np.nan, np.nan


@kernel
def _measure(image: NDArray, weight: NDArray, peaks: NDArray, least: float) -> NDArray:
    shapes = np.empty((len(peaks), 5))
    for k in range(len(peaks)):
        x, y, half = int(peaks[k, 0]), int(peaks[k, 1]), 1
        while half < min(30, x, image.shape[1] - x - 1) and image[y, x + half] + image[y, x - half] > image[y, x]:
            half += 1
        fit = adaptive_moments(image, weight, float(x), float(y), max(0.8, 0.85 * (half - 0.5)), least)
        for column in range(5):
            shapes[k, column] = fit[column]
    return shapes


def find_stars(image: NDArray, weight: NDArray, noise: float, usual_fwhm: float = 0.0) -> Stars | None:
    """The sources on the stellar locus, or None if there are fewer than three. Other exposures have `usual_fwhm`."""
    peaks = _peaks(image, noise)
    peaks = peaks[np.argsort(-peaks[:, 2], kind="stable")[: 2 * _MOST_STARS]]
    shapes = _measure(image, weight, peaks, 0.0)
    # The fit collapses on an undersampled star in the middle of a pixel, as it should on a cosmic ray.
    if (fitted := shapes[np.isfinite(shapes[:, 2]), 2]).size and np.quantile(fitted, 0.75) < 1.1 * _NARROWEST:
        shapes = _measure(image, weight, peaks, _NARROWEST)
    x, y, sigma, amplitude, elongation = shapes[np.isfinite(shapes[:, 2])].T
    xy, snr = np.column_stack([x, y]), amplitude * np.sqrt(np.pi) * sigma / noise
    good = snr > _LEAST_SNR
    # A broad source has several noisy peaks, and all of them lead to its centre.
    good[KDTree(xy).query_pairs(1.0, output_type="ndarray")[:, 1]] = False
    if good.sum() < 3:
        return None
    # Stars share one width; galaxies, saturated stars and cosmic rays each have their own.
    size, vote = np.log(sigma[good]), np.minimum(snr[good], 50)
    vote = np.where(FWHM_PER_SIGMA * sigma[good] < 0.55 * usual_fwhm, vote / 10, vote)  # a shower of cosmic rays
    support = np.exp(-0.5 * ((size[:, None] - size) / 0.05) ** 2) @ vote
    typical = np.exp(np.median(size[np.abs(size - size[support.argmax()]) < 0.1]))
    neighbours = xy[good]
    good &= np.abs(np.log(sigma / typical)) < np.hypot(0.12, 3 / np.maximum(snr, 1))
    good &= elongation < 1.3 * np.median(elongation[good])
    if good.sum() < 3:
        return None
    chosen = np.flatnonzero(good)[np.argsort(-snr[good], kind="stable")[:_MOST_STARS]]
    nearest = KDTree(neighbours).query(xy[chosen], k=2)[0][:, 1]
    fwhm = FWHM_PER_SIGMA * float(typical)
    return Stars(xy[chosen], snr[chosen], nearest > 4 * fwhm, fwhm)


@kernel
def mask_sharp_pixels(image: NDArray, weight: NDArray, noise: float, shoulder: float) -> None:
    """Mask hot pixels and cosmic rays: pixels whose two neighbours fall far below what the PSF allows.

    `shoulder` is the PSF's least ratio of those neighbours to its peak.
    """
    columns, sharp = np.empty(image.shape[1], np.int64), []
    for y in range(1, image.shape[0] - 1):
        for x in _above(image[y], 5 * noise, columns):
            peak, sigma = image[y, x], noise * np.sqrt(WEIGHT_STEPS / max(weight[y, x], 1))
            for j, i in ((0, 1), (1, 0)):
                beside = (image[y - j, x - i] + image[y + j, x + i]) / 2
                seen = min(weight[y - j, x - i], weight[y + j, x + i]) > 0
                if seen and peak > 5 * sigma and beside + 2 * sigma < 0.5 * shoulder * peak:
                    sharp.append((y, x))
    for y, x in sharp:
        weight[y, x] = 0
