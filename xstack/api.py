"""The public functions. Each command is a thin layer over one of these."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xarray as xr
from astropy.table import QTable
from dask.base import tokenize

from xstack.candidates.table import make_table, write_table
from xstack.cube.ingest import describe_files, ingest_files, signature
from xstack.cube.inputs import Inputs, as_names, find_files
from xstack.cube.schema import validate
from xstack.cube.stack import Stack, stack_of
from xstack.cube.store import is_cube, open_cube
from xstack.engine.plan import Plan, make_plan
from xstack.errors import InputError
from xstack.likelihood.images import lazy_images
from xstack.motion.linear import Linear
from xstack.settings import Detection, Reading, Resources, split_options
from xstack.stages import find_tracks
from xstack.tasks import Runner, open_runner, workspace
from xstack.version import __version__

RESULT_FORMAT = 1
Source = xr.Dataset | Inputs


def _resolve(source: Source, reading: Reading) -> xr.Dataset | list[Path]:
    """A cube, or the FITS files from which to make one."""
    if not isinstance(source, xr.Dataset):
        names = as_names(source)
        if not any(map(is_cube, names)):
            return find_files(names)
        if len(names) > 1:
            raise InputError("Give one cube, or FITS files: a cube cannot be combined with other input.")
        source = open_cube(names[0])
    validate(source)
    for name in ("fwhm", "table", "time_key", "hdu", "site"):
        if getattr(reading, name) not in (None, source.attrs.get("made_from", {}).get(name)):
            raise InputError(f"--{name.replace('_', '-')} applies when FITS files are read. Ingest them again with it.")
    return source


def ingest(inputs: Inputs, output: str | Path, *, overwrite: bool = False, **options: Any) -> xr.Dataset:
    """Read FITS exposures into a Zarr cube at `output`, and open it.

    `inputs` are files, folders or globs. `options` are those of `Reading` and `Resources`.
    """
    reading, resources = split_options(options, Reading, Resources)
    files = _resolve(inputs, reading)
    if isinstance(files, xr.Dataset):
        raise InputError("The input is already a cube. Search it as it is.")
    with open_runner(resources) as runner:
        return ingest_files(files, _local(output), reading, runner, overwrite=overwrite)


def info(source: Source, **options: Any) -> list[dict[str, Any]]:
    """What was read, measured and assumed for each exposure of FITS files or a cube."""
    reading, resources = split_options(options, Reading, Resources)
    found = _resolve(source, reading)
    if isinstance(found, xr.Dataset):
        return list(found.attrs["exposures"])
    with open_runner(resources) as runner:
        return describe_files(found, reading, runner)


def likelihood_images(cube: xr.Dataset, *, differenced: bool = False) -> xr.Dataset:
    """A lazy Dataset of `psi` and `phi`: the static sky removed, and blank sky at unit variance.

    For one exposure, `psi / phi` is the flux of a point source in its own counts, and `psi / sqrt(phi)` the S/N.
    """
    return lazy_images(cube, stack_of(cube, differenced=differenced))


def _local(path: str | Path) -> Path:
    if "://" in str(path):
        raise InputError(f"{path}: the output must be a path on a disk, not a URL.")
    return Path(path).expanduser().resolve()


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="xstack-") as folder:
        yield Path(folder)


def _cube_in(
    folder: Path, found: xr.Dataset | list[Path], reading: Reading, runner: Runner, overwrite: bool
) -> xr.Dataset:
    """The cube to search: the one given, the one an earlier run made of the same files, or a new one."""
    if isinstance(found, xr.Dataset):
        return found
    path = folder / "cube.zarr"
    if path.exists() and (cube := open_cube(path)).attrs["made_from"] == signature(found, reading):
        return cube
    return ingest_files(found, path, reading, runner, overwrite=overwrite)


def _plan(
    cube: xr.Dataset, motion: Linear, reading: Reading, detection: Detection, runner: Runner
) -> tuple[Stack, Plan]:
    stack = stack_of(cube, differenced=reading.differenced)
    wcs = cube.attrs.get("wcs", "")
    return stack, make_plan(stack, motion, wcs, detection, runner.resources.memory_bytes, runner.workers)


def _require_motion(motion: Linear) -> None:
    if not isinstance(motion, Linear):
        raise InputError(f"The motion must be an xstack.Linear, not {motion!r}.")


def plan(source: Source, motion: Linear, **options: Any) -> dict[str, Any]:
    """What `search` would do with the same arguments: its threshold, depth, bank, memory and time."""
    reading, detection, resources = split_options(options, Reading, Detection, Resources)
    _require_motion(motion)
    found = _resolve(source, reading)
    with open_runner(resources) as runner, _temporary_folder() as folder:
        return _plan(_cube_in(folder, found, reading, runner, False), motion, reading, detection, runner)[1].summary


def search(
    source: Source, motion: Linear, *, output: str | Path | None = None, overwrite: bool = False, **options: Any
) -> QTable:
    """Find the sources that move as `motion` allows, in a cube or FITS files. The strongest come first.

    With an `output` folder the table is also written there, and an interrupted search resumes. `options`
    are those of `Reading`, `Detection` and `Resources`. An active Dask client is used if there is one.
    """
    reading, detection, resources = split_options(options, Reading, Detection, Resources)
    _require_motion(motion)
    found = _resolve(source, reading)
    settings = {**motion.describe(), **asdict(detection), **asdict(reading)}
    with ExitStack() as scope:
        folder = scope.enter_context(_temporary_folder()) if output is None else _local(output)
        if (folder / "candidates.ecsv").exists() and not overwrite and not (folder / "unfinished").exists():
            raise InputError(f"{folder} already holds a result. Replace it with --overwrite, or choose another.")
        runner = scope.enter_context(open_runner(resources))
        inputs = signature(found, reading) if isinstance(found, list) else {"cube": output and tokenize(found)}
        job = {**settings, **inputs, "xstack version": __version__}
        work = scope.enter_context(workspace(folder / "unfinished", job, overwrite=overwrite))
        cube = _cube_in(folder, found, reading, runner, overwrite)
        stack, chosen = _plan(cube, motion, reading, detection, runner)
        zero_point = cube.attrs.get("zero_point") if reading.zero_point is None else reading.zero_point
        table = make_table(find_tracks(stack, chosen, runner, work), stack, cube.attrs.get("wcs", ""), zero_point)
        table.meta.update(_provenance(cube, stack, chosen, runner), settings=settings, zero_point=zero_point)
        if output is not None:
            write_table(table, folder)
    return table


def _provenance(cube: xr.Dataset, stack: Stack, chosen: Plan, runner: Runner) -> dict[str, Any]:
    listed = cube[["file", "checksum"]].isel(exposure=stack.layers).compute(scheduler="synchronous")
    libraries = ("numpy", "scipy", "numba", "astropy", "dask", "xarray", "zarr")
    return {
        "format": RESULT_FORMAT,
        "threshold": chosen.design.threshold,
        "plan": chosen.summary,
        "versions": {"xstack": __version__, **{name: version(name) for name in libraries}},
        "reference_file": cube.attrs.get("reference_file"),
        "inputs": [
            {"file": str(file), "xxh3_128": str(checksum)}
            for file, checksum in zip(listed.file.values, listed.checksum.values, strict=True)
        ],
        "set_aside": {row["file"]: row["notes"][0] for row in cube.attrs.get("exposures", []) if not row["usable"]},
        "tasks_run": runner.tasks_run,
        "tasks_reused": runner.tasks_reused,
        "scheduler": runner.scheduler,
    }
