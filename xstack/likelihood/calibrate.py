"""Measure the noise of each exposure's filtered blank sky, which resampling moves away from the nominal."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.stats import qmc

from xstack.buffers import Buffers
from xstack.cube.boxes import Box
from xstack.cube.schema import WEIGHT_STEPS
from xstack.cube.stack import Stack
from xstack.likelihood.filters import make_filters
from xstack.likelihood.lasting import lasting_factors, speeds_of, stack_variances
from xstack.likelihood.window import NoiseModel, likelihood_window
from xstack.workspace import Arrays

Mapper = Callable[[Callable[[NoiseModel, Box], Arrays], NoiseModel, Sequence[Box]], list[Arrays]]
_PATCH_IN_FWHM = 24
_RESOLUTION_ELEMENTS = 3e5  # over all exposures: the S/N of a stack is then known to about 0.15%
_LEAST_PATCHES = 4
_CLIP, _CLIPPED_VARIANCE = 3.5, 0.9939


def choose_patches(stack: Stack) -> list[Box]:
    """Patches spread over the data, until every exposure has its share. They do not depend on any tiling."""
    side = int(min(_PATCH_IN_FWHM * stack.fwhm, np.sqrt(2**24 / len(stack))))
    wanted = max(_LEAST_PATCHES, _RESOLUTION_ELEMENTS / len(stack) / (side / stack.fwhm) ** 2)
    y0, y1, x0, x1 = stack.footprints.T
    rows, columns = np.maximum((y1 - y0) // side, 1), np.maximum((x1 - x0) // side, 1)
    need = np.minimum(min(wanted, 64), rows * columns)
    patches: set[Box] = set()
    if (need == rows * columns).all() and (bounds := stack.bounds).shape[0] * bounds.shape[1] < 100 * side**2:
        corners = np.mgrid[bounds.y0 : bounds.y1 : side, bounds.x0 : bounds.x1 : side].reshape(2, -1).T.tolist()
        return [Box(y, y + side, x, x + side) for y, x in corners]
    for down, across in qmc.Halton(2, scramble=False).random(64 * len(stack))[1:]:
        if need[i := need.argmax()] <= 0:
            break
        y, x = int(y0[i] + side * int(down * rows[i])), int(x0[i] + side * int(across * columns[i]))
        patches.add(patch := Box(y, y + side, x, x + side))
        need = need - patch.grown(-side // 3).meets(stack.footprints)
    return sorted(patches)


def _blank_sky_task(model: NoiseModel, box: Box) -> Arrays:
    """For each exposure, the clipped sum of squared S/N on blank sky, and the number of samples."""
    sums, stacks = np.zeros((2, len(model.stack))), np.zeros((3, len(speeds_of(model))))
    if (window := likelihood_window(model, box, Buffers())) is not None:
        inner = slice(model.halo, -model.halo, max(1, int(0.7 * model.stack.fwhm)))
        square = window.snr[:, inner, inner] ** 2
        clear = (
            window.starlight[model.halo : -model.halo, model.halo : -model.halo]
            * np.linalg.norm(model.response[window.exposures])
            < 4
        )
        starless = clear[:: inner.step, :: inner.step]
        covered = window.root[:, inner, inner] > 0.3 * WEIGHT_STEPS
        blank = covered & starless if starless.mean() > 0.1 else covered
        variance = np.full(len(square), np.inf)
        for _ in range(6):
            kept = blank & (square < _CLIP**2 * variance[:, None, None])
            total, count = np.einsum("iyx,iyx->i", square, kept), kept.sum(axis=(1, 2))
            variance = total / np.maximum(count, 1) / _CLIPPED_VARIANCE
        sums[:, window.exposures] = variance, count
        window.snr[:] /= np.sqrt(np.where(variance > 0, variance, 1), dtype=np.float32)[:, None, None]
        stacks = stack_variances(model, window, clear)
    return {"sums": sums, "stacks": stacks}


def _combine(results: list[Arrays], samples_per_element: float) -> NDArray:
    """Each exposure's variance, drawn toward the common value as far as its own error warrants."""
    variance, count = np.array([result["sums"] for result in results]).transpose(1, 0, 2)
    measured = (count * variance).sum(axis=0) > 0
    if not measured.any():
        return np.ones(len(measured))
    variance, count = variance[:, measured], count[:, measured]
    # A patch that holds a bright mover, a trail or a ghost is not blank sky.
    middle = np.quantile(variance, 0.5, axis=0, weights=count, method="inverted_cdf")
    count = count * (variance <= middle * (1.1 + 4 * np.sqrt(2 * samples_per_element / np.maximum(count, 1))))
    mean = (variance * count).sum(axis=0) / count.sum(axis=0)
    typical = np.average(mean, weights=count.sum(axis=0))
    error = 2 * samples_per_element / count.sum(axis=0) * typical**2
    spread = max(float(np.mean((mean - typical) ** 2 - error)), 0.0)
    combined = np.full(len(measured), typical)
    combined[measured] += (mean - typical) * spread / (spread + error)
    return combined


def calibrate(stack: Stack, loss: float, mapper: Mapper) -> NoiseModel:
    """A noise model under which blank sky has unit variance, with filters that lose `loss` of the S/N."""
    model = NoiseModel(stack, stack.noise, make_filters(stack.psf, stack.share, 1e-3))
    patches = choose_patches(stack)
    samples_per_element = max(1.0, 1.13 * (stack.fwhm / max(1, int(0.7 * stack.fwhm))) ** 2)
    for _ in range(3):
        variance = _combine(results := mapper(_blank_sky_task, model, patches), samples_per_element)
        model = replace(model, sigma=model.sigma * np.sqrt(variance))
        # The template depends on the exposures' relative weights, so a large correction is measured again.
        if stack.differenced or np.std(np.log(variance)) < 0.15:
            break
    lasting = lasting_factors(model, np.array([result["stacks"] for result in results]))
    return replace(model, filters=make_filters(stack.psf, stack.share, loss), lasting=lasting)


def with_lasting_noise(model: NoiseModel, mapper: Mapper) -> NoiseModel:
    """Measure again the one part of a model that depends on the exposures' times."""
    results = mapper(_blank_sky_task, model, choose_patches(model.stack))
    return replace(model, lasting=lasting_factors(model, np.array([result["stacks"] for result in results])))
