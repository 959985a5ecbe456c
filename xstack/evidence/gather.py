"""Make the candidates' bundles, as tasks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xstack.candidates.fit import TrackFit
from xstack.candidates.stamps import TrackPixels, read_tracks
from xstack.cube.astrometry import Sky
from xstack.evidence import stamps
from xstack.evidence.bundle import BUNDLE_FORMAT, Bundle, plain
from xstack.evidence.thirds import split
from xstack.likelihood.window import NoiseModel
from xstack.motion.paths import speed
from xstack.motion.space import Freedom, Space
from xstack.stages import batches
from xstack.tasks import Runner
from xstack.workspace import Arrays

_PER_TASK, _TASKS_AT_ONCE = 32, 16  # The client holds that many tasks' bundles for each thread.


@dataclass(frozen=True)
class Shared:
    model: NoiseModel
    space: Space
    about: dict[str, Any]  # what every bundle says, with the `wcs` and the `zero_point`
    voxels: float


@dataclass(frozen=True)
class _Task:
    rows: NDArray
    tracks: NDArray = field(repr=False)
    about: list[dict[str, Any]] = field(repr=False)


def _on_sky(found: list[dict[str, Any]], wcs: str, zero_point: float | None) -> None:
    """Give positions their sky coordinates and magnitudes, in place."""
    xy = np.reshape([each.pop("xy") for each in found], (-1, 2))
    ra = dec = np.full(len(xy), np.nan)
    jacobians = np.full((len(xy), 2, 2), np.nan)
    if wcs and found:
        where, jacobians = (sky := Sky(wcs)).to_sky(xy), sky.jacobian(xy)
        ra, dec = where.ra.deg, where.dec.deg
    for k, (each, jacobian) in enumerate(zip(found, jacobians, strict=True)):
        errors = np.sqrt(np.diag(covariance := jacobian @ each.pop("covariance") @ jacobian.T))
        each.update(x=xy[k, 0], y=xy[k, 1], ra=ra[k], dec=dec[k], ra_err=errors[0], dec_err=errors[1])
        each.update(corr=covariance[0, 1] / errors.prod(), mag=None, mag_err=None)
        each["fwhm_arcsec"] = each.pop("fwhm") * np.sqrt(abs(np.cross([*jacobian[0], 0], [*jacobian[1], 0])[2]))
        if zero_point is not None:
            each.update(mag=zero_point - 2.5 * np.log10(each["flux"]), mag_err=2.5 / np.log(10) / each["snr"])


def _positions(space: Space, pixels: TrackPixels, track: Any) -> list[dict[str, Any]]:
    shift = Freedom.first(2, len(track["state"]))._replace(brightness=space.brightness(track["state"]))
    fit = TrackFit(pixels, track["state"], max(track["flux"], 0) / pixels.model.flux_unit, shift)
    return stamps.positions(pixels, fit, track)


def _measure(pixels: TrackPixels, track: Any, found: list[dict[str, Any]]) -> tuple[dict[str, NDArray], dict[str, Any]]:
    pairs, used = track["pairs"], track["used"]
    arrays, scale = stamps.pictures(pixels, used, pairs[1])
    arrays.update(pairs=pairs, used=used, group=split(pairs[1] * used, pixels.model.stack.visits))
    score = dict(zip(track["terms"].dtype.names, track["terms"].tolist(), strict=True))
    return arrays, {"score": score, "stamp_scale": scale, "positions": found}


def _bundle_task(shared: Shared, task: _Task) -> Arrays:
    stack, order = shared.model.stack, np.argsort(speed(task.tracks["state"]), kind="stable")
    tracks = task.tracks[order]
    read = partial(read_tracks, shared.model, None, tracks["state"], shared.voxels)
    positions = [_positions(shared.space, *pair) for pair in zip(read(), tracks, strict=True)]
    measured = [_measure(*each) for each in zip(read(stamps.REACH_FWHM), tracks, positions, strict=True)]
    found = [each for _, about in measured for each in about["positions"]]
    _on_sky(found, shared.about["wcs"], shared.about["zero_point"])
    contents = [
        Bundle(
            {"format": BUNDLE_FORMAT, **plain(task.about[k] | about), **shared.about}, stack.mjd_utc, **arrays
        ).to_bytes()
        for k, (arrays, about) in zip(order, measured, strict=True)
    ]
    return {
        "rows": task.rows[order],
        "sizes": list(map(len, contents)),
        "bytes": np.frombuffer(b"".join(contents), "u1"),
    }


def gather(shared: Shared, tracks: NDArray, about: list[dict[str, Any]], runner: Runner) -> Iterator[tuple[int, bytes]]:
    """Each track's index and its bundle, which includes its own `about`."""
    threads = runner.sizes.threads
    count = min(-(-len(tracks) // (_PER_TASK * threads)) * threads, len(tracks))
    tasks = [
        _Task(rows, tracks[rows], [about[k] for k in rows])
        for rows in batches(shared.model.stack, tracks["state"], count)
    ]
    for start in range(0, len(tasks), step := _TASKS_AT_ONCE * threads):
        for result in runner.map("Gathering evidence", _bundle_task, shared, tasks[start : start + step]):
            contents = np.split(result["bytes"], np.cumsum(result["sizes"])[:-1])
            yield from zip(result["rows"].tolist(), (each.tobytes() for each in contents), strict=True)
