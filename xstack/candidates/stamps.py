"""The pixels under a track, with the static sky fitted afresh and the mover kept out of it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xstack.buffers import Buffers
from xstack.cube.boxes import Box
from xstack.cube.chunks import Windows
from xstack.cube.schema import WEIGHT_STEPS
from xstack.cube.stack import Stack
from xstack.likelihood.filters import enclosing_radius
from xstack.likelihood.window import NoiseModel, filter_window, remove_static
from xstack.motion.paths import positions, velocities
from xstack.simd import kernel

_TRUSTED = 0.95


@dataclass(frozen=True)
class Stamps:
    """Arrays (exposure, y, x), in units of each exposure's noise."""

    corners: NDArray  # (exposure, (y, x))
    data: NDArray
    weight: NDArray
    inverse_precision: NDArray | None  # of the static template; None if there is none
    starlight: NDArray
    starry: NDArray  # (exposure,): on a star, or where the residuals scatter
    remaining: NDArray  # (exposure,): the share of its information that stars and scatter leave
    clipped: NDArray  # (exposure,): partly off the data


@dataclass(frozen=True)
class Geometry:
    """Sizes, in pixels, that a batch of tracks shares."""

    shape: tuple[int, int]  # of a stamp
    slack: int  # how far a fit may move from the middle of its stamps
    piece: int  # the length of track under one patch of all exposures; 0 if the data are differenced

    @property
    def patch_shape(self) -> tuple[int, int]:
        return self.shape[0] + self.piece, self.shape[1] + self.piece


def _geometry(stack: Stack, state: NDArray, least_fwhm: float) -> Geometry:
    slack = int(np.ceil(0.5 * stack.fwhm))
    radius = max(enclosing_radius(stack.psf, stack.share, 2e-3), least_fwhm * stack.fwhm)
    side = 2 * int(np.ceil(radius + (np.hypot(*velocities(state, stack).T) * stack.exposure_h).max() / 2) + slack) + 1
    return Geometry((side, -(-side // 8) * 8), slack, 0 if stack.differenced else side)


@dataclass(frozen=True)
class Layout:
    """Where one track's stamps are, and the windows that hold them."""

    corners: NDArray  # (exposure, (y, x))
    patch: NDArray  # which window holds each exposure's stamp
    windows: NDArray  # (window, exposure, (y, x))


@kernel
def _patches(corners: NDArray, piece: int) -> NDArray:
    """Number runs of stamps whose corners lie within `piece` of each other."""
    patch, first = np.zeros(len(corners), np.int64), 0
    for i in range(1, len(corners)):
        patch[i] = patch[i - 1]
        if max(np.ptp(corners[first : i + 1, 0]), np.ptp(corners[first : i + 1, 1])) >= piece:
            patch[i], first = patch[i] + 1, i
    return patch


def _lay_out(stack: Stack, geometry: Geometry, state: NDArray) -> Layout:
    centres = np.rint(positions(state, stack)[:, ::-1]).astype(np.int64)
    corners = centres - np.array(geometry.shape) // 2
    if stack.differenced:
        return Layout(corners, np.zeros(len(stack), int), corners[None])
    # Exposures in which the track is off the data need no patch of their own.
    y0, y1, x0, x1 = stack.footprints.T
    (y, x), margin = centres.T, geometry.shape[1]
    on = (y > y0 - margin) & (y < y1 + margin) & (x > x0 - margin) & (x < x1 + margin)
    on[0] |= not on.any()
    patch = np.full(len(stack), -1)
    patch[on] = _patches(corners[on], geometry.piece)
    windows = np.array([corners[patch == k].min(axis=0) for k in range(patch.max() + 1)])
    return Layout(corners, patch, np.repeat(windows[:, None], len(stack), axis=1))


@kernel
def _add_stamps(image: NDArray, offsets: NDArray, stamps: NDArray, scale: NDArray) -> None:
    """Add the part of each exposure's stamp that falls on a patch."""
    for i in range(len(image)):
        top, left = offsets[i, 0], offsets[i, 1]
        for y in range(max(-top, 0), min(stamps.shape[1], image.shape[1] - top)):
            for x in range(max(-left, 0), min(stamps.shape[2], image.shape[2] - left)):
                image[i, np.uintp(top + y), np.uintp(left + x)] += scale[i] * stamps[i, np.uintp(y), np.uintp(x)]


@kernel
def _cut(patch: NDArray, members: NDArray, exposures: NDArray, offsets: NDArray, out: NDArray) -> None:
    """Copy the stamps of some `members` from a patch, which has a layer for each of `exposures` or one for all."""
    for i in members:
        layer, into = min(i, len(patch) - 1), exposures[i]
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                out[into, y, x] = patch[layer, np.uintp(offsets[i, 0] + y), np.uintp(offsets[i, 1] + x)]


@kernel
def _weigh(cut: NDArray, mover: NDArray, gain: NDArray) -> NDArray:
    """Put data and weights in units of the noise, and allow for trust. Returns sums for each exposure.

    They are the mover's information before and after that, its own light, starlight and trust where that
    information is, and the pixels that have no data.
    """
    sums, zero, per_step = np.empty((6, len(mover))), np.float32(0), np.float32(1 / WEIGHT_STEPS)
    for i in range(len(mover)):
        data, weight, raw, trust, starlight, inverse = cut[0, i], cut[1, i], cut[2, i], cut[3, i], cut[4, i], cut[5, i]
        before = after = own = stars = trusted = blank = zero
        for p in range(mover.shape[1]):
            valid, square = (weight[p] > 0) & (abs(data[p]) < np.inf), trust[p] * trust[p]
            data[p], weight[p] = data[p] * gain[i] if valid else zero, weight[p] * square * per_step if valid else zero
            inverse[p] /= max(square, np.float32(1e-12))
        for p in range(mover.shape[1]):
            light = mover[i, p]
            share = light * light * weight[p]
            before, after, blank = (
                before + light * light * raw[p] * per_step,
                after + share,
                blank + np.float32(raw[p] == 0),
            )
            own, stars, trusted = own + share * light, stars + share * starlight[p], trusted + share * trust[p]
        sums[0, i], sums[1, i], sums[2, i], sums[3, i], sums[4, i], sums[5, i] = (
            before,
            after,
            own,
            stars,
            trusted,
            blank,
        )
    return sums


@dataclass(frozen=True)
class TrackPixels:
    """One track's windows of the cube."""

    model: NoiseModel
    geometry: Geometry
    layout: Layout
    image: NDArray
    weight: NDArray
    trust: NDArray | float

    def with_static(self) -> NDArray:
        """The stamps' pixels and weights, as the cube has them."""
        out, layout = np.zeros((2, len(self.layout.corners), *self.geometry.shape), np.float32), self.layout
        for k, window in enumerate(layout.windows):
            for patch, stamps in zip((self.image[k], self.weight[k]), out, strict=True):
                _cut(patch, np.flatnonzero(layout.patch == k), np.arange(len(patch)), layout.corners - window, stamps)
        return out

    def stamps(self, mover: NDArray) -> Stamps:
        """Cut the stamps. `mover` is the light to keep out of the static sky, on the same stamps."""
        model, corners, shape = self.model, self.layout.corners, self.geometry.shape
        cut = np.zeros((6, *mover.shape), np.float32)
        data, weight, raw, trust, starlight, inverse = cut
        trust[:] = self.trust
        if model.stack.differenced:
            data[:], weight[:], raw[:] = self.image[0], self.weight[0], self.weight[0]
        else:
            self._without_static(mover, cut)
        before, after, *means, blank = _weigh(cut.reshape(6, len(mover), -1), mover.reshape(len(mover), -1), model.gain)
        # Each exposure is judged where its information is.
        remaining, (own, stars, trusted) = after / (before + 1e-30), means / (after + 1e-30)
        # A very bright mover leaves a little of itself in the template, and that is not a star.
        starry = (stars * model.response > np.maximum(1.5, 0.2 * own)) | (trusted < np.minimum(0.85, 20 / (own + 1e-9)))
        starry |= (remaining > 0) & (remaining < 0.1 * remaining.max())
        return Stamps(
            corners=corners,
            data=data,
            weight=weight,
            inverse_precision=None if model.stack.differenced else inverse,
            starlight=starlight,
            starry=starry,
            remaining=remaining,
            clipped=blank > 0.25 * np.prod(shape),
        )

    def _without_static(self, mover: NDArray, cut: NDArray) -> None:
        model, layout, (data, lowered, raw, trust, starlight, inverse) = self.model, self.layout, cut
        for k, window in enumerate(layout.windows[:, 0]):
            (top, left), (height, width) = window, self.geometry.patch_shape
            # Where the pointing moves on, few exposures have this sky.
            near = Box(top, top + height, left, left + width).meets(model.stack.footprints) | (layout.patch == k)
            near, sigma = np.flatnonzero(near), model.sigma[near].astype(np.float32)
            members, offsets = np.flatnonzero(layout.patch[near] == k), layout.corners[near] - window
            image, weight, own = self.image[k][near], self.weight[k][near], mover[near]
            _cut(weight, members, near, offsets, raw)
            _add_stamps(image, offsets, own, -sigma)
            sky = remove_static(model, near, image, weight)
            _add_stamps(image, offsets, own, sigma)
            for patch, stamps in (
                (image, data),
                (weight, lowered),
                (sky.starlight[None], starlight),
                (sky.inverse_precision[None], inverse),
            ):
                _cut(patch, members, near, offsets, stamps)
            if trust[near[members]].min() < _TRUSTED:  # The mover's own trough in the template may have lowered it.
                _cut(filter_window(model, near, image, weight, sky).trust[None], members, near, offsets, trust)


def read_tracks(
    model: NoiseModel, trust: Windows | None, states: NDArray, voxels: float, least_fwhm: float = 1.3
) -> Iterator[TrackPixels]:
    """Each track's pixels, out to `least_fwhm` or more. As many as `voxels` allows share each opening of a file."""
    stack = model.stack
    geometries = [_geometry(stack, state, least_fwhm) for state in states]
    layouts = [_lay_out(stack, *pair) for pair in zip(geometries, states, strict=True)]
    start, buffers, first = 0, Buffers(), np.zeros(len(stack), int)
    while start < len(states):
        geometry, stop = geometries[start], start + 1
        room = voxels / (len(stack) * np.prod(geometry.patch_shape)) - len(layouts[start].windows)
        while stop < len(states) and geometries[stop] == geometry and (room := room - len(layouts[stop].windows)) >= 0:
            stop += 1
        windows = [layout.windows for layout in layouts[start:stop]]
        arrays = stack.read(np.arange(len(stack)), np.concatenate(windows), geometry.patch_shape, buffers)
        ends = np.cumsum([len(part) for part in windows])[:-1]
        for layout, image, weight in zip(layouts[start:stop], *(np.split(each, ends) for each in arrays), strict=True):
            unknown = float(stack.differenced)  # With a static sky to remove, 0 has it measured afresh.
            trusted = unknown if trust is None else trust.read(first, layout.corners[None], geometry.shape)[0]
            yield TrackPixels(model, geometry, layout, image, weight, trusted)
        start = stop
