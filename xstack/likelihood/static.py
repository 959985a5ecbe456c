"""Remove the static sky, pixel by pixel.

Each pixel's light curve is fitted as `sum_k design[i, k] * T_k`. Term 0 follows transparency. The others
follow the ways in which the PSF and the filter change, and a prior as wide as the local starlight confines them
to stars, so blank sky pays for one term only.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from xstack.cube.schema import WEIGHT_STEPS
from xstack.devices import twin
from xstack.simd import kernel

MOST_TERMS = 6
_EXPOSURES_PER_TERM = 5
OUTLIER, BRIGHT_OUTLIER, DARK_CONTRAST = 4.5, 3.5, 4.0  # sigmas; and times the other side's scatter
SMOOTHING = 0.45  # a Gaussian's sigma, in FWHM
_STAR_ERROR, _WORST_CHANGE = 0.02, 0.2  # of the starlight
_COLOUR = 1.0  # of the starlight
_PIXELS_IN_ERROR = 4  # that err together, which the filter then adds up
_BLOCK = 64
_ZERO, _ONE, _PER_STEP = np.float32(0), np.float32(1), np.float32(1 / WEIGHT_STEPS)


@dataclass(frozen=True)
class StaticSky:
    """Maps of a window, in units where a design coefficient of 1 gives one sigma."""

    starlight: NDArray  # an upper envelope of the template
    inverse_precision: NDArray  # the variance of the template; 0 where it has no data


def _seeing_modes(psf: NDArray, band: NDArray, response: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """The mean PSF, each exposure's weighted difference from it, and the modes that there are exposures to fit."""
    flat = psf.reshape(len(psf), -1).astype(float)
    mean = response**2 @ flat / (response**2).sum()
    # A star's colour changes its light from filter to filter, just as the seeing does from hour to hour.
    colours = _COLOUR * mean.max() * (band[:, None] == np.unique(band)) / np.sqrt(2)
    colours -= response**2 @ colours / (response**2).sum()
    changes = response[:, None] * np.column_stack([flat - mean, colours])
    sample = changes[:: max(1, len(changes) // 200)]
    count = min(MOST_TERMS - 1, len(psf) // _EXPOSURES_PER_TERM)
    return mean, changes, np.linalg.svd(sample, full_matrices=False)[2][:count]


def seeing_design(psf: NDArray, band: NDArray, response: NDArray) -> NDArray:
    """The regressors (exposure, term), given each exposure's response to flux in units of its noise."""
    mean, changes, modes = _seeing_modes(psf, band, response)
    terms = changes @ modes.T * np.abs(modes).max(axis=1, initial=0) / mean.max()
    return np.column_stack([response, terms]).astype(np.float32)


def star_errors(psf: NDArray, band: NDArray, response: NDArray) -> NDArray:
    """The variance that unit starlight adds to each exposure, because the fit cannot follow it exactly.

    A star's wings grow steeply with the seeing, so the error is larger where that is unusual. With few
    exposures, it is mostly the changes of the PSF for which no term can be spared.
    """
    mean, changes, modes = _seeing_modes(psf, band, response)
    unfitted = ((changes - changes @ modes.T @ modes) ** 2).sum(axis=1) / (mean**2).sum()
    power = (psf**2).sum(axis=(1, 2))
    wider = np.log(np.median(power) / power) / 2
    error = 1.5 * wider**2 * (1 + 20 * np.maximum(wider, 0) ** 2)
    missed = (unfitted + unfitted.mean()) * _PIXELS_IN_ERROR * (1 - len(modes) / (MOST_TERMS - 1))
    return (response**2 * (_STAR_ERROR**2 + error**2) + missed).astype(np.float32)


def smoothing_radius(fwhm: float) -> int:
    return int(np.ceil(1.2 * fwhm))


@twin
def smooth(values: NDArray, fwhm: float) -> NDArray:
    return ndimage.gaussian_filter(values, SMOOTHING * fwhm, mode="nearest", radius=smoothing_radius(fwhm))


@twin
@kernel
def _mean_sky(image: NDArray, weight: NDArray, gain: NDArray, response: NDArray) -> tuple:
    """Each pixel's weighted mean, the precision of that mean, and its worst squared residual."""
    template = np.zeros(image.shape[1:], np.float32)
    precision, worst = np.zeros_like(template), np.zeros_like(template)
    count, height, width = image.shape
    for y in range(height):
        for i in range(count):
            a, g = response[i], gain[i]
            for x in range(width):
                value, steps = image[i, y, x], weight[i, y, x]
                valid = (steps > 0) & (abs(value) < np.inf)
                value, steps = value if valid else _ZERO, steps if valid else np.uint16(0)
                image[i, y, x], weight[i, y, x] = value, steps
            for x in range(width):
                w = np.float32(weight[i, y, x]) * _PER_STEP * a
                template[y, x] += w * image[i, y, x] * g
                precision[y, x] += w * a
        for x in range(width):
            template[y, x] /= precision[y, x] + np.float32(1e-20)
        for i in range(count):
            a, g = response[i], gain[i]
            for x in range(width):
                residual = image[i, y, x] * g - a * template[y, x]
                square, most = residual * residual * np.float32(weight[i, y, x]) * _PER_STEP, worst[y, x]
                worst[y, x] = square if square > most else most
    return template, precision, worst


@kernel
def _solve(data: NDArray, kept: NDArray, design: NDArray, ridge: NDArray, normal: NDArray, fit: NDArray) -> None:
    """Weighted least squares for a block of pixels at once. The last axis of every array is the pixel."""
    terms = design.shape[1]
    for k in range(terms):
        for j in range(k, terms + 1):  # Column `terms` is the right-hand side.
            sums = normal[k, j]
            for p in range(_BLOCK):
                sums[p] = (ridge[p] if k else np.float32(1e-20)) if j == k else _ZERO
            for i in range(len(data)):
                if j == terms:
                    factor = design[i, k]
                    for p in range(_BLOCK):
                        sums[p] += factor * kept[i, p] * data[i, p]
                else:
                    factor = design[i, k] * design[i, j]
                    for p in range(_BLOCK):
                        sums[p] += factor * kept[i, p]
    for k in range(terms):
        for row in range(k + 1, terms):
            for j in range(row, terms + 1):
                for p in range(_BLOCK):
                    normal[row, j, p] -= normal[k, row, p] * normal[k, j, p] / normal[k, k, p]
    for k in range(terms - 1, -1, -1):
        for j in range(k + 1, terms):
            for p in range(_BLOCK):
                normal[k, terms, p] -= normal[k, j, p] * fit[j, p]
        for p in range(_BLOCK):
            fit[k, p] = normal[k, terms, p] / normal[k, k, p]


@kernel
def contrast(count: int) -> float:
    """How many times the dark side's scatter makes a bright outlier. One among n stands only n - 1 times out."""
    return min(2.5, 0.8 * (count - 1))


@kernel
def attempts(final: bool) -> int:
    return 3 if final else 6


@kernel
def _clip(residual: NDArray, weights: NDArray, kept: NDArray) -> bool:
    """Drop outliers from `kept`, and say whether anything changed.

    Each side is judged by the scatter of the other, so a mover cannot hide in the scatter that it adds.
    """
    above, below = np.zeros(_BLOCK, np.float32), np.zeros(_BLOCK, np.float32)
    n_above, n_below = np.full(_BLOCK, 1e-6, np.float32), np.full(_BLOCK, 1e-6, np.float32)
    for i in range(len(residual)):
        for p in range(_BLOCK):
            square, up = residual[i, p] * residual[i, p] * kept[i, p], residual[i, p] > 0
            used = _ONE if kept[i, p] > 0 else _ZERO
            above[p] += square if up else _ZERO
            below[p] += _ZERO if up else square
            n_above[p] += used if up else _ZERO
            n_below[p] += _ZERO if up else used
    bright = contrast(len(residual))
    for p in range(_BLOCK):
        upper, lower = bright**2 * below[p] / n_below[p], DARK_CONTRAST**2 * above[p] / n_above[p]
        above[p], below[p] = max(BRIGHT_OUTLIER**2, upper), max(OUTLIER**2, lower)
    changes = np.float32(0)
    for i in range(len(residual)):
        for p in range(_BLOCK):
            limit = above[p] if residual[i, p] > 0 else below[p]
            wanted = weights[i, p] if residual[i, p] * residual[i, p] * weights[i, p] < limit else _ZERO
            changes += _ONE if wanted != kept[i, p] else _ZERO
            kept[i, p] = wanted
    return bool(changes > 0)


@twin
@kernel
def _robust_sky(
    image: NDArray,
    weight: NDArray,
    gain: NDArray,
    design: NDArray,
    errors: NDArray,
    pixels: NDArray,
    light: NDArray,
    final: bool,
) -> NDArray:
    """Fit the listed pixels of flattened exposures, with clipping. Returns their template and its precision.

    If `final`, their residuals and lowered weights are written back.
    """
    count, terms = design.shape
    out = np.empty((2, len(pixels)), np.float32)
    data, weights = np.zeros((count, _BLOCK), np.float32), np.zeros((count, _BLOCK), np.float32)
    kept, residual = np.empty_like(data), np.empty_like(data)
    normal, fit = np.empty((terms, terms + 1, _BLOCK), np.float32), np.empty((terms, _BLOCK), np.float32)
    ridge, error = np.ones(_BLOCK, np.float32), np.zeros(_BLOCK, np.float32)
    for start in range(0, len(pixels), _BLOCK):
        block = pixels[start : start + _BLOCK]
        for p in range(len(block)):
            ridge[p], error[p] = 1 / (light[start + p] ** 2 + 1e-12), light[start + p] ** 2
        for i in range(count):
            for p in range(len(block)):
                data[i, p], weights[i, p] = image[i, np.uintp(block[p])], weight[i, np.uintp(block[p])]
            for p in range(len(block), _BLOCK):
                data[i, p] = weights[i, p] = 0
            g, square = gain[i], errors[i]
            for p in range(_BLOCK):
                w = weights[i, p] * _PER_STEP
                data[i, p] *= g
                weights[i, p] = kept[i, p] = w / (_ONE + w * square * error[p])
        for attempt in range(attempts(final)):
            _solve(data, kept, design, ridge, normal, fit)
            for i in range(count):
                for p in range(_BLOCK):
                    residual[i, p] = data[i, p]
                for k in range(terms):
                    factor = design[i, k]
                    for p in range(_BLOCK):
                        residual[i, p] -= factor * fit[k, p]
            if attempt == 0:
                for p in range(len(block)):
                    out[1, start + p] = normal[0, 0, p]
            if not _clip(residual, weights, kept):
                break
        for p in range(len(block)):
            out[0, start + p] = fit[0, p]
        for i in range(count if final else 0):
            scale = _ONE / gain[i]
            for p in range(len(block)):
                image[i, np.uintp(block[p])] = residual[i, p] * scale
                weight[i, np.uintp(block[p])] = np.int32(weights[i, p] * np.float32(WEIGHT_STEPS) + np.float32(0.5))
    return out


@twin
@kernel
def _subtract(image: NDArray, template: NDArray, counts: NDArray) -> None:
    for i in range(len(image)):
        row, factor = image[i], counts[i]
        for p in range(len(row)):
            row[p] -= factor * template[p]


def _strengths(design: NDArray) -> NDArray:
    return (design**2).sum(axis=0) / (design[:, 0] ** 2).sum()


def _on_star(design: NDArray, precision: NDArray, starlight: NDArray) -> NDArray:
    """Where the seeing matters: its terms' prior, or with no terms its worst, is not much under the noise."""
    strength = float(_strengths(design)[1:].sum()) if design.shape[1] > 1 else _WORST_CHANGE**2
    return starlight**2 * precision * max(strength, _STAR_ERROR**2) > 0.25


def term_variances(design: NDArray, inverse_precision: NDArray, starlight: NDArray) -> NDArray:
    """The variance of each fitted term (columns) in some pixels (rows). The terms are nearly orthogonal."""
    precision = 1 / np.maximum(inverse_precision, 1e-30)
    variance = 1 / (precision[:, None] * _strengths(design) + 1 / (starlight[:, None] ** 2 + 1e-12))
    variance *= (_on_star(design, precision, starlight) & (inverse_precision > 0))[:, None]
    variance[:, 0] = inverse_precision
    return variance


def subtract_static(
    image: NDArray, weight: NDArray, gain: NDArray, design: NDArray, errors: NDArray, fwhm: float
) -> StaticSky:
    """Leave residuals in `image` (exposure, y, x), and lower `weight` on stars. `gain` is 1 / noise."""
    response = np.ascontiguousarray(design[:, 0])
    template, precision, worst = _mean_sky(image, weight, gain, response)
    flat = image.reshape(len(image), -1), weight.reshape(len(image), -1)
    odd = np.flatnonzero(worst > OUTLIER**2)
    no_light = np.zeros_like(odd, dtype=np.float32)
    template.ravel()[odd] = _robust_sky(*flat, gain, response[:, None].copy(), errors, odd, no_light, False)[0]
    starlight = 2 * np.abs(smooth(template, fwhm))  # Smoothing halves a star's peak.
    busy = np.flatnonzero(_on_star(design, precision, starlight))
    precision.ravel()[busy] = _robust_sky(*flat, gain, design, errors, busy, starlight.ravel()[busy], True)[1]
    template.ravel()[busy] = 0
    _subtract(flat[0], template.ravel(), response / gain)
    return StaticSky(starlight, np.where(precision > 1e-12, 1 / np.maximum(precision, 1e-12), 0))
