"""Place exposures on the reference exposure's grid: by their WCS, then more finely by their stars."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from xstack.cube.astrometry import PixelMap, Sky, grid_points, polynomial_terms
from xstack.cube.boxes import Box
from xstack.cube.frame import Frame
from xstack.cube.stars import Stars
from xstack.errors import InputError

GRID = 15
WCS_ERROR = 32  # px. The stars may move an exposure this far from where its WCS puts it.
_FARTHEST = 2**19  # px from the reference exposure


@dataclass(frozen=True)
class Placement:
    """Matching (x, y) points in an exposure's file and on the reference grid."""

    detector: NDArray
    reference: NDArray

    @property
    def footprint(self) -> Box:
        (x0, y0), (x1, y1) = (np.ceil(self.reference.min(axis=0) - 0.5), np.floor(self.reference.max(axis=0) + 1.5))
        return Box(int(y0), int(y1), int(x0), int(x1))

    def to_detector(self, degree: int | None = None) -> PixelMap:
        return PixelMap.fit(self.reference, self.detector, self.footprint, degree)

    def to_reference(self) -> PixelMap:
        width, height = self.detector.max(axis=0).astype(int) + 1
        return PixelMap.fit(self.detector, self.reference, Box(0, height, 0, width))


def place_by_wcs(frame: Frame, reference: Frame) -> Placement:
    """Without a WCS on both sides, the two pixel grids are taken to coincide."""
    points = grid_points(Box(0, frame.chips[0].shape[0], 0, frame.chips[0].shape[1]), GRID)
    if not (frame.wcs and reference.wcs) or frame.wcs == reference.wcs:
        return Placement(points, points)
    placed = Sky(reference.wcs).to_pixels(Sky(frame.wcs).to_sky(points))
    if not (np.abs(placed) < _FARTHEST).all():
        raise InputError(f"too far on the sky from {reference.name} to share its pixel grid.")
    placement = Placement(points, placed)
    stretch = np.linalg.svd(placement.to_detector(1).linear_part(), compute_uv=False)
    if not (stretch.min() > 0.2 and stretch.max() < 1.5):
        raise InputError(f"its pixel scale is {1 / stretch.mean():.2g} times that of {reference.name}.")
    return placement


def common_shift(xy: NDArray, anchor: NDArray, reach: float, tolerance: float) -> NDArray | None:
    """The shift on which most pairs of bright stars agree, if that is beyond chance."""
    shifts = (anchor[:150, None] - xy[:150]).reshape(-1, 2)
    shifts = shifts[np.abs(shifts).max(axis=1) <= reach]
    if len(shifts) < 3:
        return None
    votes = KDTree(shifts).query_ball_point(shifts, tolerance, return_length=True)
    best = shifts[votes.argmax()]
    distance = np.hypot(*(shifts - best).T)
    rival = votes[distance > 6 * tolerance].max(initial=1)
    return np.median(shifts[distance <= tolerance], axis=0) if votes.max() >= 2 * rival + 1 else None


def refine_on_stars(placement: Placement, stars: Stars, anchor: NDArray, reach: float) -> tuple[Placement, str] | None:
    """Move an exposure so that its stars fall on the `anchor` stars. None if they do not match."""
    xy, box = placement.to_reference()(stars.xy), placement.footprint
    tolerance = max(1.0, stars.fwhm / 2)
    shift = common_shift(xy, anchor, reach, tolerance)
    if shift is None:
        return None
    tree, degree, correction = KDTree(anchor), 0, shift[None]
    error = np.hypot(0.01, stars.fwhm / stars.snr)
    for _ in range(5):
        distance, nearest = tree.query(xy + polynomial_terms(xy, box, degree) @ correction)
        matched = distance < 1.5 * tolerance
        if matched.sum() < 3:
            return None
        matched &= distance / error <= max(3.0, 3 * np.median((distance / error)[matched]))
        count, sigma = matched.sum(), error[matched, None]
        wanted = (anchor[nearest] - xy)[matched] / sigma
        fits = []
        for trial in range(4):
            terms = polynomial_terms(xy[matched], box, trial) / sigma
            if trial == 0 or count >= trial * terms.shape[1] + 3:
                solution = np.linalg.lstsq(terms, wanted)[0]
                misfit = np.mean((terms @ solution - wanted) ** 2) + 1e-12
                # More terms must earn their place well beyond the Bayesian information criterion.
                fits.append((2 * count * np.log(misfit) + 2 * solution.size * np.log(2 * count), trial, solution))
        _, degree, correction = min(fits, key=lambda fit: fit[0])
    moved = polynomial_terms(placement.reference, box, degree) @ correction
    if np.abs(moved).max() > reach + WCS_ERROR / 2:
        return None
    note = f"registered on {count} stars, which moved it {np.hypot(*moved.mean(axis=0)):.2f} px"
    return Placement(placement.detector, placement.reference + moved), note
