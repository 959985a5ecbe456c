"""`python -m benchmarks.orbits`: orbit searches beside the direct sum over a fine bank of the same orbits."""

import os
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from dask.system import CPU_COUNT

import xstack
from benchmarks.parts import run_parts
from benchmarks.reference import direct_rate
from benchmarks.sizes import LATTICE_DRIFT_PX, SIZES, THRESHOLD
from tests.campaign import Campaign
from xstack import stages
from xstack.jobs import Search, open_job
from xstack.motion.bank import Bank
from xstack.motion.orbit_space import OrbitSpace
from xstack.motion.region import Polygons

MOTION, REPEATS, FLOOR = xstack.Orbits([30, 100], [0, 30]), 3, 1000
GROUND = Campaign(shape=(1024, 1024), per_night=10, arcsec_per_px=0.5, fwhm=3.5, dither_px=3, seed=3)
SPACE = replace(GROUND, observer="leo", from_opposition_deg=35, shape=(768, 768), per_night=20)
SMALL = replace(GROUND, shape=(512, 512), arcsec_per_px=0.9)


def reference_orbits(cube):
    """Velocities whose neighbours drift 2 px apart, each at one distance. A real fine bank would have more."""
    with open_job(Search.of(cube, MOTION, {"threshold": THRESHOLD}), None, {}, overwrite=False) as job:
        union = Polygons(np.concatenate([part.reach for part in job.plan().design.space.parts]))
        return union.area(0) * (np.ptp(job.stack.hours) / LATTICE_DRIFT_PX) ** 2


def _timing_offsets():
    """Count the time of everything that makes a task's offsets."""
    spent, originals = [0.0], []

    def timed(function):
        def call(*arguments):
            start, result = time.thread_time(), function(*arguments)
            spent[0] += time.thread_time() - start
            return result

        return call

    for owner, name in (
        (Bank, "templates"),
        (OrbitSpace, "states"),
        (OrbitSpace, "turns"),
        (stages, "prepare_templates"),
    ):
        originals.append((owner, name, getattr(owner, name)))
        setattr(owner, name, timed(getattr(owner, name)))
    return spent, originals


def _compare(name, campaign, folder):
    bodies = campaign.bodies(40, snr=(8, 12))
    cube = xstack.ingest(campaign.write(folder / "frames", bodies), folder / "cube", differenced=True)
    (spent, originals), seconds, busy = _timing_offsets(), [], 0.0
    for _ in range(REPEATS):
        os.sync()
        start, used, spent[0] = time.perf_counter(), time.process_time(), 0
        table = xstack.search(cube, MOTION, threshold=THRESHOLD, output=folder / "run", overwrite=True, progress=False)
        seconds, busy = [*seconds, time.perf_counter() - start], time.process_time() - used
    for owner, attribute, function in originals:
        setattr(owner, attribute, function)
    orbits, rate = (
        reference_orbits(cube),
        direct_rate(SimpleNamespace(night=campaign, longest_px=400, size=_size(campaign)), CPU_COUNT),
    )
    samples = orbits * campaign.exposures * np.prod(campaign.shape)
    ratio, found = samples / rate / np.median(seconds), campaign.match(bodies, table) >= 0
    bright = np.array([body.snr for body in bodies]) > THRESHOLD + 2
    plan = table.meta["plan"]
    print(
        f"{name}: {orbits:.2g} reference orbits, {samples:.2g} samples. {np.median(seconds):.1f} s against "
        f"{samples / rate:.0f} s ({rate / CPU_COUNT:.2g} samples/s a core): {ratio:.0f} times as fast, with "
        f"{plan['templates']:,} templates in {plan['slices']} slices. Offsets took {spent[0] / busy:.1%}. "
        f"Found {found.sum()} of {len(bodies)}, {found[bright].sum()} of the {bright.sum()} above S/N "
        f"{THRESHOLD + 2:g}, and {table['accepted'].sum() - found.sum()} others."
    )
    return ratio >= FLOOR and spent[0] < 0.1 * busy


def _size(campaign):
    return SIZES["wide"]._replace(exposures=campaign.exposures, span_h=campaign.span_h)


def ground(folder):
    return _compare("ground", GROUND, folder)


def space(folder):
    return _compare("low Earth orbit", SPACE, folder)


def small(folder):
    return _compare("small", SMALL, folder)


if __name__ == "__main__":
    run_parts(ground, space, small)
