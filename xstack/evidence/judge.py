"""Compare a search's tracks with its nulls': the threshold, the false tracks at each score, and the levels."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from astropy.table import QTable
from numpy.typing import NDArray
from scipy.stats import binom

from xstack.cube.stack import Stack
from xstack.engine.plan import Cuts
from xstack.evidence import ecad
from xstack.evidence.nulls import CANNOT_SEE, REAL, kind_of
from xstack.evidence.tail import Tail
from xstack.evidence.thirds import GROUPS, LEAST_SHARE, views_of
from xstack.settings import DEFAULT_FALSE_ALARM, DEFAULT_FDR, Detection

_BLIND = 0.01  # A kind of null is left out if the chance of its finding so few of another's tracks is under this.
_CURVE_POINTS = 40


@dataclass(frozen=True)
class Comparison:
    """What `nulls.trace` returned, for a search that had nulls."""

    tracks: NDArray
    volumes: NDArray
    removed: NDArray
    cuts: Cuts
    detection: Detection

    @cached_property
    def worth(self) -> NDArray:
        """How many real searches each run counts as. Other times make more or fewer independent tracks."""
        return self.volumes / self.volumes[REAL]

    @cached_property
    def vetted(self) -> NDArray:
        """Which tracks, of any run, came through the whole selection."""
        return (self.tracks["flags"] == 0) & (self.tracks["snr"] >= self.cuts.floor)

    @cached_property
    def pooled(self) -> NDArray:
        """Which runs make the reference. Each kind is blind to something, so one that finds far fewer is left out."""
        kinds, names = np.array([kind_of(run) for run in range(len(self.worth))]), np.array(list(CANNOT_SEE))
        counts = np.bincount(self.tracks["run"][self.vetted], minlength=len(kinds))
        count, worth = ((kinds == names[:, None]) @ each for each in (counts, self.worth))
        most = np.argmax(count / np.maximum(worth, 1e-30))
        chance = binom.cdf(count, count + count[most], worth / np.maximum(worth + worth[most], 1e-30))
        return np.isin(kinds, names[chance >= _BLIND]) & (self.worth > 0)

    @cached_property
    def is_reference(self) -> NDArray:
        return self.vetted & self.pooled[self.tracks["run"]]

    @cached_property
    def tail(self) -> Tail:
        scores = -np.sort(-self.tracks["snr"][self.is_reference])
        return Tail(scores, float(self.worth @ self.pooled), self.cuts.volume, self.cuts.floor)

    @cached_property
    def threshold(self) -> float:
        given, false_alarm = self.detection.threshold, self.detection.false_alarm or DEFAULT_FALSE_ALARM
        return given or self.tail.threshold(false_alarm, self.cuts.threshold)

    def false_tracks(self, snr: NDArray) -> dict[str, NDArray]:
        """Columns for tracks of these scores. The nulls say nothing of one under the floor."""
        level = np.maximum(snr, self.cuts.floor)
        values = np.where(snr >= level, [self.tail.expected(level), *self.tail.interval(level)], np.nan)
        named = dict(zip(("false_tracks", "false_tracks_low", "false_tracks_high"), values, strict=True))
        return {**named, "extrapolated": self.tail.count(snr) == 0}

    def summary(self) -> dict[str, Any]:
        tail, runs = self.tail, np.flatnonzero(self.worth)[1:]
        scores = [self.tracks["snr"][self.vetted & (self.tracks["run"] == run)] for run in runs]
        snr = np.geomspace(tail.floor, 1.15 * max(self.threshold, tail.scores.max(initial=0)), _CURVE_POINTS)
        return {
            "runs": [
                {
                    "kind": kind_of(run),
                    "tracks": len(each),
                    "highest": float(each.max()) if len(each) else None,
                    "searches": float(self.worth[run]),
                    "pooled": bool(self.pooled[run]),
                }
                for run, each in zip(runs, scores, strict=True)
            ],
            "floor": tail.floor,
            "gaussian_threshold": None if self.detection.threshold else self.cuts.threshold,
            "extrapolated": bool(tail.count(self.threshold) == 0),
            "certified_false_alarm": float(-np.expm1(-tail.interval(np.array(self.threshold))[1])),
            "movers_removed": len(self.removed),
            "cannot_see": {kind_of(run): CANNOT_SEE[kind_of(run)] for run in runs},
            "curve": {
                name: [float(f"{value:.4g}") for value in values]
                for name, values in (("snr", snr), ("fitted", tail.expected(snr)), ("gaussian", tail.gaussian(snr)))
            },
        }

    def levels(self, stack: Stack) -> tuple[QTable, NDArray]:
        """`ecad.assess` of the real tracks that are vetted, by their index, and every track's p-value in each view.

        All of them are tests, down to the floor, however few are then listed: the reference was cut no higher.
        """
        views, tested = views_of(self.tracks, stack), np.flatnonzero(self.vetted & (self.tracks["run"] == REAL))
        ours, reference = (
            {name: each[rows].ravel() for name, each in views.items()} for rows in (tested, self.is_reference)
        )
        ours.update(source=np.repeat(tested, GROUPS), group=np.tile(np.arange(GROUPS), len(tested)))
        p = np.full((len(self.tracks), GROUPS), np.nan)
        p[tested] = ecad.view_p(ours, reference, least_quality=LEAST_SHARE).reshape(-1, GROUPS)
        return ecad.assess(ours, reference, fdr=self.detection.fdr or DEFAULT_FDR, least_quality=LEAST_SHARE), p
