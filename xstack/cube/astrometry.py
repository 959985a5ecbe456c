"""World coordinates, and smooth maps from one pixel grid to another."""

import re
from dataclasses import dataclass

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.io.fits import Header
from astropy.wcs import WCS
from astropy.wcs.utils import wcs_to_celestial_frame
from numpy.typing import NDArray

from xstack.cube.boxes import Box

_MAP_TOLERANCE = 0.005  # px


class Sky:
    """Converts between 0-based (x, y) and ICRS. Not thread-safe: each task makes its own from text."""

    def __init__(self, text: str) -> None:
        self._wcs = WCS(Header.fromstring(text, sep="\n"), fix=False)
        if not self._wcs.has_celestial:
            raise ValueError("the WCS has no celestial axes")
        self._frame = wcs_to_celestial_frame(self._wcs)
        self._order = [self._wcs.wcs.lng, self._wcs.wcs.lat]

    def to_sky(self, xy: NDArray) -> SkyCoord:
        longitude, latitude = self._wcs.all_pix2world(xy, 0).T[self._order]
        return SkyCoord(longitude, latitude, unit="deg", frame=self._frame).icrs

    def to_pixels(self, sky: SkyCoord) -> NDArray:
        """NaN where the WCS cannot be inverted."""
        native = sky.transform_to(self._frame).spherical
        world = np.column_stack([native.lon.deg, native.lat.deg])[:, self._order]
        with np.errstate(invalid="ignore"):
            xy = self._wcs.all_world2pix(world, 0, tolerance=1e-6, maxiter=50, quiet=True)
            error = self._wcs.all_pix2world(xy, 0) - world
        error[:, self._order[0]] = ((error[:, self._order[0]] + 180) % 360 - 180) * np.cos(native.lat.rad)
        return np.where(np.hypot(*error.T)[:, None] < 1e-6, xy, np.nan)

    def jacobian(self, xy: NDArray) -> NDArray:
        """For each point, the matrix that turns a step in (x, y) into arcsec toward (east, north)."""
        steps = np.array([[0, 0], [0.5, 0], [0, 0.5], [-0.5, 0], [0, -0.5]])
        sky = self.to_sky((xy[:, None] + steps).reshape(-1, 2)).reshape(-1, 5)
        ra, dec, vectors = sky.ra.rad[:, 0], sky.dec.rad[:, 0], sky.cartesian.xyz.value
        east = [-np.sin(ra), np.cos(ra), np.zeros_like(ra)]
        north = [-np.sin(dec) * np.cos(ra), -np.sin(dec) * np.sin(ra), np.cos(dec)]
        chords = vectors[..., 1:3] - vectors[..., 3:]
        return np.degrees(np.einsum("acn,cnb->nab", np.array([east, north]), chords)) * 3600


def grid_points(box: Box, count: int) -> NDArray:
    """`count` by `count` (x, y) points from corner to corner of a box."""
    x, y = np.meshgrid(np.linspace(box.x0, box.x1 - 1, count), np.linspace(box.y0, box.y1 - 1, count))
    return np.column_stack([x.ravel(), y.ravel()])


def polynomial_terms(xy: NDArray, box: NDArray | Box, degree: int) -> NDArray:
    """1, x, y, x², xy, y², ... with the box (or one box for each point) scaled to run from -1 to 1."""
    y0, y1, x0, x1 = np.asarray(box).T
    x = np.vander((2 * xy[:, 0] - x0 - x1 + 1) / np.maximum(x1 - x0, 1), degree + 1, increasing=True)
    y = np.vander((2 * xy[:, 1] - y0 - y1 + 1) / np.maximum(y1 - y0, 1), degree + 1, increasing=True)
    return np.column_stack([x[:, n - k] * y[:, k] for n in range(degree + 1) for k in range(n + 1)])


@dataclass(frozen=True)
class PixelMap:
    """A polynomial from one grid's (x, y) to another's."""

    box: Box
    degree: int
    coefficients: NDArray

    @classmethod
    def fit(cls, source: NDArray, target: NDArray, box: Box, degree: int | None = None) -> "PixelMap":
        """By default, of the lowest degree that follows the points to a small fraction of a pixel."""
        for trial in (1, 3, 5, 7, 9) if degree is None else (degree,):
            terms = polynomial_terms(source, box, trial)
            coefficients = np.linalg.lstsq(terms, target)[0]
            if np.abs(terms @ coefficients - target).max() < _MAP_TOLERANCE:
                break
        return cls(box, trial, coefficients)

    def __call__(self, xy: NDArray) -> NDArray:
        return polynomial_terms(xy, self.box, self.degree) @ self.coefficients

    def linear_part(self) -> NDArray:
        """d(target) / d(source) at the middle of the box."""
        return (self.coefficients[1:3] * 2 / np.array(self.box.shape[::-1])[:, None]).T


def _with_matrix(cards: Header, origin: NDArray, matrix: NDArray) -> str:
    for (i, j), value in np.ndenumerate(matrix):
        cards[f"CRPIX{j + 1}"], cards[f"CD{i + 1}_{j + 1}"] = origin[j] + 1, value
    return str(cards.tostring(sep="\n", endcard=False, padding=False))


def tangent_wcs(centre: SkyCoord, xy: NDArray, jacobian: NDArray) -> str:
    """A plain WCS that has `centre` at `xy`, and there the matrix of `Sky.jacobian`."""
    cards = Header({"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "RADESYS": "ICRS"})
    cards.update(CRVAL1=float(centre.ra.deg), CRVAL2=float(centre.dec.deg))
    return _with_matrix(cards, xy, jacobian / 3600)


def moved_wcs(text: str, mapping: PixelMap) -> str:
    """The WCS that gives at each pixel what `text` gives where a linear `mapping` takes it."""
    cards = Header.fromstring(text, sep="\n")
    linear = Header([card for card in cards.cards if re.match("CD|PC|CROTA|CRPIX", card.keyword)])
    linear.update(CTYPE1="RA---TAN", CTYPE2="DEC--TAN")
    plain, matrix = WCS(linear, fix=False), mapping.linear_part()
    for key in [key for key in cards if re.match("CD|PC|CROTA", key)]:
        del cards[key]
    origin = np.linalg.solve(matrix, plain.wcs.crpix - 1 - mapping(np.zeros((1, 2)))[0])
    return _with_matrix(cards, origin, plain.pixel_scale_matrix @ matrix)
