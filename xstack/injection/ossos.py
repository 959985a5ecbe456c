"""The completeness and the footprint as a survey folder for the OSSOS simulator."""

import textwrap
from itertools import pairwise, product

import numpy as np
from astropy.table import QTable, Table
from numpy.typing import ArrayLike, NDArray

from xstack.errors import InputError
from xstack.injection.curves import PIVOT, counted, groups

BANDS = tuple("grizuBVRI")
_MOST_VERTICES, _MOST_RANGES, _MOST_BINS = 40, 10, 30  # The Fortran's arrays, which it fills unchecked.
_FEWEST_BINNED = 100


def _line(key: str, *values: float) -> str:
    return f"{key}= " + " ".join(f"{value:.8g}" for value in values)


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text.encode("ascii", "replace").decode(), 100, initial_indent="# ", subsequent_indent="# ")


def _directions(angle: tuple[float, float] | None) -> list[tuple[float, float]]:
    """Centres and half-widths from west through north. They are compared unwrapped, so one across east takes two."""
    if angle is None or abs(angle[1] - angle[0]) >= 360:
        return [(0, 180)]
    half = (angle[1] - angle[0]) % 360 / 2
    centre = (angle[0] + half + 90 + 180) % 360 - 180
    return [(centre + turn, half) for turn in (0, -360, 360) if abs(centre + turn) - half < 180]


def _mag_error(fake: dict[str, NDArray]) -> list[float]:
    """A scatter that is log-linear from magnitude 21 to the faintest fakes, and a bias that is linear past a knee."""
    measured = fake["recovered"] & (fake["found_flux"] > 0)
    if not measured.any():
        raise InputError("No fake was recovered, so there is no efficiency to export. Add brighter fakes.")
    m, error = fake["m"][measured], -2.5 * np.log10(fake["found_flux"][measured] / fake["flux"][measured])
    bins = groups(m, 12, size=20)
    middle, bias = (np.array([np.median(values[part]) for part in bins]) for values in (m, error))
    knees = np.linspace(m.min(), middle[-1], 30, endpoint=False)
    past = np.maximum(middle - knees[:, None], 0)
    slopes = past @ bias / np.maximum((past**2).sum(axis=1), 1e-6) * (len(bins) > 2)
    best = np.argmin(((slopes[:, None] * past - bias) ** 2).sum(axis=1))
    error -= slopes[best] * np.maximum(m - knees[best], 0)
    scatter = np.log10([max(np.quantile(abs(error[part]), 0.683), 1e-4) for part in bins])
    beyond, end = np.maximum(middle - PIVOT, 0), max(np.quantile(m, 0.98), PIVOT + 1)
    rise = np.clip(np.polyfit(beyond, scatter, 1)[0], 0, 0.4) if np.ptp(beyond) > 0.1 else 0
    first = 10 ** np.mean(scatter - rise * beyond)
    return [first, first * 10 ** (rise * (end - PIVOT)), end, 0, knees[best], slopes[best]]


def _function(fits: Table, m: NDArray, found: NDArray) -> list[str]:
    """The best form by AIC, or else the binned counts."""
    if np.isfinite(fits["aic"]).any():
        fit = fits[np.nanargmin(fits["aic"])]
        name, values = {
            "logistic": ("single", (fit["m0"], 2 * fit["w1"])),
            "double": ("double", (fit["m0"], fit["w1"], fit["w2"])),
            "square": ("square", (fit["c"], fit["m0"], fit["w1"])),
        }[fit["form"]]
        return [f"function= {name}", _line(f"{name}_param", fit["plateau"], *values), _line("mag_lim", fit["m50"])]
    if len(m) < _FEWEST_BINNED:
        raise InputError(f"There are too few fakes for an efficiency ({fits['note'][0]}). Raise --fakes.")
    middle, share = np.array([(m[part].mean(), found[part].mean()) for part in groups(m, _MOST_BINS)]).T
    last = np.flatnonzero(share >= share.max() / 2)[-1]
    around = slice(last, last + 2)
    return [
        *_comment(f"No fit ({fits['note'][0]}). The simulator detects nothing beyond the last magnitude."),
        "function= lookup",
        *(_line("lookup_param", *point) for point in zip(middle, share, strict=True)),
        _line("mag_lim", np.interp(-share.max() / 2, -share[around], middle[around])),
    ]


def _ranges(fake: dict[str, NDArray], curves: QTable, edges: NDArray) -> list[str]:
    fits, lines = Table(curves.as_array()), []
    parts = [(*ends, fake["range"] == i) for i, ends in enumerate(pairwise(edges))]
    tables = np.split(np.arange(len(fits)), len(edges))
    thin = (
        np.isnan(fits["aic"][rows]).all() and part[2].sum() < _FEWEST_BINNED
        for part, rows in zip(parts, tables, strict=False)
    )
    if len(parts) > _MOST_RANGES or any(thin):
        parts, tables = [(edges[0], edges[-1], fake["range"] >= 0)], tables[-1:]
    for (low, high, chosen), rows in zip(parts, tables, strict=False):
        m, found = fake["m"][chosen], fake["recovered"][chosen]
        lines += _comment(f"{low:.4g} to {high:.4g} arcsec/h: {found.sum()} of {len(m)} fakes recovered.")
        if found.any():  # The Fortran runs off a table of zeros, and gives a missing range no detections.
            lines += [_line("rates", low, high), *_function(fits[rows], m, found)]
    return lines


def eff_texts(
    fakes: QTable, curves: QTable, *, rate_arcsec_h_per_unit: float, angle: tuple[float, float] | None, band: str = "r"
) -> dict[str, str]:
    """The efficiency files by name: two if the position angles, `angle` in degrees, include due east."""
    edges, directions = np.array(fakes.meta["rate_edges"]) * rate_arcsec_h_per_unit, _directions(angle)
    if fakes.meta["zero_point"] is None:
        raise InputError("The OSSOS simulator works in magnitudes, and there is no zero point. Give --zero-point.")
    if band not in BANDS:
        raise InputError(f"The OSSOS simulator has no band {band!r}. Choose one of {' '.join(BANDS)}.")
    if edges[0] == edges[-1] or not (directions and directions[0][1]):
        raise InputError("No orbit has exactly one rate or direction. Search a range of each to export to OSSOS.")
    fake = counted(fakes)
    body = [
        *_comment("xstack does not know the filter. Set this to the band of the zero point."),
        f"filter= {band}",
        *_comment("Scatter and bias of the recovered fakes, each measured once, on the stack."),
        _line("mag_error", *_mag_error(fake)),
        "phot_frac= 1 0 0",
        *_comment("Follow-up is not modelled: every detection counts as tracked."),
        "track_frac= 1 99 0",
        *_comment("mag_lim is where the efficiency is half its plateau. Cut the real detections there too."),
        *_ranges(fake, curves, edges),
    ]
    head = [line for note in ("Efficiency from fakes, by xstack.", *fakes.meta["notes"]) for line in _comment(note)]
    return {
        name: "\n".join([*head, _line("rate_cut", edges[0], edges[-1], *direction), *body, ""])
        for name, direction in zip(("xstack.eff", "xstack2.eff"), directions, strict=False)
    }


def pointing_text(ra: ArrayLike, dec: ArrayLike, mjd_utc: float, fill: float, eff_names: list[str]) -> str:
    """`pointings.list` for the polygon with these corners, in degrees: a pointing for each file and side of RA 0."""
    ra, dec = np.radians(ra), np.radians(dec)
    if not 3 <= len(ra) <= _MOST_VERTICES:
        raise InputError(f"The OSSOS simulator takes 3 to {_MOST_VERTICES} corners, not {len(ra)}.")
    # Its edges are straight in RA and Dec, so the spare vertices are spent on following the great circles.
    corners = np.array([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)])[..., None]
    along = np.linspace(0, 1, _MOST_VERTICES // len(ra), endpoint=False)
    x, y, z = (corners + (np.roll(corners, -1, axis=1) - corners) * along).reshape(3, -1)
    ra, dec = np.degrees(np.unwrap(np.arctan2(y, x))), np.degrees(np.arctan2(z, np.hypot(x, y)))
    if abs(ra[-1] - ra[0]) > 180:
        raise InputError("The field holds a celestial pole, which an OSSOS polygon cannot. Search it in parts.")
    ra0, dec0 = round(ra.mean(), 6), round(dec.mean(), 6)
    vertices = [f"{dx:.7f} {dy:.7f}" for dx, dy in zip((ra - ra0) * np.cos(np.radians(dec)), dec - dec0, strict=True)]
    turns = [turn for turn in (0, 360, -360) if ra.max() + turn > 0 and ra.min() + turn < 360]
    lines = _comment(
        "One field, seen from the geocentre. The simulator wraps neither RA nor direction: hence any copies."
    )
    for turn, name in product(turns, eff_names):
        lines += [f"poly {len(ra)} {ra0 + turn:.6f} {dec0:.6f} {mjd_utc + 2400000.5:.6f} {fill:.4f} 500 {name}"]
        lines += vertices
    return "\n".join([*lines, ""])
