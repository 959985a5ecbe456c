"""Set aside the exposures that would do a stack more harm than good."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from xstack.cube.frame import Frame, night_numbers
from xstack.cube.psf import psf_elongation
from xstack.workspace import Arrays

MOST_CLOUD_MAG, MOST_ELONGATION, MOST_WIDENING = 1.5, 1.8, 2.5
_POOR_NIGHT = 1.6  # Up to this many times the usual width, a night's own seeing is the standard.
STARLESS = "clouded or badly trailed: too few stars, where the other exposures have them."


def _set_aside_copies(measured: list[tuple[Frame, Arrays]]) -> None:
    """The same exposure twice, say compressed and not, would count its noise as signal."""
    for (earlier, first), (frame, second) in pairwise(measured):
        if abs((frame.mjd_utc or 0) - (earlier.mjd_utc or 0)) < 1 / 86400 and len(first["sample"]) == len(
            second["sample"]
        ):
            ranks = [result["sample"].argsort().argsort() for result in (first, second)]
            if np.corrcoef(ranks)[0, 1] > 0.97:
                frame.problem = f"a copy of {earlier.name}."


def judge_images(frames: list[Frame], results: list[Arrays]) -> None:
    """By each exposure's PSF, against that of most."""
    measured = [(frame, result) for frame, result in zip(frames, results, strict=True) if not frame.problem]
    starry = [(frame, result) for frame, result in measured if len(result["stars"])]
    _set_aside_copies(measured)
    if 3 * len(starry) < len(frames) or len(starry) < 3:
        return
    for frame in frames:
        frame.problem = STARLESS if frame.problem.startswith("no PSF") else frame.problem
    lengths = np.array([psf_elongation(result["psf"]) for _, result in starry])
    widths = np.array([float(result["fwhm"]) for _, result in starry])
    usual = float(np.median(lengths))
    nights = night_numbers([frame for frame, _ in starry])
    nightly = np.array([np.median(widths[nights == night]) for night in range(nights[-1] + 1)])
    seeing = np.clip(nightly[nights], np.median(widths), _POOR_NIGHT * np.median(widths))
    for (frame, _), length, width in zip(starry, lengths, widths / seeing, strict=True):
        if length > max(MOST_ELONGATION, 1.5 * usual):
            frame.problem = frame.problem or f"trailed: its stars are {length:.1f} times as long as they are wide."
        elif width > MOST_WIDENING:
            frame.problem = frame.problem or f"blurred or trailed: its stars are {width:.1f} times as wide as most."
        elif usual > MOST_ELONGATION:
            frame.notes.append("the stars are trailed in most exposures, and movers are taken to have their shape")


def judge_transparency(frames: list[Frame], scales: NDArray, lengths: NDArray) -> None:
    """By each exposure's flux scale for its length, against the clearer ones of its filter."""
    bands, rates = np.array([frame.band or "" for frame in frames]), scales / lengths
    for band in np.unique(bands):
        members = np.flatnonzero((bands == band) & np.isfinite(rates) & [not frame.problem for frame in frames])
        if len(members) < 3:
            continue
        # The pixels may be rates, in which case the length is already allowed for.
        dimming = np.min(
            [2.5 * np.log10(np.median(values[members]) / values[members]) for values in (rates, scales)], axis=0
        )
        for index, mag in zip(members, dimming, strict=True):
            if mag > MOST_CLOUD_MAG:
                frames[index].problem = f"clouded: its stars are {mag:.1f} mag fainter than in most exposures."


def set_aside_stacks(frames: list[Frame], depths: NDArray, lengths: NDArray) -> None:
    """The night's own stack is far deeper than any exposure, and would pass for the static sky, movers and all."""
    usable = np.flatnonzero(np.isfinite(depths) & [not frame.problem for frame in frames])
    seconds = np.array([[86400 * (frames[k].mjd_utc or 0), frames[k].exposure_s or 0] for k in usable]).reshape(-1, 2)
    deepest = np.argsort(-depths[usable], kind="stable")
    suspects, rest = np.split(deepest, [min(len(usable) // 5, 3)])
    nights = night_numbers([frames[k] for k in usable])
    for k in suspects:
        if nights[k] not in nights[rest] and (nights == nights[k]).sum() > 1:
            continue  # The whole of a short night was dark.
        during = np.abs(seconds[rest, 0] - seconds[k, 0]) < seconds[k, 1] / 2
        best = depths[usable[rest[0]]]
        longer = np.sqrt(max(lengths[usable[k]] / lengths[usable[rest[0]]], 1))
        if depths[usable[k]] > (1.4 if during.any() else 2 * longer) * best:
            frames[usable[k]].problem = "probably a stack: it is far deeper than the exposures around it in time."
