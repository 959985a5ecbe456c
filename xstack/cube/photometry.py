"""Flux scales, which say how many counts each exposure gives for the same source, and the zero point."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from xstack.cube.boxes import Box
from xstack.cube.frame import Frame
from xstack.cube.register import overlap
from xstack.workspace import Arrays

_LEAST_MATCHES, _MOST_SEEDS = 2, 4
_SAME_SKY = 0.75  # An exposure that overlaps another by this much has no excuse for sharing no stars with it.
_CLEAREST = 0.9  # the quantile of transparency that is taken to be clear


def scales_from_stars(catalogues: list[NDArray], fwhm: float, registered: NDArray) -> NDArray:
    """Relative scales from rows of (x, y, flux, S/N). NaN for an exposure that shares no stars with the rest.

    The richest `registered` exposure is the seed, unless few others match it: its stars may be a satellite's trail.
    """
    counts, best = np.array([len(stars) for stars in catalogues]), np.full(len(catalogues), np.nan)
    for seed in np.argsort(-counts * (1 + 1000 * registered), kind="stable")[:_MOST_SEEDS]:
        if counts[seed] >= _LEAST_MATCHES and 2 * np.isfinite(best).sum() <= (counts >= _LEAST_MATCHES).sum():
            best = max(best, _scales_from(seed, catalogues, counts, fwhm), key=lambda scales: np.isfinite(scales).sum())
    return best


def _scales_from(seed: int, catalogues: list[NDArray], counts: NDArray, fwhm: float) -> NDArray:
    """The seed starts a list of standard stars and each exposure adds its own, so that a pointing may move on."""
    scales = np.full(len(catalogues), np.nan)
    scales[seed], standards = 1.0, catalogues[seed]
    tree, progress = KDTree(standards[:, :2]), True
    while progress:
        progress = False
        waiting = np.flatnonzero(np.isnan(scales) & (counts >= _LEAST_MATCHES))
        for index in waiting[np.argsort(np.abs(waiting - seed), kind="stable")]:
            stars = catalogues[index]
            distance, nearest = tree.query(stars[:, :2])
            matched = distance < max(1.0, fwhm / 2)
            overlap = (stars[:, :2] >= tree.mins).all(axis=1) & (stars[:, :2] <= tree.maxes).all(axis=1)
            if matched.sum() < max(_LEAST_MATCHES, 0.05 * overlap.sum()):
                continue
            ours, theirs = stars[matched], standards[nearest[matched]]
            ratios = np.log(ours[:, 2] / theirs[:, 2])
            variance = 0.01**2 + ours[:, 3] ** -2.0 + theirs[:, 3] ** -2.0
            middle = np.quantile(ratios, 0.5, weights=1 / variance, method="inverted_cdf")
            agree = (ratios - middle) ** 2 < 9 * variance
            scales[index] = np.exp(np.average(ratios[agree], weights=1 / variance[agree]))
            progress = True
            if (new := distance > 20 * fwhm).sum() > 0.1 * len(stars):
                standards = np.concatenate([standards, stars[new] / [1, 1, scales[index], 1]])
                tree = KDTree(standards[:, :2])
    return scales


def _zero_points(frames: list[Frame]) -> NDArray:
    return np.array([frame.chips[0].zero_point for frame in frames], float)


def exposure_lengths(frames: list[Frame]) -> NDArray:
    """Seconds; 1 for rates, and all 1 if any is unknown."""
    lengths = np.array([1.0 if frame.per_second else frame.exposure_s for frame in frames], float)
    return lengths if (lengths > 0).all() else np.ones(len(frames))


def _scales_from_lengths(frames: list[Frame], results: list[Arrays], usable: NDArray) -> tuple[NDArray, str]:
    """Counts grow with the exposure, and so does their noise. In images that were put on one scale, it falls."""
    lengths, noise = exposure_lengths(frames), np.array([result.get("noise", np.nan) for result in results], float)
    log_length, log_noise = np.log([lengths[usable], noise[usable]])
    if np.ptp(log_length) > 0.05 and np.polyfit(log_length, log_noise, 1)[0] > -0.25:
        return lengths, "flux scale from its exposure time"
    return np.ones(len(frames)), "flux scale taken to be 1"


def _is_nominal(frames: list[Frame], known: NDArray) -> bool:
    """Whether the headers repeat one zero point, and so know nothing of cloud."""
    lengths = 2.5 * np.log10(exposure_lengths(frames))
    return bool(min(np.ptp((_zero_points(frames) - each)[known]) for each in (0, lengths)) < 1e-6)


def _islands(frames: list[Frame], results: list[Arrays], usable: NDArray) -> list[NDArray]:
    """The relative scales in each set of exposures that share stars, and NaN outside it. The sets see different sky."""
    fwhm = float(np.median([result["fwhm"] for result in results if "fwhm" in result]))
    registered = np.isfinite([result.get("moved", [np.nan])[0] for result in results])
    boxes = np.array([result.get("footprint", np.zeros(4, int)) for result in results])
    waiting, islands = usable.copy(), []
    while waiting.any():
        stars = [result["stars"] if use else np.empty((0, 4)) for result, use in zip(results, waiting, strict=True)]
        if not (scaled := np.isfinite(scales := scales_from_stars(stars, fwhm, registered))).any():
            break
        islands.append(scales)
        for index in np.flatnonzero(waiting):
            waiting[index] = bool(frames[index].wcs) and overlap(Box(*boxes[index]), boxes[scaled]) < _SAME_SKY
    return islands


def _joined(frames: list[Frame], islands: list[NDArray], results: list[Arrays]) -> tuple[NDArray, str]:
    """One scale for sets of exposures that share no stars with each other, and how it was come by."""
    if len(islands) == 1:
        return islands[0], "flux scale from stars"
    members, zero_points = np.isfinite(islands), _zero_points(frames)
    scaled = members.sum(axis=0) > 0
    known = scaled & np.isfinite(zero_points)
    if (members & known).any(axis=1).all() and not _is_nominal(frames, known):
        expected, how = 10 ** (0.4 * zero_points), "their zero points join them"
    else:
        expected = _scales_from_lengths(frames, results, scaled)[0]
        how = "their clearest exposures are taken to be equally clear"
    scales = np.fmax.reduce([each / np.nanquantile(each / expected, _CLEAREST) for each in islands])
    return scales, f"flux scale from stars; where pointings share none, {how}"


def flux_scales(frames: list[Frame], results: list[Arrays]) -> NDArray:
    """Each exposure's flux scale, up to a common factor. Sets aside those whose scale is unknown."""
    usable, zero_points = np.array([not frame.problem for frame in frames]), _zero_points(frames)
    islands = _islands(frames, results, usable)
    starry = np.mean([len(result.get("stars", ())) > 0 for result in results], where=usable) > 0.5
    if starry and any(np.isfinite(each).sum() >= 2 for each in islands):
        scales, note = _joined(frames, islands, results)
        missing = "no stars that match the other exposures': clouded, trailed or unregistrable."
    elif np.isfinite(zero_points[usable]).mean() > 0.5:
        scales = 10 ** (0.4 * (zero_points - np.nanmedian(zero_points)))
        note, missing = "flux scale from its zero point", "no zero point, though most exposures have one."
    else:
        (scales, note), missing = _scales_from_lengths(frames, results, usable), ""
    for frame, scale in zip(frames, scales, strict=True):
        if not frame.problem and np.isnan(scale):
            frame.problem = missing
        elif not frame.problem:
            frame.notes.append(note)
    return np.where(usable, scales, np.nan)


def on_reference_scale(frames: list[Frame], scales: NDArray, reference: Frame) -> tuple[NDArray, float | None]:
    """The scales with the reference's at 1, and the headers' zero point for that scale, in its filter."""
    usable, zero_points = np.array([not frame.problem for frame in frames]), _zero_points(frames)
    own, stated = scales[next(k for k, frame in enumerate(frames) if frame is reference)], reference.chips[0].zero_point
    scales = np.where(usable, scales / (own if np.isfinite(own) else scales[usable][0]), np.nan)
    known = usable & np.isfinite(zero_points)
    if (alike := known & [frame.band == reference.band for frame in frames]).any():
        known = alike
    if not known.any():
        return scales, None
    nominal = _is_nominal(frames, known)  # Then it holds for the clearest exposures.
    zero_point = float(np.quantile((zero_points - 2.5 * np.log10(scales))[known], 1 - _CLEAREST if nominal else 0.5))
    if np.isnan(own) and stated is not None and not nominal:
        return scales * 10 ** (0.4 * (zero_point - stated)), stated
    return scales, zero_point
