"""The keys that a recipe may hold, where each may stand, and their values as people type them."""

import difflib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import Field, fields
from functools import partial
from typing import Any

from xstack.errors import InputError
from xstack.paths import Location
from xstack.settings import Detection, Injection, Matching, Reading, Resources, span

Keys = dict[str, Callable[[Any], Any]]
LEAST_PATCH = 32


class _WrongValueError(Exception):
    """Its argument says what was expected."""


class FileName(str):
    """A path or URL, which if relative starts at the recipe's folder."""

    def under(self, folder: Location) -> str:
        return str(self) if "://" in self or self.startswith("~") else str(folder / str(self))


def _text(value: Any) -> str:
    if type(value) not in (str, int) or not str(value).strip():
        raise _WrongValueError("text in quotes")
    return str(value).strip()


def _path(value: Any) -> FileName:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise _WrongValueError("a path or URL in quotes")
    return FileName(value.strip())


def _paths(value: Any) -> list[FileName]:
    return [_path(item) for item in (value if isinstance(value, list) and value else [value])]


def _number(value: Any) -> float:
    if type(value) in (str, int, float):
        with suppress(ValueError, OverflowError):
            return float(value)
    raise _WrongValueError("a number")


def _whole(value: Any) -> int:
    if not (number := _number(value)).is_integer():
        raise _WrongValueError("a whole number")
    return int(number)


def _switch(value: Any) -> bool:
    if (word := str(value).lower()) not in ("true", "false"):
        raise _WrongValueError("true or false")
    return word == "true"


def _range(value: Any) -> tuple[float, float]:
    with suppress(_WrongValueError, TypeError, ValueError):
        low, high = map(_number, value.split(":") if isinstance(value, str) else value)
        return low, high
    raise _WrongValueError('a range, like "2:25" or [2, 25]')


def _rate_unit(value: Any) -> str:
    if not (match := re.fullmatch(r"(arcsec|pix|pixels?|px) ?/ ?(h|hr|hour)", str(value).strip().lower())):
        raise _WrongValueError('"arcsec/h" or "pix/h"')
    return "arcsec/h" if match[1] == "arcsec" else "pix/h"


def _patch(value: Any) -> int:
    if (side := _whole(value)) and side < LEAST_PATCH:
        raise _WrongValueError(f"a side of at least {LEAST_PATCH} pixels, or 0 for no patches")
    return side


def _setting(option: Field, value: Any) -> Any:
    if re.match("FILE|DIR", option.metadata["metavar"]):
        return _path(value)
    return {bool: _switch, int: _whole, float: _number, str: _text, span: _range}[option.metadata["type"]](value)


def _keys_of(kind: type) -> Keys:
    return {option.name: partial(_setting, option) for option in fields(kind)}


MOTION: Keys = {"rate": _range, "rate_unit": _rate_unit, "angle": _range}
MOTION |= {"distance": _range, "inclination": _range, "nearest": _number}
RESOURCES = _keys_of(Resources)
STEPS: dict[str, Keys] = {
    "ingest": _keys_of(Reading),
    "search": {**MOTION, **_keys_of(Detection), **_keys_of(Matching), "patch": _patch},
    "completeness": _keys_of(Injection),
}
SETTINGS: Keys = {name: read for keys in STEPS.values() for name, read in keys.items()}
TOP: Keys = {"output": _path, "field": lambda tables: tables, **SETTINGS, **RESOURCES}
FIELD: Keys = {"name": _text, "inputs": _paths, "each": _path, **SETTINGS}


def respelt(message: str) -> str:
    """With options as a recipe spells them.

    >>> respelt("Give --rate-unit, or --overwrite.")
    'Give rate_unit, or --overwrite.'
    """

    def key(flag: re.Match) -> str:
        return name if (name := flag[1].replace("-", "_")) in TOP else flag[0]

    return re.sub(r"(?<![\w/-])--([a-z-]+)", key, message)


@contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {respelt(str(error))}") from error


def _unknown(name: str, known: list[str]) -> InputError:
    if name in TOP:
        return InputError(f"{name!r} is for the whole recipe. Move it to the top, above the first [table].")
    if name in FIELD:
        return InputError(f"{name!r} belongs directly under a [[field]] line.")
    guess = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {guess[0]!r}?" if guess else f"The keys are {', '.join(known)}."
    return InputError(f"unknown key {name!r}. {hint}")


def _entries(table: dict[str, Any], keys: Keys, steps: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if (name := key.strip().lower().replace("-", "_")) in steps:
            if not isinstance(value, dict):
                raise InputError(f"{key!r} must be one table, written [{name}], or [field.{name}] for one field.")
            if name == "completeness":  # Even an empty table asks for the step.
                yield name, True
            # TOML puts every key below a header into that table, and `xstack search` takes them all too.
            yield from _entries(value, {name: keys[name] for name in keys if name in SETTINGS | RESOURCES}, ())
        elif name not in keys:
            raise _unknown(name, [*keys, *steps])
        else:
            try:
                yield name, keys[name](value)
            except _WrongValueError as error:
                raise InputError(f"{key} must be {error}, not {value!r}.") from None


def read_keys(table: dict[str, Any], keys: Keys) -> dict[str, Any]:
    """The checked values of a table, and of the steps' tables within it."""
    values: dict[str, Any] = {}
    for name, value in _entries(table, keys, tuple(STEPS)):
        if name in values:
            raise InputError(f"{name!r} is given twice. Keep one.")
        values[name] = value
    return values
