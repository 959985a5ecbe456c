"""The length of an exposure, or of a stack of them, from its header."""

import re

from astropy.io.fits import Header

from xstack.cube.cards import card_text, first_number, number
from xstack.cube.instruments import known

DAY = 86400.0
_LENGTHS = (
    *("EXPTIME", "XPOSURE", "EFFEXPTM", "EXP_TIME", "EXP-TIME", "EXPOSURE", "AEXPTIME", "EXPDUR", "TRUITIME"),
    *("ITIME", "INTTIME", "ELAPTIME", "ONTIME", "TELAPSE"),
)
_TOTALS = ("TOTALEXP", "TOTEXP", "LIVETIME", "TEXPTIME")
_SECONDS = {
    r"s|secs?|seconds?": 1.0,
    r"ms|msecs?|milli-?sec\w*": 1e-3,
    r"us|usecs?|micro-?sec\w*": 1e-6,
    r"min|minutes?": 60.0,
    r"h|hrs?|hours?": 3600.0,
    r"d|days?": DAY,
}
_UNIT = re.compile(r"(?<![a-z'/])(?:" + "|".join(f"({unit})" for unit in _SECONDS) + r")(?![a-z/])")


def unit_seconds(text: str) -> float | None:
    """The first unit of time that a text names, in seconds."""
    match = _UNIT.search(text.lower())
    return list(_SECONDS.values())[(match.lastindex or 1) - 1] if match else None


def duration_seconds(header: Header, key: str) -> float | None:
    if not (text := card_text(header, key)):
        return None
    digits, comment = text.rstrip("abcdefghijklmnopqrstuvwxyz "), header.comments[key]
    unit = unit_seconds(text[len(digits) :]) or unit_seconds(comment)
    if unit is None and re.search(r"(?i)\b(number|id|counter)\b", comment):
        return None
    if unit is None and key in ("XPOSURE", "TELAPSE"):
        unit = unit_seconds(card_text(header, "TIMEUNIT"))
    length = number(digits)
    return length * (unit or 1) if length is not None and 0 <= length * (unit or 1) < 1e7 else None


def _stated_length(header: Header) -> tuple[str, float | None]:
    """The keyword of the exposure time, and the seconds that it gives, with the camera's own coadds."""
    lengths = [(key, length) for key in _LENGTHS if (length := duration_seconds(header, key)) is not None]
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


def stack_cards(header: Header) -> tuple[int, bool]:
    """How many exposures were combined, and whether the exposure time is that of only one."""
    listed = 0
    while f"PROV{listed + 1:04d}" in header or f"IMCMB{listed + 1:03d}" in header:
        listed += 1
    count = int(first_number(header, "NCOMBINE", "STACKCNT", "NSTACK", "SNAPSHOT") or listed or 1)
    key, length = _stated_length(header) if count > 1 else ("", None)
    if not length or re.search(r"(?i)total|\bsum", header.comments[key]):
        return count, False
    if total := total_seconds(header):
        return count, total > 1.5 * length
    return count, listed > 1 or _is_for_one(header, key)  # Tools that list their inputs copy the first one's cards.


def total_seconds(header: Header) -> float | None:
    return next((total for key in _TOTALS if (total := duration_seconds(header, key))), None)
