"""Register exposures one after another on a growing list of stars, where no WCS or no single exposure can."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from xstack.cube.frame import Frame
from xstack.cube.matching import common_shift
from xstack.cube.register import WCS_ERROR, Placement, refine_on_stars, register, unplaced, within
from xstack.cube.selection import MAIN_SHARE, main_field
from xstack.cube.stars import Stars

_MOST_FIELDS = 6
_SURE_STARS, _SURE_SHARE = 8, 0.6
Placed = dict[int, tuple[Placement, str]]


class Chain:
    """Stars on the reference grid, to which each exposure adds those of new sky."""

    def __init__(self, xy: NDArray, snr: NDArray, last: Placement) -> None:
        self.xy, self._snr, self.last = xy, snr, last

    def _correct(self, guess: Placement, stars: Stars) -> tuple[Placement, int] | None:
        """A few stars in a narrow overlap only shift a WCS: the rest of the chain would inherit a false turn.

        It takes most of the stars to move it far, as the targets that the pointing follows match each other too.
        """
        if (found := register(guess, stars, self.xy, WCS_ERROR)) is None:
            return None
        far = np.abs(found[0].reference - guess.reference).max() > 1.5 * WCS_ERROR
        if found[1] >= max(_SURE_STARS, far * _SURE_SHARE * len(stars.xy)):
            return found
        xy, near = guess.to_reference(stars.xy), within(self.xy, guess.footprint.grown(WCS_ERROR))
        if (shift := common_shift(xy, near, WCS_ERROR, tolerance := max(1.0, stars.fwhm / 2))) is None:
            return None
        matched = KDTree(near).query(xy + shift)[0] < 1.5 * tolerance
        return Placement(guess.detector, guess.reference + shift), int(matched.sum())

    def place(self, frame: Frame, stars: Stars, guess: Placement | None) -> tuple[Placement, str] | None:
        """With no `guess` from a WCS, an exposure is first taken to be where the last one was."""
        if guess is None:
            same = (own := unplaced(frame.chips[0])).detector[-1].tolist() == self.last.detector[-1].tolist()
            last = self.last if same else own
            found = register(last, stars, self.xy, WCS_ERROR)
            # A few stars are weak evidence among all turns, but good evidence for none, or for a meridian flip.
            for guess in (last, Placement(last.detector, last.reference[::-1])):
                found = found or refine_on_stars(guess, stars, self.xy[:20], max(frame.chips[0].shape) / 2)
        else:
            found = self._correct(guess, stars)
        if found is None:
            return None
        self.extend(found[0], stars)
        middle = found[0].reference.mean(axis=0) - found[0].detector.mean(axis=0)
        turn = np.degrees(np.angle((found[0].reference[1] - found[0].reference[0]) @ [1, 1j]))
        return found[
            0
        ], f"registered on {found[1]} stars: {np.hypot(*middle):.1f} px from the reference, turned {turn:.2f} degrees"

    def extend(self, placement: Placement, stars: Stars) -> None:
        self.last, xy = placement, placement.to_reference(stars.xy)
        known = len(within(self.xy, placement.footprint))
        apart = KDTree(self.xy).query(xy)[0] / stars.fwhm
        # A mover or a cosmic ray is new in every exposure, so new sky must be far from any known star.
        new = apart > (2 if len(xy) > 1.5 * known else 20)
        snr = np.append(self._snr, stars.snr[new])
        order = np.argsort(-snr, kind="stable")
        self.xy, self._snr = np.concatenate([self.xy, xy[new]])[order], snr[order]


def _from_root(root: int, others: list[int], frames: list[Frame], stars: dict[int, Stars]) -> Placed:
    start = unplaced(frames[root].chips[0])
    chain, placed = (
        Chain(stars[root].xy, stars[root].snr, start),
        {root: (start, "the other exposures are registered on its stars")},
    )
    for tried, index in enumerate(others):
        if found := chain.place(frames[index], stars[index], None):
            placed[index] = found
        elif len(placed) == 1 and tried == _MOST_FIELDS:
            break
    return placed


def place_by_stars(frames: list[Frame], stars: dict[int, Stars]) -> Placed:
    """Place the main field's exposures on the grid of the earliest of them. `stars` are by index, in order."""
    groups: list[Placed] = []
    waiting = list(stars)
    while len(waiting) > 1 and sum(len(group) > 1 for group in groups) < _MOST_FIELDS:
        groups.append(_from_root(waiting[0], waiting[1:], frames, stars))
        waiting = [index for index in waiting if index not in groups[-1]]
        if max(map(len, groups)) >= MAIN_SHARE * len(stars):
            break
    if max(map(len, groups), default=0) < 2:
        return {}
    return groups[main_field([[frames[index] for index in group] for group in groups])]
