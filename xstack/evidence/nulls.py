"""A search and its null searches, which go through the same stages with the same cuts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from xstack.candidates.refine import TERMS, refined_dtype
from xstack.candidates.vet import Flag
from xstack.cube.astrometry import Sky, grid_points
from xstack.engine.plan import Plan, volume_of
from xstack.evidence import views
from xstack.evidence.classes import class_rates
from xstack.jobs import Job
from xstack.likelihood.calibrate import with_lasting_noise
from xstack.likelihood.packed import Images
from xstack.likelihood.window import NoiseModel
from xstack.stages import Found, pack_images, search_images
from xstack.workspace import Arrays

REAL, INVERTED, REVERSED, FIRST_SHUFFLE = range(4)  # the numbers of runs
CANNOT_SEE = {
    "shuffled": "Shuffled times break up whatever drifts or lasts: ghosts, creeping patterns, slow changes of seeing.",
    "inverted": "Inverted pixels have no positive artefacts: no cosmic rays, trails, glints or hot pixels.",
    "reversed": "Reversed motion misses artefacts that drift the way that real objects move.",
}
PER_EXPOSURE = ("pairs", "used", "starry")  # the fields of a track whose last axis is the exposure
_KEPT = ("state", "error", "snr", "raw_snr", "flux", "flux_err", "n", "flags")
_DRAWS = 16  # of an order, for each shuffle that is kept
_UNPHYSICAL = 1e-3  # the most of any class, near-Earth objects aside, that may move as the reversed bank does


def kind_of(run: int) -> str:
    return ("real", "inverted", "reversed", "shuffled")[min(run, FIRST_SHUFFLE)]


def traced_dtype(exposures: int) -> np.dtype:
    """A track of any run. `pairs` are in counts, and exposures are in their true order."""
    each = [("pairs", "f8", (2, exposures)), ("used", "?", (exposures,)), ("starry", "?", (exposures,))]
    return np.dtype([*((name, refined_dtype(1)[name]) for name in _KEPT), *each, ("terms", TERMS), ("run", "i8")])


def _traced(tracks: NDArray, model: NoiseModel, run: int, order: NDArray | slice) -> NDArray:
    out, per_count = np.zeros(len(tracks), traced_dtype(len(model.stack))), model.flux_unit ** np.array([-1.0, -2.0])
    for name in (*_KEPT, "terms"):
        out[name] = tracks[name]
    out["pairs"][..., order] = (tracks["curve"] + tracks["left_out"]) * per_count[:, None]
    out["used"][:, order], out["starry"][:, order], out["run"] = tracks["curve"][:, 1] > 0, tracks["starry"], run
    out["terms"]["sky_a"] *= per_count[0]
    out["terms"]["sky_b"] *= per_count[1]
    return out


def shuffles(mjd_utc: NDArray, count: int) -> list[NDArray]:
    """New times for exposures, in up to `count` ways that leave least of any straight track.

    Exposures of one time stay together. An order and its reverse hold the same tracks, so they count as one.
    """
    times, index = np.unique(mjd_utc, return_inverse=True)
    random, drawn = np.random.default_rng(0), {}
    for _ in range(_DRAWS * count + 64):
        order = random.permutation(len(times))
        if (abs(np.diff(order)) > 1).any():
            drawn[min(order.tobytes(), (len(times) - 1 - order).tobytes())] = times[order][index]
    return sorted(drawn.values(), key=lambda new: abs(np.corrcoef(new - times[0], mjd_utc - times[0])[0, 1]))[:count]


def reversal_is_null(job: Job, plan: Plan) -> bool:
    """Whether the reversed bank is apart from the real one, and no known class of object moves so there and then."""
    stack, velocities, margin = job.stack, plan.design.bank.velocities, plan.design.metric.margin
    edge = np.stack(np.meshgrid(*[np.linspace(0, 1, 25)] * 2), axis=-1).reshape(-1, 2)
    if not job.wcs or velocities.distance(-velocities.sample(edge, 0)[0]).min() <= 2 * margin:
        return False
    sky, middle = Sky(job.wcs), grid_points(stack.bounds, 3)[4:5] + stack.origin
    (where,), to_pixels = sky.to_sky(middle), np.linalg.inv(sky.jacobian(middle)[0])
    classes = class_rates(where.ra.deg, where.dec.deg, stack.epoch_mjd_utc)
    moving = (-rates @ to_pixels.T for name, rates in classes.items() if name != "near_earth")
    return all(np.mean(velocities.distance(velocity) <= margin) <= _UNPHYSICAL for velocity in moving)


def _new_times(job: Job, plan: Plan) -> Iterator[tuple[int, NDArray]]:
    mjd_utc = job.stack.mjd_utc
    if reversal_is_null(job, plan):
        yield REVERSED, mjd_utc[0] + (mjd_utc[-1] - mjd_utc)
    yield from enumerate(shuffles(mjd_utc, job.asked.detection.shuffles), FIRST_SHUFFLE)


def _nulls(job: Job, plan: Plan, images: Images) -> Iterator[tuple[int, Images, Plan, NDArray | slice]]:
    """Each null's number, its data, its plan and the order of its exposures."""
    yield INVERTED, views.inverted(images), plan, slice(None)
    for run, mjd_utc in _new_times(job, plan):
        view, order = views.retimed(images, mjd_utc)
        if volume_of(view.model.stack, job.asked.motion, job.wcs) == 0:
            continue
        if (lasting := view.model.lasting) is not None and lasting[1].max() > 1:
            view = replace(view, model=with_lasting_noise(view.model, partial(job.runner.map, "Measuring noise")))
        yield run, view, replace(job, stack=view.model.stack).plan(cuts=plan.cuts), order


def _without_movers(job: Job, plan: Plan, found: Found) -> tuple[Images, NDArray]:
    tracks, context = found.tracks, found.context
    movers = tracks[(tracks["flags"] & ~Flag.OUTSIDE_BANK == 0) & (tracks["snr"] >= plan.cuts.screened)]
    if len(movers) == 0:
        return context.images, movers
    model = views.without(context.images.model, context.night, movers)
    return pack_images(model, plan, job.runner, job.scratch / "without-movers"), movers


def trace(job: Job, model: NoiseModel, plan: Plan) -> Arrays:
    """Search, and search the nulls if any are asked for.

    Returns the real `tracks` and the null tracks that pass the vetting, each run's metric `volumes` (0 if it was
    not made), and the states of the movers that were `removed` from the nulls.
    """
    runner, volumes = job.runner, np.zeros(FIRST_SHUFFLE + job.asked.detection.shuffles)
    found = search_images(pack_images(model, plan, runner, job.scratch / "likelihood"), plan, runner)
    parts, volumes[REAL], movers = [_traced(found.tracks, model, REAL, slice(None))], plan.volume, found.tracks[:0]
    if job.asked.detection.shuffles:
        images, movers = _without_movers(job, plan, found)
        for run, view, its_plan, order in _nulls(job, plan, images):
            with runner.titled(f"Null {len(parts)}, {kind_of(run)}"):
                tracks = search_images(view, its_plan, runner).tracks
            parts.append(_traced(tracks[tracks["flags"] == 0], view.model, run, order))
            volumes[run] = its_plan.volume
    return {"tracks": np.concatenate(parts), "volumes": volumes, "removed": movers["state"]}
