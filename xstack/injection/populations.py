"""How fakes move: on straight lines, or on bound orbits. The rest of a completeness run is the same for both."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from astropy.table import QTable
from numpy.typing import NDArray

from xstack.cube.astrometry import Sky
from xstack.cube.stack import Stack
from xstack.dynamics.kepler import GM_SUN, elements, propagate, to_ecliptic
from xstack.errors import InputError
from xstack.injection.axes import Axis, even_axis
from xstack.injection.field import Field
from xstack.motion.linear import Sector, Velocities
from xstack.motion.orbit_space import FREE, OrbitSpace
from xstack.motion.paths import basis
from xstack.motion.sight import cartesian, from_cartesian, orbits_along
from xstack.motion.space import Space

_RATES, _DIRECTIONS, _DISTANCES, _INCLINATIONS = 5, 4, 5, 3
_NEAR_H = 4.0  # Exposures this close to the middle one make an orbit search's field.
_OBSERVER_AU_DAY, _APHELION_AU = 0.0222, 1.02  # The speed is the Earth's and a low satellite's together.
_TRIALS = 4000
Mover = Callable[[NDArray], NDArray]  # from each fake's (x, y) to its state, which is NaN if it cannot be there


@dataclass(frozen=True)
class Population(ABC):
    stack: Stack

    @property
    @abstractmethod
    def sector(self) -> Sector:
        """In whose terms rates and directions are given."""

    @abstractmethod
    def describe(self) -> dict[str, Any]: ...

    @abstractmethod
    def draw(self, unit: NDArray, random: np.random.Generator) -> tuple[NDArray, Mover]:
        """For points of the unit square: states that start at (0, 0), and the same fakes as they move elsewhere."""

    @abstractmethod
    def axes(self, table: QTable) -> list[tuple[Axis, NDArray]]:
        """The grid's axes of motion, and each fake's value on them. Curves are fitted in each cell of the first."""

    @cached_property
    def field(self) -> Field:
        return Field(self.stack)

    @property
    def possible(self) -> float:
        """The share of draws that give a state."""
        return 1.0

    def places(self, states: NDArray) -> NDArray:
        """The (x, y) that the table gives."""
        return states[:, :2]

    def columns(self, states: NDArray) -> dict[str, NDArray]:
        return {}


@dataclass(frozen=True)
class Lines(Population):
    """Uniform in rate and direction."""

    ring: Velocities

    @property
    def sector(self) -> Sector:
        return self.ring.sector

    def describe(self) -> dict[str, Any]:
        sector = self.sector
        return {
            "rate": [float(sector.low), float(sector.high)],
            "angle": np.degrees([sector.start, sector.start + sector.width]).round(9).tolist(),
        }

    def draw(self, unit: NDArray, random: np.random.Generator) -> tuple[NDArray, Mover]:
        velocity, _ = self.ring.sample(unit, 0)

        def at(xy: NDArray) -> NDArray:
            # North and the scale vary over the field, and each fake keeps the rate and direction that it drew.
            local, rates = self.sector.matrices(xy + self.stack.origin), self.ring.matrices[4] @ velocity[..., None]
            return np.column_stack([xy, np.linalg.solve(local, rates)[..., 0]])

        return np.pad(velocity, ((0, 0), (2, 0))), at

    def axes(self, table: QTable) -> list[tuple[Axis, NDArray]]:
        sector = self.sector
        (start, width), unit = np.degrees([sector.start, sector.width]), "arcsec/h" if sector.in_arcsec else "pix/h"
        angle = (table["angle"].value - start + 180 - width / 2) % 360 + start - 180 + width / 2
        return [
            (even_axis("rate", unit, sector.low, sector.high, _RATES), table["rate"].value),
            (even_axis("angle", "deg", start, start + width, _DIRECTIONS), angle),
        ]


@dataclass(frozen=True)
class BoundOrbits(Population):
    """Uniform in distance, and then as `Orbits.draw` has them. Positions are in the exposure nearest the epoch."""

    space: OrbitSpace
    wcs: str

    @property
    def _middle(self) -> int:
        return int(np.abs(self.stack.hours).argmin())

    @cached_property
    def field(self) -> Field:
        """A pointing that follows the objects sweeps far more sky than it holds at any one time."""
        return Field(self.stack.take(np.abs(self.stack.hours - self.stack.hours[self._middle]) <= _NEAR_H))

    @cached_property
    def _rates(self) -> NDArray:
        """Edges in arcsec/h. They follow from the distances alone, so that the grids of all fields share them."""
        motion = self.space.motion
        delta = np.maximum(motion.distance.value - _APHELION_AU, motion.nearest.value)
        near, far = np.degrees((_OBSERVER_AU_DAY + np.sqrt(2 * GM_SUN / motion.distance.value)) / delta) * 3600 / 24
        return np.array([0, *(float(f"{edge:.2g}") for edge in np.geomspace(far / 3, near, _RATES))])

    @property
    def sector(self) -> Sector:
        return Sector(0, self._rates[-1], 0, 2 * np.pi, self.wcs, True)

    def describe(self) -> dict[str, Any]:
        return {
            **{name: getattr(self.space.motion, name).value.tolist() for name in ("distance", "inclination")},
            "velocity": "bound, and uniform in the cube of the speed and in the sine of the angle of climb",
        }

    def _states(self, unit: NDArray, seed: int, xy: NDArray) -> NDArray:
        motion, sight = self.space.motion, self.space.sight
        observer, toward = sight.observer[self._middle], Sky(self.wcs).to_sky(xy + self.stack.origin).cartesian
        along, distance = toward.xyz.value.T @ observer, np.interp(unit[:, 0], (0, 1), motion.distance.value)
        square = along**2 - observer @ observer + distance**2
        half = np.sqrt(np.where(square > 0, square, np.nan))
        # Inside the observer's own orbit, a line of sight meets each distance twice.
        delta = np.where((unit[:, 1] < 0.5) & (-along - half >= motion.nearest.value), -half, half) - along
        drawn = motion.draw(observer + (delta * toward.xyz.value).T, np.random.default_rng(seed))
        some = np.isfinite(drawn).all(axis=1) & (delta >= motion.nearest.value)
        states = np.full((len(xy), 4 + self.space.bends.shape[-1]), np.nan)
        if some.any():
            at_epoch = propagate(drawn[some], -sight.days[self._middle])
            states[some] = self.space.states_of(from_cartesian(sight, at_epoch))
        return states

    def draw(self, unit: NDArray, random: np.random.Generator) -> tuple[NDArray, Mover]:
        seed = int(random.integers(2**63))
        states = self._states(unit, seed, np.tile(self.field.stack.middle, (len(unit), 1)))
        states[:, :2] -= self.places(states)
        return states, lambda xy: self._states(unit, seed, xy)

    @cached_property
    def possible(self) -> float:
        random = np.random.default_rng(0)
        if not (share := np.isfinite(self.draw(random.random((_TRIALS, 2)), random)[0][:, 0]).mean()):
            raise InputError(
                "Hardly any orbit of this range passes through the middle of the field, so no fakes can be drawn. "
                "Widen --distance or --inclination."
            )
        return float(share)

    def places(self, states: NDArray) -> NDArray:
        return states @ basis(self.stack)[self._middle].T

    def columns(self, states: NDArray) -> dict[str, NDArray]:
        orbits, _ = orbits_along(self.space.sight, np.ascontiguousarray(states[:, :FREE]))
        moving = to_ecliptic(cartesian(self.space.sight, orbits))
        distance = np.linalg.norm(moving[:, :3], axis=1)
        return {"distance": distance, "delta": 1 / orbits[:, 4], "inclination": elements(moving)["inc"]}

    def axes(self, table: QTable) -> list[tuple[Axis, NDArray]]:
        motion = self.space.motion
        axes = [
            even_axis("distance", "au", motion.distance.value[0], motion.distance.value[1], _DISTANCES),
            even_axis("inclination", "deg", motion.inclination.value[0], motion.inclination.value[1], _INCLINATIONS),
            Axis("rate", "arcsec/h", self._rates),
        ]
        # Every fake was drawn inside the range, but may have just left it by the epoch.
        return [(axis, table[axis.name].value.clip(*axis.edges[[0, -1]])) for axis in axes]


def population_of(space: Space, stack: Stack, wcs: str) -> Population:
    """`stack` carries the bends of `space`."""
    if isinstance(space, OrbitSpace):
        return BoundOrbits(stack, space, wcs)
    (ring,) = space.parts
    assert isinstance(ring, Velocities)
    return Lines(stack, ring)
