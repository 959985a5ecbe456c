"""Roughly where a detector lies on the sky, found many times faster than through `Sky`."""

from dataclasses import dataclass

import numpy as np
from astropy.wcs import Wcsprm
from numpy.typing import NDArray

from xstack.cube.astrometry import Sky

_ARCSEC = 180 * 3600 / np.pi


def _to_icrs(wcs: str, xy: NDArray) -> NDArray:
    plain = Wcsprm("".join(card.ljust(80) for card in wcs.splitlines()).encode(), relax=True, warnings=False)
    plain.set()
    modern = plain.radesys == "ICRS" or (plain.radesys, plain.equinox) == ("FK5", 2000)  # 0.03 arcsec apart
    if modern and (plain.naxis, plain.lng, plain.lngtyp) == (2, 0, "RA"):
        return plain.p2s(xy, 0)["world"].T
    sky = Sky(wcs).to_sky(xy).spherical
    return np.array([sky.lon.deg, sky.lat.deg])


@dataclass(frozen=True)
class Footprint:
    ra: float
    dec: float
    middle: NDArray  # a unit vector
    steps: NDArray  # its change for a pixel in x, and in y
    size: NDArray

    @classmethod
    def of(cls, wcs: str, shape: tuple[int, ...]) -> "Footprint | None":
        """None if the WCS gives no position or no scale."""
        if not wcs:
            return None
        size = np.array([shape[-1], shape[-2]])
        try:
            degrees = _to_icrs(wcs, (size - 1) / 2 + np.array([[0, 0], [1, 0], [0, 1]]))
        except ValueError:
            return None
        ra, dec = np.radians(degrees)
        points = np.array([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)]).T
        found = cls(float(degrees[0, 0] % 360), float(degrees[1, 0]), points[0], points[1:] - points[0], size)
        return found if found.arcsec_per_px > 0 else None

    @property
    def arcsec_per_px(self) -> float:
        return float(np.sqrt((self.steps**2).sum(1)).mean() * _ARCSEC)

    def sides_to(self, other: "Footprint") -> float:
        """How far the other's middle is from this one's, in lengths of a side: 1 for the detector next to it."""
        if self.middle @ other.middle < 0:
            return np.inf
        return float(np.abs(self.steps @ (other.middle - self.middle) / (self.steps**2).sum(1) / self.size).max())

    def overlaps(self, other: "Footprint") -> bool:
        """Whether either holds the other's middle. Neighbours may share an edge, where overscan is."""
        return min(self.sides_to(other), other.sides_to(self)) < 0.5
