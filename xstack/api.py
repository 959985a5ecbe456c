"""The public functions. Each command is a thin layer over one of these."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import xarray as xr
from astropy.table import QTable

from xstack.cube import arrays, store
from xstack.cube.ingest import describe_files, ingest_files
from xstack.cube.inputs import Inputs, as_paths, passed_over
from xstack.cube.stack import stack_of
from xstack.errors import InputError
from xstack.evidence.files import write_result
from xstack.evidence.results import search_job
from xstack.jobs import Search, Source, find_source, open_job
from xstack.likelihood.images import lazy_images
from xstack.motion.choice import Motion
from xstack.paths import Name, resolve
from xstack.settings import Reading, Resources, split_options
from xstack.tasks import open_runner

log = logging.getLogger("xstack")
_MOST_LISTED = 20


def _list_passed_over(source: Any) -> None:
    if isinstance(source, xr.Dataset) or arrays.holds_pixels(source):
        return
    folders = [path for path in as_paths(source) if not (path.is_file() or store.is_cube(path))]
    if names := [name.rpartition("/")[2] for name in passed_over(folders)]:
        more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
        log.warning("Passed over, as they are not FITS: %s%s", ascii(names[:_MOST_LISTED])[1:-1].replace("'", ""), more)


def ingest(inputs: Inputs | Any, output: Name, *, overwrite: bool = False, **options: Any) -> xr.Dataset:
    """Read exposures into a Zarr cube at `output`, and open it.

    `inputs` are FITS files, folders or globs; an array of (exposure, y, x); a list of 2-D arrays or of `CCDData`; or
    an xarray Dataset or DataArray. `options` are those of `Reading` and `Resources`, and for images in memory
    `mjd_utc` (at mid-exposure), `exposure_s`, `wcs`, `variance` and `mask`.
    """
    reading, resources, given = split_options(options, Reading, Resources, arrays.Given)
    inputs, path = list(inputs) if isinstance(inputs, Iterator) else inputs, resolve(output)
    with ExitStack() as scope:
        if arrays.holds_pixels(inputs):
            files, reading = scope.enter_context(arrays.as_files(inputs, given, reading, path))
        elif named := [name for name, value in vars(given).items() if value is not None]:
            raise InputError(f"{named[0]} goes with images in memory. For files, times can be given in a table.")
        elif isinstance(found := find_source(inputs, reading), list):
            files = found
        else:
            raise InputError("The input is already a cube. Search it as it is.")
        cube = ingest_files(files, path, reading, scope.enter_context(open_runner(resources)), overwrite=overwrite)
    _list_passed_over(inputs)
    return cube


def info(source: Source, **options: Any) -> list[dict[str, Any]]:
    """What was read, measured and assumed for each exposure of FITS files or a cube."""
    reading, resources = split_options(options, Reading, Resources)
    found = find_source(source, reading)
    if isinstance(found, xr.Dataset):
        return list(found.attrs["exposures"])
    with open_runner(resources) as runner:
        accounts = describe_files(found, reading, runner)
    _list_passed_over(source)
    return accounts


def likelihood_images(cube: xr.Dataset, *, differenced: bool = False) -> xr.Dataset:
    """A lazy Dataset of `psi` and `phi`: the static sky removed, and blank sky at unit variance.

    For one exposure, `psi / phi` is the flux of a point source in its own counts, and `psi / sqrt(phi)` the S/N.
    """
    return lazy_images(cube, stack_of(cube, differenced=differenced))


def plan(source: Source, motion: Motion, **options: Any) -> dict[str, Any]:
    """What `search` would do with the same arguments: its threshold, depth, bank, memory and time."""
    with open_job(Search.of(source, motion, options), None, {}, overwrite=False) as job:
        return job.plan().summary


def search(
    source: Source, motion: Motion, *, output: Name | None = None, overwrite: bool = False, **options: Any
) -> QTable:
    """Find the sources that move as `motion` allows, in a cube or FITS files. The strongest come first.

    With an `output` folder or URL the table and its evidence are also written there, and an interrupted search
    resumes. `options` are those of `Reading`, `Detection`, `Matching` and `Resources`. An active Dask client is used,
    if any. With `known` orbits, the table's attribute `known` lists the known objects in the field.
    """
    asked = Search.of(source, motion, options)
    with open_job(asked, output, asked.signature() if output else {}, overwrite=overwrite) as job:
        result = search_job(job)
        if output:
            write_result(result, job)
    _list_passed_over(source)
    return result.table
