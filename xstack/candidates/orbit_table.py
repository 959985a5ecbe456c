"""What an orbit search adds to the table: the distance, the orbit, and where to look next, each with its error."""

from itertools import combinations_with_replacement
from typing import Any

import astropy.units as u
import numpy as np
from astropy.table import QTable
from numpy.typing import NDArray

from xstack.candidates.table import described
from xstack.cube.stack import Stack
from xstack.dynamics.kepler import C_AU_DAY, elements, propagate, to_ecliptic
from xstack.dynamics.observers import heliocentric, tdb
from xstack.motion.orbit_space import OrbitSpace
from xstack.motion.sight import cartesian

_STATE = ("x", "y", "z", "xdot", "ydot", "zdot")
_PAIRS = list(combinations_with_replacement(range(6), 2))
_ELEMENTS = {
    "a": (u.au, "semimajor axis of that orbit; negative if it is unbound"),
    "e": (None, "its eccentricity"),
    "inc": (u.deg, "its inclination to the ecliptic"),
    "q": (u.au, "its perihelion distance"),
    "node": (u.deg, "the longitude of its ascending node"),
    "argPeri": (u.deg, "its argument of perihelion"),
    "ma": (u.deg, "its mean anomaly"),
}
ORBIT_COLUMNS: dict[str, Any] = {
    "distance": (u.au, "from the Sun: the median of the orbits that fit"),
    "delta": (u.au, "from the observer, likewise"),
    "distance_low": (u.au, "lower end of the distance's 95% interval"),
    "distance_high": (u.au, "upper end of that interval"),
    "delta_err": (u.au, "standard deviation of delta"),
    "predicted_mjd_utc": (None, "a later time, set by --predict"),
    "predicted_ra": (u.deg, "the geocentric right ascension then"),
    "predicted_dec": (u.deg, "and declination"),
    "predicted_err": (u.arcsec, "the radius about it that holds 95% of the orbits that fit"),
    "epoch_mjd_tdb": (None, "of the orbit"),
    **{
        f"orbit_{name}": (u.au / u.day ** (k // 3), "the mean orbit's heliocentric J2000 ecliptic state")
        for k, name in enumerate(_STATE)
    },
    **_ELEMENTS,
    **{
        f"{name}_err": (_ELEMENTS[name][0], f"rms of the orbits that fit, about that {name}")
        for name in ("e", "inc", "q")
    },
    **{f"cov_{i + 1}{j + 1}": (None, "covariance of the state, in au and days") for i, j in _PAIRS},
}


def _prediction(states: NDArray, weights: NDArray, days: float, earth: NDArray) -> dict[str, float]:
    """The first state is the mean orbit's."""
    later = propagate(states, days)
    apart = later[:, :3] - earth
    apart -= later[:, 3:] * np.linalg.norm(apart, axis=1, keepdims=True) / C_AU_DAY
    (x, y, z), *_ = toward = apart / np.linalg.norm(apart, axis=1, keepdims=True)
    miss = np.degrees(np.linalg.norm(toward[1:] - toward[0], axis=1)) * 3600
    return {
        "predicted_ra": np.degrees(np.arctan2(y, x)) % 360,
        "predicted_dec": np.degrees(np.arcsin(z)),
        "predicted_err": np.quantile(miss, 0.95, weights=weights, method="inverted_cdf"),
    }


def _row(space: OrbitSpace, track: np.void, days: float, earth: NDArray) -> dict[str, float]:
    orbits, weights, _ = space.posterior(track)
    orbits, weights = orbits[some := weights > 1e-4 * weights.max()], weights[some]
    # The path is linear in these values, so their mean fits the pixels. A mean of Cartesian states would not.
    orbits = np.concatenate([np.average(orbits, axis=0, weights=weights)[None], orbits])
    emitted, delta = cartesian(space.sight, orbits), 1 / orbits[:, 4]
    states = propagate(emitted, delta / C_AU_DAY)
    ecliptic, distance = to_ecliptic(states), np.linalg.norm(emitted[1:, :3], axis=1)
    found = {**elements(ecliptic), "delta": delta}

    def error(values: NDArray) -> float:
        return float(np.sqrt(np.average((values[1:] - values[0]) ** 2, weights=weights)))

    low, middle, high = np.quantile(distance, [0.025, 0.5, 0.975], weights=weights, method="inverted_cdf")
    covariance = np.cov(ecliptic[1:], rowvar=False, aweights=weights, ddof=0)
    return {
        **{"distance": middle, "distance_low": low, "distance_high": high},
        "delta": np.quantile(delta[1:], 0.5, weights=weights, method="inverted_cdf"),
        **{f"orbit_{name}": value for name, value in zip(_STATE, ecliptic[0], strict=True)},
        **{name: found[name][0] for name in _ELEMENTS},
        **{f"{name}_err": error(found[name]) for name in ("delta", "e", "inc", "q")},
        **{f"cov_{i + 1}{j + 1}": covariance[i, j] for i, j in _PAIRS},
        **_prediction(states, weights, days, earth),
    }


def orbit_columns(tracks: NDArray, stack: Stack, space: OrbitSpace, ahead_days: float) -> QTable:
    """NaN for a track that is too faint to fit."""
    later = np.array([round(stack.mjd_utc[-1] + ahead_days, 6)])
    (epoch,), earth = tdb([stack.epoch_mjd_utc]), heliocentric(later, np.zeros((1, 6)))[0, :3]
    rows = [_row(space, track, tdb(later)[0] - epoch, earth) if track["snr"] > 3 else {} for track in tracks]
    common = {"predicted_mjd_utc": later[0], "epoch_mjd_tdb": epoch}
    return described(
        {name: np.array([(row | common).get(name, np.nan) for row in rows], float) for name in ORBIT_COLUMNS},
        ORBIT_COLUMNS,
    )


def as_orbits(table: QTable) -> QTable:
    """The candidates' orbits, in Sorcha's CART format."""
    table = table[np.isfinite(table["distance"])]
    columns = {"ObjID": np.array(table["id"], str), "FORMAT": np.full(len(table), "CART")}
    columns |= {name: table[f"orbit_{name}"].value for name in _STATE}
    return QTable(columns | {"epochMJD_TDB": table["epoch_mjd_tdb"].value})
