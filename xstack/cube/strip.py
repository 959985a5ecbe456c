"""Register exposures whose pointing moves on, so that the errors of one overlap after another do not add up."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter

from xstack.cube.astrometry import PixelMap, grid_points
from xstack.cube.boxes import Box
from xstack.cube.chain import Chain
from xstack.cube.exposure import BY_WCS, Slot
from xstack.cube.register import GRID, LEAST_OVERLAP, Placement, overlap
from xstack.cube.stars import Stars

# WCSs are better than a chain of stars if a pointing's agree among themselves, and with its neighbour's stars, so well.
_GOOD_WITHIN_PX, _GOOD_BETWEEN_PX = 0.1, 0.4


@dataclass
class _Pointing:
    """Exposures of much the same sky. Those of one `island` are joined by their stars."""

    box: Box
    island: int
    slots: list[Slot] = field(default_factory=list)  # as the stars place them
    guesses: list[Placement] = field(default_factory=list)  # as their WCSs do

    def add(self, slot: Slot, placement: Placement, note: str) -> None:
        self.slots.append(replace(slot, placements=[placement], settled=note))
        self.guesses.append(slot.placements[0])

    def moves(self) -> NDArray:
        """How far the stars moved each exposure, at a grid of points on the box."""
        return np.array(
            [
                PixelMap.fit(guess.reference, slot.placements[0].reference - guess.reference, self.box, 3)(self.points)
                for slot, guess in zip(self.slots, self.guesses, strict=True)
            ]
        )

    @property
    def points(self) -> NDArray:
        return grid_points(self.box, GRID)


def _follow(anchor: Slot, chain: Chain, others: list[tuple[Slot, Stars]]) -> list[_Pointing]:
    """Where no stars match on new sky, the WCS starts another island."""
    pointings = [_Pointing(anchor.placements[0].footprint, anchor.index)]
    pointings[0].add(anchor, anchor.placements[0], anchor.settled)
    for slot, stars in others:
        guess = slot.placements[0]
        nearest = max(pointings, key=lambda pointing: overlap(guess.footprint, pointing.box))
        found = chain.place(slot.frame, stars, guess)
        if overlap(guess.footprint, nearest.box) < LEAST_OVERLAP:
            pointings.append(nearest := _Pointing(guess.footprint, nearest.island if found else slot.index))
            if not found:
                chain.extend(guess, stars)
                found = guess, "on new sky, which the WCSs of its exposures place"
        if found:
            nearest.add(slot, *found)
    return pointings


def _drifts(island: list[_Pointing]) -> NDArray:
    """How far each pointing has strayed from the WCSs, as far as they can tell, at the points on its box."""
    moves = [pointing.moves() for pointing in island]
    fields, shifts = np.array([np.median(each, axis=0) for each in moves]), [each.mean(axis=1) for each in moves]
    within = [np.median(np.hypot(*(each - np.median(each, axis=0)).T)) / np.sqrt(len(each)) for each in shifts]
    between = np.hypot(*np.diff(fields.mean(axis=1), axis=0).T)
    if len(between) and np.median(within) < _GOOD_WITHIN_PX and np.median(between) < _GOOD_BETWEEN_PX:
        return median_filter(fields, (3, 1, 1), mode="nearest")  # One pointing that is out of line has poor WCSs.
    return np.broadcast_to(np.median(np.concatenate(shifts), axis=0), fields.shape)


def place_along_strip(anchor: Slot, chain: Chain, slots: list[Slot], stars: list[Stars | None]) -> dict[int, Slot]:
    """Settle exposures of one detector, each with a WCS. The anchor stays where it is."""
    starry = [(slot, own) for slot, own in zip(slots, stars, strict=True) if own]
    starry.sort(key=lambda pair: (pair[0].index < anchor.index, abs(pair[0].index - anchor.index)))
    first, *_ = pointings = _follow(anchor, chain, starry)
    pointings.sort(key=lambda pointing: pointing.slots[0].index)
    islands = [[each for each in pointings if each.island == name] for name in {each.island for each in pointings}]
    drifts = [pair for island in islands for pair in zip(island, _drifts(island), strict=True)]
    offset = next(drift.mean(axis=0) for pointing, drift in drifts if pointing is first)  # the anchor's own error
    placed = {slot.index: (slot.placements[0].reference + offset, BY_WCS) for slot in slots}
    for pointing, drift in drifts:
        back = PixelMap.fit(pointing.points, (offset - drift) * (pointing is not first), pointing.box, 3)
        for slot in pointing.slots:
            placed[slot.index] = (points := slot.placements[0].reference) + back(points), slot.settled
    return {
        slot.index: replace(
            slot,
            placements=[Placement(slot.placements[0].detector, points)],
            settled=note,
            moved=(points - slot.placements[0].reference).mean(axis=0),
        )
        for slot in slots
        for points, note in [placed[slot.index]]
    }
