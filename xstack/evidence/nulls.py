"""A search and its null searches, which go through the same stages with the same cuts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from xstack.candidates.refine import refined_dtype
from xstack.candidates.vet import Flag
from xstack.cube.astrometry import Sky, grid_points
from xstack.engine.plan import Plan
from xstack.evidence import views
from xstack.evidence.classes import class_rates
from xstack.evidence.echoes import is_mover, is_trough
from xstack.jobs import Job
from xstack.likelihood.calibrate import with_lasting_noise
from xstack.likelihood.packed import Images
from xstack.likelihood.window import NoiseModel
from xstack.motion.linear import Linear
from xstack.motion.paths import Course, positions
from xstack.stages import Context, Found, pack_images, search_images
from xstack.workspace import Arrays

REAL, INVERTED, REVERSED, FIRST_SHUFFLE = range(4)  # the numbers of runs
CANNOT_SEE = {
    "shuffled": "Shuffled times break up whatever drifts or lasts: ghosts, creeping patterns, slow changes of seeing.",
    "inverted": "Inverted pixels have no positive artefacts: no cosmic rays, trails, glints or hot pixels.",
    "reversed": "Reversed motion misses artefacts that drift the way that real objects move.",
}
PER_EXPOSURE = ("pairs", "used", "starry")  # the fields of a track whose last axis is the exposure
_KEPT = ("terms", "precision", "pull", "error", "snr", "raw_snr", "flux", "flux_err", "n", "flags")
_MOST_ECHOES = 200  # of the highest tracks of a null, that are checked for being a real mover
_DRAWS = 16  # of an order, for each shuffle that is kept
_FEW = 16  # times, among which a chance alignment is a large share
_UNPHYSICAL = 1e-3  # the most of any class, near-Earth objects aside, that may move as the reversed bank does


def kind_of(run: int) -> str:
    return ("real", "inverted", "reversed", "shuffled")[min(run, FIRST_SHUFFLE)]


def traced_dtype(course: Course) -> np.dtype:
    """A track of any run. `pairs` are in counts, and exposures are in their true order."""
    count, refined = len(course.hours), refined_dtype(course)
    each = [("pairs", "f8", (2, count)), ("used", "?", (count,)), ("starry", "?", (count,))]
    return np.dtype([*((name, refined[name]) for name in ("state", *_KEPT)), *each, ("run", "i8")])


def _traced(tracks: NDArray, model: NoiseModel, run: int, order: NDArray | slice) -> NDArray:
    """`model` is the real search's. A shuffle has other bends, so a null track keeps only its line."""
    out, per_count = np.zeros(len(tracks), traced_dtype(model.stack)), model.flux_unit ** np.array([-1.0, -2.0])
    for name in _KEPT:
        out[name] = tracks[name]
    size = None if run == REAL else 4
    out["state"][:, :size] = tracks["state"][:, :size]
    out["pairs"][..., order] = (tracks["curve"] + tracks["left_out"]) * per_count[:, None]
    out["used"][:, order], out["starry"][:, order], out["run"] = tracks["curve"][:, 1] > 0, tracks["starry"], run
    out["terms"]["sky_a"] *= per_count[0]
    out["terms"]["sky_b"] *= per_count[1]
    return out


def _pointings(footprints: NDArray) -> NDArray:
    """Number the sets of exposures that show much the same sky."""
    sides, labels = np.diff(footprints.reshape(-1, 2, 2))[..., 0], np.full(len(footprints), -1)
    while (waiting := labels < 0).any():
        first = waiting.argmax()
        labels[waiting & (np.abs(footprints - footprints[first]) <= np.repeat(sides[first], 2) / 2).all(axis=1)] = first
    return labels


def shuffles(mjd_utc: NDArray, count: int, pointings: NDArray | int = 0) -> list[NDArray]:
    """New times for exposures, in up to `count` ways that leave least of any straight track.

    Exposures of one time stay together, and times stay with their pointing, or no track would keep to the data.
    An order and its reverse hold the same tracks, so they count as one.
    """
    times, first, index = np.unique(mjd_utc, return_index=True, return_inverse=True)
    labels = np.broadcast_to(pointings, mjd_utc.shape)[first]
    random, drawn, order = np.random.default_rng(0), {}, np.empty(len(times), int)
    for _ in range(_DRAWS * count + 64):
        order[np.argsort(labels, kind="stable")] = np.lexsort((random.permutation(len(times)), labels))
        if (abs(np.diff(order)) > 1).any():
            drawn[min(order.tobytes(), (len(times) - 1 - order).tobytes())] = times[order][index]
    own = mjd_utc - (np.bincount(labels, times) / np.maximum(np.bincount(labels), 1))[labels][index]
    ranked = sorted(drawn.values(), key=lambda new: abs((new - mjd_utc + own) @ own))
    return sorted(ranked, key=lambda new: _most_in_line(times, new[first]) if len(times) <= _FEW else 0)[:count]


def _most_in_line(times: NDArray, new: NDArray) -> int:
    """The most exposures in which a real mover, of any speed, would still be on one straight track."""
    old, new = (np.subtract.outer(each, each) / np.ptp(times) for each in (times, new))
    bend = np.abs(old[:, :, None] * new[:, None] - new[:, :, None] * old[:, None])
    return int((bend < 0.04 * np.hypot(old, new)[:, :, None]).sum(axis=2).max())


def reversal_is_null(job: Job, plan: Plan) -> bool:
    """Whether the reversed bank is apart from the real one, and no known class of object moves so there and then."""
    stack, velocities, margin = job.stack, plan.design.space.parts[0], plan.design.metric.margin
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
    if isinstance(job.asked.motion, Linear) and reversal_is_null(job, plan):
        yield REVERSED, mjd_utc[0] + (mjd_utc[-1] - mjd_utc)
    yield from enumerate(
        shuffles(mjd_utc, job.asked.detection.shuffles, _pointings(job.stack.footprints)), FIRST_SHUFFLE
    )


def _nulls(job: Job, plan: Plan, images: Images) -> Iterator[tuple[int, Images, Plan, NDArray | slice]]:
    """Each null's number, its data, its plan and the order of its exposures."""
    yield INVERTED, views.inverted(images), plan, slice(None)
    for run, mjd_utc in _new_times(job, plan):
        view, order = views.retimed(images, mjd_utc)
        if (its_plan := replace(job, stack=view.model.stack).plan(cuts=plan.cuts)).volume == 0:
            continue
        if (lasting := view.model.lasting) is not None and lasting[1].max() > 1:
            view = replace(view, model=with_lasting_noise(view.model, partial(job.runner.map, "Measuring noise")))
        yield run, view, its_plan, order


def _without_movers(job: Job, plan: Plan, found: Found) -> tuple[Images, NDArray]:
    tracks, context = found.tracks, found.context
    movers = tracks[
        (tracks["flags"] & ~(Flag.OUTSIDE_BANK | Flag.AMBIGUOUS_LINK) == 0) & (tracks["snr"] >= plan.cuts.screened)
    ]
    if len(movers) == 0:
        return context.images, movers
    model = views.without(context.images.model, context.night, movers)
    return pack_images(model, plan, job.runner, job.scratch / "without-movers"), movers


def _is_echo(real: Context, track: np.void, state: NDArray, null: Found, order: NDArray | slice) -> bool:
    if track["run"] == INVERTED:
        return is_trough(real.images, real.night, state, track["snr"])
    xy = np.empty((len(real.night.hours), 2))
    xy[order] = positions(state, null.context.night)
    return track["run"] != REVERSED and is_mover(real.images, real.night, xy, track["pairs"])


def trace(job: Job, model: NoiseModel, plan: Plan) -> Arrays:
    """Search, and search the nulls if any are asked for.

    Returns the real `tracks` and the null tracks that pass the vetting, each run's metric `volumes` (0 if it was
    not made), and the states of the movers that were `removed` from the nulls.
    """
    model = model.along(plan.design.space.bends)
    runner, volumes = job.runner, np.zeros(FIRST_SHUFFLE + job.asked.detection.shuffles)
    found = search_images(pack_images(model, plan, runner, job.scratch / "likelihood"), plan, runner)
    parts, volumes[REAL], movers = [_traced(found.tracks, model, REAL, slice(None))], plan.volume, found.tracks[:0]
    if job.asked.detection.shuffles:
        images, movers = _without_movers(job, plan, found)
        for run, view, its_plan, order in _nulls(job, plan, images):
            with runner.titled(f"Null {len(parts)}, {kind_of(run)}"):
                null = search_images(view, its_plan, runner)
            tracks = _traced(vetted := null.tracks[null.tracks["flags"] == 0], model, run, order)
            echo = np.zeros(len(tracks), bool)
            for k in np.argsort(-tracks["snr"])[: min((tracks["snr"] > plan.cuts.screened - 0.5).sum(), _MOST_ECHOES)]:
                echo[k] = _is_echo(replace(found.context, images=images), tracks[k], vetted["state"][k], null, order)
            parts.append(tracks[~echo])
            volumes[run] = its_plan.volume
    return {"tracks": np.concatenate(parts), "volumes": volumes, "removed": movers["state"]}
