"""Turn what the user named into a list of FITS files."""

import glob
import os
import re
from collections.abc import Iterable

from xstack.errors import InputError
from xstack.paths import Location, Name, is_local, locate, resolve

Inputs = Name | Iterable[Name]
_FITS_NAME = re.compile(r"[^.].*\.(fits?|fts|fz)(\.(fz|gz|bz2))?", re.IGNORECASE)


def as_paths(inputs: Inputs) -> list[Location]:
    return [locate(name) for name in ([inputs] if isinstance(inputs, str | os.PathLike | Location) else inputs)]


def _listed(path: Location) -> Iterable[Location]:
    if path.is_dir():
        return path.iterdir()
    if is_local(path):
        return map(locate, glob.glob(str(path), recursive=True))  # noqa: PTH207
    return (locate(path.fs.unstrip_protocol(name)) for name in path.fs.glob(path.path))


def find_files(paths: list[Location]) -> list[Location]:
    """Expand files, folders and globs. Each file counts once, and the order given does not matter."""
    found: set[Location] = set()
    for path in paths:
        listed = () if (named := path.is_file()) else _listed(path)
        matches = (
            [path] if named else [match for match in listed if _FITS_NAME.fullmatch(match.name) and match.is_file()]
        )
        if not matches:
            cause = "no FITS files in this folder" if path.is_dir() else "no such FITS file"
            raise InputError(f"{path}: {cause}. Give FITS files, a folder of them, a quoted glob, or a cube.")
        found.update(matches)
    if not found:
        raise InputError("No input. Give FITS files, a folder of them, a quoted glob, or a cube.")
    return sorted({resolve(path): path for path in sorted(found, key=str)}.values(), key=str)


def fingerprint(files: Iterable[Location]) -> list[tuple[str, int, float]]:
    """Enough to tell, without reading them, that files are the ones an earlier run saw."""
    return [(str(path), (stat := path.stat()).st_size, stat.st_mtime) for path in files]
