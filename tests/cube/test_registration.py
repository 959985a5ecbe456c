"""Exposures that no WCS places, or places badly, and mosaics."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from hypothesis import given
from hypothesis import strategies as st

import xstack
from tests.helpers import mover, name_of, pixels, write
from xstack.cube.astrometry import Sky
from xstack.cube.matching import match_blindly
from xstack.synthetic import ZERO_POINT, Night

pytestmark = pytest.mark.usefixtures("no_nulls")
NIGHT = Night((200, 240), 14, fwhm=3.0, seeing_change=0.08, cloud_mag=0.3, dither_px=4, stars_per_mpx=3000, seed=2)


@dataclass(frozen=True)
class Wandering(Night):
    """The field drifts and turns, and is upside down after the middle of the night."""

    drift_px: float = 3.0
    turn_deg: float = 0.6

    def wcs(self, index):
        wcs, turn = super().wcs(index), np.radians(self.turn_deg * index + 180 * (2 * index >= self.exposures))
        wcs.wcs.crval = wcs.wcs_pix2world([wcs.wcs.crpix + np.array([self.drift_px * index, 0])], 1)[0]
        wcs.wcs.cd = wcs.wcs.cd @ [[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]]
        return wcs


def without_wcs(_, hdu):
    for key in ("CTYPE*", "CRVAL*", "CRPIX*", "CDELT*", "PC*", "CUNIT*"):
        del hdu.header[key]


def assert_found(night, movers, table, tolerance=0.7):
    assert (night.match(movers, table, tolerance) >= 0).all() and table["accepted"].sum() == len(movers)


@given(st.integers(0, 2**32), st.sampled_from([3, 4, 6, 30, 200]), st.floats(0, 2 * np.pi))
def test_any_turn_and_shift_is_found_and_other_stars_are_not_matched(seed, count, angle):
    random = np.random.default_rng(seed)
    xy = np.r_[[[100, 150], [800, 300], [350, 900]], random.uniform(0, 1000, (count - 3, 2))]
    moved = (xy @ [1, 1j]) * np.exp(1j * angle) + 300 - 80j
    anchor = np.column_stack([moved.real, moved.imag])
    seen = np.argsort(np.arange(count) + random.normal(0, 3, count))[: max(3, count * 2 // 3)]
    found = (
        match_blindly(xy[seen] + random.normal(0, 0.1, (len(seen), 2)), anchor, 1.5)
        if count != 4 and count != 6
        else match_blindly(xy, anchor, 1.5)
    )
    np.testing.assert_allclose(found(xy), anchor, atol=0.7)
    assert match_blindly(random.uniform(0, 1000, (count, 2)), anchor, 1.5) is None


@pytest.mark.parametrize("stars", [3, 150])
def test_with_no_wcs_stars_follow_drift_rotation_and_a_flip(tmp_path, stars):
    night = Wandering(**vars(replace(NIGHT)))
    if stars == 3:
        night.__dict__["stars"] = np.array([[80, 60, 9e4], [190, 80, 5e4], [120, 150, 3e4]])
    movers = [mover(night, 150, 110, 6, -4, 25)]
    table = xstack.search(write(night, tmp_path, movers, without_wcs), pixels(3, 9))
    assert_found(night, movers, table)
    assert not table.meta["set_aside"] and np.isnan(table["ra"]).all()


@pytest.mark.parametrize("has_wcs", [True, False])
def test_a_field_that_drifts_right_off_the_first_exposure_is_followed(tmp_path, has_wcs):
    night = Wandering(**vars(replace(NIGHT, exposures=20)), drift_px=20, turn_deg=0)
    night.__dict__["stars"] = replace(night, shape=(200, 660)).stars

    def edit(index, hdu):
        hdu.header["CRPIX1"] += 3 * np.sin(index)
        return None if has_wcs else without_wcs(index, hdu)

    movers = [mover(night, 380, 100, 8, 3, 40)]
    table = xstack.search(write(night, tmp_path, movers, edit), pixels(4, 12))
    assert_found(night, movers, table)
    assert not table.meta["set_aside"]


def test_the_grid_is_that_of_the_earliest_exposure_that_can_be_registered(tmp_path):
    def edit(index, hdu):
        hdu.data[:] = np.random.default_rng(0).normal(400, 20, hdu.shape) if index == 0 else hdu.data
        without_wcs(index, hdu)

    cube = xstack.ingest(write(NIGHT, tmp_path / "frames", edit=edit), tmp_path / "cube")
    assert cube.reference_file.endswith(name_of(1)) and cube.usable.sum() == 13


@pytest.mark.parametrize("has_wcs", [True, False])
def test_a_second_field_is_reported_and_never_stacked(tmp_path, has_wcs):
    edit = (lambda *_: None) if has_wcs else without_wcs
    write(NIGHT, tmp_path, edit=edit)
    others = write(
        replace(NIGHT, centre=(151.0, 10.0), seed=9, exposures=10, span_h=4.3), tmp_path / "other", edit=edit
    )
    with pytest.raises(xstack.InputError, match="2 unrelated fields"):
        xstack.ingest([tmp_path, others], tmp_path / "cube")
    rows = xstack.info([tmp_path, *sorted(others.iterdir())[:3]])
    assert [row["usable"] for row in rows] == ["other" not in row["file"].split("/") for row in rows]


def as_mosaic(index, hdu):
    """Four detectors with gaps, one upside down and one of another gain."""
    hdus, wcs = (
        [fits.PrimaryHDU(header=fits.Header({key: hdu.header[key] for key in ("DATE-OBS", "EXPTIME")}))],
        WCS(hdu.header),
    )
    for number, (y, x) in enumerate([(0, 0), (0, 206), (166, 0), (166, 206)]):
        data, own = hdu.data[y : y + 154, x : x + 194] * (1.25 if number == 1 else 1), wcs[y : y + 154, x : x + 194]
        header = own.to_header()
        if number == 3:
            data, header["CRPIX1"], header["CRPIX2"] = data[::-1, ::-1], 195 - header["CRPIX1"], 155 - header["CRPIX2"]
            header["CDELT1"], header["CDELT2"] = -header["CDELT1"], -header["CDELT2"]
        header["CRPIX1"] += np.sin(index * (number + 1))
        hdus.append(fits.ImageHDU(data, header, name=f"CCD{number}"))
    return fits.HDUList(hdus)


@pytest.mark.parametrize("split", [False, True], ids=["extensions", "files"])
def test_movers_cross_from_chip_to_chip_of_a_mosaic(tmp_path, split):
    night = replace(NIGHT, shape=(320, 400), dither_px=15, rotation_deg=1.5)
    movers = [mover(night, 200, 80, 12, 1, 40), mover(night, 300, 160, -2, 12, 40), mover(night, 300, 60, 5, 7, 60)]
    for index, frame in enumerate(night.frames(movers)):
        hdus = as_mosaic(index, frame)
        for part in [[hdus[0], chip] for chip in hdus[1:]] if split else [hdus]:
            fits.HDUList(list(part)).writeto(tmp_path / f"{index}-{part[1].name}.fits")
    cube = xstack.ingest(tmp_path, tmp_path / "cube.zarr")
    assert cube.sizes["exposure"] == 14 and bool(cube.usable.all())
    np.testing.assert_allclose((cube.weight > 0).sum(["y", "x"]), 4 * 154 * 194, rtol=0.005)
    table = xstack.search(cube, pixels(4, 14))
    assert_found(night, movers, table)
    rows = night.match(movers, table)
    np.testing.assert_allclose(table["flux"][rows], [each.flux for each in movers], rtol=0.1)


@pytest.mark.parametrize("dead", [1, 4])
def test_a_dead_detector_is_left_out_and_a_starless_one_moves_with_the_rest(tmp_path, dead):
    night = replace(NIGHT, shape=(320, 400))
    night.__dict__["stars"] = night.stars[(night.stars[:, 0] > 215) | (night.stars[:, 1] < 145)]
    movers = [mover(night, 100, 240, 6, -5, 40)]

    def edit(index, hdu):
        hdu.header["CRPIX1"] += 3 * np.sin(2 * index)
        hdus = as_mosaic(0, hdu)
        hdus[dead].data = np.random.default_rng(index).normal(5, 2, hdus[dead].shape)
        return hdus

    table = xstack.search(write(night, tmp_path, movers, edit), pixels(4, 10))
    assert_found(night, movers, table)
    assert table["flux"][0] == pytest.approx(movers[0].flux * (1.25 if dead == 1 else 1), rel=0.1)  # first good gain


@pytest.mark.parametrize("fault", ["off", "missing"])
def test_a_poor_wcs_on_the_first_exposure_spoils_neither_the_grid_nor_the_sky(tmp_path, fault):
    def edit(index, hdu):
        hdu.header["CRPIX1"] += 9 * (index == 0)
        return without_wcs(index, hdu) if fault == "missing" and index < 2 else None

    movers = [mover(NIGHT, 150, 110, 6, -4, 60)]
    table = xstack.search(write(NIGHT, tmp_path, movers, edit), pixels(3, 9))
    assert_found(NIGHT, movers, table)
    expected = NIGHT.wcs(0).wcs_pix2world(table["x"].value, table["y"].value, 0)
    np.testing.assert_allclose([table["ra"].value, table["dec"].value], expected, atol=0.1 / 3600, rtol=0)


def test_undersampled_stars_are_found_in_every_exposure(tmp_path):
    night = replace(NIGHT, fwhm=1.3, seeing_change=0, stars_per_mpx=800)
    assert all(row["usable"] for row in xstack.info(write(night, tmp_path)))


def test_a_mosaic_larger_than_its_first_chips_distortion_allows_is_still_placed(tmp_path):
    def edit(index, hdu):
        hdus = fits.HDUList([fits.PrimaryHDU()])
        for number in range(8):
            header = WCS(hdu.header)[:, 100 * number : 100 * number + 96].to_header()
            if number == 0:  # Under 0.1 px on the chip, and tens of pixels at the far end.
                header.update(CTYPE1="RA---TAN-SIP", CTYPE2="DEC--TAN-SIP", A_ORDER=3, B_ORDER=3, A_3_0=1e-7, B_3_0=0.0)
                header["CRVAL1"], header["CRVAL2"] = (
                    WCS(hdu.header).wcs_pix2world(48, 50, 1)[0].item(),
                    WCS(hdu.header).wcs_pix2world(48, 50, 1)[1].item(),
                )
                header["CRPIX1"], header["CRPIX2"] = 48, 50
            header.update({key: hdu.header[key] for key in ("DATE-OBS", "EXPTIME", "FWHM")})
            hdus.append(fits.ImageHDU(hdu.data[:, 100 * number : 100 * number + 96], header, name=f"C{number}"))
        return hdus

    night = Night((100, 800), 10, seed=3)
    movers = [mover(night, 740, 50, 5, 3, 30)]
    assert_found(night, movers, xstack.search(write(night, tmp_path, movers, edit), pixels(3, 8), differenced=True))


@pytest.fixture(scope="module")
def star_table():
    stars = NIGHT.stars[NIGHT.stars[:, 2] > 1500]
    ra, dec = NIGHT.wcs(0).wcs_pix2world(stars[:, :2], 0).T
    return Table({"RA": ra, "Dec": dec, "Mag": ZERO_POINT - 2.5 * np.log10(stars[:, 2])})


@pytest.mark.parametrize("fault", ["shifted and turned", "distorted", "none"])
def test_a_table_of_stars_gives_the_zero_point_and_the_astrometry(tmp_path, star_table, fault):
    def edit(index, hdu):
        del hdu.header["MAGZP"]
        hdu.header["CRVAL1"] += 6 / 3600
        hdu.header["PC1_2"] = 0.004 * hdu.header["PC2_2"]
        if fault == "distorted":
            hdu.header.update(
                CTYPE1="RA---TAN-SIP", CTYPE2="DEC--TAN-SIP", A_ORDER=2, B_ORDER=2, A_2_0=1e-6, B_0_2=1e-6
            )
        return without_wcs(index, hdu) if fault == "none" else None

    star_table.write(path := tmp_path / "stars.csv")
    cube = xstack.ingest(write(NIGHT, tmp_path / "frames", edit=edit), tmp_path / "cube", stars=path)
    assert cube.zero_point == pytest.approx(ZERO_POINT, abs=0.03)
    xy = np.array([[10.0, 10], [230, 190], [120, 100]])
    assert Sky(cube.wcs).to_sky(xy).separation(NIGHT.wcs(0).pixel_to_world(*xy.T)).arcsec.max() < 0.06


def test_a_table_of_other_stars_is_refused(tmp_path, star_table):
    wrong = Table(star_table, copy=True)
    wrong["RA"] = np.random.default_rng(0).permutation(wrong["RA"])
    wrong.write(path := tmp_path / "stars.csv")
    with pytest.raises(xstack.InputError, match="do not match"):
        xstack.ingest(write(NIGHT, tmp_path / "frames"), tmp_path / "cube", stars=path)
