"""The middle of an exposure, as MJD UTC, from its header."""

import re
from typing import Any

from astropy.io.fits import Header
from astropy.time import Time
from astropy.utils import iers

from xstack.errors import InputError

# In order of trust. A middle needs no exposure time, and a date with a clock is rarely rounded.
_MIDDLE = ("MJD-AVG", "DATE-AVG", "MJD-MID", "MJDMID", "DATE-MID", "EXPMID", "MIDTIMJD", "JD-MID", "JD-AVG")
_START = (
    *("DATE-BEG", "MJD-BEG", "DATE-OBS", "DATE_OBS", "EXPSTART", "MJD-STR", "MJD-OBS", "MJD_OBS"),
    *("MJDSTART", "OBSMJD", "MJD", "JD-OBS", "JDSTART", "OBSJD", "JD"),
)
_CLOCKS = ("TIME-OBS", "UTCSTART", "UTC-OBS", "UTSTART", "UT-OBS", "UTC", "UT")
_LENGTHS = ("EXPTIME", "XPOSURE", "EFFEXPTM", "EXP_TIME", "EXPOSURE", "ITIME")
_SCALES = {"UTC": "utc", "UT": "utc", "GMT": "utc", "UT1": "utc", "TAI": "tai", "TT": "tt", "TDB": "tdb"}
_DATE = r"\d{4}-\d\d-\d\d"
_CLOCK = r"\d\d?:\d\d?:\d\d?(?:\.\d*)?"


def number(value: Any) -> float | None:
    """A header value as a finite number, even if it was written as a string."""
    try:
        result = float(value)
    except (TypeError, ValueError):
        return None
    return result if abs(result) < float("inf") and not isinstance(value, bool) else None


def exposure_seconds(header: Header, keys: tuple[str, ...] = _LENGTHS) -> float | None:
    for key in keys:
        if (length := number(header.get(key))) is not None and length >= 0:
            comment = header.comments[key].lower()
            if re.search(r"\[d\]|\bdays?\b", comment):
                return length * 86400
            return length / 1000 if re.search(r"\bms\b|\bmsec|millisec", comment) else length
    return None


def _instant(header: Header, key: str, scale: str) -> Time | None:
    """The time that a keyword holds, or None if it holds no date with a time of day."""
    if (days := number(header.get(key))) is not None:
        mjd = days - 2400000.5 if days > 2400000 else days
        return Time(mjd, format="mjd", scale=scale) if 10000 < mjd < 100000 else None
    text = str(header.get(key, "")).strip()
    if re.fullmatch(_DATE, text):
        clocks = (str(header.get(clock, "")).strip() for clock in _CLOCKS)
        text += "T" + next((clock for clock in clocks if re.fullmatch(_CLOCK, clock)), "")
    elif re.fullmatch(_CLOCK, text):
        text = f"{str(header.get('DATE-OBS', '')).strip()[:10]}T{text}"
    match = re.fullmatch(rf"({_DATE})[T ]({_CLOCK})\s*(?:Z|([+-])(\d\d):?(\d\d))?", text)
    if match is None:
        return None
    try:
        time = Time(f"{match[1]}T{match[2]}", format="isot", scale=scale)
    except ValueError:
        return None
    if match[3]:
        ahead = int(match[3] + "1") * (int(match[4]) / 24 + int(match[5]) / 1440)
        return Time(time.mjd - ahead, format="mjd", scale=scale)
    return time


def _scale(header: Header, key: str) -> str:
    """The scale in the keyword's own comment, else TIMESYS, else UTC, as the FITS standard has it."""
    named = re.search(r"\b(UTC|TAI|TT|TDB)\b", header.comments[key])
    system = named[1] if named else (str(header.get("TIMESYS") or "").upper().split() or ["UTC"])[0]
    if system not in _SCALES:
        raise InputError(f"TIMESYS = {system!r} is not a known time scale (UTC, TAI, TT or TDB).")
    return _SCALES[system]


def mid_exposure(header: Header, time_key: str | None) -> tuple[float, str]:
    """Return MJD UTC at mid-exposure, and a note on how it was read."""
    for key in (time_key.upper(),) if time_key else (*_MIDDLE, *_START):
        if key not in header or (time := _instant(header, key, scale := _scale(header, key))) is None:
            continue
        label = f"{key} {header.comments[key]}".lower()
        if key in _MIDDLE or re.search(r"\bmid(?!night)|mid\b|avg", label):
            part, shift = "middle", 0.0
        elif re.search(r"\bend\b|end |stop", label) and not re.search("start|begin", label):
            part, shift = "end", -0.5
        else:
            part, shift = "start", 0.5
        note = f"time from {key} ({scale.upper()}, {part} of the exposure)"
        length = exposure_seconds(header, ("TELAPSE", *_LENGTHS))  # Dead time is part of the span.
        if length is None and shift:
            note += "; no exposure time, so this was taken for the middle"
        to_barycentre = 0.0
        if str(header.get("TIMEREF")).strip().upper() == "SOLARSYSTEM" and number(header.get("BARYCORR")):
            to_barycentre, note = float(header["BARYCORR"]), f"{note}, less BARYCORR"
        with iers.conf.set_temp("auto_download", False):
            return float(time.utc.mjd) + shift * (length or 0) / 86400 - to_barycentre, note
    looked = time_key.upper() if time_key else "MJD-AVG, DATE-AVG, DATE-OBS, MJD-OBS, JD and others"
    raise InputError(f"no observation time (looked for {looked}). Name the keyword with --time-key.")
