"""One track for each object: the strongest stand, and the rest are rescored without their light."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from xstack.candidates.follow import Night

ARM_RADII = (4.0, 6.5)  # in sigmas of the PSF: where a track's surroundings are sampled
CLEAR, NEAR, COVERED = 0, 1, 2  # how close a stronger track is, in one exposure
_MOST_BORROWED, _FAINT_SNR = 2.0, 3.0  # the most S/N that is subtracted, and its lender's S/N in one exposure


def crossing_dtype(exposures: int) -> np.dtype:
    """`shadow` is CLEAR, NEAR or COVERED in each exposure, and `borrowed` is S/N from fainter crossings."""
    return np.dtype([("shadow", "i1", (exposures,)), ("borrowed", "f8")])


def positions(state: NDArray, hours: NDArray) -> NDArray:
    """(..., exposure, (x, y)) for tracks (..., (x, y, vx, vy))."""
    return state[..., None, :2] + state[..., None, 2:] * hours[:, None]


def _pair_snr(a: NDArray, b: NDArray) -> float:
    return float(a.sum() / np.sqrt(b.sum() + 1e-30))


def _neighbours(tracks: NDArray, k: int, near: NDArray, reach: NDArray, hours: NDArray) -> tuple[NDArray, NDArray]:
    """Those of `near` that come within their `reach` of track k, and their distances from it in each exposure."""
    relative = tracks["state"][near] - tracks["state"][k]
    apart, drift = relative[:, :2], relative[:, 2:]
    closest = np.clip(-(apart * drift).sum(axis=1) / ((drift**2).sum(axis=1) + 1e-30), hours[0], hours[-1])
    close = np.hypot(*(apart + drift * closest[:, None]).T) < reach[near]
    return near[close], np.linalg.norm(positions(relative[close], hours), axis=2)


def peel(tracks: NDArray, sound: NDArray, night: Night, floor: float) -> tuple[NDArray, NDArray]:
    """Return the indices of the tracks that stand, and what stronger ones do to each (`crossing_dtype`).

    Any track absorbs its own copies, but only a `sound` one, which looks like a real mover, affects others.
    A little borrowed S/N is subtracted. Where there is more, the exposures that hold it are left out.
    """
    crossings, standing = np.zeros(len(tracks), crossing_dtype(len(night.hours))), np.zeros(len(tracks), bool)
    state, speed = tracks["state"], np.hypot(*tracks["state"][:, 2:].T)
    radius = tracks["radius"] + speed * np.median(night.exposure_h) / 2
    outer = radius + max(ARM_RADII) * night.sigma
    reach, share = speed * np.abs(night.hours).max() + outer, night.response**2 / (night.response**2).sum()
    tree, farthest = KDTree(state[:, :2]), reach.max(initial=0)
    for k in np.lexsort((state[:, 0], -tracks["snr"], ~sound)):
        near = np.array(tree.query_ball_point(state[k, :2], reach[k] + farthest), int)
        near, distance = _neighbours(tracks, k, near[standing[near]], outer, night.hours)
        (a, b), covered = tracks["curve"][k], distance < radius[near, None]
        if (covered @ a > 0.8 * a.sum()).any():
            continue
        lent = tracks["snr"][near] * (np.exp(-((distance / (2 * night.sigma)) ** 2)) @ share)
        slight = (lent < _MOST_BORROWED) & (tracks["snr"][near] * np.sqrt(share.max()) < _FAINT_SNR)
        shadow = covered[sound[near] & ~slight].any(axis=0)
        beside = (distance < outer[near, None])[sound[near]].any(axis=0)
        standing[k] = not shadow.any() or tracks["snr"][k] * _pair_snr(a[~shadow], b[~shadow]) >= floor * _pair_snr(
            a, b
        )
        crossings[k] = np.where(shadow, COVERED, NEAR * beside), lent[sound[near] & slight].sum()
    return np.flatnonzero(standing), crossings[standing]
