"""Completeness against brightness, fitted to each fake's fate by maximum likelihood."""

import astropy.units as u
import numpy as np
from astropy.table import QTable
from numpy.typing import NDArray
from scipy.special import expit

from xstack.candidates.table import described

FORMS = ("logistic", "square", "double")
PIVOT = 21.0
_FITTED = {
    "plateau": "completeness of the brightest sources; OSSOS's A",
    "m50": "magnitude at which the curve is half its plateau; NaN with no zero point",
    "flux50": "the same point in counts",
    "limit": "magnitude at which the curve is 0.5; NaN with no zero point, or if that is outside the fakes' range",
    "width": "half the magnitudes between 73.1% and 26.9% of the plateau, which is the logistic's w",
    "m0": "the form's own midpoint, OSSOS's M; NaN with no zero point",
    "w1": "the form's own width; the narrower one for double",
    "w2": "the wider width of double",
    "c": "the curvature of square",
}
COLUMNS = {
    "rate_low": (None, "slowest rate of the range"),
    "rate_high": (None, "fastest rate of the range"),
    "all_rates": (None, "true for the fits to all the ranges together"),
    "form": (None, "logistic, or OSSOS's square or double"),
    "n": (None, "fakes fitted"),
    **{
        column: (None, text)
        for name, meaning in _FITTED.items()
        for column, text in ((name, meaning), (f"{name}_err", f"1-sigma error of {name}"))
    },
    "aic": (None, "deviance plus twice the number of parameters; lowest is best within a range"),
    "note": (None, "why there is no fit; empty if there is one"),
}
ORBIT_COLUMNS = {
    "distance_low": (u.au, "least distance of the range"),
    "distance_high": (u.au, "greatest distance of the range"),
}
_FEWEST = 5
_LEAST_GAIN = 7.0  # In log likelihood over a constant share, which passes it once in about a thousand.


class _NoFit(Exception):
    """The message is the row's note."""


def fitted_by(meta: dict) -> str:
    """What the ranges are of: rate, or for orbits distance."""
    return str(meta.get("fitted_by", "rate"))


def counted(fakes: QTable) -> dict[str, NDArray]:
    """The fakes that count, as bare arrays, with `m` (instrumental if there is no zero point) and `range`."""
    keep = np.asarray(fakes["counted"]) & (np.asarray(fakes["flux"]) > 0)
    rows = {name: np.asarray(fakes[name])[keep] for name in fakes.colnames}
    rows["m"] = (fakes.meta["zero_point"] or 0) - 2.5 * np.log10(rows["flux"], dtype=float)
    by = fitted_by(fakes.meta)
    rows["range"] = np.searchsorted(fakes.meta[f"{by}_edges"][1:-1], rows[by], side="right")
    return rows


def groups(values: NDArray, most: int, size: int = 10) -> list[NDArray]:
    """Indices of at most `most` rising groups of about equal count, `size` or more. Ties stay together."""
    order, count = np.argsort(values), min(most, max(1, len(values) // size))
    cuts = np.searchsorted(values[order], values[order[np.arange(1, count) * len(values) // count]])
    return [group for group in np.split(order, cuts) if len(group)]


def _curve(form: str, theta: NDArray, m: NDArray) -> tuple[NDArray, NDArray]:
    """The curve, and its gradient in `theta`: plateau, m0, log w1, and then c or log w2."""

    def fall(log_width: float) -> tuple[NDArray, NDArray]:
        steepness = (2 if form == "double" else 1) * np.exp(-log_width)
        share = expit((theta[1] - m) * steepness)
        return share, (1 - share) * steepness

    share, slope = fall(theta[2])
    if form == "double":
        other, other_slope = fall(theta[3])
        p = theta[0] * share * other
        beyond = p * (m - theta[1])
        return p, np.array([share * other, p * (slope + other_slope), beyond * slope, beyond * other_slope])
    if form == "logistic":
        p = theta[0] * share
        return p, np.array([share, p * slope, p * slope * (m - theta[1])])
    square = np.maximum(m - PIVOT, 0) ** 2
    top = theta[0] - theta[3] * square
    share, slope = np.where(m < PIVOT, 1, share * (top > 0)), slope * (m >= PIVOT)
    p = top * share
    return p, np.array([share, p * slope, p * slope * (m - theta[1]), -square * share])


def _likelihood(form: str, theta: NDArray, m: NDArray, found: NDArray) -> tuple[float, NDArray]:
    """The log likelihood, and each fake's part in its gradient."""
    p, gradient = _curve(form, theta, m)
    chance = np.maximum(np.where(found, p, 1 - p), 1e-12)
    return np.log(chance).sum(), gradient * (np.where(found, 1, -1) / chance)


def _maximise(form: str, theta: NDArray, m: NDArray, found: NDArray) -> tuple[NDArray, float, NDArray]:
    """Climb by damped scoring steps within bounds. Returns the parameters, log likelihood and covariance."""
    widths = np.log(np.ptp(m) * np.array([1e-4, 1]))
    last = widths if form == "double" else (0, np.inf)
    low, high = np.array([(1e-3, 1), (m.min() - 5, m.max() + 5), widths, last][: len(theta)]).T
    (best, scores), damping = _likelihood(form, theta, m, found), 1e-2
    for _ in range(200):
        gradient, information = scores.sum(axis=1), scores @ scores.T
        free = np.where(gradient > 0, theta < high, theta > low)
        scale = np.diag(information.diagonal() + 1e-9)
        step = np.linalg.solve(information * np.outer(free, free) + damping * scale, gradient * free)
        if step @ gradient < 1e-5:
            break
        value, trial_scores = _likelihood(form, trial := np.clip(theta + step, low, high), m, found)
        damping = max(damping / 3, 1e-6) if value - best > step @ gradient / 8 else damping * 5
        if value > best:
            theta, best, scores = trial, value, trial_scores
    else:
        raise _NoFit("the fit did not converge")
    # The observed information: the expected one is infinite at a plateau of 1, and would give that no error.
    nudged = (_likelihood(form, theta - nudge, m, found)[1].sum(axis=1) for nudge in 1e-7 * np.eye(len(theta)))
    information = (np.array(list(nudged)) - gradient) / 1e-7
    # Against a bound the likelihood falls linearly. This curvature costs the same 1/2 at the same distance.
    information = (information + information.T) / 2 + np.diag((2 * gradient * ~free) ** 2)
    width = theta[2:] if form == "double" else theta[2:3]
    if (width <= widths[0]).any() or (width >= widths[1]).any() or np.linalg.eigvalsh(information)[0] < 1e-3:
        raise _NoFit("the fakes do not constrain this form")
    return theta, best, np.linalg.inv(information)


def _derived(form: str, theta: NDArray, zero_point: float | None) -> NDArray:
    """The values that `_FITTED` lists."""
    w1, w2 = np.sort(np.exp(theta[2:])) if form == "double" else (np.exp(theta[2]), np.nan)
    m = theta[1] - w1 * np.sinh(np.linspace(-9, 9, 901))
    levels = [*theta[0] * expit([0, -1, 1]), 0.5]
    m50, faint, bright, limit = np.interp(levels, _curve(form, theta, m)[0], m, right=np.nan)
    flux50, c = 10 ** (0.4 * ((zero_point or 0) - m50)), theta[3] if form == "square" else np.nan
    return np.array([theta[0], m50, flux50, limit, (faint - bright) / 2, theta[1], w1, w2, c])


def _start(m: NDArray, found: NDArray) -> NDArray:
    """A first logistic, from the one step down that best splits the fakes."""
    if min(found.sum(), (~found).sum()) < _FEWEST:
        raise _NoFit(f"{found.sum()} recovered and {(~found).sum()} lost: a fit needs {_FEWEST} of each")
    if np.ptp(m) < 1e-3:
        raise _NoFit("the fakes all have one brightness")
    if m[found].max() <= m[~found].min():
        raise _NoFit("no lost fake is brighter than a recovered one, so the width is unknown")
    order = np.argsort(m)
    split = np.argmax(np.cumsum(found[order] - found.mean()))
    return np.array([np.clip(found[order[: split + 1]].mean(), 0.1, 0.95), m[order[split]], np.log(m.std() / 4)])


def _check(row: dict, m: NDArray) -> None:
    """The tail alone fits well as a low plateau, and a few fakes as a sharp edge. Both have small, wrong errors."""
    if not row["m50"] + row["m50_err"] < m.max():
        raise _NoFit("the fakes do not reach the 50% point")
    reach = 1.5 * row["width"] if row["plateau"] > 0.7 else max(4 * row["width"], 1)
    if not row["m50"] - reach > m.min():
        raise _NoFit("the fakes do not reach the plateau")
    if (abs(m - row["m50"]) < 2 * row["width"]).sum() < _FEWEST:
        raise _NoFit("too few fakes lie near the 50% point")


def _fit(form: str, start: NDArray, m: NDArray, found: NDArray, zero_point: float | None) -> tuple[NDArray, dict]:
    """One form's parameters and columns. `start` is a logistic."""
    plateau, m0, log_width = start[:3]
    if form == "square":
        if zero_point is None or m0 - 5 * np.exp(log_width) < PIVOT:
            raise _NoFit("square needs a zero point, and a fall that begins beyond magnitude 21")
        start = np.append(start, 0)
    elif form == "double":
        start = np.array([min(plateau, 0.99), m0 + np.exp(log_width), log_width + 0.5, log_width + 1.2])
    theta, best, covariance = _maximise(form, start, m, found)
    if best - np.log(np.where(found, found.mean(), 1 - found.mean())).sum() < _LEAST_GAIN:
        raise _NoFit("completeness does not clearly fall with brightness")
    values = _derived(form, theta, zero_point)
    slopes = np.array([values - _derived(form, theta - nudge, zero_point) for nudge in 1e-6 * np.eye(len(theta))])
    errors = np.sqrt(np.einsum("ai,ab,bi->i", slopes, covariance, slopes)) / 1e-6
    row = {"aic": 2 * (len(theta) - best), "note": ""}
    row |= dict(zip(_FITTED, values, strict=True)) | {f"{n}_err": e for n, e in zip(_FITTED, errors, strict=True)}
    _check(row, m)
    unknown = ["m50", "limit", "m0"] if zero_point is None else [] if m.min() <= row["limit"] <= m.max() else ["limit"]
    return theta, {name: value for name, value in row.items() if name.removesuffix("_err") not in unknown}


def _fit_forms(m: NDArray, found: NDArray, zero_point: float | None) -> list[dict]:
    try:
        logistic, first = _fit("logistic", _start(m, found), m, found, zero_point)
    except _NoFit as reason:
        return [{"note": str(reason)}] * len(FORMS)
    rows = [first]
    for form in FORMS[1:]:
        try:
            rows.append(_fit(form, logistic, m, found, zero_point)[1])
        except _NoFit as reason:
            rows.append({"note": str(reason)})
    return rows


def fit_curves(fakes: QTable) -> QTable:
    """A row for each form in each range, lowest first, and then in all ranges together."""
    by = fitted_by(fakes.meta)
    fake, edges, rows = counted(fakes), fakes.meta[f"{by}_edges"], []
    parts = [(edges[i], edges[i + 1], False, fake["range"] == i) for i in range(len(edges) - 1)]
    for low, high, everything, chosen in [*parts, (edges[0], edges[-1], True, fake["range"] >= 0)]:
        # A range of distance has the rates of its fakes.
        slowest, fastest = np.quantile(fake["rate"][chosen], (0, 1)) if chosen.any() else (np.nan, np.nan)
        shared = {"rate_low": slowest, "rate_high": fastest}
        shared |= {f"{by}_low": low, f"{by}_high": high, "all_rates": everything, "n": chosen.sum()}
        fits = _fit_forms(fake["m"][chosen], fake["recovered"][chosen], fakes.meta["zero_point"])
        rows += [shared | fit | {"form": form} for form, fit in zip(FORMS, fits, strict=True)]
    rates = {name: (u.Unit(fakes.meta["rate_unit"]), COLUMNS[name][1]) for name in ("rate_low", "rate_high")}
    columns = (ORBIT_COLUMNS if by == "distance" else {}) | COLUMNS | rates
    return described({name: [row.get(name, np.nan) for row in rows] for name in columns}, columns)
