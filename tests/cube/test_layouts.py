import gzip
import time
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from astropy.time import Time

import xstack
from tests.helpers import DATA, needs_data
from xstack.cube.inputs import as_paths, find_files, passed_over
from xstack.cube.listing import read_frames
from xstack.cube.planes import checksum, read_planes
from xstack.settings import Reading, Resources
from xstack.tasks import Runner

SHAPE, START = (20, 30), 60000.25
SKY = np.random.default_rng(0).normal(1000, 10, SHAPE).round().astype(np.float32)
MIDDLES = START + (np.arange(4) * 100 + 30) / 86400


def timed(seconds=0):
    return {"DATE-OBS": Time(START + seconds / 86400, format="mjd").isot, "EXPTIME": 60.0}


def placed(column=0):
    cards = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 10.0, "CRVAL2": 20.0}
    return {**cards, "CRPIX1": 15.5 - 32 * column, "CRPIX2": 10.5, "CD1_1": -1e-4, "CD2_2": 1e-4}


def image(data=SKY, name=None, kind=fits.ImageHDU, **cards):
    hdu = kind(data, name=name)
    hdu.header.update(cards)
    return hdu


def save(path, *hdus, data=None, **cards):
    path.parent.mkdir(exist_ok=True, parents=True)
    primary = fits.PrimaryHDU(data)
    primary.header.update(cards)
    fits.HDUList([primary, *hdus]).writeto(path, output_verify="ignore")
    return path


def frames_of(source, **options):
    return read_frames(find_files(as_paths(source)), Reading(**options), Runner(Resources(workers=1)))


def planes_of(frame, chip=0):
    assert not frame.problem
    return read_planes(frame, frame.chips[chip], differenced=False)


def flagged(dtype=np.int32, **places):
    """A mask whose first row holds the values given, from the left."""
    mask = np.full(SHAPE, places.get("fill", 0), dtype)
    mask[0, : len(places["row"])] = places["row"]
    return mask


@pytest.mark.parametrize("kind", [fits.ImageHDU, fits.CompImageHDU])
@pytest.mark.parametrize("name", ["a.FITS", "a.fit.gz", "a.Fts.bz2", "no_suffix"])
def test_scaled_integers_and_blanks_in_any_wrapping(tmp_path, kind, name):
    stored = (2 * (SKY - 900)).astype(np.int16)
    stored[3, 4], stored[5, 6] = -99, 32767
    [frame] = frames_of(save(tmp_path / name, image(stored, kind=kind, BSCALE=0.5, BZERO=900, BLANK=-99), **timed()))
    expected = SKY.copy()
    expected[3, 4] = expected[5, 6] = np.nan
    np.testing.assert_array_equal(planes_of(frame).image, expected)
    assert frame.mjd_utc == pytest.approx(MIDDLES[0], abs=1e-8)


def test_a_packed_file_in_an_object_store(tmp_path):
    [path] = as_paths(f"memory://{tmp_path.name}/night/a.fits.gz")
    path.write_bytes(save(tmp_path / "a.fits.gz", image(), **timed()).read_bytes())
    np.testing.assert_array_equal(planes_of(frames_of(path.parent.parent)[0]).image, SKY)


@pytest.mark.parametrize(
    ("science", "other", "versions", "order"),
    [
        ("SCI", "ERR", True, -1),
        ("CCD{}.SCI", "CCD{}.SIGMA", False, -1),
        ("SCI_{}", "ERR{}", False, -1),
        ("CAMERA.CCD 1.{} cal", "CAMERA.CCD 1.{} uncert", False, -1),
        ("SCI", "ERR", False, 1),
    ],
)
def test_each_detector_gets_its_own_plane(tmp_path, science, other, versions, order):
    version = [{"EXTVER": n} if versions else {} for n in range(4)]
    chips = [image(SKY + n, science.format(n), **placed(n), **version[n]) for n in (1, 2, 3)]
    errors = [image(np.full(SHAPE, n, np.float32), other.format(n), **version[n]) for n in (1, 2, 3)]
    extras = [image(SKY, name, **placed(7)) for name in ("AREA", "VAR_POISSON")]
    path = save(tmp_path / "a.fits", *chips, *extras, *errors[::order], **timed())
    [frame] = frames_of(path)
    assert len({chip.name for chip in frame.chips}) == len(frame.chips) == 3
    assert [planes_of(frame, n).variance[0, 0] for n in range(3)] == [1, 4, 9]
    [picked] = frames_of(path, hdu=2)
    assert len(picked.chips) == 1 and planes_of(picked).variance[0, 0] == 4


def test_previews_and_extras_on_the_same_sky_are_not_detectors(tmp_path):
    hdus = image(SKY[:5, :5]), image(**placed()), image(SKY * 0, **placed()), image(SKY * 0)
    [frame] = frames_of(save(tmp_path / "a.fits", *hdus, **timed()))
    assert [chip.planes for chip in frame.chips] == [{"image": (frame.file, 2)}]


def test_calibration_frames_name_their_detectors_as_science_does(tmp_path):
    save(tmp_path / "a.fits", *(image(name=f"CCD{n}.SCI", **placed(n)) for n in (1, 2)), **timed())
    save(tmp_path / "biases" / "a.fits", *(image(name=f"ccd{n}") for n in (2, 1)))
    science, bias = frames_of(tmp_path)
    assert (bias.kind, bias.problem) == ("bias", "")
    assert [chip.name for chip in science.chips] == [chip.name for chip in bias.chips][::-1] == ["CCD1", "CCD2"]


def test_files_of_one_detector_each_join_unless_they_overlap(tmp_path):
    for visit in range(2):
        for column in range(3):
            save(tmp_path / f"{visit}-{column}.fits", data=SKY, CCDNUM=column, **timed(100 * visit), **placed(column))
    frames = frames_of(tmp_path)
    assert [[chip.name for chip in frame.chips] for frame in frames] == [["0", "1", "2"]] * 2
    before = checksum(frames[0])
    fits.setval(tmp_path / "0-2.fits", "CRPIX1", value=15.5)
    assert checksum(frames[0]) != before
    assert [len(frame.chips) for frame in frames_of(tmp_path)] == [1, 1, 1, 3]


def test_extensions_with_their_own_times_are_exposures(tmp_path):
    hdus = [image(SKY + n, **timed(100 * n), **placed()) for n in range(4)]
    frames = frames_of(save(tmp_path / "a.fits", *hdus, image(flagged(row=[1]), "MASK")))
    assert [frame.name for frame in frames] == [f"a.fits[{n}]" for n in (1, 2, 3, 4)]
    assert [frame.mjd_utc for frame in frames] == pytest.approx(MIDDLES, abs=1e-8)
    assert np.isnan(planes_of(frames[1]).image[0, 0]) and len(set(map(checksum, frames))) == 4


@pytest.mark.parametrize(
    ("names", "products"),
    [
        (("x{}.fits", "x{}.weight.fits", "x{}_mask.fits.fz"), [{}] * 3),
        (("{}-int-1b.fits", "{}-wht-1b.fits", "{}-msk-1b.fits"), [{}] * 3),
        (("sigma_ori{}.fits", "sigma_ori{}.wht.fits", "sigma_ori{}.flag.fits"), [{}] * 3),
        (("a{}.fits", "b{}.fits", "c{}.fits"), [{"PRODTYPE": name} for name in ("image", "wtmap", "dqmask")]),
    ],
)
def test_companion_files_are_planes_and_not_exposures(tmp_path, names, products):
    for n in (1, 2):
        for name, product, data in zip(names, products, (SKY, SKY * 0 + n, flagged(row=[0, 1])), strict=True):
            chips = [image(data * k, f"N{k}", **placed(k)) for k in (1, 2)]
            save(tmp_path / name.format(n), *chips, **product, **(timed(100 * n) if product or data is SKY else {}))
    frames = frames_of(tmp_path)
    science = [frame for frame in frames if frame.kind == "science"]
    assert [planes_of(frame, 1).variance[0, 0] for frame in science] == [0.5, 0.25]
    assert np.isnan(planes_of(science[0]).image[0, :3]).tolist() == [False, True, False]
    assert all("not an exposure" in frame.problem for frame in frames if frame not in science)


@pytest.mark.parametrize(
    ("mask", "cards", "primary"),
    [
        (flagged(row=[0, 32, 1, 33]), {"MP_BAD": 0, "HIERARCH MP_DETECTED": 5}, {}),
        (flagged(row=[0, 32, 1, 33]), {}, {"HIERARCH MP_DETECTED": 5}),
        (flagged(row=[0, 2, 1, 3]), {"MSKN0000": "NO_DATA", "MSKN0001": "INJECTED"}, {}),
        (flagged(np.uint16, row=[2, 2050, 258, 32768]), {"BIT01": (1, "A DETECTION"), "BIT11": (11, "A SOURCE")}, {}),
        (flagged(np.uint32, row=[4, 2**31, 1, 5]), {}, {"TELESCOP": "JWST"}),
        (flagged(np.int16, row=[64, 4096, 4, 256]), {}, {"TELESCOP": "HST"}),
        (flagged(np.uint8, fill=1, row=[1, 1, 0, 0]), {}, {}),
        (flagged(np.float32, fill=1, row=[1, 1, 0, 0]), {}, {}),
        (flagged(np.int16, fill=16, row=[16, 0, 17, -32768]), {}, {}),
        (flagged(np.float32, row=[0, 0, 0.5, np.nan]), {}, {}),
    ],
)
def test_only_faults_are_masked(tmp_path, mask, cards, primary):
    [frame] = frames_of(save(tmp_path / "a.fits", image(mask, "DQ", **cards), data=SKY, **timed(), **primary))
    assert np.argwhere(np.isnan(planes_of(frame).image)).tolist() == [[0, 2], [0, 3]]


def test_a_name_alone_does_not_make_a_companion_of_a_whole_exposure(tmp_path):
    save(tmp_path / "a_with_mask.fits", image(flagged(row=[1]), "MASK"), data=SKY, **timed())
    for name in ("b", "b.bkg"):
        save(tmp_path / f"{name}.fits", data=SKY, **timed(100))
    assert [frame.name for frame in frames_of(tmp_path) if not frame.problem] == ["a_with_mask.fits", "b.fits"]


def test_a_variance_of_zero_is_a_placeholder(tmp_path):
    planes = planes_of(frames_of(save(tmp_path / "a.fits", image(SKY * 0, "VAR"), data=SKY, **timed()))[0])
    assert planes.variance is None and np.isfinite(planes.image).all()


def cube(path, *hdus, count=4, kind=fits.ImageHDU, **cards):
    data = (SKY + np.arange(count)[:, None, None]).astype(np.int16)
    return save(path, image(data, "SCI", kind, **cards), image(data + 1, "VAR", kind), *hdus)


def table_of(**columns):
    return fits.BinTableHDU(Table(columns))


@pytest.mark.parametrize("kind", [fits.ImageHDU, fits.CompImageHDU])
@pytest.mark.parametrize(
    ("hdus", "cards", "part"),
    [
        ([table_of(airmass=[1.0] * 4, mjd_mid=MIDDLES)], {"EXPTIME": 60}, "middle"),
        ([table_of(MJD_START=MIDDLES - 30 / 86400, EXPTIME=[60] * 4)], {}, "start"),
        ([table_of(**{"DATE-OBS": Time(MIDDLES - 30 / 86400, format="mjd").isot})], {"EXPTIME": 240}, "start"),
        ([image(np.arange(4) * 100, "TSTART", BUNIT="s")], timed(), "start"),
        ([], {"CTYPE3": "TIME", "CRPIX3": 1, "CRVAL3": MIDDLES[0], "CDELT3": 100 / 86400, "EXPTIME": 60}, "middle"),
        ([image(MIDDLES + 2400000.5, "JD")], {"EXPTIME": 60}, "middle"),
        ([], {"CTYPE3": "UTC", "MJDREF": START, "CRPIX3": 1, "CRVAL3": 30, "CDELT3": 100, "EXPTIME": 60}, "middle"),
    ],
)
def test_a_cube_gives_a_frame_for_each_plane(tmp_path, kind, hdus, cards, part):
    frames = frames_of(cube(tmp_path / "a.fits", *(hdu.copy() for hdu in hdus), kind=kind, **cards))
    assert [frame.mjd_utc for frame in frames] == pytest.approx(MIDDLES, abs=1e-8)
    assert (frames[2].name, frames[2].exposure_s) == ("a.fits[2]", 60) and part in frames[2].notes[-1]
    np.testing.assert_array_equal(planes_of(frames[2]).image, SKY + 2)
    np.testing.assert_array_equal(planes_of(frames[2]).variance, SKY + 3)
    assert len(set(map(checksum, frames))) == 4


def test_a_cube_with_no_times_says_how_to_give_them(tmp_path):
    problem = frames_of(cube(tmp_path / "a.fits", **timed()))[0].problem
    assert "--table" in problem and "--time-key" in problem
    assert "colour" in frames_of(cube(tmp_path / "b.fits", count=3))[0].problem
    frames = frames_of(cube(tmp_path / "c.fits", table_of(shutter=MIDDLES)), time_key="shutter")
    assert [frame.mjd_utc for frame in frames] == pytest.approx(MIDDLES, abs=1e-8)


@pytest.mark.parametrize(
    ("heading", "row"),
    [
        ("", "{mjd}"),
        ("JD\r\n", "{jd}\r"),
        ("seeing,mjd\n", "1,{mjd}"),
        ("Date;Exposure_s\n\n", "{date};60"),
        ("mjd_start exptime\n", "{start} 60"),
        ("file,mjd_utc\n", "a.fits,{mjd}"),
        ("file,mjd_utc\n", "A.fits[{n}],{mjd}"),
    ],
)
def test_a_table_gives_a_cube_its_times(tmp_path, heading, row):
    dates = Time(MIDDLES, format="mjd").iso
    rows = (
        row.format(n=n, mjd=t, jd=t + 2400000.5, date=dates[n], start=t - 30 / 86400) for n, t in enumerate(MIDDLES)
    )
    (table := tmp_path / "times.txt").write_text(heading + "\n".join(rows), newline="")
    frames = frames_of(cube(tmp_path / "a.fits"), table=table)
    assert [frame.mjd_utc for frame in frames] == pytest.approx(MIDDLES, abs=1e-8)
    assert [frame.chips[0].layer for frame in frames if not frame.problem] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("60000.1\n60000.2\n", "2 rows.*4 planes"),
        ("mjd\n60000.1\n3/4/2023\n", "line 3"),
        ("date\n44982.25\n", "spreadsheet"),
        ("mjd (TAI),fwhm\n60000.1,2\n", "UTC"),
        ("frame,bjd,fwhm\n1,2460000.1,2\n", "UTC"),
    ],
)
def test_a_bad_table_of_times_is_explained(tmp_path, text, message):
    (tmp_path / "times.csv").write_text(text)
    with pytest.raises(xstack.InputError, match=message):
        frames_of(cube(tmp_path / "a.fits"), table=tmp_path / "times.csv")


def test_a_table_gives_times_to_files_that_have_none(tmp_path):
    for name in "ab":
        save(tmp_path / f"{name}.fits", data=SKY)
    Table({"file": ["b.fits", "a.fits"], "time": Time(MIDDLES[:2], format="mjd").tai}).write(tmp_path / "t.ecsv")
    frames = frames_of(tmp_path, table=tmp_path / "t.ecsv")
    assert [(frame.name, frame.problem) for frame in frames] == [("b.fits", ""), ("a.fits", "")]
    assert frames[0].mjd_utc == pytest.approx(MIDDLES[0], abs=1e-8)


def test_other_files_and_folders_are_passed_over(tmp_path):
    for name in ("lights/a", "Flats/b", ".trash/c", "cube.zarr/d", "deep/er/e"):
        save(tmp_path / f"{name}.fits", data=SKY, **timed())
    (tmp_path / "log.txt").write_text("clouds")
    paths = as_paths(tmp_path)
    assert [file.name for file in find_files(paths)] == ["b.fits", "a.fits"]
    assert [file.name for file in find_files(as_paths(tmp_path / "**" / "*.fits"))] == ["b.fits", "e.fits", "a.fits"]
    save(tmp_path / "stars.fits", table_of(x=[1.0]))
    assert [(frame.name, frame.kind) for frame in frames_of(tmp_path)] == [("b.fits", "flat"), ("stars.fits", "table")]
    assert [Path(name).name for name in passed_over(paths)] == ["cube.zarr", "deep", "lights", "log.txt"]


def claiming(*lengths):
    axes = {f"NAXIS{axis}": length for axis, length in enumerate(lengths, 1)}
    return fits.Header({"SIMPLE": True, "BITPIX": -32, "NAXIS": len(lengths), **axes}).tostring().encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: claiming(10**6, 10**6), "pixels; the limit"),
        (lambda: claiming(1, 1, 10**9), "planes; the limit"),
        (lambda: claiming(20000, 20000), "truncated"),
        (lambda: claiming(-5, 5), "not FITS"),
        (lambda: gzip.compress(claiming(20000, 20000)) + gzip.compress(bytes(10**7)) * 160, "packed into"),
        (lambda: gzip.compress(claiming(2, 2)) + gzip.compress(bytes(10**7)) * 160, "far longer"),
        (lambda: gzip.compress(claiming()[:80]) + gzip.compress(b" " * 10**7) * 160, "cards"),
        (lambda: claiming() + fits.ImageHDU().header.tostring().encode() * 10_001, "HDUs"),
    ],
)
def test_absurd_sizes_are_refused_quickly(tmp_path, content, message):
    (tmp_path / "a.fits").write_bytes(content())
    began = time.process_time()
    assert message in frames_of(tmp_path)[0].problem
    assert time.process_time() - began < 2


@pytest.mark.parametrize(("cards", "message"), [({"ZNAXIS2": 30000}, "tiles"), ({"ZNAXIS1": 10**7}, "packed into")])
def test_a_compressed_image_that_claims_too_much_is_refused(tmp_path, cards, message):
    path = save(tmp_path / "a.fits", fits.CompImageHDU(SKY))
    with fits.open(path, "update", disable_image_compression=True) as hdus:
        hdus[1].header.update(cards, ZTILE1=cards.get("ZNAXIS1", 30))
    assert message in frames_of(path)[0].problem


def rubin_exposure(path, name, *tables):
    rows = [(1, number, 0, 1, name) for number in range(1, len(tables) + 1)]
    index = fits.BinTableHDU(Table(rows=rows, names=("id", "cat.archive", "row0", "nrows", "name")))
    index.header["EXTTYPE"] = "ARCHIVE_INDEX"
    science = image(EXTTYPE="IMAGE", CRVAL1A=100, CRVAL2A=200)
    return frames_of(save(path, science, index, *tables, PSF_ID=1, **timed()))[0]


def test_a_psfex_model_is_evaluated_at_the_middle_and_resampled(tmp_path):
    dy, dx = np.mgrid[-20:21, -20:21] / 2
    wide, tall = np.exp(-(dx**2) / 8 - dy**2 / 2), np.exp(-(dx**2) / 2 - dy**2 / 8)
    model = {"degree": [1], "_size": [[41, 41, 3]], "_comp": [np.ravel([tall, wide - tall, tall])]}
    model.update(_context_first=[[104.5, 209.5]], _context_second=[[10.0, 10.0]])
    frame = rubin_exposure(tmp_path / "a.fits", "PsfexPsf", table_of(_pixstep=[0.5]), table_of(**model))
    np.testing.assert_allclose(planes_of(frame).psf, wide[::2, ::2] / wide[::2, ::2].sum(), atol=1e-6)


def test_a_psf_that_needs_rubins_software_is_noted(tmp_path):
    frame = rubin_exposure(tmp_path / "a.fits", "PiffPsf", table_of(pickle=[0]))
    assert planes_of(frame).psf is None and "PiffPsf" in " ".join(frame.notes)


@needs_data
def test_a_real_rubin_exposure_gives_its_planes_psf_and_zero_point():
    [frame] = frames_of(DATA / "headers" / "lsst_calexp_decam.fits")
    planes = planes_of(frame)
    assert planes.psf.shape == (31, 31) and planes.psf.argmax() == 31 * 31 // 2 and planes.variance is not None
    assert frame.chips[0].zero_point == pytest.approx(25.1455 + 2.5 * np.log10(120), abs=1e-3)
