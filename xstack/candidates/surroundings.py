"""The stack around a track. A point source has nothing there; a ridge, a ring or a halo goes on."""

import numpy as np
from numpy.typing import NDArray

from xstack.candidates.follow import Night, kept_at, nearest_pair
from xstack.candidates.peel import ARM_RADII, positions
from xstack.engine.cutouts import Cutouts
from xstack.likelihood.codes import SNR_OF_CODE
from xstack.likelihood.packed import PackedImages

_DIRECTIONS = np.pi * np.arange(12) / 12


def peak_and_arm(images: PackedImages, night: Night, state: NDArray, used: NDArray, clip: float) -> tuple[float, float]:
    """A track's S/N in the likelihood images, and the mean of parallel tracks in the brightest direction.

    Only the `used` exposures count, and none for more than `clip`.
    """
    unit = np.column_stack([np.cos(_DIRECTIONS), np.sin(_DIRECTIONS)])
    half_trail = state[2:] * np.median(night.exposure_h) / 2
    arms = np.multiply.outer(night.sigma * np.array(ARM_RADII), unit) + np.sign(unit @ half_trail)[:, None] * half_trail
    offsets = np.concatenate([arms, -arms])
    side = 2 * int(np.abs(offsets).max() + 2) + 1
    corners = np.rint(positions(state, night.hours)[:, ::-1]).astype(np.int64) - side // 2
    exposures, sides = np.arange(len(corners)), np.full(len(corners), side)
    layout = np.column_stack([exposures * side**2, corners[:, 0], sides, corners[:, 1], sides])
    cutouts = Cutouts(images.pixels.read(exposures, corners[None], (side, side)).ravel(), layout)
    night = night._replace(response=night.response * used, snr_of_code=np.clip(SNR_OF_CODE, -clip, clip))
    a, b = np.array([nearest_pair(cutouts, night, state, dx, dy) for dx, dy in [(0.0, 0.0), *offsets.reshape(-1, 2)]]).T
    kept = kept_at(night, np.hypot(*state[2:]))
    arm_a, arm_b = (values[1:].reshape(offsets.shape[:2]) for values in (a, b))
    # Where a ridge runs off the data, the parallel tracks that are left speak for all.
    cover = np.maximum(np.minimum(arm_b / b[0], 1).sum(axis=0), len(arm_b) / 2)
    arm = (arm_a / np.sqrt(arm_b * kept)).sum(axis=0) / cover
    return float(a[0] / np.sqrt(b[0] * kept)), float(arm.max())
