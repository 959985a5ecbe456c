"""Dates, clocks, zones and time scales, as headers write them."""

import re
from datetime import date
from typing import Any

import erfa
import numpy as np
from astropy.io.fits import Header

from xstack.cube.cards import card_text, first_number, number
from xstack.cube.instruments import known
from xstack.cube.lengths import DAY, unit_seconds

_JD_AT_MJD_0, _ORDINAL_AT_MJD_0, _UNIX_EPOCH, _GPS_EPOCH = 2400000.5, 678576, 40587, 44244
WAY_OUT = "Name the keyword with --time-key."
_ZONES = ("UTCOFFS", "UTC-OFF", "UTC_OFF", "UTCOFF", "UTOFFSET", "UTCOFFSET", "TZOFFSET", "GMTOFF", "TIMEZONE", "TZ")
_AHEAD_OF_TAI_S = {"TAI": 0.0, "GPS": -19.0, "TT": 32.184, "TDB": 32.184}  # TDB is within 2 ms of TT.
_SYNONYMS = {"UT": "UTC", "UT1": "UTC", "GMT": "UTC", "IAT": "TAI", "TDT": "TT", "ET": "TT"}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
STAMP = re.compile(
    r"(?P<date>\d{1,4}[-/.](?:\d\d?|[A-Z]{3})[-/.]\d{1,4}|\d{4}-\d{3}|\d{8})?(?:^|$|[T_]|\s+)"
    r"(?:(?P<h>\d\d?):(?P<m>\d\d?)(?::(?P<s>\d\d?(?:[.,]\d*)?))?\s*(?P<half>[AP]M)?)?"
    r"\s*(?P<zone>Z|UTC?|GMT|(?:UTC?|GMT)?[+-]\d\d?(?::?\d\d)?)?"
)
_LEAPS = erfa.leap_seconds.get()
_LEAP_MJD = np.array([date(year, month, 1).toordinal() - _ORDINAL_AT_MJD_0 for year, month, _ in _LEAPS])


class UnclearError(ValueError):
    """A card holds a time that cannot be used, for the reason given."""


def day_of(text: str, comment: str) -> int:
    """A date as MJD. Two-digit years are dd/mm/yy, as FITS had them, unless they cannot be or the comment differs."""
    if re.fullmatch(r"\d{4}-\d{3}", text):
        return date(int(text[:4]), 1, 1).toordinal() + int(text[5:]) - 1 - _ORDINAL_AT_MJD_0
    fields = re.split("[-/.]", text) if not text.isdigit() else [text[:4], text[4:6], text[6:]]
    named = fields[1].lower() in _MONTHS
    a, b, c = int(fields[0]), _MONTHS.index(fields[1].lower()) + 1 if named else int(fields[1]), int(fields[2])
    if a > 31:
        order = "ymd"
    elif stated := re.search(r"\b(d|m|y)[dmy]+[-/.](d|m)[dmo]\w*[-/.](d|y)[dy]", comment.lower()):
        order = "".join(stated.groups()) if c <= 31 or stated[3] == "y" else "dmy"
    elif len(fields[2]) == 4 and a != b and max(a, b) <= 12 and not named:
        raise UnclearError(f"is dated {text}, which could have the day or the month first")
    else:
        order = "mdy" if b > 12 else "dmy"
    year, month, day = ((a, b, c)[order.index(letter)] for letter in "ymd")
    return date(year + (0 if year > 99 else 1900 if year >= 50 else 2000), month, day).toordinal() - _ORDINAL_AT_MJD_0


def clock_seconds(match: re.Match[str]) -> tuple[float, float]:
    """Seconds since midnight, and their rounding."""
    hours, minutes, seconds = int(match["h"]), int(match["m"]), (match["s"] or "0").replace(",", ".")
    if hours > 24 or minutes > 59 or float(seconds) >= 61:
        raise ValueError("not a time of day")
    if match["half"]:
        hours = hours % 12 + 12 * (match["half"] == "PM")
    return hours * 3600 + minutes * 60 + float(seconds), 10.0 ** -len(seconds.partition(".")[2]) if match["s"] else 60


def rounding_of(value: float) -> float:
    """Half a unit of the last decimal. A number with under three is more likely round than rounded."""
    decimals = len(repr(value).partition(".")[2])
    return 0.5 * 10.0**-decimals if decimals > 2 else 0.0


def zone_seconds(text: str) -> float | None:
    """How far ahead of UTC a zone such as -0700, UTC+2 or Z is."""
    if match := re.fullmatch(r"(?:UTC?|GMT)? ?([+-])(\d\d?)(?::?(\d\d))?", text):
        return int(match[1] + "1") * (int(match[2]) * 3600 + int(match[3] or 0) * 60)
    return 0.0 if text in ("Z", "UT", "UTC", "GMT") else None


def _local_zone_s(header: Header) -> float | None:
    """How far ahead of UTC local time is. A bare TIMEZONE is counted east by some and west by others."""
    for key in filter(header.__contains__, _ZONES):
        text, comment = card_text(header, key).upper(), header.comments[key].lower()
        if (size := number(text)) is None or re.fullmatch(r"[+-]\d{4}", text):
            if (zone := zone_seconds(text)) is not None:
                return zone
        elif abs(zone := size * (unit_seconds(comment) or 3600)) <= 14 * 3600:
            if re.search(r"west|behind|utc? ?(-|minus) ?l", comment):
                return -zone
            if "OFF" in key or re.search(r"east|ahead|offset|from ut|l\w+ (time )?(-|minus) ?ut", comment):
                return zone
    return None


def scale_of(header: Header, *labels: str) -> str:
    """The scale that a card's own name or comment gives, else TIMESYS, else UTC, as the FITS standard has it."""
    for label in labels:
        if re.search(r"(?i:\blocal\b(?! sid))|\bLT\b|-LOC\b", label) and not re.search(r"(?i)not local", label):
            return "LOCAL"
        # GPS in a comment is nearly always where a clock got its UTC.
        if named := re.search(r"(?<![A-Z])(UT|TAI|TDB|(TT|GMT)(?![A-Z]))|(?i:(universal) time)|(?<=[_\[])GPS\b", label):
            return "UTC" if named[3] else _SYNONYMS.get(named[0], named[0])
    system = card_text(header, "TIMESYS").upper() or known(header, "scale", "UTC")
    word = system if zone_seconds(system) else re.split(r"[ (]", system)[0]
    return "LOCAL" if word == "LT" else _SYNONYMS.get(word, word)


def to_utc(mjd: Any, scale: str, header: Header) -> Any:
    if scale in _AHEAD_OF_TAI_S:
        utc = tai = mjd - _AHEAD_OF_TAI_S[scale] / DAY
        for _ in range(2):
            utc = tai - _LEAPS["tai_utc"][np.maximum(_LEAP_MJD.searchsorted(utc, "right") - 1, 0)] / DAY
        return utc
    if (zone := _local_zone_s(header) if scale == "LOCAL" else zone_seconds(scale)) is not None:
        return mjd - zone / DAY
    if scale == "LOCAL":
        raise UnclearError("is local time, with no clear offset from UTC")
    raise UnclearError(f"is in TIMESYS = {scale!r}, which is not UTC, TAI, TT, TDB or GPS")


def reference_mjd(header: Header) -> float | None:
    """The zero of relative times."""
    for name, zero in (("MJDREF", 0.0), ("BJDREF", _JD_AT_MJD_0), ("JDREF", _JD_AT_MJD_0)):
        if whole := first_number(header, name + "I"):
            return whole - zero + (number(header.get(name + "F")) or 0)
        if days := first_number(header, name):
            return days - zero
    return calendar_mjd(card_text(header, "DATEREF"), clock=False)


def relative_mjd(values: Any, unit_s: float | None, header: Header) -> Any:
    if not (reference := reference_mjd(header)):
        return None
    default_s = unit_seconds(card_text(header, "TIMEUNIT")) or (DAY if "BJDREFI" in header else 1.0)
    offset = number(header.get("TIMEOFFS", header.get("TIMEZERO"))) or 0
    return reference + (values * (unit_s or default_s) + offset * default_s) / DAY


def absolute_mjd(values: Any, typical: float, label: str) -> Any:
    """Day numbers or Unix seconds, told apart by their size and their label. None if they are neither."""
    label = label.upper()
    if 2.41e6 < typical < 2.5e6:
        return values - _JD_AT_MJD_0
    if offset := re.search(r"(?:JD|DATE|DAY)\w* ?- ?(24\d{5}(?:\.\d+)?)", label):
        return values + (float(offset[1]) - _JD_AT_MJD_0)
    if 1e4 < typical < 1e5:
        return values - 0.5 if re.search("JD|JUL", label) and not re.search("MJD|MOD", label) else values
    if 3e8 < typical < 4.2e9 and re.search("UNIX|POSIX|1970|GPS", label):
        return values / DAY + (_GPS_EPOCH if "GPS" in label and not re.search("UNIX|1970", label) else _UNIX_EPOCH)
    return None


def calendar_mjd(text: str, *, clock: bool = True) -> float | None:
    """A date with its time of day, less any offset from UTC that it states."""
    match = STAMP.fullmatch(text.upper())
    if not match or not match["date"] or (clock and not match["h"]):
        return None
    seconds = clock_seconds(match)[0] if match["h"] else 0
    return day_of(match["date"], "") + (seconds - (zone_seconds(match["zone"] or "") or 0)) / DAY


def light_time_seconds(header: Header, label: str) -> float:
    """How much later than at the telescope a card's time is."""
    label = f"{label} {card_text(header, 'TIMEREF')} {card_text(header, 'TREFPOS')}".upper()
    if not (place := re.search("BARYC|BJD|SOLARSYS|(HELIO|HJD)", label)):
        return 0.0
    for name, unit_s in (("HELIDELT", 1.0),) if place[1] else (("BARYCORR", DAY), ("BARTDELT", 1.0)):
        if (delay := number(header.get(name))) is not None and "/s" not in header.comments[name]:  # not a velocity
            delay *= unit_seconds(header.comments[name]) or unit_s
            if abs(delay) < 600:
                return delay
    raise UnclearError(f"is {'helio' if place[1] else 'bary'}centric, and the correction is not given")
