"""Who observed, where and with what: the TOML header of an ADES file, as people type it."""

import difflib
import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import astropy.units as u

from xstack.errors import InputError
from xstack.paths import Location
from xstack.recipes.recipe import load_toml

Header = dict[str, Any]  # by the names in KEYS
ROVING = ("247", "270")
POSITION = ("longitude", "latitude", "altitude")
# The Minor Planet Center adds to these lists, so a value that is not in them earns only a note.
CATALOGUES = "Gaia3 Gaia3E Gaia2 Gaia1 Gaia_Int PS1_DR1 PS1_DR2 ATLAS2 UCAC5 UCAC4 URAT1 2MASS NOMAD PPMXL UBSC"
BANDS = "Lu Lg Lr Li Lz Ly VR Vj Rc Ic Bj Uj Sg Sr Si Sz Pg Pr Pi Pz Pw Py Ao Ac G Gb Gr W"
OLD_BANDS = "U B V R I g r i z w y o c J H K Y"
_QUOTES = 'Text and codes need straight quotes, as in mpcCode = "005"'
_CONTROL = re.compile(r"[\s\x00-\x1f\x7f-\x9f\ufeff\ufffe\uffff]+")
_CODE = re.compile(r"[A-Z]?\d{1,4}|XXX", re.IGNORECASE | re.ASCII)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _one_line(value: Any) -> str:
    """ADES allows a vertical bar nowhere, even in XML."""
    if type(value) not in (str, int):
        raise InputError("text in quotes")
    return _CONTROL.sub(" ", str(value).replace("|", "/")).strip()


def _text(value: Any, width: int = 100) -> str:
    text = _one_line(value[0] if isinstance(value, list) and len(value) == 1 else value)
    if not 0 < len(text) <= width:
        raise InputError(f"text of 1 to {width} characters")
    return text


def _items(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [line for item in items if _one_line(item) for line in str(item).splitlines() if _one_line(line)]


def _names(value: Any) -> list[str]:
    """
    >>> _names(["A. One, B. Two", "Three, C."])
    ['A. One', 'B. Two', 'Three, C.']
    """
    names: list[str] = []
    for item in _items(value):
        parts = re.split("[,;]", item)
        names += parts if all(len(part.split()) > 1 for part in parts) else [item]
    return list(map(_text, names))


def _lines(value: Any) -> list[str]:
    return [line for item in _items(value) for line in textwrap.wrap(_one_line(item), 100)]


def _number(value: Any, low: float, high: float, unit: str = "") -> float:
    with suppress(TypeError, ValueError):
        given = u.Quantity(re.sub(r"(?i)^f/|-(?=[cm]?m$)", "", str(value).strip()))
        if low <= (number := float(given.to_value(unit) if given.unit != u.one else given.value)) <= high:
            return round(number, 9)
    raise InputError(f"a number from {low:g} to {high:g} {unit}".strip())


def _count(value: Any) -> int:
    if str(value) not in ("1", "2", "3"):
        raise InputError("1, 2 or 3")
    return int(value)


def site_code(value: Any) -> str:
    """
    >>> site_code(5), site_code("g96")
    ('005', 'G96')
    """
    return str(value).strip().upper().zfill(3)


def _site(value: Any) -> str:
    if not re.fullmatch("[A-Z0-9]{3,4}", code := site_code(value)) or type(value) not in (str, int):
        raise InputError('an observatory code, like "688" or "G96"')
    return code


def _catalogue(value: Any) -> str:
    def stem(name: str) -> str:
        return re.sub("dr|refcat", "", _plain(name)).replace("gaiae3", "gaia3e")

    name = {stem(name): name for name in (*CATALOGUES.split(), "UNK")}.get(stem(str(value)), str(value).strip())
    if not re.fullmatch(r"[\w.]{1,8}", name, re.ASCII) or not isinstance(value, str):
        raise InputError(f"the Minor Planet Center's name for a catalogue, such as {CATALOGUES.replace(' ', ', ')}")
    return name


def _band(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w{1,3}", band := value.strip(), re.ASCII):
        raise InputError(f"the Minor Planet Center's name for a band, such as {BANDS.replace(' ', ', ')}")
    # A single letter's case tells bands apart.
    return {name.lower(): name for name in BANDS.split() if len(name) > 1}.get(band.lower(), band)


def _mode(value: Any) -> str:
    if (mode := str(value).strip().upper().replace("CMOS", "CMO")) not in ("CCD", "CMO", "VID", "TDI"):
        raise InputError("CCD, CMO, VID or TDI")
    return mode


@dataclass(frozen=True)
class Key:
    read: Callable[[Any], Any]  # Its InputError says what was expected.
    spellings: str = ""
    required: bool = False


def _within(low: float, high: float, unit: str = "") -> Callable[[Any], float]:
    return partial(_number, low=low, high=high, unit=unit)


_short = partial(_text, width=25)
CONTEXT = {
    "observatory.mpcCode": Key(_site, "mpcCode site stn station code obsCode observatoryCode siteCode", required=True),
    "observatory.name": Key(_text, "observatory siteName"),
    "submitter.name": Key(_text, "submitter contact", required=True),
    "submitter.institution": Key(_text, "institution affiliation"),
    "observers.name": Key(_names, "observers observer observerName observersNames"),
    "measurers.name": Key(_names, "measurers measurer measurerName measurersNames", required=True),
    "telescope.name": Key(_text, "telescope"),
    "telescope.design": Key(partial(_text, width=35), "design telescopeType", required=True),
    "telescope.aperture": Key(_within(0.001, 50, "m"), "aperture aperture_m telescopeAperture_m", required=True),
    "telescope.detector": Key(_short, "detector", required=True),
    "telescope.fRatio": Key(_within(0.1, 1000), "fRatio focalRatio"),
    "telescope.filter": Key(_short, "filter"),
    "telescope.arraySize": Key(_short, "arraySize"),
    "telescope.pixelScale": Key(_within(0.001, 1000, "arcsec"), "pixelScale"),
    "software.astrometry": Key(_text, "software astrometry"),
    "software.fitOrder": Key(_short, "fitOrder"),
    "software.photometry": Key(_text, "photometry"),
    "software.objectDetection": Key(_text, "objectDetection"),
    "coinvestigators.name": Key(_names, "coinvestigators coinvestigator coinvestigatorsNames"),
    "collaborators.name": Key(_names, "collaborators collaborator collaboratorsNames"),
    "fundingSource": Key(_text, "funding fundingSourceName"),
    "comment.line": Key(_lines, "comment comments commentLines"),
}
KEYS = {
    **CONTEXT,
    "astCat": Key(_catalogue, "catalog catalogue astrometryCatalog astrometryCatalogue astrometricCatalog"),
    "photCat": Key(_catalogue, "photometryCatalog photometryCatalogue photometricCatalog"),
    "band": Key(_band),
    "mode": Key(_mode),
    "astrometricError": Key(_within(0.01, 60, "arcsec"), "astrometricError_arcsec astrometryError astError rmsFit"),
    "minPositions": Key(_count),
    "longitude": Key(_within(-180, 360, "deg"), "lon"),
    "latitude": Key(_within(-90, 90, "deg"), "lat"),
    "altitude": Key(_within(-500, 50_000, "m"), "alt elevation height"),
}
_SPELLINGS = {_plain(each): name for name, key in KEYS.items() for each in (name, *key.spellings.split())}


def _leaves(table: dict[str, Any], section: str = "") -> Iterator[tuple[str, str, Any]]:
    """Each value that is not blank, with its key and the name of the table that holds it."""
    for key, value in table.items():
        tables = value if isinstance(value, list) else [value]
        if all(isinstance(each, dict) for each in tables):
            for each in tables:
                yield from _leaves(each, key)
        elif str(value).strip():
            yield section, key, value


def _meaning(section: str, key: str, value: Any) -> str:
    if _plain(key) == "observatory" and _CODE.fullmatch(str(value).strip()):
        return "observatory.mpcCode"
    # TOML puts a key at the foot of the file into the last table, so a key's own name is enough.
    spelt = (_plain(section + key), _plain(key))
    for name in filter(None, map(_SPELLINGS.get, spelt)):
        return name
    guesses = [guess for each in spelt[::-1] for guess in difflib.get_close_matches(each, _SPELLINGS, 1, 0.75)]
    hint = f"Did you mean {_SPELLINGS[guesses[0]]}?" if guesses else f"The keys are {', '.join(KEYS)}."
    raise InputError(f"unknown key {f'{section}.{key}'.lstrip('.')!r}. {hint}")


def _values(document: dict[str, Any]) -> Header:
    header: Header = {}
    for section, key, given in _leaves(document):
        name = _meaning(section, key, given)
        try:
            value = KEYS[name].read(given)
        except InputError as error:
            raise InputError(f"{name} must be {error}, not {given!r:.120}.") from None
        if isinstance(value, list):
            header[name] = header.get(name, []) + value
        elif header.setdefault(name, value) != value:
            raise InputError(f"{name} is given twice, as {header[name]!r} and {value!r}. Keep one.")
    return {name: value for name, value in header.items() if value != []}


def read_header(path: Location, site: str | None = None) -> Header:
    """`site` stands in for a code that the file does not give."""
    document = load_toml(path, "header", _QUOTES)
    try:
        header = ({"observatory.mpcCode": site} if site else {}) | _values(document)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    needed = [name for name, key in KEYS.items() if key.required]
    needed += POSITION if header.get("observatory.mpcCode") in ROVING else ()
    if missing := [name for name in needed if name not in header]:
        raise InputError(f"{path}: ADES needs {', '.join(missing)}. Add a line for each, like {missing[0]} = ...")
    return header
