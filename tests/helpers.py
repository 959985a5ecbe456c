"""Nights and shortcuts that several test files share."""

from dataclasses import dataclass
from pathlib import Path

import astropy.units as u
import numpy as np
import pytest
from astropy.table import Table

import xstack
from xstack.synthetic import Mover, Night

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
RESULT_FILES = ["bundles", "candidates.ecsv", "candidates.parquet"]
needs_data = pytest.mark.skipif(not DATA.exists(), reason="the real data are not beside the checkout")


@dataclass(frozen=True)
class LopsidedNight(Night):
    """Each frame's PSF has a lobe on its own side, and the detector has a gap."""

    def psf(self, index, dx, dy):
        lobe = 0.5 * self.fwhm * np.exp(2.4j * index)
        main = super().psf(index, dx + 0.15 * lobe.real, dy + 0.15 * lobe.imag)
        return 0.8 * main + 0.2 * super().psf(index, dx - 0.85 * lobe.real, dy - 0.85 * lobe.imag)

    def image(self, index, movers):
        image = super().image(index, movers)
        image[:, 150:158] = np.nan
        return image


def pixels(low, high, angle=None):
    return xstack.Linear(rate=[low, high] * u.pix / u.hour, angle=angle)


def mover(night, x, y, vx, vy, snr, **more):
    return Mover(x, y, vx, vy, snr / night.snr_per_count, **more)


def write(night, folder, movers=(), edit=lambda index, hdu: hdu):
    """Write a night, letting `edit` change or replace each HDU. File names are not in order of time."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, hdu in enumerate(night.frames(list(movers))):
        (edit(index, hdu) or hdu).writeto(folder / name_of(index), output_verify="ignore")
    return folder


def name_of(index):
    return f"f{index * 7 % 10}{index:04d}.fits"


def accepted(table):
    """The accepted rows, without units."""
    return Table(Table(table[table["accepted"]]).as_array())


def assert_same_objects(first, second, tolerance=0.03):
    first, second = accepted(first), accepted(second)
    assert len(first) == len(second) > 0
    for name in ("x", "y", "vx", "vy"):
        np.testing.assert_allclose(first[name], second[name], atol=tolerance)
    np.testing.assert_allclose(first["snr"], second["snr"], rtol=tolerance / 10)
