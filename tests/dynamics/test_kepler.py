import numpy as np
import pytest
from scipy.integrate import solve_ivp

from xstack.dynamics import kepler
from xstack.dynamics.kepler import GM_SUN, elements, from_cometary, from_keplerian, propagate

COUNT = 5000
ECCENTRICITIES = {
    "round": lambda rng: 10 ** rng.uniform(-16, -1, COUNT),
    "ellipse": lambda rng: rng.uniform(0, 1, COUNT),
    "parabola": lambda rng: 1 + rng.normal(size=COUNT) * 10 ** rng.uniform(-17, -2, COUNT),
    "hyperbola": lambda rng: 10 ** rng.uniform(0, 4, COUNT),
}


@pytest.fixture(params=ECCENTRICITIES)
def conics(request):
    rng = np.random.default_rng(1)
    shape = 10 ** rng.uniform(-1, 2, COUNT), ECCENTRICITIES[request.param](rng), *rng.uniform(0, 180, (3, COUNT))
    return shape, *(rng.normal(size=(2, COUNT)) * 10 ** rng.uniform(-3, 3.5, (2, COUNT)))


def assert_close(found, expected, share):
    for part in (slice(3), slice(3, 6)):
        miss = np.linalg.norm((found - expected)[..., part], axis=-1)
        assert (miss <= share * np.linalg.norm(expected[..., part], axis=-1)).all()


def test_two_steps_equal_one(conics):
    shape, first, second = conics
    assert_close(propagate(from_cometary(*shape, first), second), from_cometary(*shape, first + second), 1e-7)


def test_energy_and_angular_momentum_are_kept(conics):
    (q, e, *angles), days, _ = conics
    position, velocity = np.split(from_cometary(q, e, *angles, days), 2, axis=1)
    energy = (velocity**2).sum(1) / GM_SUN - 2 / np.linalg.norm(position, axis=1)
    np.testing.assert_allclose(energy * q, e - 1, rtol=1e-10, atol=1e-10)
    np.testing.assert_allclose((np.cross(position, velocity) ** 2).sum(1), GM_SUN * q * (1 + e), rtol=1e-9)


def test_elements_give_back_the_state(conics):
    states = from_cometary(*conics[0], conics[1])
    orbit = elements(states)
    angles = [orbit[name] for name in ("e", "inc", "node", "argPeri")]
    assert_close(from_cometary(orbit["q"], *angles, orbit["since_perihelion"]), states, 1e-7)
    clear = np.abs(orbit["e"] - 1) > 1e-3
    assert_close(from_keplerian(orbit["a"][clear], *np.array([*angles, orbit["ma"]])[:, clear]), states[clear], 1e-7)


@pytest.mark.parametrize("speed", [0.005, 0.017, 0.0243, 0.05, 3.0])
@pytest.mark.parametrize("days", [0.1, 1.2, -30, 400])
def test_newtons_law(speed, days):
    def rates(_, state):
        return np.r_[state[3:], -GM_SUN * state[:3] / np.linalg.norm(state[:3]) ** 3]

    state = np.r_[0.6, 0.0, 0.8, speed * np.array([-0.6, 0.8, 0])]
    truth = solve_ivp(rates, (0, days), state, "DOP853", rtol=1e-13, atol=1e-16).y[:, -1]
    assert_close(propagate(state, days), truth, 1e-12 if abs(days) < 2 else 1e-8)


def test_barkers_equation():
    assert from_cometary(1, 1, 0, 0, 0, np.sqrt(2 / GM_SUN) * 4 / 3)[:3] == pytest.approx([0, 2, 0], abs=1e-13)


def test_no_time_and_many_revolutions():
    state = from_keplerian(1, 0.9, 10, 20, 30, 40)
    assert (propagate(state, 0) == state).all()
    assert_close(propagate(state, 1e5 * 2 * np.pi / np.sqrt(GM_SUN)), state, 1e-7)


@pytest.mark.parametrize("way", [1, -1])
def test_a_circle_in_the_ecliptic(way):
    orbit = elements([0, 1, 0, -way, 0, 0], gm=1)
    assert (orbit["e"], orbit["node"], orbit["inc"]) == (0, 0, 90 - 90 * way)
    assert (orbit["argPeri"] + orbit["ma"]) % 360 == pytest.approx(90 * way % 360)


def test_the_ecliptic_pole():
    pole = kepler.from_ecliptic([0, 0, 1])
    assert pole == pytest.approx([0, -0.397777156, 0.917482062])
    assert kepler.to_ecliptic(np.r_[pole, pole]) == pytest.approx([0, 0, 1] * 2)
