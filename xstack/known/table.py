"""The table of the known objects in a field, with what the pixels say of each."""

from typing import Any, NamedTuple

import astropy.units as u
import numpy as np
from astropy.table import QTable
from numpy.typing import NDArray

from xstack.candidates.table import described, make_table
from xstack.jobs import Job
from xstack.known.catalogue import Catalogue
from xstack.known.crossing import crossing
from xstack.known.measure import Rules, measure
from xstack.likelihood.window import NoiseModel
from xstack.settings import DEFAULT_FALSE_ALARM

_LIMIT_SIGMAS = 3
COLUMNS: dict[str, Any] = {
    "ObjID": (None, "as in the orbits"),
    "distance": (u.au, "from the Sun"),
    "delta": (u.au, "from the observer"),
    "forced_flux": (None, "counts exactly on the ephemeris; signed"),
    "forced_flux_err": (None, "its error"),
    "forced_snr": (None, "their ratio, which is standard normal on blank sky"),
    "offset_east": (u.arcsec, "of the best stack within the radius, from the ephemeris"),
    "offset_north": (u.arcsec, "likewise"),
    "offset_east_err": (u.arcsec, "its error from the pixel noise; NaN under S/N 3"),
    "offset_north_err": (u.arcsec, "likewise"),
    "radius": (u.arcsec, "searched about the ephemeris"),
    "chance": (None, "that Gaussian noise gives this S/N within the radius, for one object"),
    "threshold": (None, "the S/N for a detection, allowing for the radius and the number of objects"),
    "detected": (None, "true where the S/N passes that"),
    "flux_limit": (None, "3-sigma upper limit for a source anywhere within the radius; NaN if detected"),
    "mag_limit": (None, "the same as a magnitude"),
    "predicted_mag": (None, "by the H, G law, in the band of H; NaN with no H"),
    "expected_snr": (None, "of that magnitude; NaN with no zero point"),
    "model_error": (u.arcsec, "an estimate of the error that would remain with an exact orbit"),
}


class Known(NamedTuple):
    """A row of each for every object, strongest first."""

    table: QTable
    paths: NDArray
    tracks: NDArray


def _columns(paths: NDArray, tracks: NDArray, zero_point: float) -> dict[str, NDArray]:
    jacobian, detected = paths["jacobian"], tracks["snr"] >= tracks["threshold"]
    east, north = np.einsum("nab,nb->an", jacobian, tracks["offset"])
    errors = np.sqrt(np.abs(np.einsum("nab,nbc,nac->an", jacobian, tracks["covariance"], jacobian)))
    limit = np.where(detected, np.nan, np.maximum(tracks["flux"], 0) + _LIMIT_SIGMAS * tracks["flux_err"])
    return {
        **{name: each[name] for each in (paths, tracks) for name in each.dtype.names or () if name in COLUMNS},
        **{"offset_east": east, "offset_north": north, "offset_east_err": errors[0], "offset_north_err": errors[1]},
        **{"detected": detected, "flux_limit": limit, "mag_limit": zero_point - 2.5 * np.log10(limit)},
        "predicted_mag": paths["mag"],
        "expected_snr": 10 ** (0.4 * (zero_point - paths["mag"])) / tracks["forced_flux_err"],
    }


def known_in(job: Job, catalogue: Catalogue, model: NoiseModel, threshold: float | None = None) -> Known:
    """Stack along every orbit that crosses the data. The table has a search's columns, and `COLUMNS`."""
    stack, runner = job.stack, job.runner
    paths = crossing(catalogue.orbits, stack, job.wcs, runner)
    each = -np.expm1(np.log1p(-(job.asked.detection.false_alarm or DEFAULT_FALSE_ALARM)) / max(len(paths), 1))
    rules = Rules(catalogue.radius, each, threshold, min(runner.sizes.memory_bytes / 20, 1e7))
    tracks = measure(model, paths, rules, runner)
    order = (held := np.flatnonzero(tracks["n"]))[np.argsort(-tracks["snr"][held], kind="stable")]
    paths, tracks, shown = paths[order], tracks[order], tracks[order]
    shown["state"][:, :2] = paths["xy"] + tracks["offset"]  # At the stack's epoch an object may be far off the field.
    table = make_table(shown, stack, job.wcs, job.zero_point, {})
    table["mjd_utc"][:] = stack.mjd_utc[paths["middle"]]
    values = _columns(paths, tracks, np.nan if job.zero_point is None else job.zero_point)
    table.update(described({**values, "ObjID": np.array(catalogue.orbits.ids[paths["orbit"]].tolist(), str)}, COLUMNS))
    return Known(table, paths, tracks)
