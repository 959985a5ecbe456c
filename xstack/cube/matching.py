"""Find how one list of stars lies on another, with no first guess."""

from itertools import combinations
from math import comb
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree
from scipy.special import bdtrc

_CHANCE = 0.02  # that unrelated lists pass for a match
_ROUNDS = ((10, 14), (22, 40))  # stars of each list whose triangles are compared
_MOST_TRIED, _MOST_CHECKED = 3000, 40


class Similarity(NamedTuple):
    """`x + iy` times `turn`, plus `shift`."""

    turn: complex
    shift: complex

    def __call__(self, xy: NDArray) -> NDArray:
        moved = (xy @ [1, 1j]) * self.turn + self.shift
        return np.stack([moved.real, moved.imag], axis=-1)


def common_shift(xy: NDArray, anchor: NDArray, reach: float, tolerance: float, most: int = 150) -> NDArray | None:
    """The shift on which most pairs of bright stars agree, if that is beyond chance."""
    shifts = (anchor[:most, None] - xy[:150]).reshape(-1, 2)
    shifts = shifts[(np.abs(shifts[:, 0]) <= reach) & (np.abs(shifts[:, 1]) <= reach)]
    if len(shifts) < 3:
        return None
    votes = KDTree(shifts).query_ball_point(shifts, tolerance, return_length=True)
    best = shifts[votes.argmax()]
    distance = np.hypot(*(shifts - best).T)
    rival = votes[distance > 6 * tolerance].max(initial=1)
    return np.median(shifts[distance <= tolerance], axis=0) if votes.max() >= 2 * rival + 1 else None


def _triangles(points: NDArray, *, every_way: bool) -> tuple[NDArray, NDArray]:
    """The ends of each triangle's longest side, and its third corner where those are 0 and 1."""
    corners = points[np.array(list(combinations(range(len(points)), 3)))]
    sides = np.abs(np.roll(corners, 1, axis=1) - np.roll(corners, 2, axis=1))
    rows, apex = np.nonzero(sides >= (0.97 if every_way else 1) * sides.max(axis=1, keepdims=True))
    ends = corners[rows[:, None], (apex[:, None] + [1, 2]) % 3]
    third = corners[rows, apex]
    if every_way:
        ends, third = np.concatenate([ends, ends[:, ::-1]]), np.tile(third, 2)
    return ends, (third - ends[:, 0]) / (ends[:, 1] - ends[:, 0] + 1e-30)


def _guesses(ours: NDArray, theirs: NDArray, tolerance: float, scale_error: float) -> tuple[NDArray, NDArray]:
    """The turn and shift that each pair of like triangles gives, the most alike first."""
    (own, shape), (other, other_shape) = _triangles(ours, every_way=False), _triangles(theirs, every_way=True)
    miss, nearest = KDTree(other_shape.view(float).reshape(-1, 2)).query(shape.view(float).reshape(-1, 2), k=6)
    rows, ranks = np.nonzero(np.isfinite(miss))
    own, other, miss = own[rows], other[nearest[rows, ranks]], miss[rows, ranks]
    turn = (other[:, 1] - other[:, 0]) / (own[:, 1] - own[:, 0] + 1e-30)
    side = np.abs(other[:, 1] - other[:, 0])
    alike = (miss * side < tolerance) & (side > 8 * tolerance)
    alike &= np.abs(np.log(np.abs(turn) + 1e-30)) < scale_error + tolerance / (side + 1e-30)
    order = np.flatnonzero(alike)[np.argsort(miss[alike], kind="stable")[:_MOST_TRIED]]
    return turn[order], other[order, 0] - turn[order] * own[order, 0]


def match_blindly(xy: NDArray, anchor: NDArray, tolerance: float, scale_error: float = 0.01) -> Similarity | None:
    """The turn and shift that put stars on the `anchor` stars, if they are beyond chance. Three can be enough.

    Both lists have the brightest first. `tolerance` is in the anchor's units, and `scale_error` a logarithm.
    """
    if min(len(xy), len(anchor)) < 3:
        return None
    ours, anchor = xy @ [1, 1j], anchor[: 10 * _MOST_CHECKED]
    theirs, tree, checked = anchor @ [1, 1j], KDTree(anchor), ours[:_MOST_CHECKED]
    lucky = min(1.0, len(anchor) * np.pi * tolerance**2 / np.ptp(anchor, axis=0).max() ** 2 * 2)
    for own, other in _ROUNDS:
        turn, shift = _guesses(ours[:own], theirs[:other], tolerance, scale_error)
        if len(turn) == 0:
            continue
        moved = checked * turn[:, None] + shift[:, None]
        miss, nearest = tree.query(moved.view(float).reshape(*moved.shape, 2), distance_upper_bound=tolerance)
        found = np.sort(nearest, axis=1)
        counts = ((np.diff(found, prepend=-1) > 0) & (found < len(anchor))).sum(axis=1)
        best = int(np.argmax(counts - (np.minimum(miss / tolerance, 1) ** 2).mean(axis=1)))
        # Any two stars can be made to fit two others, so only the rest are evidence.
        trials = comb(min(own, len(ours)), 2) * 2 * comb(min(other, len(theirs)), 2) / max(comb(counts[best], 2), 1)
        trials *= min(1.0, 4 * (scale_error + np.sqrt(lucky / len(anchor))))
        if counts[best] >= 3 and trials * bdtrc(counts[best] - 3, len(checked) - 2, lucky) < _CHANCE:
            hit = np.isfinite(miss[best])
            terms = np.column_stack([checked[hit], np.ones(hit.sum())])
            return Similarity(*np.linalg.lstsq(terms, theirs[nearest[best, hit]])[0].tolist())
    return None
