"""What a bundle takes from the pixels: pictures of a track, and its position in separate sets of exposures."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xstack.candidates.fit import TrackFit
from xstack.candidates.stamps import TrackPixels
from xstack.cube.schema import WEIGHT_STEPS
from xstack.evidence.thirds import GROUPS, split
from xstack.motion.paths import positions as path_of

REACH_FWHM = 4.0
_MOST_SIDE, _SLICES = 41, 8  # pixels of a picture; pictures in each group
_LEAST_SNR = 3.5  # of a position


def _as_picture(signal: NDArray, information: NDArray, scale: int) -> tuple[NDArray, NDArray]:
    """S/N and information in square, binned pixels about the middle of stamps (..., y, x)."""
    height, width = signal.shape[-2:]
    count = (height // scale - 1) // 2 * 2 + 1
    top, left = (length // 2 - count * scale // 2 for length in (height, width))
    signal, information = (
        each[..., top : top + count * scale, left : left + count * scale]
        .reshape(*each.shape[:-2], count, scale, count, scale)
        .sum(axis=(-1, -3))
        for each in (signal, information)
    )
    most = np.finfo(np.float16).max
    snr = np.clip(signal / np.sqrt(information + 1e-30), -most, most)
    return snr.astype(np.float16), (information / (information.max() + 1e-30)).astype(np.float16)


def pictures(pixels: TrackPixels, used: NDArray, information: NDArray) -> tuple[dict[str, NDArray], int]:
    """A bundle's stamps, and the pixels in each of theirs.

    The static sky is fitted with no mover kept out of it, as that would put a point into any slow track's picture.
    """
    model, scale = pixels.model, -(-pixels.geometry.shape[0] // _MOST_SIDE)
    response = model.response[:, None, None] * used[:, None, None]

    def stacks(data: NDArray, weight: NDArray, starts: NDArray) -> tuple[NDArray, NDArray]:
        signal, held = (np.add.reduceat(each, starts) for each in (response * weight * data, response**2 * weight))
        return _as_picture(signal, held, scale)

    group, rows = split(information * used, model.stack.visits), np.flatnonzero(used)
    within = split(information * used * (group == np.arange(GROUPS)[:, None]), np.zeros(len(used)), _SLICES)
    fine = group * _SLICES + np.choose(group, within)
    starts = rows[np.flatnonzero(np.diff(fine[rows], prepend=-1))] if len(rows) else np.zeros(1, int)
    cut = pixels.stamps(np.zeros((len(used), *pixels.geometry.shape), np.float32))
    stamps, weights = stacks(cut.data, cut.weight, starts)
    data, weight = pixels.with_static()
    weight *= np.isfinite(data) / WEIGHT_STEPS
    (with_stars,), _ = stacks(np.where(weight > 0, data, 0) * model.gain[:, None, None], weight, starts[:1])
    return {
        "stamps": stamps,
        "stamp_weights": weights,
        "stamp_group": fine[starts] // _SLICES,
        "with_stars": with_stars,
    }, scale


def _position(pixels: TrackPixels, fit: TrackFit, track: Any, members: NDArray) -> dict[str, Any] | None:
    """The velocity only shifts the exposures, and its error does not move their mean position at their mean time."""
    model, stack = pixels.model, pixels.model.stack
    if not members.any():
        return None
    best = fit.maximise(fit.evaluate(track["state"], members), members)
    # The track's own pairs also allow for lasting noise, and for places where the residuals scatter.
    own, whole = track["pairs"][1] @ members * model.flux_unit**2, best.curve[1] @ members
    information = best.information[:3, :3] * min(own / max(whole, 1e-30), 1)
    if (snr := best.flux * np.sqrt(information[0, 0])) < _LEAST_SNR or np.linalg.eigvalsh(information)[0] <= 0:
        return None
    # Its observer was in one place only at the time of an exposure, so a position that bends is given for one.
    weights = (best.products[:, 1, 1] + best.products[:, 2, 2]) * members
    if stack.bends.size:
        nearest = np.where(members, np.abs(stack.hours - np.average(stack.hours, weights=weights)), np.inf).argmin()
        weights = np.arange(len(stack)) == nearest
    return {
        "mjd_utc": stack.epoch_mjd_utc + np.average(stack.hours, weights=weights) / 24,
        "xy": np.average(path_of(best.state, stack), axis=0, weights=weights) + stack.origin,
        "observer_km": stack.observer[nearest, :3] if stack.bends.size else None,
        # A weak peak is less round than its curvature says.
        "covariance": np.linalg.inv(information)[1:, 1:] / best.flux**2 * snr**2 / (snr**2 - 6),
        "snr": snr,
        "flux": best.flux * model.flux_unit,
        "flux_err": best.flux * model.flux_unit / snr,
        "n": int(members.sum()),
        "exposure_s": float(stack.exposure_h @ members * 3600) or None,
        "fwhm": stack.fwhm * np.median(stack.psf_norm) * np.mean(1 / stack.psf_norm[members]),
    }


def positions(pixels: TrackPixels, fit: TrackFit, track: Any) -> list[dict[str, Any]]:
    """One for each third of a track, or if any is too faint for each half, or else one for the whole."""
    for parts in range(GROUPS, 0, -1):
        part = split(track["pairs"][1] * track["used"], pixels.model.stack.visits, parts)
        found = [_position(pixels, fit, track, track["used"] & (part == k)) for k in range(parts)]
        if len(good := [each for each in found if each]) == parts:
            return good
    return []
