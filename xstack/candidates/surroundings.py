"""The stack around a track. A point source has nothing there; a ridge, a ring or a halo goes on."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from xstack.candidates.follow import Night, kept_at, nearest_pairs
from xstack.candidates.peel import ARM_RADII
from xstack.engine.cutouts import Cutouts
from xstack.likelihood.codes import SNR_OF_CODE
from xstack.likelihood.packed import Images
from xstack.motion.paths import positions, speed

_DIRECTIONS = np.pi * np.arange(12) / 12
_MOST_VALUES = 2**22  # read at once


def cutouts_along(images: Images, states: NDArray, reach: float) -> Iterator[Cutouts]:
    """For each track, square cutouts centred on it in every exposure."""
    hours, side = images.model.stack.hours, 2 * int(reach + 2) + 1
    exposures, sides = np.arange(len(hours)), np.full(len(hours), side)
    for part in np.array_split(states, min(len(states), 1 + len(states) * len(hours) * side**2 // _MOST_VALUES)):
        corners = np.rint(positions(part, images.model.stack)[..., ::-1]).astype(np.int64) - side // 2
        for values, (top, left) in zip(images.pixels.read(exposures, corners, (side, side)), corners.mT, strict=True):
            yield Cutouts(values.ravel(), np.column_stack([exposures * side**2, top, sides, left, sides]))


def peak_and_arms(images: Images, night: Night, state: NDArray, used: NDArray, clip: float) -> tuple[float, NDArray]:
    """A track's S/N in the likelihood images, and the mean of parallel tracks along the brightest line through
    it, and along the brightest two arms that are a right angle or more apart.

    Only the `used` exposures count, and none for more than `clip`.
    """
    unit = np.column_stack([np.cos(_DIRECTIONS), np.sin(_DIRECTIONS)])
    half_trail = state[2:4] * np.median(night.exposure_h) / 2
    arms = np.multiply.outer(night.sigma * np.array(ARM_RADII), unit) + np.sign(unit @ half_trail)[:, None] * half_trail
    offsets = np.concatenate([arms, -arms])
    [cutouts] = cutouts_along(images, state[None], np.abs(offsets).max())
    night = night._replace(response=night.response * used, snr_of_code=np.clip(SNR_OF_CODE, -clip, clip))
    a, b = nearest_pairs(cutouts, night, state + np.pad(offsets.reshape(-1, 2), ((1, 0), (0, len(state) - 2))))
    kept = kept_at(night, float(speed(state)))
    snr, cover = (
        each[1:].reshape(2, len(ARM_RADII), -1).sum(axis=1).ravel()
        for each in (a / np.sqrt(b * kept), np.minimum(b / b[0], 1))
    )
    # Where a ridge runs off the data, the parallel tracks that are left speak for all.
    pairs = (snr[:, None] + snr) / np.maximum(cover[:, None] + cover, len(ARM_RADII))
    turn = np.abs(np.subtract.outer(*[np.arange(len(snr))] * 2)) / len(snr)
    return float(a[0] / np.sqrt(b[0] * kept)), np.array(
        [pairs[turn == 0.5].max(), pairs[abs(turn - 0.5) <= 0.25].max()]
    )
