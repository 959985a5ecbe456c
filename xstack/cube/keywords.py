"""What the keywords of a header say, apart from the time and the WCS."""

import re

import numpy as np
from astropy.io.fits import Header

from xstack.cube.frame import SCIENCE
from xstack.cube.times import number

_ZERO_POINTS = ("MAGZP", "MAGZERO", "MAGZPT", "ZEROPT", "ZEROPNT", "ZP", "PHOTZP", "ZPMAG", "MAGZEROP")
_WIDTHS = ("FWHM", "PSF_FWHM", "PSFFWHM", "PSF-FWHM", "FWHM_PX", "FWHMPIX", "SEEING")


def _positive(header: Header, *keys: str) -> float | None:
    return next((value for key in keys if (value := number(header.get(key))) and value > 0), None)


def saturation(header: Header) -> float | None:
    return _positive(header, "SATURATE", "SATLEVEL", "SATURAT")


def gain(header: Header) -> float | None:
    return _positive(header, "EGAIN", "GAIN", "CCDGAIN")  # GAIN may be a camera's setting.


def band(header: Header) -> str | None:
    return str(header.get("FILTER") or "").strip() or None


def kind(header: Header) -> str:
    word = str(header.get("IMAGETYP") or header.get("OBSTYPE") or "").lower()
    return next((name for name in ("bias", "dark", "flat") if name in word), SCIENCE)


def per_second(header: Header) -> bool:
    return bool(re.search(r"/ ?s(ec)?\b|per sec|s-1", str(header.get("BUNIT", "")).lower()))


def zero_point(header: Header, exposure_s: float | None) -> float | None:
    for key in _ZERO_POINTS:
        if (value := number(header.get(key))) is not None and 0 < value < 50:  # 0 and 99 are placeholders.
            per_second = r"/ ?s(ec)?\b|per sec|\b(1|one) ?s(ec|\b)"
            rate_image = re.search(per_second + "|s-1", str(header.get("BUNIT", "")).lower())
            if exposure_s and re.search(per_second, header.comments[key].lower()) and not rate_image:
                return value + 2.5 * float(np.log10(exposure_s))
            return value
    return None


def fwhm(header: Header, arcsec_per_px: float | None) -> float | None:
    for key in _WIDTHS:
        if (value := number(header.get(key))) is not None:
            comment = header.comments[key].lower()
            if not re.search("pix|px", comment) and (re.search('arcsec|"', comment) or key == "SEEING"):
                value = value / arcsec_per_px if arcsec_per_px else 0
            if 0.5 <= value <= 50:
                return value
    return None
