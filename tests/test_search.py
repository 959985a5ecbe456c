"""A whole search: what it finds, and what must not change it."""

import shutil

import astropy.units as u
import numpy as np
import pytest
import xarray as xr
from astropy.coordinates import SkyCoord
from astropy.table import QTable

import xstack
from tests.helpers import accepted, assert_same_objects, mover, name_of, pixels, write
from xstack.candidates.table import COLUMNS
from xstack.synthetic import ZERO_POINT, Night

pytestmark = pytest.mark.usefixtures("no_nulls")


def test_awkward_night_gives_true_sky_positions_rates_and_magnitudes(awkward):
    night, table = awkward.night, awkward.table
    rows = night.match(awkward.movers, table)
    assert sorted(rows) == list(np.flatnonzero(table["accepted"]))
    for truth, row in zip(awkward.movers, table[rows], strict=True):
        hours = (row["mjd_utc"] - night.middle_mjd) * 24 + np.array([0, 0.01])
        now, later = night.wcs(0).pixel_to_world(truth.x + truth.vx * hours, truth.y + truth.vy * hours)
        slack = 0.12 * u.arcsec + 4 * row["x_err"].value * 0.5 * u.arcsec
        assert now.separation(SkyCoord(row["ra"], row["dec"])) < slack
        rates = u.Quantity(now.spherical_offsets_to(later)) / (0.01 * u.hour)
        found = u.Quantity([row["rate_ra"], row["rate_dec"]])
        assert u.allclose(found, rates, atol=(0.04 + 2 * row["vx_err"].value) * u.arcsec / u.hour)
        assert row["flux"] == pytest.approx(truth.flux, abs=0.04 * truth.flux + 3 * row["flux_err"])
        assert row["mag"] == pytest.approx(ZERO_POINT - 2.5 * np.log10(row["flux"]), abs=0.02)
    assert table["ra"].min() < 1 * u.deg < 359 * u.deg < table["ra"].max()


def test_tiled_equals_untiled(awkward):
    whole = xstack.search(awkward.cube, awkward.motion, workers=1, memory="4GB")
    tiled = xstack.search(awkward.cube, awkward.motion, memory="16MB", workers=64)
    assert whole.meta["plan"]["screen_tasks"] == 1 < tiled.meta["plan"]["screen_tasks"]
    assert_same_objects(whole, tiled)


def test_blocks_of_the_bank_equal_one_block(tmp_path):
    night = Night(shape=(400, 400), exposures=60, seed=8)
    movers = [mover(night, 200, 200, 70, 30, 500), mover(night, 90, 310, -40, 65, 13), mover(night, 420, 90, 60, 0, 25)]
    cube = xstack.ingest(write(night, tmp_path / "frames", movers), tmp_path / "cube", differenced=True)
    whole, split = (xstack.search(cube, pixels(0, 85), memory=size, workers=1) for size in ("4GB", "16MB"))
    assert whole.meta["plan"]["screen_tasks"] == 1 and split.meta["plan"]["screen_tasks"] > 20
    assert (night.match(movers, split) >= 0).all()
    assert_same_objects(whole, split)


def test_the_order_of_files_changes_nothing(awkward):
    again = xstack.search(sorted(awkward.frames.iterdir(), reverse=True), awkward.motion, nulls=3)
    for name in ("x", "y", "vx", "vy", "snr", "flags"):
        assert (again[name] == awkward.table[name]).all()


def test_a_cube_is_searched_as_it_now_is(awkward, tmp_path):
    cube, before = awkward.cube, accepted(awkward.table)
    assert_same_objects(xstack.search(cube.isel(exposure=slice(None, None, -1)), awkward.motion), awkward.table, 1e-6)
    plain = xr.open_zarr(awkward.folder / "cube.zarr", consolidated=False)
    assert_same_objects(xstack.search(plain, awkward.motion), awkward.table, 1e-6)
    doubled = accepted(xstack.search(cube.assign(image=cube.image.copy(data=2 * cube.image.data)), awkward.motion))
    assert doubled["flux"][0] == pytest.approx(2 * before["flux"][0], rel=0.01)
    cropped = accepted(xstack.search(cube.sel(x=slice(190, 310), y=slice(90, 210)), awkward.motion))
    assert [cropped["x"][0], cropped["y"][0]] == pytest.approx([before["x"][1], before["y"][1]], abs=0.05)


def test_results_are_written_with_their_provenance(awkward):
    for name in ("candidates.ecsv", "candidates.parquet"):
        table = QTable.read(awkward.folder / "run" / name)
        assert table.colnames == list(COLUMNS)
        assert (table["x"] == awkward.table["x"]).all() and (np.diff(table["snr"]) <= 0).all()
        assert len(table.meta["inputs"]) == 30 and table.meta["settings"]["rate"] == [3, 15]
        assert (table.meta["scheduler"], table.meta["tasks_reused"]) == ("threads", 0)


def test_no_candidates_is_an_empty_table_with_every_column(plain, tmp_path):
    xstack.search(plain.frames, plain.motion, differenced=True, threshold=100, output=tmp_path)
    for name in ("candidates.ecsv", "candidates.parquet"):
        table = QTable.read(tmp_path / name)
        assert len(table) == 0 and table.colnames == list(COLUMNS)


@pytest.mark.parametrize("index", [0, 7])
@pytest.mark.parametrize("damage", ["truncated", "blank", "cloud", "elsewhere", "no time", "1970", "bad WCS"])
def test_one_ruined_exposure_is_set_aside(awkward, tmp_path, caplog, damage, index):
    def edit(number, hdu):
        if number == index and damage == "blank":
            hdu.data[:] = 65535
        elif number == index and damage == "cloud":
            hdu.data[:] = np.random.default_rng(0).normal(400, 20, hdu.shape)
        elif number == index and damage == "elsewhere":
            hdu.header["CRVAL2"] = -30.0
        elif number == index and damage == "no time":
            del hdu.header["DATE-OBS"]
        elif number == index and damage == "1970":
            hdu.header["DATE-OBS"] = "1970-01-01T00:00:00"
        elif number == index and damage == "bad WCS":
            hdu.header["CRPIX1"] += 60

    frames = write(awkward.night, tmp_path, awkward.movers, edit)
    ruined = frames / name_of(index)
    if damage == "truncated":
        ruined.write_bytes(ruined.read_bytes()[:100_000])
    table = xstack.search(frames, awkward.motion)
    if (damage, index) == ("bad WCS", 7):  # Its stars put it right. The reference's own WCS has to be sound.
        assert not table.meta["set_aside"]
    else:
        assert list(table.meta["set_aside"]) == [str(ruined)] and ruined.name in caplog.text
    found, before = accepted(table), accepted(awkward.table)
    assert len(found) == len(before)
    assert found["rate_ra"] == pytest.approx(before["rate_ra"], abs=0.2)
    if table.meta["reference_file"].endswith(name_of(0)):
        assert found["flux"][0] == pytest.approx(before["flux"][0], rel=0.02)
    else:
        assert index == 0 and damage not in ("blank", "cloud")


def test_positions_stay_on_the_grid_of_a_cloudy_reference(tmp_path):
    def edit(index, hdu):
        if index:
            hdu.header["CRPIX1"] += 3
        else:
            hdu.data[:] = np.random.default_rng(0).normal(hdu.data, 200)

    night = Night(shape=(256, 256), exposures=16, dither_px=5, stars_per_mpx=2000, seed=6)
    movers = [mover(night, 120, 130, 7, 4, 100)]
    table = xstack.search(write(night, tmp_path, movers, edit), pixels(3, 12))
    assert list(night.match(movers, table, 0.4)) == [0]


@pytest.mark.parametrize("exposures", [3, 4, 6])
def test_short_stacks_find_bright_movers_and_no_stars(tmp_path, exposures):
    night = Night(exposures=exposures, seeing_change=0.15, moffat_beta=3.5, dither_px=5, stars_per_mpx=2000, seed=2)
    movers = [mover(night, 60, 70, 7, 4, 3000), mover(night, 190, 170, -6, 6, 60)]
    table = xstack.search(write(night, tmp_path, movers), pixels(3, 15))
    assert list(night.match(movers, table)) == list(np.flatnonzero(table["accepted"]))


def test_the_angle_runs_from_north_through_east(plain):
    # North is +y and east is -x, so the mover at (5, -3) px/h heads toward 239 degrees.
    for angle, count in (([230, 250], 1), ([200, 20], 1), ([110, 130], 0), ([300, 200], 0)):
        motion = xstack.Linear(rate=[1, 4] * u.arcsec / u.hour, angle=angle * u.deg)
        assert xstack.search(plain.frames, motion, differenced=True)["accepted"].sum() == count


def test_without_a_wcs_stars_register_the_frames(tmp_path):
    night = Night(shape=(160, 200), exposures=16, dither_px=15, stars_per_mpx=3000, seed=4)
    movers = [mover(night, 90, 70, -6, 5, 25)]
    write(night, tmp_path, movers, lambda _, hdu: hdu.header.remove("CTYPE1") or hdu.header.remove("CTYPE2"))
    table = xstack.search(tmp_path, pixels(3, 10, [30, 70]))
    assert list(night.match(movers, table, 0.7)) == [0] and np.isnan(table["ra"]).all()
    with pytest.raises(xstack.InputError, match="pix/h"):
        xstack.search(tmp_path, xstack.Linear(rate=[1, 5] * u.arcsec / u.hour))


@pytest.mark.parametrize(
    ("changes", "velocity"),
    [
        ({"exposures": 3}, (5, 3)),
        ({"exposures": 700, "shape": (48, 48), "exposure_s": 10}, (4, -3)),
        ({"fwhm": 1.6}, (5, 3)),
        ({"fwhm": 12, "shape": (300, 300)}, (20, 12)),
        ({"exposure_s": 1200, "exposures": 10, "shape": (200, 200)}, (30, 12)),
    ],
    ids=["three exposures", "many exposures", "undersampled", "oversampled", "trailed"],
)
def test_unusual_nights_give_the_right_flux(tmp_path, changes, velocity):
    night = Night(**{"shape": (96, 96), "exposures": 20, "sky": 1e5, **changes})
    truth = mover(night, night.shape[1] / 2, night.shape[0] / 2, *velocity, 40)
    table = xstack.search(write(night, tmp_path, [truth]), pixels(1, 1.3 * np.hypot(*velocity)), differenced=True)
    assert list(night.match([truth], table)) == [0] and table["accepted"].sum() == 1
    assert table["flux"][0] == pytest.approx(truth.flux, abs=3 * table["flux_err"][0])


@pytest.mark.parametrize("scale", [1e-18, 1e12])
def test_the_unit_of_the_pixels_does_not_matter(plain, tmp_path, scale):
    write(plain.night, tmp_path, plain.movers, lambda _, hdu: hdu.data.__imul__(scale) is None)
    scaled, usual = (xstack.search(path, plain.motion, differenced=True) for path in (tmp_path, plain.frames))
    assert_same_objects(scaled, usual)
    assert scaled["flux"][0] == pytest.approx(usual["flux"][0] * scale, rel=1e-3)


def test_a_moved_cube_still_opens(awkward, tmp_path):
    shutil.copytree(awkward.folder / "cube.zarr", tmp_path / "moved")
    assert_same_objects(xstack.search(tmp_path / "moved", awkward.motion), awkward.table, 1e-9)


def test_a_misspelt_option_is_refused(plain):
    with pytest.raises(xstack.InputError, match="Did you mean 'threshold'"):
        xstack.search(plain.frames, plain.motion, treshold=7)
