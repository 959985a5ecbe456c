import astropy.units as u
import numpy as np
import pytest
from astropy.table import Table

import xstack
from tests.helpers import DATA, accepted, needs_data

pytestmark = needs_data
RATE = [2, 25] * u.arcsec / u.hour


@pytest.fixture(scope="module")
def lowell(tmp_path_factory):
    return xstack.ingest(DATA / "lowell_5945" / "calibrated", tmp_path_factory.mktemp("lowell") / "cube.zarr")


def test_each_listed_mover_is_accepted_once(lowell):
    found = accepted(xstack.search(lowell, xstack.Linear(rate=RATE)))
    for truth in Table.read(DATA / "lowell_5945" / "movers.csv"):
        hours = (truth["mjd_utc"] - found["mjd_utc"]) * 24
        miss = np.hypot(found["x"] + found["vx"] * hours - truth["x"], found["y"] + found["vy"] * hours - truth["y"])
        [row] = np.flatnonzero(miss < 10)
        assert miss[row] < 1 and np.hypot(found["vx"][row] - truth["vx"], found["vy"][row] - truth["vy"]) < 0.4
    angles = np.degrees(np.arctan2(found["rate_ra"], found["rate_dec"])) % 360
    assert ((angles > 90) & (angles < 200)).all()


def test_almost_nothing_is_accepted_where_nothing_moves(lowell):
    assert xstack.search(lowell, xstack.Linear(rate=RATE, angle=[280, 20] * u.deg))["accepted"].sum() <= 1


@pytest.mark.parametrize("count", [4, 6, 9])
def test_a_few_real_frames_give_no_false_tracks(count):
    files = sorted((DATA / "lowell_5945" / "calibrated").iterdir())
    files = [files[index] for index in np.linspace(1, len(files) - 2, count).astype(int)]
    assert xstack.search(files, xstack.Linear(RATE, [280, 20]))["accepted"].sum() <= 1
