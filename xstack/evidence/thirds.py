"""A track as three views for ECAD: the thirds of its information, in the exposures' true order of time."""

import numpy as np
from numpy.typing import NDArray

from xstack.cube.stack import Stack

GROUPS = 3
LEAST_SHARE = 0.05  # The gate: a view with less of its track's information, on clear sky, carries no evidence.
_DEEP, _BLURRED = 0.45, 1.3  # a share of the track's information, and times the usual width of the PSF


def split(information: NDArray, parts: int = GROUPS) -> NDArray:
    """The part that each exposure (the last axis) falls in, when they are cut into runs of about equal information.

    >>> split(np.array([4.0, 1, 1, 2, 0, 4])).tolist()
    [0, 1, 1, 1, 2, 2]
    """
    total = np.cumsum(information, axis=-1)
    middles = (total - information / 2) / np.maximum(total[..., -1:], 1e-300)
    return np.minimum(parts * middles, parts - 1).astype(np.int16)


def views_of(tracks: NDArray, stack: Stack) -> dict[str, NDArray]:
    """Arrays (track, group) of `score`, `quality` and `stratum`. Exposures on stars are left out of all three."""
    a, b = (tracks["pairs"] * tracks["used"][:, None]).transpose(1, 0, 2)
    whole_a, whole_b = a.sum(axis=1, keepdims=True), np.maximum(b.sum(axis=1, keepdims=True), 1e-300)
    member = (split(b)[..., None] == np.arange(GROUPS)) & ~tracks["starry"][..., None]
    width = np.median(stack.psf_norm) / stack.psf_norm
    a, b, wide = (np.einsum("ti,tig->tg", each, member) for each in (a, b, b * width))
    # Each view gives up its share of what the static sky and crossing movers take from the whole.
    scale = tracks["snr"][:, None] * np.sqrt(whole_b) / np.where(whole_a > 0, whole_a, np.inf)
    depth, seeing = np.where(b > _DEEP * whole_b, "deep", "even"), np.where(wide > _BLURRED * b, "-blurred", "-sharp")
    return {
        "score": scale * a / np.sqrt(np.maximum(b, 1e-300)),
        "quality": b / whole_b,
        "stratum": np.strings.add(depth, seeing),
    }
