"""Which unusual sources can be claimed, from any table of scores (ECAD: Verma 2026, doi 10.5281/zenodo.23883469).

A view is one score of one source, and a higher score is more unusual. It belongs to a group, a set of observations
that shares no artefact with another, and to a stratum of observing conditions. The reference holds views of ordinary
sources, which must have gone through any selection that the tested ones did.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from astropy.table import QTable
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree

from xstack.errors import InputError

__all__ = [
    "ClassTest",
    "assess",
    "benjamini_hochberg",
    "class_p",
    "conformal_p",
    "partial_conjunction",
    "view_p",
    "with_outside",
]

_REPEAT_FDR = 0.05  # among sources that seem to repeat, if groups are independent


class ClassTest(NamedTuple):
    """`p` has a row for each candidate and a column for each of `classes`."""

    classes: list
    p: NDArray
    unexplained: NDArray
    notes: list[str]


def conformal_p(
    scores: ArrayLike, reference: ArrayLike, strata: ArrayLike | None = None, reference_strata: ArrayLike | None = None
) -> NDArray:
    """(1 + reference scores at least as high) / (1 + reference scores), within each score's stratum.

    A NaN score gives 1, as does an empty stratum. A NaN in the reference is left out.

    >>> conformal_p([0.5, 2.0, 9.0], [1.0, 2.0, 3.0]).tolist()
    [1.0, 0.75, 0.25]
    """
    scores, reference = _numbers(scores, "scores"), _numbers(reference, "reference")
    if strata is None and reference_strata is None:
        strata, reference_strata = np.zeros(len(scores), int), np.zeros(len(reference), int)
    if strata is None or reference_strata is None:
        raise InputError("Only one of strata and reference_strata is given. Give both, or neither.")
    strata, reference_strata = _labels(strata, "strata"), _labels(reference_strata, "reference_strata")
    _check_lengths(scores=scores, strata=strata)
    _check_lengths(reference=reference, reference_strata=reference_strata)
    return _calibrate(scores, strata, reference, reference_strata).p


def partial_conjunction(
    p: ArrayLike, source: ArrayLike, group: ArrayLike, *, least: int = 2
) -> tuple[NDArray, NDArray]:
    """The sources in order of first appearance, and the p-value that each is unusual in `least` groups or more.

    It is (n - least + 1) times the `least`-th smallest of a source's n group p-values, which holds under any
    dependence. Views in one group are combined by Bonferroni. A NaN marks a view that failed the gate.

    >>> partial_conjunction([0.001, 0.01, 0.9], ["a", "a", "a"], [1, 2, 3])[1].tolist()
    [0.02]
    """
    p, source, group = _probabilities(p), _labels(source, "source"), _labels(group, "group")
    _check_lengths(p=p, source=source, group=group)
    _check_count(least, "least")
    groups = _Groups(source, group, ~np.isnan(p))
    return groups.sources, np.minimum(groups.conjunction(p, least), 1)


def benjamini_hochberg(p: ArrayLike) -> NDArray:
    """Adjusted p-values: claiming those at or below q holds the false discovery rate to q. A NaN counts as 1.

    >>> benjamini_hochberg([0.01, 0.5, 0.02, 1.0]).round(2).tolist()
    [0.04, 0.67, 0.04, 1.0]
    """
    p = np.nan_to_num(_probabilities(p), nan=1.0)
    order, adjusted = np.argsort(p), np.empty(len(p))
    adjusted[order] = np.minimum.accumulate(_over_rank(p[order])[::-1])[::-1]
    return adjusted


def view_p(views: Any, reference: Any, *, least_quality: float = 0.0) -> NDArray:
    """The conformal p-value of each row of `views`, or NaN where it fails the gate. Tables are as for `assess`."""
    return _gate_and_calibrate(views, reference, least_quality, ())[1].p


def assess(
    views: Any, reference: Any, *, fdr: float = 0.1, least_quality: float = 0.0, contamination: float | None = None
) -> QTable:
    """Give each source a level: 1 if unusual in at least one group and 2 if in two, each at false discovery rate `fdr`.

    `views` has columns source, group, stratum and score, and `reference` has stratum and score. Where both have a
    quality, views below `least_quality` carry no evidence. `contamination` is the share of the reference known to be
    unusual itself. `meta["notes"]` says when the reference is too small or too impure to support a claim.
    """
    if not 0 < fdr < 1:
        raise InputError(f"fdr is {fdr}. Give a share between 0 and 1, such as 0.1.")
    if contamination is not None and not 0 <= contamination <= 1:
        raise InputError(f"contamination is {contamination}. Give a share from 0 to 1, or None if it is not known.")
    columns, ranked = _gate_and_calibrate(views, reference, least_quality, ("source", "group"))
    groups = _Groups(columns["source"], columns["group"], ~np.isnan(ranked.p))
    p_l1, p_l2 = (np.minimum(groups.conjunction(ranked.p, least), 1) for least in (1, 2))
    q_l1, q_l2 = benjamini_hochberg(p_l1), benjamini_hochberg(p_l2)
    found = q_l2 <= fdr
    resolution, unresolved = _resolution(groups, ranked, found, fdr)
    purity = _purity(groups, found | unresolved, fdr, contamination)
    notes = _resolution_notes(resolution, groups, ranked, fdr)
    notes += _purity_notes(purity, groups, p_l2, found | unresolved)
    return QTable(
        [groups.sources, groups.count, p_l1, p_l2, q_l1, q_l2, np.where(found, 2, q_l1 <= fdr)],
        names=["source", "n_groups", "p_l1", "p_l2", "q_l1", "q_l2", "level"],
        meta={
            "fdr": float(fdr),
            "tests": len(found),
            "strata": ranked.strata,
            "resolution": resolution,
            "purity": purity,
            "notes": notes,
        },
    )


def class_p(
    features: ArrayLike, examples: ArrayLike, labels: ArrayLike, *, alpha: float = 0.05, neighbours: int = 5
) -> ClassTest:
    """Test each row of `features` against every class of the labelled `examples`.

    Half of a class gives the distance to its k-th nearest member, in units of its own spread, and the other half
    calibrates that distance. A member of a known class is called unexplained with chance `alpha` at most.
    """
    features, examples = _points(features, "features"), _points(examples, "examples")
    labels = _labels(labels, "labels")
    _check_lengths(examples=examples, labels=labels)
    _check_count(neighbours, "neighbours")
    if not 0 < alpha < 1:
        raise InputError(f"alpha is {alpha}. Give a share between 0 and 1, such as 0.05.")
    if not len(examples) or not np.isfinite(examples).all():
        raise InputError("examples is empty or has missing values. Give complete examples of at least one class.")
    if len(features) and features.shape[1] != examples.shape[1]:
        raise InputError(f"features has {features.shape[1]} columns and examples {examples.shape[1]}. Give the same.")
    classes, codes = _in_order(labels)
    # A candidate that was not measured cannot be told from any class.
    p, measured, notes = np.ones((len(features), len(classes))), np.isfinite(features).all(axis=1), []
    for code, name in enumerate(classes.tolist()):
        # Catalogues come sorted, and the halves must be alike.
        members = np.random.default_rng(0).permutation(examples[codes == code])
        held, fitted = np.split(members, [len(members) // 2])
        if 1 / (len(held) + 1) > alpha:
            notes.append(
                f"Class {name} has {len(members)} examples and needs {2 * math.ceil(1 / alpha - 1)} to reject "
                f"anything at {alpha:g}, so no candidate can be called unexplained."
            )
        if measured.any():
            spread = np.where(np.ptp(fitted, axis=0) > 0, fitted.std(axis=0), 1)
            points = np.concatenate([held, features[measured]]) / spread
            distance = KDTree(fitted / spread).query(points, [min(neighbours, len(fitted))])[0][:, 0]
            p[measured, code] = conformal_p(distance[len(held) :], distance[: len(held)])
    return ClassTest(classes.tolist(), p, p.max(axis=1) <= alpha, notes)


def with_outside(level: ArrayLike, followup: ArrayLike, confirmed: ArrayLike) -> NDArray:
    """Raise L2 to L3 where an independent observation is on record, and that to L4 where a physical confirmation is.

    >>> with_outside([1, 2, 2, 2], [True, False, True, True], [True, True, False, True]).tolist()
    [1, 2, 3, 4]
    """
    level = _numbers(level, "level")
    if not np.isin(level, range(5)).all():
        raise InputError("level holds values other than 0 to 4. Give the level column of assess.")
    followup, confirmed = _record(followup, "followup"), _record(confirmed, "confirmed")
    _check_lengths(level=level, followup=followup, confirmed=confirmed)
    # An L3 or L4 that comes in stands only if its record comes with it.
    return np.where((level >= 2) & followup, 3 + confirmed, np.minimum(level, 2)).astype(int)


class _Ranked(NamedTuple):
    """For each view, its p-value and the size of its stratum's reference; and that size for each stratum."""

    p: NDArray
    size: NDArray
    strata: dict[str, int]


class _Groups:
    """Which of the views that passed the gate share a group, and which groups a source."""

    def __init__(self, source: NDArray, group: NDArray, passed: NDArray) -> None:
        self.sources, codes = _in_order(source)
        names, group = np.unique(group, return_inverse=True)
        keys = codes * len(names) + group
        self.order = np.flatnonzero(passed)[np.argsort(keys[passed])]
        self.starts = np.flatnonzero(np.diff(keys[self.order], prepend=-1))
        self.owner = codes[self.order[self.starts]]
        self.count = np.bincount(self.owner, minlength=len(self.sources))

    def conjunction(self, p: NDArray, least: int) -> NDArray:
        """Not capped at 1, and infinite for a source with too few groups."""
        in_group = np.minimum.reduceat(p[self.order], self.starts) * np.diff(self.starts, append=len(self.order))
        rising = in_group[np.lexsort((in_group, self.owner))]
        enough, first = self.count >= least, np.cumsum(self.count) - self.count
        combined = np.full(len(self.sources), np.inf)
        combined[enough] = (self.count[enough] - least + 1) * rising[first[enough] + least - 1]
        return combined


def _calibrate(scores: NDArray, strata: NDArray, reference: NDArray, reference_strata: NDArray) -> _Ranked:
    # An empty column has a type of its own, which must not turn stratum 1 into 1.0.
    both = [labels for labels in (strata, reference_strata) if len(labels)] or [strata]
    names, codes = np.unique(np.concatenate(both), return_inverse=True)
    known = ~np.isnan(reference)
    ours, theirs = codes[: len(scores)], codes[len(scores) :][known]
    # One sorted list of (stratum, rank) serves any number of strata.
    values, ranks = np.unique(np.concatenate([scores, reference[known]]), return_inverse=True)
    listed = np.sort(theirs * len(values) + ranks[len(scores) :])
    sizes = np.bincount(theirs, minlength=len(names))
    above = np.cumsum(sizes)[ours] - np.searchsorted(listed, ours * len(values) + ranks[: len(scores)])
    p = np.where(np.isnan(scores), 1.0, (1 + above) / (1 + sizes[ours]))
    return _Ranked(p, sizes[ours], dict(zip(map(str, names.tolist()), sizes.tolist(), strict=True)))


def _gate_and_calibrate(
    views: Any, reference: Any, least_quality: float, more: tuple[str, ...]
) -> tuple[dict[str, NDArray], _Ranked]:
    ours, theirs = _columns(views, "views", (*more, "stratum")), _columns(reference, "reference", ("stratum",))
    if ("quality" in ours) != ("quality" in theirs) and len(ours["score"]) and len(theirs["score"]):
        raise InputError("Only one of views and reference has a quality column. Give it in both, or in neither.")
    if math.isnan(least_quality):
        raise InputError("least_quality is NaN. Give the lowest quality that a view may have.")
    if least_quality > 0 and "quality" not in ours and len(ours["score"]):
        raise InputError(f"least_quality is {least_quality}, but there is no quality column. Add one to both tables.")
    passed, kept = (
        table["quality"] >= least_quality if "quality" in table else np.ones(len(table["score"]), bool)
        for table in (ours, theirs)
    )
    ranked = _calibrate(ours["score"], ours["stratum"], np.where(kept, theirs["score"], np.nan), theirs["stratum"])
    return ours, ranked._replace(p=np.where(passed, ranked.p, np.nan))


def _resolution(groups: _Groups, ranked: _Ranked, found: NDArray, fdr: float) -> tuple[dict[str, Any], NDArray]:
    """Whether the size of the reference holds any source back from L2, and which."""
    floor = 1 / (1 + ranked.size)
    possible = np.flatnonzero(_over_rank(np.sort(groups.conjunction(floor, 2))) <= fdr)
    # A source that beats n reference views in two groups has the p-value kappa / (n + 1).
    kappa = groups.conjunction(np.where((ranked.p == floor) & (ranked.size > 0), 1.0, np.inf), 2)
    unresolved, needed = np.isfinite(kappa) & ~found, None
    if unresolved.any():
        needed = math.ceil(kappa[unresolved].max() / (fdr * np.mean(found | unresolved)))
    uncalibrated = (~np.isnan(ranked.p) & (ranked.size == 0)).any()
    return {
        "met": not len(found) or bool(len(possible) and not unresolved.any() and not uncalibrated),
        "least_discoveries": int(possible[0]) + 1 if len(possible) else None,
        "unresolved": int(unresolved.sum()),
        "views_needed": needed,
    }, unresolved


def _resolution_notes(resolution: dict[str, Any], groups: _Groups, ranked: _Ranked, fdr: float) -> list[str]:
    if resolution["met"]:
        return []
    notes = []
    if uncalibrated := np.sum(~np.isnan(ranked.p) & (ranked.size == 0)):
        notes.append(f"The reference is empty in the strata of {uncalibrated} of the views, so they carry no evidence.")
    if resolution["unresolved"]:
        notes.append(
            f"The reference is too small: {resolution['unresolved']} of {len(groups.sources)} sources beat all of it "
            f"in two groups and still miss L2 at a false discovery rate of {fdr:g}. "
            f"That takes {resolution['views_needed']} reference views in each stratum."
        )
    elif groups.count.max() < 2:
        notes.append("No source has views that pass the gate in two groups, so none can reach L2.")
    elif resolution["least_discoveries"] is None:
        notes.append(f"The reference is too small for any source to reach L2 at a false discovery rate of {fdr:g}.")
    return notes


def _purity(groups: _Groups, unusual: NDArray, fdr: float, contamination: float | None) -> dict[str, Any]:
    kappa = np.median(groups.count[groups.count > 1] - 1) if (groups.count > 1).any() else 2
    limit = float(fdr * max(unusual.sum(), 1) / max(len(unusual), 1) / kappa)
    if contamination is None:
        return {"met": None, "limit": limit, "contamination": None}
    return {"met": bool(contamination <= limit), "limit": limit, "contamination": float(contamination)}


def _purity_notes(purity: dict[str, Any], groups: _Groups, p_l2: NDArray, unusual: NDArray) -> list[str]:
    if purity["met"] is False:
        return [
            f"The reference is too impure: a share {purity['contamination']:.2g} of it is unusual, and above "
            f"{purity['limit']:.2g} that hides real sources. Clean it; more of the same will not help."
        ]
    # Scores cannot tell a contaminant from an ordinary tail. But the sources that one hides still repeat: their second
    # group is higher than independent groups would give. That is a warning and no verdict, as groups may be dependent.
    n = groups.count
    chance = np.where(p_l2 < 1, n * (n - 1) / 2 * (p_l2 / np.maximum(n - 1, 1)) ** 2, 1)
    hidden = np.sum((benjamini_hochberg(np.minimum(chance, 1)) <= _REPEAT_FDR) & ~unusual)
    if purity["met"] or hidden <= max(unusual.sum(), 2):
        return []
    return [
        f"{hidden} sources score high in two groups, but miss L2 because reference views score as high. "
        "They may be too faint to claim, or the reference may be impure: look at its highest views."
    ]


def _over_rank(rising: NDArray) -> NDArray:
    return rising * len(rising) / np.arange(1, len(rising) + 1)


def _in_order(labels: NDArray) -> tuple[NDArray, NDArray]:
    """The distinct labels in order of first appearance, and where each label is among them."""
    names, first, codes = np.unique(labels, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return names[order], np.argsort(order)[codes]


def _columns(table: Any, what: str, labels: tuple[str, ...]) -> dict[str, NDArray]:
    if not hasattr(table, "keys"):
        raise InputError(f"{what} is a {type(table).__name__}. Give an astropy Table, a DataFrame or a dict of arrays.")
    names, needed = list(table.keys()), (*labels, "score")
    if not names:
        return {name: np.empty(0) for name in needed}
    if missing := [name for name in needed if name not in names]:
        raise InputError(f"{what} has no column {', '.join(missing)}. Give it the columns {', '.join(needed)}.")
    columns = {name: _labels(table[name], f"{what}[{name}]") for name in labels}
    columns |= {name: _numbers(table[name], f"{what}[{name}]") for name in ("score", "quality") if name in names}
    _check_lengths(**{f"{what}[{name}]": column for name, column in columns.items()})
    return columns


def _floats(values: Any, what: str) -> NDArray:
    try:
        return np.where(np.ma.getmask(values), np.nan, np.asarray(values, float))
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} does not hold numbers ({error}). Give numbers, with NaN for missing ones.") from error


def _flat(values: NDArray, what: str) -> NDArray:
    if values.ndim != 1:
        raise InputError(f"{what} has shape {values.shape}. Give one value for each row.")
    return values


def _numbers(values: Any, what: str) -> NDArray:
    return _flat(_floats(values, what), what)


def _points(values: Any, what: str) -> NDArray:
    points = _floats(values, what)
    if points.ndim not in (1, 2):
        raise InputError(f"{what} has shape {points.shape}. Give a row for each object and a column for each feature.")
    return points if points.ndim == 2 else points[:, None]


def _probabilities(values: Any) -> NDArray:
    p = _numbers(values, "p")
    if ((p < 0) | (p > 1)).any():
        raise InputError("p holds values outside 0 to 1. Turn scores into p-values with conformal_p.")
    return p


def _labels(values: Any, what: str) -> NDArray:
    labels = _flat(np.asarray(values), what)
    if labels.dtype.kind == "O":
        whole = all(isinstance(label, str | bytes | int | np.integer) for label in labels)
    else:
        whole = labels.dtype.kind != "f" or not np.isnan(labels).any()
    if not whole or np.any(np.ma.getmask(values)):
        raise InputError(f"{what} has missing or unusable labels. Give every row a name or a number.")
    # FITS tables hold bytes and DataFrames objects, and both must match text.
    return labels.astype(str) if labels.dtype.kind in "OS" else labels


def _record(values: Any, what: str) -> NDArray:
    record = _flat(np.asarray(values), what)
    if len(record) and record.dtype != bool:
        raise InputError(f"{what} holds {record.dtype} values. Give True where the evidence is on record, else False.")
    return record.astype(bool) & ~np.ma.getmask(values)


def _check_lengths(**columns: NDArray) -> None:
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
        raise InputError(f"Lengths differ: {lengths}. Give one value for each row.")


def _check_count(value: int, what: str) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise InputError(f"{what} is {value}. Give a whole number, 1 or more.")
