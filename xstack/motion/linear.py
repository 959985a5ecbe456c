"""Straight tracks: the range of velocities that a user asks for, and that range in pixels."""

from dataclasses import dataclass
from typing import Any

import astropy.units as u
import numpy as np
from numpy.typing import NDArray

from xstack.cube.astrometry import Sky, grid_points
from xstack.cube.boxes import Box
from xstack.errors import InputError
from xstack.motion.space import Space

_SKY_RATE, _PIXEL_RATE = u.arcsec / u.hour, u.pix / u.hour


def pair(name: str, values: Any, units: tuple[Any, ...], bare: Any) -> Any:
    try:
        both = u.Quantity(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"The {name} must be two numbers with a unit, not {values!r}.") from error
    if both.unit == u.dimensionless_unscaled and bare is not None:
        both = both * bare
    unit = next((unit for unit in units if both.unit.is_equivalent(unit)), None)
    if unit is None or both.shape != (2,) or not np.isfinite(both).all():
        raise InputError(f"The {name} must be two finite numbers in units like {units[0]}, not {values}.")
    return both.to(unit)


@dataclass(frozen=True, eq=False)
class Linear:
    """Motion in a straight line at constant speed.

    `rate` is the slowest and fastest speed, as an angle or in pixels per unit time. `angle` is a range of
    position angles, from north through east, which may wrap; the default is every direction.

    >>> Linear(rate=[2, 25] * u.arcsec / u.hour, angle=[350, 20] * u.deg).width_deg
    30.0
    """

    rate: Any
    angle: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", pair("rate", self.rate, (_SKY_RATE, _PIXEL_RATE), None))
        if self.angle is not None:
            object.__setattr__(self, "angle", pair("angle", self.angle, (u.deg,), u.deg))
        low, high = self.rate.value
        if low > high:
            raise InputError(f"The rate range {low:g}:{high:g} is in the wrong order. Write {high:g}:{low:g}.")
        if low < 0 or high == 0:
            raise InputError(f"The rate range {low:g}:{high:g} must hold speeds above 0. Use --angle for direction.")

    @property
    def width_deg(self) -> float:
        if self.angle is None or abs(turn := float(np.diff(self.angle.value)[0])) >= 360:
            return 360.0
        return turn % 360

    def describe(self) -> dict[str, Any]:
        return {
            "motion": "linear",
            "rate": self.rate.value.tolist(),
            "rate_unit": "arcsec/h" if self.rate.unit == _SKY_RATE else "pix/h",
            "angle": None if self.angle is None else self.angle.value.tolist(),
        }

    def in_pixels(self, wcs: str, field: Box) -> "Velocities":
        """The velocities on a reference grid, over the `field` of it that has data."""
        if self.rate.unit == _SKY_RATE and not wcs:
            raise InputError("The exposures have no WCS, so give the rate in pixels: --rate-unit pix/h.")
        low, high = self.rate.value
        start = 0.0 if self.angle is None else float(np.radians(self.angle.value[0]))
        sector = Sector(low, high, start, float(np.radians(self.width_deg)), wcs, self.rate.unit == _SKY_RATE)
        matrices = sector.matrices(grid_points(field, 3))
        if not np.isfinite(matrices).all():
            raise InputError("The reference exposure's WCS does not hold over the whole field.")
        return Velocities(sector, matrices)


@dataclass(frozen=True)
class Sector:
    """Part of a ring in the plane of (east, north) rates."""

    low: float
    high: float
    start: float
    width: float
    wcs: str
    in_arcsec: bool

    def matrices(self, xy: NDArray) -> NDArray:
        """For each point, the matrix from (vx, vy) to this plane."""
        if not self.wcs:
            return np.tile([[-1.0, 0.0], [0.0, 1.0]], (len(xy), 1, 1))
        matrices = Sky(self.wcs).jacobian(xy)
        return matrices if self.in_arcsec else matrices / _scale(matrices)[:, None, None]

    def distance(self, velocity: NDArray, matrices: NDArray) -> NDArray:
        """How far each velocity lies outside, in px/h. The leading axes broadcast."""
        east, north = (matrices[..., k, 0] * velocity[..., 0] + matrices[..., k, 1] * velocity[..., 1] for k in (0, 1))
        rate, turn = np.hypot(east, north), (np.arctan2(east, north) - self.start) % (2 * np.pi)
        aside = np.maximum(np.minimum(turn - self.width, 2 * np.pi - turn), 0)
        along, across = rate * np.cos(aside), rate * np.sin(aside)
        return np.hypot(along - np.clip(along, self.low, self.high), across) / _scale(matrices)


def _scale(matrices: NDArray) -> NDArray:
    return np.sqrt(np.abs(np.linalg.det(matrices)))


@dataclass(frozen=True)
class Velocities:
    """The pixel velocities that lie in a sector somewhere in the field: north and the scale vary over it."""

    sector: Sector
    matrices: NDArray  # on a 3 x 3 grid over the field

    @property
    def fastest(self) -> float:
        return float(self.sector.high / np.linalg.svd(self.matrices, compute_uv=False).min())

    def distance(self, velocity: NDArray) -> NDArray:
        # North turns from one grid point to the next, so points in between count too.
        matrices = np.concatenate([self.matrices, (self.matrices + self.matrices[4]) / 2])
        alike = np.unique((matrices / np.abs(matrices).max()).round(3), axis=0, return_index=True)[1]
        return self.sector.distance(velocity[:, None], matrices[alike]).min(axis=1)

    def sample(self, unit: NDArray, margin: float) -> tuple[NDArray, NDArray]:
        """Spread points of the unit square over the range at mid-field, grown by `margin` px/h.

        Returns velocities, and weights whose mean is the area in (px/h)².
        """
        sector, matrix = self.sector, self.matrices[4]
        scale = float(_scale(matrix))
        low, high = max(sector.low - margin * scale, 0), sector.high + margin * scale
        rate = low + unit[:, 0] * (high - low)
        aside = np.where(rate > margin * scale, np.arcsin(np.minimum(margin * scale / (rate + 1e-30), 1)), np.pi)
        width = np.minimum(sector.width + 2 * aside, 2 * np.pi)
        angle = sector.start + sector.width / 2 + (unit[:, 1] - 0.5) * width
        rates = rate[:, None] * np.column_stack([np.sin(angle), np.cos(angle)])
        return rates @ np.linalg.inv(matrix).T, (high - low) * rate * width / scale**2

    def area(self, margin: float) -> float:
        """In (px/h)², at mid-field."""
        return float(self.sample(np.repeat(np.linspace(0, 1, 33)[:, None], 2, axis=1), margin)[1].mean())


@dataclass(frozen=True)
class LineSpace(Space):
    sector: Sector
    origin: NDArray
    margin: float  # px/h

    def outside(self, tracks: NDArray) -> NDArray:
        states = tracks["state"]
        return self.sector.distance(states[:, 2:], self.sector.matrices(states[:, :2] + self.origin)) > self.margin
