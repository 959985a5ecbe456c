"""Refine tracks on the cube's own pixels, and vet them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xstack.candidates import vet
from xstack.candidates.centroids import REACH_FWHM, fit_centres
from xstack.candidates.fit import Solution, TrackFit
from xstack.candidates.follow import Night, kept_at, track_dtype
from xstack.candidates.peel import CLEAR, COVERED, crossing_dtype
from xstack.candidates.stamps import Stamps, TrackPixels, read_tracks
from xstack.candidates.surroundings import peak_and_arms
from xstack.likelihood.packed import Images
from xstack.likelihood.window import NoiseModel
from xstack.motion.paths import Course, speed, state_size
from xstack.motion.space import Freedom, Space

_MOST_RECUTS, _MOST_TEMPLATES, _MOST_CLIPS = 3, 6, 3
_DAZZLING, _BEND_SNR = 50, 60
_TAKEN_UP = 0.2  # of its information, under which the static sky has taken a bright source for a star
_SETTLED = 16.0  # The template is refitted while the mover's model changes by more than this chi-square.


class Fitted(NamedTuple):
    best: Solution
    stamps: Stamps
    used: NDArray  # exposures
    centred: bool  # on its stamps; if not, they must be cut again


class Levels(NamedTuple):
    """In S/N. A track under `threshold` is dropped, and one under `vetting` is vetted as if it only just passed."""

    threshold: float
    vetting: float


# With a track's pairs, these give its S/N: (A - sky_a) / sqrt(B - sky_b) - borrowed.
TERMS = np.dtype([(name, "f8") for name in ("sky_a", "sky_b", "borrowed")])


def refined_dtype(course: Course) -> np.dtype:
    """`snr` and `curve` omit the exposures whose pairs are in `left_out`. `raw_snr` omits only those under a
    stronger mover. `error` is that of `state`, and `followed` the S/N before refinement. `precision`
    and `pull` are the likelihood's curvature and slope in the free values.
    """
    exposures, free = len(course.hours), min(state_size(course), 6)
    more = [("raw_snr", "f8"), ("flux", "f8"), ("flux_err", "f8"), ("error", "f8", 4), ("n", "i8"), ("flags", "i8")]
    shape = [("precision", "f8", (free, free)), ("pull", "f8", (free,))]
    each = [("crossing", crossing_dtype(exposures)), ("left_out", "f4", (2, exposures)), ("starry", "?", (exposures,))]
    return np.dtype([*track_dtype(course).descr, *more, *shape, *each, ("terms", TERMS), ("followed", "f8")])


def fit_track(pixels: TrackPixels, state: NDArray, flux: float, free: NDArray, freedom: Freedom) -> Fitted:
    """Fit the `free` exposures, less outliers."""
    model, geometry = pixels.model, pixels.geometry
    for _ in range(_MOST_TEMPLATES):
        fit = TrackFit(pixels, state, flux, freedom)
        best, used = fit.evaluate(state, free), free
        for attempt in range(_MOST_CLIPS + 1):
            wanted = used & ~vet.outliers(*(best.curve * used)) & ~fit.hits(best)
            if (wanted != used).any():
                best, used = fit.evaluate(best.state, wanted), wanted
            elif attempt:
                break
            if attempt < _MOST_CLIPS:
                best = fit.maximise(best, used)
        change = np.array([best.flux - flux, *(best.flux * (best.state - state)[: len(freedom.centre)])])
        state, flux = best.state, max(best.flux, 0.0)
        small = change @ best.information @ change < max(_SETTLED, (0.003 * best.snr) ** 2)
        if small or best.snr < 3 or model.stack.differenced:
            break
    return Fitted(best, fit.stamps, used, fit.within_stamps(state, geometry.slack, best.curve[1] > 0))


def precision_of(best: Solution, used: NDArray, least_scatter: float = 1.0) -> tuple[NDArray, NDArray]:
    """The curvature and slope of the log likelihood in the free values, lowered if the positions scatter."""
    products = best.products[used & (best.products[:, 1, 1] * best.products[:, 2, 2] > 0)]
    own_flux = products[:, 0, 3] / np.maximum(products[:, 0, 0], 1e-30)
    pull = products[:, 1:, 3] - own_flux[:, None] * products[:, 1:, 0]
    scatter = (pull**2).sum() / np.einsum("ijj->", products[:, 1:, 1:3]) - 2 / np.sqrt(max(len(products), 1))
    # Fitting four coordinates adds 4 to the squared S/N, and a weak peak is less round than its curvature says.
    kept = (1 - 8 / best.snr**2) / max(scatter, least_scatter)
    (own, *shared), rest = best.information[0], best.information[1:, 1:]
    return (rest - np.outer(shared, shared) / own) * best.flux**2 * kept, best.pull[1:] * best.flux * kept


def errors_of(precision: NDArray) -> NDArray:
    """Of (x, y, vx, vy)."""
    size = 1 / np.sqrt(np.abs(np.diag(precision)) + 1e-60)
    return (np.sqrt(np.abs(np.diag(np.linalg.pinv(precision * size * size[:, None], hermitian=True)))) * size)[:4]


def _vet(images: Images, night: Night, fitted: Fitted, shadow: NDArray, levels: Levels) -> vet.Flag:
    (best, stamps, used, _), model = fitted, images.model
    threshold = levels.threshold if best.snr < levels.threshold else min(levels.vetting, best.snr)
    curve = best.curve * used
    a, b = best.curve * (shadow != COVERED)
    flags = vet.vet_curve(a, b, ~used, model.stack.least_exposures)
    # Where starlight has taken much of the information, the errors are a guess, and only clean sky is proof.
    # Where it has taken nearly all, as beside a saturated star, even a high S/N in a few clean exposures is none.
    blank = kept_at(night, float(speed(best.state))) * (model.point_response**2)[curve[1] > 0].sum()
    clean_a, clean_b = curve @ ~(stamps.starry | stamps.clipped)
    buried = best.information[0, 0] < (0.6 if clean_a <= 1.5 * threshold * np.sqrt(clean_b) else 0.1) * blank
    flags |= vet.vet_place(model.stack, best.state, curve, stamps, min(best.snr / threshold, 1.9 if buried else np.inf))
    flags |= vet.vet_visits(model.stack, best.state, best.products * used[:, None, None]) if best.snr > 0 else 0
    if best.snr > _DAZZLING * threshold:
        return flags  # Its own wings and its trough in the template are all that surround it.
    if best.snr < threshold or (best.snr < 2 * threshold and vet.leans_on_flares(curve, best.snr / threshold)):
        return flags | vet.Flag.FEW_EXPOSURES
    clip = max(4.0, 1.5 * best.flux * float(np.sqrt(curve[1].max())))
    clear = used & (shadow == CLEAR)
    peak, arms = peak_and_arms(images, night, best.state, clear if 3 * clear.sum() > used.sum() else used, clip)
    return flags | vet.vet_shape(min(best.snr, 1.1 * peak), arms, threshold)


def _recentre(model: NoiseModel, space: Space, row: np.void, voxels: float) -> None:
    for _ in range(2):
        [pixels], freedom = (
            read_tracks(model, None, row["state"][None], voxels, REACH_FWHM),
            space.freedom(row["state"]),
        )
        if found := fit_centres(pixels, row["state"].copy(), freedom):
            row["state"], row["precision"], row["pull"] = found
            row["error"] = errors_of(row["precision"] + freedom.prior)


def refine(
    images: Images, night: Night, space: Space, tracks: NDArray, crossings: NDArray, levels: Levels, voxels: float
) -> NDArray:
    """Refine followed `tracks`, allowing for the stronger ones that cross them."""
    model = images.model
    out = np.zeros(len(tracks), refined_dtype(night))
    out["state"], out["radius"], out["crossing"] = space.settled(tracks["state"]), tracks["radius"], crossings
    out["followed"] = tracks["followed" if tracks.dtype == out.dtype else "snr"]
    a, row_information = tracks["curve"].sum(axis=2).T
    out["flux"] = np.maximum(a, 0) / (row_information + 1e-30) * model.flux_unit
    waiting = np.argsort(speed(tracks["state"]), kind="stable")  # Like speeds share a stamp size.
    for _ in range(_MOST_RECUTS):
        moved = []
        for k, pixels in zip(waiting, read_tracks(model, images.trust, out["state"][waiting], voxels), strict=True):
            row, free = out[k], crossings["shadow"][k] != COVERED
            freedom = space.freedom(state := row["state"].copy())
            # However bright it is, registration and refraction limit how well a path's bend is known.
            easing = 1 + (row["flux"] / model.flux_unit) ** 2 * row_information[k] / _BEND_SNR**2 * bool(
                night.bends.size
            )
            best, stamps, used, centred = fit_track(
                pixels, state, row["flux"] / model.flux_unit, free, freedom._replace(prior=freedom.prior * easing)
            )
            wider, borrowed = model.widening(float(speed(best.state))), crossings["borrowed"][k]
            sky = best.curve @ used - best.information[0, 0] * np.array([best.flux, 1])
            row["terms"], row["starry"] = (*sky / wider**2, borrowed / wider), stamps.starry
            best = replace(best, snr=best.snr - borrowed)
            best = replace(best, flux=best.snr / np.sqrt(best.information[0, 0]))
            noisier = {name: getattr(best, name) / wider**2 for name in ("information", "pull", "products")}
            best = replace(best, snr=best.snr / wider, **noisier)
            (a, b), curve = best.curve * free, best.curve * used
            row["state"], row["snr"], row["curve"], row["error"] = best.state, best.snr, curve, np.nan
            if best.snr > 3:
                row["precision"], row["pull"] = precision_of(best, used, easing)
                row["error"] = errors_of(row["precision"] + freedom.prior)
            row["left_out"] = best.curve - curve
            row["raw_snr"] = a.sum() / np.sqrt(b.sum()) if (used != free).any() else best.snr
            row["flux"], row["flux_err"] = np.array([best.flux, best.information[0, 0] ** -0.5]) * model.flux_unit
            row["n"] = np.count_nonzero(
                curve[1] > 0.02 * (curve[1] / model.point_response**2).max() * model.point_response**2
            )
            if max(best.snr, row["raw_snr"]) >= levels.threshold:  # Any other is dropped.
                row["flags"] = _vet(images, night, Fitted(best, stamps, used, centred), crossings["shadow"][k], levels)
            if not centred and best.snr > levels.threshold - 2:
                moved.append(k)
        waiting = np.array(moved, int)
    blank = ((out["curve"][:, 1] > 0) @ model.point_response**2) / model.flux_unit**2
    for k in np.flatnonzero(
        (out["snr"] > _BEND_SNR) & (out["flux_err"] ** -2 < _TAKEN_UP * blank) & bool(night.bends.size)
    ):
        _recentre(model, space, out[k], voxels)
    return out
