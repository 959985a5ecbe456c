"""The fits, against fakes whose fates are drawn from known curves."""

import astropy.units as u
import numpy as np
import pytest
from astropy.table import QTable

from xstack.candidates.table import as_ecsv
from xstack.injection.curves import COLUMNS, fit_curves

pytestmark = pytest.mark.filterwarnings("error")


def logistic(plateau=0.9, m50=24.0, width=0.15):
    return lambda m: plateau / (1 + np.exp((m - m50) / width))


def square(m):
    return np.where(m < 21, 0.95, (0.95 - 0.025 * (m - 21) ** 2) / (1 + np.exp((m - 24.2) / 0.12)))


def double(m):
    return 0.9 / 4 * (1 - np.tanh((m - 24.2) / 0.2)) * (1 - np.tanh((m - 24.2) / 0.8))


def simulate(curve, n=2000, seed=0, mags=(22, 25), zero_point=30.0, edges=(1.0, 5.0), slowing=0.0):
    """Fakes recovered with chance `curve(mag + slowing * rate)`, and measured with S/N 7 at magnitude 24."""
    rng = np.random.default_rng(seed)
    mag, rate, angle = rng.uniform(*mags, n), rng.uniform(edges[0], edges[-1], n), rng.uniform(0, 360, n)
    flux, recovered = 10 ** (0.4 * (30 - mag)), rng.random(n) < curve(mag + slowing * rate)
    noise, (x, y) = 10**2.4 / 7, rng.uniform(0, 1000, (2, n))
    errors = np.where(recovered, rng.normal(size=(3, n)), np.nan)
    stages = np.where(mag > 23.7, "threshold", rng.choice(["masked", "merged", "static"], n))
    columns = {"x": x * u.pix, "y": y * u.pix, "rate": rate * u.arcsec / u.hour, "angle": angle * u.deg, "flux": flux}
    columns |= {"vx": rate * np.cos(np.radians(angle)), "vy": rate * np.sin(np.radians(angle))}
    columns |= {"ideal_snr": flux / noise, "recovered": recovered, "lost_at": np.where(recovered, "", stages)}
    columns |= {"found_flux": flux + noise * errors[0], "counted": np.ones(n, bool)}
    columns |= {"found_x": x + errors[1] * noise / flux, "found_y": y + errors[2] * noise / flux}
    meta = {"axis": "flux" if zero_point is None else "mag", "threshold": 7.0, "zero_point": zero_point}
    return QTable(columns, meta=meta | {"rate_unit": "arcsec/h", "rate_edges": list(edges), "notes": []})


def overall(fakes, form="logistic"):
    curves = fit_curves(fakes)
    return curves[curves["all_rates"] & (curves["form"] == form)][0]


def truth(curve):
    m = np.linspace(26, 15, 100_001)
    plateau = curve(m)[-1]
    m50, faint, bright, limit = np.interp([*plateau * np.array([0.5, 0.26894, 0.73106]), 0.5], curve(m), m)
    return {"plateau": plateau, "m50": m50, "limit": limit, "width": (faint - bright) / 2}


@pytest.mark.parametrize(
    ("form", "curve"), [("logistic", logistic()), ("logistic", logistic(1)), ("square", square), ("double", double)]
)
def test_fits_are_unbiased_and_errors_match_the_scatter(form, curve):
    fits = [overall(simulate(curve, seed=seed, mags=(21, 25)), form) for seed in range(50)]
    for name, value in truth(curve).items():
        values, errors = (np.array([fit[column] for fit in fits]) for column in (name, f"{name}_err"))
        if name != "plateau" or value < 0.999:
            assert abs(values.mean() - value) < 0.5 * values.std(), name
            assert values.std() == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.3), name


def test_a_plateau_at_its_bound_has_the_error_of_no_losses_in_so_many():
    fakes = simulate(logistic(1, width=0.05), mags=(20, 25))
    fit = overall(fakes)
    assert fit["plateau"] == 1
    assert fit["plateau_err"] == pytest.approx(0.5 / fakes["recovered"].sum(), rel=0.15)


def test_each_rate_range_has_its_own_fit_to_the_fakes_that_count():
    fakes = simulate(logistic(), 12_000, edges=(0, 1, 2, 3), slowing=0.2)
    fakes["counted"][::2] = fakes["recovered"][::2] = False
    curves = QTable.read(as_ecsv(fit_curves(fakes)).decode(), format="ascii.ecsv")
    fits = curves[curves["form"] == "logistic"]
    assert curves.colnames == list(COLUMNS)
    assert list(fits["rate_high"].to_value("arcsec/h")) == [1, 2, 3, 3]
    assert fits["n"][:3].sum() == fits["n"][3] == 6000
    np.testing.assert_allclose(fits["m50"], [23.9, 23.7, 23.5, 23.7], atol=0.06)


def test_with_no_zero_point_the_same_fit_is_given_in_flux():
    known, unknown = overall(simulate(logistic())), overall(simulate(logistic(), zero_point=None))
    assert np.isnan([unknown[name] for name in ("m50", "m50_err", "limit", "m0")]).all()
    assert unknown["flux50"] == pytest.approx(10 ** (0.4 * (30 - known["m50"])), rel=1e-4)
    assert unknown["flux50_err"] / unknown["flux50"] == pytest.approx(0.921 * known["m50_err"], rel=1e-2)


@pytest.mark.parametrize("zero_point", [None, 26.0])
def test_square_is_refused_where_its_pivot_makes_no_sense(zero_point):
    fit = overall(simulate(logistic(), zero_point=zero_point), "square")
    assert np.isnan(fit["aic"]) and "21" in fit["note"]


def test_a_low_plateau_has_a_midpoint_but_no_limit():
    fit = overall(simulate(logistic(0.4)))
    assert fit["m50"] == pytest.approx(24, abs=0.15) and np.isnan(fit["limit"])


UNFIT = {
    "one fake": {"curve": np.ones_like, "n": 1, "edges": (2.0, 2.0)},
    "all recovered": {"curve": np.ones_like},
    "all lost": {"curve": np.zeros_like},
    "one brightness": {"curve": logistic(), "mags": (24, 24)},
    "too bright": {"curve": logistic(), "mags": (22, 23.7)},
    "too faint": {"curve": logistic(), "mags": (24.1, 25)},
    "flat": {"curve": lambda m: 0.6},
    "rising": {"curve": logistic(width=-0.3)},
    "a step": {"curve": lambda m: m < 24},
}


@pytest.mark.parametrize("case", UNFIT)
def test_fakes_that_cannot_be_fitted_get_a_reason_and_no_numbers(case):
    curves = fit_curves(simulate(**UNFIT[case]))
    assert all(curves["note"])
    assert all(np.isnan(curves[name]).all() for name in ("plateau", "m50", "flux50", "width", "aic"))
