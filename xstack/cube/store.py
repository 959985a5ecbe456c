"""Write and open cubes in Zarr."""

import json
from typing import Any

import numpy as np
import xarray as xr
import zarr

from xstack.cube.chunks import AnyArray, ChunkFiles, Windows
from xstack.cube.schema import FORMAT_VERSION, VARIABLES, WEIGHT_STEPS, describe, validate
from xstack.errors import InputError, RunError
from xstack.paths import Location, Name, files_under, is_file, is_local, locate, reaching, remove, resolve, write_whole

PIXEL_ARRAYS = ("image", "weight")
_INDEX = "chunks.index"
MARKER = "zarr.json"  # of the whole store. It is written last.


def is_cube(path: Location) -> bool:
    """Whether a path names a cube, finished or not, rather than FITS files."""
    with reaching(path):
        return path.suffix.lower() == ".zarr" or (path / MARKER).exists() or unfinished_folder(path).exists()


def unfinished_folder(path: Location) -> Location:
    """Where a cube is built. It moves to `path` only when it is whole."""
    return path.parent / f"{path.name}.unfinished"


def pixel_files(path: Location, chunks: tuple[int, int]) -> dict[str, ChunkFiles]:
    return {name: ChunkFiles(path / name, (1, *chunks), VARIABLES[name].dtype) for name in PIXEL_ARRAYS}


def write_metadata(path: Location, values: dict[str, Any], chunks: tuple[int, int], attrs: dict[str, Any]) -> None:
    """Make a cube of a folder whose pixel chunks are written."""
    small = {
        name: (variable.dims, np.asarray(values[name], variable.dtype.replace("str", "O")), describe(name))
        for name, variable in VARIABLES.items()
        if name not in PIXEL_ARRAYS
    }
    documents: dict[str, Any] = {}  # Made in memory, as an object store is slow to answer each small question.
    store = zarr.storage.MemoryStore(documents)
    group = zarr.open_group(store, mode="a", zarr_format=3)
    for name, fill, extra in (("image", np.nan, {}), ("weight", 0, {"scale_factor": 1 / WEIGHT_STEPS})):
        attributes: dict[str, Any] = {**describe(name), **extra}
        group.create_array(
            name,
            shape=(len(values["file"]), len(values["y"]), len(values["x"])),
            chunks=(1, *chunks),
            dtype=VARIABLES[name].dtype,
            fill_value=fill,
            compressors=None,
            dimension_names=VARIABLES[name].dims,
            attributes=attributes,
        )
    xr.Dataset(small).to_zarr(store, mode="a", consolidated=False)
    group.attrs.update({**attrs, "xstack_format": FORMAT_VERSION})
    for key, content in documents.items():
        write_whole(path / key, content.to_bytes())


def write_index(files: ChunkFiles) -> None:
    """List an array's chunks, as Zarr cannot tell one that was lost from one that never had data."""
    write_whole(files.folder / _INDEX, files.written.astype("<i8").data.tobytes())


def move_into_place(draft: Location, path: Location) -> None:
    """Replace whatever is at `path`. At no moment is part of a cube there that would open."""
    if is_local(path):
        if path.exists():
            remove(old := draft.with_name("old"))
            path.rename(old)
        draft.rename(path)
        return
    remove(path / MARKER)
    remove(path)
    if files_under(path):  # s3fs does not report a refused deletion, and an old chunk would pass for a new one.
        raise RunError(f"The old cube at {path} cannot be deleted. Check the credentials, or choose another output.")
    sources = [name for name in files_under(draft) if name != (draft / MARKER).path]
    path.fs.copy(sources, [path.path + name.removeprefix(draft.path) for name in sources], on_error="raise")
    write_whole(path / MARKER, (draft / MARKER).read_bytes())


def stored_attrs(path: Location) -> dict[str, Any]:
    """A cube's attributes as they now are; none if there is no cube."""
    try:
        with reaching(path):
            return dict(json.loads((path / MARKER).read_bytes())["attributes"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError):
        return {}


def open_cube(path: Name) -> xr.Dataset:
    """Open a cube that `ingest` wrote, from a path or an fsspec URL. Its pixels stay where they are."""
    with reaching(where := resolve(path)):
        return _open_cube(where)


def _open_cube(path: Location) -> xr.Dataset:
    if not (path / MARKER).exists():
        if unfinished_folder(path).exists():
            raise InputError(f"{path} is unfinished. Run the same `xstack ingest` again to resume it.")
        if not path.exists():
            raise InputError(f"{path}: no such cube.")
    try:
        with reaching(path):
            cube = xr.open_zarr(str(path), consolidated=False, storage_options=dict(path.storage_options) or None)
    except RunError:
        raise
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise InputError(f"{path} is not a readable xstack cube: {error}") from error
    validate(cube, str(path))
    cube.encoding["source"] = str(path)
    cube.drop_vars(PIXEL_ARRAYS).load(scheduler="synchronous")  # in place, as the two share their variables
    for name in PIXEL_ARRAYS:
        stored = json.loads((path / name / MARKER).read_bytes()) if (path / MARKER).exists() else {}
        plain = stored.get("data_type") == VARIABLES[name].dtype and [c["name"] for c in stored["codecs"]] == ["bytes"]
        if plain and is_file(path / name / _INDEX):
            # Dask renames an array whenever it is sliced or changed, so the name tells an untouched one.
            chunks = tuple(stored["chunk_grid"]["configuration"]["chunk_shape"])
            cube[name].encoding["untouched"] = (cube[name].data.name, str(path / name), chunks)
    return cube


def windows_of(cube: xr.Dataset, name: str) -> Windows:
    """The quickest way to read one of a cube's pixel arrays as it now is."""
    variable, dtype = cube[name].variable, VARIABLES[name].dtype
    token, source, chunks = variable.encoding.get("untouched", ("", "", ()))
    if variable.chunks is not None and variable.data.name == token:
        with reaching(folder := locate(source)):
            return ChunkFiles(folder, chunks, dtype, np.frombuffer((folder / _INDEX).read_bytes(), "<i8"))
    return AnyArray(variable, dtype, WEIGHT_STEPS if name == "weight" else None)


def source_of(cube: xr.Dataset) -> Location | None:
    """Where a cube's pixels are stored, if they are not in memory."""
    source = cube.encoding.get("source")
    return resolve(source) if isinstance(source, str) and cube.image.chunks is not None else None
