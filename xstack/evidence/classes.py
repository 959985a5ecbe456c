"""The known classes of Solar System object, told apart by how they would move across one field.

The populations are rough and on the broad side. A name says that a motion is ordinary for that class. It is no orbit.
"""

import math
from typing import NamedTuple

import erfa
import numpy as np
from numpy.typing import ArrayLike, NDArray

from xstack.errors import InputError
from xstack.evidence.ecad import class_p

ALPHA = 0.05
UNEXPLAINED = "unexplained"

_SAMPLES, _DRAWS = 800, 4000
_RARE = 1e-3  # of a class's density in the ecliptic, below which it is taken to be absent
_SUN = 0.01720209895**2  # au³/day²
_TO_ECLIPTIC = erfa.ecm06(erfa.DJ00, 0.0)


class _Family(NamedTuple):
    """Orbits even in log a and in e, within limits on perihelion, with inclinations as sin i times a Gaussian."""

    share: float
    a_au: tuple[float, float]
    e: tuple[float, float]
    perihelion_au: tuple[float, float]
    i_deg: float
    i_spread_deg: float


# Commonest first. Small families get more than their true share, or the test would cut them off as their class's tail.
_CLASSES = {
    "main_belt": [
        _Family(0.55, (2.15, 3.3), (0.0, 0.3), (1.65, 9), 0, 8),
        _Family(0.25, (2.25, 3.3), (0.0, 0.35), (1.65, 9), 15, 10),
        _Family(0.15, (1.8, 2.0), (0.0, 0.15), (1.6, 9), 21, 4),  # Hungarias
        _Family(0.05, (3.9, 4.0), (0.05, 0.3), (1.65, 9), 0, 7),  # Hildas
    ],
    "trojan": [_Family(1, (5.1, 5.3), (0.0, 0.16), (4, 9), 0, 15)],
    "trans_neptunian": [
        _Family(0.3, (42, 47), (0.0, 0.12), (30, 50), 0, 2.5),
        _Family(0.5, (38, 48), (0.0, 0.32), (27, 50), 0, 14),
        _Family(0.2, (48, 90), (0.2, 0.7), (30, 42), 0, 16),
    ],
    "centaur": [_Family(1, (7, 30), (0.0, 0.7), (5.2, 30), 0, 17)],
    "near_earth": [
        _Family(0.7, (1.0, 2.8), (0.05, 0.8), (0.2, 1.3), 0, 16),
        _Family(0.3, (0.55, 1.2), (0.05, 0.6), (0.2, 1.3), 0, 16),
    ],
}


def class_rates(ra_deg: float, dec_deg: float, mjd_utc: float) -> dict[str, NDArray]:
    """For each class that can be in this direction, the geocentric rates (n, 2) of a seeded sample of its members.

    The rates are in arcsec/h, eastward (cos dec included) and northward.
    """
    if any(np.ndim(value) for value in (ra_deg, dec_deg, mjd_utc)):
        raise InputError("ra_deg, dec_deg and mjd_utc are not single numbers. Give the field's centre and one time.")
    if not np.isfinite([ra_deg, dec_deg, mjd_utc]).all() or abs(dec_deg) > 90:
        raise InputError(f"RA {ra_deg}, Dec {dec_deg} at MJD {mjd_utc} is no place and time. Give degrees and an MJD.")
    if not -94_000 < mjd_utc < 400_000:
        raise InputError(f"MJD {mjd_utc} is outside the years 1600 to 2950. From a Julian date, take 2400000.5.")
    ra, dec = np.radians([ra_deg, dec_deg])
    sight, east = erfa.s2c(ra, dec), np.array([-np.sin(ra), np.cos(ra), 0])
    sight, *axes = np.array([sight, east, np.cross(sight, east)]) @ _TO_ECLIPTIC.T
    # UTC stands in for TDB, and the bare ufuncs do not warn outside 1900 to 2100: both are far finer than the models.
    earth, jupiter = erfa.ufunc.epv00(erfa.DJM0, mjd_utc)[0], erfa.ufunc.plan94(erfa.DJM0, mjd_utc, 5)[0]
    here, pace, jupiter = (_TO_ECLIPTIC @ vector for vector in (earth["p"], earth["v"], jupiter["p"]))
    rng, rates = np.random.default_rng(0), {}
    for name, families in _CLASSES.items():
        drawn = [_draw(family, here, sight, rng) for family in families]
        distance, velocity, weight = (np.concatenate(each) for each in zip(*drawn, strict=True))
        if name == "trojan":
            weight *= _near_lagrange_points(here + distance[:, None] * sight, jupiter)
        possible = np.flatnonzero(weight > 0)
        if weight.sum() < _RARE * _DRAWS or len(possible) < _SAMPLES / 8:
            continue
        # Without replacement: a member with a twin would make its class look tighter than it is.
        turn = np.log(rng.exponential(size=len(possible))) - np.log(weight[possible])
        chosen = possible[np.argsort(turn)[: min(_SAMPLES, len(possible) // 2)]]
        rates[name] = (velocity[chosen] - pace) @ np.transpose(axes) / distance[chosen, None] * erfa.DR2AS / 24
    return rates


def classify(
    rates: ArrayLike, ra_deg: float, dec_deg: float, mjd_utc: float, rate_error: float
) -> tuple[NDArray, NDArray]:
    """For each row of `rates`, the commonest class that its motion fits, or "unexplained"; and its largest p-value.

    Rates are as from `class_rates`, and `rate_error` is their error on each axis. A NaN rate gives "" and NaN.

    >>> classify([[-33, 14], [-2.8, 1.2], [900, 0]], 180.0, 0.0, 60389.0, 0.1)[0].tolist()
    ['main_belt', 'trans_neptunian', 'unexplained']
    """
    rates = np.asarray(rates, float)
    if rates.size and (rates.ndim != 2 or rates.shape[1] != 2):
        raise InputError(f"rates has shape {rates.shape}. Give a row of (rate_ra, rate_dec) for each candidate.")
    if np.ndim(rate_error) or not 0 <= rate_error < np.inf:
        raise InputError(f"rate_error is {rate_error}. Give one number in arcsec/h, 0 or more.")
    rates, samples = rates.reshape(-1, 2), class_rates(ra_deg, dec_deg, mjd_utc)
    examples = np.concatenate(list(samples.values()))
    examples += np.random.default_rng(1).normal(0, rate_error, examples.shape)
    labels = np.repeat(np.arange(len(samples)), [len(sample) for sample in samples.values()])
    test = class_p(rates, examples, labels, alpha=ALPHA)
    names = np.where(test.unexplained, UNEXPLAINED, np.array(list(samples))[np.argmax(test.p > ALPHA, axis=1)])
    measured = np.isfinite(rates).all(axis=1)
    return np.where(measured, names, ""), np.where(measured, test.p.max(axis=1), np.nan)


def _draw(family: _Family, here: NDArray, sight: NDArray, rng: np.random.Generator) -> tuple[NDArray, ...]:
    """Members put on the line of sight: distance from Earth, heliocentric velocity, and how likely each is there."""
    size = round(_DRAWS * family.share)
    a = family.a_au[0] * (family.a_au[1] / family.a_au[0]) ** rng.random(size)
    low, high = (np.clip(1 - perihelion / a, *family.e) for perihelion in family.perihelion_au[::-1])
    e, anomaly = rng.uniform(low, high), rng.uniform(0, 2 * np.pi, size)
    # An object spends time at each eccentric anomaly in proportion to its distance, which is weighed in below.
    r = a * (1 - e * np.cos(anomaly))
    outward, around = np.sqrt(_SUN * a) * e * np.sin(anomaly) / r, np.sqrt(_SUN * a * (1 - e**2)) / r
    # The line of sight crosses a sphere inside Earth's orbit twice, or not at all.
    along = -here @ sight
    chord = r**2 - here @ here + along**2
    side = np.where(r**2 < here @ here, rng.choice([-1, 1], size), 1)
    distance = along + side * np.sqrt(np.maximum(chord, 0))
    seen = (chord > 0) & (distance > 0)
    distance, r, outward, around, stay = (each[seen] for each in (distance, r, outward, around, r / a))
    up = (here + distance[:, None] * sight) / r[:, None]
    cos_latitude = np.hypot(up[:, 0], up[:, 1])
    forward = np.cross([0, 0, 1], up) / cos_latitude[:, None]
    heading, weight = _headings(family, cos_latitude, rng)
    across = np.cos(heading)[:, None] * forward + np.sin(heading)[:, None] * np.cross(up, forward)
    return distance, outward[:, None] * up + around[:, None] * across, weight * stay


def _headings(family: _Family, cos_latitude: NDArray, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
    """Angles of travel from the local ecliptic east, and weights that average 1 in the ecliptic.

    Orbits through one point have a density in heading of f(i) / sin i, which is the family's Gaussian.
    """
    mean, spread = np.radians([family.i_deg, family.i_spread_deg])
    width = mean + spread
    heading = rng.normal(0, width, len(cos_latitude))
    inclination = np.arccos(np.clip(cos_latitude * np.cos(heading), -1, 1))
    weight = np.exp(((heading / width) ** 2 - ((inclination - mean) / spread) ** 2) / 2)
    return heading, weight * width / spread / (1 + math.erf(mean / spread / np.sqrt(2)))


def _near_lagrange_points(position: NDArray, jupiter: NDArray) -> NDArray:
    """Trojans swing about the points 60 degrees ahead of Jupiter and behind it."""
    apart = np.abs(np.angle((position[:, 0] + 1j * position[:, 1]) / (jupiter[0] + 1j * jupiter[1]), deg=True))
    return np.exp(-(((apart - 62) / 15) ** 2) / 2)
