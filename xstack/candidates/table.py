"""The table of candidates: its columns, declared once, and its files."""

import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import astropy.units as u
import numpy as np
from astropy.table import QTable
from numpy.typing import NDArray

from xstack.candidates.vet import names
from xstack.cube.astrometry import Sky
from xstack.cube.stack import Stack
from xstack.motion.paths import basis
from xstack.paths import Location, remove, write_whole

RESULT, PARQUET, RESULT_FORMAT = "candidates.ecsv", "candidates.parquet", 2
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
    "level": (None, "0, or 1 if unusual in one third of the exposures, or 2 if in two, at the false discovery rate"),
    "x_err": (u.pix, "error of x"),
    "y_err": (u.pix, "error of y"),
    "vx_err": (_SPEED, "error of vx"),
    "vy_err": (_SPEED, "error of vy"),
    "false_tracks": (None, "false tracks in a search at this S/N or above; NaN with no nulls, or if the vetting fails"),
    "false_tracks_low": (None, "lower end of its 95% interval"),
    "false_tracks_high": (None, "upper end of that interval"),
    "extrapolated": (None, "true where no null track is as high, so that false_tracks rests on a fitted tail"),
    "p_l1": (None, "p-value for being unusual in one third; NaN likewise"),
    "p_l2": (None, "p-value for being unusual in two thirds"),
    "q_l2": (None, "the lowest false discovery rate at which it reaches level 2"),
    "motion_class": (None, "the known class that moves like this, or unexplained; empty with no WCS"),
    "p_class": (None, "the largest p-value of any known class"),
}
# What the columns that format 1 lacks hold when nothing is known.
UNKNOWN: dict[str, Any] = {
    **dict.fromkeys(
        ("false_tracks", "false_tracks_low", "false_tracks_high", "p_l1", "p_l2", "q_l2", "p_class"), np.nan
    ),
    **{"level": 0, "extrapolated": False, "motion_class": ""},
}
_SHOWN = {
    ".6f": "mjd_utc ra dec predicted_mjd_utc predicted_ra predicted_dec epoch_mjd_tdb",
    ".1f": "snr",
    ".5g": "flux",
    ".2f": "x y vx vy rate_ra rate_dec mag",
}
_FORMATS = {name: spec for spec, names in _SHOWN.items() for name in names.split()}


def track_columns(tracks: NDArray, stack: Stack, wcs: str, zero_point: float | None) -> dict[str, NDArray]:
    """The columns that follow from the `state` and `flux` of tracks."""
    epoch, xy, velocity = stack.epoch_mjd_utc, tracks["state"][:, :2], tracks["state"][:, 2:4]
    if tracks["state"].shape[1] > 4:  # The observer's place, on which an orbit's depends, is known only at exposures.
        middle = np.abs(stack.hours).argmin()
        epoch, xy = stack.mjd_utc[middle], tracks["state"] @ basis(stack)[middle].T
    xy = xy + stack.origin
    on_sky = np.full((4, len(tracks)), np.nan)
    if wcs and len(tracks):
        sky = Sky(wcs)
        where = sky.to_sky(xy)
        on_sky[:] = where.ra.deg, where.dec.deg, *np.einsum("nab,nb->an", sky.jacobian(xy), velocity)
    flux = np.where(tracks["flux"] > 0, tracks["flux"], np.nan)
    return {
        "mjd_utc": np.full(len(tracks), epoch),
        **dict(zip(("x", "y", "vx", "vy"), (*xy.T, *velocity.T), strict=True)),
        **dict(zip(("ra", "dec", "rate_ra", "rate_dec"), on_sky, strict=True)),
        "flux": tracks["flux"],
        "mag": (np.nan if zero_point is None else zero_point) - 2.5 * np.log10(flux),
    }


def make_table(tracks: NDArray, stack: Stack, wcs: str, zero_point: float | None, evidence: dict[str, Any]) -> QTable:
    """Refined tracks as a table, with the columns that are known of their `evidence`."""
    values = {
        "id": np.arange(1, len(tracks) + 1),
        **track_columns(tracks, stack, wcs, zero_point),
        **{name: tracks[name] for name in ("snr", "flux_err")},
        "n_exposures": tracks["n"],
        "flags": np.array([names(flags) for flags in tracks["flags"]], "U"),
        "accepted": tracks["flags"] == 0,
        **dict(zip(("x_err", "y_err", "vx_err", "vy_err"), tracks["error"].T, strict=True)),
        **{name: evidence.get(name, np.full(len(tracks), blank)) for name, blank in UNKNOWN.items()},
    }
    return described(values, COLUMNS, Candidates)


class Candidates(QTable):
    """A notebook shows it with the digits that mean something."""

    def _repr_html_(self) -> str:
        shown = QTable(self, copy=True)
        for name, column in shown.columns.items():
            if column.dtype.kind == "f":
                column.info.format = column.info.format or _FORMATS.get(name, ".3g")
        return str(shown._repr_html_())


def described(values: dict[str, Any], columns: dict[str, Any], kind: type[QTable] = QTable) -> QTable:
    """A table with the order, units and meanings that `columns` declares."""
    return kind(
        {name: values[name] for name in columns},
        units={name: unit for name, (unit, _) in columns.items() if unit is not None},
        descriptions={name: meaning for name, (_, meaning) in columns.items()},
    )


def as_ecsv(table: QTable) -> bytes:
    table.write(text := io.StringIO(), format="ascii.ecsv")
    return text.getvalue().encode(errors="backslashreplace")


def from_ecsv(content: bytes) -> QTable:
    return QTable.read(content.decode().split("\n"), format="ascii.ecsv")


def write_table(table: QTable, folder: Location, drafts: Location, beside: Callable[[], None] = lambda: None) -> None:
    """Nothing in `folder` changes until both files are whole. Then the old table goes, `beside` puts in place what
    belongs with the new one, and `candidates.ecsv` comes last, and marks the end.
    """
    write_whole(drafts / RESULT, as_ecsv(table))
    with tempfile.TemporaryDirectory() as local:  # astropy writes Parquet only to a path.
        table.write(parquet := Path(local, PARQUET))
        write_whole(drafts / parquet.name, parquet.read_bytes())
    remove(folder / RESULT)
    beside()
    for name in (parquet.name, RESULT):
        folder.fs.mv((drafts / name).path, (folder / name).path)


def read_table(folder: Location) -> QTable:
    """A table of any format so far, with today's columns."""
    table = from_ecsv((folder / RESULT).read_bytes())
    if table.meta.get("format") == 1:
        for name in [name for name in COLUMNS if name not in table.colnames and name in UNKNOWN]:
            table[name] = np.full(len(table), UNKNOWN[name])
    for name in table.colnames:  # ECSV reads empty text as missing.
        if table[name].dtype.kind == "U" and hasattr(table[name], "filled"):
            table[name] = table[name].filled("")
    return table
