"""How many false tracks Gaussian noise gives, and the threshold that holds them to a stated rate.

The refined S/N is a smooth Gaussian field over (x, y, vx, vy). The expected number of its local maxima above
a high level u is `V (u³ - 3u) exp(-u² / 2) / (2 pi)^(5/2)`, where V is the volume in the field's own metric.
No lattice enters.
"""

from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import erfcx
from scipy.stats import qmc

from xstack.cube.stack import Stack
from xstack.motion.metric import Metric
from xstack.motion.space import Space

LEAST_SNR = 3.0  # The formula is for high levels.
_SAMPLES, _MOST_PARTS, _USUAL_LEVEL = 4096, 16, 7.5


def metric_volume(stack: Stack, metric: Metric, space: Space) -> float:
    """The volume of the tracks that could be accepted, those that enter or leave included.

    A further dimension of length L, in the metric, gives `1 + L u / sqrt(2 pi)` times as many peaks at a level u.
    Parts that adjoin share a face, so for orbits this is somewhat high.
    """
    parts = np.unique(np.linspace(0, len(space.parts) - 1, _MOST_PARTS).round().astype(int))
    more = (1 + np.sqrt(2) * space.misses[parts] / metric.sigma * _USUAL_LEVEL / np.sqrt(2 * np.pi)).prod(axis=1)
    return float(np.mean(more * [_line_volume(stack, metric, space, part) for part in parts]) * len(space.parts))


def _line_volume(stack: Stack, metric: Metric, space: Space, part: int) -> float:
    unit = qmc.Halton(5, scramble=False).random(_SAMPLES + 1)[1:]
    velocity, area = space.parts[part].sample(unit[:, :2], metric.margin)
    usual = space.states(part, stack.middle, np.median(velocity, axis=0)[None])[0]
    footprints = stack.footprints - np.repeat(space.bends[:, 0] @ usual[4:], 2, axis=1)[:, ::-1]
    # Each track is drawn through a point of one exposure, so it is drawn once for each that it crosses.
    through = (unit[:, 2] * len(stack)).astype(int)
    low, high = footprints[:, [2, 0]], footprints[:, [3, 1]]
    size = (high - low)[through]
    start = low[through] + unit[:, 3:] * size - velocity * stack.hours[through, None]
    sums = np.zeros((4, _SAMPLES))
    for hour, share, lower, upper in zip(stack.hours, stack.share, low, high, strict=True):
        x, y = (start + velocity * hour).T
        inside = (x >= lower[0]) & (x < upper[0]) & (y >= lower[1]) & (y < upper[1])
        sums += np.array([1, share, share * hour, share * hour**2])[:, None] * inside
    count, information = np.maximum(sums[0], 1), sums[1] + 1e-30
    time_variance = np.maximum(sums[3] / information - (sums[2] / information) ** 2, 0)
    density = time_variance / (2 * metric.sigma**2) ** 2 / metric.kept_at(np.hypot(*velocity.T))
    density /= np.hypot(1, np.hypot(*velocity.T) * metric.exposure_h / metric.sigma / np.sqrt(12))  # along a trail
    weight = area * size.prod(axis=1) * len(stack) / count
    return float(np.mean(weight * density * (count >= stack.least_exposures)))


def log_false_tracks(volume: float, snr: Any) -> Any:
    """Of the number expected above `snr`. However small the search, one fixed track is a trial."""
    return np.log(volume * (snr**3 - 3 * snr) / (2 * np.pi) ** 2.5 + erfcx(snr / np.sqrt(2)) / 2) - snr**2 / 2


def false_tracks(volume: float, snr: float) -> float:
    return float(np.exp(log_false_tracks(volume, snr)))


def level_for(volume: float, expected: float) -> float:
    """The S/N above which noise alone gives that many tracks."""
    if false_tracks(volume, LEAST_SNR) < expected:
        return LEAST_SNR
    return float(brentq(lambda snr: log_false_tracks(volume, snr) - np.log(expected), LEAST_SNR, 30))


def threshold_for(volume: float, false_alarm: float) -> float:
    """The S/N that noise alone passes, anywhere in the search, with chance `false_alarm`."""
    return level_for(volume, -np.log1p(-false_alarm))
