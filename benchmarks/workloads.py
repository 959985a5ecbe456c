"""The two workloads, each with planted movers near the threshold."""

from dataclasses import dataclass, replace

import astropy.units as u
import numpy as np

import xstack
from xstack.synthetic import Mover, Night

THRESHOLD = 8.0
LATTICE_DRIFT_PX = 2.0  # between neighbouring velocities of the reference search, over the whole night


@dataclass(frozen=True)
class Workload:
    name: str
    night: Night
    longest_px: float
    planted: int = 60

    @property
    def fastest(self):
        return self.longest_px / self.night.span_h

    @property
    def motion(self):
        return xstack.Linear(rate=[0, self.fastest] * u.pix / u.hour)

    def reference_velocities(self):
        reach = int(self.longest_px / LATTICE_DRIFT_PX)
        grid = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1).T
        return grid[np.hypot(*grid.T) <= reach] * LATTICE_DRIFT_PX / self.night.span_h

    @property
    def reference_samples(self):
        return len(self.reference_velocities()) * self.night.exposures * float(np.prod(self.night.shape))

    def movers(self):
        """Uniform over the field and the bank, from 5 FWHM long, at ideal S/N from 7 to 11."""
        random = np.random.default_rng(self.night.seed + 1)
        x, y = random.uniform(size=(2, self.planted)) * np.array(self.night.shape[::-1])[:, None]
        speed = np.sqrt(random.uniform((5 * self.night.fwhm) ** 2, self.longest_px**2, self.planted))
        velocity = speed / self.night.span_h * np.exp(2j * np.pi * random.uniform(size=self.planted))
        flux = random.uniform(7, 11, self.planted) / self.night.snr_per_count
        return [Mover(*row) for row in zip(x, y, velocity.real, velocity.imag, flux, strict=True)]

    def with_shape(self, shape):
        planted = round(self.planted * np.prod(shape) / np.prod(self.night.shape))
        return replace(self, night=replace(self.night, shape=shape), planted=planted)


WIDE = Workload("wide", Night(shape=(1024, 1024), exposures=200, span_h=6.0, sky=4000, seed=10), 400)
NIGHT = Workload(
    "night",
    Night(
        shape=(2048, 4096),
        exposures=100,
        span_h=4.0,
        exposure_s=120,
        seeing_change=0.12,
        cloud_mag=0.3,
        elongation=0.15,
        moffat_beta=3.0,
        dither_px=20,
        rotation_deg=0.05,
        stars_per_mpx=600,
        sky=4000,
        seed=20,
    ),
    60,
)
