"""The times at which an ephemeris is wanted, and where the observer then is."""

import re
from typing import Any

import numpy as np
from astropy.table import QTable, Table
from astropy.time import Time
from numpy.typing import NDArray

from xstack.dynamics import observers
from xstack.dynamics.rows import covered_times, refuse
from xstack.errors import InputError
from xstack.paths import Name, locate
from xstack.tables import Column, Rows, content_of, read_rows

_TIME = Column("mjd_utc", ("mjd",), unit="d", required=True)
_POSITION = [Column(f"obs_{axis}_km", unit="km") for axis in "xyz"]
_VELOCITY = [Column(f"obs_v{axis}_km_s", unit="km/s") for axis in "xyz"]
_COLUMNS = (_TIME, Column("site", ("obscode", "stn"), text=True), *_POSITION, *_VELOCITY)
_INSIDE_EARTH_KM = 6300


def _bare_list(source: str, content: bytes) -> Rows | None:
    """The rows of a file with no heading. None if it does not begin with a number."""
    lines = (line.partition("#")[0].strip('\ufeff \t",;') for line in content.decode(errors="replace").splitlines())
    cells = {number: line for number, line in enumerate(lines, 1) if line}
    if not re.match(r"[-+\d.,:eET]+$", next(iter(cells.values()), "0")):
        return None
    text, known = np.array(list(cells.values()), np.dtypes.StringDType()), {column.name: column for column in _COLUMNS}
    return Rows(source, known, {_TIME.name: text}, {_TIME.name: ""}, [], np.array(list(cells)), "line")


def _rows(times: Any) -> Rows:
    if not isinstance(times, Name):
        if not hasattr(times, "columns"):
            times = QTable({_TIME.name: times.ravel() if isinstance(times, Time) else np.ravel(times)})
        return read_rows(times if isinstance(times, Table) else Table.from_pandas(times), _COLUMNS)
    path = locate(times)
    if (rows := _bare_list(str(path), content_of(path))) is not None:
        return rows
    try:
        return read_rows(path, _COLUMNS)
    except InputError as error:
        if "no line names the columns" not in str(error):
            raise
    return read_rows(path, [_TIME])  # A heading is known by two columns, unless only one is asked for.


def _spacecraft(rows: Rows) -> NDArray:
    """Offsets (n, 6), NaN where the table has none."""
    offsets = np.column_stack(
        [rows[c.name] if c.name in rows else np.full(len(rows), np.nan) for c in _POSITION + _VELOCITY]
    )
    given, height = ~np.isnan(offsets[:, :3]), np.linalg.norm(offsets[:, :3], axis=1)
    refuse(rows, given.any(1) & ~given.all(1), "a position needs all of obs_x_km, obs_y_km and obs_z_km.")
    refuse(rows, (height > 0) & (height < _INSIDE_EARTH_KM), "the observer is inside the Earth. Give geocentric km.")
    return offsets


def read_visits(times: Any, site: str | None) -> tuple[NDArray, NDArray]:
    """MJD UTC, and geocentric offsets (n, 6). A row's own position comes first, then its own site, then `site`."""
    if not len(rows := _rows(times)):
        raise InputError(f"{rows.source} has no times.")
    mjd, offsets = covered_times(rows, _TIME.name), _spacecraft(rows)
    own = rows["site"] if "site" in rows else np.full(len(rows), "")
    sites, grounded = np.where(own == "", "" if site is None else str(site), own), np.isnan(offsets[:, 0])
    way_out = "Give --site CODE, or a column site, or a spacecraft's obs_x_km, obs_y_km and obs_z_km."
    refuse(rows, grounded & (sites == ""), f"no site for this time. {way_out}")
    for name in dict.fromkeys(sites[grounded].tolist()):
        here = np.flatnonzero(grounded & (sites == name))
        try:
            offsets[here] = observers.site_offsets(name, mjd[here])
        except InputError as error:
            raise InputError(f"{rows.where(here[0])}: {error}" if own[here[0]] else str(error)) from None
    return mjd, offsets
