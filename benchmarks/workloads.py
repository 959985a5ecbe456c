"""The two workloads, each with planted movers near the threshold."""

from dataclasses import dataclass, replace

import astropy.units as u
import numpy as np

import xstack
from benchmarks.sizes import SIZES, Size
from xstack.synthetic import Mover, Night


@dataclass(frozen=True)
class Workload:
    name: str
    night: Night
    longest_px: float
    planted: int = 60

    @property
    def size(self):
        return Size(self.night.shape, self.night.exposures, self.night.span_h, self.longest_px)

    @property
    def motion(self):
        return xstack.Linear(rate=[0, self.size.fastest] * u.pix / u.hour)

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


def _workload(name, **conditions):
    shape, exposures, span_h, longest_px = SIZES[name]
    return Workload(name, Night(shape, exposures, span_h, sky=4000, **conditions), longest_px)


WIDE = _workload("wide", seed=10)
NIGHT = _workload(
    "night",
    exposure_s=120,
    seeing_change=0.12,
    cloud_mag=0.3,
    elongation=0.15,
    moffat_beta=3.0,
    dither_px=20,
    rotation_deg=0.05,
    stars_per_mpx=600,
    seed=20,
)
