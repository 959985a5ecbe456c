"""psi and phi as a lazy Dataset."""

from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.array
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xstack.buffers import Buffers
from xstack.cube.boxes import Box
from xstack.cube.schema import WEIGHT_STEPS
from xstack.cube.stack import Stack
from xstack.likelihood.calibrate import calibrate
from xstack.likelihood.tiles import tile_shape
from xstack.likelihood.window import NoiseModel, likelihood_window

_FILTER_LOSS = 1e-5
_CHUNK_BYTES = 100_000_000


def _in_turn(function: Callable, model: NoiseModel, patches: Sequence[Box]) -> list:
    return [function(model, patch) for patch in patches]


def _block(model: NoiseModel, block_info: Any = None) -> NDArray:
    _, _, rows, columns = block_info[None]["array-location"]
    out = np.zeros(block_info[None]["chunk-shape"], np.float32)
    if (window := likelihood_window(model, Box(*rows, *columns), Buffers())) is not None:
        inner = (..., slice(model.halo, -model.halo), slice(model.halo, -model.halo))
        full = (model.stack.psf_norm / model.sigma / WEIGHT_STEPS)[window.exposures].astype(np.float32)
        root = window.root[inner] * full[:, None, None] * window.trust[inner]
        layers = model.stack.layers[window.exposures]
        out[0, layers], out[1, layers] = window.snr[inner] * window.trust[inner] * root, root**2
    return out


def lazy_images(cube: xr.Dataset, stack: Stack) -> xr.Dataset:
    model = dask.delayed(calibrate)(dask.delayed(stack, traverse=False), _FILTER_LOSS, _in_turn)
    tile = tile_shape(stack, int(3 * stack.fwhm), _CHUNK_BYTES)
    chunks = dask.array.core.normalize_chunks((2, -1, *tile), (2, *cube.image.shape))
    psi, phi = dask.array.map_blocks(_block, model, chunks=chunks, meta=np.empty((0,) * 4, np.float32))
    return xr.Dataset(
        {
            "psi": (cube.image.dims, psi, {"long_name": "weighted residuals, correlated with the PSF"}),
            "phi": (cube.image.dims, phi, {"long_name": "weights, correlated with the PSF squared"}),
        },
        coords={name: cube[name] for name in ("y", "x", "mjd_utc", "flux_scale")},
    )
