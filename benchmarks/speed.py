"""`make bench`: speed beside the direct sum, sensitivity beside the reference search, and peak memory.

Needs 15 GB free in the temporary folder. `python -m benchmarks.speed wide night nulls` runs parts.
"""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
from dask.system import CPU_COUNT

import xstack
from benchmarks.parts import run_parts
from benchmarks.reference import direct_rate, reference_recovers
from benchmarks.sizes import THRESHOLD
from benchmarks.workloads import NIGHT, WIDE

REPEATS = 5


def _warm_up(workload, folder):
    """Compile the kernels, which happens once after installation."""
    small = replace(workload, night=replace(workload.night, shape=(256, 256), exposures=30), planted=5)
    frames = small.night.write(folder / "warm", small.movers())
    xstack.search(frames, small.motion, threshold=THRESHOLD, differenced=not small.night.stars_per_mpx)


def _compare(workload, source, folder, floor):
    seconds = []
    for _ in range(REPEATS):
        os.sync()
        start = time.perf_counter()
        table = xstack.search(source, workload.motion, threshold=THRESHOLD, output=folder / "run", progress=False)
        seconds.append(time.perf_counter() - start)
        shutil.rmtree(folder / "run")
    rate, median = direct_rate(workload, CPU_COUNT), np.median(seconds)
    direct = workload.size.reference_samples / rate
    found = (workload.night.match(workload.movers(), table) >= 0).sum()
    print(
        f"{workload.name}: {median:.2f} s ({min(seconds):.2f} to {max(seconds):.2f}) against {direct:.0f} s for the "
        f"direct sum ({rate / CPU_COUNT:.2e} samples/s on each of {CPU_COUNT} cores): {direct / median:.1f} times "
        f"as fast; the floor is {floor}. Accepted {found} planted movers and {table['accepted'].sum() - found} others."
    )
    return direct / median >= floor


def wide(folder):
    _warm_up(WIDE, folder)
    cube = xstack.ingest(WIDE.night.write(folder / "frames", WIDE.movers()), folder / "cube", differenced=True)
    return _compare(WIDE, cube, folder, 200)


def night(folder):
    _warm_up(NIGHT, folder)
    return _compare(NIGHT, NIGHT.night.write(folder / "frames", NIGHT.movers()), folder, 4)


def fakes(folder):
    """2,000 fakes on `night` beside one search of it, from the files and from the cube."""
    _warm_up(NIGHT, folder)
    xstack.completeness(folder / "warm", NIGHT.motion, fakes=10)
    frames, ratios = NIGHT.night.write(folder / "frames", NIGHT.movers()), []
    for name, source in (("files", frames), ("cube", xstack.ingest(frames, folder / "cube"))):
        seconds = []
        for function in (xstack.search, partial(xstack.completeness, fakes=2000)) * 3:
            os.sync()
            start = time.perf_counter()
            function(source, NIGHT.motion, threshold=THRESHOLD, output=folder / "run", progress=False)
            seconds.append(time.perf_counter() - start)
            shutil.rmtree(folder / "run")
        search, measure = np.median(np.reshape(seconds, (-1, 2)), axis=0)
        ratios.append(measure / search)
        print(f"night, from the {name}: 2,000 fakes take {measure:.1f} s, {ratios[-1]:.2f} times {search:.1f} s.")
    return max(ratios) <= 3


def nulls(folder):
    """The cost of one more null search, and of the default ones, beside a search with none. `night` is a quarter."""
    ratios = []
    for workload in (WIDE, NIGHT.with_shape((2048, 1024))):
        _warm_up(workload, folder)
        frames = workload.night.write(folder / workload.name, workload.movers())
        cube, seconds = xstack.ingest(frames, folder / "cube", differenced=workload is WIDE, overwrite=True), []
        xstack.search(cube.isel(x=slice(200), y=slice(200)), workload.motion, progress=False)
        for count in (0, 3, 6) * 2:
            os.sync()
            start = time.perf_counter()
            table = xstack.search(cube, workload.motion, nulls=count, output=folder / "run", progress=False)
            seconds.append(time.perf_counter() - start)
            shutil.rmtree(folder / "run")
        none, default, more = np.median(np.reshape(seconds, (-1, 3)), axis=0)
        ratios.append((more - default) / 3 / none)
        print(
            f"{workload.name}: {none:.1f} s with no nulls, and {default / none:.2f} times that with the default four. "
            f"One more costs {ratios[-1]:.2f} of it. Threshold {table.meta['threshold']:.2f}, and "
            f"{table.meta['nulls']['gaussian_threshold']:.2f} for Gaussian noise."
        )
        ratios.append((default - none) / 4 / none)
    return max(ratios) <= 1


def _apart(night, movers):
    """Whether each mover stays two FWHM from all others. The reference search credits a blend to both."""
    paths = np.array([m.x + 1j * m.y + (m.vx + 1j * m.vy) * night.hours for m in movers])
    return (np.abs(paths[:, None] - paths).min(axis=2) < 2 * night.fwhm).sum(axis=1) == 1


def sensitivity(folder):
    """The same settings on many more planted movers. `night` is cut to an eighth of its area, and repeated."""
    shares = []
    for workload in (WIDE, NIGHT):
        outcomes = []
        for seed in range(8):
            trial = replace(workload, night=replace(workload.night, shape=(1024, 1024), seed=seed), planted=200)
            movers = trial.movers()
            frames = trial.night.write(folder / workload.name, movers)
            cube = xstack.ingest(frames, folder / "cube", differenced=workload is WIDE, overwrite=True)
            found = trial.night.match(movers, xstack.search(cube, trial.motion, threshold=THRESHOLD)) >= 0
            outcomes.append([found, reference_recovers(trial, cube, movers), _apart(trial.night, movers)])
        found, wanted, apart = np.concatenate(outcomes, axis=1)
        for name, chosen in (("with blends", wanted), ("without", wanted & apart)):
            print(f"{workload.name}, {name}: {found[chosen].sum()} of the reference search's {chosen.sum()}.")
        print(f"{workload.name}: {found.sum()} in all.")
        shares.append(found[wanted & apart].mean())
    return min(shares) >= 0.99


def memory(folder):
    """Peak resident memory of the whole command, on `night` and on parts of its area."""
    _warm_up(NIGHT, folder)
    peaks = []
    for share in (0.1, 0.3, 1):
        part = NIGHT.with_shape(tuple(round(side * share**0.5) for side in NIGHT.night.shape))
        frames = part.night.write(folder / "frames", part.movers())
        options = f"--rate 0:{part.size.fastest} --rate-unit pix/h --threshold {THRESHOLD} --overwrite".split()
        # Not the kernel's count for a child, which starts from its parent's peak.
        code = "import sys, xstack.cli.main as m; m.main(sys.argv[1:]); print(open('/proc/self/status').read())"
        command = [sys.executable, "-c", code, "search", frames, "-o", folder / "run", *options]
        status = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        peaks.append(int(status.split("VmHWM:")[1].split()[0]) * 1024)
        print(f"night, {share:.0%} of its area: {peaks[-1] / 1e9:.2f} GB at the peak.")
    return max(peaks) < min(4e9, 1.25 * peaks[0])


if __name__ == "__main__":
    run_parts(wide, night, fakes, nulls, sensitivity, memory)
