"""What a header says of where its observer was."""

import math
import re
from collections.abc import Iterable

import numpy as np
from astropy.io.fits import Header
from numpy.typing import NDArray

from xstack.cube.cards import card_text, first_number, number
from xstack.cube.frame import Frame, Observer
from xstack.dynamics.kepler import AU_KM
from xstack.dynamics.observers import heliocentric, site_km
from xstack.dynamics.planets import FIRST_MJD, LAST_MJD
from xstack.errors import InputError

_GROUND_KM, _FARTHEST_KM = (6340, 6450), 200 * AU_KM  # from the Earth's centre
_GEODETIC = (
    ("OBSGEO-L", "OBSGEO-B"),
    ("SITELONG", "SITELAT"),
    ("LONG-OBS", "LAT-OBS"),
    ("LONGITUD", "LATITUDE"),
    ("OBS-LONG", "OBS-LAT"),
    ("OBSLONG", "OBSLAT"),
    ("OBSLON", "OBSLAT"),
    ("TELLONG", "TELLAT"),
    ("GEOLON", "GEOLAT"),
    ("LBTLONG", "LBTLAT"),
)
_HEIGHTS = ("OBSGEO-H", "SITEELEV", "SITEALT", "ALT-OBS", "OBS-ELEV", "OBSALT", "LBTELEV", "HEIGHT", "ALTITUDE")
_CODES = ("MPCCODE", "MPC_CODE", "MPC-CODE", "MPC_ID", "MPCID", "OBSCODE", "OBS_CODE", "OBS-CODE")
_SIDEREAL = ("LST", "LST-OBS", "LST_OBS", "OBSLST", "ST", "SIDTIME")
_ANGLE = re.compile(r"([-+NSEW]?) *(\d[\d.]*(?:[ :DHM']+\d[\d.]*){0,2})[ '\"]*([NSEW]?)")


def in_space(source: str, state: Iterable[float]) -> Observer:
    """From geocentric ICRF km and km/s. The velocity may be NaN."""
    position, velocity = np.reshape(list(state), (2, 3)).tolist()
    if not _GROUND_KM[0] < math.hypot(*position) < _FARTHEST_KM:
        return {"problem": f"the position in {source} is incomplete, inside the Earth, or not in km"}
    return {"source": source, "icrf_km": position, "icrf_km_s": velocity if math.hypot(*velocity) < 1000 else None}


def on_ground(source: str, site: str) -> Observer:
    try:
        return {"source": source, "earth_fixed_km": site_km(site).tolist()}
    except InputError:
        return {"problem": f"{site[:40]!r}, from {source}, is no known place on the Earth"}


def _vector(header: Header, pattern: str, axes: str = "XYZ") -> NDArray:
    return np.array([number(card_text(header, pattern.format(axis))) for axis in axes], float)


def _angle(header: Header, key: str) -> float | None:
    """Decimal or sexagesimal, with a sign or a point of the compass."""
    if (value := number(text := card_text(header, key).upper())) is not None or not (match := _ANGLE.fullmatch(text)):
        return value
    parts = np.array([number(part) for part in re.findall(r"[\d.]+", match[2])], float)
    sign = -1 if {match[1], match[3]} & set("-SW") else 1
    return sign * float(parts @ 60.0 ** -np.arange(len(parts))) if parts[0] >= 0 and (parts[1:] <= 60).all() else None


def _spacecraft(header: Header, frame: Frame) -> Observer | None:
    if "JPOS2_1" in header:  # NEOSSat
        return in_space("JPOS2_n", [*_vector(header, "JPOS2_{}", "123"), *_vector(header, "JVEL2_{}", "123")])
    if "JWST_X" in header and "OBSGEO-X" in header:  # Unlike the standard's, JWST's OBSGEO axes do not turn.
        return in_space("OBSGEO-X/Y/Z", np.r_[_vector(header, "OBSGEO-{}"), _vector(header, "OBSGEOD{}")] / 1000)
    if "SUN2SCX" in header:  # WISE
        if not FIRST_MJD < (mjd := frame.mjd_utc or 0) < LAST_MJD:
            return {"problem": "SUN2SCX/Y/Z need a time in the header"}
        offset = np.r_[_vector(header, "SUN2SC{}"), _vector(header, "SCVEL{}")] - heliocentric(mjd, np.zeros(6))[0]
        return in_space("SUN2SCX/Y/Z", offset * AU_KM / np.repeat([1, 86400], 3))
    if "POSTNSTX" in header:  # HST's is taken to be for the start, and its orbit is round.
        position, velocity = _vector(header, "POSTNST{}"), _vector(header, "VELOCST{}")
        with np.errstate(all="ignore"):
            rate = np.linalg.norm(velocity) / np.linalg.norm(position)
            turned = (position + 1j * velocity / rate) * np.exp(-0.5j * rate * (frame.exposure_s or 0))
            return in_space("POSTNSTX/Y/Z and VELOCSTX/Y/Z", [*turned.real, *turned.imag * rate])
    return None


def _cartesian(header: Header) -> Observer | None:
    if "OBSGEO-X" not in header:
        return None
    xyz = (_vector(header, "OBSGEO-{}") / 1000).tolist()
    if _GROUND_KM[0] < math.hypot(*xyz) < _GROUND_KM[1]:
        return {"source": "OBSGEO-X/Y/Z", "earth_fixed_km": xyz}
    return {"problem": "OBSGEO-X/Y/Z are not a place on the ground, in metres"}


def _cos_zenith(header: Header) -> float | None:
    if 1 < (airmass := first_number(header, "AIRMASS", "SECZ") or 0) < 10:  # Exactly 1 is a placeholder.
        return 1 / airmass
    for key, cosine in (("ZD", math.cos), ("CENTALT", math.sin), ("OBJCTALT", math.sin), ("TELALT", math.sin)):
        if 0 < (degrees := _angle(header, key) or 0) < 90:
            return cosine(math.radians(degrees))
    return None


def _geodetic(header: Header, keys: tuple[str, str]) -> Observer | None:
    if not all(card_text(header, key) for key in keys):
        return None
    (longitude, latitude), source = (_angle(header, key) for key in keys), " and ".join(keys)
    if (
        longitude is None
        or latitude is None
        or abs(longitude) > 360
        or abs(latitude) > 90
        or longitude == latitude == 0
    ):
        return {"problem": f"{source} are not a place on the Earth"}
    height = first_number(header, *_HEIGHTS) or 0
    place = [longitude, latitude, height if 90 < height < 9000 else 0]  # A small one may be the telescope's angle.
    if keys[0] == "OBSGEO-L" or re.search("^[EW]|[EW]$", card_text(header, keys[0]).upper()):
        return on_ground(source, f"{longitude % 360},{latitude},{place[2]}")
    hours = next((value for key in _SIDEREAL if (value := _angle(header, key)) and value < 24), None)
    return {"source": source, "unsigned": place, "sidereal_h": hours, "cos_zenith": _cos_zenith(header)}


def read_observer(header: Header, frame: Frame) -> Observer:
    """One that is `unsigned` has a longitude that may be east or west, and waits for `settle_longitudes`."""
    if found := _spacecraft(header, frame):
        return found
    places = [_cartesian(header), *(_geodetic(header, keys) for keys in _GEODETIC)]
    places += [on_ground(key, code) for key in _CODES if (code := card_text(header, key)) not in ("", "0", "500")]
    ranked = sorted(filter(None, places), key=lambda place: ("problem" in place, "unsigned" in place))
    return ranked[0] if ranked else frame.observer
