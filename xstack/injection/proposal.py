"""The proposal: the distribution from which fakes are drawn, and the seeded draw."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xstack.engine.plan import Design
from xstack.errors import InputError
from xstack.injection.field import Field
from xstack.injection.populations import Population
from xstack.injection.spacing import Curved, spread
from xstack.likelihood.window import NoiseModel
from xstack.motion.paths import state_size
from xstack.settings import Injection

STEP_MAG = 0.1  # Ranges that xstack chooses end on multiples of this, so that grids share their cells.
_BRIGHTER, _FAINTER = 2.0, 1.0  # magnitudes from the predicted limit
_SNR_RANGE = (1e-3, 1e7)
_MOST_LINES, _MOST_PLACES = 2e6, 2e7  # drawn at once. An orbit takes memory for its place in each exposure.


def fake_dtype(size: int) -> np.dtype:
    """`state` is a track's, of `size` values, in the stack's indices. `key` seeds the photon noise."""
    light = [(name, "f8") for name in ("flux", "amplitude", "period", "phase")]
    return np.dtype([("state", "f8", (size,)), *light, ("key", "u8"), ("pass", "i8")])


FAKE = fake_dtype(4)  # on a straight line


def snr_per_count(model: NoiseModel) -> float:
    """Of an untrailed source on blank sky in every exposure."""
    return float(np.linalg.norm(model.point_response) / model.flux_unit)


@dataclass(frozen=True)
class Brightness:
    """A range of magnitudes or of fluxes."""

    axis: str  # "mag" or "flux"
    low: float
    high: float
    zero_point: float | None

    def flux_at(self, share: NDArray) -> NDArray:
        """Evenly in the logarithm, from `low` at 0 to `high` at 1."""
        if self.axis == "flux":
            return self.low * (self.high / self.low) ** share
        assert self.zero_point is not None
        return 10 ** (0.4 * (self.zero_point - self.low - share * (self.high - self.low)))

    @classmethod
    def covering(cls, faintest: float, brightest: float, zero_point: float | None) -> "Brightness":
        """The range of whole steps that holds two fluxes."""
        mags = (zero_point or 0) - 2.5 * np.log10([brightest, faintest])
        low, high = np.floor(mags[0] / STEP_MAG + 1e-9) * STEP_MAG, np.floor(mags[1] / STEP_MAG + 1) * STEP_MAG
        if zero_point is None:
            return cls("flux", float(10 ** (-0.4 * high)), float(10 ** (-0.4 * low)), None)
        return cls("mag", round(low, 6), round(high, 6), zero_point)


def asked_brightness(asked: Injection, zero_point: float | None) -> Brightness | None:
    if asked.mag is not None and zero_point is None:
        raise InputError(
            "These exposures have no zero point, so --mag has no meaning. "
            "Give one with --zero-point MAG, or ask for counts with --flux LO:HI."
        )
    if asked.mag is not None:
        return Brightness("mag", *asked.mag, zero_point)
    return None if asked.flux is None else Brightness("flux", *asked.flux, zero_point)


def around_the_limit(model: NoiseModel, design: Design, zero_point: float | None) -> Brightness:
    """From below the ideal limit to well above the one that trailing and the static sky leave to most tracks."""
    unit = np.repeat(np.linspace(0.1, 0.9, 5)[:, None], 2, axis=1)
    velocity = np.concatenate([part.sample(unit, 0)[0] for part in design.space.parts])
    speed, limit = np.hypot(*velocity.T), design.threshold / snr_per_count(model)
    left = float((np.sqrt(design.metric.kept_at(speed)) * design.metric.untrailed_efficiency(speed)).min())
    return Brightness.covering(limit * 10 ** (-0.4 * _FAINTER), limit / left * 10 ** (0.4 * _BRIGHTER), zero_point)


@dataclass(frozen=True)
class Proposal:
    """Uniform in magnitude, position, amplitude and period, with the motions of a population."""

    asked: Injection
    brightness: Brightness
    population: Population
    design: Design

    def describe(self) -> dict[str, Any]:
        asked = self.asked
        return {
            "distribution": "uniform in each, and in the logarithm of flux",
            self.brightness.axis: [self.brightness.low, self.brightness.high],
            **self.population.describe(),
            "amplitude": list(asked.amplitude or (0.0, 0.0)),
            "period": list(asked.period),
            "fakes": asked.fakes,
            "seed": asked.seed,
        }

    def draw(self, model: NoiseModel) -> NDArray:
        """The fakes, in order of their passes."""
        asked, population, field, stack = self.asked, self.population, self.population.field, model.stack
        with np.errstate(over="ignore"):
            faintest, brightest = np.sort(self.brightness.flux_at(np.arange(2))) * snr_per_count(model)
        if not (_SNR_RANGE[0] < brightest < _SNR_RANGE[1]):
            raise InputError(
                f"These fakes would have S/N from {faintest:.2g} to {brightest:.2g}, far from the limit of the search. "
                f"Check --{self.brightness.axis} and the zero point, or leave the range out to have one chosen."
            )
        # The whole box is filled, to keep positions uniform. Those that fall outside the field are then dropped.
        random, passes = np.random.default_rng(asked.seed), 0
        parts: list[NDArray] = []
        curved = Curved(stack, Field(stack).depth) if state_size(stack) > 4 else None
        most = _MOST_PLACES // len(stack) if curved else _MOST_LINES
        while (missing := asked.fakes - sum(map(len, parts))) > 0:
            count = int(
                min((missing + 5 * np.sqrt(missing) + 5) * field.size.prod() / field.area / population.possible, most)
            )
            unit, fakes = random.random((6, count)), np.zeros(count, fake_dtype(state_size(stack)))
            fakes["flux"], fakes["phase"] = self.brightness.flux_at(unit[0]), unit[1]
            fakes["amplitude"] = np.interp(unit[2], (0, 1), asked.amplitude or (0, 0))
            fakes["period"], fakes["key"] = np.interp(unit[3], (0, 1), asked.period), random.integers(2**63, size=count)
            states, at = population.draw(unit[4:].T, random)
            if not (some := np.isfinite(states[:, 0])).any():
                continue
            peak, xy = fakes["flux"] * snr_per_count(model) * 10 ** (0.2 * fakes["amplitude"]), np.zeros((count, 2))
            xy[some], fakes["pass"][some] = spread(
                states[some], peak[some], field.size, self.design.metric, stack.hours[[0, -1]], random, curved
            )
            fakes["state"] = at(xy + field.corner)
            fakes["pass"] += passes
            passes = fakes["pass"].max() + 1
            parts.append(fakes[some & field.holds(population.places(fakes["state"]))][:missing])
        fakes = np.concatenate(parts)
        fakes["pass"] = np.unique(fakes["pass"], return_inverse=True)[1]
        return fakes
