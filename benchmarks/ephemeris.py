"""`python -m benchmarks.ephemeris`: the accuracy and the speed of ephemerides."""

import time

import numpy as np
from astropy.table import Table

from benchmarks.parts import run_parts
from tests.dynamics.samples import EPOCH, KINDS, arcsec, drawn, mpcorb_line, population, sorcha_sample
from tests.helpers import DATA
from xstack.dynamics import kepler, nbody, observers
from xstack.dynamics.cull import near_field
from xstack.dynamics.ephemeris import ephemeris
from xstack.dynamics.orbits import read_orbits


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def accuracy(_):
    orbits, truths = read_orbits(DATA / "horizons" / "orbits.csv"), Table.read(DATA / "horizons" / "expected.csv")
    kinds, worst = dict(Table.read(DATA / "horizons" / "objects.csv").iterrows("ObjID", "class")), {}
    for index, name in enumerate(orbits.ids):
        truth = truths[truths["ObjID"] == name]
        miss = arcsec(ephemeris(orbits[index], truth), truth["ra"], truth["dec"]).max()
        worst[kinds[name]] = max(miss, worst.get(kinds[name], 0))
    for kind, miss in worst.items():
        print(f"Horizons, {kind}: at most {miss:.5f} arcsec")
    met = all(miss < 0.05 for kind, miss in worst.items() if kind != "Interstellar Object")
    for name in ("mba", "tno"):
        found, truth = sorcha_sample(name)
        miss = arcsec(found, truth["RA_deg"], truth["Dec_deg"])
        print(
            f"Sorcha, {name}: median, 95% and worst {np.percentile(miss, [50, 95, 100]).round(5)} arcsec, "
            f"{np.mean(miss < found['model_error']):.0%} within model_error"
        )
        met &= np.median(miss) < 1
    return met


def propagation(_):
    states = population(belt=1_000_000).states
    nbody.integrate(kepler.propagate(states[:1], 1), EPOCH, EPOCH + 1)
    for days in (1, 5500):
        print(f"Two-body, {days} days: {timed(kepler.propagate, states, days)[1] * 1000:.0f} ns a state")
    for kind in KINDS:
        seconds = timed(nbody.integrate, population(**{kind: 2000}).states, EPOCH, EPOCH - 5500)[1]
        print(f"N-body, 15 years, {kind}: {2000 / seconds:,.0f} orbits a second")
    return True


def catalogue(folder):
    rows = drawn(belt=1_410_000, near=40_000, crosser=30_000, trojan=15_000, distant=5000)
    with (path := folder / "MPCORB.DAT").open("w") as file:
        for number, row in enumerate(rows):
            half, rest = divmod(number, 62_500)
            name = f"K{rest // 2500:02d}{chr(65 + half)}{rest // 25 % 100:02d}{chr(65 + rest % 25)}"
            file.write(mpcorb_line(name, *row))
    orbits, seconds = timed(read_orbits, path)
    print(f"Reading {len(orbits):,} rows of MPCORB: {seconds:.1f} s")
    for days in (30, 200, 1000, 3650):
        mjd = EPOCH - days + np.linspace(0, 0.2, 100)
        near, seconds = timed(near_field, orbits, mjd, observers.site_offsets("X05", mjd), 180, 0, 1)
        print(f"A field of 1 degree's radius, {days} days from the epoch: {len(near):,} kept in {seconds:.1f} s")
    return True


if __name__ == "__main__":
    run_parts(accuracy, propagation, catalogue)
