"""Simulated nights, for the demo, the tests and the benchmarks.

Sources are drawn from formulas, through each frame's own WCS, with none of the code that finds them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.time import Time
from astropy.wcs import WCS
from numpy.typing import NDArray

START_MJD = 60000.1
ARCSEC_PER_PX = 0.5
ZERO_POINT = 28.0


@dataclass(frozen=True)
class Mover:
    """On the first exposure's grid at mid-night, in pixels, px/h and that exposure's counts."""

    x: float
    y: float
    vx: float
    vy: float
    flux: float
    variation_mag: float = 0.0  # peak to peak
    period_h: float = 4.0


@dataclass(frozen=True)
class Night:
    """A sequence of exposures. Everything random follows from `seed`."""

    shape: tuple[int, int] = (256, 256)
    exposures: int = 30
    span_h: float = 4.0
    exposure_s: float = 60.0
    fwhm: float = 3.5
    seeing_change: float = 0.0  # rms, as a share
    cloud_mag: float = 0.0  # the most that transparency falls
    elongation: float = 0.0  # the most by which one axis of a PSF is longer, as a share
    moffat_beta: float | None = None  # None for a Gaussian
    dither_px: float = 0.0
    rotation_deg: float = 0.0
    stars_per_mpx: float = 0.0  # 0 makes difference images, with their PSF width and zero point in the header
    sky: float = 400.0  # counts, of one electron each
    centre: tuple[float, float] = (150.0, 10.0)
    mirrored: bool = False
    uneven: bool = False
    seed: int = 0

    def _random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream])

    @property
    def middle_mjd(self) -> float:
        return START_MJD + self.span_h / 48

    @cached_property
    def hours(self) -> NDArray:
        """Mid-exposure, from the middle of the night."""
        steps = self._random(0).uniform(0.3, 1.7, self.exposures) if self.uneven else np.ones(self.exposures)
        elapsed = np.cumsum(steps) - steps[0]
        return (elapsed / elapsed[-1] - 0.5) * self.span_h

    @cached_property
    def transparency(self) -> NDArray:
        dimming = self._random(1).uniform(0, self.cloud_mag, self.exposures)
        return 10 ** (-0.4 * (dimming - dimming[0]))

    @cached_property
    def widths(self) -> NDArray:
        random = self._random(2)
        drift = np.sin(2 * np.pi * (self.hours / self.span_h + random.uniform()))
        return self.fwhm * np.exp(self.seeing_change * (drift + 0.7 * random.standard_normal(self.exposures)))

    def psf(self, index: int, dx: NDArray, dy: NDArray) -> NDArray:
        """The light in a pixel at (dx, dy) from a source of unit flux."""
        random = self._random(3, index)
        stretch, turn = np.sqrt(1 + random.uniform(0, self.elongation)), random.uniform(0, np.pi)
        along, across = dx * np.cos(turn) + dy * np.sin(turn), dy * np.cos(turn) - dx * np.sin(turn)
        square = ((along / stretch) ** 2 + (across * stretch) ** 2) * (2 / self.widths[index]) ** 2
        area = np.pi * self.widths[index] ** 2 / 4
        if self.moffat_beta is None:
            return np.log(2) / area * np.exp2(-square)
        core = 2 ** (1 / self.moffat_beta) - 1
        return (self.moffat_beta - 1) * core / area * (1 + core * square) ** -self.moffat_beta

    def wcs(self, index: int) -> WCS:
        dx, dy, turn = self._random(4, index).uniform(-1, 1, 3) * (index > 0)
        cos, sin = np.cos(np.radians(turn * self.rotation_deg)), np.sin(np.radians(turn * self.rotation_deg))
        wcs = WCS(naxis=2)
        wcs.wcs.ctype, wcs.wcs.crval = ["RA---TAN", "DEC--TAN"], self.centre
        wcs.wcs.crpix = (np.array(self.shape[::-1]) + 1) / 2 + self.dither_px * np.array([dx, dy])
        wcs.wcs.cd = ARCSEC_PER_PX / 3600 * np.array([[cos, -sin], [sin, cos]]) * [1 if self.mirrored else -1, 1]
        return wcs

    @cached_property
    def stars(self) -> NDArray:
        """Rows of (x, y, flux), from below the limit of the stack up to S/N 3,000 in one frame."""
        random, margin = self._random(5), 10 + self.dither_px
        size = np.array(self.shape[::-1]) + 2 * margin
        count = round(self.stars_per_mpx * size.prod() / 1e6)
        snr = np.minimum(random.uniform(size=count) ** (-1 / 0.45), 3000)
        xy = random.uniform(size=(count, 2)) * size - margin
        return np.column_stack([xy, snr * np.sqrt(self.exposures) / self.snr_per_count])

    @cached_property
    def information(self) -> NDArray:
        """Each exposure's B for an untrailed source of one count."""
        reach = int(4 * self.widths.max())
        dy, dx = np.mgrid[-reach : reach + 1, -reach : reach + 1]
        power = np.array([(self.psf(index, dx, dy) ** 2).sum() for index in range(self.exposures)])
        return self.transparency**2 * power / self.sky

    @property
    def snr_per_count(self) -> float:
        """Of the ideal matched filter, for a source that is in every frame."""
        return float(np.sqrt(self.information.sum()))

    def _sources(self, index: int, movers: list[Mover]) -> NDArray:
        rows = [self.stars]
        for mover in movers:
            parts = int(4 * np.hypot(mover.vx, mover.vy) * self.exposure_s / 3600 / self.fwhm) + 1
            hours = self.hours[index] + ((np.arange(parts) + 0.5) / parts - 0.5) * self.exposure_s / 3600
            flux = mover.flux * 10 ** (0.2 * mover.variation_mag * np.sin(2 * np.pi * hours / mover.period_h))
            rows.append(np.column_stack([mover.x + mover.vx * hours, mover.y + mover.vy * hours, flux / parts]))
        sources = np.concatenate(rows)
        if len(sources):
            sources[:, :2] = self.wcs(index).wcs_world2pix(self.wcs(0).wcs_pix2world(sources[:, :2], 0), 0)
        return sources

    def image(self, index: int, movers: list[Mover]) -> NDArray:
        reach = int(np.ceil((2.5 if self.moffat_beta is None else 5) * self.widths[index]))
        x, y, flux = self._sources(index, movers).T[:, :, None, None]
        dy, dx = np.mgrid[-reach : reach + 1, -reach : reach + 1]
        rows, columns = np.rint(y).astype(int) + dy, np.rint(x).astype(int) + dx
        inside = (rows >= 0) & (rows < self.shape[0]) & (columns >= 0) & (columns < self.shape[1])
        values = (flux * self.transparency[index] * self.psf(index, columns - x, rows - y))[inside]
        pixels = (rows * self.shape[1] + columns)[inside]
        light = np.bincount(pixels, values, self.shape[0] * self.shape[1]).astype(np.float32).reshape(self.shape)
        noise = self._random(6, index).standard_normal(self.shape, np.float32) * np.sqrt(light + np.float32(self.sky))
        return light + noise + np.float32(self.sky if self.stars_per_mpx else 0)

    def frames(self, movers: list[Mover]) -> Iterator[fits.PrimaryHDU]:
        for index in range(self.exposures):
            header = self.wcs(index).to_header()
            start = self.middle_mjd + self.hours[index] / 24 - self.exposure_s / 2 / 86400
            header["DATE-OBS"], header["EXPTIME"] = Time(start, format="mjd").isot, self.exposure_s
            header["MAGZP"] = ZERO_POINT + 2.5 * np.log10(self.transparency[index])
            if not self.stars_per_mpx:
                header["FWHM"] = self.widths[index], "[pix]"
            yield fits.PrimaryHDU(self.image(index, movers), header)

    def write(self, folder: Path, movers: list[Mover]) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        for index, frame in enumerate(self.frames(movers)):
            frame.writeto(folder / f"frame_{index:04d}.fits", overwrite=True)
        return folder

    def match(self, movers: list[Mover], table: Any, tolerance_px: float | None = None) -> NDArray:
        """For each mover, the accepted row of a candidate table that is near it at both ends, or -1."""
        column = {name: np.asarray(table[name]) for name in ("mjd_utc", "x", "y", "vx", "vy", "accepted")}
        ends = self.hours[[0, -1], None]
        elapsed = ends + (self.middle_mjd - column["mjd_utc"]) * 24
        x, y = column["x"] + column["vx"] * elapsed, column["y"] + column["vy"] * elapsed
        rows = []
        for mover in movers:
            miss = np.hypot(x - mover.x - mover.vx * ends, y - mover.y - mover.vy * ends).max(axis=0)
            near = np.flatnonzero(column["accepted"] & (miss < (tolerance_px or 1.5 * self.fwhm)))
            rows.append(near[miss[near].argmin()] if len(near) else -1)
        return np.array(rows, int)
