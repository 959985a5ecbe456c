"""The export, read back by the rules of the Fortran simulator."""

import astropy.units as u
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from matplotlib.path import Path

from tests.helpers import DATA, needs_data
from tests.injection.test_curves import double, logistic, simulate, square
from xstack.errors import InputError
from xstack.injection.curves import fit_curves
from xstack.injection.ossos import eff_texts, pointing_text

pytestmark = pytest.mark.filterwarnings("error")


def read_eff(text):
    eff = {"ranges": []}
    for line in text.splitlines():
        if "=" in line and not line.startswith("#"):
            key, words = (part.strip() for part in line[:256].split("="))
            values = words if key in ("filter", "function") else [float(word) for word in words.split()]
            if key == "rates":
                eff["ranges"].append({"rates": values, "param": []})
            elif key.endswith("_param"):
                assert key == eff["ranges"][-1]["function"] + "_param"
                eff["ranges"][-1]["param"] += values
            else:
                (eff["ranges"][-1] if key in ("function", "mag_lim") else eff)[key] = values
    assert {"rate_cut", "track_frac", "filter"} <= set(eff) and 1 <= len(eff["ranges"]) <= 10
    return eff


def eta(eff, m, rate):
    part = next((part for part in eff["ranges"] if part["rates"][0] <= rate <= part["rates"][1]), None)
    if part is None:
        return 0 * m
    p = part["param"]
    if part["function"] == "lookup":
        assert len(p) <= 60 and max(p[1::2]) > 0
        return np.interp(m, p[::2], p[1::2], right=0)
    if part["function"] == "square":
        return np.where(m < 21, p[0], (p[0] - p[1] * (m - 21) ** 2) / (1 + np.exp((m - p[2]) / p[3])))
    return p[0] * np.prod([(1 - np.tanh((m - p[1]) / width)) / 2 for width in p[2:]], axis=0)


def pointings_that_hold(text, ra, dec):
    lines, count = (line[:100].split() for line in text.splitlines() if not line.startswith("#")), 0
    for kind, n, ra0, dec0, jd, fill, code, name in lines:
        assert (kind, float(jd), float(fill), code, name) == ("poly", 2460000.75, 1, "500", "a.eff") and int(n) <= 40
        dx, dy = np.array([next(lines) for _ in range(int(n))], float).T
        outline = np.column_stack([float(ra0) + dx / np.cos(np.radians(float(dec0) + dy)), float(dec0) + dy])
        count += Path(outline).contains_points(np.column_stack([ra, dec]))
    return count


def export(fakes, **options):
    texts = eff_texts(fakes, fit_curves(fakes), **{"rate_arcsec_h_per_unit": 1, "angle": None} | options)
    return [read_eff(text) for text in texts.values()]


@needs_data
def test_the_reader_gives_a_published_block_its_40_percent_limit():
    eff = read_eff((DATA / "ossos" / "OSSOS" / "2013AE.eff").read_text())
    assert eta(eff, eff["ranges"][0]["mag_lim"][0], 3) == pytest.approx(0.4, abs=0.05)


@pytest.mark.parametrize(("name", "curve"), [("single", logistic()), ("square", square), ("double", double)])
def test_the_curve_comes_back_in_its_own_form(name, curve):
    (eff,), m = export(simulate(curve, 30_000, mags=(21, 25))), np.linspace(19, 26, 100)
    assert eff["ranges"][0]["function"] == name
    np.testing.assert_allclose(eta(eff, m, 3), curve(m), atol=0.02)


@pytest.mark.parametrize("ranges", [2, 12])
def test_rates_are_in_arcseconds_and_fit_the_simulators_arrays(ranges):
    fakes = simulate(logistic(), 20_000, edges=np.linspace(0, 4, ranges + 1), slowing=0.1)
    fakes.meta["notes"] = ["Two lines:\nfilter= g"]
    (eff,) = export(fakes, rate_arcsec_h_per_unit=0.5, band="V")
    assert (eff["rate_cut"][:2], eff["filter"]) == ([0, 2], "V")
    limits = [part["mag_lim"][0] for part in eff["ranges"]]
    assert limits == pytest.approx([23.9, 23.7] if ranges == 2 else [23.8], abs=0.03)


def test_a_range_with_no_fit_is_a_table_and_one_with_no_recoveries_is_left_out():
    fakes = simulate(lambda m: 0.8, 20_000, edges=(1, 3, 5))
    fakes["recovered"] &= np.asarray(fakes["rate"]) < 3
    (eff,) = export(fakes)
    assert [part["function"] for part in eff["ranges"]] == ["lookup"]
    np.testing.assert_allclose(eta(eff, np.array([20, 23, 24.5, 26]), 2), [0.8, 0.8, 0.8, 0], atol=0.07)


def test_magnitude_errors_are_those_of_the_fakes():
    fakes = simulate(logistic(), 20_000)
    fakes["found_flux"] *= 10 ** (0.4 * 0.2 * np.maximum(30 - 2.5 * np.log10(fakes["flux"]) - 23.3, 0))
    first, last, end, _, knee, slope = export(fakes)[0]["mag_error"]
    assert first * (last / first) ** (2 / (end - 21)) == pytest.approx(1.086 / 7 * 10**-0.4, rel=0.1)
    assert (knee, slope) == pytest.approx((23.3, -0.2), abs=0.1)


@pytest.mark.parametrize("angle", [None, (0, 360), (240, 300), (350, 20), (60, 120), (-30, 90), (100, 80)])
def test_each_searched_direction_passes_one_cut_and_no_other_does(angle):
    bearing = np.arange(0.5, 360)
    theirs = np.degrees(np.arctan2(np.cos(np.radians(bearing)), -np.sin(np.radians(bearing))))
    cuts = [eff["rate_cut"] for eff in export(simulate(logistic()), angle=angle)]
    low, high = angle or (0, 360)
    searched = (bearing - low) % 360 < ((high - low) % 360 or 360)
    assert (sum(abs(centre - theirs) <= half for _, _, centre, half in cuts) == searched).all()


@pytest.mark.parametrize("centre", [(150, -0.2), (0.1, 10), (359.9, -40), (180, 0), (20, 87)])
def test_the_footprint_holds_the_field_once(centre):
    frame = SkyCoord(*centre, unit="deg").skyoffset_frame(rotation=25 * u.deg)
    corners = SkyCoord([-1, 1, 1, -1], [-0.5, -0.5, 0.5, 0.5], unit="deg", frame=frame).icrs
    x, y = np.random.default_rng(0).uniform(-1.2, 1.2, (2, 20_000))
    points, outside = SkyCoord(x, y, unit="deg", frame=frame).icrs, np.maximum(abs(x) - 1, abs(y) - 0.5)
    text = pointing_text(corners.ra.deg, corners.dec.deg, 60000.25, 1, ["a.eff"])
    assert (pointings_that_hold(text, points.ra.deg, points.dec.deg) == (outside < 0))[abs(outside) > 0.005].all()


def test_what_the_format_cannot_hold_is_refused():
    for message, fakes, options in [
        ("--zero-point", simulate(logistic(), zero_point=None), {}),
        ("no band", simulate(logistic()), {"band": "VR"}),
        ("No fake was recovered", simulate(np.zeros_like), {}),
        ("one rate", simulate(logistic(), edges=(2, 2)), {}),
    ]:
        with pytest.raises(InputError, match=message):
            export(fakes, **options)
    with pytest.raises(InputError, match="pole"):
        pointing_text([0, 90, 180, 270], [89] * 4, 60000, 1, ["a.eff"])
