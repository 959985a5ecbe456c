"""Correct a raw exposure for its overscan, bias, dark current and flat field."""

from dataclasses import dataclass, field
from typing import NamedTuple

from numpy.typing import NDArray

from xstack.cube.detector import Detector, Key, Master, correct, key_of
from xstack.cube.frame import CALIBRATIONS, Chip, Frame
from xstack.cube.overscan import borne_out, overscan_level, subtract_overscan
from xstack.cube.planes import Planes
from xstack.cube.robust import is_whole, level
from xstack.errors import InputError


class Steps(NamedTuple):
    bias: Master | None
    dark: tuple[Master, float] | None
    flat: Master | None
    missing: dict[str, str]  # why a kind of master is wanted but cannot be used


def done_by_header(frame: Frame) -> set[str]:
    """A step cannot follow a later one, and a dark takes the bias with it."""
    last = max((CALIBRATIONS.index(kind) for kind in frame.applied), default=-1)
    return set(CALIBRATIONS[: last + 1])


def _reduced(image: NDArray, detector: Detector) -> bool:
    """Whether the pixels show that the bias is gone."""
    floor = overscan_level(image, detector.amplifiers) if detector.amplifiers else level(image)
    return detector.pedestal > detector.noise and floor < detector.pedestal / 2


def _rescaled(image: NDArray, detector: Detector) -> bool:
    """Whether the pixels have been through arithmetic that the calibration frames have not."""
    masters = [master for master in (detector.bias, *detector.darks.values(), *detector.flats.values()) if master]
    return bool(masters) and all(master.whole for master in masters) and not is_whole(image)


def _subtracted(names: list[str]) -> list[str]:
    return [f"{' and '.join(filter(None, [', '.join(names[:-1]), names[-1]]))} subtracted"] if names else []


@dataclass(frozen=True)
class Calibration:
    """The masters of every detector. It holds no pixels."""

    detectors: dict[Key, Detector] = field(default_factory=dict)
    offered: tuple[str, ...] = ()  # the kinds of which there are frames
    asked: tuple[str, ...] = ()  # those of them that an option named
    differenced: bool = False

    def steps(self, frame: Frame, chip: Chip, done: set[str]) -> Steps:
        wanted = [kind for kind in self.offered if kind not in done]
        size = f"{chip.shape[1]} x {chip.shape[0]} pixels{f' of detector {chip.name}' if chip.name else ''}"
        missing = {kind: f"no usable {kind} has its {size}" for kind in wanted}
        if (detector := self.detectors.get(key_of(frame, chip))) is None:
            return Steps(None, None, None, missing)
        bias = detector.bias if "bias" in wanted else None
        dark = detector.dark_for(frame.exposure_s, debiased="bias" in done) if "dark" in wanted else None
        flat = detector.flats.get(frame.band) if "flat" in wanted else None
        if "dark" in wanted and detector.darks:
            lengths = " or ".join(f"{length or 0:g}" for length in detector.darks)
            cause = " without a bias or an overscan" if any(one.holds_bias for one in detector.darks.values()) else ""
            missing["dark"] = f"a dark of {lengths} s cannot be scaled to its {frame.exposure_s or 0:g} s{cause}"
            if cause and "bias" in done:
                missing["dark"] = "its bias is subtracted already, but not that of the darks"
        if "flat" in wanted and frame.band:
            missing["flat"] = f"no usable flat has its filter, {frame.band}, and its {size}"
        debiased = "bias" in done or detector.amplifiers or bias or (dark and dark[0].holds_bias)
        if flat and not debiased and "flat" not in self.asked:
            flat, missing["flat"] = None, "with no bias, dark or overscan, a flat would print itself on the bias level"
        chosen = {"bias": bias, "dark": dark, "flat": flat}
        return Steps(bias, dark, flat, {kind: cause for kind, cause in missing.items() if not chosen[kind]})

    def _done(self, frame: Frame, detector: Detector | None, image: NDArray) -> tuple[set[str], list[str]]:
        done = done_by_header(frame)
        notes = [f"{kind} not applied: the header says that it is calibrated" for kind in self.offered if kind in done]
        if detector is None or done:
            return done, notes
        if (reduced := _reduced(image, detector)) or _rescaled(image, detector):
            done = {*self.offered} - {*self.asked} | ({"bias"} if reduced else set())
        skipped = [kind for kind in self.offered if kind in done]
        return done, [f"{kind} not applied: the pixels are calibrated already" for kind in skipped]

    def apply(self, frame: Frame, chip: Chip, planes: Planes) -> list[str]:
        """Calibrate the planes in place, and say what was done."""
        if self.differenced or not (self.offered or chip.amplifiers):
            return []
        image, detector = planes.image, self.detectors.get(key_of(frame, chip))
        done, notes = self._done(frame, detector, image)
        bias, dark, flat, missing = self.steps(frame, chip, done)
        for kind, cause in missing.items():
            if kind in self.asked:
                raise InputError(f"{cause}. Give another --{kind}.")
            notes.append(f"{kind} not applied: {cause}")
        names = []
        amplifiers = detector.amplifiers if detector else chip.amplifiers
        expected = detector is not None and "bias" not in done
        if borne_out(image, amplifiers, expected=expected):
            subtract_overscan(image, amplifiers)
            names.append("overscan")
        elif amplifiers and expected and (bias or dark or flat):
            raise InputError("its overscan is uneven or above the sky, unlike that of the other exposures.")
        elif chip.amplifiers:
            notes.append("overscan cards ignored: the pixels do not bear them out")
        if bias:
            names.append(f"bias ({bias.count})")
        if dark:
            names.append(f"dark ({dark[0].count}{f', scaled by {dark[1]:.3g}' if dark[1] != 1 else ''})")
        if bias or dark or flat:
            correct(image, [*([(bias, 1.0)] if bias else []), *([dark] if dark else [])], flat, planes.variance)
        return [*_subtracted(names), *([f"divided by a flat ({flat.count})"] if flat else []), *notes]
