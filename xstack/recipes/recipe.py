"""Read a TOML recipe into its fields, each with all its settings."""

import glob
import re
import tomllib
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xstack.errors import InputError
from xstack.motion.choice import LINE_OPTIONS, ORBIT_OPTIONS, Motion, take_motion
from xstack.motion.orbits import Orbits
from xstack.paths import Location, Name, is_local, locate, resolve
from xstack.recipes.keys import FIELD, RESOURCES, SETTINGS, STEPS, TOP, FileName, blaming, read_keys
from xstack.settings import Detection, Injection, Matching, Reading, Resources, split_options

_FOLDER_NAME = re.compile(r"\w([\w .,+=@()-]*[\w+)-])?")
_LONGEST_NAME = 200  # bytes
_WILD = re.compile(r"[*?[]")
_RIVALS = ({"threshold", "false_alarm"}, {"mag", "flux"}, {"planted", "fakes"})
_KEYS = {*SETTINGS, "completeness"}
_QUOTES = 'Text and ranges need straight quotes, as in rate = "2:25", and a path with backslashes needs single ones'


@dataclass(frozen=True)
class Field:
    name: str
    inputs: list[str]
    motion: Motion
    patch: int  # pixels a side; 0 to search the field whole
    options: dict[str, Any]  # of Reading, Detection and Matching
    injection: dict[str, Any] | None  # None to measure no completeness


@dataclass(frozen=True)
class Recipe:
    name: str  # of its file, which marks the results as its own
    output: Location
    fields: list[Field]
    resources: dict[str, Any]


def load_toml(path: Location, kind: str, advice: str) -> dict[str, Any]:
    """`advice` follows a mistake of syntax."""
    try:
        return tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except OSError as error:
        cause = "no such file" if isinstance(error, FileNotFoundError) else error.strerror or error
        raise InputError(f"{path}: {cause}. Give a TOML {kind}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Give a TOML {kind}, saved as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. {advice}.") from error


def _pattern(name: FileName, folder: Location) -> str:
    """Brackets in the folder's own name are not part of a glob."""
    if _WILD.search(name) and is_local(folder) and not locate(name.under(folder)).exists():
        folder = locate(glob.escape(str(folder)))
    return name.under(folder)


def _folders(each: FileName, base: Location, output: Location) -> Iterator[tuple[str, Location]]:
    """The folders that a glob matches, each named by its path from the first wildcard on."""
    pattern = locate(_pattern(each, base))
    if is_local(pattern):
        matches = list(map(locate, glob.glob(str(pattern))))  # noqa: PTH207
    else:
        matches = [locate(pattern.fs.unstrip_protocol(name)) for name in pattern.fs.glob(pattern.path)]
    parts = each.rstrip("/").split("/")
    depth = len(parts) - next((k for k, part in enumerate(parts) if _WILD.search(part)), len(parts) - 1)
    for path in sorted(matches, key=str):
        if path.is_dir() and path.suffix != ".unfinished" and not f"{resolve(path)}/".startswith(f"{output}/"):
            yield "_".join(path.parts[-depth:]).removesuffix(".zarr"), path


def _named_inputs(own: dict[str, Any], base: Location, output: Location) -> list[tuple[str, list[str]]]:
    if "each" not in own:
        if "inputs" not in own:
            raise InputError('it has no inputs. Add inputs = "FOLDER", or each = "GLOB" for a field in each folder.')
        if "name" not in own:
            raise InputError('it has no name. Add name = "NAME".')
        return [(own["name"], [_pattern(name, base) for name in own["inputs"]])]
    if not (folders := list(_folders(own["each"], base, output))):
        raise InputError(f"no folder matches {own['each'].under(base)}. Relative paths start at the recipe's folder.")
    prefix = f"{own['name']}_" if "name" in own else ""
    return [
        (prefix + name, [_pattern(each, folder) for each in own.get("inputs", ())] or [str(folder)])
        for name, folder in folders
    ]


def _settings(values: dict[str, Any], names: Any, base: Location) -> dict[str, Any]:
    return {
        name: value.under(base) if isinstance(value, FileName) else value
        for name, value in values.items()
        if name in names
    }


def _checked(settings: dict[str, Any]) -> tuple[Motion | None, int, dict[str, Any], dict[str, Any] | None]:
    options = dict(settings)
    asked = {name: options.pop(name) for name in (*LINE_OPTIONS, *ORBIT_OPTIONS) if name in options}
    motion = take_motion(asked) if asked.keys() & {"rate", "distance"} else None
    patch = options.pop("patch", 0)
    injection = {name: options.pop(name) for name in STEPS["completeness"] if name in options}
    wanted = (options.pop("completeness", False) or injection) and injection.get("fakes") != 0
    # A shared radius may go with each field's own orbits.
    split_options({"known": ""} | options | (injection if wanted else {}), Reading, Detection, Injection, Matching)
    return motion, patch, options, injection if wanted else None


def _fields(table: dict[str, Any], shared: dict[str, Any], base: Location, output: Location) -> list[Field]:
    own = read_keys(table, FIELD)
    overridden = set().union(*(rivals for rivals in _RIVALS if rivals & own.keys()))
    overridden |= {*ORBIT_OPTIONS} if "rate" in own else {*LINE_OPTIONS} if "distance" in own else set()
    inherited = {name: value for name, value in shared.items() if name not in overridden}
    motion, patch, options, injection = _checked(inherited | _settings(own, _KEYS, base))
    if motion is None:
        raise InputError('it has no rate. Add rate or distance = "LO:HI" to it, or under [search] for every field.')
    if patch and isinstance(motion, Orbits):
        raise InputError("patch is for straight lines. Set patch = 0 for a field with a distance.")
    return [Field(name, inputs, motion, patch, options, injection) for name, inputs in _named_inputs(own, base, output)]


def _require_folder_names(fields: list[Field]) -> None:
    seen: dict[str, str] = {}
    for name in (field.name for field in fields):
        key = unicodedata.normalize("NFC", name).casefold()
        if not _FOLDER_NAME.fullmatch(key) or len(name.encode()) > _LONGEST_NAME:
            raise InputError(
                f"{name!r} cannot name a field's folder. Give a short name of letters, digits and _ . + -, "
                "that starts with a letter or digit."
            )
        if key in seen:
            raise InputError(f"the fields {seen[key]!r} and {name!r} would share a folder. Give one another name.")
        seen[key] = name


def read_recipe(name: Name) -> Recipe:
    """Every mistake in the recipe itself is found here. Each field's inputs are looked for when it runs."""
    document = load_toml(path := locate(name), "recipe", _QUOTES)
    base = resolve(path.parent)
    with blaming(str(path)):
        top = read_keys(document, TOP)
        shared, resources = _settings(top, _KEYS, base), _settings(top, RESOURCES, base)
        _checked(shared)
        Resources(**resources)
        if "output" not in top:
            raise InputError('no folder for the results. Add output = "FOLDER" at the top.')
        output = resolve(top["output"].under(base))
        tables = [top["field"]] if isinstance(top.get("field"), dict) else top.get("field")
        if not (tables and isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
            raise InputError("no fields. Add a [[field]] table, with a name and inputs, for each.")
    fields = []
    for number, table in enumerate(tables, 1):
        with blaming(f"{path}, field {table.get('name', number)!r}"):
            fields += _fields(table, shared, base, output)
    with blaming(str(path)):
        _require_folder_names(fields)
    return Recipe(path.name, output, fields, resources)
