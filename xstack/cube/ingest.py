"""FITS files to a cube, and the account of what was read, measured and assumed."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import xarray as xr
import xxhash
from astropy.utils.exceptions import AstropyWarning

from xstack.cube import store, survey
from xstack.cube.boxes import even_size
from xstack.cube.exposure import exposure_task
from xstack.cube.frame import Frame
from xstack.cube.inputs import fingerprint
from xstack.cube.listing import read_frames
from xstack.cube.psf import resized
from xstack.cube.schema import LARGEST_CHUNK
from xstack.cube.table import psf_files
from xstack.errors import InputError
from xstack.paths import Location, files_under, is_file, is_local, locate
from xstack.settings import Reading
from xstack.tasks import SHARE_IT, Runner, require_stored
from xstack.version import __version__
from xstack.workspace import Arrays, workspace

log = logging.getLogger("xstack")


@contextmanager
def _without_fits_warnings() -> Iterator[None]:
    """astropy warns of every irregular card. What matters is in each exposure's notes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AstropyWarning)
        warnings.filterwarnings("ignore", module="erfa|astropy")
        yield


def _measure(
    frames: list[Frame], layout: survey.Layout, runner: Runner, draft: Location | None
) -> tuple[list[Arrays], float | None]:
    """Run every exposure's task, then put the exposures on one flux scale. Also returns the zero point."""
    results = runner.map("Ingesting", exposure_task, layout.job, layout.slots, draft)
    placed = [slot.frame for slot in layout.slots]
    for frame, result in zip(placed, results, strict=True):
        frame.problem = str(result["problem"])
        frame.notes.extend(map(str, result.get("notes", ())))
    survey.require_enough(frames)
    scales, zero_point = survey.flux_scales(placed, results, layout.job)
    survey.require_enough(frames)
    return [{**result, "flux_scale": scale} for result, scale in zip(results, scales, strict=True)], zero_point


def _accounts(frames: list[Frame], measured: dict[str, Arrays]) -> list[dict[str, Any]]:
    accounts = []
    for frame in frames:
        result = measured.get(frame.file, {})
        values = {name: float(result.get(name, np.nan)) for name in ("fwhm", "background", "noise", "flux_scale")}
        accounts.append(
            {
                **{name: getattr(frame, name) for name in ("file", "mjd_utc", "exposure_s", "ra", "dec")},
                "has_wcs": bool(frame.wcs),
                **{name: value if np.isfinite(value) else None for name, value in values.items()},
                "zero_point": frame.chips[0].zero_point if frame.chips else None,
                "gain": frame.chips[0].gain if frame.chips else None,
                "usable": not frame.problem,
                "notes": [f"set aside: {frame.problem}", *frame.notes] if frame.problem else frame.notes,
            }
        )
    return accounts


def describe_files(files: list[Location], reading: Reading, runner: Runner) -> list[dict[str, Any]]:
    """Do all that ingest does but write. Files that make no stack are still described."""
    with _without_fits_warnings():
        frames = read_frames(files, reading, runner)
        try:
            layout = survey.lay_out(frames, reading, runner)
            results, _ = _measure(frames, layout, runner, None)
        except InputError as error:
            for frame in frames:
                frame.notes.append(f"not measured, as these files make no stack: {error}")
            return _accounts(frames, {})
    return _accounts(frames, {slot.frame.file: result for slot, result in zip(layout.slots, results, strict=True)})


def _small_variables(layout: survey.Layout, results: list[Arrays]) -> dict[str, Any]:
    frames, canvas = [slot.frame for slot in layout.slots], layout.job.canvas
    radius = max(len(result["psf"]) // 2 for result in results if "psf" in result)
    blanks = {
        **dict.fromkeys(("noise", "background", "flux_scale", "fwhm"), np.nan),
        "footprint": np.zeros(4, int),
        "to_detector": np.zeros((10, 2)),
    }
    return {
        **{name: [result.get(name, blank) for result in results] for name, blank in blanks.items()},
        **{name: [getattr(frame, name) for frame in frames] for name in ("file", "mjd_utc", "exposure_s")},
        "psf": [resized(result.get("psf", np.zeros((1, 1))), radius) for result in results],
        "checksum": [str(result.get("checksum", "")) for result in results],
        "usable": [not frame.problem for frame in frames],
        "y": np.arange(canvas.y0, canvas.y1),
        "x": np.arange(canvas.x0, canvas.x1),
    }


def signature(files: list[Location], reading: Reading) -> dict[str, Any]:
    """What decides the contents of a cube."""
    table = [path for path in map(locate, filter(None, [reading.table])) if is_file(path)]
    psfs = [psf for path in table for psf in psf_files(path) if is_file(psf)]
    inputs = xxhash.xxh3_128_hexdigest(ascii(fingerprint(files + table + psfs)).encode())
    return {"input files": inputs, "xstack version": __version__, **asdict(reading)}


def _refuse_to_replace(path: Location, *, overwrite: bool, resumed: bool) -> None:
    if not path.exists() or (path.is_dir() and not any(path.iterdir() if is_local(path) else files_under(path))):
        return
    if "xstack_format" in store.stored_attrs(path):
        if not overwrite:
            raise InputError(f"{path} already holds a cube. Replace it with --overwrite, or choose another output.")
    elif is_local(path) or not resumed:  # Otherwise it is this job's own half-made copy.
        raise InputError(f"{path} exists and is not an xstack cube, so it is left alone. Choose another output.")


def ingest_files(
    files: list[Location], path: Location, reading: Reading, runner: Runner, *, overwrite: bool
) -> xr.Dataset:
    """Write the cube beside `path`, and move it there when it is whole."""
    job = signature(files, reading)
    with (
        _without_fits_warnings(),
        workspace(store.unfinished_folder(path), job, overwrite=overwrite) as work,
        runner.recording(work),
    ):
        _refuse_to_replace(path, overwrite=overwrite, resumed=work.resumed)
        if runner.cluster is not None and (cause := runner.unshared(work.folder)):
            raise InputError(f"{cause}, so it cannot write the cube. {SHARE_IT}")
        frames = read_frames(files, reading, runner)
        layout = survey.lay_out(frames, reading, runner)
        height, width = layout.job.canvas.shape
        chunks = even_size(height, LARGEST_CHUNK), even_size(width, LARGEST_CHUNK)
        draft = work.folder / "cube"
        arrays = store.pixel_files(draft, chunks)
        layout = replace(layout, job=replace(layout.job, files=arrays))
        results, zero_point = _measure(frames, layout, runner, draft)
        measured = {slot.frame.file: result for slot, result in zip(layout.slots, results, strict=True)}
        attrs = {
            "reference_file": layout.job.reference.file,
            "wcs": layout.job.reference.wcs,
            "zero_point": zero_point,
            "differenced": reading.differenced,
            "site": reading.site,
            "made_from": job,
            "exposures": _accounts(frames, measured),
        }
        for stale in require_stored(draft, results):  # such as what a killed worker had half written
            draft.fs.rm_file(stale)
        for array in arrays.values():
            store.write_index(array.holding(name for result in results for name in result["files"].tolist()))
        store.write_metadata(draft, _small_variables(layout, results), chunks, attrs)
        work.require_owner()
        store.move_into_place(draft, path)
    for frame in frames:
        if frame.problem:
            log.warning("Set aside %s: %s", frame.name, frame.problem)
    return store.open_cube(path)
