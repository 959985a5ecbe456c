"""The tables of many fields as one, in which each object has one row."""

from collections import defaultdict
from typing import Any

import numpy as np
from astropy.table import QTable
from numpy.typing import NDArray

from xstack.candidates.orbit_table import ORBIT_COLUMNS
from xstack.candidates.table import COLUMNS, Candidates, described
from xstack.cube.astrometry import Sky, grid_points
from xstack.cube.stack import Stack
from xstack.known.label import LABELS
from xstack.recipes.duplicates import Sightings, leaders

MERGED_COLUMNS = {
    **COLUMNS,
    "field": (None, "the field whose search gave this row, and on whose reference grid x and y lie"),
    "field_id": (None, "the id in that field's own table"),
    "also_in": (None, "other fields that saw the object, joined by a vertical bar"),
}
_TYPES = {
    "id": int,
    "n_exposures": int,
    "level": int,
    "flags": str,
    "accepted": bool,
    "extrapolated": bool,
    "motion_class": str,
    "known": str,
}
_ARCSEC_PER_RADIAN = np.degrees(1) * 3600


def coverage(stack: Stack, wcs: str) -> dict[str, Any]:
    """What merging needs to know of a field. Its table keeps this, so that the cube need not be opened again."""
    middle = grid_points(stack.bounds, 3)[4:5] + stack.origin
    return {
        "first_mjd_utc": float(stack.mjd_utc[0]),
        "last_mjd_utc": float(stack.mjd_utc[-1]),
        "fwhm_px": stack.fwhm,
        "arcsec_per_px": float(np.sqrt(abs(np.linalg.det(Sky(wcs).jacobian(middle)[0])))) if wcs else None,
    }


def _joined(tables: list[QTable], name: str) -> NDArray:
    kind = _TYPES.get(name, float)
    blank = "" if kind is str else np.nan
    return np.concatenate(
        [
            np.empty(0, kind),
            *(
                np.asarray(table[name].value, kind) if name in table.colnames else np.full(len(table), blank)
                for table in tables
            ),
        ]
    )


def _on_sky(rows: dict[str, NDArray], field: NDArray, covered: list[dict[str, Any]]) -> Sightings:
    """As vectors in arcsec, which know no wrap in RA and no pole."""
    first, last, fwhm, scale = (
        np.array([each[name] for each in covered], float)[field]
        for name in ("first_mjd_utc", "last_mjd_utc", "fwhm_px", "arcsec_per_px")
    )
    ra, dec = np.radians(rows["ra"]), np.radians(rows["dec"])
    east = np.array([-np.sin(ra), np.cos(ra), np.zeros_like(ra)])
    north = np.array([-np.sin(dec) * np.cos(ra), -np.sin(dec) * np.sin(ra), np.cos(dec)])
    return Sightings(
        search=field,
        position=np.cross(east.T, north.T) * _ARCSEC_PER_RADIAN,
        velocity=(east * rows["rate_ra"] + north * rows["rate_dec"]).T,
        position_err=np.maximum(rows["x_err"], rows["y_err"]) * scale,
        velocity_err=np.maximum(rows["vx_err"], rows["vy_err"]) * scale,
        fwhm=fwhm * scale,
        epoch=rows["mjd_utc"] * 24,
        first=first * 24,
        last=last * 24,
        snr=rows["snr"],
        accepted=rows["accepted"],
    )


def merge(fields: dict[str, QTable]) -> QTable:
    """Strongest first. A row is one field's measurement, never a mean: overlapping fields may share pixels."""
    names, tables = np.array(list(fields), str), list(fields.values())
    more = ORBIT_COLUMNS if any("distance" in table.colnames for table in tables) else {}
    more = more | (LABELS if any("known" in table.colnames for table in tables) else {})
    rows = {name: _joined(tables, name) for name in COLUMNS | more}
    field = np.repeat(np.arange(len(tables)), np.array([len(table) for table in tables], int))
    leader = leaders(_on_sky(rows, field, [table.meta["coverage"] for table in tables]))
    stands, others = leader == np.arange(len(leader)), defaultdict(list)
    for index in np.flatnonzero(~stands):
        others[leader[index]].append(names[field[index]])
    kept = np.flatnonzero(stands)[np.argsort(-rows["snr"][stands], kind="stable")]
    values = {
        **{name: column[kept] for name, column in rows.items()},
        "id": np.arange(1, len(kept) + 1),
        "field": names[field[kept]],
        "field_id": rows["id"][kept],
        "also_in": np.array(["|".join(others[index]) for index in kept], str),
    }
    return described(values, MERGED_COLUMNS | more, Candidates)
