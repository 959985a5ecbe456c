"""Fit a track to its centre in each exposure, for a source so bright and wide that the static sky has taken it up.

A comet that moves little for its size is fitted as a star, and the weights under it then say nothing of where it is.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from xstack.candidates.stamps import TrackPixels
from xstack.motion.paths import basis, positions
from xstack.motion.space import Freedom

REACH_FWHM = 4.0
_ROUNDS, _LEAST_EXPOSURES = 30, 6
_ALIKE = 3.0  # A peak this many times brighter or fainter than most is something else.
_LEAST_SCATTER, _CAUCHY = 0.01, 2.4  # of the FWHM; sigmas at which a centre counts half


def _centres(pixels: TrackPixels) -> tuple[NDArray, NDArray]:
    """The highest point of each smoothed stamp, as (x, y), and whether it can be the source."""
    stack, (data, weight) = pixels.model.stack, pixels.with_static()
    weight = (weight > 0) & np.isfinite(data)
    light, cover = (
        ndimage.gaussian_filter(each, stack.fwhm / 2.4, axes=(1, 2))
        for each in (np.where(weight, data, 0), weight * 1.0)
    )
    smooth = np.where(cover > 0.3, light / (cover + 1e-9), 0)
    inner, each = smooth[:, 1:-1, 1:-1], np.arange(len(stack))
    y, x = np.array(np.unravel_index(inner.reshape(len(stack), -1).argmax(axis=1), inner.shape[1:])) + 1
    peak = smooth[each, y, x]
    before, after = (np.column_stack([smooth[each, y, x + step], smooth[each, y + step, x]]) for step in (-1, 1))
    shift = (after - before) / (2 * (2 * peak[:, None] - before - after) + 1e-30)
    ratio = peak / stack.flux_scale / np.median((peak / stack.flux_scale)[peak > 0]) if (peak > 0).any() else 0 * peak
    sound = (ratio > 1 / _ALIKE) & (ratio < _ALIKE) & (np.abs(shift) <= 0.5).all(axis=1)
    return pixels.layout.corners[:, ::-1] + np.column_stack([x, y]) + shift, sound


def fit_centres(pixels: TrackPixels, state: NDArray, freedom: Freedom) -> tuple[NDArray, NDArray, NDArray] | None:
    """The state, and the curvature and slope of its log likelihood. None if too few exposures show the source."""
    stack, (centres, sound) = pixels.model.stack, _centres(pixels)
    if sound.sum() < _LEAST_EXPOSURES:
        return None
    slopes, free = (basis(stack) @ freedom.tangent)[sound], len(freedom.centre)
    for attempt in range(_ROUNDS + 1):
        miss = (centres - positions(state, stack))[sound]
        distance = np.hypot(*miss.T)
        sigma = max(np.median(distance) / np.sqrt(2 * np.log(2)), _LEAST_SCATTER * stack.fwhm)
        weight = 1 / (sigma**2 + (distance / _CAUCHY) ** 2)
        precision, pull = (
            np.einsum("i,iaj,iak->jk", weight, slopes, slopes),
            np.einsum("i,iaj,ia->j", weight, slopes, miss),
        )
        if attempt < _ROUNDS:
            step = np.linalg.solve(precision + freedom.prior, pull - freedom.prior @ (state[:free] - freedom.centre))
            state = freedom.settle(state + freedom.tangent @ step)
    return state, precision, pull
