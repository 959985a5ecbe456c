"""One track for each object: the strongest stand, and the rest are rescored without their light."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from xstack.candidates.follow import Night
from xstack.motion.paths import positions, speed

ARM_RADII = (4.0, 6.5)  # in sigmas of the PSF: where a track's surroundings are sampled
CLEAR, NEAR, COVERED = 0, 1, 2  # how close a stronger track is, in one exposure
_FEW = 300  # standing tracks, among which looking at all is quicker than a tree
_MOST_BORROWED, _FAINT_SNR = 2.0, 3.0  # the most S/N that is subtracted, and its lender's S/N in one exposure


def crossing_dtype(exposures: int) -> np.dtype:
    """`shadow` is CLEAR, NEAR or COVERED in each exposure, and `borrowed` is S/N from fainter crossings."""
    return np.dtype([("shadow", "i1", (exposures,)), ("borrowed", "f8")])


def _pair_snr(a: NDArray, b: NDArray) -> float:
    return float(a.sum() / np.sqrt(b.sum() + 1e-30))


def _neighbours(tracks: NDArray, k: int, near: NDArray, reach: NDArray, night: Night) -> tuple[NDArray, NDArray]:
    """Those of `near` that may come within their `reach` of track k, and their distances from it in each exposure."""
    relative, hours = tracks["state"][near] - tracks["state"][k], night.hours
    apart, drift = relative[:, :2], relative[:, 2:4]
    closest = np.clip(-(apart * drift).sum(axis=1) / ((drift**2).sum(axis=1) + 1e-30), hours[0], hours[-1])
    close = np.hypot(*(apart + drift * closest[:, None]).T) < reach[near] + _sway(relative, night)
    return near[close], np.linalg.norm(positions(relative[close], night), axis=2)


def _sway(states: NDArray, night: Night) -> NDArray | float:
    """No less than how far tracks stray from their lines."""
    return (
        np.abs(states[:, 4:]) @ np.hypot(*night.bends[:, 0].T.swapaxes(0, 1)).max(axis=1) if night.bends.size else 0.0
    )


def peel(tracks: NDArray, sound: NDArray, night: Night, floor: float) -> tuple[NDArray, NDArray]:
    """Return the indices of the tracks that stand, and what stronger ones do to each (`crossing_dtype`).

    Any track absorbs its own copies, but only a `sound` one, which looks like a real mover, affects others.
    A little borrowed S/N is subtracted. Where there is more, the exposures that hold it are left out.
    """
    crossings, standing = np.zeros(len(tracks), crossing_dtype(len(night.hours))), np.zeros(len(tracks), bool)
    state = tracks["state"]
    kept: list[int] = []
    radius = tracks["radius"] + speed(state) * np.median(night.exposure_h) / 2
    outer = radius + max(ARM_RADII) * night.sigma
    unlike = state - np.median(state, axis=0) if len(state) else state  # Orbits share much of their motion.
    reach = speed(unlike) * np.abs(night.hours).max() + _sway(unlike, night) + outer
    share = night.response**2 / (night.response**2).sum()
    tree, farthest = KDTree(state[:, :2]), reach.max(initial=0)
    for k in np.lexsort((state[:, 0], -tracks["snr"], ~sound)):
        near = np.array(kept if len(kept) < _FEW else tree.query_ball_point(state[k, :2], reach[k] + farthest), int)
        near, distance = _neighbours(tracks, k, near[standing[near]], outer, night)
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
        kept += [k] * bool(standing[k])
        crossings[k] = np.where(shadow, COVERED, NEAR * beside), lent[sound[near] & slight].sum()
    return np.flatnonzero(standing), crossings[standing]
