"""Choose the screen: the cheapest spacing of starts and velocities that keeps within the loss budgets."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr
from scipy.stats import qmc

from xstack.cube.stack import Stack
from xstack.likelihood.codes import LINEAR_SNR
from xstack.motion.bank import COVERING_RADIUS, ROW_SPACING
from xstack.motion.metric import Metric, bin_times, nights_of
from xstack.motion.space import Space
from xstack.settings import Detection

FILTER_LOSS = 0.01
# Seconds on one core, for one pixel of one exposure added to a segment, one segment added to one track,
# and one exposure of one survivor followed up. Only their ratios choose the lattice.
_SEGMENT_COST, _TRACK_COST, _FOLLOW_COST = 6e-11, 2e-11, 1.0e-7
_SHARING_LOSSES = np.array([0.0, 0.04, 0.08, 0.14, 0.25, 0.5])


@dataclass(frozen=True)
class Lattice:
    unit: int  # px, to which offsets are rounded
    phases: int  # units from one start to the next
    step: float  # px/h
    cell: int
    segments: NDArray  # first exposure of each, then the number of exposures
    threshold: float  # of the screen
    clip: float  # No one exposure adds more S/N than this.
    mismatch: float  # the mean share of S/N that the nearest template loses
    templates: float
    seconds_per_pixel: float
    worst_mismatch: float = np.nan  # that which one track in 200 loses

    @property
    def stride(self) -> int:
        return self.unit * self.phases


def _nearest_template(metric: Metric, stride: int, step: float, misses: NDArray) -> tuple[NDArray, NDArray]:
    """For random peaks, the nearest template's correlation with the peak's height, and with its slopes."""
    unit = qmc.Halton(6, scramble=False).random(257)[1:]
    velocity = unit[:, 2:4] * [1, ROW_SPACING]
    corners = np.array([[0, 0], [1, 0], [0.5, ROW_SPACING]])
    miss = velocity[:, None] - corners
    miss = miss[np.arange(len(miss)), (miss**2).sum(axis=2).argmin(axis=1)] * step
    _, hours, share = bin_times(metric.hours, metric.share, 16)
    offset = ((unit[:, None, :2] - 0.5) * stride + miss[:, None] * hours[:, None]) / (np.sqrt(2) * metric.sigma)
    overlap = share * np.exp(-(offset**2).sum(axis=2) / 2)
    slopes = np.einsum("si,sia,ki->ska", overlap, offset, [np.ones_like(hours), hours / np.sqrt(share @ hours**2)])
    # The two further values often bend a path in much the same way, so they are taken to add up.
    bend = (2 * unit[:, 4 : 4 + len(misses)] - 1) @ misses / (np.sqrt(2) * metric.sigma)
    left = np.exp(-(bend**2) / 2)
    return overlap.sum(axis=1) * left, (slopes**2).sum(axis=(1, 2)) * left**2 + (overlap.sum(axis=1) * left * bend) ** 2


def _screen_thresholds(height: NDArray, slopes: NDArray, target: float, dismissal: float) -> NDArray:
    """For each further loss, the level that the nearest template of a peak at `target` misses so often.

    Given the peak's height and that it is flat, the template's value is Gaussian about a fraction of it.
    """
    kept = np.exp(-_SHARING_LOSSES)[:, None]
    mean, scatter = target * height * kept, np.sqrt(np.maximum(1 - (height**2 + slopes) * kept**2, 1e-3))
    low, high = np.zeros(len(kept)), np.full(len(kept), target)
    for _ in range(10):
        level = (low + high) / 2
        over = ndtr((level[:, None] - mean) / scatter).mean(axis=1) > dismissal
        low, high = np.where(over, low, level), np.where(over, level, high)
    return low


def target_snr(stack: Stack, threshold: float) -> float:
    """Clipped sums grow slowly once single exposures are significant, so a higher threshold is screened as this."""
    return min(threshold, float(np.clip(2 / np.sqrt(stack.share.max()), 8, 10)))


def followed_snr(snr: float, sigma: float) -> float:
    """What follow-up gives for a refined `snr`. It interpolates, which costs more of a narrow peak, and clips."""
    return snr * (0.97 - min(0.15, 0.012 / sigma**4))


def choose_lattice(
    stack: Stack, metric: Metric, space: Space, threshold: float, detection: Detection, lowering: float
) -> Lattice:
    """The screen's threshold will be times `lowering` for most tracks, as they are trailed."""
    target, sigma = target_snr(stack, threshold), metric.sigma
    unit = max(1, int(sigma / 1.3))
    cells = np.array([1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 22, 28])[:, None]
    wanted = {*np.geomspace(2, 100, 18).astype(int), *(nights_of(stack.hours)[-1] + 1) * np.arange(1, 4)} - {1}
    binnings = [bin_times(stack.hours, stack.share, int(n)) for n in sorted(wanted) if n <= 100]
    counts = np.array([len(starts) for starts, _, _ in binnings])
    within = np.array([max(stack.share @ stack.hours**2 - share @ hours**2, 0) for _, hours, share in binnings])
    best, bent = None, space.bends.size > 0
    follow_cost = len(stack) * _FOLLOW_COST * (1 + bent) / lowering**4  # A trail is sampled at several points.
    for phases, spacing in product((1, 2, 3), (0.4, 0.7, 1.0, 1.15, 1.3, 1.45, 1.6, 1.8, 2.0, 2.2, 2.5)):
        stride, step = unit * phases, spacing * sigma / metric.spread_h
        height, slopes = _nearest_template(metric, stride, step, space.misses.max(axis=0))
        # Offsets are rounded twice, and every template of a cell crosses a segment as the cell's middle does.
        blur = unit**2 / 3 + step**2 * (cells**2 - 1) * (1 + ROW_SPACING**2) / 12 * within
        loss = np.log1p(blur / (4 * sigma**2)) + FILTER_LOSS
        level = np.interp(loss, _SHARING_LOSSES, _screen_thresholds(height, slopes, target, detection.dismissal))
        templates = sum(part.area(COVERING_RADIUS * step) for part in space.parts) / (ROW_SPACING * step**2)
        n_cells = len(space.parts) * (np.sqrt(templates / len(space.parts)) / cells + 0.6 * (1 - 1 / cells)) ** 2
        border = 1 + (cells - 1) * step * metric.spread_h / stride / 50
        cost = n_cells * len(stack) / unit**2 * border * _SEGMENT_COST
        cost = cost + templates / stride**2 * (counts * _TRACK_COST + ndtr(-level * lowering) * follow_cost)
        mismatch, worst = (1 - each * np.exp(-loss) for each in (height.mean(), np.quantile(height, 0.005)))
        # Where pixels are too coarse for the budget, the finest lattice is the nearest to it.
        rank = np.maximum((worst if bent else mismatch) - detection.mismatch_budget(bent), 0).round(2) * 1e30 + cost
        row, column = np.unravel_index(rank.argmin(), rank.shape)
        if best is None or rank[row, column] < best[0]:
            best = (
                rank[row, column],
                Lattice(
                    unit=unit,
                    phases=phases,
                    step=step,
                    cell=int(cells[row, 0]),
                    segments=np.append(binnings[column][0], len(stack)),
                    threshold=float(level[row, column]),
                    clip=float(np.clip(target * np.sqrt(stack.share.max()) + 2.5, 4, LINEAR_SNR)),
                    mismatch=float(mismatch[row, column]),
                    worst_mismatch=float(worst[row, column]),
                    templates=templates,
                    seconds_per_pixel=float(cost[row, column]),
                ),
            )
    assert best is not None
    return best[1]
