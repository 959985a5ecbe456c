"""Massless bodies among the Sun, the planets and the Moon, integrated by SciPy's DOP853."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.integrate import solve_ivp

from xstack.dynamics import planets
from xstack.dynamics.kepler import AU_KM, C_AU_DAY, elements
from xstack.dynamics.planets import COUNT, EARTH, GM, RADIUS, SUN
from xstack.errors import RunError
from xstack.simd import kernel

TOLERANCE, _BATCH, _BATCH_STATES = 1e-11, 1024, 1_000_000
_SCALE = np.array([1, 1, 1, 0.01, 0.01, 0.01])
_EARTH_J2 = 1.08263e-3
# What the model lacks, as a first displacement (au) and a steady push (au/day^2) along the path. The push stands
# for the asteroids' pull and the Yarkovsky effect, and is sized to cover 19 in 20 main-belt orbits over 15 years.
_DOUBT_AU, _DOUBT_PUSH, _BELT_AU = 1 / AU_KM, 2e-13, 3.5


@kernel
def pull(bodies: NDArray, first: int, x: float, y: float, z: float) -> tuple[float, float, float, bool]:
    """The acceleration at a barycentric position from the bodies from `first` on, and whether it is inside one."""
    ax = ay = az = 0.0
    inside = False
    for body in range(first, COUNT):
        dx, dy, dz = bodies[body, 0] - x, bodies[body, 1] - y, bodies[body, 2] - z
        square = dx * dx + dy * dy + dz * dz
        inside |= square < RADIUS[body] ** 2
        square = max(square, RADIUS[body] ** 2)  # A singular force would stall the whole batch.
        strength = GM[body] / (square * math.sqrt(square))
        if body == EARTH and square < 1e-4:
            bulge = 1.5 * _EARTH_J2 * RADIUS[EARTH] ** 2 / square * strength
            az += 2 * bulge * dz
            strength += bulge * (1 - 5 * dz * dz / square)
        ax, ay, az = ax + strength * dx, ay + strength * dy, az + strength * dz
    return ax, ay, az, inside


@kernel
def _rates(
    clock: float, flat: NDArray, leg: NDArray, push: float, life: NDArray, terms: NDArray, layout: NDArray
) -> NDArray:
    """How states change with `clock`. A row of `leg` is an object's epoch, its MJD at clock 0, and its days a tick.

    An object found inside a body has its `life`, a first and a last MJD, cut short.
    """
    rates, bodies, placed = np.empty_like(flat), np.empty((COUNT, 6)), -1.0
    for row in range(len(leg)):
        at, pace = 6 * row, leg[row, 2]
        mjd = leg[row, 1] + pace * clock
        if mjd != placed:
            planets.place(terms, layout, mjd, bodies)
            placed = mjd
        ax, ay, az, inside = pull(bodies, SUN, flat[at], flat[at + 1], flat[at + 2])
        if inside and life[row, 0] < mjd < life[row, 1]:
            life[row, int(mjd > leg[row, 0])] = mjd
        x, y, z = flat[at] - bodies[SUN, 0], flat[at + 1] - bodies[SUN, 1], flat[at + 2] - bodies[SUN, 2]
        vx, vy, vz = flat[at + 3] - bodies[SUN, 3], flat[at + 4] - bodies[SUN, 4], flat[at + 5] - bodies[SUN, 5]
        over, speed2 = 1 / max(math.sqrt(x * x + y * y + z * z), RADIUS[SUN]), vx * vx + vy * vy + vz * vz
        relativity = GM[SUN] / C_AU_DAY**2 * over**3
        outward, forward = relativity * (4 * GM[SUN] * over - speed2), relativity * 4 * (x * vx + y * vy + z * vz)
        if push and speed2:
            forward += push * min(1.0, _BELT_AU * over) / math.sqrt(speed2)
        for axis in range(3):
            rates[at + axis] = pace * flat[at + 3 + axis]
        rates[at + 3] = pace * (ax + outward * x + forward * vx)
        rates[at + 4] = pace * (ay + outward * y + forward * vy)
        rates[at + 5] = pace * (az + outward * z + forward * vz)
    return rates


def _follow(states: NDArray, leg: NDArray, clocks: NDArray, life: NDArray, push: float, tolerance: float) -> NDArray:
    """Barycentric states (object, clock, 6), at rising `clocks` > 0."""
    solution = solve_ivp(
        _rates,
        (0.0, clocks[-1]),
        states.ravel(),
        "DOP853",
        t_eval=clocks,
        args=(leg, push, life, *planets.series()),
        rtol=3e-14,
        atol=np.tile(_SCALE, len(states)) * tolerance / math.sqrt(len(states)),  # SciPy bounds the rms of the errors.
    )
    if not solution.success:
        raise RunError(f"The orbits cannot be integrated: {solution.message}")
    return solution.y.reshape(len(states), 6, -1).transpose(0, 2, 1)


def _integrate_batch(states: NDArray, epochs: NDArray, times: NDArray, push: float, tolerance: float) -> NDArray:
    """Bring all to one time, from which they share their steps and the planets' positions. `times` must rise."""
    start, life = np.clip(np.median(epochs), times[0], times[-1]), np.tile([-np.inf, np.inf], (len(states), 1))
    if (epochs != start).any():
        leg = np.column_stack([epochs, epochs, start - epochs])
        states = _follow(states, leg, np.ones(1), life, push, tolerance)[:, 0]
    moved = np.repeat(states[:, None], len(times), axis=1)
    for way in (-1, 1):
        if len(ahead := np.flatnonzero(way * (times - start) > 0)[::way]):
            leg = np.column_stack(np.broadcast_arrays(epochs, start, way))
            moved[:, ahead] = _follow(states, leg, way * (times[ahead] - start), life, push, tolerance)
    moved[(times <= life[:, :1]) | (times >= life[:, 1:])] = np.nan
    return moved


def _batches(states: NDArray, epochs: NDArray, size: int) -> Iterator[NDArray]:
    """A batch takes the shortest step that any of its orbits needs, so like goes with like."""
    q = elements(states)["q"]
    kind = np.digitize(q, (0.1, 0.4, 1.1, 1.7, 2.2, 6))
    order = np.lexsort((q, epochs, kind))
    for alike in np.split(order, np.flatnonzero(np.diff(kind[order])) + 1):
        yield from (alike[first : first + size] for first in range(0, len(alike), size))


def integrate(
    states: NDArray, epochs_tdb: ArrayLike, mjd_tdb: ArrayLike, *, tolerance: float = TOLERANCE, disturbed: bool = False
) -> NDArray:
    """Heliocentric states (object, time, 6), from heliocentric states (object, 6). NaN beyond a collision.

    `tolerance` is in au a step. A `disturbed` path differs from the plain one by about as much as the true path may.
    """
    epochs = np.broadcast_to(np.asarray(epochs_tdb, float), len(states))
    times, which = np.unique(np.ravel(mjd_tdb).astype(float), return_inverse=True)
    moved, sun, starts = np.empty((len(states), len(which), 6)), planets.sun(times), states + planets.sun(epochs)
    if disturbed:
        starts[:, :3] += _DOUBT_AU * starts[:, 3:] / np.linalg.norm(starts[:, 3:], axis=1, keepdims=True)
    if moved.size:
        for batch in _batches(states, epochs, max(1, min(_BATCH, _BATCH_STATES // len(times)))):
            paths = _integrate_batch(starts[batch], epochs[batch], times, _DOUBT_PUSH * disturbed, tolerance)
            moved[batch] = (paths - sun)[:, which]
    return moved
