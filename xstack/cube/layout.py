"""Choose the reference exposure, give every other a first place on its grid, and find a canvas for them all."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from astropy.coordinates import SkyCoord
from numpy.typing import NDArray

from xstack.cube.astrometry import PixelMap, Sky, grid_points, moved_wcs, tangent_wcs
from xstack.cube.boxes import Box
from xstack.cube.chain import Chain, place_by_stars
from xstack.cube.exposure import Job, Slot
from xstack.cube.frame import Frame
from xstack.cube.matching import common_shift
from xstack.cube.prepare import Preparation
from xstack.cube.register import LEAST_OVERLAP, WCS_ERROR, Placement, joined, overlap, place_by_wcs, unplaced
from xstack.cube.selection import require_enough
from xstack.cube.stars import Stars
from xstack.cube.strip import place_along_strip
from xstack.errors import InputError
from xstack.tasks import Runner
from xstack.workspace import Arrays

_ANCHOR_TRIES = 6
_MOST_BENT = 0.02  # of the distance from the reference, over a mosaic
_MOST_BENT_AWAY = 0.001  # Where the pointing moves on, tracks run further out still.
UNMATCHED = "unregistrable: no WCS, and no stars that match the other exposures'."


@dataclass(frozen=True)
class Layout:
    reference: Frame
    wcs: str  # of the grid
    job: Job
    slots: list[Slot]


def _placement_task(wcs: str, frame: Frame) -> Arrays:
    try:
        placements = [place_by_wcs(chip, wcs) for chip in frame.chips]
    except InputError as error:
        return {"problem": str(error)}
    return {"problem": "", "points": [[each.detector, each.reference] for each in placements]}


def _stars_task(prepare: Preparation, slot: Slot) -> Arrays:
    """An exposure's stars, brightest first, where its placements put them. None, if it cannot be read."""
    found = []
    for chip, placement in zip(slot.frame.chips, slot.placements, strict=True):
        with suppress(InputError):
            if stars := prepare(slot.frame, chip).stars:
                found.append(replace(stars, xy=placement.to_reference(stars.xy)))
    if not found:
        return {}
    order = np.argsort(-np.concatenate([stars.snr for stars in found]), kind="stable")
    columns = {
        name: np.concatenate([getattr(stars, name) for stars in found])[order] for name in ("xy", "snr", "isolated")
    }
    return {**columns, "fwhm": np.median([stars.fwhm for stars in found])}


def _stars_of(slots: list[Slot], prepare: Preparation, runner: Runner) -> list[Stars | None]:
    results = runner.map("Finding stars", _stars_task, prepare, slots)
    return [Stars(r["xy"], r["snr"], r["isolated"], float(r["fwhm"])) if "xy" in r else None for r in results]


def _grid_wcs(reference: Frame, frames: list[Frame]) -> str:
    """The reference's own WCS, unless its distortion runs wild where the other detectors or exposures are."""
    chip, sky = reference.chips[0], Sky(reference.wcs)
    size = np.array(chip.shape[::-1])
    middle = (size[None] - 1) / 2
    plain = tangent_wcs(sky.to_sky(middle)[0], middle[0], sky.jacobian(middle)[0])
    located = [frame for frame in frames if frame.wcs and frame.ra is not None]
    places = SkyCoord([frame.ra for frame in located], [frame.dec for frame in located], unit="deg")
    farthest = located[int(np.argmax(places.separation(sky.to_sky(middle)).deg))]
    most = _MOST_BENT if len(reference.chips) > 1 else _MOST_BENT_AWAY
    for frame in [farthest, *located[:: max(1, len(frames) // 3)]]:
        for other in frame.chips:
            corners = Sky(other.wcs).to_sky(grid_points(Box(0, other.shape[0], 0, other.shape[1]), 2))
            straight = Sky(plain).to_pixels(corners)
            far = (np.abs(straight - middle) > size).any(axis=1)
            if (
                far.any()
                and not (np.hypot(*(sky.to_pixels(corners) - straight).T) < most * np.hypot(*(straight - middle).T))[
                    far
                ].all()
            ):
                reference.notes.append(
                    "its distortion does not hold so far out, so x and y are on a plain tangent plane"
                )
                return plain
    return reference.wcs


def _shift(ours: Stars | None, theirs: Stars | None, reach: float) -> NDArray | None:
    return common_shift(ours.xy, theirs.xy, reach, max(1.0, theirs.fwhm / 2)) if ours and theirs else None


def _choose_anchor(slots: list[Slot], prepare: Preparation, runner: Runner) -> tuple[Slot, Stars | None] | None:
    """The reference exposure, unless it shows few stars and one of a few others shows many more.

    None if the next two exposures both find the reference's stars far from where its WCS puts them.
    """
    tries = [slots[index] for index in np.unique(np.linspace(0, len(slots) - 1, _ANCHOR_TRIES).astype(int))]
    found = _stars_of(slots[:2], prepare, runner)

    def far(stars: Stars | None) -> bool:
        return (shift := _shift(found[0], stars, np.inf)) is not None and np.abs(shift).max() >= WCS_ERROR

    if len(slots) > 2 and far(found[1]) and far(*_stars_of(slots[2:3], prepare, runner)):
        return None
    found = found[:1]
    if found[0] is None or len(found[0].xy) < 20:
        found += _stars_of(tries[1:], prepare, runner)
    counts = np.array([len(stars.xy) if stars else 0 for stars in found])
    best = int(np.argmax(counts >= counts.max() / 2))
    if best and (stars := found[best]) and (shift := _shift(found[0], stars, WCS_ERROR)) is not None:
        return tries[0], replace(stars, xy=stars.xy - shift)  # The grid stays the reference's own.
    return tries[best], found[best]


def _chained(slots: list[Slot], anchor: Slot, stars: Stars, prepare: Preparation, runner: Runner) -> list[Slot]:
    """Settle the anchor, and all others if its stars alone cannot register them."""

    def own_stars(group: list[Slot]) -> list[Stars | None]:
        return _stars_of([replace(slot, placements=[unplaced(slot.frame.chips[0])]) for slot in group], prepare, runner)

    anchor = replace(anchor, settled="the other exposures are registered on its stars")
    settled, whole = {anchor.index: anchor}, joined(anchor.placements).footprint
    single = [slot for slot in slots if len(slot.placements) == 1 and slot.index != anchor.index]
    located, lost = ([slot for slot in single if bool(slot.frame.wcs) == has_wcs] for has_wcs in (True, False))
    chain = Chain(stars.xy, stars.snr, anchor.placements[0])
    if any(overlap(slot.placements[0].footprint, whole) < LEAST_OVERLAP for slot in located):
        settled |= place_along_strip(anchor, chain, located, own_stars(located))
        chain.last = anchor.placements[0]
    lost.sort(key=lambda slot: abs(slot.index - anchor.index))
    for slot, own in zip(lost, own_stars(lost), strict=True):
        if own and (found := chain.place(slot.frame, own, None)):
            settled[slot.index] = replace(slot, placements=[found[0]], settled=found[1])
        else:
            slot.frame.problem = UNMATCHED
    return [settled.get(slot.index, slot) for slot in slots]


def _by_wcs(frames: list[Frame], prepare: Preparation, runner: Runner) -> tuple[str, list[Slot], Stars | None]:
    usable = require_enough(frames)
    reference = next(frame for frame in usable if frame.wcs)
    wcs, slots = _grid_wcs(reference, usable), list[Slot]()
    for frame, result in zip(usable, runner.map("Placing", _placement_task, wcs, usable), strict=True):
        frame.problem = str(result["problem"])
        if not frame.problem:
            slots.append(Slot(len(slots), frame, [Placement(*points) for points in result["points"]]))
    if 2 * sum("pixel scale" in frame.problem for frame in usable) >= len(usable):
        for frame in usable:
            frame.problem = "its pixels are of another size than most exposures'." if frame is reference else ""
        return _place(frames, prepare, runner)
    require_enough(frames)
    located = [slot for slot in slots if slot.frame.wcs]
    chosen = (located[0], None) if prepare.reading.differenced else _choose_anchor(located, prepare, runner)
    if chosen is None:
        reference.problem = f"mispointed: its stars are over {WCS_ERROR} px from where its WCS puts them."
        return _place(frames, prepare, runner)
    if (stars := chosen[1]) is not None:
        slots = _chained(slots, chosen[0], stars, prepare, runner)
        earliest = next(slot for slot in slots if not slot.frame.problem)
        if earliest.frame.wcs:
            return wcs, slots, stars
        # The earliest exposure is the reference, so it borrows the WCS that its stars give it, and all start again.
        (chip,), (placement,) = earliest.frame.chips, earliest.placements
        chip.wcs = moved_wcs(wcs, PixelMap.fit(placement.detector, placement.reference, unplaced(chip).footprint, 1))
        return _place(frames, prepare, runner)
    for slot in slots:
        slot.frame.problem = "" if slot.frame.wcs else UNMATCHED
    return wcs, slots, None


def _place(frames: list[Frame], prepare: Preparation, runner: Runner) -> tuple[str, list[Slot], Stars | None]:
    """The grid's WCS, the exposures' places, and the anchor's stars."""
    usable = require_enough(frames)
    located = sum(bool(frame.wcs) for frame in usable)
    if located and (not prepare.reading.differenced or 2 * located >= len(usable)):
        return _by_wcs(frames, prepare, runner)
    for frame in usable:
        frame.chips = frame.chips[:1]
    slots = [Slot(index, frame, [unplaced(frame.chips[0])]) for index, frame in enumerate(usable)]
    found = [] if prepare.reading.differenced else _stars_of(slots, prepare, runner)
    stars = {index: each for index, each in enumerate(found) if each}
    if 3 * len(stars) >= len(usable):
        placed = place_by_stars(usable, stars)
    else:
        note, shape = "no WCS and no stars, so taken to be aligned already", usable[0].chips[0].shape
        placed = {slot.index: (slot.placements[0], note) for slot in slots if slot.frame.chips[0].shape == shape}
    for slot in slots:
        slot.frame.problem = "" if slot.index in placed else UNMATCHED
    slots = [replace(slots[index], placements=[placement], settled=note) for index, (placement, note) in placed.items()]
    return slots[0].frame.wcs if slots else "", slots, stars.get(min(placed, default=-1))


def lay_out(frames: list[Frame], prepare: Preparation, runner: Runner) -> Layout:
    wcs, slots, stars = _place(frames, prepare, runner)
    require_enough(frames)
    slots = [replace(slot, index=index) for index, slot in enumerate(slot for slot in slots if not slot.frame.problem)]
    boxes = np.array([placement.footprint for slot in slots for placement in slot.placements])
    canvas = Box(*(int(edge) for edge in (boxes[:, 0].min(), boxes[:, 1].max(), boxes[:, 2].min(), boxes[:, 3].max())))
    if stars and not all(slot.settled for slot in slots):
        canvas = canvas.grown(WCS_ERROR)  # Room for the stars to move an exposure.
    reference = next(slot.frame for slot in slots if slot.frame.wcs or not wcs)
    prepare = replace(prepare, fwhm=stars.fwhm if stars else 0.0)
    return Layout(reference, wcs, Job(prepare, canvas, stars.xy if stars else None), slots)


def agreed_wcs(layout: Layout, results: list[Arrays]) -> str:
    """The grid's WCS, moved to where the other exposures' own put the stars, if they agree that it is off."""
    own = {
        slot.frame.wcs: moved  # Copies of one WCS are one opinion.
        for slot, result in zip(layout.slots, results, strict=True)
        if slot.frame.wcs and not slot.frame.problem
        if (moved := slot.moved if slot.settled else result["moved"]) is not None and np.isfinite(moved).all()
    }
    if len(own) < 4 or not layout.wcs:
        return layout.wcs
    shift = np.median(moves := np.array(list(own.values())), axis=0)
    if np.hypot(*shift) < max(0.2, np.median(np.hypot(*(moves - shift).T)) * max(2.5, 7 / np.sqrt(len(own)))):
        return layout.wcs
    layout.reference.notes.append(f"its WCS was moved {np.hypot(*shift):.2f} px, to agree with most others")
    corners = grid_points(layout.job.canvas, 2)
    return moved_wcs(layout.wcs, PixelMap.fit(corners, corners - shift, layout.job.canvas, 1))
