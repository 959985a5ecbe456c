"""The smooth background and the sky noise of one exposure, measured on a mesh of cells."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.interpolate import make_interp_spline

from xstack.cube.schema import WEIGHT_STEPS
from xstack.errors import InputError
from xstack.simd import kernel

_CLIP = 3.0
_CLIPPED_VARIANCE = 0.9733  # of a unit normal cut at 3
_LAG = 3  # Noise comes from rows this far apart: blind to gradients, yet past most resampling kernels.
_ROW_STEP = 8
_DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))


@dataclass(frozen=True)
class Background:
    level: float
    noise: float
    weight: NDArray  # uint16: WEIGHT_STEPS where the noise is `noise`, 0 where masked


@kernel
def _clipped_sums(band: NDArray, row_step: int, middle: NDArray, reach: NDArray, step_reach: NDArray) -> NDArray:
    """For each column: the sum and count of pixels near `middle`, and of small squared differences."""
    sums = np.zeros((4, band.shape[1]), np.float32)
    total, count, squares, pairs = sums[0], sums[1], sums[2], sums[3]
    zero, one = np.float32(0), np.float32(1)
    for y in range(0, len(band), row_step):
        row, other = band[y], band[y - _LAG]
        for x in range(len(row)):
            value = row[x] - middle[x]
            near = one if abs(value) < reach[x] else zero
            total[x] += value if near else zero
            count[x] += near
        for x in range(len(row)):
            step = row[x] - other[x]
            small = one if abs(step) < step_reach[x] else zero
            squares[x] += step * step if small else zero
            pairs[x] += small
    return sums


def _measure_cells(image: NDArray, y_edges: NDArray, x_edges: NDArray) -> tuple[NDArray, NDArray]:
    """Each cell's clipped mean and noise. NaN where it has too few pixels."""
    levels, spreads = _guesses(image, y_edges, x_edges)
    noises, widths = spreads, np.diff(x_edges)
    for row_step in (5, 2, 1):  # The first passes only find where to clip.
        limits = np.array([levels, _CLIP * np.fmax(spreads, noises), _CLIP * np.sqrt(2) * noises], np.float32)
        sums = [
            np.add.reduceat(_clipped_sums(image[y0:y1], row_step, *np.repeat(limits[:, j], widths, 1)), x_edges[:-1], 1)
            for j, (y0, y1) in enumerate(pairwise(y_edges))
        ]
        total, count, squares, pairs = np.stack(sums, axis=1).astype(float)
        with np.errstate(divide="ignore", invalid="ignore"):
            levels, noises = limits[0] + total / count, np.sqrt(squares / pairs / (2 * _CLIPPED_VARIANCE))
    measured = (count > 0.2 * np.outer(np.diff(y_edges), widths)) & (noises > 0)
    return np.where(measured, levels, np.nan), np.where(measured, noises, np.nan)


def _guesses(image: NDArray, y_edges: NDArray, x_edges: NDArray) -> NDArray:
    """Each cell's median and spread, from 256 of its pixels."""
    spots = (np.arange(16) + 0.5) / 16
    y, x = ((edges[:-1, None] + spots * np.diff(edges)[:, None]).astype(int) for edges in (y_edges, x_edges))
    sample = image[y[:, None, :, None], x[None, :, None, :]].reshape(len(y), len(x), -1)
    sample = np.sort(np.where(np.isfinite(sample), sample, np.nan), axis=2)
    ranks = np.isfinite(sample).sum(axis=2, keepdims=True) * np.array([0.16, 0.5, 0.84])
    low, median, high = np.moveaxis(np.take_along_axis(sample, ranks.astype(int), axis=2), 2, 0)
    # Sources widen the upper side only. Coarsely quantised sky can have no width below its median.
    return np.array([median, np.where(median > low, median - low, high - median)], np.float64)


def _repair(mesh: NDArray, tolerance: NDArray | float) -> NDArray:
    """Fill empty cells, and replace those that a large source has lifted above their neighbours."""
    nearest = ndimage.distance_transform_edt(np.isnan(mesh), return_distances=False, return_indices=True)
    filled = mesh[tuple(nearest)]
    padded = np.pad(filled, 1, "reflect", reflect_type="odd")
    pairs = [np.roll(padded, step, (0, 1)) + np.roll(padded, np.negative(step), (0, 1)) for step in _DIRECTIONS]
    expected = np.max(pairs, axis=0)[1:-1, 1:-1] / 2  # A ridge of the true background stands out in only some.
    return np.where(filled - expected > tolerance, expected, filled)


def _expand(mesh: NDArray, y_edges: NDArray, x_edges: NDArray, degree: int) -> NDArray:
    """A spline through the cells, at every column of every few rows."""
    for axis, edges, step in ((0, y_edges, _ROW_STEP), (1, x_edges, 1)):
        centres = (edges[1:] + edges[:-1] - 1) / 2
        points = np.arange(0, edges[-1] + 2 * (step - 1), step)
        if len(centres) == 1:
            mesh = np.repeat(mesh, len(points), axis=axis)
        else:
            # Natural ends, because a free cubic would magnify the noise of the outer cells.
            ends = "natural" if degree == 3 else None
            spline = make_interp_spline(centres, np.eye(len(centres)), k=degree, bc_type=ends)
            basis = spline(points).astype(np.float32)
            mesh = basis @ mesh.astype(np.float32) if axis == 0 else mesh.astype(np.float32) @ basis.T
    return np.ascontiguousarray(mesh, np.float32)


@kernel
def _subtract(image: NDArray, level: NDArray, steps: NDArray) -> NDArray:
    weight = np.empty(image.shape, np.uint16)
    for y in range(image.shape[0]):
        j, part = y // _ROW_STEP, np.float32(y % _ROW_STEP / _ROW_STEP)
        row, out, below, above, row_steps = image[y], weight[y], level[j], level[j + 1], steps[j]
        for x in range(len(row)):
            value = row[x] - (below[x] + part * (above[x] - below[x]))
            valid = abs(value) < np.float32(1e30)
            row[x] = value if valid else np.float32(0)
            out[x] = np.uint16(np.int32(row_steps[x] if valid else np.float32(0)))
    return weight


def _mask_constant_areas(image: NDArray) -> None:
    """Mask gaps and borders that were filled with one value, which would pass for noiseless sky."""
    coarse = image[::4, ::4]
    same = (coarse[:-1, :-1] == coarse[1:, :-1]) & (coarse[:-1, :-1] == coarse[:-1, 1:])
    flat = ndimage.binary_erosion(same, np.ones((3, 3))) if same.sum() >= 9 else same & False
    values, counts = np.unique(coarse[:-1, :-1][flat], return_counts=True)
    for value in values[np.argsort(-counts)[:3]]:
        equal = (image == value).view(np.uint8)
        image[ndimage.maximum_filter(ndimage.minimum_filter(equal, 5), 5).view(bool)] = np.nan


def remove_background(image: NDArray, variance: NDArray | None, cell: int) -> Background:
    """Subtract the background in place, leaving 0 in masked pixels, and weigh each pixel."""
    if min(image.shape) < 16:
        raise InputError(f"only {image.shape[1]} x {image.shape[0]} pixels: too small to measure.")
    _mask_constant_areas(image)
    y_edges, x_edges = (np.linspace(0, n, max(1, round(n / cell)) + 1).astype(np.int64) for n in image.shape)
    levels, noises = _measure_cells(image, y_edges, x_edges)
    if np.isnan(levels).all():
        raise InputError("no sky to measure: the pixels are masked, saturated or all alike.")
    noises = _repair(noises, 0.05 * np.nanmedian(noises))
    levels = _repair(levels, 0.25 * noises)
    noise = float(np.median(noises))
    steps = _expand(WEIGHT_STEPS * (noise / noises) ** 2, y_edges, x_edges, 1)
    weight = _subtract(image, _expand(levels, y_edges, x_edges, 3), np.clip(steps + 0.5, 1, 65535))
    if variance is not None:
        # Only the plane's shape is trusted: its units are often not the image's.
        spread = max(1, int(np.sqrt(image.size / 1e5)))
        typical = np.median(variance[::spread, ::spread][weight[::spread, ::spread] > 0])
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            steps = np.clip(WEIGHT_STEPS * typical / variance + 0.5, 1, 65535)
            weight = np.where(weight > 0, steps, 0).astype(np.uint16)
    return Background(float(np.median(levels)), noise, weight)
