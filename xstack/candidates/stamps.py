"""The pixels under a track, with the static sky fitted afresh and the mover kept out of it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xstack.candidates.peel import positions
from xstack.cube.schema import WEIGHT_STEPS
from xstack.likelihood.filters import enclosing_radius
from xstack.likelihood.packed import PackedImages
from xstack.likelihood.window import filter_window, remove_static
from xstack.simd import kernel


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


def geometry_for(images: PackedImages, speed: float) -> Geometry:
    stack = images.model.stack
    slack = int(np.ceil(0.5 * stack.fwhm))
    radius = max(enclosing_radius(stack.psf, stack.share, 2e-3), 1.3 * stack.fwhm)
    side = 2 * int(np.ceil(radius + speed * stack.exposure_h.max() / 2) + slack) + 1
    return Geometry((side, -(-side // 8) * 8), slack, 0 if stack.differenced else side)


@dataclass(frozen=True)
class Layout:
    """Where one track's stamps are, and the windows that hold them."""

    corners: NDArray  # (exposure, (y, x))
    patch: NDArray  # which window holds each exposure's stamp
    windows: NDArray  # (window, exposure, (y, x))


def lay_out(images: PackedImages, geometry: Geometry, state: NDArray) -> Layout:
    stack = images.model.stack
    centres = np.rint(positions(state, stack.hours)[:, ::-1]).astype(np.int64)
    corners = centres - np.array(geometry.shape) // 2
    if stack.differenced:
        return Layout(corners, np.zeros(len(stack), int), corners[None])
    # Exposures in which the track is off the data need no patch of their own.
    y0, y1, x0, x1 = stack.footprints.T
    (y, x), margin = centres.T, geometry.shape[1]
    on = (y > y0 - margin) & (y < y1 + margin) & (x > x0 - margin) & (x < x1 + margin)
    on[0] |= not on.any()
    travelled = np.abs(corners[on] - corners[on][0]).max(axis=1)
    patch = np.full(len(stack), -1)
    _, patch[on] = np.unique(travelled // geometry.piece, return_inverse=True)
    windows = np.array([corners[patch == k].min(axis=0) for k in range(patch.max() + 1)])
    return Layout(corners, patch, np.repeat(windows[:, None], len(stack), axis=1))


@kernel
def _add_stamps(image: NDArray, offsets: NDArray, stamps: NDArray, scale: NDArray) -> None:
    """Add the part of each exposure's stamp that falls on a patch."""
    for i in range(len(image)):
        top, left = offsets[i, 0], offsets[i, 1]
        for y in range(max(-top, 0), min(stamps.shape[1], image.shape[1] - top)):
            for x in range(max(-left, 0), min(stamps.shape[2], image.shape[2] - left)):
                image[i, top + y, left + x] += scale[i] * stamps[i, y, x]


class TrackPixels:
    """One track's windows of the cube."""

    def __init__(self, images: PackedImages, geometry: Geometry, layout: Layout, image: NDArray, weight: NDArray):
        self.images, self.geometry, self.layout = images, geometry, layout
        self._image, self._weight = image, weight

    def stamps(self, mover: NDArray) -> Stamps:
        """Cut the stamps. `mover` is the light to keep out of the static sky, on the same stamps."""
        model, corners, shape = self.images.model, self.layout.corners, self.geometry.shape
        if model.stack.differenced:
            data, weight = self._image[0], self._weight[0]
            raw, starlight, inverse = weight, np.zeros((1, 1, 1), np.float32), None
            trust = self.images.trust.read(np.zeros(len(corners), int), corners[None], shape)[0]
        else:
            data, weight, raw, trust, starlight, inverse = self._without_static(mover)
        valid = (weight > 0) & np.isfinite(data)
        weight = np.where(valid, weight * trust**2 / np.float32(WEIGHT_STEPS), 0)
        # Each exposure is judged where its information is.
        share = np.where(valid, mover, 0) ** 2 * weight
        remaining = share.sum(axis=(1, 2)) / ((mover**2 * raw).sum(axis=(1, 2)) / WEIGHT_STEPS + 1e-30)
        share /= share.sum(axis=(1, 2), keepdims=True) + 1e-30
        own, stars, trusted = ((share * values).sum(axis=(1, 2)) for values in (mover, starlight, trust))
        # A very bright mover leaves a little of itself in the template, and that is not a star.
        starry = (stars * model.response > np.maximum(1.5, 0.2 * own)) | (trusted < np.minimum(0.85, 20 / (own + 1e-9)))
        starry |= (remaining > 0) & (remaining < 0.1 * remaining.max())
        return Stamps(
            corners=corners,
            data=np.where(valid, data, 0) * model.gain[:, None, None],
            weight=weight,
            inverse_precision=None if inverse is None else inverse / np.maximum(trust, 1e-6) ** 2,
            starlight=starlight,
            starry=starry,
            remaining=remaining,
            clipped=(raw == 0).mean(axis=(1, 2)) > 0.25,
        )

    def _without_static(self, mover: NDArray) -> NDArray:
        model, layout, shape = self.images.model, self.layout, self.geometry.shape
        everything, sigma = np.arange(len(mover)), model.sigma.astype(np.float32)
        out = np.zeros((6, *mover.shape), np.float32)
        for k, window in enumerate(layout.windows[:, 0]):
            members = np.flatnonzero(layout.patch == k)
            offsets = layout.corners[members] - window
            y, x = (
                offsets[:, 0, None, None] + np.arange(shape[0])[:, None],
                offsets[:, 1, None, None] + np.arange(shape[1]),
            )
            cut = (members[:, None, None], y, x)
            image, weight = self._image[k].copy(), self._weight[k].copy()
            out[2, members] = weight[cut]
            _add_stamps(image, layout.corners - window, mover, -sigma)
            sky = remove_static(model, everything, image, weight)
            _add_stamps(image, layout.corners - window, mover, sigma)
            out[0, members], out[1, members] = image[cut], weight[cut]
            trust = filter_window(model, everything, image, weight, sky).trust
            out[3:, members] = np.array([trust, sky.starlight, sky.inverse_precision])[:, y, x]
        return out
