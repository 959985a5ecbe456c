"""Set aside the exposures that would do a stack more harm than good."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from xstack.cube.frame import Frame
from xstack.cube.psf import psf_elongation
from xstack.workspace import Arrays

MOST_CLOUD_MAG, MOST_ELONGATION, MOST_WIDENING = 1.5, 1.8, 2.5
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
    for (frame, _), length, width in zip(starry, lengths, widths / np.median(widths), strict=True):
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
