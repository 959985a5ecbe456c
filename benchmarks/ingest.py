"""`make bench-ingest`: FITS files to a cube, in megapixels per core-second. Needs 12 GB in the temporary folder."""

import os
import time
from dataclasses import replace

import numpy as np

import xstack
from benchmarks.parts import run_parts
from benchmarks.workloads import NIGHT
from xstack.synthetic import Night

FLOOR = 12


def _time(name, night, folder, edit=lambda hdu: None):
    for each, place in ((replace(night, shape=(128, 128), exposures=8, stars_per_mpx=4000), "warm"), (night, "frames")):
        (folder / place).mkdir()
        for index, hdu in enumerate(each.frames([])):
            edit(hdu)
            hdu.writeto(folder / place / f"{index}.fits")
        os.sync()
        start, spent = time.perf_counter(), time.process_time()
        cube = xstack.ingest(folder / place, folder / "cube", overwrite=True, progress=False)
        seconds, spent = time.perf_counter() - start, time.process_time() - spent
    rate = np.prod(night.shape) * night.exposures / 1e6 / spent
    print(
        f"{name}: {seconds:.1f} s, {rate:.1f} Mpx per core-second, {spent / night.exposures * 1e3:.0f} core-ms each; "
        f"{int(cube.usable.sum())} of {night.exposures} used."
    )
    return rate if cube.usable.all() else 0


def night(folder):
    return _time("night", NIGHT.night, folder) >= FLOOR


def huge(folder):
    return (
        _time(
            "4 of 10,000 x 10,000", replace(NIGHT.night, shape=(10_000, 10_000), exposures=4, stars_per_mpx=100), folder
        )
        >= FLOOR
    )


TINY = Night((64, 64), 5000, fwhm=2.5, exposure_s=2, dither_px=2, stars_per_mpx=8000, seed=1)


def tiny(folder):
    return _time("5,000 of 64 x 64", TINY, folder) > 0


def unsolved(folder):
    return _time("5,000 of 64 x 64 with no WCS", TINY, folder, lambda hdu: hdu.header.remove("CTYPE1")) > 0


def hot(folder):
    def warm_up(hdu):
        hdu.data += np.random.default_rng(0).exponential(100, hdu.shape).astype(np.float32)

    return (
        _time(
            "50 of 2048 x 2048 with no darks", replace(NIGHT.night, shape=(2048, 2048), exposures=50), folder, warm_up
        )
        > 0
    )


if __name__ == "__main__":
    run_parts(night, huge, tiny, unsolved, hot)
