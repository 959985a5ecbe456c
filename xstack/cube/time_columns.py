"""A column of times in a table, as MJD UTC."""

import re

import numpy as np
from astropy.io.fits import Header
from numpy.typing import ArrayLike, NDArray

from xstack.cube.cards import number
from xstack.cube.clocks import (
    STAMP,
    UnclearError,
    absolute_mjd,
    calendar_mjd,
    reference_mjd,
    relative_mjd,
    scale_of,
    to_utc,
)
from xstack.cube.lengths import DAY, unit_seconds
from xstack.errors import InputError


def _column_mjd(values: NDArray, label: str, unit: str, header: Header) -> NDArray:
    finite = values[np.isfinite(values)]
    typical, unit_s = float(np.median(finite)) if finite.size else np.nan, unit_seconds(unit)
    stated = re.search(r"(?i)MJD|UNIX|- ?24\d{5}", label) or 2.41e6 < typical < 2.5e6
    mjd = absolute_mjd(values, typical, label) if stated else None
    if mjd is None:
        mjd = relative_mjd(values, unit_s or (DAY if "JD" in label.upper() else None), header)
    if mjd is None and (typical > 3e8 or unit_s in (None, DAY)):
        mjd = absolute_mjd(values, typical, label + " UNIX" * ("GPS" not in label.upper()))
    if mjd is None or not np.all((mjd > 1e4) & (mjd < 1e5) | ~np.isfinite(mjd)):
        raise UnclearError("is not MJD, JD or Unix time, and no MJDREF makes it one")
    return mjd


def to_mjd_utc(values: ArrayLike, *, column: str, unit: str, header: Header) -> NDArray:
    """A table's column of times, NaN where blank. Light time to the barycentre is not taken off."""
    array, label = np.asarray(values), f"{column} {unit}".strip()
    texts = [text.strip() for text in array.astype(str).ravel()] if array.dtype.kind in "SUOM" else []
    scale = scale_of(header, column.upper().removesuffix("_TIME"), unit.upper())
    try:
        if any(":" in text for text in texts):
            mjd = np.array([calendar_mjd(text) for text in texts], float)
            zoned = [bool((match := STAMP.fullmatch(text.upper())) and match["zone"]) for text in texts]
            if np.isnan(mjd).all():
                raise UnclearError("holds no dates with a time of day")
            return (mjd if all(zoned) else np.where(zoned, mjd, to_utc(mjd, scale, header))).reshape(array.shape)
        numbers = np.array(list(map(number, texts)), float).reshape(array.shape) if texts else array.astype(float)
        if array.dtype.str[1:] == "f4" and (numbers > 1e4).any() and not reference_mjd(header):
            raise UnclearError("is in single precision, which rounds a time to minutes")
        if re.search("(?i)BJD|BTJD|BKJD", label) and scale == "UTC" and "UT" not in label.upper():
            scale = scale_of(header) if "TIMESYS" in header else "TDB"
        mjd = _column_mjd(numbers, label, unit, header)
        if "GPS" in label.upper() and np.nanmax(numbers) > 3e8:
            scale = "GPS"
        return to_utc(mjd, scale, header)
    except ValueError as cause:
        reason = cause if isinstance(cause, UnclearError) else f"holds an invalid time ({cause})"
        raise InputError(f"column {column} {reason}. Name another with --time-key.") from cause
