"""Tell whether a header's longitude is east or west. Observatories differ, and even its comment may be wrong."""

from collections import defaultdict

import erfa
import numpy as np
from numpy.typing import NDArray

from xstack.cube.frame import Frame
from xstack.cube.observer_cards import on_ground
from xstack.dynamics.observers import earth_fixed_offsets, heliocentric
from xstack.dynamics.planets import FIRST_MJD, LAST_MJD

_SAME_PLACE_DEG = 0.05


def _misfits(frames: list[Frame], east: float, north: float) -> NDArray:
    """For each of four tests, the share of the exposures that it applies to which fail it at this place."""
    columns = [
        (f.mjd_utc, f.exposure_s or 0, f.ra, f.dec, f.observer["sidereal_h"], f.observer["cos_zenith"]) for f in frames
    ]
    mjd, length, ra, dec, sidereal_h, cos_zenith = np.array(columns, float).T
    zenith = earth_fixed_offsets(erfa.s2c(*np.radians([east, north])), mjd)[:, :3]
    height = (zenith * erfa.ufunc.s2c(np.radians(ra), np.radians(dec))).sum(axis=1)
    sidereal = erfa.gmst82(erfa.DJM0, mjd) + np.radians(east - 15 * sidereal_h)
    turn = np.pi * length / erfa.DAYSEC  # Cards may be for the start or the end.
    excess = np.array(
        [
            -(zenith * heliocentric(mjd, np.zeros(6))[:, :3]).sum(axis=1),  # the Sun is up
            -height,
            np.abs(height - cos_zenith) - 0.02 - turn,
            np.abs(np.angle(np.exp(1j * sidereal))) - 0.005 - turn,
        ]
    )
    return (excess > 0).sum(axis=1) / np.maximum(np.isfinite(excess).sum(axis=1), 1)


def _east(frames: list[Frame], longitude: float, latitude: float) -> float | None:
    """None if no test tells the two signs apart, or the tests disagree."""
    if abs((longitude + 90) % 180 - 90) < _SAME_PLACE_DEG:
        return longitude
    if not (timed := [frame for frame in frames if FIRST_MJD < (frame.mjd_utc or 0) < LAST_MJD]):
        return None
    with np.errstate(invalid="ignore"):
        east, west = (_misfits(timed, sign * longitude, latitude) for sign in (1, -1))
    votes = set(np.sign(west - east)[np.minimum(east, west) < 0.1].tolist()) - {0}
    return votes.pop() * longitude if len(votes) == 1 else None


def settle_longitudes(frames: list[Frame]) -> None:
    """All the exposures from one place are judged together, as one alone may fit either sign."""
    places: dict[tuple[float, ...], list[Frame]] = defaultdict(list)
    for frame in frames:
        if "unsigned" in frame.observer:
            places[tuple(np.round(frame.observer["unsigned"][:2], 2).tolist())].append(frame)
    for group in places.values():
        source, (longitude, latitude, height) = (group[0].observer[key] for key in ("source", "unsigned"))
        if (east := _east(group, longitude, latitude)) is None:
            settled = {"problem": f"the header does not show whether its longitude, {longitude:g}, is east or west"}
        else:
            settled = on_ground(source, f"{east % 360},{latitude},{height}")
        for frame in group:
            frame.observer = settled
