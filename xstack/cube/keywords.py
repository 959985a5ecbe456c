"""What the keywords of a header say, apart from the time and the WCS."""

import math
import re

from astropy.io.fits import Header

from xstack.cube.cards import card_text, first_number, number
from xstack.cube.frame import SCIENCE
from xstack.cube.instruments import known
from xstack.cube.lengths import stated_seconds
from xstack.cube.times import exposure_seconds

# In order of trust, each with whether it is for one count a second where its comment does not say.
_ZERO_POINTS = {
    **dict.fromkeys(("MAGZP", "MAGZERO", "PHOTZP", "FLUXMAG0", "ZPAPPROX", "ZPTMAG", "ZEROPT", "ZEROPNT"), False),
    **dict.fromkeys(("ZP", "ZPMAG", "MAGZEROP"), False),
    **dict.fromkeys(("MAGZPT", "L1ZP", "ZMAG", "PHOT_C"), True),
}
_EXTINCTIONS = {"MAGZPT": "EXTINCT", "PHOT_C": "PHOT_K"}  # of zero points that hold at the zenith
_AB_OF_1_JY = 8.9
_JANSKYS = {"Jy": 1.0, "MJy": 1e6, "mJy": 1e-3, "uJy": 1e-6, "nJy": 1e-9, "njy": 1e-9, "jy": 1.0, "JY": 1.0}
_PREFIXES = {"mega": "M", "milli": "m", "micro": "u", "nano": "n"}
_PER_SECOND = r"/ ?s(ec(ond)?)?\b|per[ _]s(ec(ond)?)?\b|\bs(ec)?(\*\*|\^)?\(?-1|\bcps\b"
_WIDTHS = ("FWHM", "PSF_FWHM", "PSFFWHM", "PSF-FWHM", "FWHM_PX", "FWHMPIX", "L1FWHM", "SEEING")
_TYPES = (
    *("IMAGETYP", "OBSTYPE", "IMGTYPE", "IMGTYP", "IMAGTYPE", "IMTYPE", "FRAME", "FRAMETYP", "EXPTYPE", "EXP_TYPE"),
    *("DATA-TYP", "OBS-TYPE", "OBS_TYPE", "KOAIMTYP", "FLAVOR", "ESO DPR TYPE", "ESO DPR TECH", "ESO PRO CATG"),
)
_KINDS = {
    "dark": r"(master)?(flat)?dark(flat)?s?(frame|field|current)?",
    "bias": r"(master|super)?(bias(es)?|zeros?)(frame)?",
    "flat": r"(master|super|sky|dome|twi|twilight|lamp|screen|int|d|s|t)?flats?(field|frame)?",
    "focus frame": r"(auto)?focus",
    "arc": r"arcs?|comp|comparison|wave|wavecal|lamp|thar",
    "spectrum": r"spec|spectrum|spectra|spectroscop\w+|echelle|grism|wfss|ifu|mos|lss",
    "fringe frame": r"(master)?fringe",
    "mask": r"bpm|badpix\w*",
}
_QUALIFIERS = r"master|frames?|fields?|images?|sky|dome|twi|twil|twilight|dawn|dusk|morning|evening|lamp|on|off|flat"
_FILTERS = ("FILTER", "FILTNAME", "FILTNAM", "FILTER01", "ESO INS FILT NAME", "ESO INS FILT1 NAME", "FILTERS", "BAND")
_COLOURS = {"lum": "L", "luminance": "L", "red": "R", "green": "G", "blue": "B", "halpha": "HA"}
_EMPTY = r"(clear|open|empty|blank|air)\d*[ls]?|none|notpresent|no ?filter|n/?a|unknown|undefined|-+"


def _unit(header: Header) -> str:
    return card_text(header, "BUNIT")


def _is_rate(header: Header) -> bool:
    return bool(re.search(_PER_SECOND, _unit(header).lower()))


def _janskys(header: Header) -> tuple[float, str] | None:
    """For calibrated pixels, the janskys in their unit, and what that is per."""
    unit = re.sub(r"(?i)jansk(y|ys|ies)", "Jy", _unit(header))
    unit = re.sub("(?i)(mega|milli|micro|nano)[- ]?(?=Jy)", lambda prefix: _PREFIXES[prefix[1].lower()], unit)
    if re.fullmatch(r"(?i)nano-?magg(y|ie)s?(/pix(el)?)?|nmgy", unit):
        return 10 ** (0.4 * (_AB_OF_1_JY - 22.5)), ""
    match = re.fullmatch(r"(\w+)(?:[ /.]+([A-Za-z]+)\S*)?", unit.replace("MJY/SR", "MJy/sr"))
    return (_JANSKYS[match[1]], (match[2] or "").lower()) if match and match[1] in _JANSKYS else None


def per_second(header: Header) -> bool:
    """Whether the pixels are rates or calibrated fluxes."""
    return _is_rate(header) or _janskys(header) is not None


def _amplifiers(header: Header, *stems: str) -> list[float]:
    for stem in stems:
        if values := [value for suffix in "ABCD" if (value := first_number(header, stem + suffix))]:
            return values
    return []


def saturation(header: Header) -> float | None:
    for key in ("SATURATE", "SATLEVEL", "SATURAT", "SATURVAL", "SAT_LEV", "SATLEV", "CCDSATUR", "SATURATA"):
        if level := first_number(header, key):
            if per_second(header) and re.search(r"(?i)\b(adu|dn|counts?)\b(?!/)", header.comments[key]):
                return None  # It is of the raw counts.
            level = min(_amplifiers(header, "SATURAT")) if key == "SATURATA" else level
            return level if level > 1 else None  # 1 is as often a flag.
    return None


def _detector_gain(header: Header) -> float | None:
    is_cmos = any(key in header for key in ("BAYERPAT", "OFFSET", "BLKLEVEL", "USBLIMIT", "ISOSPEED"))
    for key in known(header, "gains", ("EGAINSAV", "EGAIN", "GAIN", "CCDGAIN", "DETGAIN", "ESO DET OUT1 CONAD")):
        if value := first_number(header, key):
            comment = header.comments[key].lower()
            if re.search(r"(adu|dn|counts?) ?(/|per) ?e", comment):
                return 1 / value
            in_electrons = re.search(r"\be-? ?(/|per)|electron", comment) or key.startswith("EGAIN")
            is_setting = re.search(r"setting|index|mode|\bdb\b|\biso\b|video", comment) or value > 30
            if in_electrons or not (is_setting or (is_cmos and value % 1 == 0)):
                return value
    gains = _amplifiers(header, "GAIN", "ATODGN")
    return sum(gains) / len(gains) if gains else None


def gain(header: Header) -> float | None:
    """Electrons per count, as the pixels hold them."""
    if _janskys(header):
        return None
    unit = f"{_unit(header)} {header.comments['BUNIT']}".lower() if "BUNIT" in header else ""
    in_electrons = re.match(r"e-?[ /]|electron|counts?/s.*electron", unit)
    electrons = 1.0 if in_electrons else _detector_gain(header)
    if electrons and _is_rate(header):
        return electrons * (exposure_seconds(header) or 0) or None
    return electrons


def _filter_name(text: str) -> str:
    """One spelling. Case is kept where it matters, as between r and R."""
    name = " ".join(text.strip("=\"' ").split())
    if re.fullmatch(_EMPTY, name, re.IGNORECASE):
        return "clear" if re.match("(?i)clear|open|empty|air|no ?f", name) else ""
    name = re.sub(r"(?i)^(sdss|sloan|ztf|johnson|cousins|bessell?)[-_ ]+|[-_ ]+(sdss|sloan|band|filter)$", "", name)
    name = _COLOURS.get(re.sub("[-_ ]", "", name.lower()), name)
    if letter := re.fullmatch(r"([ugrizy])['p]|([A-Za-z]{1,2})(?: DECam .*|\.(?:MP)?\d{4,5})", name):
        return letter[1] or letter[2]
    return name if re.fullmatch("[ugrizyw]", name) else name.upper()


def band(header: Header) -> str | None:
    """The filters in the beam."""
    for keys in (known(header, "bands", ()), _FILTERS[:1], ("FILTER1", "FILTER2", "FILTER3"), *zip(_FILTERS[1:])):
        if names := [name for key in keys if (name := _filter_name(card_text(header, key)))]:
            return "+".join(name for name in names if name != "clear") or "clear"
    return None


def _kind_of(words: list[str]) -> str | None:
    return next((name for name, word in _KINDS.items() if any(re.fullmatch(word, each) for each in words)), None)


def kind(header: Header) -> str:
    """SCIENCE, one of CALIBRATIONS, or what else the exposure is."""
    for key in _TYPES:
        words = re.findall("[a-z]+", card_text(header, key).lower())
        if name := "bias" if words in (["offset"], ["offset", "frame"]) else _kind_of(words):
            return name
    # Observers often leave the type as it was, and only rename the target.
    words = re.findall("[a-z]+|[0-9][0-9.]*[a-z]*", card_text(header, "OBJECT").lower())
    name = _kind_of(words)
    if name in ("bias", "dark", "flat", "focus frame"):
        plain = rf"{_KINDS[name]}|{_QUALIFIERS}|[a-z]|[0-9.]+(s|sec)?|{re.escape((band(header) or '').lower())}"
        if all(re.fullmatch(plain, word) for word in words) and not (name == "dark" and {"sky", "field"} & {*words}):
            return name
    return SCIENCE


def _pixel_sr(header: Header) -> float | None:
    if area := first_number(header, "PIXAR_SR"):
        return area
    for keys, degrees in (
        (("CD1_1", "CD2_2", "CD1_2", "CD2_1"), 1),
        (("CDELT1", "CDELT2", "", ""), 1),
        (("PXSCAL1", "PXSCAL2", "", ""), 1 / 3600),
    ):
        a, d, b, c = (number(card_text(header, key)) or 0 if key else 0 for key in keys)
        if 0 < (area := abs(a * d - b * c) * degrees**2) < 0.01:
            return area * math.radians(1) ** 2
    return None


def _from_unit(header: Header, janskys: float, per: str) -> float | None:
    size = 1.0 if per in ("", "pix", "pixel", "px") else _pixel_sr(header) if per == "sr" else None
    return _AB_OF_1_JY - 2.5 * math.log10(janskys * size) if size else None


def _stated(header: Header) -> tuple[float, bool] | None:
    """A real zero point, and whether it is for one count a second."""
    for key, for_rate in known(header, "zero_points", _ZERO_POINTS).items():
        if not (value := first_number(header, key)):
            continue
        value, comment = 2.5 * math.log10(value) if key == "FLUXMAG0" else value, header.comments[key].lower()
        if not 5 < value < 45 or re.search(r"placeholder|dummy|arbitrary|not (set|calib)|uncalib", comment):
            continue
        if key in _EXTINCTIONS and (slope := abs(number(header.get(_EXTINCTIONS[key])) or 0)) < 1:
            airmass = first_number(header, "AIRMASS", "AMSTART", "ESO TEL AIRM START") or 1
            value -= slope * (airmass - 1) if 1 < airmass < 10 else 0
        if re.search(_PER_SECOND + r"|\b(1|one)[- ]?s(ec(ond)?)?\b", comment):
            return value, True
        return value, for_rate and not re.search(r"incl\w* exp|this (image|exposure|frame)", comment)
    flam, pivot = first_number(header, "PHOTFLAM"), first_number(header, "PHOTPLAM")
    if flam and pivot and flam < 1e-10 and _unit(header):
        return -2.5 * math.log10(flam) - 5 * math.log10(pivot) - 2.408, True
    return None


def zero_point(header: Header, exposure_s: float | None) -> float | None:
    """The magnitude of one count, as the pixels hold them."""
    if calibrated := _janskys(header):
        return _from_unit(header, *calibrated)  # Any keyword is left over from the counts.
    if (stated := _stated(header)) is None:
        return None
    value, for_rate = stated
    if not for_rate or _is_rate(header):
        return value
    seconds = exposure_s or stated_seconds(header)
    return value + 2.5 * math.log10(seconds) if seconds else None


def fwhm(header: Header, arcsec_per_px: float | None) -> float | None:
    for key in _WIDTHS:
        if value := first_number(header, key):
            comment = header.comments[key].lower()
            if not re.search("pix|px", comment) and (re.search('arcsec|"', comment) or key in ("SEEING", "L1FWHM")):
                value = value / arcsec_per_px if arcsec_per_px else 0
            if 0.5 <= value <= 50:
                return value
    return None
