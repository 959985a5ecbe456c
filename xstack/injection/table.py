"""The table of fakes: what each was, and what became of it."""

import astropy.units as u
import numpy as np
from astropy.table import QTable
from numpy.typing import NDArray

from xstack.candidates.table import COLUMNS as CANDIDATES
from xstack.candidates.table import described, track_columns
from xstack.injection.populations import Population
from xstack.injection.proposal import snr_per_count
from xstack.likelihood.window import NoiseModel

_TRACK = ("mjd_utc", "x", "y", "vx", "vy", "ra", "dec", "rate_ra", "rate_dec", "mag", "flux")
_FOUND = ("x", "y", "vx", "vy", "snr", "flux", "flux_err")
COLUMNS = {
    "id": (None, "the fake's number from 1, or its name in the table of planted fakes"),
    **{name: CANDIDATES[name] for name in _TRACK},
    "rate": (None, "speed, in the unit of the search"),
    "angle": (u.deg, "position angle of the motion"),
    "recovered": (None, "true where an accepted track matches the fake at both ends"),
    "lost_at": (None, "the stage that lost it; empty if it was recovered"),
    "ideal_snr": (None, "S/N of this flux if untrailed, on blank sky, in every exposure"),
    "coverage": (None, "share of that information in the exposures whose field holds the fake"),
    "counted": (None, "false for a planted fake beyond the field or the ranges that were asked for"),
    "pass": (None, "the search that held the fake, from 0"),
    "amplitude": (u.mag, "of the light curve, peak to peak"),
    "period": (u.hour, "of the light curve"),
    "phase": (None, "of the light curve at the epoch, in turns; it is faintest at 0.25"),
    **{f"found_{name}": (CANDIDATES[name][0], f"`{name}` of the matching track; NaN with none") for name in _FOUND},
}
ORBIT_COLUMNS = {
    "distance": (u.au, "from the Sun, at the epoch"),
    "delta": (u.au, "from the Earth's centre, likewise"),
    "inclination": (u.deg, "of the orbit, to the ecliptic"),
}


def make_table(
    fakes: NDArray, fates: NDArray, model: NoiseModel, population: Population, zero_point: float | None
) -> QTable:
    stack, sector = model.stack, population.sector
    values = track_columns(fakes, stack, sector.wcs, zero_point)
    matrices = sector.matrices(population.places(fakes["state"]) + stack.origin)
    east, north = np.einsum("nab,nb->an", matrices, fakes["state"][:, 2:4])
    found, orbit = track_columns(fates, stack, "", None), population.columns(fakes["state"])
    values |= {
        "id": np.arange(1, len(fakes) + 1),
        "rate": np.hypot(east, north) * (u.arcsec if sector.in_arcsec else u.pix) / u.hour,
        "angle": np.degrees(np.arctan2(east, north)) % 360,
        "recovered": fates["lost_at"] == "",
        "ideal_snr": fakes["flux"] * snr_per_count(model),
        "counted": np.ones(len(fakes), bool),
        **{name: fates[name] for name in ("lost_at", "coverage")},
        **{name: fakes[name] for name in ("pass", "amplitude", "period", "phase")},
        **{f"found_{name}": found[name] if name in found else fates[name] for name in _FOUND},
    }
    return described(values | orbit, COLUMNS | {name: ORBIT_COLUMNS[name] for name in orbit})
