"""The integer kernels against plain NumPy, on random offset tables."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from xstack.buffers import Buffers
from xstack.cube.boxes import Box
from xstack.engine.cutouts import Cutouts
from xstack.engine.kernels import cpu, cuda, layout
from xstack.engine.lattice import Lattice
from xstack.engine.screen import prepare_templates, screen


def gather(image, y, x):
    inside = (y >= 0) & (y < image.shape[0]) & (x >= 0) & (x < image.shape[1])
    return np.where(inside, image[y.clip(0, image.shape[0] - 1), x.clip(0, image.shape[1] - 1)], 0).astype(float)


def as_planes(images, phases, bits):
    count, height, width = images.shape
    split = images.reshape(count, height // phases, phases, width // phases, phases).transpose(0, 2, 4, 1, 3)
    padded = np.pad(split, [(0, 0)] * 4 + [(0, layout.PAD)])
    boxes = [(layout.PAD + i * padded[0].size, 0, height // phases, 0, width // phases) for i in range(count)]
    return layout.Planes(np.pad(padded.ravel(), (layout.PAD, 0)), np.array(boxes), phases, bits)


def oracle_sums(images, paths, cell, template, segments, y, x, bits, bounds):
    total = 0
    for s in range(len(segments) - 1):
        moves = paths.within[cell, segments[s] : segments[s + 1]] + paths.between[template, s]
        part = sum(gather(images[segments[s] + k], y + dy, x + dx) for k, (dx, dy) in enumerate(moves))
        total = np.clip(total + np.clip((part + 2**bits // 2) // 2**bits, *bounds), *bounds)
    return total


@given(st.integers(0, 2**32), st.integers(1, 3), st.integers(2, 30), st.integers(0, 3), st.integers(1, 200))
def test_kernel_equals_numpy_exactly(place, seed, phases, count, bits, columns):
    random, rows, top, left = np.random.default_rng(seed), 21, -4, -10
    signal = random.integers(-60, 61, (count, 18 * phases, 150 * phases)).astype(np.int8)
    information = random.integers(0, 500, (count, 9, 75)).astype(np.int16)
    segments, cells = np.unique([0, count, *random.integers(0, count, 5)]), np.array([0, 3, 4])
    a_paths, b_paths = (
        layout.Paths(
            *(
                random.integers(-n, n + 1, shape).astype(np.int32)
                for shape in [(2, count, 2), (4, len(segments) - 1, 2)]
            )
        )
        for n in (9, 3)
    )
    factors, floor = random.uniform(0.2, 1.2, 4).astype(np.float32), 300
    planes = (as_planes(signal, phases, bits), as_planes(information, 1, 0))
    test = layout.Test(a_paths, b_paths, segments, cells, factors, floor)
    with place(*(plane.values for plane in planes)) as held:
        planes = [plane._replace(values=values) for plane, values in zip(planes, held, strict=True)]
        kernels = cpu if isinstance(held[0], np.ndarray) else cuda
        found = np.concatenate(list(kernels.survivors(*planes, test, Box(top, top + rows, left, left + columns))))

    expected, (y, x) = set(), np.mgrid[top : top + rows, left : left + 256]
    for m, cell in enumerate([0, 0, 0, 1]):
        a = oracle_sums(signal, a_paths, cell, m, segments, phases * y, phases * x, bits, (-128, 127))
        b = oracle_sums(information, b_paths, cell, m, segments, y // 2, x // 2, 0, (0, 32767))
        limit = np.minimum((np.sqrt(np.maximum(b, floor).astype(np.float32)) * factors[m]).astype(int), 127)
        runs = np.pad(a.reshape(rows, -1, layout.RUN), [(0, 0), (0, 0), (1, 1)], "edge")
        peak = (runs[..., 1:-1] >= np.maximum(runs[..., :-2], runs[..., 2:])).reshape(a.shape)
        passed = (a >= limit) & peak & (x < left + columns)
        expected |= {(*start, m) for start in zip(x[passed].tolist(), y[passed].tolist(), strict=True)}
    assert set(map(tuple, found[:, :3].tolist())) == expected


@given(st.integers(0, 2**32), st.integers(1, 2), st.integers(1, 3), st.integers(2, 300))
def test_screen_agrees_with_float_sums_up_to_rounding(place, seed, unit, phases, count):
    random, stride, side, level = np.random.default_rng(seed), unit * phases, 72, 2.5
    code = np.rint(16 * random.normal(size=(count, side, side))).astype(np.int8)
    root, response = random.integers(100, 150, count), random.uniform(0.4, 1, count)
    packed = (root[:, None, None] << 8 | code.view(np.uint8)).astype(np.uint16)
    boxes = np.array([(i * side**2, 0, side, 0, side) for i in range(count)])
    offsets = unit * random.integers(-3, 4, (6, count, 2)).astype(float)
    segments = np.unique([0, count, *random.integers(0, count, 12)])
    lattice = Lattice(unit, phases, 1.0, 1, segments, level, 6.0, 0.0, 6, 0.0)
    templates = prepare_templates(
        np.eye(6), offsets.transpose(1, 2, 0), np.arange(6), np.full(6, level), response**2, lattice
    )
    with place(packed.ravel()) as (values,):
        survivors, complete = screen(
            Cutouts(values, boxes), response, templates, lattice, Box(24, 48, 24, 48), Buffers()
        )

    (y, x), weight = np.mgrid[24:48:stride, 24:48:stride], root * response
    snr = np.array(
        [
            sum(
                w * gather(code[i], y + dy, x + dx) / 16
                for i, (w, (dx, dy)) in enumerate(zip(weight, track, strict=True))
            )
            for track in offsets.astype(int)
        ]
    ) / np.linalg.norm(weight)
    kept = np.zeros(snr.shape, bool)
    kept[survivors[:, 2], (survivors[:, 1] - 24) // stride, (survivors[:, 0] - 24) // stride] = True
    beside = np.pad(snr, [(0, 0), (0, 0), (1, 1)], constant_values=np.inf)
    clear_peak = snr > np.maximum(beside[..., :-2], beside[..., 2:]) + 0.4
    assert complete and (snr[kept] > level - 0.3).all() and kept[clear_peak & (snr > level + 0.3)].all()
