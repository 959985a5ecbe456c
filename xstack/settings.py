"""Frozen settings, shared by the Python API and the command line, which is generated from them."""

import argparse
import difflib
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, cast

from xstack.errors import InputError

LEAST_MEMORY, MOST_FAKES, MOST_NULLS = 16e6, 1_000_000, 1000
DEFAULT_FALSE_ALARM, DEFAULT_NULLS, DEFAULT_FDR = 0.01, 3, 0.1
MOST_RADIUS = 300  # arcsec. Beyond it an orbit's rate is wrong too.
Range = tuple[float, float]


def span(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a range like 2:25") from None
    return low, high


def _option(default: Any, parse: Callable[[str], Any], metavar: str, meaning: str) -> Any:
    return field(default=default, metadata={"type": parse, "metavar": metavar, "help": meaning})


def _require_between(settings: object, name: str, low: float, high: float) -> None:
    value = getattr(settings, name)
    if value is None:
        return
    if not (isinstance(value, Real) and low <= float(value) <= high):
        raise InputError(f"--{name.replace('_', '-')} must be a number from {low:g} to {high:g}, not {value}.")
    object.__setattr__(settings, name, float(value))


def _require_whole(settings: object, name: str, low: int, high: int) -> None:
    if (value := getattr(settings, name)) is None:
        return
    if not (isinstance(value, Integral) and low <= int(value) <= high):
        raise InputError(f"--{name} must be a whole number from {low} to {high}, not {value}.")
    object.__setattr__(settings, name, int(value))


def _require_range(settings: object, name: str, low: float, high: float, unit: str) -> None:
    if (value := getattr(settings, name)) is None:
        return
    import astropy.units as u

    try:
        first, last = u.Quantity(
            value, unit if unit or not hasattr(value, "unit") else value.unit, float
        ).value.tolist()
    except (TypeError, ValueError):
        first = last = math.nan
    if not low <= min(first, last) <= max(first, last) <= high or math.isnan(last):
        raise InputError(f"--{name} must be two numbers from {low:g} to {high:g}, not {value}.")
    if first > last:
        raise InputError(f"The {name} range {first:g}:{last:g} is in the wrong order. Write {last:g}:{first:g}.")
    object.__setattr__(settings, name, (first, last))


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How exposures are read."""

    differenced: bool = _option(False, bool, "", "the static sky is already subtracted")
    fwhm: float | None = _option(None, float, "PX", "PSF width, where neither stars nor the file give a PSF")
    zero_point: float | None = _option(None, float, "MAG", "magnitude of one count in the reference exposure")
    table: str | None = _option(None, str, "FILE", "table of the exposures' times, PSFs or zero points")
    bias: str | None = _option(None, str, "FILE|DIR", "bias frames, or their master")
    dark: str | None = _option(None, str, "FILE|DIR", "dark frames, or their master")
    flat: str | None = _option(None, str, "FILE|DIR", "flat fields, or their master")
    stars: str | None = _option(None, str, "FILE", "table of stars, for the zero point and the astrometry")
    site: str | None = _option(None, str, "SITE", "the observer: an MPC code, or LON,LAT[,HEIGHT_M]")
    time_key: str | None = _option(None, str, "KEY", "header keyword that holds the time")
    hdu: str | int | None = _option(None, str, "NAME|N", "read only this extension (default: every detector)")

    def __post_init__(self) -> None:
        _require_between(self, "fwhm", 0.5, 50)
        _require_between(self, "zero_point", -50, 100)
        for name in ("table", "stars", "bias", "dark", "flat"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, str(getattr(self, name)))


@dataclass(frozen=True, kw_only=True)
class Detection:
    """What counts as a detection, and how much the screen may give away."""

    threshold: float | None = _option(None, float, "SNR", "accept tracks above this S/N")
    false_alarm: float | None = _option(
        None, float, "P", f"chance of any accepted track where nothing moves (default {DEFAULT_FALSE_ALARM})"
    )
    nulls: int | None = _option(
        None, int, "K", f"null searches with shuffled times (default {DEFAULT_NULLS}, or none with --threshold)"
    )
    fdr: float | None = _option(None, float, "Q", f"false discovery rate of levels 1 and 2 (default {DEFAULT_FDR})")
    mismatch: float | None = _option(
        None,
        float,
        "F",
        "share of S/N that the screen's bank may lose: 0.3 of the mean line, or 0.5 of 99 in 100 orbits",
    )
    dismissal: float = _option(0.02, float, "P", "chance that the screen drops a track just at the threshold")
    predict: float = _option(1.0, float, "DAYS", "when, after the last exposure, to predict each orbit's position")

    def __post_init__(self) -> None:
        if self.threshold is not None and self.false_alarm is not None:
            raise InputError("Give --threshold or --false-alarm, not both.")
        _require_between(self, "threshold", 3, 1e6)
        _require_between(self, "false_alarm", 1e-30, 0.999)
        _require_between(self, "mismatch", 0.01, 0.5)
        _require_between(self, "dismissal", 1e-6, 0.5)
        _require_between(self, "predict", -3650, 3650)
        _require_whole(self, "nulls", 0, MOST_NULLS)
        _require_between(self, "fdr", 1e-6, 0.999)
        if self.fdr is not None and not self.shuffles:
            raise InputError("--fdr needs null searches to compare with. Add --nulls K, with K of 1 or more.")

    def mismatch_budget(self, orbits: bool) -> float:
        return self.mismatch or (0.5 if orbits else 0.3)

    @property
    def shuffles(self) -> int:
        return self.nulls if self.nulls is not None else DEFAULT_NULLS if self.threshold is None else 0


@dataclass(frozen=True, kw_only=True)
class _Radius:
    radius: float | None = _option(
        None, float, "ARCSEC", "how far a known object may be from its ephemeris (default 3, or the FWHM if more)"
    )

    def __post_init__(self) -> None:
        if hasattr(self.radius, "unit"):
            with suppress(TypeError, ValueError):
                object.__setattr__(self, "radius", cast(Any, self.radius).to_value("arcsec"))
        _require_between(self, "radius", 0, MOST_RADIUS)


@dataclass(frozen=True, kw_only=True)
class Matching(_Radius):
    """The known objects that a search names."""

    known: Any = _option(None, str, "FILE", "known orbits, in one of Sorcha's formats or as MPCORB")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.radius is not None and self.known is None:
            raise InputError("--radius is for known objects. Give their orbits with --known.")


@dataclass(frozen=True, kw_only=True)
class Forcing(_Radius):
    """What counts as the detection of a known object."""

    threshold: float | None = _option(None, float, "SNR", "detect objects above this S/N")
    false_alarm: float | None = _option(
        None, float, "P", f"chance that noise gives any detection among the objects (default {DEFAULT_FALSE_ALARM})"
    )


@dataclass(frozen=True, kw_only=True)
class Injection:
    """The fakes that measure completeness."""

    mag: Range | None = _option(None, span, "LO:HI", "magnitudes of the fakes (default: around the limit)")
    flux: Range | None = _option(None, span, "LO:HI", "or their counts, on the reference exposure's scale")
    fakes: int = _option(1000, int, "N", "how many")
    seed: int = _option(0, int, "N", "the same seed gives the same fakes")
    amplitude: Range | None = _option(None, span, "LO:HI", "light curves, in magnitudes from peak to peak")
    period: Range = _option((2.0, 12.0), span, "LO:HI", "their periods, in hours")
    gain: float | None = _option(None, float, "E", "electrons per count (default: from the headers and the sky)")
    planted: Any = _option(None, str, "FILE", "table of fakes that are in the exposures already; none are added")
    band: str = _option("r", str, "NAME", "the filter to name in the OSSOS files")

    def __post_init__(self) -> None:
        if self.mag is not None and self.flux is not None:
            raise InputError("Give --mag or --flux, not both.")
        _require_range(self, "mag", -50, 100, "mag")
        _require_range(self, "flux", 1e-30, 1e30, "")
        _require_range(self, "amplitude", 0, 5, "mag")
        _require_range(self, "period", 1e-3, 1e6, "hour")
        _require_whole(self, "fakes", 1, MOST_FAKES)
        _require_whole(self, "seed", 0, 2**63 - 1)
        _require_between(self, "gain", 1e-30, 1e30)
        for name in ("fakes", "seed", "period", "band"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, getattr(Injection, name))
        if self.band not in (*"grizuBVRI",):
            raise InputError(f"--band must be one of OSSOS's filters, g r i z u B V R I, not {self.band!r}.")
        drawn = [name for name in ("fakes", "amplitude", "gain") if getattr(self, name) != getattr(Injection, name)]
        if self.planted is not None and drawn:
            raise InputError(f"--planted adds no fakes, so --{drawn[0]} has no effect. Leave one out.")


@dataclass(frozen=True, kw_only=True)
class Resources:
    """Where the work runs. These settings do not change what is accepted."""

    workers: int | None = _option(None, int, "N", "local threads (default: all cores)")
    scheduler: str | None = _option(None, str, "ADDRESS", "a Dask scheduler to run on")
    device: str = _option("auto", str, "auto|cpu|cuda", "where the kernels run")
    memory: str | int | None = _option(
        None, str, "SIZE", "memory budget per worker (default: 1GB a thread, or less to fit)"
    )
    scratch: str | None = _option(None, str, "DIR|URL", "a place for temporary files that every worker sees")
    progress: bool = _option(True, bool, "", "show progress bars on a terminal")

    def __post_init__(self) -> None:
        _require_whole(self, "workers", 1, 4096)
        if self.device not in ("auto", "cpu", "cuda"):
            raise InputError(f"--device must be auto, cpu or cuda, not {self.device}.")
        if self.memory is not None and (self.memory_bytes or 0) < LEAST_MEMORY:
            raise InputError(f"--memory {self.memory} is too small: give at least 16MB, with its unit.")

    @property
    def memory_bytes(self) -> int | None:
        if self.memory is None:
            return None
        from dask.utils import parse_bytes

        try:
            if re.search(r"\d", str(self.memory)) and math.isfinite(size := parse_bytes(self.memory)):
                return size
        except (ValueError, OverflowError):
            pass
        raise InputError(f"--memory {self.memory} is not a size. Write it like 500MB or 4GB.")


def split_options(options: Mapping[str, Any], *kinds: type) -> tuple[Any, ...]:
    """Deal keyword options out to settings classes. An unknown name is an error.

    >>> split_options({"workers": 2}, Detection, Resources)[1].workers
    2
    """
    names = [[option.name for option in fields(kind)] for kind in kinds]
    known = [name for group in names for name in group]
    for name in options.keys() - set(known):
        guess = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {guess[0]!r}?" if guess else f"The options are {', '.join(known)}."
        raise InputError(f"Unknown option {name!r}. {hint}")
    return tuple(
        kind(**{name: options[name] for name in group if name in options})
        for kind, group in zip(kinds, names, strict=True)
    )
