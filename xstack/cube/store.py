"""Write and open cubes in Zarr."""

from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr

from xstack.cube.chunks import AnyArray, ChunkFiles, Windows
from xstack.cube.schema import FORMAT_VERSION, VARIABLES, WEIGHT_STEPS, describe, validate
from xstack.errors import InputError

PIXEL_ARRAYS = ("image", "weight")


def is_cube(path: str | Path) -> bool:
    """Whether a path names a cube, finished or not, rather than FITS files."""
    return "://" in str(path) or Path(path).suffix.lower() == ".zarr" or (Path(path) / "zarr.json").exists()


def unfinished_folder(path: Path) -> Path:
    """Where a cube is built. It moves to `path` only when it is whole."""
    return path.with_name(f"{path.name}.unfinished")


def pixel_files(path: Path, chunks: tuple[int, int]) -> dict[str, ChunkFiles]:
    return {name: ChunkFiles(path / name, (1, *chunks), VARIABLES[name].dtype) for name in PIXEL_ARRAYS}


def write_metadata(path: Path, values: dict[str, Any], chunks: tuple[int, int], attrs: dict[str, Any]) -> None:
    """Make a cube of a folder whose pixel chunks are written."""
    small = {
        name: (variable.dims, np.asarray(values[name], variable.dtype.replace("str", "O")), describe(name))
        for name, variable in VARIABLES.items()
        if name not in PIXEL_ARRAYS
    }
    group = zarr.open_group(path, mode="a", zarr_format=3)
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
    xr.Dataset(small).to_zarr(path, mode="a", consolidated=False)
    group.attrs.update({**attrs, "xstack_format": FORMAT_VERSION})


def open_cube(path: str | Path) -> xr.Dataset:
    """Open a cube that `ingest` wrote, lazily."""
    if "://" not in str(path):
        path = Path(path).expanduser().resolve()
        if not path.exists():
            if unfinished_folder(path).exists():
                raise InputError(f"{path} is unfinished. Run the same `xstack ingest` again to resume it.")
            raise InputError(f"{path}: no such cube.")
    try:
        cube = xr.open_zarr(path, consolidated=False)
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise InputError(f"{path} is not a readable xstack cube: {error}") from error
    validate(cube, str(path))
    cube.encoding["source"] = str(path)
    for name in PIXEL_ARRAYS:
        # Dask renames an array whenever it is sliced or changed, so the name tells an untouched one.
        cube[name].encoding["untouched"] = (str(path), cube[name].data.name)
    return cube


def windows_of(cube: xr.Dataset, name: str) -> Windows:
    """The quickest way to read one of a cube's pixel arrays as it now is."""
    variable, dtype = cube[name].variable, VARIABLES[name].dtype
    source, token = variable.encoding.get("untouched", ("", ""))
    if variable.chunks is not None and variable.data.name == token and Path(source).is_dir():
        stored = zarr.open_array(Path(source) / name, mode="r")
        if stored.metadata.zarr_format == 3 and stored.dtype == dtype and len(stored.metadata.codecs) == 1:
            depth, height, width = stored.chunks
            if stored.shards is None:
                return ChunkFiles(Path(source) / name, (depth, height, width), dtype)
    return AnyArray(variable, dtype, WEIGHT_STEPS if name == "weight" else None)
