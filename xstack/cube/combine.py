"""Average calibration frames without their outliers, and keep of the average only what is not noise."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from xstack.cube.robust import level, medians, shrunk, spread

_BAND_PIXELS = 2**20
_CLIP = {"bias": 5.0, "dark": 5.0, "flat": 3.5}  # The stars of a sky flat have faint wings.
_HOT_PIXEL_CHANGE = 0.15
_SCALES, _LINE_SCALE = (3, 9, 27), 65


def _smooth_line(line: NDArray) -> NDArray:
    """Of one row or one column. Steps, as between amplifiers, are kept."""
    filled = np.nan_to_num(line, nan=np.nan_to_num(level(line)))
    return ndimage.median_filter(filled.ravel(), _LINE_SCALE, mode="nearest").reshape(line.shape)


def _drift(difference: NDArray) -> NDArray:
    """How two frames differ in their bias levels, or in the gradient of the twilight."""
    across = _smooth_line(medians(difference, 0))
    return across + _smooth_line(medians(difference - across, 1))


def _combine_band(frames: NDArray, weights: NDArray, kind: str) -> NDArray:
    drifts = np.array([_drift(frame - frames[0]) for frame in frames])
    frames -= drifts - np.average(drifts, axis=0, weights=weights)
    weights = weights[:, None, None]
    noise = spread((np.diff(frames, axis=0) / np.sqrt(1 / weights[1:] + 1 / weights[:-1])).ravel()) / np.sqrt(weights)
    centre = medians(frames, 0, lower=len(frames) == 2)  # Of two that disagree, the higher holds the cosmic ray.
    reach = _CLIP[kind] * noise * (2**0.5 if len(frames) == 2 else 1)
    if kind == "dark":
        reach = reach + _HOT_PIXEL_CHANGE * np.maximum(centre - level(centre), 0)
    kept = np.abs(frames - centre) <= reach
    weights, frames = kept * weights, np.where(kept, frames, 0) * weights
    (first, second), (first_weight, second_weight) = ((v[::2].sum(0), v[1::2].sum(0)) for v in (frames, weights))
    total = first_weight + second_weight
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = np.where(total > 0, (first + second) / total, centre[0])
        error = (first / first_weight - second / second_weight) * np.sqrt(first_weight * second_weight) / total
    if kind == "dark":
        mean[(~kept).sum(axis=0) > max(1, len(frames) / 4)] = np.nan  # It flickers.
    return np.stack([mean, np.nan_to_num(error)])


def combine(frames: NDArray, weights: NDArray, kind: str) -> NDArray:
    """The clipped mean of frames that may be on disk, and an image of pure noise like the mean's own."""
    result = np.zeros((2, *frames.shape[1:]), np.float32)
    if len(frames) == 1:
        result[0] = frames[0]
        return result
    bands = -(-frames.size // _BAND_PIXELS)
    for rows in np.array_split(np.arange(frames.shape[1]), min(bands, frames.shape[1])):
        result[:, rows] = _combine_band(np.ascontiguousarray(frames[:, rows]), weights.astype(np.float32), kind)
    return result


def _layers(image: NDArray, known: NDArray) -> Iterator[NDArray]:
    """The detail in an image: of its columns, of its rows, and on ever coarser scales."""
    rest = np.where(known, image, np.nan)
    for axis in (0, 1):
        lines = medians(rest, axis)
        yield np.nan_to_num(lines - _smooth_line(lines))
        rest -= lines
    rest[~known] = 0
    for size in _SCALES:
        smooth = ndimage.uniform_filter(rest, size)
        yield rest - smooth
        rest = smooth


def denoise(mean: NDArray, error: NDArray) -> NDArray:
    """A master's noise is the same in every exposure, so a stack does not average it away."""
    known, result = np.isfinite(mean), mean.copy()
    for layer, noise in zip(_layers(mean, known), _layers(error, known), strict=True):
        result -= layer - shrunk(layer, spread(noise))
    return result


def neighbours(image: NDArray) -> NDArray:
    """The median of the pixels to either side that are of the same colour."""
    result = np.nan_to_num(image, nan=level(image))
    for colour in (result[:, ::2], result[:, 1::2]):
        colour[:] = ndimage.median_filter(colour.ravel(), 7).reshape(colour.shape)
    return result
