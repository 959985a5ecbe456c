"""The per-pixel kernels of ingest, against formulas."""

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from xstack.cube import chunks
from xstack.cube.astrometry import PixelMap, grid_points
from xstack.cube.background import remove_background
from xstack.cube.boxes import Box
from xstack.cube.boxfilters import median_of_nine, over_box
from xstack.cube.chunks import ChunkFiles
from xstack.cube.resample import warp
from xstack.paths import files_under, locate


def waves(x, y):
    return np.sin(0.5 * x + 0.3 * y) + np.cos(0.2 * x - 0.6 * y)


@given(
    st.floats(-9, 9),
    st.floats(-9, 9),
    st.sampled_from([0, 1e-4, 3e-3, 0.05, 1.0, np.pi]),
    st.floats(0.99, 1.01) | st.just(1.0),
)
def test_warp_follows_a_smooth_image_and_moves_its_mask(dx, dy, turn, zoom):
    def to_source(xy):
        moved = (xy @ [1, 1j] - (70 + 60j)) * zoom * np.exp(1j * turn) + (70 + dx) + (60 + dy) * 1j
        return np.column_stack([moved.real, moved.imag])

    box, weight = Box(-15, 135, -15, 155), np.full((120, 140), 7, np.uint16)
    weight[50, 60] = 0
    mapping = PixelMap.fit(grid_points(box, 9), to_source(grid_points(box, 9)), box)
    out, steps = warp(waves(*np.indices((120, 140))[::-1]).astype(np.float32), weight, mapping, box)
    x, y = to_source(np.mgrid[-15:135, -15:155][::-1].reshape(2, -1).T).T.reshape(2, *box.shape)
    hole = np.maximum(np.abs(x - 60), np.abs(y - 50))
    inner = (x > 3) & (x < 136) & (y > 3) & (y < 116) & (hole > 0.56)
    np.testing.assert_allclose(out[inner], zoom**2 * waves(x, y)[inner], atol=0.015)
    empty = (x < -0.51) | (x > 139.51) | (y < -0.51) | (y > 119.51) | (hole < 0.44)
    assert (steps[inner] == 7).all() and (steps[empty] == 0).all() and np.isnan(out[empty]).all()


@given(st.integers(0, 2**32), st.integers(1, 9), st.integers(1, 9))
def test_box_filters_equal_scipys(seed, height, width):
    image = np.random.default_rng(seed).integers(0, 9, (height, width)).astype(np.float32)
    assert (median_of_nine(image) == ndimage.median_filter(image, 3, mode="nearest")).all()
    assert (over_box(image, np.maximum, 2) == ndimage.maximum_filter(image, 5, mode="nearest")).all()


def test_background_and_noise_follow_gradients_and_ignore_gaps():
    y, x = np.indices((400, 600))
    level, sigma = 1000 + 0.3 * x + 40 * np.sin(y / 150), 10 + x / 100
    noise = np.random.default_rng(0).normal(0, sigma)
    image = (level + noise).astype(np.float32)
    image[:, 290:310], image[7, 9], image[100:104, 100:104] = 0, np.inf, 1e5
    sky = remove_background(image, None, 64)
    good = sky.weight > 0
    assert not good[:, 290:310].any() and not good[7, 9] and good.mean() > 0.96 and np.isfinite(image).all()
    good[100:104, 100:104] = False
    assert np.std((image - noise)[good]) < 0.6
    assert np.mean(sky.noise / np.sqrt(sky.weight[good] / 4096) / sigma[good]) == pytest.approx(1, abs=0.015)


@given(seed=st.integers(0, 2**32), depth=st.integers(1, 4))
def test_windows_equal_what_zarr_reads(tmp_path_factory, seed, depth):
    random, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("array")
    array = zarr.create_array(folder, shape=(8, 40, 39), chunks=(depth, 10, 13), dtype="uint16", compressors=None)
    array[:, 10:] = random.integers(1, 999, (8, 30, 39))
    layers, corners = random.permutation(8)[:5], random.integers(-30, 50, (3, 5, 2))

    def stored(path):
        return ChunkFiles(path, (depth, 10, 13), "uint16").holding(files_under(path))

    windows = stored(locate(folder)).read(layers, corners, (17, 28))
    (remote := locate(f"memory://{folder.name}")).fs.put(f"{folder}/", remote.path, recursive=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "_GAP_BYTES", 30)
        patch.setattr(chunks, "_BATCH_BYTES", 500)
        assert (stored(remote).read(layers, corners, (17, 28)) == windows).all()
    padded = np.pad(array[:], [(0, 0), (30, 50), (30, 50)])
    for window, slot in np.ndindex(3, 5):
        y, x = corners[window, slot] + 30
        np.testing.assert_array_equal(windows[window, slot], padded[layers[slot], y : y + 17, x : x + 28])
