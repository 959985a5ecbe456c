import numpy as np
import pytest
from astropy.table import QTable, Table
from astropy.time import Time

import xstack
from tests.dynamics.samples import arcsec, population
from tests.helpers import DATA, needs_data
from xstack.cli.main import main
from xstack.dynamics.observers import site_offsets
from xstack.dynamics.orbits import read_orbits

ORBITS = "ObjID,FORMAT,a,e,inc,node,argPeri,ma,epochMJD_TDB,H\n007,KEP,2.5,0.1,10,20,30,40,60800,15\n"
MJD = [60801.25, 60800.5]


@pytest.fixture
def command(tmp_path, monkeypatch):
    def run(times, *options):
        (tmp_path / "times.txt").write_text(times)
        return main(["ephemeris", "--orbits", "orbits.csv", "--times", "times.txt", "-o", "out.ecsv", *options])

    monkeypatch.chdir(tmp_path)
    (tmp_path / "orbits.csv").write_text(ORBITS)
    return run


@needs_data
def test_every_class_agrees_with_horizons():
    orbits, truths = read_orbits(DATA / "horizons" / "orbits.csv"), Table.read(DATA / "horizons" / "expected.csv")
    for index, name in enumerate(orbits.ids):
        table = xstack.ephemeris(orbits[index], truth := truths[truths["ObjID"] == name])
        miss = arcsec(table, truth["ra"], truth["dec"]).max()
        if name == "1I":
            assert miss < 4 and "Outgassing" in table.meta["notes"][0]
        else:
            assert miss < 0.002 and table["model_error"].value.max() < 0.01
            np.testing.assert_allclose(table["delta"].value, truth["delta_au"], atol=1e-8, rtol=0)


@pytest.mark.parametrize(
    ("times", "options"),
    [
        ("60801.25\n60800.5\n", ["--site", "x05"]),
        ("\ufeff# two nights\r\n60801.25\r\n\r\n 60800.5 # late", ["--site", "X05"]),
        ("MJD\n60801.25\n60800.5\n", ["--site", "-70.74942,-30.24463,2683"]),
        ("frame,mjd_utc\na,60801.25\nb,60800.5\n", ["--site", "X05"]),
        ("site mjd_utc\nX05 60801.25\nX05 60800.5\n", []),
        ("mjd_utc,site\n60801.25,\n60800.5,X05\n", ["--site", "X05"]),
    ],
)
def test_forms_of_the_times(command, times, options):
    assert command(times, *options) == 0
    table, expected = QTable.read("out.ecsv"), xstack.ephemeris("orbits.csv", Time(MJD, format="mjd"), site="X05")
    assert table["ObjID"].tolist() == ["007"] * 2 and table["mjd_utc"].tolist() == MJD
    assert arcsec(table, expected["ra"], expected["dec"]).max() < 1e-3


def test_a_spacecraft_has_rates_only_with_a_velocity():
    orbits, names = population(near=2), [*(f"obs_{x}_km" for x in "xyz"), *(f"obs_v{x}_km_s" for x in "xyz")]
    times = Table([MJD, *site_offsets("568", MJD).T], names=["mjd_utc", *names])
    expected = xstack.ephemeris(orbits, MJD, site="568")
    moving, placed = xstack.ephemeris(orbits, times), xstack.ephemeris(orbits, times[times.colnames[:4]], site="250")
    assert (moving["rate_ra"] == expected["rate_ra"]).all() and np.isnan(placed["rate_ra"]).all()
    assert (placed["ra"] == expected["ra"]).all() and np.isnan(placed["mag"]).all()


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        ("60800\n", [], "no site for this time. Give --site"),
        ("60800\n", ["--site", "ZZZ"], "'ZZZ' is not in the list"),
        ("mjd,site\n60800,X05\n60800,C51\n", [], "line 3: The site C51"),
        ("60800\n\n99999\n", ["--site", "500"], "line 3: mjd_utc is 99999.0, outside the ephemeris"),
        ("2460800.5\n", ["--site", "500"], "Julian Date"),
        ("60800\nsoon\n", ["--site", "500"], "line 2: mjd_utc is 'soon'"),
        ("\n", ["--site", "500"], "has no times"),
        ("2025-05-05\n", ["--site", "500"], "line 1: mjd_utc is '2025-05-05'"),
        ("mjd,obs_x_km,obs_y_km\n60800,7000,0\n", ["--site", "500"], "needs all of"),
        ("mjd,obs_x_km,obs_y_km,obs_z_km\n60800,1,0,0\n", [], "inside the Earth"),
        ("60800\n", ["--site", "500", "-o", "out.csv"], "ends in .ecsv"),
    ],
)
def test_refusals(command, capsys, tmp_path, times, options, message):
    assert command(times, *options) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out.ecsv").exists()


def test_nothing_is_overwritten_unasked(command):
    assert [command("60800", "--site", "500", *more) for more in ([], [], ["--overwrite"])] == [0, 2, 0]


def test_an_old_orbit_is_warned_of(command, caplog):
    assert command("50000", "--site", "500") == 0
    assert "007: positions may be over 0.5 arcsec off" in caplog.text


def test_too_many_rows():
    with pytest.raises(xstack.InputError, match="more than 2,000,000 rows"):
        xstack.ephemeris(population(belt=20_001), np.full(100, 60800), site="500")
