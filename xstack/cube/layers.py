"""The times of the planes of a three-dimensional image."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from astropy.io.fits import Header
from numpy.typing import NDArray

from xstack.cube.cards import number
from xstack.cube.fitsfile import as_image, open_fits
from xstack.cube.hdus import Hdu
from xstack.cube.time_columns import to_mjd_utc
from xstack.cube.times import exposure_seconds
from xstack.errors import InputError

_TIME = re.compile(r"JD|DATE|EPOCH|(?<![A-Z])(UTC?|TAI|TT|TDB)|(?<![A-Z])(MID|OBS|START|END)?TIME|T(MID|START|STOP)")
_NOT_A_TIME = re.compile(r"CORR|ERR|DEL|DEAD|LIVE|READ|ZERO|REF|FLAG|SIDEREAL|LST")
_LENGTH = re.compile(r"(EXP|INT|I)[-_ ]?TIMES?(_S)?|E?XPOSURE([-_ ]?TIME|_S)?|TEXP")
_PARTS = {"middle": (r"MID|AVG|CEN", 0.0), "start": (r"START|BEG|STR|OBS|OPEN", 0.5), "end": (r"END|STOP|CLOS", -0.5)}
_TIME_AXES = ("TIME", "UTC", "TAI", "TT", "TDB", "MJD", "JD")


@dataclass(frozen=True)
class _Series:
    name: str
    values: NDArray
    unit: str
    header: Header


def _part(name: str) -> str:
    """Which moment of an exposure a name gives; empty if it does not say."""
    return next((part for part, (pattern, _) in _PARTS.items() if re.search(pattern, name)), "")


def _trust(series: _Series) -> tuple[bool, int, bool]:
    """Best first: not barycentric, the middle, and with a date."""
    name = series.name
    return bool(re.search("[BH]K?T?JD", name)), ("middle", "start", "", "end").index(_part(name)), "JD" not in name


def _stored_series(path: str, hdus: list[Hdu], image: Hdu) -> Iterator[_Series]:
    """The table columns and one-dimensional arrays that have a value for each plane."""
    lists = [hdu for hdu in hdus if (hdu.get("NAXIS2"),) == (image.layers,) and hdu.is_table]
    lists += [hdu for hdu in hdus if hdu.shape == (image.layers,)]
    with open_fits(path) as opened:
        for hdu in sorted(lists, key=lambda hdu: (hdu.number < image.number, hdu.number)):
            header, stored = hdu.header(image, hdus[0]), as_image(opened[hdu.number])
            if hdu.is_table:
                for column in stored.columns:
                    if (values := np.array(stored.data[column.name])).shape == (image.layers,):
                        yield _Series(column.name.upper(), values, column.unit or "", header)
            else:
                values = np.array(stored.data)
                if "BZERO" in hdu.cards or "BSCALE" in hdu.cards:
                    values = values.astype(float) * hdu.get("BSCALE", 1) + hdu.get("BZERO", 0)
                yield _Series(hdu.text("EXTNAME"), values, str(hdu.get("BUNIT", "")), header)


def _time_axis(image: Hdu, header: Header) -> list[_Series]:
    axis = next(axis for axis, length in enumerate(image.shape[::-1], 1) if axis > 2 and length > 1)
    if (name := str(header.get(f"CTYPE{axis}")).strip().upper()) not in _TIME_AXES:
        return []
    usual = {"CRVAL#": 0, "CRPIX#": 0, "CDELT#": 1, "PC#_#": 1, "CD#_#": 0}
    value, pixel, step, turn, matrix = (
        default if (given := number(header.get(key.replace("#", str(axis))))) is None else given
        for key, default in usual.items()
    )
    values = value + (np.arange(1, image.layers + 1) - pixel) * (matrix or step * turn)
    in_days = "JD" in name or (value > 10000 and abs(matrix or step * turn) < 1 and "MJDREF" not in header)
    unit = header.get(f"CUNIT{axis}") or header.get("TIMEUNIT") or ("d" if in_days else "s")
    return [_Series(name, values, str(unit), header)]


def _to_mjd(series: _Series) -> tuple[NDArray, str]:
    """The times, and a remark if they are counted from the header's."""
    convert = partial(to_mjd_utc, series.values, column=series.name, unit=series.unit)
    try:
        return convert(header=series.header), ""
    except InputError:
        key = next((key for key in ("DATE-BEG", "DATE-OBS") if ":" in str(series.header.get(key))), None)
        if key is None or not (series.unit or "TIMEUNIT" in series.header) or "JD" in series.name:
            raise
        (header := series.header.copy())["DATEREF"] = series.header[key]
        return convert(header=header), f", counted from {key}"


def _lengths(found: list[_Series], header: Header, mjd: NDArray) -> NDArray:
    """Each plane's exposure in seconds; NaN if unknown."""
    for series in found:
        if _LENGTH.fullmatch(series.name) and series.values.dtype.kind in "fiu":
            return series.values * {"ms": 1e-3, "min": 60.0, "d": 86400.0}.get(series.unit.strip().lower(), 1.0)
    stated, steps = exposure_seconds(header), np.diff(np.unique(mjd[np.isfinite(mjd)])) * 86400
    if stated is not None and len(steps) and stated > 1.5 * np.median(steps):  # The header gives the total.
        stated = min(stated / len(mjd), np.median(steps))
    return np.full(len(mjd), np.nan if stated is None else stated)


def layer_times(path: str, hdus: list[Hdu], image: Hdu, time_key: str | None) -> tuple[NDArray, NDArray, str]:
    """Each plane's MJD UTC at mid-exposure and its length in seconds, and a note on how they were read."""
    header, found = image.header(hdus[0]), list(_stored_series(path, hdus, image))
    times = [series for series in found if _TIME.search(series.name) and not _NOT_A_TIME.search(series.name)]
    times = sorted((series for series in times if not _LENGTH.fullmatch(series.name)), key=_trust)
    times += _time_axis(image, header)
    if time_key:
        times = [series for series in found + times if series.name == time_key.upper()]
    cause = f"no times{f' in {time_key}' if time_key else ''} for its {image.layers} planes."
    if image.layers == 3 and not times:
        cause = "three planes and no times: if it is a colour image, save one colour or their sum as a file of its own."
    for series in times:
        try:
            mjd, remark = _to_mjd(series)
        except InputError as error:
            cause = f"no times for its {image.layers} planes: {str(error).split('. Name')[0]}."
            continue
        part, lengths = _part(series.name) or "middle", _lengths(found, header, mjd)
        note = f"time from the file's {series.name} for each plane{remark}, taken for the {part} of the exposure"
        return mjd + _PARTS[part][1] * np.nan_to_num(lengths) / 86400, lengths, note
    raise InputError(f"{cause} Give times with --table, or name the file's column of them with --time-key.")
