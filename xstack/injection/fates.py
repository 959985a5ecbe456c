"""Which fakes a search gave back, and the stage at which each of the others was lost."""

from dataclasses import dataclass, field

import numpy as np
import xxhash
from numpy.typing import NDArray
from scipy.spatial import KDTree

from xstack.candidates.follow import climb, track_dtype
from xstack.candidates.peel import COVERED, crossing_dtype
from xstack.candidates.surroundings import cutouts_along
from xstack.candidates.vet import Flag, names
from xstack.cube.stack import Stack
from xstack.injection.field import on_detector
from xstack.injection.proposal import snr_per_count
from xstack.injection.view import sway
from xstack.likelihood.codes import FULL_ROOT
from xstack.motion.linear import LineSpace
from xstack.motion.paths import basis, positions, speed
from xstack.stages import Context, Found, batches, refine_tracks
from xstack.tasks import Runner
from xstack.workspace import Arrays

MATCH_FWHM = 1.5
_FAKES_PER_TASK = 128
_DOUBT = 1.2  # Refinement may raise the S/N in the likelihood images by up to this.
_NOTABLE_LOSS = 0.1  # of a track's information
MEASURED = ("state", "snr", "flux", "flux_err")


@dataclass(frozen=True)
class _Probe:
    digest: str  # names the task in the ledger
    states: NDArray = field(repr=False)
    known: NDArray = field(repr=False)  # the refined S/N, where the search has one


def _seen(stack: Stack, states: NDArray) -> NDArray:
    """(track, exposure): whether it is on the detector."""
    places = (states @ matrix.T for matrix in basis(stack))
    return np.column_stack([on_detector(stack, index, xy) for index, xy in enumerate(places)])


def match(stack: Stack, states: NDArray, seen: NDArray, tracks: NDArray) -> NDArray:
    """For each fake, the nearest track that is close to it when it is first and last `seen`, or -1."""
    best = np.full(len(states), -1)
    if len(tracks) == 0:
        return best
    ends, matrices = np.column_stack([seen.argmax(axis=1), -1 - seen[:, ::-1].argmax(axis=1)]), basis(stack)
    limit = MATCH_FWHM * stack.fwhm + speed(states) * np.median(stack.exposure_h) / 2
    for first in np.unique(ends[:, 0]):
        group = np.flatnonzero((ends[:, 0] == first) & seen.any(axis=1))
        tree = KDTree(tracks["state"] @ matrices[first].T)
        for k, near in zip(group, tree.query_ball_point(states[group] @ matrices[first].T, limit[group]), strict=True):
            if near:
                miss = np.linalg.norm(matrices[ends[k]] @ (tracks["state"][near] - states[k]).T, axis=1).max(axis=0)
                best[k] = near[miss.argmin()] if miss.min() < limit[k] else -1
    return best


def _probe(context: Context, task: _Probe) -> Arrays:
    """Look where each fake is known to be: the S/N that refinement gives there, and each exposure's weight."""
    night, stack = context.night, context.images.model.stack
    tracks, weights = np.zeros(len(task.states), track_dtype(stack)), np.empty((len(task.states), len(stack)))
    reach = 3 * night.sigma + np.abs(task.states[:, 2:4]).max() * night.exposure_h.max() / 2
    for k, cutouts in enumerate(cutouts_along(context.images, task.states, reach)):
        middle = cutouts.values.reshape(len(stack), -1)[:, cutouts.values.size // len(stack) // 2]
        weights[k] = ((middle >> 8) / FULL_ROOT) ** 2 / (1 if stack.differenced else 1 - stack.share)
        tracks[k] = climb(cutouts, night, task.states[k])
    snr = np.where(np.isnan(task.known), tracks["snr"], task.known)
    if (close := np.isnan(task.known) & (snr > context.design.threshold - _DOUBT)).any():
        refined = refine_tracks(context, tracks[close], np.zeros(close.sum(), crossing_dtype(len(stack))))
        snr[close], tracks["state"][close] = refined["snr"], refined["state"]
    moved = np.linalg.norm(positions(tracks["state"] - task.states, stack), axis=2) @ stack.share
    snr[np.isnan(task.known) & (moved > MATCH_FWHM * stack.fwhm / 2)] = np.nan  # That was another source's light.
    return {
        "snr": snr,
        "clipped": tracks["snr"],
        "weight": np.minimum(weights, 1) @ stack.share,
        "count": np.count_nonzero(weights, axis=1),
    }


def _overshadowed(stack: Stack, states: NDArray, snr: NDArray, followed: NDArray) -> NDArray:
    """Whether stronger tracks, which are erased first, cover a notable part of each fake."""
    both = np.concatenate([states, followed["state"]])
    reach = 2 * (speed(both) * np.abs(stack.hours).max() + sway(both, stack)).max(initial=0)
    reach += followed["radius"].max(initial=0)
    tree, hidden = KDTree(followed["state"][:, :2]), np.zeros(len(states), bool)
    for k, state in enumerate(states):
        near = followed[tree.query_ball_point(state[:2], reach)]
        near = near[near["snr"] > 0.8 * snr[k]]
        covered = np.linalg.norm(positions(near["state"] - state, stack), axis=2) < near["radius"][:, None]
        hidden[k] = stack.share @ covered.any(axis=0) > _NOTABLE_LOSS
    return hidden


def _why_unseen(found: Found, fakes: NDArray, seen: NDArray, runner: Runner) -> NDArray:
    """The stage that lost each of some fakes, none of which has a row in the table."""
    context, states = found.context, fakes["state"]
    model, design = context.images.model, context.design
    stack, threshold, rows = model.stack, design.threshold, match(model.stack, states, seen, found.refined)
    alone = np.append(~(found.refined["crossing"]["shadow"] == COVERED).any(axis=1), False)
    known = np.where(alone[rows], np.append(found.refined["snr"], np.nan)[rows], np.nan)
    parts = batches(stack, states, -(-len(states) // _FAKES_PER_TASK))
    tasks = [
        _Probe(xxhash.xxh3_128_hexdigest(states[k].tobytes() + known[k].tobytes()), states[k], known[k]) for k in parts
    ]
    results = runner.map("Tracing lost fakes", _probe, context, tasks)
    snr, clipped, weight, count = (
        np.concatenate([each[name] for each in results])[np.concatenate(parts).argsort()]
        for name in ("snr", "clipped", "weight", "count")
    )
    ideal = fakes["flux"] * snr_per_count(model) * np.sqrt(design.metric.kept_at(speed(states)))
    coverage = seen @ stack.share
    snr = np.where(np.isnan(snr), ideal * np.sqrt(weight), snr)

    def would_pass(had: NDArray, whole: NDArray | float) -> NDArray:
        return (had < (1 - _NOTABLE_LOSS) * whole) & (snr + ideal * (np.sqrt(whole) - np.sqrt(had)) >= threshold)

    faint, merged = snr < threshold, np.zeros(len(states), bool)
    merged[~faint] = _overshadowed(stack, states[~faint], np.minimum(snr, clipped)[~faint], found.followed)
    causes = {
        "off_field": seen.sum(axis=1) < stack.least_exposures,
        "outside_bank": isinstance(design.space, LineSpace) and design.space.outside(fakes),  # Orbits are drawn inside.
        "masked": (count < stack.least_exposures) | (faint & would_pass(weight, coverage)),
        "off_field ": faint & would_pass(np.minimum(weight, coverage), 1.0) & (coverage < 1 - _NOTABLE_LOSS),
        "threshold": faint,
        "merged": merged,
    }
    return np.select(list(causes.values()), [name.strip() for name in causes], "screen")


def _is_real(fakes: NDArray, tracks: NDArray, threshold: float) -> NDArray:
    """Whether each track has a real object's light: more than its fake's, and enough to be accepted without it."""
    ratios = (tracks["flux"] / fakes["flux"])[tracks["snr"] > 1.5 * threshold]
    # Fakes that were planted upstream may all be brighter than their table says.
    scale = max(1.0, float(np.quantile(ratios, 0.25))) if len(ratios) >= 5 else 1.0
    own = scale * fakes["flux"] * 10 ** (0.2 * fakes["amplitude"])
    return tracks["flux"] - own > np.maximum(own, (threshold - 1) * tracks["flux_err"])


def judge(found: Found, fakes: NDArray, runner: Runner) -> NDArray:
    """Each fake's fate: where it was lost, the share of its information on the field, and its track, if any."""
    stack, tracks = found.context.images.model.stack, found.tracks
    measured = [(name, "f8", tracks.dtype[name].shape) for name in MEASURED]
    fates = np.zeros(len(fakes), [("lost_at", "U16"), ("coverage", "f8"), *measured])
    seen = _seen(stack, fakes["state"])
    accepted = np.flatnonzero(tracks["flags"] == 0)
    rows = np.append(accepted, -1)[match(stack, fakes["state"], seen, tracks[accepted])]
    rows[rows < 0] = match(stack, fakes["state"][rows < 0], seen[rows < 0], tracks)
    matched = np.flatnonzero(rows >= 0)
    matched = matched[np.argsort(-fakes["flux"][matched], kind="stable")]
    own = np.zeros(len(matched), bool)
    own[np.unique(rows[matched], return_index=True)[1]] = True  # Of fakes that share a track, the brightest has it.
    own &= ~_is_real(fakes[matched], tracks[rows[matched]], found.context.design.threshold)
    fates["coverage"], fates["lost_at"][matched[~own]], matched = seen @ stack.share, "merged", matched[own]
    for name in MEASURED:
        fates[name] = np.nan
        fates[name][matched] = tracks[name][rows[matched]]
    flags = tracks["flags"][rows[matched]]
    fates["lost_at"][matched] = [names(bits & Flag.OUTSIDE_BANK or bits & -bits) for bits in flags.tolist()]
    if (unseen := rows < 0).any():
        fates["lost_at"][unseen] = _why_unseen(found, fakes[unseen], seen[unseen], runner)
    return fates
