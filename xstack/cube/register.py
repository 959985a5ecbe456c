"""Place exposures on the reference exposure's grid: by their WCS, then more finely by their stars."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from xstack.cube.astrometry import PixelMap, Sky, grid_points, polynomial_terms
from xstack.cube.boxes import Box
from xstack.cube.frame import Chip
from xstack.cube.matching import common_shift, match_blindly
from xstack.cube.stars import Stars
from xstack.errors import InputError

GRID = 15
WCS_ERROR = 32  # px. The stars may move an exposure this far from where its WCS puts it.
LEAST_OVERLAP = 0.4  # with the anchor. Exposures with less are registered in a chain.
_FARTHEST = 2**19  # px from the reference exposure


@dataclass(frozen=True)
class Placement:
    """Matching (x, y) points in an exposure's file and on the reference grid."""

    detector: NDArray
    reference: NDArray

    @cached_property
    def footprint(self) -> Box:
        (x0, y0), (x1, y1) = (np.ceil(self.reference.min(axis=0) - 0.5), np.floor(self.reference.max(axis=0) + 1.5))
        return Box(int(y0), int(y1), int(x0), int(x1))

    def to_detector(self, degree: int | None = None) -> PixelMap:
        return PixelMap.fit(self.reference, self.detector, self.footprint, degree)

    @cached_property
    def to_reference(self) -> PixelMap:
        width, height = self.detector.max(axis=0).astype(int) + 1
        return PixelMap.fit(self.detector, self.reference, Box(0, height, 0, width))


def unplaced(chip: Chip) -> Placement:
    """As if the two pixel grids coincided."""
    points = grid_points(Box(0, chip.shape[0], 0, chip.shape[1]), GRID)
    return Placement(points, points)


def place_by_wcs(chip: Chip, wcs: str) -> Placement:
    """On the grid of `wcs`."""
    if not (chip.wcs and wcs) or chip.wcs == wcs:
        return unplaced(chip)
    points = unplaced(chip).detector
    placed = Sky(wcs).to_pixels(Sky(chip.wcs).to_sky(points))
    if not (np.abs(placed) < _FARTHEST).all():
        raise InputError("too far on the sky from the reference exposure to share its pixel grid.")
    placement = Placement(points, placed)
    stretch = np.linalg.svd(placement.to_detector(1).linear_part(), compute_uv=False)
    if not (stretch.min() > 0.2 and stretch.max() < 1.5):
        raise InputError(f"its pixel scale is {1 / stretch.mean():.2g} times that of the reference exposure.")
    return placement


def _best_correction(xy: NDArray, offsets: NDArray, error: NDArray, box: Box) -> PixelMap:
    """The simplest of a shift, a turn and three polynomials that accounts for the stars' `offsets`."""
    count, sigma = len(xy), error[:, None]
    fits = [
        (PixelMap(box, degree, np.linalg.lstsq(terms / sigma, offsets / sigma)[0]), 2 * terms.shape[1])
        for degree in range(4)
        for terms in [polynomial_terms(xy, box, degree)]
        if degree == 0 or count >= degree * terms.shape[1] + 3
    ]
    middle = np.average(xy, axis=0, weights=error**-2.0)
    around = (xy - middle)[:, ::-1] * [-1, 1]
    angle = (around * offsets / sigma**2).sum() / ((around / sigma) ** 2).sum()
    corners = grid_points(box, 2)
    turned = fits[0][0](corners) + angle * (corners - middle)[:, ::-1] * [-1, 1]
    fits += [(PixelMap.fit(corners, turned, box, 1), 3)] * bool(angle**2 * ((around / sigma) ** 2).sum() > 4)

    def cost(fit: tuple[PixelMap, int]) -> float:
        """More terms must earn their place well beyond the Bayesian information criterion."""
        misfit = np.mean(((fit[0](xy) - offsets) / sigma) ** 2) + 1e-12
        return float(2 * count * np.log(misfit) + 2 * fit[1] * np.log(2 * count))

    return min(fits, key=cost)[0]


def refine_on_stars(placement: Placement, stars: Stars, anchor: NDArray, reach: float) -> tuple[Placement, int] | None:
    """Move an exposure so that its stars fall on the `anchor` stars, and count those. None if they do not match."""
    xy, box = placement.to_reference(stars.xy), placement.footprint
    anchor, tolerance = within(anchor, box.grown(int(reach))), max(1.0, stars.fwhm / 2)
    shift = common_shift(xy, anchor, reach, tolerance)
    if shift is None:
        return None
    tree, correction, before = KDTree(anchor), PixelMap(box, 0, shift[None]), None
    error = np.hypot(0.01, stars.fwhm / stars.snr)
    for _ in range(5):
        distance, nearest = tree.query(xy + correction(xy))
        matched = distance < 1.5 * tolerance
        if matched.sum() < 3:
            return None
        if before is not None:  # Until there is a fit, a turn makes the best stars look the worst.
            matched &= distance / error <= max(3.0, 3 * np.median((distance / error)[matched]))
            if (matched == before).all():
                break
        correction, before = (
            _best_correction(xy[matched], (anchor[nearest] - xy)[matched], error[matched], box),
            matched,
        )
    moved = correction(placement.reference)
    if np.abs(moved).max() > reach + WCS_ERROR / 2:
        return None
    return Placement(placement.detector, placement.reference + moved), int(matched.sum())


def register(guess: Placement, stars: Stars, anchor: NDArray, reach: float) -> tuple[Placement, int] | None:
    """Like `refine_on_stars`, but where the guess is no help it finds any shift and turn."""
    near = refine_on_stars(guess, stars, anchor, reach)
    # Under a turn, a shift fits only the stars near its pivot.
    if near is not None and 3 * near[1] >= min(len(stars.xy), len(within(anchor, near[0].footprint))):
        return near
    nearby = within(anchor, guess.footprint.grown(max(guess.footprint.shape)))
    found = match_blindly(xy := guess.to_reference(stars.xy), nearby, max(1.0, stars.fwhm / 2))
    if found is None:
        return near
    middle = xy.mean(axis=0)
    unscaled = middle + (guess.reference - middle) / abs(found.turn)  # Few stars would stretch it by their errors.
    turned = refine_on_stars(Placement(guess.detector, found(unscaled)), stars, anchor, 3 * stars.fwhm)
    return turned if turned is not None and (near is None or turned[1] > near[1]) else near


def within(xy: NDArray, box: Box) -> NDArray:
    return xy[(xy[:, 0] >= box.x0) & (xy[:, 0] < box.x1) & (xy[:, 1] >= box.y0) & (xy[:, 1] < box.y1)]


def overlap(box: Box, others: Box | NDArray) -> float:
    """The largest share of a box that any one of the others covers."""
    sides = np.minimum(box, others)[..., 1::2] - np.maximum(box, others)[..., ::2]
    return float(np.maximum(sides, 0).prod(axis=-1).max() / np.prod(box.shape))


def joined(placements: list[Placement]) -> Placement:
    """A mosaic as one detector, with the axes of its first and the origin at its corner."""
    if len(placements) == 1:
        return placements[0]
    reference = np.concatenate([placement.reference for placement in placements])
    detector = placements[0].to_detector(1)(reference)
    return Placement(detector - detector.min(axis=0), reference)
