"""Paths on a disk and fsspec URLs, as one type."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from upath import UPath

from xstack.errors import InputError

Location = UPath
Name = str | os.PathLike | UPath
DRAFT = ".draft-"


def locate(name: Name) -> Location:
    """An absolute path, or a URL whose listings are never cached: other processes write there."""
    text = str(name if isinstance(name, UPath) else os.fspath(name)).removeprefix("file://")
    if "://" not in text:
        return UPath(Path(text).expanduser().absolute())
    try:
        if urlsplit(text).password:
            raise InputError("A URL may not hold a password, as results record it. Put it in fsspec's configuration.")
        path = UPath(text, use_listings_cache=False)
        path.fs  # noqa: B018 (imports the library for this protocol)
    except InputError:
        raise
    except (ImportError, ValueError) as error:
        raise InputError(f"{text} cannot be opened: {error}") from error
    return path


def is_local(path: Location) -> bool:
    return path.protocol == ""


def resolve(name: Name) -> Location:
    """Like `locate`, following links."""
    path = locate(name)
    return path.resolve() if is_local(path) else path


def write_whole(path: Location, content: bytes | memoryview) -> None:
    """Write a file that is never seen in part, making its folder. An object store does both by itself."""
    if not is_local(path):
        if not path.fs.async_impl:
            path.parent.mkdir(parents=True, exist_ok=True)
        path.fs.pipe_file(path.path, bytes(content))
        return
    folder = Path(path.path).parent
    draft = folder / f"{DRAFT}{uuid.uuid4().hex}"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(content)
        draft.replace(path.path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error


def files_under(folder: Location) -> list[str]:
    """Every file below a folder, as its file system names it."""
    return list(folder.fs.find(folder.path))


def remove(path: Location) -> None:
    """Delete a file or a folder, if it is there."""
    with suppress(FileNotFoundError):
        if is_local(path):
            path.fs.rm_file(path.path) if path.is_file() else shutil.rmtree(path.path)
        else:
            path.fs.rm(path.path, recursive=True)
