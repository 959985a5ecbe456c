"""One track for each object: the strongest stand, and the rest are rescored without their light."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from xstack.candidates.follow import Night

ARM_RADII = (4.0, 6.5)  # in sigmas of the PSF: where a track's surroundings are sampled
CLEAR, NEAR, COVERED = 0, 1, 2  # how close a stronger track is, in one exposure


def positions(state: NDArray, hours: NDArray) -> NDArray:
    """(..., exposure, (x, y)) for tracks (..., (x, y, vx, vy))."""
    return state[..., None, :2] + state[..., None, 2:] * hours[:, None]


def _pair_snr(a: NDArray, b: NDArray) -> float:
    return float(a.sum() / np.sqrt(b.sum() + 1e-30))


def peel(tracks: NDArray, sound: NDArray, night: Night, floor: float) -> tuple[NDArray, NDArray]:
    """Return the indices of the tracks that stand, and how close a stronger one is in each exposure.

    Only a `sound` track, one that looks like a real mover, casts such a shadow. Any track absorbs its own copies.
    """
    if len(tracks) == 0:
        return np.empty(0, int), np.empty((0, len(night.hours)), np.int8)
    state, (first, last) = tracks["state"], night.hours[[0, -1]]
    speed = np.hypot(state[:, 2], state[:, 3])
    radius = tracks["radius"] + speed * np.median(night.exposure_h) / 2
    outer = radius + max(ARM_RADII) * night.sigma
    reach = speed * max(-first, last) + outer
    tree, standing, shadows = KDTree(state[:, :2]), np.zeros(len(tracks), bool), {}
    for k in np.lexsort((state[:, 0], -tracks["snr"], ~sound)):
        near = np.array(tree.query_ball_point(state[k, :2], reach[k] + reach.max()), int)
        near = near[standing[near]]
        apart, drift = state[near, :2] - state[k, :2], state[near, 2:] - state[k, 2:]
        closest = np.clip(-(apart * drift).sum(axis=1) / ((drift**2).sum(axis=1) + 1e-30), first, last)
        near = near[np.hypot(*(apart + drift * closest[:, None]).T) < outer[near]]
        distance = np.linalg.norm(positions(state[near] - state[k], night.hours), axis=2)
        covered, beside = distance < radius[near, None], distance < outer[near, None]
        shadow, (a, b) = covered[sound[near]].any(axis=0), tracks["curve"][k]
        copy = (covered @ a > 0.8 * a.sum()).any()
        faded = shadow.any() and tracks["snr"][k] * _pair_snr(a[~shadow], b[~shadow]) < floor * _pair_snr(a, b)
        if not (copy or faded):
            standing[k], shadows[k] = True, np.where(shadow, COVERED, NEAR * beside[sound[near]].any(axis=0))
    return np.array(list(shadows), int), np.array(list(shadows.values()), np.int8)
