"""Learn a detector's pattern from the exposures themselves, where there are no darks to do it.

A first guess is the median of the frames where no source is. What that keeps of the faint stars would pass for
motion, so pattern and sky are then fitted together, as far as the dithers or the jitter can tell them apart.
"""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import ndimage
from scipy.cluster.hierarchy import fclusterdata

from xstack.cube.astrometry import PixelMap
from xstack.cube.background import remove_background
from xstack.cube.boxes import Box
from xstack.cube.boxfilters import median_of_nine, over_box
from xstack.cube.frame import Chip
from xstack.cube.pattern import CELL, MOST_VARIANCE, strength_in
from xstack.cube.register import WCS_ERROR, Placement, register, unplaced
from xstack.cube.resample import warp
from xstack.cube.robust import core_spread, medians
from xstack.cube.stars import find_stars

LEAST_FRAMES = 5
_BAND_VALUES, _HALO = 2**22, 12
_ROUNDS, _CLIP, _BRIGHT = 4, 4.0, 12.0  # sigmas: of a residual; of a star whose changes are not noise


def frames_for(shape: tuple[int, int]) -> int:
    """How many exposures to learn from."""
    return int(np.clip(5e7 // (shape[0] * shape[1]), 24, 100))


def _by_bands(function: Callable[[NDArray], NDArray], frames: NDArray) -> NDArray:
    """Reduce frames that wait on the disk, a few rows at a time."""
    count, height, width = frames.shape
    rows, bands = max(4 * _HALO, _BAND_VALUES // (count * width)), []
    for top in range(0, height, rows):
        start = max(top - _HALO, 0)
        bands.append(function(np.array(frames[:, start : top + rows + _HALO]))[top - start :][:rows])
    return np.concatenate(bands)


def _median(frames: NDArray) -> NDArray:
    return np.nan_to_num(medians(frames, 0)[0])


def _clear_of_sources(residuals: NDArray) -> NDArray:
    """Where each frame is as dark as any run of frames is. Runs show stars that are too faint for one frame."""
    nearby = ndimage.gaussian_filter(np.arcsinh(residuals / 3), 1.5, axes=(1, 2))
    run = max(1, len(nearby) // 8)
    runs = sliding_window_view(nearby, run, axis=0).mean(axis=3)
    limit = runs.min(axis=0) + 5 * core_spread(nearby) / np.sqrt(run)
    lit = over_box(ndimage.binary_erosion(runs > limit, axes=(1, 2), border_value=1), np.maximum, 3)
    clear = sliding_window_view(np.pad(~lit, [(run - 1, run - 1), (0, 0), (0, 0)]), run, axis=0).any(axis=3)
    return clear | (nearby <= np.partition(nearby, run, axis=0)[run]) & ~clear.any(axis=0)


def _stars_in(pattern: NDArray, noise: float) -> tuple[NDArray, NDArray]:
    """Where the pointing stood still, bright stars are in the pattern. Returns a factor on the variance, and them."""
    sharp = pattern.copy()
    remove_background(sharp, None, CELL)
    local, usual = median_of_nine(sharp), max(core_spread(sharp), noise / 3)
    cores = over_box(sharp, np.minimum, 1) > 3 * usual  # Hot pixels that happen to touch leave gaps.
    sky = ndimage.binary_dilation(ndimage.binary_dilation(cores, iterations=8, mask=local > usual), iterations=3)
    light = np.where(sharp - local > 2 * np.abs(local), local, sharp)
    return np.where(sky, min(1 + (usual / noise) ** 2, MOST_VARIANCE), 1), light * sky


def _first_guess(frames: NDArray) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Leave each frame with only its sky, over its pattern's strength.

    Returns the pattern, the factor on each pixel's variance, and each frame's strength and noise.
    """
    sample = np.array(frames[:, :: max(1, frames[0].size // 100_000)])
    middle = np.median(sample, axis=0)
    strengths = np.clip([strength_in(part, middle) for part in sample], 0.1, 10).astype(np.float32)[:, None, None]
    pattern, noise = _by_bands(lambda band: _median(band / strengths), frames), np.empty_like(strengths)
    for index in range(len(frames)):  # A frame's own sky can be measured only once most of the pattern is out.
        residual = frames[index] / strengths[index] - pattern
        noise[index], frames[index] = remove_background(residual, None, CELL).noise, residual
    change = _by_bands(lambda band: _median(np.where(_clear_of_sources(band / noise), band, np.nan)), frames)
    unsteady, stars = _stars_in(pattern + change, float(np.median(noise)))
    frames -= change - stars
    return pattern + change - stars, unsteady, strengths, noise


def _place(frames: NDArray, noise: NDArray) -> dict[int, Placement]:
    """On the grid of the frame with the most starlight."""
    start, weight = unplaced(Chip("", {}, frames.shape[1:])), np.ones(frames.shape[1:], np.uint16)
    stars = {
        k: found
        for k, frame in enumerate(frames)
        if (found := find_stars(median_of_nine(frame), weight, noise[k].item()))
    }
    anchor = max(stars.values(), key=lambda each: each.snr.sum()).xy if stars else np.empty((0, 2))
    matches = {k: register(start, each, anchor, 4 * WCS_ERROR) for k, each in stars.items()}
    near = Box(0, frames.shape[1], 0, frames.shape[2]).meets
    return {k: result[0] for k, result in matches.items() if result and near(np.array(result[0].footprint))}


def _on_disk(scope: ExitStack, *shape: int) -> NDArray:
    return np.asarray(np.memmap(scope.enter_context(tempfile.TemporaryFile()), np.float32, "w+", shape=shape))


def _resampled(image: NDArray, mapping: PixelMap, box: Box) -> NDArray:
    return warp(np.array(image), np.ones(image.shape, np.uint16), mapping, box)[0]


def _without_sky(frames: NDArray, placed: dict[int, Placement], noise: NDArray, out: NDArray) -> None:
    """Fill `out` with the placed frames less their common sky. NaN on bright stars."""
    (_, height, width), usual = frames.shape, float(np.median(noise))
    corner = np.min([each.reference.min(axis=0) for each in placed.values()], axis=0)
    moved = [Placement(each.detector, each.reference - corner) for each in placed.values()]
    canvas = Box(0, max(each.footprint.y1 for each in moved), 0, max(each.footprint.x1 for each in moved))
    with ExitStack() as scope:
        aligned = _on_disk(scope, len(placed), *canvas.shape)
        for slot, index in enumerate(placed):
            aligned[slot] = _resampled(frames[index], moved[slot].to_detector(), canvas)
        sky = _by_bands(_median, aligned)
    for slot, index in enumerate(placed):
        own = np.nan_to_num(_resampled(sky, moved[slot].to_reference, Box(0, height, 0, width)))
        stars = (own > 4 * usual) & (own < 10 * _BRIGHT * usual)
        own *= np.median(frames[index][stars] / own[stars]) if stars.sum() > 20 else 1
        out[slot] = np.where(own < _BRIGHT * usual, frames[index] - own, np.nan)


def _blank_movers(residuals: NDArray, pointings: NDArray, noise: NDArray) -> None:
    """Light that a pixel has in most frames of one pointing is an error of the model. Other light is a mover's."""
    for members in (np.flatnonzero(pointings == pointing) for pointing in np.unique(pointings)):
        lit = []
        for slot in members:
            nearby = over_box(np.minimum(np.nan_to_num(residuals[slot]), _CLIP * noise[slot]), np.add, 1)
            lit.append(over_box(nearby > _CLIP * core_spread(nearby), np.maximum, 2))
        passing = np.sum(lit, axis=0, dtype=np.uint8) < max(3, 0.6 * len(members))
        for slot, light in zip(members, lit, strict=True):
            residuals[slot][light & passing] = np.nan


def _mean(residuals: NDArray, noise: NDArray, factors: NDArray, prior: float) -> NDArray:
    """Least squares on `factors`, with no frame pulling harder than a modest outlier."""
    weights = np.isfinite(residuals) * factors / noise**2
    clipped = np.clip(np.nan_to_num(residuals), -_CLIP * noise, _CLIP * noise)
    return (weights * clipped).sum(axis=0) / ((weights * factors).sum(axis=0) + prior / np.median(noise) ** 2)


def learn_pattern(images: Iterable[NDArray], shape: tuple[int, int]) -> dict[str, NDArray]:
    """What a `PatternFile` holds."""
    with ExitStack() as scope:
        frames, residuals = (_on_disk(scope, frames_for(shape), *shape) for _ in range(2))
        count = 0
        for count, image in enumerate(images, 1):
            frames[count - 1] = np.nan_to_num(image - np.nanmedian(image[::4, ::4]), posinf=0, neginf=0)
        pattern, unsteady, strengths, noise = _first_guess(frames := frames[:count])
        slope, placed = np.zeros(shape, np.float32), _place(frames, noise)
        if len(placed) >= LEAST_FRAMES:
            residuals, own, trend = residuals[: len(placed)], noise[list(placed)], strengths[list(placed)] - 1
            middle = np.average(trend, weights=own**-2)
            pointings = fclusterdata([each.reference.mean(axis=0) for each in placed.values()], 2, "distance")
            for _ in range(_ROUNDS):
                _without_sky(frames, placed, own, residuals)
                _blank_movers(residuals, pointings, own)
                change = _by_bands(lambda band: _mean(band, own, np.ones_like(own), 0.5), residuals)
                change -= ndimage.gaussian_filter(change, 8)  # Stray light and comets are in no model.
                # Warm pixels do not all grow alike, so where the strength changes there is a second term.
                tilt = _by_bands(lambda band: _mean(band, own, trend - middle, 0.01), residuals)
                tilt -= median_of_nine(tilt)
                pattern, slope = pattern + change - middle * tilt, slope + tilt
                for index in range(count):
                    frames[index] -= change + (strengths[index] - 1 - middle) * tilt
            scatter = 2.2 * _by_bands(lambda band: _median((band / own) ** 2), residuals)
            flickers = (scatter > 2 + 24 / len(placed)) & (median_of_nine(scatter) < scatter / 2)
            unsteady = np.maximum(unsteady, scatter * flickers)
    return {
        name: values.astype(np.float32)
        for name, values in {"pattern": pattern, "slope": slope, "unsteady": unsteady}.items()
    }
