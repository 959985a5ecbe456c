"""The user's table of fakes that were put into the exposures upstream (`--planted`)."""

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.table import Table
from numpy.typing import NDArray

from xstack.cube.astrometry import Sky
from xstack.errors import InputError
from xstack.paths import Name
from xstack.tables import Column, Rows, read_rows

MAX_ROWS = 1_000_000
_MAX_DAYS = 30
_JD_OF_MJD_ZERO = 2_400_000.5
_FAR = 1e6  # px
_LONGEST_NAME = 200
_PIXELS, _SKY = ("x", "y", "vx", "vy"), ("ra", "dec", "rate_ra", "rate_dec")
_COLUMNS = (
    Column("mjd_utc", ("mjd",), unit="d", required=True),
    *(Column(name, (f"{name}_px", f"{name}_pix"), unit="pix", limits=(-1e9, 1e9)) for name in ("x", "y")),
    *(Column(name, (f"{name}_px_h", f"{name}_pix_h"), unit="pix/h", limits=(-1e9, 1e9)) for name in ("vx", "vy")),
    Column("ra", ("ra_deg",), unit="deg", limits=(-360, 360)),
    Column("dec", ("dec_deg",), unit="deg", limits=(-90, 90)),
    Column("rate_ra", ("ra_rate", "rate_ra_arcsec_h"), unit="arcsec/h", limits=(-1e9, 1e9)),
    Column("rate_dec", ("dec_rate", "rate_dec_arcsec_h"), unit="arcsec/h", limits=(-1e9, 1e9)),
    Column("flux", unit="ct"),
    Column("mag", ("magnitude",), unit="mag", limits=(-30, 50)),
    Column("name", text=True),
    Column("id", text=True),
)


def read_planted(
    source: Name | Table, *, epoch_mjd_utc: float, span_h: float, wcs: str, zero_point: float | None
) -> dict[str, NDArray]:
    """Each row's `name`, `flux`, and `x, y, vx, vy` on the reference exposure at the epoch, in the table's order."""
    rows = read_rows(source, _COLUMNS, max_rows=MAX_ROWS)
    if not len(rows):
        raise InputError(f"{rows.source} has no rows. List one planted fake in each.")
    hours = _hours_to_epoch(rows, epoch_mjd_utc, span_h)
    flux, names = _flux(rows, zero_point), _names(rows)
    kind, values = _first_complete(rows, _PIXELS, _SKY)
    if kind == _SKY and not wcs:
        raise InputError(
            f"{rows.source} places the fakes by ra and dec, but the exposures have no WCS. "
            "Give x, y, vx and vy in every row."
        )
    x, y, vx, vy = values if kind == _PIXELS else _project(Sky(wcs), values, hours)
    return {"x": x + vx * hours, "y": y + vy * hours, "vx": vx, "vy": vy, "flux": flux, "name": names}


def _first_complete(rows: Rows, *choices: tuple[str, ...]) -> tuple[tuple[str, ...], NDArray]:
    """The first set of columns that has every value, and those values."""
    gaps = []
    for names in choices:
        if all(name in rows for name in names):
            values = np.array([rows[name] for name in names])
            if not (missing := np.isnan(values)).any():
                return names, values
            index, column = np.argwhere(missing.T)[0]
            gaps.append((missing.sum(), f"{rows.where(index)}: {names[column]} has no value."))
    if gaps:
        raise InputError(f"{min(gaps)[1]} Fill it in, or remove the row.")
    absent = min(([name for name in names if name not in rows] for names in choices), key=len)
    needed = ", or else ".join(" ".join(names) for names in choices)
    raise InputError(f"{rows.source} has no column {', '.join(absent)}. It needs {needed}.")


def _hours_to_epoch(rows: Rows, epoch_mjd_utc: float, span_h: float) -> NDArray:
    _, (mjd,) = _first_complete(rows, ("mjd_utc",))
    for index in np.flatnonzero(abs(mjd - epoch_mjd_utc) > _MAX_DAYS + span_h / 24)[:1]:
        cause = (
            f"which looks like a JD. Subtract {_JD_OF_MJD_ZERO}"
            if 0 < mjd[index] - _JD_OF_MJD_ZERO < 100_000
            else f"over {_MAX_DAYS} days from the exposures (MJD {epoch_mjd_utc:.3f}). Give a position near that time"
        )
        raise InputError(f"{rows.where(index)}: mjd_utc is {mjd[index]}, {cause}.")
    return (epoch_mjd_utc - mjd) * 24


def _flux(rows: Rows, zero_point: float | None) -> NDArray:
    kind, (values,) = _first_complete(rows, ("flux",), ("mag",))
    if kind == ("flux",):
        for index in np.flatnonzero(values <= 0)[:1]:
            raise InputError(f"{rows.where(index)}: flux is {values[index]:g}, and must be positive.")
        return values
    if zero_point is None:
        raise InputError(
            f"{rows.source} gives magnitudes, but the exposures have no zero point. "
            "Give one with --zero-point, or give counts for every row in a flux column."
        )
    return 10 ** (0.4 * (zero_point - values))


def _names(rows: Rows) -> NDArray:
    names = rows["name"]
    for fallback in (rows["id"], np.arange(1, len(rows) + 1).astype(names.dtype)):
        names = np.where(names == "", fallback, names)
    lengths = np.strings.str_len(names)
    if lengths.max() > _LONGEST_NAME:
        raise InputError(f"{rows.where(int(lengths.argmax()))}: the name is over {_LONGEST_NAME} characters long.")
    return names.astype(f"U{lengths.max()}")


def _project(sky: Sky, values: NDArray, hours: NDArray) -> NDArray:
    """x, y, vx and vy from ra, dec and their rates."""
    xy = sky.to_pixels(SkyCoord(*values[:2], unit="deg"))
    far = ~(abs(xy) < _FAR).all(axis=1)
    # What cannot be projected takes its velocity from the field, so that it still counts at its own rate.
    xy[far] = 0
    velocity = np.linalg.solve(sky.jacobian(xy), values[2:].T[..., None])[..., 0]
    xy[far] = _FAR - velocity[far] * hours[far, None]
    return np.array([*xy.T, *velocity.T])
