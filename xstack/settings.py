"""Frozen settings, shared by the Python API and the command line, which is generated from them."""

import difflib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from xstack.errors import InputError

LEAST_MEMORY = 16e6


def _option(default: Any, parse: type, metavar: str, meaning: str) -> Any:
    return field(default=default, metadata={"type": parse, "metavar": metavar, "help": meaning})


def _require_between(settings: object, name: str, low: float, high: float) -> None:
    value = getattr(settings, name)
    if value is None:
        return
    if not (isinstance(value, Real) and low <= float(value) <= high):
        raise InputError(f"--{name.replace('_', '-')} must be a number from {low:g} to {high:g}, not {value}.")
    object.__setattr__(settings, name, float(value))


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How exposures are read."""

    differenced: bool = _option(False, bool, "", "the static sky is already subtracted")
    fwhm: float | None = _option(None, float, "PX", "PSF width, where neither stars nor the file give a PSF")
    zero_point: float | None = _option(None, float, "MAG", "magnitude of one count in the reference exposure")
    table: str | None = _option(None, str, "FILE", "table with columns file, and fwhm, psf or zero_point")
    site: str | None = _option(None, str, "CODE", "MPC observatory code, recorded in the cube")
    time_key: str | None = _option(None, str, "KEY", "header keyword that holds the time")
    hdu: str | int | None = _option(None, str, "NAME|N", "extension that holds the image")

    def __post_init__(self) -> None:
        _require_between(self, "fwhm", 0.5, 50)
        _require_between(self, "zero_point", -50, 100)
        if self.table is not None:
            object.__setattr__(self, "table", str(self.table))


@dataclass(frozen=True, kw_only=True)
class Detection:
    """What counts as a detection, and how much the screen may give away."""

    threshold: float | None = _option(None, float, "SNR", "accept tracks above this S/N")
    false_alarm: float | None = _option(
        None, float, "P", "chance that noise alone gives any accepted track (default 0.01)"
    )
    mismatch: float = _option(0.3, float, "F", "largest mean share of S/N that the screen's bank may lose")
    dismissal: float = _option(0.02, float, "P", "chance that the screen drops a track just at the threshold")

    def __post_init__(self) -> None:
        if self.threshold is not None and self.false_alarm is not None:
            raise InputError("Give --threshold or --false-alarm, not both.")
        _require_between(self, "threshold", 3, 1e6)
        _require_between(self, "false_alarm", 1e-30, 0.999)
        _require_between(self, "mismatch", 0.01, 0.5)
        _require_between(self, "dismissal", 1e-6, 0.5)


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
        if self.workers is not None and not (isinstance(self.workers, Integral) and 1 <= self.workers <= 4096):
            raise InputError(f"--workers must be a whole number from 1 to 4096, not {self.workers}.")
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
