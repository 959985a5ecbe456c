"""Overscan, bias, dark and flat, on a camera whose faults are known."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits

from tests.helpers import DATA, needs_data
from xstack.cube.amplifiers import amplifiers, applied
from xstack.cube.calibration_plan import calibration_files, prepare_calibration
from xstack.cube.inputs import find_files
from xstack.cube.listing import read_frames
from xstack.cube.overscan import borne_out, subtract_overscan
from xstack.cube.planes import read_planes
from xstack.errors import InputError
from xstack.paths import locate
from xstack.settings import Reading, Resources
from xstack.tasks import open_runner

SHAPE, DATA_AREA, SKY, READ_NOISE = (160, 240), np.s_[:, 20:220], 400, 4
CARDS = {
    "DATASECA": "[21:120,1:160]",
    "BIASSECA": "[1:18,1:160]",
    "DATASECB": "[220:121,1:160]",
    "BIASSECB": "[240:223,1:160]",
}
Y, X = np.indices(SHAPE)
LIT = (X >= 20) & (X < 220)


class Camera:
    """Two amplifiers, a bias that drifts, hot pixels, vignetting, and dust that differs between filters."""

    def __init__(self, folder, cards=True):
        self.folder, self.cards, self.count = folder, CARDS if cards else {}, 0
        self.random = random = np.random.default_rng(1)
        self.pattern = LIT * random.normal(0, 5, SHAPE[1])
        self.current = LIT * (0.3 + (random.random(SHAPE) < 0.01) * random.uniform(1, 5, SHAPE))
        self.response = LIT * random.normal(1, 0.02, SHAPE) * np.where(X < 120, 1, 1.1)
        self.response[50, 60] = 0.05

    def flat(self, band):
        dust = np.abs(np.hypot(X - (70 if band == "V" else 170), Y - 80) - 15) < 4
        flat = self.response * (1 - 0.3 * (np.hypot(X - 120, Y - 80) / 130) ** 2) * (1 - 0.2 * dust)
        return flat / np.median(flat[LIT])

    def pixels(self, seconds=0, light=0, band="V"):
        bias = np.where(X < 120, 1000, 1150) + self.pattern
        if self.cards:
            drift = self.random.normal(0, 15, 3)
            bias = bias + np.where(X < 120, drift[0], drift[1]) + drift[2] * Y / 160
        electrons = self.random.poisson(light * self.flat(band) + seconds * self.current)
        return np.rint(bias + electrons + self.random.normal(0, READ_NOISE, SHAPE)).clip(0, 65535).astype(np.uint16)

    def save(self, kind, pixels, seconds=0, band="V", **cards):
        self.count += 1
        header = {
            "IMAGETYP": kind.replace("science", "object"),
            "EXPTIME": seconds,
            "FILTER": band,
            **self.cards,
            **cards,
        }
        if kind == "science":
            header["MJD-OBS"] = 60000 + self.count / 100
        (self.folder / kind).mkdir(parents=True, exist_ok=True)
        fits.writeto(self.folder / kind / f"{self.count:03d}.fits", pixels, fits.Header(header))

    def take(self, kind, count=1, seconds=0, light=0, band="V", **cards):
        for _ in range(count):
            pixels = self.pixels(seconds, light, band)
            if kind != "science" and count > 1:
                pixels[self.random.integers(160, size=8), self.random.integers(20, 220, size=8)] |= 8192
            self.save(kind, pixels, seconds, band, **cards)

    def night(self, count=5):
        self.take("science", 1, 60, SKY)
        self.take("bias", count)
        self.take("dark", count, 60)
        self.take("flat", count, 2, 20000)
        return self

    def calibrated(self, inputs="*/*.fits", **options):
        named = {kind: str(self.folder / name) for kind, name in options.items()}
        return calibrate(self.folder / inputs, self.folder / "masters", **named)


def calibrate(inputs, masters, edit=lambda frames: frames, **options):
    reading, results = Reading(**options), []
    with open_runner(Resources(workers=1)) as runner:
        frames = edit(read_frames(find_files([locate(inputs)]), reading, runner))
        calibration = pickle.loads(pickle.dumps(prepare_calibration(frames, reading, runner, locate(masters))))
    for frame, chip in ((one, chip) for one in frames if one.kind == "science" for chip in one.chips):
        planes = read_planes(frame, chip, differenced=False)
        planes.variance = np.ones_like(planes.image)
        notes = "; ".join(calibration.apply(frame, chip, planes))
        results.append((planes, notes))
    return results


def assert_sky(planes, sky=SKY, excess=1.08, masked=0.005):
    pixels = planes.image[DATA_AREA]
    assert np.isnan(pixels).mean() < masked
    assert np.nanmean(pixels) == pytest.approx(sky, rel=0.015)
    assert np.nanstd(pixels) < excess * np.sqrt(1.02 * sky + 20 + READ_NOISE**2)
    assert np.nanmax(np.abs(pixels - sky)) < 8 * np.sqrt(sky)


@pytest.fixture
def camera(tmp_path):
    return Camera(tmp_path)


@pytest.fixture
def plain(tmp_path):
    """With no cards for its overscan."""
    return Camera(tmp_path, cards=False)


LEFT, RIGHT = [[0, 160, 20, 120], [0, 160, 0, 18]], [[0, 160, 120, 220], [0, 160, 222, 240]]


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        (CARDS, [LEFT, RIGHT]),
        ({**CARDS, "DATASEC": "[21:220,1:160]", "BIASSEC": "[1:18,1:160]"}, [LEFT, RIGHT]),
        ({"TRIM01": "[21:120,1:160]", "BIAS01": "[1:18,1:160]", "TRIM02": "[0:0,0:0]"}, [LEFT]),
        ({"DSECA": "[ 21: 120, 160: 1]", "BSECA": "[1:18,1:160]"}, [LEFT]),
        ({"DATASEC": "[1:240,1:160]", "TRIMSEC": "[21:120,1:160]", "OVERSCAN": "[1:18,1:160]"}, [LEFT]),
        ({"BIASSEC": "[223:240,3:158]", "DATASEC": "UNKNOWN"}, [[[0, 160, 0, 222], [2, 158, 222, 240]]]),
        ({"TRIMSEC": "[1:240,1:150]"}, [[[0, 150, 0, 240], [150, 160, 0, 240]]]),
        ({"BIASSEC": "[4:13,1:160]", "TRIMSEC": "[17:528,1:160]"}, []),
        ({"BIASSEC": "[4:13,1:160]", "DATASEC": "[1:240,1:160]"}, []),
        ({"BIASSEC": "[1:240,1:160]"}, []),
        ({"DATASEC": "[1:240,1:160]", "OVERSCAN": 1}, []),
    ],
)
def test_section_cards(cards, expected):
    assert amplifiers(fits.Header(cards), SHAPE) == expected


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ({"CALSTAT": "BDF"}, ["bias", "dark", "flat"]),
        ({"ZEROCOR": "Nov 21 Zero is z.fits", "FLATCORR": "OMIT", "DARKCORR": "PERFORM"}, ["bias"]),
        ({"SUBDARK": "ccd=<CCDData>", "FLATCOR": True, "BIASCORR": False}, ["dark", "flat"]),
        ({"PROCTYPE": "InstCal"}, ["bias", "dark", "flat"]),
        ({"PROCTYPE": "raw", "CALSTAT": "BAD", "HISTORY": "No flat applied"}, []),
        ({"HISTORY": "Overscan, bias and flat applied"}, ["bias", "flat"]),
    ],
)
def test_steps_that_a_header_says_are_done(cards, expected):
    assert applied(fits.Header(cards)) == expected


@pytest.mark.parametrize("vignetting", [0, 0.02, 0.3, 0.9])
@pytest.mark.parametrize("sky", [0, 1000, 30000])
def test_stale_cards_that_fit_are_not_borne_out(vignetting, sky):
    light = sky * (1 - vignetting * (np.hypot(X - 120, Y - 80) / 145) ** 2)
    assert not borne_out(np.random.default_rng(0).normal(light, np.sqrt(light + 25)), [LEFT, RIGHT])


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("banding", [0, 6])
def test_rows_are_corrected_only_where_that_beats_the_noise(parallel, banding):
    random = np.random.default_rng(0)
    signal = 30 * LIT + random.normal(0, READ_NOISE, SHAPE)
    image = (signal + 1000 + Y / 40 + random.normal(0, banding, (160, 1))).astype(np.float32)
    image[40, 3:6] += 5000
    sections = [[box[2:] + box[:2] if parallel else box for box in pair] for pair in (LEFT, RIGHT)]
    view = image.T if parallel else image
    assert borne_out(view, sections)
    subtract_overscan(view, sections)
    assert np.isnan(image[~LIT]).all()
    assert np.std((image - signal)[LIT]) < (1.1 if banding else 0.45)


def test_with_nothing_to_do_nothing_is_done(plain):
    plain.take("science", 1, 60, SKY)
    [(planes, notes)] = plain.calibrated()
    assert np.array_equal(planes.image, fits.getdata(plain.folder / "science/001.fits"))
    assert not (notes or (plain.folder / "masters").exists())


@pytest.mark.parametrize("cards", [True, False])
@pytest.mark.parametrize("count", [1, 2, 3, 20])
def test_frames_found_in_the_input(tmp_path, cards, count):
    camera = Camera(tmp_path, cards).night(count)
    [(planes, notes)] = camera.calibrated()
    assert_sky(planes, excess=1.03 if count == 20 else 1.15, masked=0.03 if count == 1 else 0.005)
    assert "dark" in notes and ("overscan" in notes) == cards and f"flat ({count} frame" in notes
    assert np.isnan(planes.image[50, 60]) and np.isnan(planes.image[~LIT]).all()
    assert np.nanmedian(np.abs(planes.variance * camera.flat("V") ** 2 - 1)) < 0.04


def test_options_override_headers_and_the_input(camera):
    camera.night()
    camera.take("zero", 3, IMAGETYP="object", **{"MJD-OBS": 60000.5})
    [(planes, notes)] = camera.calibrated(bias="zero", flat="*/*.fits")
    assert_sky(planes)
    assert "bias (3 frames)" in notes and "flat (5 frames)" in notes
    assert len(calibration_files(Reading(bias=str(camera.folder / "zero")))) == 3


def test_mixed_exposure_times_and_filters(camera):
    camera.night()
    camera.take("flat", 3, 5, 30000, "R")
    camera.take("science", 1, 150, 1000, "R")
    camera.take("science", 1, 20, SKY, "I")
    first, second, third = camera.calibrated()
    assert_sky(first[0])
    assert_sky(second[0], 1000)
    assert "scaled by 2.5" in second[1] and "flat not applied" in third[1]


def test_a_dark_is_not_scaled_without_a_bias(plain):
    plain.take("science", 1, 60, SKY)
    plain.take("science", 1, 30, SKY)
    plain.take("dark", 5, 60)
    plain.take("flat", 5, 2, 20000)
    same, other = plain.calibrated()
    assert_sky(same[0], excess=1.12)
    assert "dark not applied" in other[1] and "flat not applied" in other[1]
    with pytest.raises(InputError, match="cannot be scaled to its 30 s without a bias"):
        plain.calibrated(dark="dark")


@pytest.mark.parametrize("form", ["raw mean", "reduced", "trimmed", "trimmed with its level", "0 to 1"])
def test_masters_made_elsewhere(camera, form):
    camera.take("science", 1, 60, SKY)
    pedestal = np.where(X < 120, 1000.25, 1150.25)
    bias, dark, flat = camera.pattern, 120 * camera.current, camera.flat("V")
    if form in ("raw mean", "0 to 1"):
        bias, dark, flat = (pedestal + camera.pattern + signal for signal in (0, dark, 20000 * flat))
    if form == "trimmed with its level":
        bias = bias + pedestal
    for kind, pixels in {"bias": bias, "dark": dark, "flat": flat}.items():
        pixels = pixels[DATA_AREA] if "trimmed" in form else pixels / (65535 if form == "0 to 1" else 1)
        camera.save(kind, pixels.astype(np.float32), 120 * (kind == "dark"))
    assert_sky(camera.calibrated("science", bias="bias", dark="dark", flat="flat")[0][0], excess=1.03)


def test_a_dark_without_its_bias_does_not_lose_it_twice(plain):
    plain.take("science", 1, 60, SKY)
    plain.take("bias", 5)
    plain.save("dark", (120 * plain.current).astype(np.float32), 120)
    plain.save("flat", (30000 * plain.flat("V")).astype(np.float32))
    assert_sky(plain.calibrated()[0][0])


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_noisy_master_is_no_worse_than_none(plain, count):
    plain.pattern = 0
    plain.save("science", np.where(X < 120, 1000, 1150).astype(np.uint16))
    plain.take("bias", count)
    assert np.nanstd(plain.calibrated()[0][0].image) < 0.2 * READ_NOISE


def test_sky_flats_with_stars_gradients_and_failures(camera, caplog):
    camera.save("science", camera.pixels(0, 30000))
    camera.take("bias", 5)
    for index, light in enumerate([70000, 40000, 25000, 15000, 20]):
        spots = [(y + 9 * index, x + 5 * index) for y in (10, 60, 110) for x in (30, 90, 150, 190)]
        stars = sum(np.exp(-((Y - y) ** 2 + (X - x) ** 2) / 5) for y, x in spots)
        camera.take("flat", 1, 0, light * (1 + 0.4 * stars + (0, 1, -1, -1, 0)[index] * (X - 120) / 4000))
    [(planes, notes)] = camera.calibrated()
    assert "flat (3 frames)" in notes and "saturated" in caplog.text and "too faint" in caplog.text
    assert np.nanstd(planes.image) < 220 and np.nanmin(planes.image) > 28500


def test_a_colour_camera_is_not_taken_for_noise_or_dead_pixels(camera):
    camera.response *= np.array([[0.45, 1], [1, 0.8]])[Y % 2, X % 2]
    assert_sky(camera.night().calibrated()[0][0], excess=1.25)


def test_very_hot_and_flickering_pixels_are_masked(camera):
    camera.current[30, 30] = 100
    camera.take("science", 1, 60, SKY)
    for index in range(6):
        camera.current[90, 90] = 5 * (index % 2)
        camera.take("dark", 1, 60)
    image = camera.calibrated()[0][0].image
    assert np.isnan(image[30, 30]) and np.isnan(image[90, 90])


@pytest.mark.parametrize("cards", [True, False])
def test_calibrated_frames_are_left_alone(tmp_path, cards):
    camera = Camera(tmp_path, cards).night(3)
    sky = camera.random.normal(SKY, 20, SHAPE).astype(np.float32)
    done = [sky, sky + 5000, np.rint(sky), sky[DATA_AREA], np.rint(sky + 5000)]
    for pixels in done:
        camera.save("science", pixels, 60, CALSTAT="BDF" * (pixels is done[-1]))
    raw, *others = camera.calibrated()
    assert_sky(raw[0], excess=1.12)
    for pixels, (planes, notes) in zip(done, others, strict=True):
        assert np.array_equal(planes.image, pixels) and "flat not applied" in notes


def test_options_that_cannot_be_met(camera):
    camera.night(1)
    camera.save("small", np.ones((50, 60), np.float32))
    camera.take("bright", 1, 1, 90000)
    for options, message in [
        ({"bias": "small"}, "240 x 160 pixels.*--bias.*60 x 50"),
        ({"flat": "bright"}, "saturated"),
        ({"dark": "nowhere"}, "--dark .*no FITS file"),
        ({"dark": "[bf][il]a*/*.fits"}, "bias and flat frames, but no dark"),
    ]:
        with pytest.raises(InputError, match=message):
            camera.calibrated("science", **options)


def test_a_mosaic_has_one_normalisation(camera):
    for kind, light in [("science", SKY), *[("bias", 0)] * 3, ("flat", 10000), ("flat", 20000), ("flat", 15000)]:
        camera.take(kind, 1, 0, light)
        fits.append(camera.folder / kind / f"{camera.count:03d}.fits", camera.pixels(0, 1.5 * light))

    def with_two_chips(frames):
        for frame in frames:
            frame.chips = [replace(frame.chips[0], name="AB"[n], planes={"image": (frame.file, n)}) for n in (0, 1)]
        return frames

    results = calibrate(camera.folder / "*/*.fits", f"memory://{camera.folder.name}", with_two_chips)
    assert [np.nanmean(planes.image) for planes, *_ in results] == pytest.approx([1.25 * SKY] * 2, rel=0.01)


@needs_data
def test_lowell_agrees_with_the_observatory(tmp_path):
    folder = DATA / "lowell_5945"
    names = sorted(path.name for path in (folder / "raw/science").iterdir())
    for name, (planes, *_) in zip(names, calibrate(folder / "raw/*/*", tmp_path), strict=True):
        ours, theirs = planes.image[160:1060, 200:1200], fits.getdata(folder / "calibrated" / name)
        scale = np.nanmedian(ours) / np.median(theirs)
        assert scale == pytest.approx(1, abs=0.02)
        assert np.nanmedian(np.abs(ours / scale - theirs)) < 2.5  # The sky's noise is 18 to 24.
