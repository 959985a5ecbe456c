"""The public functions. Each command is a thin layer over one of these."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import xarray as xr
from astropy.table import QTable
from dask.base import tokenize
from numpy.typing import NDArray

from xstack.candidates.table import RESULT, make_table, write_table
from xstack.cube import arrays, store
from xstack.cube.chunks import ChunkFiles
from xstack.cube.ingest import describe_files, ingest_files, signature
from xstack.cube.inputs import Inputs, as_paths, find_files, passed_over
from xstack.cube.schema import validate
from xstack.cube.stack import Stack, stack_of
from xstack.engine.plan import Plan, make_plan
from xstack.errors import InputError, RunError
from xstack.likelihood.images import lazy_images
from xstack.motion.linear import Linear
from xstack.paths import Location, Name, reaching, remove, resolve
from xstack.settings import Detection, Reading, Resources, split_options
from xstack.stages import measure_noise, trace_tracks
from xstack.tasks import SHARE_IT, Runner, open_runner
from xstack.version import __version__
from xstack.workspace import Arrays, Workspace, workspace

log = logging.getLogger("xstack")
RESULT_FORMAT, _MOST_LISTED = 1, 20
Source = xr.Dataset | Inputs


def _resolve(source: Source, reading: Reading) -> xr.Dataset | list[Location]:
    """A cube, or the FITS files from which to make one."""
    if arrays.holds_pixels(source):
        raise InputError("The input is not an xstack cube. Call xstack.ingest(images, output, mjd_utc=...) first.")
    if not isinstance(source, xr.Dataset):
        paths = as_paths(source)
        if not any(store.is_cube(path) for path in paths if not path.is_file()):
            return find_files(paths)
        if len(paths) > 1:
            raise InputError("Give one cube, or FITS files: a cube cannot be combined with other input.")
        source = store.open_cube(paths[0])
    validate(source)
    for name in ("fwhm", "table", "time_key", "hdu", "site", "stars", "bias", "dark", "flat"):
        if getattr(reading, name) not in (None, source.attrs.get("made_from", {}).get(name)):
            raise InputError(f"--{name.replace('_', '-')} applies when FITS files are read. Ingest them again with it.")
    return source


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
        elif isinstance(found := _resolve(inputs, reading), list):
            files = found
        else:
            raise InputError("The input is already a cube. Search it as it is.")
        cube = ingest_files(files, path, reading, scope.enter_context(open_runner(resources)), overwrite=overwrite)
    _list_passed_over(inputs)
    return cube


def info(source: Source, **options: Any) -> list[dict[str, Any]]:
    """What was read, measured and assumed for each exposure of FITS files or a cube."""
    reading, resources = split_options(options, Reading, Resources)
    found = _resolve(source, reading)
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


def _scratch(found: xr.Dataset | list[Location], work: Workspace, runner: Runner) -> Location:
    """A folder that the workers share: the job's own, else one beside the cube, else one in the current folder."""
    if runner.resources.scratch is not None:
        places = [resolve(runner.resources.scratch)]
    else:
        source = store.source_of(found) if isinstance(found, xr.Dataset) else None
        places = [work.root, *([source.parent] if source else []), resolve(".")]
    causes = []
    for place in places:
        causes.append(runner.unshared(folder := place / work.name))
        if not causes[-1]:
            work.adopt(folder)
            return folder
    raise InputError(f"{causes[0]}. Name a place for temporary files with --scratch. {SHARE_IT}")


@dataclass(frozen=True)
class Search:
    """A search as it was asked for, with its input found and its options checked."""

    found: xr.Dataset | list[Location]
    motion: Linear
    reading: Reading
    detection: Detection
    resources: Resources

    @classmethod
    def of(cls, source: Source, motion: Linear, options: dict[str, Any]) -> "Search":
        reading, detection, resources = split_options(options, Reading, Detection, Resources)
        if not isinstance(motion, Linear):
            raise InputError(f"The motion must be an xstack.Linear, not {motion!r}.")
        return cls(_resolve(source, reading), motion, reading, detection, resources)

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.motion.describe(), **asdict(self.detection), **asdict(self.reading)}

    def signature(self) -> dict[str, Any]:
        """What decides the result."""
        found = self.found
        inputs = signature(found, self.reading) if isinstance(found, list) else {"cube": _identity(found)}
        return {**self.settings, **inputs, "xstack version": __version__}


@dataclass(frozen=True)
class Job:
    """A search whose cube is ready."""

    asked: Search
    cube: xr.Dataset
    stack: Stack
    runner: Runner
    work: Workspace
    scratch: Location

    @property
    def wcs(self) -> str:
        return str(self.cube.attrs.get("wcs", ""))

    @property
    def zero_point(self) -> float | None:
        given = self.asked.reading.zero_point
        return self.cube.attrs.get("zero_point") if given is None else given

    def plan(self, pieces: int = 0) -> Plan:
        asked = self.asked
        return self.runner.fit(partial(make_plan, self.stack, asked.motion, self.wcs, asked.detection, pieces=pieces))

    def tracks(self) -> tuple[NDArray, dict[str, Any]]:
        """The tracks, and a summary of the plan that found them."""
        chosen = self.plan()
        return trace_tracks(
            measure_noise(self.stack, self.runner), chosen, self.runner, self.scratch
        ).tracks, chosen.summary

    def part(self, name: str, compute: Callable[[Location], Arrays]) -> Arrays:
        """One of a job's several searches. It gets a scratch folder, and once finished only its result is kept."""
        runner, scratch = self.runner, self.scratch / f"{name}-images"
        self.work.require_owner()
        if (saved := self.work.finished.get(name)) is not None:
            runner.tasks_reused += int(saved["tasks"])
            return saved
        before = runner.tasks_run + runner.tasks_reused
        with workspace(self.work.folder / name, {}, overwrite=False) as work, runner.recording(work):
            result = compute(scratch)
            self.work.save({name: {**result, "tasks": runner.tasks_run + runner.tasks_reused - before}})
        remove(scratch)
        return result

    @contextmanager
    def unchanged_cube(self) -> Iterator[None]:
        stored = store.source_of(self.cube)
        before = stored and store.stored_attrs(stored)
        yield
        if stored and store.stored_attrs(stored) != before:
            raise RunError(f"{stored} was replaced or deleted during the search, so there is no result.")

    def write(self, table: QTable) -> None:
        self.work.require_owner()
        write_table(table, self.work.root.parent, self.work.folder)


@contextmanager
def open_job(
    asked: Search,
    output: Name | None,
    wanted: dict[str, Any],
    *,
    overwrite: bool,
    runner: Runner | None = None,
    results: tuple[str, ...] = (RESULT,),
) -> Iterator[Job]:
    """Claim the output and make the cube. Interrupted work resumes only if `wanted` is the same."""
    found, reading = asked.found, asked.reading
    with ExitStack() as scope:
        folder = resolve(output or scope.enter_context(tempfile.TemporaryDirectory(prefix="xstack-")))
        work = scope.enter_context(workspace(folder / "unfinished", wanted, overwrite=overwrite, kept=bool(output)))
        if any((folder / name).exists() for name in results) and not overwrite and not work.resumed:
            raise InputError(f"{folder} already holds a result. Replace it with --overwrite, or choose another.")
        runner = runner or scope.enter_context(open_runner(asked.resources))
        scope.enter_context(runner.recording(work if output else None))
        if isinstance(found, list):
            runner.require_visible(found[:1])
        elif (stored := store.source_of(found)) is not None:
            runner.require_visible([stored / store.MARKER])
        scratch = _scratch(found, work, runner)
        if isinstance(found, list):  # The cube is kept with the result, if the workers can write there.
            path = (scratch if not output or runner.unshared(work.folder) else folder) / "cube.zarr"
            recipe = signature(found, reading)  # A zero point can be given to a cube that was made without one.
            made = store.stored_attrs(path).get("made_from") in (recipe, {**recipe, "zero_point": None})
            found = store.open_cube(path) if made else ingest_files(found, path, reading, runner, overwrite=overwrite)
        yield Job(asked, found, stack_of(found, differenced=reading.differenced), runner, work, scratch)


def _identity(cube: xr.Dataset) -> str:
    """Dask's own name for a stored array changes with its folder's time, and is the same for any cube at a URL."""
    pixels = [store.windows_of(cube, name) for name in store.PIXEL_ARRAYS]
    stored = [repr(array) if isinstance(array, ChunkFiles) else array for array in pixels]
    with reaching("The cube"):
        return tokenize(stored, cube.drop_vars(store.PIXEL_ARRAYS).compute(scheduler="synchronous"))


def plan(source: Source, motion: Linear, **options: Any) -> dict[str, Any]:
    """What `search` would do with the same arguments: its threshold, depth, bank, memory and time."""
    with open_job(Search.of(source, motion, options), None, {}, overwrite=False) as job:
        return job.plan().summary


def search(
    source: Source, motion: Linear, *, output: Name | None = None, overwrite: bool = False, **options: Any
) -> QTable:
    """Find the sources that move as `motion` allows, in a cube or FITS files. The strongest come first.

    With an `output` folder or URL the table is also written there, and an interrupted search resumes. `options`
    are those of `Reading`, `Detection` and `Resources`. An active Dask client is used if there is one.
    """
    asked = Search.of(source, motion, options)
    with open_job(asked, output, asked.signature() if output else {}, overwrite=overwrite) as job:
        table = candidates_of(job)
        if output:
            job.write(table)
    _list_passed_over(source)
    return table


def candidates_of(job: Job, find: Callable[[Job], tuple[NDArray, dict[str, Any]]] = Job.tracks) -> QTable:
    with job.unchanged_cube():
        tracks, summary = find(job)
    table = make_table(tracks, job.stack, job.wcs, job.zero_point)
    table.meta.update(provenance(job, summary))
    return table


def versions() -> dict[str, str]:
    libraries = ("numpy", "scipy", "numba", "astropy", "dask", "xarray", "zarr")
    return {"xstack": __version__, **{name: version(name) for name in libraries}}


def provenance(job: Job, summary: dict[str, Any]) -> dict[str, Any]:
    cube, stack, runner = job.cube, job.stack, job.runner
    listed = cube[["file", "checksum"]].isel(exposure=stack.layers).compute(scheduler="synchronous")
    return {
        "format": RESULT_FORMAT,
        "threshold": summary["threshold"],
        "plan": summary,
        "versions": versions(),
        "reference_file": cube.attrs.get("reference_file"),
        "inputs": {
            str(file): f"xxh3_128:{checksum}"
            for file, checksum in zip(listed.file.values, listed.checksum.values, strict=True)
        },
        "set_aside": {row["file"]: row["notes"][0] for row in cube.attrs.get("exposures", []) if not row["usable"]},
        "tasks_run": runner.tasks_run,
        "tasks_reused": runner.tasks_reused,
        "scheduler": runner.scheduler,
        "gpus": runner.sizes.gpus,
        "settings": job.asked.settings,
        "zero_point": job.zero_point,
    }
