"""Stack along one known path: exactly on it, and at the best offset from it."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from xstack.candidates import vet
from xstack.candidates.fit import Solution, TrackFit
from xstack.candidates.refine import Fitted, errors_of, fit_track, precision_of
from xstack.candidates.stamps import TrackPixels, read_tracks
from xstack.cube.stack import Stack
from xstack.evidence.nulls import traced_dtype
from xstack.known import chance
from xstack.known.crossing import KnownSpace
from xstack.known.peaks import peaks
from xstack.likelihood.window import NoiseModel
from xstack.motion.paths import no_bends, speed
from xstack.motion.space import Freedom
from xstack.stages import batches
from xstack.tasks import Runner
from xstack.workspace import Arrays

_PER_TASK = 8
_LEAST_RADIUS = 3.0  # arcsec: most numbered asteroids, and most WCSs, are better than this
_STRICTER = 1.5  # Clipping at the usual levels takes enough of the noise's tail to bias a faint flux.
_BRIGHT = 5.0  # From this S/N a source is kept out of the static sky.
_OWN = ("forced_flux", "forced_flux_err", "forced_snr", "radius", "chance", "threshold")


def measured_dtype(stack: Stack) -> np.dtype:
    """For a stack with no bends: a search's track, and its `offset` in px, with that `covariance`."""
    track = traced_dtype(stack)
    return np.dtype([*track.descr, *((name, "f8") for name in _OWN), ("offset", "f8", 2), ("covariance", "f8", (2, 2))])


@dataclass(frozen=True)
class Rules:
    radius: float | None  # arcsec
    chance: float  # that noise passes, for one object
    threshold: float | None  # or else this S/N
    voxels: float


@dataclass(frozen=True)
class _Task:
    orbits: tuple[int, ...]
    paths: NDArray = field(repr=False)


def _within(centre: NDArray, jacobian: NDArray, radius: float, state: NDArray) -> NDArray:
    """The nearest state that is no more than `radius` arcsec from the ephemeris."""
    arcsec = np.hypot(*jacobian @ (state - centre)[:2])
    return state if arcsec <= radius else centre + (state - centre) * radius / arcsec


def _forced(pixels: TrackPixels, state: NDArray, freedom: Freedom) -> Solution:
    flux, every = 0.0, np.ones(len(pixels.model.stack), bool)
    for _ in range(3):
        best = (fit := TrackFit(pixels, state, flux, freedom)).evaluate(state, every)
        a, b = best.curve
        best = fit.evaluate(state, ~(vet.outliers(a / _STRICTER, b) | fit.hits(best)))
        if best.snr < _BRIGHT or pixels.model.stack.differenced:
            break
        flux = best.flux
    return best


def _climb(model: NoiseModel, start: NDArray, freedom: Freedom, voxels: float) -> Fitted:
    (pixels,) = read_tracks(model, None, start[None], voxels)
    return fit_track(pixels, start, 0.0, np.ones(len(model.stack), bool), freedom)


def _vet(stack: Stack, fitted: Fitted, wider: float, threshold: float) -> vet.Flag:
    best, stamps, used, _ = fitted
    if (excess := best.snr / wider / threshold) < 1:
        return vet.Flag.BELOW_THRESHOLD
    a, b = whole = best.curve / wider**2
    flags = vet.vet_curve(a, b, ~used, stack.least_exposures)
    flags |= vet.vet_place(stack, best.state, whole * used, stamps, excess)
    flags |= vet.vet_visits(stack, best.state, best.products * used[:, None, None] / wider**2)
    return flags | vet.Flag.FEW_EXPOSURES if excess < 2 and vet.leans_on_flares(whole * used, excess) else flags


def _record(row: np.void, model: NoiseModel, fitted: Fitted, wider: float) -> None:
    (best, stamps, used, _), unit = fitted, model.flux_unit
    per_count, information = np.array([1 / unit, 1 / unit**2]) / wider**2, best.information[0, 0]
    row["state"], row["snr"], row["starry"] = best.state[:4], best.snr / wider, stamps.starry
    row["flux"], row["flux_err"] = best.flux * unit, wider * unit / np.sqrt(information)
    row["pairs"], row["used"] = best.curve * per_count[:, None], used & (best.curve[1] > 0)
    row["terms"] = *(best.curve @ row["used"] - information * np.array([best.flux, 1])) * per_count, 0
    cover = best.curve[1] * used / model.point_response**2
    row["n"], row["error"], row["covariance"] = np.count_nonzero(cover > 0.02 * cover.max()), np.nan, np.nan
    if row["snr"] > 3:
        precision = precision_of(best, used)[0] / wider**2
        row["error"][:2], row["covariance"] = errors_of(precision), np.linalg.pinv(precision)


def _measure(row: np.void, model: NoiseModel, path: NDArray, rules: Rules) -> None:
    """Leaves `n` at 0 if the path is over no pixel that has data."""
    space, jacobian = KnownSpace.of(path), path["jacobian"][0]
    model, (state,), scale = (
        model.along(space.bends),
        space.with_bends(path["line"]),
        abs(np.linalg.det(jacobian)) ** 0.5,
    )
    radius = max(_LEAST_RADIUS, model.stack.fwhm * scale) if rules.radius is None else rules.radius
    freedom = space.freedom(state)._replace(settle=partial(_within, state, jacobian, radius))
    (pixels,), wider = read_tracks(model, None, state[None], rules.voxels), model.widening(float(speed(state)))
    forced = _forced(pixels, state, freedom)
    if not (forced.curve[1] > 1e-3 * (model.point_response * freedom.brightness) ** 2).any():
        return
    offsets = np.pad(peaks(model, state, path["light"][0], radius / scale, rules.voxels), ((0, 0), (0, 3)))
    fits = [_climb(model, freedom.settle(state + offset), freedom, rules.voxels) for offset in offsets]
    fitted = max(fits, key=lambda fit: fit.best.snr)
    _record(row, model, fitted, wider)
    (own, *shared), slopes = forced.information[0], forced.information[1:, 1:]
    reach = radius / scale * abs(np.linalg.det((slopes - np.outer(shared, shared) / own) / own)) ** 0.25
    row["forced_flux"], row["forced_flux_err"] = np.array([forced.flux, wider / np.sqrt(own)]) * model.flux_unit
    row["forced_snr"], row["offset"], row["radius"] = forced.snr / wider, (fitted.best.state - state)[:2], radius
    row["chance"] = chance.chance(row["snr"], reach)
    row["threshold"] = rules.threshold or max(chance.threshold(rules.chance, reach), 1.0)
    row["flags"] = _vet(model.stack, fitted, wider, row["threshold"])


def _measure_task(context: tuple[NoiseModel, Rules], task: _Task) -> Arrays:
    model, rules = context
    rows = np.zeros(len(task.paths), measured_dtype(model.stack))
    for k, row in enumerate(rows):
        _measure(row, model, task.paths[k : k + 1], rules)
    return {"rows": rows}


def measure(model: NoiseModel, paths: NDArray, rules: Rules, runner: Runner) -> NDArray:
    """A row of `measured_dtype` for each path."""
    model = model.along(no_bends(len(model.stack)))
    parts = batches(model.stack, paths["xy"], -(-len(paths) // _PER_TASK))
    tasks = [_Task(tuple(paths["orbit"][part].tolist()), paths[part]) for part in parts]
    rows = np.zeros(len(paths), measured_dtype(model.stack))
    for part, result in zip(parts, runner.map("Known objects", _measure_task, (model, rules), tasks), strict=True):
        rows[part] = result["rows"]
    return rows
