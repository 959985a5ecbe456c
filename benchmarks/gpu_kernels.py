"""The screen and follow-up on a GPU that holds psi and phi, beside a plain kernel. Needs only CuPy and NumPy."""

import time
from collections import namedtuple
from types import SimpleNamespace

import numpy as np

from benchmarks.sizes import SIZES, THRESHOLD
from xstack import gpu
from xstack.buffers import Buffers
from xstack.candidates.cuda import promising
from xstack.cube.boxes import Box
from xstack.engine.screen import prepare_templates, screen
from xstack.likelihood.codes import FULL_ROOT, LINEAR_SNR, SNR_OF_CODE, SNR_STEPS
from xstack.motion.bank import Bank

PLAIN = gpu.Kernels(__file__, "plain.cu")
SIGMA = 3.5 / 2.3548
Cutouts = namedtuple("Cutouts", "values layout")
# The planner needs SciPy, so its choice for each workload is repeated here: (stride, px/h, cell, segments, S/N).
LATTICES = {"wide": (2, 1.708, 18, 25, 4.359), "night": (3, 2.913, 18, 31, 3.965)}


def _seconds(work, repeats=5):
    """The median time of warm runs, each of which ends with its result on the host."""
    result, times = work(), []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times)), result


def _likelihood_images(size, shape, hours, planted):
    """Packed S/N of filtered noise, with movers at 1.25 times the threshold. Returns it and their (x, y, vx, vy)."""
    random = np.random.default_rng(0)
    frequency = np.fft.fftfreq(shape[0])[:, None] ** 2 + np.fft.rfftfreq(shape[1]) ** 2
    spectrum = np.fft.rfft2(random.normal(size=shape)) * np.exp(-2 * (np.pi * SIGMA) ** 2 * frequency)
    noise = (field := np.fft.irfft2(spectrum, shape)).astype(np.float32) / np.float32(field.std())
    velocity = size.fastest * np.sqrt(random.uniform(size=planted)) * np.exp(2j * np.pi * random.uniform(size=planted))
    margin = size.longest_px / 2 + 8
    start = random.uniform(margin, np.array(size.shape[::-1]) - margin, (planted, 2))
    movers = np.column_stack([start, velocity.real, velocity.imag])
    packed, (dy, dx) = np.empty((len(hours), *shape), np.uint16), np.mgrid[-6:7, -6:7]
    for plane, hour in zip(packed, hours, strict=True):
        snr = np.roll(noise, random.integers(0, shape), (0, 1))
        for x, y in movers[:, :2] + movers[:, 2:] * hour:
            rows, columns = round(y) + dy, round(x) + dx
            peak = np.exp(-((rows - y) ** 2 + (columns - x) ** 2) / (4 * SIGMA**2))
            snr[rows, columns] += 1.25 * THRESHOLD / np.sqrt(len(hours)) * peak
        plane[:] = np.rint(snr.clip(-LINEAR_SNR, LINEAR_SNR) * SNR_STEPS).astype(np.int8).view(np.uint8)
    return packed | np.uint16(FULL_ROOT << 8), movers


def _plain_rate(size, packed, hours):
    """Samples per second, for neighbouring velocities of the real lattice on a square of the field."""
    psi = gpu.upload(SNR_OF_CODE.astype(np.float32)[packed[:, :1024, :1024] & 255])
    phi, velocities = gpu.zeros(psi.shape, np.float32) + np.float32(1), size.reference_velocities()
    offsets = gpu.upload(np.rint(velocities[len(velocities) // 2 :][:512, None] * hours[:, None]), np.int32)

    def run():
        best = gpu.zeros(psi.shape[1:], np.int32)
        PLAIN.launch("plain", (len(offsets), *best.shape), psi, phi, offsets, len(hours), best)
        return best.get()

    return len(offsets) * psi.size / _seconds(run, 3)[0]


def measure(name, size=None, planted=60):
    size, (stride, step, cell, segments, level) = size or SIZES[name], LATTICES[name]
    count, hours = size.exposures, np.linspace(-size.span_h / 2, size.span_h / 2, size.exposures)
    shape = tuple(-(-side // (2 * stride)) * 2 * stride for side in size.shape)
    packed, movers = _likelihood_images(size, shape, hours, planted)
    layout = np.array([(i * packed[0].size, 0, shape[0], 0, shape[1]) for i in range(count)])
    edges = np.unique(np.linspace(0, count, segments + 1).astype(int))
    lattice = SimpleNamespace(unit=1, phases=stride, stride=stride, segments=edges, threshold=level, clip=4.0)
    disc = SimpleNamespace(fastest=size.fastest, distance=lambda v: np.maximum(np.hypot(*v.T) - size.fastest, 0))
    bank, ones = Bank(disc, step, cell), np.ones(count)
    night = SimpleNamespace(hours=hours, exposure_h=0 * ones, response=ones / FULL_ROOT, sigma=SIGMA)
    night.snr_of_code, night.speeds, night.kept = SNR_OF_CODE, np.array([1.0, 2.0]), np.ones(2)
    tile = Box(0, shape[0], 0, shape[1]).grown(-(-int(size.longest_px) // (4 * stride)) * 2 * stride)

    def search():
        velocity, cells = bank.templates(*bank.blocks(10**6))
        levels = np.full(len(velocity), level)
        templates = prepare_templates(velocity, hours[:, None, None] * np.eye(2), cells, levels, ones, lattice)
        survivors, complete = screen(Cutouts(values, layout), ones, templates, lattice, tile, Buffers())
        seeds = np.column_stack([survivors[:, :2], velocity[survivors[:, 2]], levels[survivors[:, 2]] - 1])
        assert complete
        return len(seeds), promising(values, layout, night, seeds, THRESHOLD - 0.7)

    with gpu.holding(packed.ravel()) as (values,):
        seconds, (survivors, seeds) = _seconds(search)
        plain = _plain_rate(size, packed, hours)
    apart = movers[:, None] - seeds[:, :4]
    miss = np.hypot(*apart[..., :2].T) + np.hypot(*apart[..., 2:].T) * size.span_h / 2
    rate = size.reference_samples / seconds
    return {
        "seconds": seconds,
        "reference_samples_per_s": rate,
        "plain_samples_per_s": plain,
        "times_plain": rate / plain,
        "survivors": survivors,
        "seeds_returned": len(seeds),
        "planted": planted,
        "planted_found": int((miss < 8 * SIGMA).any(axis=0).sum()),
    }
