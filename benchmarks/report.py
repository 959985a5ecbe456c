"""`python -m benchmarks.report`: the time and size of a report of 500 candidates."""

import time

import astropy.units as u
import numpy as np

import xstack
from benchmarks.parts import run_parts
from xstack.synthetic import Mover, Night

CANDIDATES, MOST_SECONDS, MOST_MB = 500, 30, 25
# The page is at its largest with stamps of 41 pixels, 100 points a curve, and sources bright enough for 12 frames.
NIGHT = Night(shape=(800, 1000), exposures=100, span_h=2.0, fwhm=4.2, seed=1)


def report(folder):
    random, flux = np.random.default_rng(0), 40 / NIGHT.snr_per_count
    places = [(44 + 38 * (index % 25), 39 + 38 * (index // 25)) for index in range(CANDIDATES)]
    velocities = 8 * np.exp(1j * random.uniform(0, 1, CANDIDATES))
    movers = [Mover(x, y, v.real, v.imag, flux) for (x, y), v in zip(places, velocities, strict=True)]
    (folder / "frames").mkdir()
    for index, hdu in enumerate(NIGHT.frames(movers)):
        hdu.writeto(folder / "frames" / f"{index}.fits")
    motion = xstack.Linear(rate=[6, 10] * u.pix / u.hour)
    found = len(xstack.search(folder / "frames", motion, output=folder / "run", threshold=10, progress=False))
    start = time.perf_counter()
    path = xstack.report(folder / "run").path
    seconds, megabytes = time.perf_counter() - start, path.stat().st_size / 1e6
    print(f"{found} candidates in {NIGHT.exposures} exposures: {seconds:.1f} s, {megabytes:.1f} MB.")
    return found >= CANDIDATES and seconds <= MOST_SECONDS and megabytes <= MOST_MB


if __name__ == "__main__":
    run_parts(report)
