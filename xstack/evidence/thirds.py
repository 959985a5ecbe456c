"""A track as three views for ECAD: the thirds of its information, in the exposures' true order of time."""

import numpy as np
from numpy.typing import NDArray

from xstack.cube.stack import Stack
from xstack.motion.metric import nights_of
from xstack.motion.paths import speed

GROUPS = 3
LEAST_SHARE = 0.05  # The gate: a view with less of its track's information, on clear sky, carries no evidence.
_MOVED = 2.0  # FWHM
_DEEP, _BLURRED = 0.45, 1.3  # a share of the track's information, and times the usual width of the PSF


def split(information: NDArray, visits: NDArray, parts: int = GROUPS) -> NDArray:
    """The part that each exposure (the last axis) falls in, when they are cut into runs of about equal information.

    A cut moves to a gap between `visits` if one is near, which may leave a part empty.

    >>> split(np.array([4.0, 1, 1, 2, 0, 4]), np.zeros(6)).tolist(), split(np.ones(6), np.arange(6) // 3).tolist()
    ([0, 1, 1, 1, 2, 2], [0, 0, 0, 2, 2, 2])
    """
    total = np.cumsum(information, axis=-1)
    whole, cuts = np.maximum(total[..., -1:], 1e-300), np.arange(1, parts) / parts
    if len(ends := np.flatnonzero(np.diff(visits))):
        gaps = total[..., ends] / whole
        nearest = np.take_along_axis(gaps, np.abs(gaps[..., None, :] - cuts[:, None]).argmin(axis=-1), axis=-1)
        cuts = np.where(np.abs(nearest - cuts) < 0.8 / parts, nearest, cuts)
    return ((total - information / 2)[..., None] >= (cuts * whole)[..., None, :]).sum(axis=-1, dtype=np.int16)


def shows_motion(tracks: NDArray, stack: Stack) -> NDArray:
    """Any two points make a line, so two visits prove motion only if the track clearly moves within one.

    Two nights never do, as distant objects all move much alike within a night.
    """
    longest = (stack.hours - stack.hours[np.searchsorted(stack.visits, stack.visits)]).max()
    if len(np.unique(stack.mjd_utc)) == 2 or nights_of(stack.hours)[-1] == 1:
        return np.zeros(len(tracks), bool)
    return (stack.visits[-1] != 1) | (speed(tracks["state"]) * longest > _MOVED * stack.fwhm)


def views_of(tracks: NDArray, stack: Stack) -> dict[str, NDArray]:
    """Arrays (track, group) of `score`, `quality` and `stratum`. Exposures on stars are left out of all three."""
    a, b = (tracks["pairs"] * tracks["used"][:, None]).transpose(1, 0, 2)
    whole_a, whole_b = a.sum(axis=1, keepdims=True), np.maximum(b.sum(axis=1, keepdims=True), 1e-300)
    member = (split(b, stack.visits)[..., None] == np.arange(GROUPS)) & ~tracks["starry"][..., None]
    width = np.median(stack.psf_norm) / stack.psf_norm
    a, b, wide = (np.einsum("ti,tig->tg", each, member) for each in (a, b, b * width))
    # Each view gives up its share of what the static sky and crossing movers take from the whole.
    scale = tracks["snr"][:, None] * np.sqrt(whole_b) / np.where(whole_a > 0, whole_a, np.inf)
    depth, seeing = np.where(b > _DEEP * whole_b, "deep", "even"), np.where(wide > _BLURRED * b, "-blurred", "-sharp")
    return {
        "score": scale * a / np.sqrt(np.maximum(b, 1e-300)),
        "quality": b / whole_b,
        "stratum": np.strings.add(depth, seeing),
    }
