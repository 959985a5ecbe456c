"""A search as it was asked for, and as a job that holds its output folder, its cube and its workers."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import xarray as xr
from dask.base import tokenize

from xstack.candidates.table import RESULT, RESULT_FORMAT
from xstack.cube import arrays, store
from xstack.cube.chunks import ChunkFiles
from xstack.cube.ingest import ingest_files, signature
from xstack.cube.inputs import Inputs, as_paths, find_files
from xstack.cube.observer import observer_offsets
from xstack.cube.schema import validate
from xstack.cube.stack import Stack, stack_of
from xstack.engine.plan import Cuts, Plan, make_plan
from xstack.errors import InputError, RunError
from xstack.evidence.bundle import BUNDLES, MANIFEST
from xstack.known.catalogue import Catalogue
from xstack.known.needs import require_headers, require_wcs
from xstack.motion.choice import Motion
from xstack.motion.orbits import Orbits
from xstack.paths import Location, Name, reaching, remove, resolve
from xstack.settings import Detection, Matching, Reading, Resources, split_options
from xstack.tasks import SHARE_IT, Runner, open_runner
from xstack.version import __version__
from xstack.workspace import Arrays, Workspace, workspace

Source = xr.Dataset | Inputs


def find_source(source: Source, reading: Reading) -> xr.Dataset | list[Location]:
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
    for name in ("fwhm", "table", "time_key", "hdu", "stars", "bias", "dark", "flat"):
        if getattr(reading, name) not in (None, source.attrs.get("made_from", {}).get(name)):
            raise InputError(f"--{name.replace('_', '-')} applies when FITS files are read. Ingest them again with it.")
    return source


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
    motion: Motion
    reading: Reading
    detection: Detection
    resources: Resources
    catalogue: Catalogue | None = None

    @classmethod
    def of(cls, source: Source, motion: Motion, options: dict[str, Any]) -> "Search":
        reading, detection, resources, matching = split_options(options, Reading, Detection, Resources, Matching)
        if not isinstance(motion, Motion):
            raise InputError(f"The motion must be an xstack.Linear or an xstack.Orbits, not {motion!r}.")
        catalogue = None if matching.known is None else Catalogue.read(matching.known, matching.radius)
        return cls(find_source(source, reading), motion, reading, detection, resources, catalogue)

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.motion.describe(), **asdict(self.detection), **asdict(self.reading)}

    def signature(self) -> dict[str, Any]:
        """What decides the result."""
        found = self.found
        inputs = signature(found, self.reading) if isinstance(found, list) else {"cube": _identity(found)}
        return {
            **self.settings,
            **inputs,
            **(self.catalogue.about if self.catalogue else {}),
            "xstack version": __version__,
        }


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

    def plan(self, pieces: int = 0, cuts: Cuts | None = None) -> Plan:
        motion, detection = self.asked.motion, self.asked.detection
        return self.runner.fit(partial(make_plan, self.stack, motion, self.wcs, detection, pieces=pieces, cuts=cuts))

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


@contextmanager
def open_job(
    asked: Search,
    output: Name | None,
    wanted: dict[str, Any],
    *,
    overwrite: bool,
    runner: Runner | None = None,
    results: tuple[str, ...] = (RESULT, f"{BUNDLES}/{MANIFEST}"),
) -> Iterator[Job]:
    """Claim the output and make the cube. Interrupted work resumes only if `wanted` is the same."""
    found, reading, on_orbits = asked.found, asked.reading, isinstance(asked.motion, Orbits) or asked.catalogue
    with ExitStack() as scope:
        folder = resolve(output or scope.enter_context(tempfile.TemporaryDirectory(prefix="xstack-")))
        work = scope.enter_context(workspace(folder / "unfinished", wanted, overwrite=overwrite, kept=bool(output)))
        if any((folder / name).exists() for name in results) and not overwrite and not work.resumed:
            raise InputError(f"{folder} already holds a result. Replace it with --overwrite, or choose another.")
        if asked.catalogue:
            asked.catalogue.require_apart_from(folder)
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
            if on_orbits and not made:
                require_headers(found, reading, runner)
            found = store.open_cube(path) if made else ingest_files(found, path, reading, runner, overwrite=overwrite)
        stack = stack_of(found, differenced=reading.differenced)
        if on_orbits:
            require_wcs(bool(found.attrs.get("wcs")))
            stack = replace(stack, observer=observer_offsets(found, stack.layers, reading.site))
        yield Job(asked, found, stack, runner, work, scratch)


def _identity(cube: xr.Dataset) -> str:
    """Dask's own name for a stored array changes with its folder's time, and is the same for any cube at a URL."""
    pixels = [store.windows_of(cube, name) for name in store.PIXEL_ARRAYS]
    stored = [repr(array) if isinstance(array, ChunkFiles) else array for array in pixels]
    with reaching("The cube"):
        return tokenize(stored, cube.drop_vars(store.PIXEL_ARRAYS).compute(scheduler="synchronous"))


def versions() -> dict[str, str]:
    libraries = ("numpy", "scipy", "numba", "astropy", "dask", "xarray", "zarr")
    return {"xstack": __version__, **{name: version(name) for name in libraries}}


def provenance(job: Job, summary: dict[str, Any]) -> dict[str, Any]:
    cube, stack, runner = job.cube, job.stack, job.runner
    listed = cube[["file", "checksum"]].isel(exposure=stack.layers).compute(scheduler="synchronous")
    return {
        "format": RESULT_FORMAT,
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
