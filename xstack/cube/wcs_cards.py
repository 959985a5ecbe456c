"""A header's celestial WCS, whatever its age or dialect, as a few standard cards."""

import math
import re

import numpy as np
from astropy.io.fits import Header
from astropy.wcs import Wcsprm
from numpy.polynomial.chebyshev import chebval2d
from numpy.polynomial.legendre import legval2d
from numpy.polynomial.polynomial import polyval2d
from numpy.typing import NDArray

from xstack.cube.cards import card_text, number

Cards = dict[str, float | str]

_NUMERIC = re.compile(
    r"(CRVAL|CRPIX|CDELT|CROTA|CNPIX)[12]|(CD|PC)(0?[12]_0?[12]|00[12]00[12])|PV[12]_\d+|PROJP\d|[AB]_(\d_\d|ORDER)"
    r"|L(ON|ONG|AT)POLE|PLTRA[HMS]|PLTDEC[DMS]|[XY]PIXELSZ|PPO\d|AMD[XY]\d+"
)
_AXIS = re.compile(r"(RA|DEC|GLON|GLAT)(?:-+([A-Z]{3}))?(-+SIP)?-*")
_PAIRS = {("RA", "DEC"): 0, ("DEC", "RA"): 1, ("GLON", "GLAT"): 0, ("GLAT", "GLON"): 1}  # the longitude's axis
_DEGREES = {"arcs": 1 / 3600, "arcm": 1 / 60, "mas": 1 / 3.6e6, "rad": 180 / math.pi}
_PLATE = ("PLT", "PPO", "AMD", "CNPIX", "XPIXELSZ", "YPIXELSZ")
_SCALES_DEG = 1e-4 / 3600, 0.5  # of a pixel
_MOST_ELONGATION = 20
_SURFACES = {1.0: chebval2d, 2.0: legval2d, 3.0: polyval2d}
_REACH_PX = 4096.0


def _numbers(header: Header) -> dict[str, float]:
    """The numeric cards, under their present names."""
    found = {key: value for key in filter(_NUMERIC.fullmatch, header) if (value := number(header[key])) is not None}
    for key in list(found):
        if old := re.fullmatch(r"(CD|PC)0+([12])_?0+([12])", key):
            found.setdefault(f"{old[1]}{old[2]}_{old[3]}", found.pop(key))
    if "LONGPOLE" in found:
        found.setdefault("LONPOLE", found["LONGPOLE"])
    return found


def _matrices(found: dict[str, float], longitude: int) -> list[NDArray]:
    """Each CD matrix that the cards imply, in the order that wcslib prefers them."""
    steps = np.array([[found.get("CDELT1", 1.0)], [found.get("CDELT2", 1.0)]])
    matrices = [
        factor * np.array([[found.get(f"{form}{i}_{j}", diagonal * (i == j)) for j in (1, 2)] for i in (1, 2)])
        for form, factor, diagonal in (("PC", steps, 1.0), ("CD", 1.0, 0.0))
        if any(key.startswith((f"{form}1_", f"{form}2_")) for key in found)
    ]
    angle = math.radians(found.get(f"CROTA{2 - longitude}", 0.0)) * (-1 if longitude else 1)
    return [*matrices, np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]) * steps.T]


def _is_plausible(matrix: NDArray) -> bool:
    (a, b), (c, d) = matrix.tolist()
    area = abs(a * d - b * c)
    return _SCALES_DEG[0] < math.sqrt(area) < _SCALES_DEG[1] and a * a + b * b + c * c + d * d < _MOST_ELONGATION * area


def _degrees(header: Header, axis: int) -> float:
    unit = card_text(header, f"CUNIT{axis}").lower()
    return next((size for name, size in _DEGREES.items() if unit.startswith(name)), 1.0)


def _linear(header: Header, found: dict[str, float], longitude: int) -> Cards:
    """The reference point and the CD matrix, in degrees. Empty if they are missing, or placeholders."""
    if not all(f"{name}{axis}" in found for name in ("CRVAL", "CRPIX") for axis in (1, 2)):
        return {}
    units = np.array([[_degrees(header, 1)], [_degrees(header, 2)]])
    point = [found[f"CRVAL{axis + 1}"] * float(units[axis, 0]) for axis in (0, 1)]
    matrix = next(filter(_is_plausible, (units * matrix for matrix in _matrices(found, longitude))), None)
    if matrix is None or abs(point[longitude]) > 720 or abs(point[1 - longitude]) > 90:
        return {}
    cards: Cards = {f"CD{i + 1}_{j + 1}": float(matrix[i, j]) for i in (0, 1) for j in (0, 1)}
    cards |= {key: found[key] for key in ("CRPIX1", "CRPIX2", "LONPOLE", "LATPOLE") if key in found}
    return cards | {"CRVAL1": point[0], "CRVAL2": point[1]}


def _sip(found: dict[str, float]) -> Cards:
    orders = {key: int(found.get(key, 0)) for key in ("A_ORDER", "B_ORDER")}
    if not all(1 < order < 10 for order in orders.values()):
        return {}
    return {**{key: value for key, value in found.items() if key.startswith(("A_", "B_"))}, **orders}


def _surface(text: str, xi: NDArray, eta: NDArray) -> NDArray:
    """One of IRAF's corrections, in degrees."""
    if not (match := re.search(r'(?:lng|lat)cor *= *"([^"]*)"', text)):
        return np.zeros_like(xi)
    family, nx, ny, cross, x0, x1, y0, y1, *coefficients = map(float, match[1].replace("D", "E").split())
    if family not in _SURFACES or not (0 < nx < 11 and 0 < ny < 11):
        raise ValueError("not a surface")
    if family != 3:
        xi, eta = (2 * xi - x0 - x1) / (x1 - x0), (2 * eta - y0 - y1) / (y1 - y0)
    n, m = np.indices((int(ny), int(nx)))
    table = np.zeros(n.shape)
    table[(n * m == 0) | (cross == 1) | (cross == 2) & (n + m < max(nx, ny))] = coefficients
    return _SURFACES[family](xi, eta, table.T)


def _iraf(header: Header, code: str, linear: Cards, longitude: int) -> tuple[str, Cards]:
    """TNX or ZPX as the same polynomials in SIP, since wcslib fails on many WAT cards."""
    # One long string is cut into cards, so the blanks at their ends count.
    texts = ["".join(str(part).ljust(68) for part in header[f"WAT{axis}_*"].values()) for axis in (1, 2)]
    matrix = np.array([[linear[f"CD{i}_{j}"] for j in (1, 2)] for i in (1, 2)])
    grid = np.reshape(np.meshgrid(*[np.linspace(-1, 1, 11)] * 2), (2, -1))
    plane = matrix @ grid * _REACH_PX
    xi, eta = plane[longitude], plane[1 - longitude]
    shifts = np.linalg.solve(matrix, np.array([_surface(text, xi, eta) for text in texts]))
    for order in range(2, 10):
        powers = [(p, q) for p in range(order + 1) for q in range(order + 1 - p)]
        terms = np.column_stack([grid[0] ** p * grid[1] ** q for p, q in powers])
        fitted = np.linalg.lstsq(terms, shifts.T)[0]
        if np.abs(terms @ fitted - shifts.T).max() < 1e-4:
            break
    cards: Cards = {"A_ORDER": order, "B_ORDER": order}
    for (p, q), pair in zip(powers, fitted.tolist(), strict=True):
        cards |= {f"{name}_{p}_{q}": value / _REACH_PX ** (p + q) for name, value in zip("AB", pair, strict=True)}
    if code == "TNX":
        return "TAN-SIP", cards
    radial = re.findall(r"projp(\d) *= *(\S+)", texts[0] + texts[1])
    return "ZPN-SIP", cards | {f"PV{2 - longitude}_{n}": float(value) for n, value in radial}


def _projection(header: Header, found: dict[str, float], code: str, says_sip: bool, latitude: int) -> tuple[str, Cards]:
    """What follows an axis's name in CTYPE, and the cards of the projection and its distortion."""
    terms: Cards = {key: value for key, value in found.items() if key.startswith("PV")}
    sip = {} if "NDRIZIM" in header and not says_sip else _sip(found)  # Drizzling leaves its input's coefficients.
    if code in ("TAN", "TPV"):
        # SCAMP's polynomials were written under TAN before they had a name, and beside any SIP of an earlier solution.
        axes = {key[2] for key, value in terms.items() if value}
        if (len(axes) == 2 or (axes and code == "TPV")) and not (sip and says_sip):
            return "TPV", {"PV1_1": 1.0, "PV2_1": 1.0, **terms}
        code, terms = "TAN", {}
    elif not terms:
        terms = {f"PV{latitude + 1}_{key[5]}": value for key, value in found.items() if key.startswith("PROJP")}
    return code + "-SIP" * bool(sip), terms | sip


def _system(header: Header) -> Cards:
    system = (card_text(header, "RADESYS") or card_text(header, "RADECSYS")).upper()
    cards: Cards = {"RADESYS": system} if system in ("ICRS", "FK5", "FK4", "FK4-NO-E") else {}
    for text in (card_text(header, "EQUINOX"), card_text(header, "EPOCH"), system):
        if (year := number(text.upper().lstrip("JB"))) and 1800 < year < 2200:
            return cards | {"EQUINOX": year}
    return cards


def _standard(header: Header, found: dict[str, float]) -> Cards:
    first, second = (_AXIS.fullmatch(card_text(header, f"CTYPE{axis}").upper()) for axis in (1, 2))
    if not first or not second or (longitude := _PAIRS.get((first[1], second[1]))) is None:
        return {}
    if not (cards := _linear(header, found, longitude)):
        return {}
    if first[2] in ("TNX", "ZPX"):
        code, terms = _iraf(header, first[2], cards, longitude)
    else:
        code, terms = _projection(header, found, first[2] or "TAN", bool(first[3]), 1 - longitude)
    return {"CTYPE1": f"{first[1]:-<5}{code}", "CTYPE2": f"{second[1]:-<5}{code}", **cards, **terms}


def _plate(header: Header, found: dict[str, float]) -> Cards:
    """A Digitized Sky Survey solution, which wcslib prefers to the linear cards that often come with it."""
    if "PLTRAH" not in found or not all(found.get(key) for key in ("AMDX1", "AMDY1", "XPIXELSZ", "YPIXELSZ", "PPO3")):
        return {}
    cards: Cards = {key: value for key, value in found.items() if key.startswith(_PLATE)}
    return cards | {"PLTDECSN": card_text(header, "PLTDECSN") or "+"}


def _line(key: str, value: float | str) -> str:
    text = "'" + value.replace("'", "")[:68].ljust(8) + "'" if isinstance(value, str) else repr(value).upper().rjust(20)
    return f"{key:8}= {text}".ljust(80)


def wcs_text(header: Header) -> str:
    """The cards of a header's celestial WCS, repaired, or "" if it has none that works."""
    if "CRVAL1" not in header and "PLTRAH" not in header:
        return ""
    found = _numbers(header)
    try:
        cards = _standard(header, found)
    except ValueError:
        return ""
    if not any(key in cards for key in ("A_ORDER", "PV2_1")):  # Those would be from a later solution.
        cards = _plate(header, found) or cards
    if not cards:
        return ""
    lines = [_line(key, value) for key, value in (cards | _system(header)).items()]
    try:
        wcs = Wcsprm("".join(lines).encode("ascii", "replace"), relax=True, warnings=False)
        works = np.isfinite(wcs.p2s(np.ones((1, 2)), 1)["world"]).all()
    except (ValueError, KeyError, MemoryError):  # wcslib reports some bad distortions as MemoryError.
        return ""
    return "\n".join(lines) if works else ""
