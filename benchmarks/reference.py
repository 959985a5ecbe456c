"""The reference search: every start pixel, every velocity of a fine square lattice, every exposure."""

import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

import xstack
from benchmarks.sizes import LATTICE_DRIFT_PX, THRESHOLD


@numba.njit(nogil=True, fastmath=True, error_model="numpy")
def direct_sum(psi, phi, offsets, rows, width, run):
    """The best A / sqrt(B) for each start, from float32 row additions. `offsets` are flat indices."""
    best = np.zeros((rows, width), np.float32)
    a, b, pitch = np.empty(run, np.float32), np.empty(run, np.float32), psi.shape[2]
    flat_psi, flat_phi = psi.ravel(), phi.ravel()
    for left in range(0, width, run):
        for y in range(rows):
            for track in range(len(offsets)):
                a[:], b[:] = 0, 0
                for i in range(offsets.shape[1]):
                    start = offsets[track, i] + y * pitch + left
                    for x in range(run):
                        a[x] += flat_psi[np.uintp(start + x)]
                        b[x] += flat_phi[np.uintp(start + x)]
                for x in range(run):
                    best[y, np.uintp(left + x)] = max(best[y, np.uintp(left + x)], a[x] / np.sqrt(b[x]))
    return best


def direct_rate(workload, workers):
    """Samples per second on all `workers`, for a slice of the real lattice, with the best run length."""
    night, halo, rows, width = workload.night, int(workload.longest_px / 2) + 1, 4, 1024
    psi = np.random.default_rng(0).random((night.exposures, rows + 2 * halo, width + 2 * halo), np.float32)
    phi, velocities = psi + 1, workload.size.reference_velocities()
    velocities = velocities[len(velocities) // 4 :][:2000]  # Neighbours, as they would come, so the cache helps.
    dx, dy = halo + np.rint(velocities.T[:, :, None] * night.hours).astype(np.int64)
    offsets = (np.arange(night.exposures) * psi.shape[1] + dy) * psi.shape[2] + dx
    direct_sum(psi, phi, offsets[:1], rows, width, width)
    times = []
    with ThreadPoolExecutor(workers) as pool:
        for run in (128, 256, 512, 1024) * 2:
            start = time.perf_counter()
            list(pool.map(lambda run: direct_sum(psi, phi, offsets, rows, width, run), [run] * workers))
            times.append(time.perf_counter() - start)
    return workers * offsets.size * rows * width / min(times)


def reference_recovers(workload, cube, movers):
    """Whether the reference search passes the threshold on any of its tracks near each planted mover."""
    images = xstack.likelihood_images(cube).compute()
    scale, night = images.flux_scale.values[:, None], workload.night
    psi, phi, step = images.psi.values, images.phi.values, LATTICE_DRIFT_PX / night.span_h
    exposure, nearby = np.arange(night.exposures)[:, None], np.mgrid[-2:3, -2:3, -2:3, -2:3].reshape(4, -1)
    recovered = []
    for mover in movers:
        x, y, vx, vy = np.rint([mover.x, mover.y, mover.vx / step, mover.vy / step])[:, None] + nearby
        column = np.rint(x + vx * step * night.hours[:, None]).astype(int) - images.x.values[0]
        row = np.rint(y + vy * step * night.hours[:, None]).astype(int) - images.y.values[0]
        q = scale * ((row >= 0) & (row < psi.shape[1]) & (column >= 0) & (column < psi.shape[2]))
        at = exposure, row.clip(0, psi.shape[1] - 1), column.clip(0, psi.shape[2] - 1)
        recovered.append(np.max((q * psi[at]).sum(0) / np.sqrt((q**2 * phi[at]).sum(0) + 1e-30)) > THRESHOLD)
    return np.array(recovered)
