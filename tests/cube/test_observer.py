"""Where the observer was, from headers, tables and --site."""

import json
from dataclasses import replace

import erfa
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

import xstack
from tests.campaign import Campaign
from tests.helpers import DATA, name_of, needs_data, write
from xstack.cube.header import read_header
from xstack.cube.observer import observer_offsets, settle_observers
from xstack.settings import Reading

GROUND = Campaign(shape=(48, 48), nights=2, per_night=3, follow_au=None)
SPACE = replace(GROUND, observer="leo", night_h=0.1)
LOWELL = replace(GROUND, observer="688")
ALL = np.arange(6)
COLUMNS = ["obs_x_km", "obs_y_km", "obs_z_km", "obs_vx_km_s", "obs_vy_km_s", "obs_vz_km_s"]


def with_cards(cards):
    def edit(_, hdu):
        for key in ("OBSGEO*", "JPOS*", "JVEL*"):
            del hdu.header[key]
        hdu.header.update(cards)

    return edit


def ingest(campaign, folder, edit=lambda *_: None, **options):
    return xstack.ingest(write(campaign, folder / "frames", edit=edit), folder / "cube", differenced=True, **options)


def observers(folder, campaign, cards):
    frames = [
        read_header(str(path), Reading())[0] for path in write(campaign, folder, edit=with_cards(cards)).iterdir()
    ]
    settle_observers(frames, None)
    return [frame.observer for frame in frames]


def table_of(campaign, folder, count):
    table = Table(campaign.offsets(campaign.mjd_utc)[:, :count], names=COLUMNS[:count])
    table["file"] = list(map(name_of, ALL))
    table.write(path := folder / "table.csv")
    return path


def assert_at(offsets, campaign, mjd_utc, km_s=1e-3):
    expected = campaign.offsets(mjd_utc)
    np.testing.assert_allclose(offsets[:, :3], expected[:, :3], atol=0.5)
    np.testing.assert_allclose(offsets[:, 3:], expected[:, 3:], atol=km_s)


@pytest.mark.parametrize("campaign", [GROUND, SPACE], ids=["ground", "space"])
def test_positions_follow_their_exposures_in_a_sliced_cube(tmp_path, campaign):
    cube = ingest(campaign, tmp_path).isel(exposure=[4, 0, 3])
    assert_at(observer_offsets(cube, np.array([2, 0]), None), campaign, campaign.mjd_utc[[3, 4]])
    assert all("source" in row["observer"] for row in json.loads(json.dumps(xstack.info(cube), allow_nan=False)))
    later = cube.assign(mjd_utc=cube.mjd_utc + 0.1)
    times = campaign.mjd_utc[[4]] + 0.1 * (campaign is GROUND)
    assert_at(observer_offsets(later, np.array([0]), "C53"), campaign, times)


def test_a_site_given_now_overrules_the_table_which_overrules_the_cubes_site(tmp_path):
    cube = ingest(GROUND, tmp_path, site="807", table=table_of(SPACE, tmp_path, 6))
    assert_at(observer_offsets(cube, ALL, "688"), LOWELL, GROUND.mjd_utc)
    assert_at(observer_offsets(cube, ALL, "-111.5359,35.0966,2200"), LOWELL, GROUND.mjd_utc)
    for site in (None, "250"):
        assert_at(observer_offsets(cube, ALL, site), SPACE, SPACE.mjd_utc)


def test_the_cubes_site_overrules_the_headers(tmp_path):
    cube = ingest(GROUND, tmp_path, site="807")
    assert_at(observer_offsets(cube, ALL, None), replace(GROUND, observer="807"), GROUND.mjd_utc)


@pytest.mark.parametrize("night_h", [0.06, 3.0])
def test_a_velocity_comes_from_close_neighbours_or_is_zero(tmp_path, night_h):
    campaign = replace(SPACE, night_h=night_h, exposure_s=30)
    offsets = observer_offsets(ingest(campaign, tmp_path, table=table_of(campaign, tmp_path, 3)), ALL, None)
    if night_h < 1:
        assert_at(offsets, campaign, campaign.mjd_utc, km_s=0.5)
    else:
        assert not offsets[:, 3:].any()


@pytest.mark.parametrize(
    "cards",
    [
        {"SITELAT": "+35 05 48", "SITELONG": "111 32 09", "SITEELEV": 2200},
        {"LAT-OBS": 35.0966, "LONG-OBS": 248.4641, "ALT-OBS": "2200"},
        {"LATITUDE": "N35:05.8", "LONGITUD": "111d32m09 W", "ALTITUDE": 2200},
        {"OBSGEO-X": -1918400.0, "OBSGEO-Y": -4861300.0, "OBSGEO-Z": 3647900.0},
        {"OBSGEO-X": 0, "OBSGEO-Y": 0, "OBSGEO-Z": 0, "MPCCODE": 688},
    ],
)
def test_places_on_the_ground(tmp_path, cards):
    for observer in observers(tmp_path, LOWELL, cards):
        np.testing.assert_allclose(observer["earth_fixed_km"], LOWELL.site.to("km").value.tolist(), atol=0.5)


def test_a_longitude_near_greenwich_needs_more_than_darkness(tmp_path):
    campaign, cards = replace(GROUND, observer="033", nights=1, per_night=1), {"SITELAT": 50.98, "SITELONG": -11.711}
    assert "east or west" in observers(tmp_path / "a", campaign, cards)[0]["problem"]
    hours = np.degrees(erfa.gmst82(erfa.DJM0, campaign.mjd_utc[0])) / 15 + 11.711 / 15
    assert observers(tmp_path / "b", campaign, cards | {"LST": hours})[0]["earth_fixed_km"][1] > 0


def test_hubbles_position_is_carried_to_the_middle(tmp_path):
    campaign = replace(SPACE, nights=1, per_night=1, exposure_s=600)
    keys = [f"{kind}{axis}" for kind in ("POSTNST", "VELOCST") for axis in "XYZ"]
    cards = dict(zip(keys, campaign.offsets(campaign.mjd_utc - 300 / 86400)[0], strict=True))
    (observer,) = observers(tmp_path, campaign, cards)
    assert_at(np.array([observer["icrf_km"] + observer["icrf_km_s"]]), campaign, campaign.mjd_utc)


@pytest.mark.parametrize(
    ("cards", "options", "cause"),
    [
        ({}, {"site": "C53"}, "gives no position"),
        ({}, {"site": "Lowell"}, "'Lowell', from --site"),
        ({"SITELAT": 0, "SITELONG": 0}, {}, "not a place"),
        ({"SITELAT": "north", "SITELONG": "1.2.3"}, {}, "not a place"),
        ({"JPOS2_1": 7000.0, "JPOS2_2": "NaN"}, {}, "incomplete"),
        ({"POSTNSTX": 0, "POSTNSTY": 0, "POSTNSTZ": 0}, {}, "inside the Earth"),
        ({}, {"table": "7000,0,far"}, "line 2"),
        ({}, {"table": "1e-5,2e-5,0"}, "not in km"),
    ],
)
def test_a_bad_position_fails_only_when_it_is_asked_for(tmp_path, cards, options, cause):
    if "table" in options:
        lines = ["file,obs_x_km,obs_y_km,obs_z_km", *(f"{name_of(index)},{options['table']}" for index in ALL)]
        (path := tmp_path / "table.csv").write_text("\n".join(lines))
        options = {"table": path}
    cube = ingest(GROUND, tmp_path, with_cards(cards), **options)
    assert cube.usable.all()
    with pytest.raises(xstack.InputError, match=f"{name_of(0)}: .*{cause}.*--site.*--table"):
        observer_offsets(cube, ALL, None)


@needs_data
@pytest.mark.parametrize(
    ("name", "east"),
    [
        *[("asassn", -70.8), ("decam_instcal", -70.8), ("lsst_calexp_decam", -70.8), ("gemini_gmos", -155.5)],
        *[("kpno_mosaic3", -111.6), ("maxim_apogee", -96.5), ("microobservatory", -110.9), ("ptf", -116.9)],
    ],
)
def test_real_longitudes_get_their_sign(name, east):
    settle_observers(frames := read_header(str(DATA / "headers" / f"{name}.fits"), Reading()), None)
    x, y, _ = frames[0].observer["earth_fixed_km"]
    assert np.degrees(np.arctan2(y, x)) == pytest.approx(east, abs=0.1)


@needs_data
def test_real_spacecraft():
    paths = [DATA / "headers" / "wise_l1b.fits", DATA / "headers" / "jwst_nircam.fits"]
    wise, jwst = (np.linalg.norm(read_header(str(path), Reading())[0].observer["icrf_km"]) for path in paths)
    assert wise == pytest.approx(6376 + fits.getval(paths[0], "GEOALT"), abs=10) and 1.7e6 < jwst < 1.8e6
