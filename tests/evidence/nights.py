"""Small nights with the artefacts that real ones have, and what searches of many of them give."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

import xstack
from tests.helpers import mover, pixels, write
from xstack.synthetic import Night


@dataclass(frozen=True)
class DirtyNight(Night):
    rays: int = 12  # in each frame
    flashes: int = 1  # in each frame: shaped like a star, as a glint is
    hot_pixels: int = 25
    trail_chance: float = 0.15

    def spots(self, index):
        """Rows of (x, y, sigmas) for a frame's cosmic rays, and then for its flashes."""
        random, count = self._random(20, index), self.rays + self.flashes
        xy = random.uniform(2, np.array(self.shape[::-1]) - 5, (count, 2))
        return np.column_stack([xy, 10 ** random.uniform(0.5, [2.7] * self.rays + [2] * self.flashes)])

    @cached_property
    def hot(self):
        random = self._random(21)
        return random.integers(0, self.shape, (self.hot_pixels, 2)).T, 10 ** random.uniform(0.3, 2.5, self.hot_pixels)

    def image(self, index, movers):
        image, random, noise = super().image(index, movers), self._random(22, index), np.sqrt(self.sky)
        rows, columns = np.indices(self.shape)
        for k, (x, y, size) in enumerate(self.spots(index)):
            if k >= self.rays:
                shape = self.psf(index, columns - x, rows - y)
                image += size * noise * shape / np.linalg.norm(shape)
                continue
            for step in np.arange(random.integers(1, 5)) * np.exp(2j * np.pi * random.uniform()):
                image[max(round(y + step.imag), 0), max(round(x + step.real), 0)] += size * noise
        image[tuple(self.hot[0])] += self.hot[1] * noise
        if random.uniform() < self.trail_chance:
            turn, (x, y) = random.uniform(0, np.pi), random.uniform(0, self.shape[::-1])
            across = (columns - x) * np.sin(turn) - (rows - y) * np.cos(turn)
            image += 10 ** random.uniform(0, 2) * noise * np.exp2(-((2 * across / self.widths[index]) ** 2))
        return image


DIRTY = DirtyNight(
    shape=(128, 160), exposures=21, seeing_change=0.1, cloud_mag=0.3, dither_px=4, fwhm=3.0, stars_per_mpx=2000
)
MOTION = pixels(3, 10)


def some_movers(night, count=8):
    random = np.random.default_rng([night.seed, 99])
    xy = random.uniform(0.1, 0.9, (count, 2)) * night.shape[::-1]
    velocity = random.uniform(4, 10, count) * np.exp(2j * np.pi * random.uniform(size=count))
    snr = np.exp(random.uniform(np.log(6), np.log(30), count))
    return [mover(night, *at, v.real, v.imag, each) for at, v, each in zip(xy, velocity, snr, strict=True)]


def searched(folder, seed, with_movers=False, night=DIRTY, **options):
    night = replace(night, seed=seed)
    movers = some_movers(night) if with_movers else []
    return night, movers, xstack.search(write(night, folder / str(seed), movers), MOTION, **options)


def paths(night, table):
    """(row, exposure) positions as complex numbers."""
    x, y, vx, vy = (np.asarray(table[name].value)[:, None] for name in ("x", "y", "vx", "vy"))
    return x + 1j * y + (vx + 1j * vy) * (night.hours + (night.middle_mjd - np.asarray(table["mjd_utc"])[:, None]) * 24)


def score(night, movers, table, fdr=0.1):
    """The rows at level 2, which of them are false, the movers they hold, and the artefacts on false ones."""
    found = paths(night, table[table["q_l2"] <= fdr])
    truth = np.array([m.x + 1j * m.y + (m.vx + 1j * m.vy) * night.hours for m in movers]).reshape(-1, night.exposures)
    same = np.abs(found[:, None] - truth).mean(axis=2) < night.fwhm
    false, touched = found[~same.any(axis=1)], 0
    for index in range(night.exposures if len(false) else 0):
        x, y = night.wcs(0).wcs_world2pix(night.wcs(index).wcs_pix2world(night.spots(index)[:, :2], 0), 0).T
        touched += (np.abs(false[:, index, None] - x - 1j * y) < night.fwhm).any(axis=0).sum()
    return len(found), len(false), same.any(axis=0), touched
