"""What a header says of a raw image: where its overscan lies, and which corrections are made already."""

import re

import numpy as np
from astropy.io.fits import Header

from xstack.cube.boxes import Box
from xstack.cube.frame import CALIBRATIONS

_SECTION = re.compile(r"\[?(\d+):(\d+),(\d+):(\d+)\]?")
_DATA = ("TRIMSEC", "TSEC", "TRIM", "DATASEC", "DSEC")
_OVERSCAN = ("BIASSEC", "BSEC", "BIAS", "OVERSCAN", "OVRSCAN", "OSCANSEC", "OVERSEC", "OSEC")
_KEY = re.compile(rf"({'|'.join(_DATA + _OVERSCAN)})_?([A-Z]{{0,2}}|\d+)")
_NARROWEST_MARGIN = 4

_DONE_KEYS = {
    "bias": "ZEROCOR ZEROCORR BIASCOR BIASCORR BIASSUB BIAS_SUB SUBBIAS SUBTRACT_BIAS DEBIASED DESBIAS L1STATBI",
    "dark": "DARKCOR DARKCORR DARKSUB DARK_SUB SUBDARK SUBTRACT_DARK S_DARK L1STATDA",
    "flat": "FLATCOR FLATCORR FLAT_COR FLAT_DIV FLATDIV FLAT_CORRECT S_FLAT DESFLAT L1STATFL",
}
_NOT_DONE = re.compile(r"(|0|0\.0|f|n|n/a|false|tbd|unknown|perform)$|(no|not|none|omit\w*|skip\w*)\b")
_REDUCED = re.compile(r"instcal|resampled|stack|skysub|reduced|calibrated")
_HISTORY_WORDS = {"bias": r"bias|\bzero(?! ?-?point)", "dark": "dark", "flat": "flat"}


def _sections(header: Header) -> dict[str, dict[str, Box]]:
    """For each amplifier's suffix, its sections by keyword."""
    found: dict[str, dict[str, Box]] = {}
    for key in header:
        if (name := _KEY.fullmatch(key)) and (numbers := _SECTION.fullmatch(str(header[key]).replace(" ", ""))):
            (x0, x1), (y0, y1) = (sorted(map(int, numbers.group(first, first + 1))) for first in (1, 3))
            if x1 and y1:  # [0:0,0:0] stands for an amplifier that is not in use.
                found.setdefault(name[2], {})[name[1]] = Box(y0 - 1, y1, x0 - 1, x1)
    return found


def _overlap(first: Box, second: Box) -> bool:
    return bool(first.meets(np.array([second]))[0])


def _largest_beside(box: Box, shape: tuple[int, int]) -> Box:
    sides = [
        box._replace(x0=0, x1=box.x0),
        box._replace(x0=box.x1, x1=shape[1]),
        box._replace(y0=0, y1=box.y0),
        box._replace(y0=box.y1, y1=shape[0]),
    ]
    return max(sides, key=lambda side: side.shape[0] * side.shape[1])


def _pair(sections: dict[str, Box], shape: tuple[int, int], alone: bool) -> tuple[Box, Box] | None:
    """One amplifier's data and overscan. Where it is the only one, either implies the other."""
    if any(min(box) < 0 or box.y1 > shape[0] or box.x1 > shape[1] for box in sections.values()):
        return None
    data, strips = ([sections[key] for key in keys if key in sections] for keys in (_DATA, _OVERSCAN))
    if alone and not data:
        side = _largest_beside(strips[0], shape)
        data = [side._replace(y0=0, y1=shape[0]) if side.y0 == strips[0].y0 else side._replace(x0=0, x1=shape[1])]
    elif alone and not strips and min((margin := _largest_beside(data[0], shape)).shape) >= _NARROWEST_MARGIN:
        strips = [margin]
    return next(((box, strip) for box in data for strip in strips if min(box.shape) and not _overlap(box, strip)), None)


def amplifiers(header: Header, shape: tuple[int, int]) -> list[list[list[int]]]:
    """Each amplifier's data and overscan, if the cards fit the image. The pixels have yet to bear them out."""
    sections = _sections(header)
    whole = [sections.pop("")] if "" in sections else []
    parts = list(sections.values())
    for group in (parts, whole) if len(parts) > 1 else (whole, parts):
        pairs = [pair for one in group if (pair := _pair(one, shape, len(group) == 1))]
        clashes = sum(_overlap(data, box) for data, _ in pairs for other in pairs for box in other) > len(pairs)
        if pairs and len(pairs) == len(group) and not clashes:
            return [[list(box) for box in pair] for pair in pairs]
    return []


def _in_history(header: Header, step: str) -> bool:
    return any(
        re.search(_HISTORY_WORDS[step], line)
        and re.search("applied|subtracted|corrected|complete|divided|fielded", line)
        and not re.search(r"\b(no|not|without|uncorrected|incomplete|overscan w|level)\b", line)
        for line in (str(line).lower() for line in header.get("HISTORY", ()))
    )


def applied(header: Header) -> list[str]:
    """The corrections that the header says are made."""

    def text(key: str) -> str:
        return str(header.get(key) or "").strip().lower()

    if _REDUCED.match(text("PROCTYPE")) or _REDUCED.match(text("CAL_LVL")):
        return list(CALIBRATIONS)
    letters = text("CALSTAT") if re.fullmatch("[bdfm ]+", text("CALSTAT")) else ""
    return [
        step
        for step, keys in _DONE_KEYS.items()
        if step[0] in letters
        or any(not _NOT_DONE.match(text(key)) for key in keys.split())
        or _in_history(header, step)
    ]
