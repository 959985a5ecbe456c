import astropy.units as u
import numpy as np
import pytest
import xarray as xr
from astropy.io import fits
from astropy.nddata import CCDData, StdDevUncertainty
from astropy.time import Time

import xstack
from tests.helpers import pixels
from xstack.cube import exposure
from xstack.synthetic import Night

pytestmark = pytest.mark.usefixtures("no_nulls")
NIGHT = Night(shape=(48, 64), exposures=4)
HDUS = list(NIGHT.frames([]))
IMAGES, MJD = np.array([hdu.data for hdu in HDUS]), NIGHT.middle_mjd + NIGHT.hours / 24
WCSES = [NIGHT.wcs(index) for index in range(4)]
MASK, VARIANCE = np.zeros((48, 64), bool), np.full((48, 64), 400.0)
MASK[20, 30], VARIANCE[:, :10] = True, 1600
OPTIONS = {"differenced": True, "fwhm": 3}


def dataset():
    planes = {"science": IMAGES, "variance": np.stack([VARIANCE] * 4)}
    variables = {name: (("x", "time", "y"), values.transpose(2, 0, 1)) for name, values in planes.items()}
    coords = {"time": Time(MJD, format="mjd").datetime64}
    return xr.Dataset({**variables, "mask": (("y", "x"), MASK)}, coords, {"exposure_s": NIGHT.exposure_s})


def ccds():
    error = StdDevUncertainty(np.sqrt(VARIANCE))
    return [
        CCDData(hdu.data, unit="adu", meta=hdu.header, wcs=wcs, mask=MASK, uncertainty=error)
        for hdu, wcs in zip(HDUS, WCSES, strict=True)
    ]


GIVEN = {"exposure_s": NIGHT.exposure_s * u.s, "wcs": WCSES, "variance": VARIANCE}
FORMS = {
    "array": lambda: (IMAGES, {**GIVEN, "mjd_utc": MJD, "mask": MASK}),
    "masked": lambda: ([np.ma.array(i, mask=MASK) for i in IMAGES], {**GIVEN, "mjd_utc": Time(MJD, format="mjd").tt}),
    "flags": lambda: (iter(IMAGES), {**GIVEN, "mjd_utc": list(MJD), "mask": [MASK.astype(int)] * 4}),
    "CCDData": lambda: (ccds(), {}),
    "Dataset": lambda: (dataset().chunk(time=1), {"wcs": WCSES}),
    "DataArray": lambda: (dataset().science, {**GIVEN, "mask": MASK}),
}


@pytest.fixture(scope="module")
def from_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for index, hdu in enumerate(HDUS):
        planes = fits.ImageHDU(VARIANCE, name="VAR"), fits.ImageHDU(MASK.astype(np.uint8), name="MASK")
        fits.HDUList([hdu.copy(), *planes]).writeto(folder / f"{index}.fits")
    return xstack.ingest(folder, folder / "cube.zarr", **OPTIONS)


@pytest.mark.parametrize("form", FORMS)
def test_images_in_memory_give_the_cube_that_files_do(from_files, tmp_path, form):
    images, given = FORMS[form]()
    cube = xstack.ingest(images, tmp_path / "cube.zarr", **given, **OPTIONS)
    for name in ("image", "weight", "exposure_s"):
        np.testing.assert_allclose(cube[name], from_files[name], atol=1e-3)
    np.testing.assert_allclose(cube.mjd_utc, MJD, rtol=0, atol=1e-7)
    assert cube.file.values.tolist() == [f"array[{index}]" for index in range(4)] and cube.attrs["wcs"]
    assert [path.name for path in tmp_path.iterdir()] == ["cube.zarr"]


def test_given_times_overrule_the_headers(tmp_path):
    cube = xstack.ingest(ccds(), tmp_path / "cube", mjd_utc=MJD + 1, **OPTIONS)
    np.testing.assert_allclose(cube.mjd_utc, MJD + 1, rtol=0, atol=1e-8)


def test_the_same_arrays_resume_an_interrupted_run(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(exposure, "checksum", lambda _: 1 / 0)
        xstack.ingest(IMAGES, tmp_path / "cube", mjd_utc=MJD, **OPTIONS)
    assert xstack.ingest(IMAGES, tmp_path / "cube", mjd_utc=MJD, **OPTIONS).sizes["exposure"] == 4


@pytest.mark.parametrize(
    ("images", "given", "message"),
    [
        (IMAGES, {}, "Give mjd_utc"),
        (IMAGES, {"mjd_utc": MJD[:3]}, "3 entries for 4"),
        (IMAGES, {"mjd_utc": np.arange(4)}, "must be MJDs"),
        (IMAGES, {"mjd_utc": MJD.astype(np.float32)}, "single precision"),
        (IMAGES[0], {"mjd_utc": MJD}, r"\(exposure, y, x\)"),
        (IMAGES, {"mjd_utc": MJD, "variance": VARIANCE.T}, "image's shape"),
        (IMAGES, {"mjd_utc": MJD, "wcs": 3}, "astropy WCS"),
        (IMAGES, {"mjd_utc": MJD, "exposure_s": 3 * u.m}, "seconds"),
        ("night/", {"mjd_utc": MJD}, "images in memory"),
    ],
)
def test_bad_arrays_are_explained_and_leave_nothing(tmp_path, images, given, message):
    with pytest.raises(xstack.InputError, match=message):
        xstack.ingest(images, tmp_path / "cube", **given)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("form", ["array", "CCDData", "Dataset"])
def test_the_other_functions_say_to_ingest_first(form):
    with pytest.raises(xstack.InputError, match=r"xstack\.ingest"):
        xstack.search(FORMS[form]()[0], pixels(1, 5))
