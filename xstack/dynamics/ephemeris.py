"""`xstack ephemeris`: a table of where known objects appear."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from astropy.table import QTable, Table
from numpy.typing import NDArray

from xstack.candidates.table import as_ecsv, described
from xstack.dynamics.kepler import elements, to_ecliptic
from xstack.dynamics.orbits import KnownOrbits, read_orbits
from xstack.dynamics.sky import observe
from xstack.dynamics.visits import read_visits
from xstack.errors import InputError
from xstack.paths import Location, Name, is_file, is_local, locate, write_whole
from xstack.version import __version__

MAX_ROWS, _PIECE_ROWS = 2_000_000, 20_000
_DOUBTFUL_ARCSEC, _JUPITER_AU = 0.5, 5.2
COLUMNS = {
    "ObjID": (None, "as in the orbits"),
    "mjd_utc": (None, "when the light reaches the observer"),
    "ra": ("deg", "astrometric ICRF: with light time, without aberration"),
    "dec": ("deg", "astrometric ICRF"),
    "rate_ra": ("arcsec/h", "includes cos(dec)"),
    "rate_dec": ("arcsec/h", "northward"),
    "distance": ("AU", "from the Sun"),
    "delta": ("AU", "from the observer"),
    "phase": ("deg", "the angle at the object between the Sun and the observer"),
    "mag": ("mag", "by the H, G law, in the band of H; NaN with no H"),
    "model_error": ("arcsec", "an estimate of the error that would remain with an exact orbit"),
}


def _require_writable(output: Location, overwrite: bool) -> None:
    if output.suffix.lower() != ".ecsv" or (is_local(output) and output.is_dir()):
        raise InputError(f"{output}: name a file that ends in .ecsv.")
    if is_file(output) and not overwrite:
        raise InputError(f"{output} exists. Give --overwrite to replace it.")


def _in_pieces(table: QTable) -> bytes:
    """astropy's writer holds 2 kB for each row that it is given."""
    heading = as_ecsv(table[:0])
    pieces = (as_ecsv(table[first : first + _PIECE_ROWS]) for first in range(0, len(table), _PIECE_ROWS))
    return b"".join([heading, *(piece.removeprefix(heading) for piece in pieces)])


def _is_cometary(orbits: KnownOrbits) -> NDArray:
    """A Tisserand parameter under 3, and near enough to the Sun for ice to boil."""
    orbit = elements(to_ecliptic(orbits.states))
    twist = np.cos(np.radians(orbit["inc"])) * np.sqrt(orbit["q"] * (1 + orbit["e"]) / _JUPITER_AU)
    return (_JUPITER_AU / orbit["a"] + 2 * twist < 3) & (orbit["q"] < 3)


def _notes(orbits: KnownOrbits, mjd_utc: NDArray, found: dict[str, NDArray]) -> Iterator[str]:
    stale = np.maximum(mjd_utc.max() - orbits.epoch_tdb, orbits.epoch_tdb - mjd_utc.min()) > 3
    for concerned, note in (
        (np.isnan(found["ra"]).any(1), "the path hits the Sun, a planet or the Moon. Positions beyond that are NaN."),
        (
            (found["model_error"] > _DOUBTFUL_ARCSEC).any(1),
            f"positions may be over {_DOUBTFUL_ARCSEC} arcsec off, being far from the epoch or near a close approach. "
            "See the column model_error. An orbit with a nearer epoch may do better.",
        ),
        (
            stale & _is_cometary(orbits),
            "the orbit is like a comet's. Outgassing is not modelled, and can add arcseconds.",
        ),
    ):
        if len(ids := orbits.ids[concerned]):
            yield f"{', '.join(ids[:3])}{f' and {len(ids) - 3:,} more' * (len(ids) > 3)}: {note}"


def ephemeris(
    orbits: Name | Table | KnownOrbits,
    times: Any,
    *,
    site: str | None = None,
    output: Name | None = None,
    overwrite: bool = False,
) -> QTable:
    """A row for each orbit at each time, in the order given. What is in doubt is logged, and in `meta["notes"]`.

    `times` is a file, a table, a `Time`, or MJDs in UTC. `site` is an MPC code or "LON,LAT[,HEIGHT_M]".
    """
    if output is not None:
        _require_writable(locate(output), overwrite)
    mjd_utc, offsets = read_visits(times, site)
    known = read_orbits(orbits)
    if len(known) * len(mjd_utc) > MAX_ROWS:
        raise InputError(
            f"{len(known):,} orbits at {len(mjd_utc):,} times make more than {MAX_ROWS:,} rows. Split one or the other."
        )
    found = observe(known, mjd_utc, offsets, errors=True)
    values = {name: value.ravel() for name, value in found.items()}
    values |= {"ObjID": np.repeat(known.ids.tolist(), len(mjd_utc)), "mjd_utc": np.tile(mjd_utc, len(known))}
    table = described(values, COLUMNS)
    table.meta = {"xstack": __version__, "planets": "DE421", "site": site, "notes": list(_notes(known, mjd_utc, found))}
    for note in table.meta["notes"]:
        logging.getLogger(__name__).warning(note)
    if output is not None:
        write_whole(locate(output), _in_pieces(table))
    return table
