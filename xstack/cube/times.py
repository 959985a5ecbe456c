"""The middle of an exposure, as MJD UTC, and its length, from its header."""

import math
import re
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import erfa  # type: ignore[import-untyped]
import numpy as np
from astropy.io.fits import Header
from numpy.typing import ArrayLike, NDArray

from xstack.cube.instruments import known
from xstack.errors import InputError

_DAY = 86400.0
_JD_AT_MJD_0, _ORDINAL_AT_MJD_0, _UNIX_EPOCH, _GPS_EPOCH = 2400000.5, 678576, 40587, 44244
_AGREE_S = 2.0
_SETTLED_S = 90.0  # more than any mix-up of time scales
_WAY_OUT = "Name the keyword with --time-key."

# Ranks of trust; the last is for a date that poses as a time. Within a rank, the order of _KEYS holds.
_MIDDLE, _STANDARD, _START, _END, _DOUBTFUL, _MIDNIGHT = range(6)
_KEYS = (
    *("MJD-AVG", "DATE-AVG", "MJD-MID", "MJDMID", "MJD_MID", "DATE-MID", "EXPMID", "MIDTIMJD", "MIDPOINT", "MID-OBS"),
    *("JD-AVG", "JD-MID", "JD_MID", "JDMID", "UTMIDDLE", "UT-MID", "UTMID", "UTC-MID", "TIME-MID"),
    *("TSTART", "DATE-BEG", "DATE-OBS", "MJD-BEG", "EXPSTART", "MJD-STR", "MJD-OBS", "MJD_OBS", "DATE_OBS", "DATEOBS"),
    *("DATE-STA", "SHUTOPEN", "MJDSTART", "OBSMJD", "MJD-UTC", "MJDATE", "MJD", "JD-OBS", "JD_OBS", "JDSTART", "OBSJD"),
    *("JD_UTC", "JD", "JULDATE", "JULIAN", "UTCSTART", "UTSTART", "UT-START", "UT-STR", "UTSHUT", "TIME-BEG"),
    *("TIME-OBS", "TIME_OBS", "TIMEOBS", "UTC-OBS", "UTC_OBS", "UT-OBS", "UT-TIME", "UTIME", "TAIHMS", "UTC", "UT"),
    *("TSTOP", "DATE-END", "DATE_END", "MJD-END", "EXPEND", "SHUTCLSD", "MJDEND", "JD-END", "JDEND", "UTCEND"),
    *("UTEND", "UT-END", "UTC-END", "UTSTOP", "EXPSTOP", "TIME-END"),
    *("DATE-LOC", "BJD_TDB", "BJD-OBS", "BJD", "HJD_UTC", "HJD-OBS", "HJD", "JD-HELIO"),
)
_DATES = ("DATE-OBS", "DATE_OBS", "DATEOBS", "DATE-BEG", "UTDATE", "UT-DATE", "UT_DATE", "OBS-DATE", "OBSDATE")
_BOUNDS = {"TSTART", "DATE-BEG", "MJD-BEG", "EXPSTART", "MJD-STR", "SHUTOPEN"}  # Their ends hold no readout.
_ZONES = ("UTCOFFS", "UTC-OFF", "UTC_OFF", "UTCOFF", "UTOFFSET", "UTCOFFSET", "TZOFFSET", "GMTOFF", "TIMEZONE", "TZ")
_LENGTHS = (
    *("EXPTIME", "XPOSURE", "EFFEXPTM", "EXP_TIME", "EXP-TIME", "EXPOSURE", "AEXPTIME", "EXPDUR", "TRUITIME"),
    *("ITIME", "INTTIME", "ELAPTIME", "ONTIME", "TELAPSE"),
)
_TOTALS = ("TOTALEXP", "TOTEXP", "LIVETIME", "TEXPTIME")
_TO_MIDDLE = {"start": 0.5, "middle": 0.0, "end": -0.5}
_AHEAD_OF_TAI_S = {"TAI": 0.0, "GPS": -19.0, "TT": 32.184, "TDB": 32.184}  # TDB is within 2 ms of TT.
_SYNONYMS = {"UT": "UTC", "UT1": "UTC", "GMT": "UTC", "IAT": "TAI", "TDT": "TT", "ET": "TT"}
_SECONDS = {
    r"s|secs?|seconds?": 1.0,
    r"ms|msecs?|milli-?sec\w*": 1e-3,
    r"us|usecs?|micro-?sec\w*": 1e-6,
    r"min|minutes?": 60.0,
    r"h|hrs?|hours?": 3600.0,
    r"d|days?": _DAY,
}
_UNIT = re.compile(r"(?<![a-z'/])(?:" + "|".join(f"({unit})" for unit in _SECONDS) + r")(?![a-z/])")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_STAMP = re.compile(
    r"(?P<date>\d{1,4}[-/.](?:\d\d?|[A-Z]{3})[-/.]\d{1,4}|\d{4}-\d{3}|\d{8})?(?:^|$|[T_]|\s+)"
    r"(?:(?P<h>\d\d?):(?P<m>\d\d?)(?::(?P<s>\d\d?(?:[.,]\d*)?))?\s*(?P<half>[AP]M)?)?"
    r"\s*(?P<zone>Z|UTC?|GMT|(?:UTC?|GMT)?[+-]\d\d?(?::?\d\d)?)?"
)
_LEAPS = erfa.leap_seconds.get()
_LEAP_MJD = np.array([date(year, month, 1).toordinal() - _ORDINAL_AT_MJD_0 for year, month, _ in _LEAPS])


class _Unclear(ValueError):
    """A card holds a time that cannot be used, for the reason given."""


@dataclass(frozen=True)
class _Stamp:
    """One card's account of when the exposure was."""

    key: str
    mjd_utc: float
    part: str
    rank: int
    rounding_s: float
    how: str
    date_key: str = ""  # where the day came from, if the card holds only a time of day

    @property
    def name(self) -> str:
        return f"{self.date_key} + {self.key}" if self.date_key else self.key

    def middle(self, span_s: float) -> float:
        return self.mjd_utc + _TO_MIDDLE[self.part] * span_s / _DAY


def number(value: Any) -> float | None:
    """A header value as a finite number, even if it was written as a string."""
    try:
        result = float(value.upper().replace("D", "E") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        return None
    return result if math.isfinite(result) and not isinstance(value, bool) else None


def card_text(header: Header, key: str) -> str:
    """A value as text, or "" if there is none."""
    value = header[key] if key in header else None  # noqa: SIM401 (`get` is slow to miss)
    return str(value).strip() if isinstance(value, str | int | float) else ""


def first_number(header: Header, *keys: str) -> float | None:
    """The first positive number among some keywords."""
    return next((value for key in keys if key in header and (value := number(header[key])) and value > 0), None)


def _unit_s(text: str) -> float | None:
    """The first unit of time that a text names, in seconds."""
    match = _UNIT.search(text.lower())
    return list(_SECONDS.values())[(match.lastindex or 1) - 1] if match else None


def _duration_s(header: Header, key: str) -> float | None:
    if not (text := card_text(header, key)):
        return None
    digits, comment = text.rstrip("abcdefghijklmnopqrstuvwxyz "), header.comments[key]
    unit = _unit_s(text[len(digits) :]) or _unit_s(comment)
    if unit is None and re.search(r"(?i)\b(number|id|counter)\b", comment):
        return None
    if unit is None and key in ("XPOSURE", "TELAPSE"):
        unit = _unit_s(card_text(header, "TIMEUNIT"))
    length = number(digits)
    return length * (unit or 1) if length is not None and 0 <= length * (unit or 1) < 1e7 else None


def _stated_length(header: Header) -> tuple[str, float | None]:
    """The keyword of the exposure time, and the seconds that it gives, with the camera's own coadds."""
    lengths = [(key, length) for key in _LENGTHS if (length := _duration_s(header, key)) is not None]
    if not lengths:
        return "", None
    key, length = next((pair for pair in lengths if pair[1]), lengths[0])
    if key.endswith("ITIME") or _is_for_one(header, key) or known(header, "per_coadd"):
        length *= first_number(header, "COADDS", "NCOADDS", "NCOADD", "NEXP") or 1
    return key, length


def stated_seconds(header: Header) -> float | None:
    """The exposure time as the header has it, which in a stack may be that of one exposure."""
    return _stated_length(header)[1]


def _is_for_one(header: Header, key: str) -> bool:
    return bool(re.search(r"(?i)\b(per|each|single|individual) (exp|frame|image|sub|co-?add)", header.comments[key]))


def _stack(header: Header) -> tuple[int, bool]:
    """How many exposures were combined, and whether the exposure time is that of only one."""
    listed = 0
    while f"PROV{listed + 1:04d}" in header or f"IMCMB{listed + 1:03d}" in header:
        listed += 1
    count = int(first_number(header, "NCOMBINE", "STACKCNT", "NSTACK", "SNAPSHOT") or listed or 1)
    key, length = _stated_length(header) if count > 1 else ("", None)
    if not length or re.search(r"(?i)total|\bsum", header.comments[key]):
        return count, False
    if total := _total_s(header):
        return count, total > 1.5 * length
    return count, listed > 1 or _is_for_one(header, key)  # Tools that list their inputs copy the first one's cards.


def _total_s(header: Header) -> float | None:
    return next((total for key in _TOTALS if (total := _duration_s(header, key))), None)


def exposure_seconds(header: Header) -> float | None:
    if _stack(header)[1]:
        return _total_s(header)
    if (length := stated_seconds(header)) is not None:
        return length
    span = _between(_stamps(header)[0], "start", "end")
    return round(span, 3) if span else None


def _day(text: str, comment: str) -> int:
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
        raise _Unclear(f"is dated {text}, which could have the day or the month first")
    else:
        order = "mdy" if b > 12 else "dmy"
    year, month, day = ((a, b, c)[order.index(letter)] for letter in "ymd")
    return date(year + (0 if year > 99 else 1900 if year >= 50 else 2000), month, day).toordinal() - _ORDINAL_AT_MJD_0


def _clock_s(match: re.Match[str]) -> tuple[float, float]:
    """Seconds since midnight, and their rounding."""
    hours, minutes, seconds = int(match["h"]), int(match["m"]), (match["s"] or "0").replace(",", ".")
    if hours > 24 or minutes > 59 or float(seconds) >= 61:
        raise ValueError("not a time of day")
    if match["half"]:
        hours = hours % 12 + 12 * (match["half"] == "PM")
    return hours * 3600 + minutes * 60 + float(seconds), 10.0 ** -len(seconds.partition(".")[2]) if match["s"] else 60


def _rounding(value: float) -> float:
    """Half a unit of the last decimal. A number with under three is more likely round than rounded."""
    decimals = len(repr(value).partition(".")[2])
    return 0.5 * 10.0**-decimals if decimals > 2 else 0.0


def _zone_s(text: str) -> float | None:
    """How far ahead of UTC a zone such as -0700, UTC+2 or Z is."""
    if match := re.fullmatch(r"(?:UTC?|GMT)? ?([+-])(\d\d?)(?::?(\d\d))?", text):
        return int(match[1] + "1") * (int(match[2]) * 3600 + int(match[3] or 0) * 60)
    return 0.0 if text in ("Z", "UT", "UTC", "GMT") else None


def _local_zone_s(header: Header) -> float | None:
    """How far ahead of UTC local time is. A bare TIMEZONE is counted east by some and west by others."""
    for key in filter(header.__contains__, _ZONES):
        text, comment = card_text(header, key).upper(), header.comments[key].lower()
        if (size := number(text)) is None or re.fullmatch(r"[+-]\d{4}", text):
            if (zone := _zone_s(text)) is not None:
                return zone
        elif abs(zone := size * (_unit_s(comment) or 3600)) <= 14 * 3600:
            if re.search(r"west|behind|utc? ?(-|minus) ?l", comment):
                return -zone
            if "OFF" in key or re.search(r"east|ahead|offset|from ut|l\w+ (time )?(-|minus) ?ut", comment):
                return zone
    return None


def _scale(header: Header, *labels: str) -> str:
    """The scale that a card's own name or comment gives, else TIMESYS, else UTC, as the FITS standard has it."""
    for label in labels:
        if re.search(r"(?i:\blocal\b(?! sid))|\bLT\b|-LOC\b", label) and not re.search(r"(?i)not local", label):
            return "LOCAL"
        # GPS in a comment is nearly always where a clock got its UTC.
        if named := re.search(r"(?<![A-Z])(UT|TAI|TDB|(TT|GMT)(?![A-Z]))|(?i:(universal) time)|(?<=[_\[])GPS\b", label):
            return "UTC" if named[3] else _SYNONYMS.get(named[0], named[0])
    system = card_text(header, "TIMESYS").upper() or known(header, "scale", "UTC")
    word = system if _zone_s(system) else re.split(r"[ (]", system)[0]
    return "LOCAL" if word == "LT" else _SYNONYMS.get(word, word)


def _to_utc(mjd: Any, scale: str, header: Header) -> Any:
    if scale in _AHEAD_OF_TAI_S:
        utc = tai = mjd - _AHEAD_OF_TAI_S[scale] / _DAY
        for _ in range(2):
            utc = tai - _LEAPS["tai_utc"][np.maximum(_LEAP_MJD.searchsorted(utc, "right") - 1, 0)] / _DAY
        return utc
    if (zone := _local_zone_s(header) if scale == "LOCAL" else _zone_s(scale)) is not None:
        return mjd - zone / _DAY
    if scale == "LOCAL":
        raise _Unclear("is local time, with no clear offset from UTC")
    raise _Unclear(f"is in TIMESYS = {scale!r}, which is not UTC, TAI, TT, TDB or GPS")


def _reference_mjd(header: Header) -> float | None:
    """The zero of relative times."""
    for name, zero in (("MJDREF", 0.0), ("BJDREF", _JD_AT_MJD_0), ("JDREF", _JD_AT_MJD_0)):
        if whole := first_number(header, name + "I"):
            return whole - zero + (number(header.get(name + "F")) or 0)
        if days := first_number(header, name):
            return days - zero
    return _calendar_mjd(card_text(header, "DATEREF"), clock=False)


def _relative_mjd(values: Any, unit_s: float | None, header: Header) -> Any:
    if not (reference := _reference_mjd(header)):
        return None
    default_s = _unit_s(card_text(header, "TIMEUNIT")) or (_DAY if "BJDREFI" in header else 1.0)
    offset = number(header.get("TIMEOFFS", header.get("TIMEZERO"))) or 0
    return reference + (values * (unit_s or default_s) + offset * default_s) / _DAY


def _absolute_mjd(values: Any, typical: float, label: str) -> Any:
    """Day numbers or Unix seconds, told apart by their size and their label. None if they are neither."""
    label = label.upper()
    if 2.41e6 < typical < 2.5e6:
        return values - _JD_AT_MJD_0
    if offset := re.search(r"(?:JD|DATE|DAY)\w* ?- ?(24\d{5}(?:\.\d+)?)", label):
        return values + (float(offset[1]) - _JD_AT_MJD_0)
    if 1e4 < typical < 1e5:
        return values - 0.5 if re.search("JD|JUL", label) and not re.search("MJD|MOD", label) else values
    if 3e8 < typical < 4.2e9 and re.search("UNIX|POSIX|1970|GPS", label):
        return values / _DAY + (_GPS_EPOCH if "GPS" in label and not re.search("UNIX|1970", label) else _UNIX_EPOCH)
    return None


def _calendar_mjd(text: str, *, clock: bool = True) -> float | None:
    """A date with its time of day, less any offset from UTC that it states."""
    match = _STAMP.fullmatch(text.upper())
    if not match or not match["date"] or (clock and not match["h"]):
        return None
    seconds = _clock_s(match)[0] if match["h"] else 0
    return _day(match["date"], "") + (seconds - (_zone_s(match["zone"] or "") or 0)) / _DAY


def _part(header: Header, key: str) -> str:
    for label in (key.lower(), header.comments[key].lower()):
        if re.search(r"mid(?!night)|avg|average|cent(er|re|ral)|half", label):
            return "middle"
        if re.search(r"start|beg|open|-str$", label):
            return "start"
        if re.search(r"\bend|end$|stop|clos|clsd|finish|received", label):
            return "end"
    return known(header, "part", "start")


def _light_time_s(header: Header, label: str) -> float:
    """How much later than at the telescope a card's time is."""
    label = f"{label} {card_text(header, 'TIMEREF')} {card_text(header, 'TREFPOS')}".upper()
    if not (place := re.search("BARYC|BJD|SOLARSYS|(HELIO|HJD)", label)):
        return 0.0
    for name, unit_s in (("HELIDELT", 1.0),) if place[1] else (("BARYCORR", _DAY), ("BARTDELT", 1.0)):
        if (delay := number(header.get(name))) is not None and "/s" not in header.comments[name]:  # not a velocity
            delay *= _unit_s(header.comments[name]) or unit_s
            if abs(delay) < 600:
                return delay
    raise _Unclear(f"is {'helio' if place[1] else 'bary'}centric, and the correction is not given")


def _date_for(header: Header, keys: tuple[str, ...]) -> tuple[str, str]:
    """The first card that holds a date, and the date."""
    for key in filter(header.__contains__, keys):
        if (match := _STAMP.fullmatch(card_text(header, key).upper())) and match["date"]:
            return key, match["date"]
    raise _Unclear("is a time of day, with no date")


def _read(header: Header, key: str, dates: tuple[str, ...], *, forced: bool = False) -> _Stamp | None:
    """None if the card holds no time of day. A `forced` card is used even without the offsets that it needs."""
    text, comment, part = card_text(header, key).upper(), header.comments[key], _part(header, key)
    label, value, match = f"{key} {comment}", number(text), _STAMP.fullmatch(text)
    rank = _STANDARD if key in ("TSTART", "DATE-BEG", "DATE-OBS") else _START
    mjd, seconds, date_key, day, zone = None, 0.0, "", "", None
    if match and match["h"]:
        (seconds, rounding_s), day, zone = _clock_s(match), match["date"], _zone_s(match["zone"] or "")
    elif value is None or (match and match["date"]):
        return None
    elif key in ("TSTART", "TSTOP") and (mjd := _relative_mjd(value, None, header)) is not None:
        rounding_s = 0.0
    elif re.match("UT|TIME", key) and 0 <= value * (unit_s := _unit_s(comment) or 3600) < _DAY:
        seconds, rounding_s = value * unit_s, _rounding(value) * unit_s
    elif (mjd := _absolute_mjd(value, value, label + " UNIX" * (forced and "GPS" not in label))) is not None:
        rounding_s = _rounding(value) * (_DAY if value < 3e6 else 1)
        if isinstance(header[key], int) and value < 3e6 and not forced:
            return None  # the number of the night
    else:
        return None
    labels = [key, comment]
    if mjd is None:
        if not day:
            date_key, day = _date_for(header, ("DATE-END",) * (part == "end") + dates)
            labels.append(header.comments[date_key])
            if _scale(header, labels[-1]) == "LOCAL" != _scale(header, *labels):
                raise _Unclear(f"has only the local date of {date_key}")
        mjd = _day(day, labels[-1]) + seconds / _DAY
        if date_key and not _has_clock(header, date_key):
            rank = _STANDARD
        if re.fullmatch(r"[0-3]?\d\D\w+\D[0-3]\d", day):  # The year could be at either end.
            rank = _DOUBTFUL
    if not 1e4 < mjd < 1e5:
        return None
    scale = (
        _scale(header, *labels) if zone is None else "UTC" + match["zone"].lstrip("UTCGM") if match and zone else "UTC"
    )
    how, day_only = scale, not day and (mjd % 1 == 0 or (value or 0) % 1 == 0) and not key.startswith("TST")
    try:
        mjd = float(_to_utc(mjd, scale, header))
        if delay_s := _light_time_s(header, label):
            mjd, how = mjd - delay_s / _DAY, f"{scale} less the light time"
    except _Unclear as cause:
        if not forced:
            raise
        how, delay_s = f"taken as it stands, though it {cause}", 0.0
    if rank != _DOUBTFUL and part != "start":
        rank = _MIDDLE if part == "middle" else _END
    if scale == "LOCAL" or (delay_s and key not in ("TSTART", "TSTOP")):
        rank = _DOUBTFUL
    return _Stamp(key, mjd, part, _MIDNIGHT if day_only else rank, rounding_s, how, date_key)


def _has_clock(header: Header, key: str) -> bool:
    """Whether a date card has a time of day of its own, other than midnight."""
    match = _STAMP.fullmatch(card_text(header, key).upper())
    return bool(match and match["h"] and _clock_s(match)[0])


def _is_padded(stamp: _Stamp, stamps: list[_Stamp]) -> bool:
    """Whether a card says midnight only because it holds a date: another has a later time on that day."""
    return stamp.mjd_utc % 1 == 0 and any(
        other.part == stamp.part and _AGREE_S / _DAY < other.mjd_utc - stamp.mjd_utc < 1 for other in stamps
    )


def _on_the_right_day(clock: _Stamp, stamps: list[_Stamp], length_s: float) -> _Stamp:
    """Midnight may fall between a date card and a clock card, and a date may be that of the evening."""
    dated = [stamp for stamp in stamps if not stamp.date_key and stamp.rank < _DOUBTFUL]
    starts = [stamp for stamp in stamps if stamp.part == "start" and stamp.rank != _MIDNIGHT and clock.part != "start"]
    for other in (*dated, *starts):
        days = round(gap := other.middle(length_s) - clock.middle(length_s))
        follows = other.key == clock.date_key or (other.part == "start" != clock.part)
        if abs(days) <= 1 and (follows or abs(gap - days) * _DAY < _SETTLED_S + length_s):
            moved = f", a day {'later' if days > 0 else 'earlier'} to match {other.key}" if days else ""
            return replace(clock, mjd_utc=clock.mjd_utc + days, how=clock.how + moved)
    began = clock.mjd_utc + (_TO_MIDDLE[clock.part] - 0.5) * length_s / _DAY
    late = clock.date_key != "DATE-END" and math.floor(began) < math.floor(clock.mjd_utc)
    return replace(clock, mjd_utc=clock.mjd_utc + late)  # The date is that of the start.


def _stamps(
    header: Header, time_key: str | None = None, dates: tuple[str, ...] = _DATES
) -> tuple[list[_Stamp], list[str]]:
    """Every time in a header, the most trusted first, and why others could not be used."""
    stamps, unclear = [], []
    for key in filter(header.__contains__, dict.fromkeys((time_key, *_KEYS) if time_key else _KEYS)):
        try:
            if stamp := _read(header, key, dates, forced=key == time_key):
                stamps.append(stamp)
        except _Unclear as cause:
            unclear.append(f"{key} {cause}")
        except ValueError:
            unclear.append(f"{key} = {card_text(header, key)} is not a valid time")
    stamps = [replace(stamp, rank=_MIDNIGHT) if _is_padded(stamp, stamps) else stamp for stamp in stamps]
    stamps.sort(key=lambda stamp: stamp.rank)
    if any(stamp.date_key for stamp in stamps):
        length_s = stated_seconds(header) or 0
        for index, stamp in enumerate(stamps):
            stamps[index] = _on_the_right_day(stamp, stamps, length_s) if stamp.date_key else stamp
    return stamps, unclear


def _first(stamps: list[_Stamp], part: str) -> _Stamp | None:
    return next((stamp for stamp in stamps if stamp.part == part), None)


def _between(stamps: list[_Stamp], earlier: str, later: str, most_days: float = 0.5) -> float | None:
    """Seconds from one part of the exposure to another, if the header gives both and they make sense."""
    a, b = _first(stamps, earlier), _first(stamps, later)
    return (b.mjd_utc - a.mjd_utc) * _DAY if a and b and 0 < b.mjd_utc - a.mjd_utc < most_days else None


def _span_s(header: Header, stamps: list[_Stamp], stacked: bool) -> tuple[float | None, bool]:
    """Seconds from start to end, dead time included, and whether an end card gave them."""
    length = stated_seconds(header)
    elapsed, half = (_between(stamps, "start", part, math.inf if stacked else 0.5) for part in ("end", "middle"))
    if elapsed and length is None:
        return elapsed, True
    if elapsed and length is not None and elapsed > length - _AGREE_S:
        # Other end cards are often written after the readout.
        bounded = any(stamp.key in _BOUNDS for stamp in stamps) and elapsed < 10 * length + 60
        if stacked or bounded or (half and abs(2 * half - elapsed) < _AGREE_S):
            return elapsed, True
    if half and (stacked or length is None):
        return 2 * half, False
    return length if length is None else max(length, _duration_s(header, "TELAPSE") or 0), False


def _gap_s(stamp: _Stamp, chosen: _Stamp, span_s: float) -> float:
    """How much later one card puts the exposure than another; 0 if they agree as well as they can."""
    gap = (stamp.middle(span_s) - chosen.middle(span_s)) * _DAY
    return gap if abs(gap) > _AGREE_S + max(stamp.rounding_s, chosen.rounding_s) else 0.0


def _settle(stamps: list[_Stamp], span_s: float) -> _Stamp:
    """The most trusted card. If its equals are far from it, the rest of the header votes."""
    best = stamps[0]
    far = _SETTLED_S + (span_s if best.part != "middle" else 0)  # A nearer card may have its part mislabelled.

    def is_rival(stamp: _Stamp) -> bool:
        gap = abs(_gap_s(stamp, best, span_s))
        zone_apart = stamp.key.startswith("UT") and gap < _DAY and abs((gap + 900) % 1800 - 900) < _AGREE_S
        return gap > far and (stamp.rank == best.rank or zone_apart)

    def votes(one: _Stamp) -> int:
        return sum(abs(_gap_s(stamp, one, span_s)) <= far for stamp in stamps if stamp.rank != _MIDNIGHT)

    if rivals := list(filter(is_rival, stamps)):
        best, *others = sorted([best, *rivals], key=votes, reverse=True)
        for other in others:
            if votes(other) == votes(best) and abs(gap := _gap_s(other, best, span_s)) > far:
                raise InputError(
                    f"{best.name} and {other.name} disagree by {_spelled(abs(gap))}, and nothing settles it. {_WAY_OUT}"
                )
    if best.rounding_s > 1:
        return next((stamp for stamp in stamps if stamp.rounding_s <= 1 and not _gap_s(stamp, best, span_s)), best)
    return best


def _spelled(seconds: float) -> str:
    size, unit = next(pair for pair in ((_DAY, "d"), (3600, "h"), (60, "min"), (0, "s")) if abs(seconds) >= 2 * pair[0])
    return f"{seconds / (size or 1):.1f} {unit}"


def _candidates(header: Header, time_key: str | None, primary: Header | None) -> tuple[list[_Stamp], list[_Stamp]]:
    """The times to choose among, and all the times."""
    match = _STAMP.fullmatch(card_text(header, time_key).upper()) if time_key else None
    bare_date = time_key if match and match["date"] and not _has_clock(header, time_key or "") else None
    stamps, unclear = _stamps(header, time_key, (bare_date,) if bare_date else _DATES)
    if time_key:
        choices = [stamp for stamp in stamps if stamp.key == time_key or stamp.date_key == time_key == bare_date]
        choices, unclear = choices[:1], [cause for cause in unclear if bare_date or cause.startswith(f"{time_key} ")]
    elif not stamps and primary is not None:
        choices = stamps = _stamps(primary)[0]
    else:
        # WCS libraries make MJD-OBS from a DATE-OBS that has no time of day.
        dated = re.fullmatch(r"[\d/-]{8,10}", card_text(header, "DATE-OBS"))
        choices = [stamp for stamp in stamps if stamp.rank != _MIDNIGHT or not dated]
    if choices:
        return choices, stamps
    looked = f"looked for {time_key or 'MJD-AVG, DATE-AVG, DATE-OBS, MJD-OBS, JD and others'}"
    raise InputError(f"no observation time ({unclear[0] if unclear else looked}). {_WAY_OUT}")


def mid_exposure(header: Header, time_key: str | None, primary: Header | None = None) -> tuple[float, str]:
    """Return MJD UTC at mid-exposure, and a note on how it was read. `primary` is for a header with no usable time."""
    choices, stamps = _candidates(header, time_key.strip().upper() if time_key else None, primary)
    count, for_one = _stack(header)
    span_s, has_end = _span_s(header, stamps, count > 1)
    if count > 1 and not time_key:
        least_s = (stated_seconds(header) or 0) * (count if for_one else 1)
        ended_early = (_between(stamps, "start", "end") or least_s) < 0.75 * least_s
        if ended_early or (any(stamp.part != "middle" for stamp in stamps) and (span_s or 0) < 0.75 * least_s):
            raise InputError(f"a stack of {count} exposures, whose time cards describe only one of them. {_WAY_OUT}")
    chosen = _settle(choices, span_s or 0)
    notes = [f"time from {chosen.name} ({chosen.how}, {chosen.part} of the exposure)"]
    if has_end and chosen.part == "start" and (end := _first(stamps, "end")):
        notes[0] += f" and {end.key}"
    elif span_s is None and chosen.part != "middle":
        notes.append("no exposure time, so this was taken for the middle")
    elif count > 1 and not has_end and not time_key:
        notes.append(f"taken to cover this stack of {count}")
    for stamp in stamps:
        if gap := _gap_s(stamp, chosen, span_s or 0):
            notes.append(f"{stamp.key} disagrees ({_spelled(abs(gap))} {'later' if gap > 0 else 'earlier'})")
    return chosen.middle(span_s or 0), "; ".join(notes)


def _column_mjd(values: NDArray, label: str, unit: str, header: Header) -> NDArray:
    finite = values[np.isfinite(values)]
    typical, unit_s = float(np.median(finite)) if finite.size else np.nan, _unit_s(unit)
    stated = re.search(r"(?i)MJD|UNIX|- ?24\d{5}", label) or 2.41e6 < typical < 2.5e6
    mjd = _absolute_mjd(values, typical, label) if stated else None
    if mjd is None:
        mjd = _relative_mjd(values, unit_s or (_DAY if "JD" in label.upper() else None), header)
    if mjd is None and (typical > 3e8 or unit_s in (None, _DAY)):
        mjd = _absolute_mjd(values, typical, label + " UNIX" * ("GPS" not in label.upper()))
    if mjd is None or not np.all((mjd > 1e4) & (mjd < 1e5) | ~np.isfinite(mjd)):
        raise _Unclear("is not MJD, JD or Unix time, and no MJDREF makes it one")
    return mjd


def to_mjd_utc(values: ArrayLike, *, column: str, unit: str, header: Header) -> NDArray:
    """A table's column of times, NaN where blank. Light time to the barycentre is not taken off."""
    array, label = np.asarray(values), f"{column} {unit}".strip()
    texts = [text.strip() for text in array.astype(str).ravel()] if array.dtype.kind in "SUOM" else []
    scale = _scale(header, column.upper().removesuffix("_TIME"), unit.upper())
    try:
        if any(":" in text for text in texts):
            mjd = np.array([_calendar_mjd(text) for text in texts], float)
            zoned = [bool((match := _STAMP.fullmatch(text.upper())) and match["zone"]) for text in texts]
            if np.isnan(mjd).all():
                raise _Unclear("holds no dates with a time of day")
            return (mjd if all(zoned) else np.where(zoned, mjd, _to_utc(mjd, scale, header))).reshape(array.shape)
        numbers = np.array(list(map(number, texts)), float).reshape(array.shape) if texts else array.astype(float)
        if array.dtype.str[1:] == "f4" and (numbers > 1e4).any() and not _reference_mjd(header):
            raise _Unclear("is in single precision, which rounds a time to minutes")
        if re.search("(?i)BJD|BTJD|BKJD", label) and scale == "UTC" and "UT" not in label.upper():
            scale = _scale(header) if "TIMESYS" in header else "TDB"
        mjd = _column_mjd(numbers, label, unit, header)
        if "GPS" in label.upper() and np.nanmax(numbers) > 3e8:
            scale = "GPS"
        return _to_utc(mjd, scale, header)
    except ValueError as cause:
        reason = cause if isinstance(cause, _Unclear) else f"holds an invalid time ({cause})"
        raise InputError(f"column {column} {reason}. Name another with --time-key.") from cause
