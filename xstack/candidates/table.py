"""The table of candidates: its columns, declared once, and its files."""

import io
import tempfile
from pathlib import Path
from typing import Any

import astropy.units as u
import numpy as np
from astropy.table import QTable
from numpy.typing import NDArray

from xstack.candidates.vet import names
from xstack.cube.astrometry import Sky
from xstack.cube.stack import Stack
from xstack.paths import Location, remove, write_whole

RESULT = "candidates.ecsv"
_SPEED, _RATE = u.pix / u.hour, u.arcsec / u.hour
COLUMNS = {
    "id": (None, "rank in this run, from 1"),
    "mjd_utc": (None, "the epoch at which the position holds"),
    "x": (u.pix, "column in the reference exposure, from 0"),
    "y": (u.pix, "row in the reference exposure, from 0"),
    "vx": (_SPEED, "velocity along x"),
    "vy": (_SPEED, "velocity along y"),
    "ra": (u.deg, "ICRS right ascension; NaN with no WCS"),
    "dec": (u.deg, "ICRS declination; NaN with no WCS"),
    "rate_ra": (_RATE, "rate toward the east, including cos(dec)"),
    "rate_dec": (_RATE, "rate toward the north"),
    "snr": (None, "S/N after refinement, without outlying exposures"),
    "flux": (None, "total counts, on the reference exposure's scale"),
    "flux_err": (None, "error of the flux from the pixel noise"),
    "mag": (None, "magnitude; NaN with no zero point"),
    "n_exposures": (None, "exposures that contribute"),
    "flags": (None, "why the track is doubted, as names joined by a vertical bar; empty if it is not"),
    "accepted": (None, "true where it passes the threshold and the vetting"),
    "level": (None, "evidence level; 0 is a statistical detection"),
    "x_err": (u.pix, "error of x"),
    "y_err": (u.pix, "error of y"),
    "vx_err": (_SPEED, "error of vx"),
    "vy_err": (_SPEED, "error of vy"),
}


def track_columns(tracks: NDArray, stack: Stack, wcs: str, zero_point: float | None) -> dict[str, NDArray]:
    """The columns that follow from the `state` and `flux` of tracks."""
    xy, velocity = tracks["state"][:, :2] + stack.origin, tracks["state"][:, 2:]
    on_sky = np.full((4, len(tracks)), np.nan)
    if wcs and len(tracks):
        sky = Sky(wcs)
        where = sky.to_sky(xy)
        on_sky[:] = where.ra.deg, where.dec.deg, *np.einsum("nab,nb->an", sky.jacobian(xy), velocity)
    flux = np.where(tracks["flux"] > 0, tracks["flux"], np.nan)
    return {
        "mjd_utc": np.full(len(tracks), stack.epoch_mjd_utc),
        **dict(zip(("x", "y", "vx", "vy"), (*xy.T, *velocity.T), strict=True)),
        **dict(zip(("ra", "dec", "rate_ra", "rate_dec"), on_sky, strict=True)),
        "flux": tracks["flux"],
        "mag": (np.nan if zero_point is None else zero_point) - 2.5 * np.log10(flux),
    }


def make_table(tracks: NDArray, stack: Stack, wcs: str, zero_point: float | None) -> QTable:
    """Refined tracks as a table, strongest first."""
    tracks = tracks[np.argsort(-tracks["snr"], kind="stable")]
    values = {
        "id": np.arange(1, len(tracks) + 1),
        **track_columns(tracks, stack, wcs, zero_point),
        **{name: tracks[name] for name in ("snr", "flux_err")},
        "n_exposures": tracks["n"],
        "flags": np.array([names(flags) for flags in tracks["flags"]], "U"),
        "accepted": tracks["flags"] == 0,
        "level": np.zeros(len(tracks), int),
        **dict(zip(("x_err", "y_err", "vx_err", "vy_err"), tracks["error"].T, strict=True)),
    }
    return described(values, COLUMNS)


def described(values: dict[str, Any], columns: dict[str, Any]) -> QTable:
    """A table with the order, units and meanings that `columns` declares."""
    return QTable(
        {name: values[name] for name in columns},
        units={name: unit for name, (unit, _) in columns.items() if unit is not None},
        descriptions={name: meaning for name, (_, meaning) in columns.items()},
    )


def as_ecsv(table: QTable) -> bytes:
    table.write(text := io.StringIO(), format="ascii.ecsv")
    return text.getvalue().encode(errors="backslashreplace")


def write_table(table: QTable, folder: Location, drafts: Location) -> None:
    """Nothing in `folder` changes until both files are whole. `candidates.ecsv` comes last, and marks the end."""
    write_whole(drafts / RESULT, as_ecsv(table))
    with tempfile.TemporaryDirectory() as local:  # astropy writes Parquet only to a path.
        table.write(parquet := Path(local, "candidates.parquet"))
        write_whole(drafts / parquet.name, parquet.read_bytes())
    remove(folder / RESULT)
    for name in (parquet.name, RESULT):
        folder.fs.mv((drafts / name).path, (folder / name).path)


def read_table(folder: Location) -> QTable:
    return QTable.read((folder / RESULT).read_text(encoding="utf-8").split("\n"), format="ascii.ecsv")
