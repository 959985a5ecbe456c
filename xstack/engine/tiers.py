"""Ranges of speed that are screened with ever wider filters.

A round filter gets as much of a trail when it is as wide as the trail is long as when it is as narrow as the PSF, and
more in between. One that is k times wider needs k² times fewer velocities and k² times fewer starts.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from xstack.cube.stack import Stack
from xstack.engine.lattice import Lattice, choose_lattice
from xstack.motion.bank import Bank
from xstack.motion.metric import Metric
from xstack.motion.region import UNIT_GRID
from xstack.motion.space import Region, Space
from xstack.settings import Detection

_BLURS = (1, 2, 4, 8, 16)
_LEAST_TRAIL_EFFICIENCY = 0.85  # A lower screen threshold would let the noise swamp the follow-up.


@dataclass(frozen=True)
class _Speeds:
    """The part of a region between two speeds."""

    region: Region
    low: float
    fastest: float
    margin: float  # at which its area is measured

    def distance(self, velocity: NDArray) -> NDArray:
        speed = np.hypot(*velocity.T)
        return np.maximum(self.region.distance(velocity), np.maximum(self.low - speed, speed - self.fastest))

    def sample(self, unit: NDArray, margin: float) -> tuple[NDArray, NDArray]:
        """From the ring or from the region, whichever is smaller."""
        low, high = max(self.low - margin, 0), self.fastest + margin
        if (area := np.pi * (high**2 - low**2)) < self.region.area(margin):
            turn = np.sqrt(low**2 + unit[:, 0] * (high**2 - low**2)) * np.exp(2j * np.pi * unit[:, 1])
            velocity, weight = np.column_stack([turn.real, turn.imag]), np.full(len(unit), area)
        else:
            velocity, weight = self.region.sample(unit, margin)
        return velocity, weight * (self.distance(velocity) <= 1.01 * margin)

    @cached_property
    def _area(self) -> float:
        return float(self.sample(UNIT_GRID, self.margin)[1].mean()) + self.margin**2

    def area(self, margin: float) -> float:
        return self._area


@dataclass(frozen=True)
class Tier:
    blur: int  # times the width of the PSF
    metric: Metric  # of the PSF itself
    regions: dict[int, Region]  # by the part of the space
    lattice: Lattice

    def bank(self, part: int) -> Bank:
        return Bank(self.regions[part], self.lattice.step, self.lattice.cell)

    def level(self, speed: NDArray) -> NDArray:
        """The screen's threshold."""
        return self.lattice.threshold * _lowering(self.metric, self.blur, speed)


def _lowering(metric: Metric, blur: int, speed: NDArray) -> NDArray:
    return np.maximum(metric.untrailed_efficiency(speed) * (blur == 1), _LEAST_TRAIL_EFFICIENCY)


def make_tiers(stack: Stack, metric: Metric, space: Space, threshold: float, detection: Detection) -> list[Tier]:
    """Each takes over at the speed at which a trail is as wide, in its rms, as its filter."""
    edges = list(map(metric.speed_for, _BLURS))
    tiers = []
    for blur, low, high in zip(_BLURS, edges, [*edges[1:], np.inf], strict=True):
        regions: dict[int, Region] = {
            part: region
            if low == 0 and region.fastest < high
            else _Speeds(region, low, min(high, region.fastest), blur * metric.margin)
            for part, region in enumerate(space.parts)
            if region.fastest >= low and region.distance(np.zeros((1, 2)))[0] < high
        }
        if regions:
            usual = _lowering(metric, blur, np.array(0.8 * max(region.fastest for region in regions.values())))
            own, wider = (
                replace(space, parts=list(regions.values()), misses=space.misses * blur),
                replace(metric, sigma=blur * metric.sigma),
            )
            tiers.append(
                Tier(blur, metric, regions, choose_lattice(stack, wider, own, threshold, detection, float(usual)))
            )
    return tiers
