"""The middle of an exposure, as MJD UTC: every card that tells it, and which to trust."""

import math
import re
from dataclasses import dataclass, replace

from astropy.io.fits import Header

from xstack.cube.cards import card_text, number
from xstack.cube.clocks import (
    STAMP,
    WAY_OUT,
    UnclearError,
    absolute_mjd,
    clock_seconds,
    day_of,
    light_time_seconds,
    relative_mjd,
    rounding_of,
    scale_of,
    to_utc,
    zone_seconds,
)
from xstack.cube.instruments import known
from xstack.cube.lengths import DAY, duration_seconds, stack_cards, stated_seconds, total_seconds, unit_seconds
from xstack.errors import InputError

_AGREE_S = 2.0
_SETTLED_S = 90.0  # more than any mix-up of time scales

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
_TO_MIDDLE = {"start": 0.5, "middle": 0.0, "end": -0.5}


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
        return self.mjd_utc + _TO_MIDDLE[self.part] * span_s / DAY


def _part(header: Header, key: str) -> str:
    for label in (key.lower(), header.comments[key].lower()):
        if re.search(r"mid(?!night)|avg|average|cent(er|re|ral)|half", label):
            return "middle"
        if re.search(r"start|beg|open|-str$", label):
            return "start"
        if re.search(r"\bend|end$|stop|clos|clsd|finish|received", label):
            return "end"
    return known(header, "part", "start")


def _date_for(header: Header, keys: tuple[str, ...]) -> tuple[str, str]:
    """The first card that holds a date, and the date."""
    for key in filter(header.__contains__, keys):
        if (match := STAMP.fullmatch(card_text(header, key).upper())) and match["date"]:
            return key, match["date"]
    raise UnclearError("is a time of day, with no date")


def _read(header: Header, key: str, dates: tuple[str, ...], *, forced: bool = False) -> _Stamp | None:
    """None if the card holds no time of day. A `forced` card is used even without the offsets that it needs."""
    text, comment, part = card_text(header, key).upper(), header.comments[key], _part(header, key)
    label, value, match = f"{key} {comment}", number(text), STAMP.fullmatch(text)
    rank = _STANDARD if key in ("TSTART", "DATE-BEG", "DATE-OBS") else _START
    mjd, seconds, date_key, day, zone = None, 0.0, "", "", None
    if match and match["h"]:
        (seconds, rounding_s), day, zone = clock_seconds(match), match["date"], zone_seconds(match["zone"] or "")
    elif value is None or (match and match["date"]):
        return None
    elif key in ("TSTART", "TSTOP") and (mjd := relative_mjd(value, None, header)) is not None:
        rounding_s = 0.0
    elif re.match("UT|TIME", key) and 0 <= value * (unit_s := unit_seconds(comment) or 3600) < DAY:
        seconds, rounding_s = value * unit_s, rounding_of(value) * unit_s
    elif (mjd := absolute_mjd(value, value, label + " UNIX" * (forced and "GPS" not in label))) is not None:
        rounding_s = rounding_of(value) * (DAY if value < 3e6 else 1)
        if isinstance(header[key], int) and value < 3e6 and not forced:
            return None  # the number of the night
    else:
        return None
    labels = [key, comment]
    if mjd is None:
        if not day:
            date_key, day = _date_for(header, ("DATE-END",) * (part == "end") + dates)
            labels.append(header.comments[date_key])
            if scale_of(header, labels[-1]) == "LOCAL" != scale_of(header, *labels):
                raise UnclearError(f"has only the local date of {date_key}")
        mjd = day_of(day, labels[-1]) + seconds / DAY
        if date_key and not _has_clock(header, date_key):
            rank = _STANDARD
        if re.fullmatch(r"[0-3]?\d\D\w+\D[0-3]\d", day):  # The year could be at either end.
            rank = _DOUBTFUL
    if not 1e4 < mjd < 1e5:
        return None
    scale = (
        scale_of(header, *labels)
        if zone is None
        else "UTC" + match["zone"].lstrip("UTCGM")
        if match and zone
        else "UTC"
    )
    how, day_only = scale, not day and (mjd % 1 == 0 or (value or 0) % 1 == 0) and not key.startswith("TST")
    try:
        mjd = float(to_utc(mjd, scale, header))
        if delay_s := light_time_seconds(header, label):
            mjd, how = mjd - delay_s / DAY, f"{scale} less the light time"
    except UnclearError as cause:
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
    match = STAMP.fullmatch(card_text(header, key).upper())
    return bool(match and match["h"] and clock_seconds(match)[0])


def _is_padded(stamp: _Stamp, stamps: list[_Stamp]) -> bool:
    """Whether a card says midnight only because it holds a date: another has a later time on that day."""
    return stamp.mjd_utc % 1 == 0 and any(
        other.part == stamp.part and _AGREE_S / DAY < other.mjd_utc - stamp.mjd_utc < 1 for other in stamps
    )


def _on_the_right_day(clock: _Stamp, stamps: list[_Stamp], length_s: float) -> _Stamp:
    """Midnight may fall between a date card and a clock card, and a date may be that of the evening."""
    dated = [stamp for stamp in stamps if not stamp.date_key and stamp.rank < _DOUBTFUL]
    starts = [stamp for stamp in stamps if stamp.part == "start" and stamp.rank != _MIDNIGHT and clock.part != "start"]
    for other in (*dated, *starts):
        days = round(gap := other.middle(length_s) - clock.middle(length_s))
        follows = other.key == clock.date_key or (other.part == "start" != clock.part)
        if abs(days) <= 1 and (follows or abs(gap - days) * DAY < _SETTLED_S + length_s):
            moved = f", a day {'later' if days > 0 else 'earlier'} to match {other.key}" if days else ""
            return replace(clock, mjd_utc=clock.mjd_utc + days, how=clock.how + moved)
    began = clock.mjd_utc + (_TO_MIDDLE[clock.part] - 0.5) * length_s / DAY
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
        except UnclearError as cause:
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
    return (b.mjd_utc - a.mjd_utc) * DAY if a and b and 0 < b.mjd_utc - a.mjd_utc < most_days else None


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
    return length if length is None else max(length, duration_seconds(header, "TELAPSE") or 0), False


def _gap_s(stamp: _Stamp, chosen: _Stamp, span_s: float) -> float:
    """How much later one card puts the exposure than another; 0 if they agree as well as they can."""
    gap = (stamp.middle(span_s) - chosen.middle(span_s)) * DAY
    return gap if abs(gap) > _AGREE_S + max(stamp.rounding_s, chosen.rounding_s) else 0.0


def _settle(stamps: list[_Stamp], span_s: float) -> _Stamp:
    """The most trusted card. If its equals are far from it, the rest of the header votes."""
    best = stamps[0]
    far = _SETTLED_S + (span_s if best.part != "middle" else 0)  # A nearer card may have its part mislabelled.

    def is_rival(stamp: _Stamp) -> bool:
        gap = abs(_gap_s(stamp, best, span_s))
        zone_apart = stamp.key.startswith("UT") and gap < DAY and abs((gap + 900) % 1800 - 900) < _AGREE_S
        return gap > far and (stamp.rank == best.rank or zone_apart)

    def votes(one: _Stamp) -> int:
        return sum(abs(_gap_s(stamp, one, span_s)) <= far for stamp in stamps if stamp.rank != _MIDNIGHT)

    if rivals := list(filter(is_rival, stamps)):
        best, *others = sorted([best, *rivals], key=votes, reverse=True)
        for other in others:
            if votes(other) == votes(best) and abs(gap := _gap_s(other, best, span_s)) > far:
                raise InputError(
                    f"{best.name} and {other.name} disagree by {_spelled(abs(gap))}, and nothing settles it. {WAY_OUT}"
                )
    if best.rounding_s > 1:
        return next((stamp for stamp in stamps if stamp.rounding_s <= 1 and not _gap_s(stamp, best, span_s)), best)
    return best


def _spelled(seconds: float) -> str:
    size, unit = next(pair for pair in ((DAY, "d"), (3600, "h"), (60, "min"), (0, "s")) if abs(seconds) >= 2 * pair[0])
    return f"{seconds / (size or 1):.1f} {unit}"


def _candidates(header: Header, time_key: str | None, primary: Header | None) -> tuple[list[_Stamp], list[_Stamp]]:
    """The times to choose among, and all the times."""
    match = STAMP.fullmatch(card_text(header, time_key).upper()) if time_key else None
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
    raise InputError(f"no observation time ({unclear[0] if unclear else looked}). {WAY_OUT}")


def mid_exposure(header: Header, time_key: str | None, primary: Header | None = None) -> tuple[float, str]:
    """Return MJD UTC at mid-exposure, and a note on how it was read. `primary` is for a header with no usable time."""
    choices, stamps = _candidates(header, time_key.strip().upper() if time_key else None, primary)
    count, for_one = stack_cards(header)
    span_s, has_end = _span_s(header, stamps, count > 1)
    if count > 1 and not time_key:
        least_s = (stated_seconds(header) or 0) * (count if for_one else 1)
        ended_early = (_between(stamps, "start", "end") or least_s) < 0.75 * least_s
        if ended_early or (any(stamp.part != "middle" for stamp in stamps) and (span_s or 0) < 0.75 * least_s):
            raise InputError(f"a stack of {count} exposures, whose time cards describe only one of them. {WAY_OUT}")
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


def exposure_seconds(header: Header) -> float | None:
    if stack_cards(header)[1]:
        return total_seconds(header)
    if (length := stated_seconds(header)) is not None:
        return length
    span = _between(_stamps(header)[0], "start", "end")
    return round(span, 3) if span else None
