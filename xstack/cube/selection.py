"""Which of a set of files belong in one stack, by their headers."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from xstack.cube.frame import SCIENCE, Frame, night_numbers
from xstack.errors import InputError

_MISDATED_DAYS = 100
_FASTEST = np.radians(5)  # a day
_PAIR_RATE, _PAIR_APART = np.radians([0.35, 3])  # Two nights show no path, so they must fit a main-belt asteroid.
MAIN_SHARE = 0.75  # of the exposures. With less, no one field is plainly the one that was meant.


def require_enough(frames: list[Frame]) -> list[Frame]:
    """Return the usable exposures, or say why no stack can be made of them."""
    science = [frame for frame in frames if frame.kind == SCIENCE]
    if not science:
        raise InputError(f"{frames[0].name} is a {frames[0].kind}, and none of the input is an exposure of the sky.")
    usable = [frame for frame in science if not frame.problem]
    failed = [frame for frame in science if frame.problem]
    if len(usable) < 2 and not failed:
        raise InputError(f"{science[0].name} is the only exposure. Finding motion takes at least two.")
    if len(usable) < 2 or len(failed) > 2 * len(usable):
        causes = Counter(frame.problem[:20] for frame in failed)
        example = max(failed, key=lambda frame: causes[frame.problem[:20]])
        count = f" Only {len(usable)} of the {len(science)} files can be used." if len(science) > 1 else ""
        raise InputError(f"{example.name}: {example.problem}{count}")
    if usable[0].mjd_utc == usable[-1].mjd_utc:
        raise InputError(
            f"Every exposure has the same time, MJD {usable[0].mjd_utc}. Name the right keyword with --time-key."
        )
    return usable


def main_field(groups: Sequence[list[Frame]]) -> int:
    """Which group of exposures to stack. A lone stray is no rival, but a second field makes that an error."""
    ranked = sorted(groups, key=len, reverse=True)
    if len(ranked[0]) >= max(2, MAIN_SHARE * sum(len(group) for group in ranked if len(group) > 1)):
        return next(index for index, group in enumerate(groups) if group is ranked[0])
    shown = "; ".join(
        f"{len(group)} from {group[0].name}"
        + (f" at RA {group[0].ra:.3f}, Dec {group[0].dec:+.3f}" if group[0].wcs else "")
        for group in ranked[:4]
    )
    raise InputError(
        f"The exposures show {len(ranked)} unrelated fields of sky, which cannot be stacked "
        f"({shown}{'; ...' * (len(ranked) > 4)}). Give one field's files at a time, or a recipe with a field for each."
    )


def _follows_something(vectors: NDArray, mjd: NDArray, size: float) -> bool:
    """Whether the pointing moves steadily, as when the telescope tracks a fast object."""
    if len(mjd) < 4 or np.ptp(mjd) == 0:
        return False
    terms = np.vander((mjd - mjd.mean()) / np.ptp(mjd), 2 + (len(mjd) > 8))
    return bool(np.abs(terms @ np.linalg.lstsq(terms, vectors)[0] - vectors).max() < size / 3)


def _nightly_links(vectors: NDArray, mjd: NDArray, nights: NDArray, labels: NDArray, size: float) -> list[NDArray]:
    """Pairs of exposures on nights between which the pointing moved at a steady rate. A stray night is passed over."""
    members = [np.flatnonzero(nights == night) for night in np.unique(nights)]
    mains = [each[labels[each] == np.bincount(labels[each]).argmax()] for each in members]
    stops = np.array([each[len(each) // 2] for each in mains])
    if len(stops) == 2:
        near = np.linalg.norm(np.diff(vectors[stops], axis=0)) < min(_PAIR_RATE * np.ptp(mjd[stops]), _PAIR_APART)
        return [stops] if near else []
    links = []
    for first, stop in enumerate(stops):
        for later in combinations(stops[first + 1 : first + 4], 2):
            days = np.diff(mjd[three := np.array([stop, *later])])
            rates = np.diff(vectors[three], axis=0) / days[:, None]
            speed = np.linalg.norm(rates, axis=1).max()
            if speed < _FASTEST and np.linalg.norm(rates[1] - rates[0]) < 0.4 * speed + size / 3 / days.min():
                links += [three[:2], three[1:]]
    return links


def _components(pairs: NDArray, count: int) -> NDArray:
    return connected_components(coo_array((np.ones(len(pairs)), pairs.T), shape=(count, count)), directed=False)[1]


def set_aside_other_fields(frames: list[Frame]) -> None:
    """Exposures are of one field if a chain of overlaps joins them, or a pointing that follows its targets."""
    located = [frame for frame in frames if frame.wcs]
    if len(located) < 2:
        return
    ra, dec = np.radians(np.array([[frame.ra, frame.dec] for frame in located], float)).T
    vectors = np.column_stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)])
    areas = [
        sum(np.hypot(*chip.shape) ** 2 * (chip.arcsec_per_px or 0) ** 2 for chip in frame.chips) for frame in located
    ]
    size = float(np.radians(np.sqrt(np.median(areas)) / 3600))
    _, first, place = np.unique((vectors / size * 8).round(), axis=0, return_index=True, return_inverse=True)
    pairs = KDTree(vectors[first]).query_pairs(size, output_type="ndarray")
    labels, mjd = _components(pairs, len(first))[place], np.array([frame.mjd_utc for frame in located])
    if not labels.any() or _follows_something(vectors, mjd, size):
        return
    links = np.array(_nightly_links(vectors, mjd, night_numbers(located), labels, size), int).reshape(-1, 2)
    labels = _components(labels[links], labels.max() + 1)[labels]
    groups: list[list[Frame]] = [[] for _ in range(labels.max() + 1)]
    for frame, label in zip(located, labels, strict=True):
        groups[label].append(frame)
    outside = labels != main_field(groups)
    apart = np.degrees(2 * np.arcsin(np.minimum(KDTree(vectors[~outside]).query(vectors[outside])[0] / 2, 1)))
    for index, degrees in zip(np.flatnonzero(outside), apart, strict=True):
        located[index].problem = f"points {degrees:.2f} degrees from the other exposures, at another field."


def set_aside_misdated(frames: list[Frame]) -> None:
    """Set aside an exposure whose time is far from all the others', as after a clock's reset."""
    mjd = np.array([frame.mjd_utc for frame in frames], float)
    low, middle, high = np.quantile(mjd, [0.25, 0.5, 0.75], method="nearest")
    far = np.abs(mjd - middle) > max(_MISDATED_DAYS, 20 * (high - low))
    for index in np.flatnonzero(far) if len(frames) > 3 else ():
        frames[index].problem = f"its time is {abs(mjd[index] - middle):.0f} days from that of most exposures."


def select(frames: list[Frame]) -> list[Frame]:
    """The exposures that the headers give no cause to leave out."""
    set_aside_other_fields(require_enough(frames))
    set_aside_misdated(require_enough(frames))
    for frame in require_enough(frames):
        if len(frame.chips) > 1 and not all(chip.wcs for chip in frame.chips):
            frame.chips = [chip for chip in frame.chips if chip.wcs] or frame.chips[:1]
            frame.notes.append(f"only {len(frame.chips)} of its images can be placed without a WCS on each (see --hdu)")
    return require_enough(frames)
