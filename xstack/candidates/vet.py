"""Tests of whether a track's signal behaves as a real mover's does. Each one that fails sets a flag."""

from enum import IntFlag

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from xstack.candidates.stamps import Stamps
from xstack.cube.astrometry import polynomial_terms
from xstack.cube.stack import Stack
from xstack.motion.paths import positions, speed
from xstack.simd import kernel


class Flag(IntFlag):
    """Why a track is doubted."""

    FEW_EXPOSURES = 1
    HALVES_DISAGREE = 2
    STAR_RESIDUAL = 4
    DETECTOR_FIXED = 8
    EDGE = 16
    OUTSIDE_BANK = 32
    EXTENDED = 64
    BELOW_THRESHOLD = 128
    AMBIGUOUS_LINK = 256


MEANINGS = {
    Flag.FEW_EXPOSURES: "a few exposures hold the signal, or too few cover the track",
    Flag.HALVES_DISAGREE: "a half or two thirds of the night lack the signal, or one visit shows another motion",
    Flag.STAR_RESIDUAL: "the signal stays at one place on the sky, or is found only on stars",
    Flag.DETECTOR_FIXED: "the signal stays at one place on the detector, as a hot pixel or dust does",
    Flag.EDGE: "the signal is found only at the edge of the data",
    Flag.OUTSIDE_BANK: "the refined velocity is outside the range that was asked for",
    Flag.EXTENDED: "the stack shows a ridge or a patch, such as a ghost or a dust ring, and no point on it",
    Flag.AMBIGUOUS_LINK: "an orbit rests on two nights, and another source would fit one of them as well",
    Flag.BELOW_THRESHOLD: "the S/N is under the threshold, but above that for Gaussian noise or at level 1 or 2",
}
_SIGNIFICANCE = 3.0
_PROOF = 50.0  # This much S/N away from one place on the detector shows that the source is not fixed there.
# A source that varies by a magnitude has at least 0.57 of its mean flux in either half of the night,
# and 0.67 outside any third.
_HALF_RATIO, _REST_RATIO = 0.4, 0.5
_ALONE, _CONFIRMED = 2 / 3, 4.0  # If one exposure has this much of the information, the others need this S/N.
_ASTRAY = 4.5  # sigmas, of the velocity within one visit
_PSF_WING, _ARM_NOISE = 0.06, 0.52  # of the mean of four parallel tracks
_ARM_SIGNIFICANCE = np.array([_SIGNIFICANCE, 4.5])  # There are more ways to bend than to go straight.
_FLARE_CHANCE = 0.03  # that a steady source has an exposure that looks oddly bright; less among many
_FLARE = 3.0  # No real exposure is brighter than this many times the median, give or take its noise.


def names(flags: int) -> str:
    """The `flags` column for a set of bits.

    >>> names(Flag.EDGE | Flag.FEW_EXPOSURES)
    'few_exposures|edge'
    """
    return "|".join(str(flag.name).lower() for flag in Flag(int(flags)))


@kernel
def _median_flux(a: NDArray, b: NDArray) -> float:
    """Weighted by information."""
    rest = b.sum() / 2
    for i in np.argsort(a / (b + 1e-300)):
        rest -= b[i]
        if b[i] > 0 and rest <= 0:
            return a[i] / b[i]
    return 0.0


@kernel
def outliers(a: NDArray, b: NDArray) -> NDArray:
    """Exposures, or short runs of them, far too bright to be this source: cosmic rays, trails, other movers."""
    count, spoiled, width = len(a), np.zeros(len(a), np.bool_), 1
    if np.count_nonzero(b) < 3:
        return spoiled
    flux, sum_a, sum_b = max(_median_flux(a, b), 0.0), np.zeros(count + 1), np.zeros(count + 1)
    while width <= max(1, count // 8):
        for i in range(count):
            sum_a[i + 1], sum_b[i + 1] = sum_a[i] + a[i] * (not spoiled[i]), sum_b[i] + b[i] * (not spoiled[i])
        for i in range(count - width + 1):
            run_a, run_b = sum_a[i + width] - sum_a[i], sum_b[i + width] - sum_b[i]
            if run_b > 0 and run_a > _FLARE * flux * run_b + (4 if width == 1 else 3) * np.sqrt(run_b):
                spoiled[i : i + width] = True
        width *= 2
    # A crossing mover brightens and fades: its flanks go with its peak.
    for step in (1, -1):
        for i in range(1, count) if step == 1 else range(count - 2, -1, -1):
            spoiled[i] |= spoiled[i - step] and a[i] > 1.5 * flux * b[i] + 2 * np.sqrt(b[i])
    return spoiled


def _lacks(a: NDArray, b: NDArray, part_a: NDArray, part_b: NDArray, ratio: float) -> bool:
    """Whether any of some parts of the night is both much fainter than the whole, and significantly so."""
    flux, part_b = a.sum() / b.sum(), np.maximum(part_b, 1e-9 * b.sum())
    error = np.sqrt(np.maximum(1 / part_b - 1 / b.sum(), 0))
    return bool(np.any(part_a / part_b < np.minimum(ratio * flux, flux - _SIGNIFICANCE * error)))


def vet_curve(a: NDArray, b: NDArray, spoiled: NDArray, least_exposures: int) -> Flag:
    """The tests that need only each exposure's (A, B), in order of time, and which are outliers."""
    flags = Flag(0)
    if b[spoiled].sum() > 0.25 * b.sum():
        flags |= Flag.FEW_EXPOSURES
    a, b = a[~spoiled], b[~spoiled]
    if not (a.sum() > 0 and np.count_nonzero(b > 0.02 * b.mean()) >= least_exposures):
        return flags | Flag.FEW_EXPOSURES
    flux, deepest = a.sum() / b.sum(), b.argmax()
    if b[deepest] > _ALONE * b.sum() and a.sum() - a[deepest] < _CONFIRMED * np.sqrt(b.sum() - b[deepest]):
        flags |= Flag.FEW_EXPOSURES
    if _median_flux(a, b) < min(_HALF_RATIO * flux, flux - _SIGNIFICANCE * 0.8 / np.sqrt(b.sum())):
        flags |= Flag.FEW_EXPOSURES
    sum_a, sum_b = np.append(0, np.cumsum(a)), np.append(0, np.cumsum(b))
    cuts = np.abs(sum_b[:, None] - np.linspace(0, sum_b[-1], 13)).argmin(axis=0)
    sum_a, sum_b = sum_a[cuts], sum_b[cuts]
    halves = _lacks(a, b, np.diff(sum_a[::6]), np.diff(sum_b[::6]), _HALF_RATIO)
    if halves or _lacks(a, b, sum_a[-1] - sum_a[4:] + sum_a[:-4], sum_b[-1] - sum_b[4:] + sum_b[:-4], _REST_RATIO):
        flags |= Flag.HALVES_DISAGREE
    return flags


def leans_on_flares(curve: NDArray, excess: float) -> bool:
    """Whether a track, `excess` times the threshold, would fall under it without its oddly bright exposures.

    Among few exposures, one faint cosmic ray and lucky noise make a track, and it is too faint for `outliers`.
    """
    a, b = curve[:, curve[1] > 0]
    least = a.sum() / np.sqrt(b.sum()) / excess
    while len(a) > 2:
        flux = a.sum() / b.sum()
        pull = (a / b - flux) / np.sqrt(np.maximum(1 / b - 1 / b.sum(), 1e-30))
        if pull.max() < -ndtri(_FLARE_CHANCE * min(1, 12 / len(a)) / len(a)):
            break
        a, b = np.delete(a, pull.argmax()), np.delete(b, pull.argmax())
        if a.sum() < least * np.sqrt(b.sum()):
            return True
    return False


def _needs(a: NDArray, b: NDArray, suspect: NDArray, least_rest: float) -> bool:
    """Whether the signal depends on the `suspect` exposures."""
    rest_b = b[~suspect].sum()
    return rest_b < least_rest * b.sum() or _lacks(a, b, a[~suspect].sum(), rest_b, _REST_RATIO)


@kernel
def _best_place(a: NDArray, b: NDArray, xy: NDArray, radius: float) -> NDArray:
    """The exposures within `radius` of the one place among `xy` where they give the most S/N."""
    best, most, near = np.zeros(len(a), np.bool_), -np.inf, np.empty(len(a), np.bool_)
    for k in np.flatnonzero(b > 0)[:: max(1, len(b) // 100)]:
        sum_a = sum_b = 0.0
        for i in range(len(a)):
            near[i] = (xy[i, 0] - xy[k, 0]) ** 2 + (xy[i, 1] - xy[k, 1]) ** 2 <= radius**2
            sum_a, sum_b = sum_a + a[i] * near[i], sum_b + b[i] * near[i]
        if sum_a / np.sqrt(sum_b) > most:
            best, most = near.copy(), sum_a / np.sqrt(sum_b)
    return best


def _stays_put(a: NDArray, b: NDArray, xy: NDArray, radius: float, least_rest: float = 0.1) -> bool:
    """Whether the signal depends on the exposures that share one place."""
    place = _best_place(a, b, xy, radius)
    return place.sum() > 1 and _needs(a, b, place, least_rest)


def vet_place(stack: Stack, state: NDArray, curve: NDArray, stamps: Stamps, excess: float) -> Flag:
    """The tests of where a track's signal is. `excess` is its S/N over the threshold."""
    (a, b), flags = curve, Flag(0)
    if not a.sum() > 0:
        return flags
    xy, radius = positions(state, stack), 0.4 * stack.fwhm + 0.3
    on_detector = np.einsum("it,ita->ia", polynomial_terms(xy, stack.detector_boxes, 3), stack.to_detector)
    # A faint track needs some clean sky. If much of it is on stars, their variance is taken to be double.
    least_clean, on_stars = 0.25 * (excess < 2), b[stamps.starry].sum() / b.sum()
    marginal = on_stars > 1 / 3 and excess < np.sqrt(1 + on_stars)
    hidden = np.average(~stamps.starry, weights=b / np.maximum(stamps.remaining, 1e-12)) < least_clean
    if marginal or hidden or _stays_put(a, b, xy, radius) or _needs(a, b, stamps.starry, least_clean):
        flags |= Flag.STAR_RESIDUAL
    # A telescope may nearly follow a bright object, and then a little information elsewhere is proof enough.
    least_rest = min(0.1, _PROOF**2 * b.sum() / a.sum() ** 2)
    if _stays_put(a, b, np.nan_to_num(on_detector).clip(-1e9, 1e9), radius, least_rest):
        flags |= Flag.DETECTOR_FIXED
    if _needs(a, b, stamps.clipped, least_clean):
        flags |= Flag.EDGE
    return flags


def vet_visits(stack: Stack, state: NDArray, products: NDArray) -> Flag:
    """Whether the source moves within each visit as it does between them. Two others, one in each, would not."""
    if stack.visits[-1] == 0:
        return Flag(0)
    weight, flux = (products[:, 1, 1] + products[:, 2, 2]) / 2, products[:, 0, 3].sum() / products[:, 0, 0].sum()
    starts = np.flatnonzero(np.diff(stack.visits, prepend=-1))
    hours = (
        stack.hours
        - (np.add.reduceat(weight * stack.hours, starts) / (np.add.reduceat(weight, starts) + 1e-30))[stack.visits]
    )
    pull = np.hypot(*np.add.reduceat((products[:, 1:, 3] - flux * products[:, 1:, 0]) * hours[:, None], starts).T)
    lever = np.add.reduceat(weight * hours**2, starts) + 1e-30
    astray, length = pull / lever / flux, np.maximum.reduceat(hours, starts) - np.minimum.reduceat(hours, starts)
    wrong = (pull > _ASTRAY * np.sqrt(lever)) & (astray > 0.4 * speed(state)) & (astray * length > 0.25 * stack.fwhm)
    return Flag.HALVES_DISAGREE if wrong.any() else Flag(0)


def vet_shape(snr: float, arms: NDArray, threshold: float) -> Flag:
    """Where parallel tracks have signal too, on a straight or a bent ridge, a track must stand out by the threshold.

    A comet does: its coma has under half of the peak's S/N at that distance.
    """
    beyond_psf = arms - _PSF_WING * snr > _ARM_SIGNIFICANCE * _ARM_NOISE
    return Flag.EXTENDED if (beyond_psf & ((snr - arms < threshold) | (arms > 0.6 * snr))).any() else Flag(0)
