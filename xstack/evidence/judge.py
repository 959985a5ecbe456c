"""Compare a search's tracks with its nulls': the threshold, the false tracks at each score, and the levels."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from astropy.table import QTable
from numpy.typing import NDArray

from xstack.cube.stack import Stack
from xstack.engine.plan import Cuts
from xstack.evidence import ecad
from xstack.evidence.nulls import CANNOT_SEE, REAL, kind_of
from xstack.evidence.tail import Tail
from xstack.evidence.thirds import GROUPS, LEAST_SHARE, shows_motion, views_of
from xstack.settings import DEFAULT_FALSE_ALARM, DEFAULT_FDR, Detection

_BLIND = 1 / 4  # A kind of null that finds under this share of another's tracks is left out.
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
    def _rates(self) -> tuple[NDArray, float]:
        """Tracks per search in each run's kind of null, and the most in any kind. Each is eased by its error."""
        kinds = np.array([kind_of(run) for run in range(len(self.worth))])
        alike = (kinds[:, None] == kinds)[1:]
        count = alike @ np.bincount(self.tracks["run"][self.vetted], minlength=len(kinds))
        worth = np.maximum(alike @ self.worth, 1e-30)
        return (count + 2 * np.sqrt(count) + 2) / worth, float(((count - np.sqrt(count)) / worth).max())

    @cached_property
    def pooled(self) -> NDArray:
        """Which runs make the reference. Each kind is blind to something, so one that finds far fewer is left out."""
        rates, most = self._rates
        return np.append(False, rates >= _BLIND * most) & (self.worth > 0)

    @cached_property
    def is_reference(self) -> NDArray:
        return self.vetted & self.pooled[self.tracks["run"]]

    @cached_property
    def tail(self) -> Tail:
        scores = -np.sort(-self.tracks["snr"][self.is_reference])
        searches, most = float(self.worth @ self.pooled), self._rates[1]
        # The pool gives the tail's shape, and the kind that sees most gives its height.
        return Tail(scores, min(searches, len(scores) / most if most else np.inf), self.cuts.volume, self.cuts.floor)

    @cached_property
    def threshold(self) -> float:
        given, false_alarm = self.detection.threshold, self.detection.false_alarm or DEFAULT_FALSE_ALARM
        return given or self.tail.threshold(false_alarm, self.cuts.threshold)

    def false_tracks(self) -> dict[str, NDArray]:
        """Columns for every track. The nulls say nothing of one that fails the vetting."""
        snr = np.maximum(self.tracks["snr"], self.cuts.floor)
        values = np.where(self.vetted, [self.tail.expected(snr), *self.tail.interval(snr)], np.nan)
        named = dict(zip(("false_tracks", "false_tracks_low", "false_tracks_high"), values, strict=True))
        return {**named, "extrapolated": self.vetted & (self.tail.count(snr) == 0)}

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
            "searches": tail.searches,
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
        ours.update(
            source=np.repeat(tested, GROUPS),
            group=np.outer(shows_motion(self.tracks[tested], stack), np.arange(GROUPS)).ravel(),
        )
        p = np.full((len(self.tracks), GROUPS), np.nan)
        p[tested] = ecad.view_p(ours, reference, least_quality=LEAST_SHARE).reshape(-1, GROUPS)
        return ecad.assess(ours, reference, fdr=self.detection.fdr or DEFAULT_FDR, least_quality=LEAST_SHARE), p
