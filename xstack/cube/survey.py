"""Look over a set of files: which can be stacked, on which grid, and with which scales."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from xstack.cube.boxes import Box
from xstack.cube.exposure import Anchor, Job, Slot, anchor_task, placement_task
from xstack.cube.frame import Frame
from xstack.cube.photometry import scales_from_stars
from xstack.cube.register import WCS_ERROR, Placement, common_shift
from xstack.errors import InputError
from xstack.settings import Reading
from xstack.tasks import Runner
from xstack.workspace import Arrays

_ANCHOR_TRIES = 6
_MISDATED_DAYS = 100


def require_enough(frames: list[Frame]) -> list[Frame]:
    """Return the usable frames, or say why no stack can be made of them."""
    usable = [frame for frame in frames if not frame.problem]
    failed = [frame for frame in frames if frame.problem]
    if len(usable) < 2 and not failed:
        raise InputError(f"{frames[0].name} is the only exposure. Finding motion takes at least two.")
    if len(usable) < 2 or len(failed) > 2 * len(usable):
        causes = [frame.problem[:20] for frame in failed]
        example = failed[causes.index(max(causes, key=causes.count))]
        count = f" Only {len(usable)} of the {len(frames)} files can be used." if len(frames) > 1 else ""
        raise InputError(f"{example.name}: {example.problem}{count}")
    if usable[0].mjd_utc == usable[-1].mjd_utc:
        raise InputError(
            f"Every exposure has the same time, MJD {usable[0].mjd_utc}. Name the right keyword with --time-key."
        )
    return usable


def _set_aside_strays(frames: list[Frame]) -> None:
    """Set aside an exposure that points far from every other, where most stay together."""
    located = [frame for frame in frames if frame.wcs]
    if len(located) < 3:
        return
    ra, dec = np.radians(np.array([[frame.ra, frame.dec] for frame in located], float)).T
    vectors = np.column_stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)])
    apart = np.degrees(KDTree(vectors).query(vectors, k=2)[0][:, 1]) * 3600
    stray = apart > [1.5 * max(frame.chips[0].shape) * (frame.chips[0].arcsec_per_px or 0) for frame in located]
    if stray.mean() < 0.5:
        for index in np.flatnonzero(stray):
            located[index].problem = f"points {apart[index] / 3600:.2f} degrees from the nearest other exposure."


def _set_aside_misdated(frames: list[Frame]) -> None:
    """Set aside an exposure whose time is far from all the others', as after a clock's reset."""
    mjd = np.array([frame.mjd_utc for frame in frames], float)
    low, middle, high = np.quantile(mjd, [0.25, 0.5, 0.75], method="nearest")
    far = np.abs(mjd - middle) > max(_MISDATED_DAYS, 20 * (high - low))
    for index in np.flatnonzero(far) if len(frames) > 3 else ():
        frames[index].problem = f"its time is {abs(mjd[index] - middle):.0f} days from that of most exposures."


@dataclass(frozen=True)
class Layout:
    job: Job
    slots: list[Slot]


def _misplaced(job: Job, stars: Arrays, others: list[Slot], runner: Runner) -> bool:
    """Whether the next two exposures both find the reference's `stars` far from where its WCS puts them."""
    for slot in others:
        [theirs] = runner.map("Finding stars", anchor_task, job, [slot])
        shift = common_shift(stars["xy"], theirs["xy"], np.inf, max(1.0, float(stars["fwhm"]) / 2))
        if shift is None or np.abs(shift).max() < WCS_ERROR:
            return False
    return len(others) == 2


def _choose_anchor(job: Job, slots: list[Slot], runner: Runner) -> Anchor | None:
    """The reference exposure, unless it shows few stars and one of a few others shows many more.

    None if the reference cannot be registered.
    """
    tries = [slots[index] for index in np.unique(np.linspace(0, len(slots) - 1, _ANCHOR_TRIES).astype(int))]
    found = runner.map("Finding stars", anchor_task, job, tries[:1])
    if job.reference.wcs and _misplaced(job, found[0], slots[1:3], runner):
        return None
    if len(found[0]["xy"]) < 20:
        found += runner.map("Finding stars", anchor_task, job, tries[1:])
    counts = np.array([len(result["xy"]) for result in found])
    best = int(np.argmax(counts >= counts.max() / 2))
    if counts[best] == 0:
        return Anchor()
    xy, fwhm = found[best]["xy"], float(found[best]["fwhm"])
    reach = WCS_ERROR if job.reference.wcs else max(job.reference.chips[0].shape) / 2
    if best and (shift := common_shift(found[0]["xy"], xy, reach, max(1.0, fwhm / 2))) is not None:
        return Anchor(tries[0].frame.file, xy - shift, fwhm)  # The grid stays the reference's own.
    return Anchor(tries[best].frame.file, xy, fwhm)


def lay_out(frames: list[Frame], reading: Reading, runner: Runner) -> Layout:
    """Choose the reference exposure and a canvas that covers every exposure."""
    _set_aside_strays(require_enough(frames))
    _set_aside_misdated(require_enough(frames))
    usable = require_enough(frames)
    located = [frame for frame in usable if frame.wcs]
    reference = located[0] if 2 * len(located) >= len(usable) else usable[0]
    placed = []
    for frame, result in zip(usable, runner.map("Placing", placement_task, reference, usable), strict=True):
        frame.problem = str(result["problem"])
        if not frame.problem:
            placed.append((frame, Placement(result["detector"], result["reference"])))
    require_enough(frames)
    slots = [Slot(index, *pair) for index, pair in enumerate(placed)]
    job = Job(reading, reference)
    if not reading.differenced:
        anchor = _choose_anchor(job, [slot for slot in slots if slot.frame.wcs or not reference.wcs], runner)
        if anchor is None:
            reference.problem = f"mispointed: its stars are over {WCS_ERROR} px from where its WCS puts them."
            return lay_out(frames, reading, runner)
        job = replace(job, anchor=anchor)
    boxes = np.array([slot.placement.footprint for slot in slots])
    canvas = Box(*(int(edge) for edge in (boxes[:, 0].min(), boxes[:, 1].max(), boxes[:, 2].min(), boxes[:, 3].max())))
    if job.anchor.xy is not None:
        # Room for the stars to move an exposure.
        blind = [max(slot.frame.chips[0].shape) // 2 for slot in slots if not (slot.frame.wcs and reference.wcs)]
        canvas = canvas.grown(max([0, *blind]) + WCS_ERROR)
    return Layout(replace(job, canvas=canvas), slots)


def flux_scales(frames: list[Frame], results: list[Arrays], job: Job) -> tuple[NDArray, Any]:
    """Each exposure's flux scale, and the zero point of scale 1. Sets aside those whose scale is unknown."""
    reading, reference, usable = job.reading, job.reference, np.array([not frame.problem for frame in frames])
    zero_points = np.array([frame.chips[0].zero_point for frame in frames], float)
    catalogues = [result.get("stars", np.empty((0, 4))) for result in results]
    fwhm = float(np.median([result["fwhm"] for result in results if "fwhm" in result]))
    scales = scales_from_stars(catalogues, fwhm)
    starry = np.mean([len(stars) > 0 for stars in catalogues], where=usable) > 0.5
    if starry and np.isfinite(scales).sum() >= 2:
        source, missing = "stars", "no stars that match the other exposures': clouded, trailed or mispointed."
    elif np.isfinite(zero_points[usable]).mean() > 0.5:
        scales = 10 ** (0.4 * (zero_points - np.nanmedian(zero_points)))
        source, missing = "its zero point", "no zero point, though most exposures have one."
    else:
        scales, source, missing = np.ones(len(frames)), "", ""
    for frame, scale in zip(frames, scales, strict=True):
        if not frame.problem and np.isnan(scale):
            frame.problem = missing
        elif not frame.problem:
            frame.notes.append(f"flux scale from {source}" if source else "flux scale taken to be 1")
    usable &= np.isfinite(scales)
    scales = np.where(usable, scales / scales[usable][0], np.nan)
    stated = (zero_points - 2.5 * np.log10(scales))[usable & np.isfinite(zero_points)]
    if len(stated) == 0:
        return scales, reading.zero_point
    # Headers that repeat one nominal value know nothing of cloud, so it holds for the clearest exposures.
    nominal = np.ptp(zero_points[usable & np.isfinite(zero_points)]) == 0
    zero_point = float(np.quantile(stated, 0.1 if nominal else 0.5))
    if reference.problem and reference.chips[0].zero_point is not None and not nominal:
        scales, zero_point = (
            scales * 10 ** (0.4 * (zero_point - reference.chips[0].zero_point)),
            reference.chips[0].zero_point,
        )
    return scales, zero_point if reading.zero_point is None else reading.zero_point
