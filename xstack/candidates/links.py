"""Orbits that rest on two nights, either of which could belong with another source instead."""

import numpy as np
from numpy.typing import NDArray

from xstack.candidates.follow import Night
from xstack.motion.metric import nights_of
from xstack.motion.paths import positions

_MOST_OF_IT, _SIGMAS, _SEEN = 0.95, 3.5, 4.0  # of the information; of the velocity within a night; S/N in one


def ambiguous(tracks: NDArray, night: Night) -> NDArray:
    """Which tracks have a rival as near, in one of their two nights, as their motion within a night can tell."""
    labels, doubted = nights_of(night.hours), np.zeros(len(tracks), bool)
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    if len(starts) < 2:
        return doubted
    (a, b), own = tracks["curve"].transpose(1, 0, 2), night.hours - night.hours[starts][labels]
    a, b, first, second = (np.add.reduceat(each, starts, axis=1) for each in (a, b + 1e-30, b * own, b * own**2))
    snr, places = a / np.sqrt(b), positions(tracks["state"], night)[:, starts]
    for k, pair in enumerate(np.argsort(b)[:, -2:]):
        if b[k, pair].sum() < _MOST_OF_IT * b[k].sum():
            continue
        lever = (snr[k] ** 2 * np.maximum(second[k] / b[k] - (first[k] / b[k]) ** 2, 0))[pair].sum()
        reach = _SIGMAS * np.sqrt(2) * night.sigma / np.sqrt(lever + 1e-30) * np.ptp(night.hours[starts[pair]])
        apart = np.linalg.norm(places[:, pair] - places[k, pair], axis=2)
        doubted[k] = ((apart > 3 * night.sigma) & (apart < reach) & (snr[:, pair] > _SEEN)).any()
    return doubted
