"""A set of velocities as a union of convex polygons, each known by how far it reaches in fixed directions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

_SIDES = 64
_NORMALS = np.column_stack([f(np.arange(_SIDES) * 2 * np.pi / _SIDES) for f in (np.cos, np.sin)])
UNIT_GRID = (np.indices((32, 32)).reshape(2, -1).T + 0.5) / 32


@dataclass(frozen=True)
class Polygons:
    reach: NDArray  # (polygon, direction)

    @classmethod
    def around(cls, clouds: list[NDArray]) -> "Polygons":
        return cls(np.array([(points @ _NORMALS.T).max(axis=0) for points in clouds]))

    @property
    def fastest(self) -> float:
        return float(self.reach.max())

    def distance(self, velocity: NDArray) -> NDArray:
        """How far each velocity lies outside. Off a corner it is a little low."""
        along = velocity @ _NORMALS.T
        return np.maximum(np.min([(along - reach).max(axis=1) for reach in self.reach], axis=0), 0)

    @cached_property
    def _rectangle(self) -> tuple[NDArray, NDArray, NDArray]:
        """The axes of the smallest around it, and its corner and sides on them."""
        reach = self.reach.max(axis=0)
        widths = reach + np.roll(reach, _SIDES // 2)
        sides = (widths * np.roll(widths, -_SIDES // 4)).argmin() + np.array([0, _SIDES // 4])
        return _NORMALS[sides := sides % _SIDES], (reach - widths)[sides], widths[sides]

    def sample(self, unit: NDArray, margin: float) -> tuple[NDArray, NDArray]:
        """Velocities for points of the unit square, and weights whose mean is the area. Those outside weigh 0."""
        axes, corner, sides = self._rectangle
        velocity = (corner - margin + unit * (sides + 2 * margin)) @ axes
        return velocity, (sides + 2 * margin).prod() * (self.distance(velocity) <= margin)

    @cached_property
    def _filled(self) -> float:
        return float(np.mean(self.sample(UNIT_GRID, 1e-3 * self._rectangle[2].min())[1] > 0))

    def area(self, margin: float) -> float:
        return float(self._filled * (self._rectangle[2] + 2 * margin).prod())
