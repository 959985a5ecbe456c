"""Tests of whether a track's signal behaves as a real mover's does. Each one that fails sets a flag."""

from enum import IntFlag

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from xstack.candidates.peel import positions
from xstack.cube.astrometry import polynomial_terms
from xstack.cube.stack import Stack


class Flag(IntFlag):
    """Why a track is doubted."""

    FEW_EXPOSURES = 1
    HALVES_DISAGREE = 2
    STAR_RESIDUAL = 4
    DETECTOR_FIXED = 8
    EDGE = 16
    OUTSIDE_BANK = 32


MEANINGS = {
    Flag.FEW_EXPOSURES: "a few exposures hold the signal, or too few cover the track",
    Flag.HALVES_DISAGREE: "one half of the night, or all but one third of it, lacks the signal",
    Flag.STAR_RESIDUAL: "the signal stays at one place on the sky, or is found only on stars",
    Flag.DETECTOR_FIXED: "the signal stays at one place on the detector, as a hot pixel or dust does",
    Flag.EDGE: "the signal is found only at the edge of the data",
    Flag.OUTSIDE_BANK: "the refined velocity is outside the range that was asked for",
}
_SIGNIFICANCE = 3.0
# A source that varies by a magnitude has at least 0.57 of its mean flux in either half of the night,
# and 0.67 outside any third.
_HALF_RATIO, _REST_RATIO = 0.4, 0.5
_FLARE = 3.0  # No real exposure is brighter than this many times the median, give or take its noise.


def names(flags: int) -> str:
    """The `flags` column for a set of bits.

    >>> names(Flag.EDGE | Flag.FEW_EXPOSURES)
    'few_exposures|edge'
    """
    return "|".join(str(flag.name).lower() for flag in Flag(int(flags)))


def _median_flux(a: NDArray, b: NDArray) -> float:
    seen = b > 0
    return float(np.quantile(a[seen] / b[seen], 0.5, weights=b[seen], method="inverted_cdf")) if seen.any() else 0.0


def outliers(a: NDArray, b: NDArray) -> NDArray:
    """Exposures far too bright to be this source: cosmic rays, satellites, other movers."""
    if np.count_nonzero(b) < 3:
        return np.zeros(len(a), bool)
    return a > _FLARE * max(_median_flux(a, b), 0) * b + 4 * np.sqrt(b)


def _lacks(a: NDArray, b: NDArray, part_a: NDArray, part_b: NDArray, ratio: float) -> bool:
    """Whether any of some parts of the night is both much fainter than the whole, and significantly so."""
    flux, part_b = a.sum() / b.sum(), np.maximum(part_b, 1e-9 * b.sum())
    error = np.sqrt(np.maximum(1 / part_b - 1 / b.sum(), 0))
    return bool(np.any(part_a / part_b < np.minimum(ratio * flux, flux - _SIGNIFICANCE * error)))


def vet_curve(a: NDArray, b: NDArray, least_exposures: int) -> Flag:
    """The tests that need only each exposure's (A, B), in order of time."""
    flags, spoiled = Flag(0), outliers(a, b)
    if b[spoiled].sum() > 0.25 * b.sum():
        flags |= Flag.FEW_EXPOSURES
    a, b = a[~spoiled], b[~spoiled]
    if not (a.sum() > 0 and np.count_nonzero(b > 0.02 * b.mean()) >= least_exposures):
        return flags | Flag.FEW_EXPOSURES
    flux = a.sum() / b.sum()
    if _median_flux(a, b) < min(_HALF_RATIO * flux, flux - _SIGNIFICANCE * 0.8 / np.sqrt(b.sum())):
        flags |= Flag.FEW_EXPOSURES
    sum_a, sum_b = np.append(0, np.cumsum(a)), np.append(0, np.cumsum(b))
    cuts = np.abs(sum_b[:, None] - np.linspace(0, sum_b[-1], 13)).argmin(axis=0)
    sum_a, sum_b = sum_a[cuts], sum_b[cuts]
    halves = _lacks(a, b, np.diff(sum_a[::6]), np.diff(sum_b[::6]), _HALF_RATIO)
    if halves or _lacks(a, b, sum_a[-1] - sum_a[4:] + sum_a[:-4], sum_b[-1] - sum_b[4:] + sum_b[:-4], _REST_RATIO):
        flags |= Flag.HALVES_DISAGREE
    return flags


def _needs(a: NDArray, b: NDArray, suspect: NDArray, least_rest: float) -> bool:
    """Whether the signal depends on the `suspect` exposures."""
    rest_b = b[~suspect].sum()
    return rest_b < least_rest * b.sum() or _lacks(a, b, a[~suspect].sum(), rest_b, _REST_RATIO)


def _stays_put(a: NDArray, b: NDArray, xy: NDArray, radius: float) -> bool:
    """Whether the signal depends on the exposures that share the one best place among `xy`."""
    sample = np.flatnonzero(b > 0)[:: max(1, len(b) // 100)]
    groups = KDTree(xy).query_ball_point(xy[sample], radius)
    best = max(groups, key=lambda group: a[group].sum() / np.sqrt(b[group].sum()))
    return len(best) > 1 and _needs(a, b, np.isin(np.arange(len(a)), best), 0.1)


def vet_place(stack: Stack, state: NDArray, curve: NDArray, starry: NDArray, clipped: NDArray, faint: bool) -> Flag:
    """The tests of where a track's signal is. A `faint` track needs some clean sky to be believed."""
    (a, b), flags = curve, Flag(0)
    if not a.sum() > 0:
        return flags
    xy, radius = positions(state, stack.hours), 0.4 * stack.fwhm + 0.3
    on_detector = np.einsum("it,ita->ia", polynomial_terms(xy, stack.detector_boxes, 3), stack.to_detector)
    static = _stays_put(a, b, xy, radius)
    if static or _needs(a, b, starry, 0.25 * faint):
        flags |= Flag.STAR_RESIDUAL
    if _stays_put(a, b, np.nan_to_num(on_detector).clip(-1e9, 1e9), radius):
        flags |= Flag.DETECTOR_FIXED
    if _needs(a, b, clipped, 0.25 * faint):
        flags |= Flag.EDGE
    return flags
