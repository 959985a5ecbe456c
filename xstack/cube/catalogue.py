"""The user's table of stars (`--stars`): a zero point, and a better WCS or a first one."""

from dataclasses import dataclass

import numpy as np
from astropy.coordinates import SkyCoord
from numpy.typing import NDArray
from scipy.spatial import KDTree

from xstack.cube.astrometry import PixelMap, Sky, moved_wcs, tangent_wcs
from xstack.cube.boxes import Box
from xstack.cube.matching import Similarity, common_shift, match_blindly
from xstack.errors import InputError
from xstack.paths import Location
from xstack.tables import Column, read_rows

_COLUMNS = (
    Column(
        "ra",
        ("ra_deg", "radeg", "raj2000", "ra_icrs", "ramean", "alpha_j2000", "coord_ra"),
        unit="deg",
        limits=(-180, 360),
    ),
    Column(
        "dec",
        ("dec_deg", "dedeg", "dej2000", "decj2000", "de_icrs", "decmean", "delta_j2000", "coord_dec"),
        unit="deg",
        limits=(-90, 90),
    ),
    Column("x", unit="pix"),
    Column("y", unit="pix"),
    Column("mag", ("magnitude",), unit="mag", limits=(-30, 100)),
    Column("gmag", ("phot_g_mean_mag", *(f"{band}mag" for band in "ubvriz")), unit="mag", limits=(-30, 100)),
)
_LEAST_MATCHES, _MOST_COMPARED, _REACH = 3, 3000, 100


@dataclass(frozen=True)
class Catalogue:
    """Brightest first, if there are magnitudes."""

    name: str
    positions: NDArray  # (ra, dec) or (x, y)
    on_sky: bool
    mag: NDArray


def read_catalogue(path: Location) -> Catalogue:
    rows = read_rows(path, _COLUMNS)
    names = next((pair for pair in (("ra", "dec"), ("x", "y")) if all(name in rows for name in pair)), None)
    if names is None:
        raise InputError(f"{path} needs the columns ra and dec, in degrees, or x and y, and for a zero point mag.")
    if not ("mag" in rows or "gmag" in rows) and (others := [name for name in rows.ignored if "mag" in name.lower()]):
        raise InputError(f"{path}: call the column of magnitudes to use `mag`. It has {', '.join(others[:6])}.")
    positions, mag = np.column_stack([rows[name] for name in names]), rows["mag" if "mag" in rows else "gmag"]
    mag = np.where(np.abs(mag) < 50, mag, np.nan)  # 99 is a placeholder.
    order = np.argsort(mag, kind="stable")
    order = order[np.isfinite(positions[order]).all(axis=1)]
    if len(order) < _LEAST_MATCHES:
        raise InputError(f"{path} has {len(order)} stars with positions, and it takes {_LEAST_MATCHES}.")
    return Catalogue(str(path), positions[order], names[0] == "ra", mag[order])


def _first_wcs(sky: SkyCoord, xy: NDArray) -> str | None:
    """A tangent plane from the pattern of the brightest stars alone, at any scale, mirrored or not."""
    centre = SkyCoord(sky.cartesian.mean(), frame="icrs")
    centre = SkyCoord(centre.spherical.lon, centre.spherical.lat)
    plane = Sky(tangent_wcs(centre, np.zeros(2), np.eye(2))).to_pixels(sky)
    plane = plane[np.isfinite(plane).all(axis=1)]
    for mirror in (np.array([1, 1]), np.array([-1, 1])):
        for skipped in (0, 20, 50, 100):  # The table's brightest may be saturated, or off the field.
            if found := match_blindly(plane[skipped:] * mirror, xy, max(2.0, np.ptp(xy) / 500), np.inf):
                matrix = (Similarity(found.turn, 0)(np.eye(2)) * mirror[:, None]).T
                return tangent_wcs(centre, found(np.zeros(2)), np.linalg.inv(matrix))
    return None


def _matches(listed: NDArray, xy: NDArray, fwhm: float) -> tuple[NDArray, NDArray, PixelMap] | None:
    """Which listed and measured stars are the same, and the map from where they are to where they are listed."""
    low, high = xy.min(axis=0) - _REACH, xy.max(axis=0) + _REACH
    near = np.flatnonzero(((listed > low) & (listed < high)).all(axis=1))
    box, tolerance = Box(int(low[1]), int(high[1]), int(low[0]), int(high[0])), max(1.5, fwhm / 2)
    if (shift := common_shift(xy, listed[near], _REACH, tolerance, _MOST_COMPARED)) is not None:
        moved = xy + shift
    elif found := match_blindly(xy, listed[near], 2 * tolerance, 0.1):
        moved = found(xy)
    else:
        return None
    tree = KDTree(listed[near])
    for _ in range(6):
        distance, nearest = tree.query(moved)
        kept = distance < 2 * tolerance
        if kept.sum() < _LEAST_MATCHES:
            return None
        kept &= distance <= max(0.2, 3 * np.median(distance[kept]))
        wanted = listed[near[nearest[kept]]]
        if kept.sum() < 6:  # Too few for a turn and a scale.
            wanted = xy + np.mean(wanted - xy[kept], axis=0)
        mapping = PixelMap.fit(xy if len(wanted) > kept.sum() else xy[kept], wanted, box, 1)
        moved = mapping(xy)
    return near[nearest[kept]], np.flatnonzero(kept), mapping


def tie_to_catalogue(catalogue: Catalogue, stars: NDArray, wcs: str, fwhm: float) -> tuple[str, float | None, str]:
    """The grid's WCS, the zero point and a note, given rows of (x, y, flux) on the grid, brightest first."""
    xy, tied = stars[:, :2], wcs
    sky = SkyCoord(*catalogue.positions.T, unit="deg") if catalogue.on_sky else None
    if sky is not None and not wcs and len(xy) >= _LEAST_MATCHES:
        tied = _first_wcs(sky, xy) or ""
    for _ in range(1 if sky is None else 2):  # A distortion polynomial moves with its origin, so once is not exact.
        listed = catalogue.positions if sky is None else Sky(tied).to_pixels(sky) if tied else np.empty((0, 2))
        if len(xy) < _LEAST_MATCHES or (found := _matches(listed, xy, fwhm)) is None:
            raise InputError(
                f"The stars of {catalogue.name} do not match the {len(xy)} in the exposures. Check that it covers this "
                "field, with RA and Dec in degrees, and reaches stars that are not saturated."
            )
        theirs, ours, mapping = found
        tied = tied if sky is None else moved_wcs(tied, mapping)
    note = f"{len(ours)} stars match the table's"
    if sky is not None:
        misses = Sky(tied).to_sky(xy[ours]).separation(sky[theirs]).arcsec
        note += f", to {np.median(misses):.2f} arcsec with the WCS that they give"
    offsets = catalogue.mag[theirs] + 2.5 * np.log10(stars[ours, 2])
    if not np.isfinite(offsets).any():
        return tied, None, f"{note}; none has a magnitude"
    zero_point = float(np.nanmedian(offsets))
    scatter = 1.48 * np.nanmedian(np.abs(offsets - zero_point))
    return tied, zero_point, f"{note}; zero point {zero_point:.3f}, about which they scatter by {scatter:.3f} mag"
