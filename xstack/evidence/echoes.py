"""Null tracks that are a real mover's light, and so say nothing of the false tracks in a real search.

A mover that the search did not find, most often for being too fast, is not masked. With few exposures a shuffle can
line several of its images up again, and with two visits its troughs in the static sky are the same track reversed.
"""

from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from xstack.candidates.follow import Night, climb
from xstack.candidates.surroundings import cutouts_along
from xstack.likelihood.packed import Images
from xstack.motion.paths import state_size

_ANCHORS, _LEAST_ANCHOR = 4, 3.0  # exposures through any two of which a line is tried, and their S/N
_CONFIRMED, _ALIKE = 5.0, 0.5  # S/N in the other exposures, and the share of the flux that they must have


def _pairs_along(images: Images, night: Night, state: NDArray) -> NDArray:
    """Each exposure's (A, B), at the nearest peak."""
    [cutouts] = cutouts_along(images, state[None], 5 * night.sigma + np.hypot(*state[2:4]) * night.exposure_h.max())
    return climb(cutouts, night, state)[3]


def is_trough(images: Images, night: Night, state: NDArray, snr: float) -> bool:
    """Whether an inverted track, run backward, is about as strong in the real `images`."""
    stack = images.model.stack
    if stack.visits[-1] == 1 and not stack.differenced:  # Each visit's residuals are then the other's, inverted.
        return True
    a, b = _pairs_along(images, night, state * np.pad([1, 1, -1, -1], (0, len(state) - 4))).sum(axis=1)
    return bool(a > _ALIKE * snr * np.sqrt(b))


def is_mover(images: Images, night: Night, xy: NDArray, pairs: NDArray) -> bool:
    """Whether a shuffled track's brightest images lie on a line that other exposures confirm, at their true times.

    `xy` and `pairs` are the track's, in the exposures' true order.
    """
    snr, hours = pairs[0] / np.sqrt(pairs[1] + 1e-300), night.hours
    for i, j in combinations([k for k in np.argsort(-snr)[:_ANCHORS] if snr[k] > _LEAST_ANCHOR], 2):
        if hours[i] == hours[j]:
            continue
        velocity = (xy[j] - xy[i]) / (hours[j] - hours[i])
        if np.hypot(*velocity) * night.exposure_h.max() > 20 * night.sigma:  # That would be a streak.
            continue
        found = _pairs_along(
            images, night, np.pad([*xy[i] - velocity * hours[i], *velocity], (0, state_size(night) - 4))
        )
        (own_a, own_b), (a, b) = found[:, [i, j]].sum(axis=1), np.delete(found, [i, j], axis=1).sum(axis=1)
        if own_a > 0 and a > max(_CONFIRMED * np.sqrt(b), _ALIKE * b * own_a / own_b):
            return True
    return False
