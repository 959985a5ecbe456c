"""Name a search's candidates, and list the known objects that it should have found."""

from typing import Any

import astropy.units as u
import numpy as np
from astropy.table import QTable
from numpy.typing import NDArray

from xstack.candidates.table import COLUMNS as SEARCH_COLUMNS
from xstack.candidates.table import described
from xstack.dynamics.nbody import integrate
from xstack.dynamics.observers import tdb
from xstack.dynamics.orbits import KnownOrbits
from xstack.jobs import Job
from xstack.known.catalogue import Catalogue
from xstack.known.crossing import KnownSpace
from xstack.known.table import COLUMNS, Known, known_in
from xstack.likelihood.window import NoiseModel
from xstack.motion.orbit_space import OrbitSpace
from xstack.motion.paths import positions
from xstack.motion.space import Space

_SLACK_FWHM, _ASTRAY_FWHM = 0.5, 1.0  # for the candidate's own errors: beyond the radius, and rms about its offset
LABELS: dict[str, Any] = {
    "known": (None, "the ObjID of the known object on this path; empty if there is none"),
    "known_east": (u.arcsec, "the track's mean offset from that object's ephemeris"),
    "known_north": (u.arcsec, "likewise"),
}
_PREDICTED = ("ra", "dec", "rate_ra", "rate_dec")
KNOWN_COLUMNS: dict[str, Any] = {
    "ObjID": COLUMNS["ObjID"],
    "mjd_utc": (None, "the time of an exposure that holds it, for which the ephemeris is given"),
    **{name: (SEARCH_COLUMNS[name][0], "predicted") for name in ("x", "y", *_PREDICTED)},
    **COLUMNS,
    **{name: SEARCH_COLUMNS[name] for name in ("snr", "flux", "mag", "n_exposures", "flags")},
    "in_range": (None, "true where its motion is inside the range that was searched"),
    "candidate": (None, "the id of the candidate that matches; 0 if none does"),
    "missed": (None, "true where it is in range, should pass the search's threshold, and is no accepted candidate"),
}


def _matches(known: Known, model: NoiseModel, tracks: NDArray) -> list[tuple[int, int, NDArray]]:
    """(object, track, offset in arcsec), each at most once: unflagged tracks first, and then the nearest."""
    stack, pairs = model.stack, []
    places, weights = positions(tracks["state"], stack), tracks["pairs"][:, 1] * tracks["used"]
    weights = weights / (weights.sum(axis=1, keepdims=True) + 1e-300)
    for k, path in enumerate(known.paths):
        space, scale = KnownSpace.of(known.paths[k : k + 1]), abs(np.linalg.det(path["jacobian"])) ** 0.5
        apart = places - positions(space.with_bends(path["line"][None]), model.along(space.bends).stack)
        mean = np.einsum("ti,tia->ta", weights, apart)
        astray = np.sqrt(np.einsum("ti,tia->t", weights, (apart - mean[:, None]) ** 2))
        away, most = np.hypot(*mean.T), known.tracks["radius"][k] / scale + _SLACK_FWHM * stack.fwhm
        for row in np.flatnonzero((away < most) & (astray < _ASTRAY_FWHM * stack.fwhm) & weights.any(axis=1)).tolist():
            rank = tracks["flags"][row] != 0, np.hypot(away[row], 2 * astray[row])
            pairs.append((rank, k, row, path["jacobian"] @ mean[row]))
    matches, objects, rows = [], set(), set()
    for _, k, row, offset in sorted(pairs, key=lambda pair: pair[0]):
        if k not in objects and row not in rows:
            matches.append((k, row, offset))
            objects.add(k)
            rows.add(row)
    return matches


def _in_range(known: Known, orbits: KnownOrbits, space: Space, mjd_utc: float) -> NDArray:
    if not len(known.paths):
        return np.zeros(0, bool)
    if not isinstance(space, OrbitSpace):
        return ~space.outside(known.tracks)
    orbits = orbits[known.paths["orbit"]]
    states = integrate(orbits.states, orbits.epoch_tdb, tdb([mjd_utc]))[:, 0]
    return space.motion.allows(states) & (known.paths["delta"] >= space.motion.nearest.value)


def label(table: QTable, tracks: NDArray, model: NoiseModel, space: Space, job: Job, catalogue: Catalogue) -> QTable:
    """Add `LABELS` to a search's table, and return the table of its known objects."""
    known, threshold = known_in(job, catalogue, model), table.meta["threshold"]
    own, paths = known.table, known.paths
    names, offsets, matched = [""] * len(table), np.full((len(table), 2), np.nan), np.zeros(len(own), int)
    for k, row, offset in _matches(known, model, tracks):
        names[row], offsets[row], matched[k] = own["ObjID"][k], offset, table["id"][row]
    table.update(described(dict(zip(LABELS, (np.array(names, str), *offsets.T), strict=True)), LABELS))
    in_range = _in_range(known, catalogue.orbits, space, job.stack.epoch_mjd_utc)
    enough = own["n_exposures"] >= job.stack.least_exposures
    due = (enough & (own["expected_snr"] >= threshold)) | (own["accepted"] & (own["snr"] >= threshold))
    values = {
        **{name: own[name].value for name in own.colnames},
        **{name: paths[name] for name in _PREDICTED},
        **dict(zip("xy", (paths["xy"] + job.stack.origin).T, strict=True)),
        **{"in_range": in_range, "candidate": matched},
        "missed": np.asarray(in_range & due & ~np.isin(matched, table["id"][table["accepted"]])),
    }
    listed = described(values, KNOWN_COLUMNS)
    table.meta["known"] = {**catalogue.about, "in_field": len(own), "missed": int(values["missed"].sum())}
    listed.meta.update(xstack_known=table.meta["known"], threshold=threshold)
    return listed
