"""Two-body motion on every conic. Vectors are ICRF, in au and au/day, unless a name says otherwise."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from xstack.simd import kernel

GM_SUN = 2.9591220828411956e-4  # au^3/day^2
AU_KM = 149_597_870.7
C_AU_DAY = 299_792.458 * 86400 / AU_KM
State = tuple[float, float, float, float, float, float]

_COS, _SIN = math.cos(_OBLIQUITY := math.radians(84381.448 / 3600)), math.sin(_OBLIQUITY)
_TO_ECLIPTIC = np.array([[1, 0, 0], [0, _COS, _SIN], [0, -_SIN, _COS]])
_SERIES = np.array([[1 / math.factorial(2 * term + n) for n in (2, 3)] for term in range(8, -1, -1)])


@kernel
def _stumpff(s: float, beta: float) -> tuple[float, float]:
    """The functions G2 and G3 of the universal anomaly `s`, where `beta` is gm / a."""
    x = beta * s * s
    if abs(x) < 1:
        c2 = c3 = 0.0
        for term in range(len(_SERIES)):
            c2, c3 = _SERIES[term, 0] - x * c2, _SERIES[term, 1] - x * c3
        return s * s * c2, s * s * s * c3
    root = math.sqrt(abs(beta))
    if beta > 0:
        return (1 - math.cos(root * s)) / beta, (s - math.sin(root * s) / root) / beta
    return (1 - math.cosh(root * s)) / beta, (s - math.sinh(root * s) / root) / beta


@kernel
def _solve(r0: float, eta: float, beta: float, dt: float, gm: float) -> float:
    """The universal anomaly after `dt` > 0, by Newton's method inside a bracket."""
    root = math.sqrt(abs(beta))
    low, high = 0.0, 2 * math.pi / root if beta > 0 else (24 * dt / gm) ** (1 / 3)
    if beta < 0:  # No arc is quicker than the one centred on perihelion.
        high = min(high, 2 * math.asinh(root**3 * dt / (2 * gm) + root * high / 2) / root)
    s, step, zeta = min(dt / r0, high / 2), high, gm - beta * r0
    for _ in range(200):
        g2, g3 = _stumpff(s, beta)
        late = r0 * s + eta * g2 + zeta * g3 - dt
        low, high = (s, high) if late < 0 else (low, s)
        newton = late / (r0 + eta * (s - beta * g3) + zeta * g2)
        if abs(newton) <= 1e-10 * s or high - low <= 1e-15 * s:
            break
        step = newton if low < s - newton < high and abs(newton) < abs(step) / 2 else s - (low + high) / 2
        s -= step
    return s


@kernel
def advance(state: NDArray, dt: float, gm: float) -> State:
    """One state, `dt` days later, about a mass `gm` > 0."""
    x, y, z, vx, vy, vz = state[0], state[1], state[2], state[3], state[4], state[5]
    r0 = math.sqrt(x * x + y * y + z * z)
    over, eta, speed2 = 1 / r0, x * vx + y * vy + z * vz, vx * vx + vy * vy + vz * vz
    beta = 2 * gm * over - speed2
    zeta, s = gm - beta * r0, dt * over
    if s * s * (speed2 + gm * over) < 1e-3:  # The series is then good enough for the one correction below.
        a, b = eta * over * s / 2, zeta * over * s * s / 6
        s *= 1 - a + 2 * a * a - b + a * (5 * b - 5 * a * a + beta * s * s / 12)
    else:
        if beta > 0:
            period = 2 * math.pi * gm / (beta * math.sqrt(beta))
            dt -= period * np.rint(dt / period)
        sign = math.copysign(1.0, dt)
        s = sign * _solve(r0, sign * eta, beta, abs(dt), gm)
    g2, g3 = _stumpff(s, beta)
    g1, g0 = s - beta * g3, 1 - beta * g2
    r = r0 + eta * g1 + zeta * g2
    step = (dt - r0 * s - eta * g2 - zeta * g3) / r
    g1, g2, g3 = g1 + step * g0, g2 + step * g1, g3 + step * g2
    pull = gm / (r0 + eta * g1 + zeta * g2)
    f, g, df, dg = 1 - gm * over * g2, dt - gm * g3, -pull * over * g1, 1 - pull * g2
    return f * x + g * vx, f * y + g * vy, f * z + g * vz, df * x + dg * vx, df * y + dg * vy, df * z + dg * vz


@kernel
def _advance_each(states: NDArray, dt: NDArray, gm: float) -> None:
    for row in range(len(dt)):
        for axis, value in enumerate(advance(states[row], dt[row], gm)):
            states[row, axis] = value


def propagate(states: ArrayLike, dt: ArrayLike, gm: float = GM_SUN) -> NDArray:
    """States (..., 6) after `dt` (...) days. The two are broadcast together.

    >>> propagate([1, 0, 0, 0, 1, 0], np.pi / 3, gm=1).round(3)
    array([ 0.5  ,  0.866,  0.   , -0.866,  0.5  ,  0.   ])
    """
    shape = np.broadcast_shapes(np.shape(states)[:-1], np.shape(dt))
    moved = np.array(np.broadcast_to(states, (*shape, 6)), float, order="C")
    _advance_each(moved.reshape(-1, 6), np.array(np.broadcast_to(dt, shape), float).ravel(), float(gm))
    return moved


def to_ecliptic(vectors: ArrayLike) -> NDArray:
    """Positions (..., 3) or states (..., 6), on the axes of the J2000 ecliptic."""
    return (np.reshape(vectors, (-1, 3)) @ _TO_ECLIPTIC.T).reshape(np.shape(vectors))


def from_ecliptic(vectors: ArrayLike) -> NDArray:
    return (np.reshape(vectors, (-1, 3)) @ _TO_ECLIPTIC).reshape(np.shape(vectors))


@kernel
def _since_perihelion(q: NDArray, e: NDArray, anomaly: NDArray, gm: float) -> NDArray:
    days = np.empty(len(q))
    for row in range(len(q)):
        beta = gm * (1 - e[row]) / q[row]
        half = math.sqrt(q[row] / (gm * (1 + e[row]))) * math.tan(anomaly[row] / 2)
        x = math.sqrt(abs(beta)) * half
        s = 2 * half * (1.0 if x == 0 else math.atan(x) / x if beta > 0 else math.atanh(x) / x)
        days[row] = q[row] * s + gm * e[row] * _stumpff(s, beta)[1]
    return days


def elements(states_ecliptic: ArrayLike, gm: float = GM_SUN) -> dict[str, NDArray]:
    """`a`, `q`, `e`, `inc`, `node`, `argPeri`, `ma` (au, degrees) and `since_perihelion` (days, from the nearest).

    A hyperbola has `a` < 0 and a signed `ma`. An orbit in the ecliptic has `node` 0.
    """
    position, velocity = np.split(np.asarray(states_ecliptic, float), 2, axis=-1)
    r, pole = np.linalg.norm(position, axis=-1), np.cross(position, velocity)
    h, (hx, hy, hz) = np.linalg.norm(pole, axis=-1), np.moveaxis(pole, -1, 0)
    node = np.arctan2(hx, 0.0 - hy)  # Not -hy: arctan2(0, -0.0) is 180 degrees.
    to_node = np.stack([np.cos(node), np.sin(node), np.zeros_like(node)], -1)
    latitude = np.arctan2(np.vecdot(position, np.cross(pole, to_node)), h * np.vecdot(position, to_node))
    with np.errstate(divide="ignore", invalid="ignore"):
        e_cos, e_sin = h * h / (gm * r) - 1, h * np.vecdot(position, velocity) / (gm * r)
        e, anomaly = np.hypot(e_cos, e_sin), np.arctan2(e_sin, e_cos)
        q = h * h / (gm * (1 + e))
        a = q / (1 - e)
        days = _since_perihelion(np.ravel(q), np.ravel(e), np.ravel(anomaly), float(gm)).reshape(q.shape)
        ma = np.degrees(days * np.sqrt(gm / np.abs(a) ** 3))
        return {
            "a": a,
            "q": q,
            "e": e,
            "inc": np.degrees(np.arctan2(np.hypot(hx, hy), hz)),
            "node": np.degrees(node) % 360,
            "argPeri": np.degrees(latitude - anomaly) % 360,
            "ma": np.where(e < 1, ma % 360, ma),
            "since_perihelion": days,
        }


def from_cometary(
    q: ArrayLike,
    e: ArrayLike,
    inc: ArrayLike,
    node: ArrayLike,
    argPeri: ArrayLike,
    since_perihelion: ArrayLike,
    gm: float = GM_SUN,
) -> NDArray:
    """Ecliptic states (..., 6) from the `elements` of those names."""
    q, e, inc, node, peri = np.broadcast_arrays(q, e, np.radians(inc), np.radians(node), np.radians(argPeri))
    to_node = np.stack([np.cos(node), np.sin(node), np.zeros_like(node)], -1)
    ahead = np.stack([-to_node[..., 1] * np.cos(inc), to_node[..., 0] * np.cos(inc), np.sin(inc)], -1)
    cos, sin, speed = np.cos(peri)[..., None], np.sin(peri)[..., None], np.sqrt(gm * (1 + e) / q)[..., None]
    perihelion = np.concatenate(
        [q[..., None] * (cos * to_node + sin * ahead), speed * (cos * ahead - sin * to_node)], -1
    )
    return propagate(perihelion, since_perihelion, gm)


def from_keplerian(
    a: ArrayLike, e: ArrayLike, inc: ArrayLike, node: ArrayLike, argPeri: ArrayLike, ma: ArrayLike, gm: float = GM_SUN
) -> NDArray:
    """Ecliptic states (..., 6) from the `elements` of those names. A parabola needs `from_cometary`."""
    a, e, ma = np.broadcast_arrays(a, e, np.asarray(ma, float))
    ma = np.where(e < 1, ma - 360 * np.rint(ma / 360), ma)
    return from_cometary(a * (1 - e), e, inc, node, argPeri, np.radians(ma) * np.sqrt(np.abs(a) ** 3 / gm), gm)


def hg_dimming(r: ArrayLike, delta: ArrayLike, phase_rad: ArrayLike, g: ArrayLike = 0.15) -> NDArray:
    """Magnitudes to add to H, by the IAU's H, G law in its full form (Bowell et al. 1989).

    >>> float(hg_dimming(10, 10, 0))
    10.0
    """
    sine, tangent, g = np.sin(phase_rad), np.tan(np.abs(phase_rad) / 2), np.asarray(g)
    near, surge = np.exp(-90.56 * tangent**2), sine / (0.119 + 1.341 * sine - 0.754 * sine**2)
    first, second = (
        near * (1 - c * surge) + (1 - near) * np.exp(-a * tangent**b)
        for a, b, c in ((3.332, 0.631, 0.986), (1.862, 1.218, 0.238))
    )
    with np.errstate(divide="ignore"):
        return 5 * np.log10(np.multiply(r, delta)) - 2.5 * np.log10(np.maximum((1 - g) * first + g * second, 0))
