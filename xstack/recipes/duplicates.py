"""Which tracks from separate searches are one object."""

from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

LONGEST_GAP_H = 6.0  # between one search's last exposure and another's first, within one night
_SIGMAS, _MOST_FWHM = 4.0, 2.0  # The errors of a poor track are capped, or it would match anything.


class Sightings(NamedTuple):
    """Tracks in a space of two or three dimensions. Lengths share one unit, and times are hours."""

    search: NDArray  # which one found each
    position: NDArray
    velocity: NDArray
    position_err: NDArray
    velocity_err: NDArray
    fwhm: NDArray
    epoch: NDArray
    first: NDArray  # the times of the search's exposures
    last: NDArray
    snr: NDArray
    accepted: NDArray


def _nights(seen: Sightings) -> list[NDArray]:
    order = np.flatnonzero(np.isfinite(seen.position + seen.velocity).all(axis=1))
    order = order[np.argsort(seen.first[order], kind="stable")]
    gaps = seen.first[order][1:] - np.maximum.accumulate(seen.last[order])[:-1]
    return [night for night in np.split(order, np.flatnonzero(gaps > LONGEST_GAP_H) + 1) if len(night)]


def _pairs(seen: Sightings) -> tuple[NDArray, NDArray, NDArray]:
    """Tracks that agree in position and motion, and their misfit as a share of what is allowed."""
    half_span = (seen.last - seen.first) / 2
    blur = seen.fwhm / 2 + np.fmin(_SIGMAS * seen.position_err, _MOST_FWHM * seen.fwhm)
    drift = np.fmin(_SIGMAS * seen.velocity_err, _MOST_FWHM * seen.fwhm / half_span)
    slack = seen.fwhm / 2 / half_span + drift
    # Of any pair that agrees, the one with the larger reach finds the other.
    longest = min(np.ptp(seen.epoch), 4 * half_span.max() + LONGEST_GAP_H)
    reach = 2 * blur + (np.linalg.norm(seen.velocity, axis=1) + drift) * longest
    near = KDTree(seen.position).query_ball_point(seen.position, reach)
    a, b = np.repeat(np.arange(len(near)), list(map(len, near))), np.fromiter(chain.from_iterable(near), int)
    gap = np.maximum(seen.first[a] - seen.last[b], seen.first[b] - seen.last[a])
    possible = (seen.search[a] != seen.search[b]) & (gap <= LONGEST_GAP_H)
    a, b = a[possible], b[possible]
    half = (seen.epoch[b] - seen.epoch[a]) / 2
    apart = seen.position[a] - seen.position[b] + (seen.velocity[a] + seen.velocity[b]) * half[:, None]
    misfit = np.maximum(
        np.linalg.norm(apart, axis=1) / (blur[a] + blur[b] + (drift[a] + drift[b]) * np.abs(half)),
        np.linalg.norm(seen.velocity[a] - seen.velocity[b], axis=1) / (slack[a] + slack[b]),
    )
    return a[misfit <= 1], b[misfit <= 1], misfit[misfit <= 1]


def leaders(seen: Sightings) -> NDArray:
    """For each track, the index of the one that stands for its object: accepted if any is, then the strongest.

    An object takes at most one track from each search. A track at a position of NaN stands alone.
    """
    leader, rank = np.arange(len(seen.snr)), np.argsort(np.lexsort((-seen.snr, ~seen.accepted)))
    taken = set()
    for night in _nights(seen):
        a, b, misfit = _pairs(Sightings(*(values[night] for values in seen)))
        a, b = night[a], night[b]
        better, worse = np.where(rank[a] < rank[b], [a, b], [b, a])
        order = np.lexsort((misfit, rank[better]))
        for one, other in zip(better[order].tolist(), worse[order].tolist(), strict=True):
            if leader[one] == one and leader[other] == other and (one, seen.search[other]) not in taken:
                leader[other] = one
                taken.add((one, seen.search[other]))
    return leader
