from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from astropy.io import fits

import xstack
from tests.helpers import accepted, mover, name_of, pixels, write
from xstack.cube import exposure
from xstack.cube.schema import VARIABLES
from xstack.synthetic import Night

pytestmark = pytest.mark.usefixtures("no_nulls")


def test_xarray_alone_reads_what_was_measured(awkward):
    cube, night = xr.open_zarr(awkward.folder / "cube.zarr", consolidated=False), awkward.night
    assert set(cube.variables) == set(VARIABLES)
    np.testing.assert_allclose(cube.mjd_utc, night.middle_mjd + night.hours / 24, rtol=0, atol=2e-3 / 86400)
    np.testing.assert_allclose(cube.flux_scale, night.transparency, rtol=0.03)
    np.testing.assert_allclose(cube.noise, 20, rtol=0.1)  # The stars are crowded, and add to it.
    assert float(cube.weight.where(cube.weight > 0).mean()) == pytest.approx(1, abs=0.02)
    assert np.corrcoef(cube.fwhm, night.widths)[0, 1] > 0.97
    # No sky is lost: every frame keeps all of its pixels but the gap's.
    np.testing.assert_allclose((cube.weight > 0).sum(["y", "x"]), 220 * (330 - 8), rtol=0.004)
    assert bool((cube.image.isnull() == (cube.weight == 0)).all())


def test_a_pointing_that_moves_costs_only_its_pixels_and_is_searched(tmp_path):
    class Following(Night):
        def wcs(self, index):
            wcs = super().wcs(index)
            wcs.wcs.crpix -= 300 * index
            return wcs

    night = Following(shape=(400, 400), exposures=14, span_h=13, exposure_s=5)
    truth = mover(night, 200 + 300 * 6.5, 180 + 300 * 6.5, 300.5, 299, 20)
    cube = xstack.ingest(write(night, tmp_path / "frames", [truth]), tmp_path / "cube", differenced=True)
    assert cube.sizes["x"] == 4300 and len(list((tmp_path / "cube" / "image").glob("c/*/*/*"))) < 14 * 3
    table = xstack.search(cube, pixels(420, 428, [314, 316]))
    assert list(night.match([truth], table)) == [0]


def test_stars_correct_a_wcs_that_is_a_few_pixels_off(awkward, tmp_path):
    def edit(index, hdu):
        hdu.header["CRPIX1"] += 3 * np.sin(index)

    table = xstack.search(write(awkward.night, tmp_path, awkward.movers, edit), awkward.motion)
    np.testing.assert_allclose(accepted(table)["x"], accepted(awkward.table)["x"], atol=0.15)


def test_variance_mask_and_psf_planes_are_used(plain, tmp_path):
    def edit(index, hdu):
        variance, mask = np.full(hdu.shape, 400, np.float32), np.full(hdu.shape, 32, np.int32)
        variance[:, :20], mask[5, 50] = 1600, 1
        dy, dx = np.mgrid[-10:11, -10:11]
        planes = {"VARIANCE": variance, "MASK": mask, "PSF": plain.night.psf(index, dx / 1.2, dy)}
        hdus = fits.HDUList([hdu, *(fits.ImageHDU(data, name=name) for name, data in planes.items())])
        hdus["MASK"].header.update({"MP_BAD": 0, "HIERARCH MP_DETECTED": 5})
        return hdus

    cube = xstack.ingest(write(plain.night, tmp_path / "frames", edit=edit), tmp_path / "cube", differenced=True)
    weight, psf = cube.weight.values[0], cube.psf.values[0]
    assert (weight[5, 50], weight[6, 50], weight[6, 10]) == (0, 1, 0.25)
    assert psf[len(psf) // 2].sum() / psf[:, len(psf) // 2].sum() == pytest.approx(1.2, rel=0.01)


def test_difference_images_take_scales_from_zero_points_and_need_a_psf(tmp_path):
    night = Night(shape=(64, 64), exposures=4, cloud_mag=1.0)
    frames = write(night, tmp_path, edit=lambda _, hdu: hdu.header.remove("FWHM"))
    rows = xstack.info(frames, differenced=True, fwhm=2.8)
    assert [row["flux_scale"] for row in rows] == pytest.approx(night.transparency)
    assert [row["fwhm"] for row in rows] == pytest.approx([2.8] * 4, rel=0.01)
    with pytest.raises(xstack.InputError, match="--fwhm"):
        xstack.ingest(frames, tmp_path / "cube", differenced=True)


@pytest.mark.parametrize(
    "text",
    [
        "file,fwhm,zero_point\n{0},2.5,27\n{1},3,27.5\n",
        "\ufeffMy night\r\n\r\nFile;FWHM (px);Zero Point\r\n{0};2,5;27\r\n;;\r\n{1};3;27,5\r\n",
        "# zp\tfile\tfwhm\n27\tC:\\data\\{0}\t2.5\n27.5\t{1}\t3.0\n",
        'file   fwhm  zero_point\n"{0}"  2.5   27\n{1}  3  27.5',
    ],
)
def test_a_table_gives_widths_and_zero_points_however_it_is_saved(plain, tmp_path, text):
    files = [plain.frames / name_of(index) for index in range(2)]
    (tmp_path / "table.csv").write_text(text.format(*(file.name for file in files)), newline="")
    rows = xstack.info(files, differenced=True, table=tmp_path / "table.csv")
    assert [row["fwhm"] for row in rows] == pytest.approx([2.5, 3], rel=0.01)
    assert rows[1]["flux_scale"] == pytest.approx(10**0.2)


@pytest.mark.parametrize(
    ("text", "message"),
    [("file,fwhm\n{0},2\n", "no row for"), ("file,fwhm\n{0},wide\n", "line 2"), ("file,fwhm_arcsec,zp\n", "pixels")],
)
def test_a_bad_table_is_explained(plain, tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text.format(name_of(0)))
    with pytest.raises(xstack.InputError, match=message):
        xstack.info(plain.frames, table=tmp_path / "table.csv")


def test_a_half_written_cube_refuses_to_open_and_resumes(plain, tmp_path, monkeypatch):
    done, path, ingest_one = [], tmp_path / "cube.zarr", exposure._ingest

    def fail_once(job, slot):
        done.append(slot.index)
        if len(done) == 6:
            raise RuntimeError("power cut")
        return ingest_one(job, slot)

    monkeypatch.setattr(exposure, "_ingest", fail_once)
    with pytest.raises(RuntimeError):
        xstack.ingest(plain.frames, path, differenced=True, workers=1)
    with pytest.raises(xstack.InputError, match="unfinished"):
        xstack.open_cube(path)
    cube = xstack.ingest(plain.frames, path, differenced=True)
    assert len(done) == 13 and bool(cube.image.notnull().all())


def test_only_a_cube_is_ever_overwritten(plain, tmp_path):
    (tmp_path / "thesis.tex").write_text("precious")
    with pytest.raises(xstack.InputError, match="not an xstack cube"):
        xstack.ingest(plain.frames, tmp_path, differenced=True, overwrite=True)
    xstack.ingest(plain.frames, tmp_path / "cube", differenced=True)
    with pytest.raises(xstack.InputError, match="--overwrite"):
        xstack.ingest(plain.frames, tmp_path / "cube", differenced=True)
    fewer = write(replace(plain.night, exposures=3), tmp_path / "fewer")
    assert xstack.ingest(fewer, tmp_path / "cube", differenced=True, overwrite=True).sizes["exposure"] == 3
    assert (tmp_path / "thesis.tex").read_text() == "precious"


def test_a_cube_of_format_1_still_gives_its_mover():
    found = accepted(xstack.search(Path(__file__).parent / "format_1.zarr", pixels(1, 6)))
    assert [found[name][0] for name in ("x", "y", "vx", "vy")] == pytest.approx([16, 15, 3, -2], abs=0.3)
