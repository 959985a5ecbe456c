"""Turn what the user named into a list of FITS files."""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress

from fsspec.utils import glob_translate

from xstack.errors import InputError
from xstack.paths import Location, Name, files_under, is_file, is_local, locate, reaching, resolve

Inputs = Name | Iterable[Name]
_FITS_NAME = re.compile(r"[^.].*\.(fits?|fts|fz)(\.(fz|gz|bz2))?", re.IGNORECASE)


def as_paths(inputs: Inputs) -> list[Location]:
    return [locate(name) for name in ([inputs] if isinstance(inputs, str | os.PathLike | Location) else inputs)]


def _stored(pattern: Location) -> list[Location]:
    """The files that match a glob at a URL. fsspec's own glob passes over a folder that it fails to list."""
    root = next((folder for folder in pattern.parents if not glob.has_magic(folder.path)), pattern.parent)
    names = []
    if root != pattern.parent or "**" in pattern.name:
        names = files_under(root)
    else:
        with suppress(FileNotFoundError):
            names = [entry["name"] for entry in root.fs.ls(root.path, detail=True) if entry["type"] == "file"]
    matches = re.compile(glob_translate(pattern.path)).match
    return [locate(root.fs.unstrip_protocol(name)) for name in names if matches(name)]


def _listed(path: Location) -> list[Location]:
    """The FITS files in a folder, or that match a glob."""
    if is_local(path):
        named = path.iterdir() if path.is_dir() else map(locate, glob.glob(str(path), recursive=True))  # noqa: PTH207
        return [match for match in named if _FITS_NAME.fullmatch(match.name) and match.is_file()]
    with reaching(path):
        stored = _stored(path if glob.has_magic(path.path) else path / "*")
    return [match for match in stored if _FITS_NAME.fullmatch(match.name)]


def find_files(paths: list[Location]) -> list[Location]:
    """Expand files, folders and globs. Each file counts once, and the order given does not matter."""
    found: set[Location] = set()
    for path in paths:
        matches = [path] if is_file(path) else _listed(path)
        if not matches:
            cause = "no FITS files in this folder" if path.is_dir() else "no such FITS file"
            raise InputError(f"{path}: {cause}. Give FITS files, a folder of them, a quoted glob, or a cube.")
        found.update(matches)
    if not found:
        raise InputError("No input. Give FITS files, a folder of them, a quoted glob, or a cube.")
    return sorted({resolve(path): path for path in sorted(found, key=str)}.values(), key=str)


def fingerprint(files: Iterable[Location]) -> list[tuple[str, int, float]]:
    """Enough to tell, without reading them, that files are the ones an earlier run saw."""
    with reaching("The input"):
        return [(str(path), (stat := path.stat()).st_size, stat.st_mtime) for path in files]
