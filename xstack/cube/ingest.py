"""FITS files to a cube, and the account of what was read, measured and assumed."""

import logging
import tempfile
import uuid
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
import xxhash
from astropy.utils.exceptions import AstropyWarning

from xstack.cube import photometry, quality, store
from xstack.cube.boxes import even_size
from xstack.cube.calibration_plan import calibration_files, prepare_calibration
from xstack.cube.catalogue import Catalogue, read_catalogue, tie_to_catalogue
from xstack.cube.exposure import exposure_task
from xstack.cube.frame import SCIENCE, Frame
from xstack.cube.inputs import fingerprint
from xstack.cube.layout import Layout, agreed_wcs, lay_out
from xstack.cube.listing import read_frames
from xstack.cube.prepare import Preparation, with_patterns
from xstack.cube.psf import resized
from xstack.cube.schema import LARGEST_CHUNK
from xstack.cube.selection import require_enough, select
from xstack.cube.table import psf_files
from xstack.errors import InputError
from xstack.paths import Location, files_under, is_file, is_local, locate, remove
from xstack.settings import Reading
from xstack.tasks import SHARE_IT, Runner, require_stored
from xstack.version import __version__
from xstack.workspace import Arrays, workspace

log = logging.getLogger("xstack")


@contextmanager
def without_fits_warnings() -> Iterator[None]:
    """astropy warns of every irregular card. What matters is in each exposure's notes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AstropyWarning)
        warnings.filterwarnings("ignore", module="erfa|astropy")
        yield


@dataclass(frozen=True)
class _Survey:
    """What was measured of every exposure that could be placed."""

    layout: Layout
    results: list[Arrays]
    wcs: str
    zero_point: float | None


def _lay_out(frames: list[Frame], reading: Reading, runner: Runner, folder: Location) -> Layout:
    calibration = prepare_calibration(frames, reading, runner, folder / "masters")
    prepare = with_patterns(Preparation(reading, calibration), select(frames), runner, folder / "patterns")
    return lay_out(frames, prepare, runner)


def _tie(catalogue: Catalogue, survey: _Survey) -> _Survey:
    """Take the WCS and the zero point from the user's stars, as the richest exposure of the right filter shows them."""
    reference = survey.layout.reference
    usable = [
        (slot.frame, result)
        for slot, result in zip(survey.layout.slots, survey.results, strict=True)
        if not slot.frame.problem
    ]
    frame, result = max(usable, key=lambda pair: (pair[0].band == reference.band, len(pair[1]["stars"])))
    stars = result["stars"][:, :3] / [1, 1, result["flux_scale"]]
    wcs, zero_point, note = tie_to_catalogue(catalogue, stars, survey.wcs, float(result["fwhm"]))
    frame.notes.append(note)
    if zero_point is None:
        return replace(survey, wcs=wcs)
    for frame, result in usable:
        frame.chips[0].zero_point = zero_point + 2.5 * float(np.log10(result["flux_scale"]))
    return replace(survey, wcs=wcs, zero_point=zero_point)


def _measure(
    frames: list[Frame], layout: Layout, catalogue: Catalogue | None, runner: Runner, draft: Location | None
) -> _Survey:
    """Run every exposure's task, set aside the poor ones, and put the rest on one flux scale."""
    results = runner.map("Ingesting", exposure_task, layout.job, layout.slots, draft)
    placed = [slot.frame for slot in layout.slots]
    for frame, result in zip(placed, results, strict=True):
        frame.problem = str(result["problem"])
        frame.notes.extend(map(str, result.get("notes", ())))
        if result.get("chip"):  # The layer is on the scale of its first good detector.
            first, good = frame.chips[0], frame.chips[int(result["chip"])]
            first.zero_point, first.gain = good.zero_point, good.gain
    quality.judge_images(placed, results)
    require_enough(frames)
    scales = photometry.flux_scales(placed, results)
    lengths, noise = photometry.exposure_lengths(placed), np.array([r.get("noise", np.nan) for r in results], float)
    quality.set_aside_stacks(placed, scales / noise, lengths)
    quality.judge_transparency(placed, scales, lengths)
    require_enough(frames)
    scales, zero_point = photometry.on_reference_scale(placed, scales, layout.reference)
    results = [{**result, "flux_scale": scale} for result, scale in zip(results, scales, strict=True)]
    survey = _Survey(layout, results, agreed_wcs(layout, results), zero_point)
    return survey if catalogue is None else _tie(catalogue, survey)


def _accounts(frames: list[Frame], survey: _Survey | None) -> list[dict[str, Any]]:
    pairs = zip(survey.layout.slots, survey.results, strict=True) if survey else ()
    accounts, measured = [], {slot.frame.file: result for slot, result in pairs}
    for frame in frames:
        result, chip = measured.get(frame.file, {}), next(iter(frame.chips), None)
        values = {name: float(result.get(name, np.nan)) for name in ("fwhm", "background", "noise", "flux_scale")}
        cause = [f"set aside: {frame.problem}"] if frame.problem else []
        accounts.append(
            {
                **{
                    name: getattr(frame, name)
                    for name in ("file", "mjd_utc", "exposure_s", "ra", "dec", "kind", "band")
                },
                "has_wcs": frame.ra is not None,
                **{name: value if np.isfinite(value) else None for name, value in values.items()},
                **{name: getattr(chip, name, None) for name in ("zero_point", "gain")},
                "observer": frame.observer if frame.kind == SCIENCE else {"problem": "not an exposure of the sky"},
                "detectors": len(frame.chips),
                "usable": frame.kind == SCIENCE and not frame.problem,
                "notes": cause + frame.notes if frame.kind == SCIENCE else [f"not stacked: {frame.kind}", *cause],
            }
        )
    return accounts


def _catalogue(reading: Reading) -> Catalogue | None:
    if reading.stars is not None and reading.differenced:
        raise InputError("Difference images have no stars, so --stars cannot be used. Give --zero-point.")
    return None if reading.stars is None else read_catalogue(locate(reading.stars))


def describe_files(files: list[Location], reading: Reading, runner: Runner) -> list[dict[str, Any]]:
    """Do all that ingest does but write the cube. Files that make no stack are still described."""
    with without_fits_warnings(), ExitStack() as scope:
        catalogue, frames = _catalogue(reading), read_frames(files, reading, runner)
        # Masters and patterns need a folder that the workers share.
        shared = runner.resources.scratch or (tempfile.gettempdir() if runner.cluster is None else ".")
        scope.callback(remove, folder := locate(shared) / f"xstack-{uuid.uuid4().hex}")
        try:
            return _accounts(
                frames, _measure(frames, _lay_out(frames, reading, runner, folder), catalogue, runner, None)
            )
        except InputError as error:
            for frame in frames:
                frame.notes.append(f"not measured, as these files make no stack: {error}")
            return _accounts(frames, None)


def _small_variables(layout: Layout, results: list[Arrays]) -> dict[str, Any]:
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
    others = [path for path in map(locate, filter(None, [reading.stars])) if is_file(path)] + calibration_files(reading)
    inputs = xxhash.xxh3_128_hexdigest(ascii(fingerprint(files + table + psfs + others)).encode())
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
        without_fits_warnings(),
        workspace(store.unfinished_folder(path), job, overwrite=overwrite) as work,
        runner.recording(work),
    ):
        _refuse_to_replace(path, overwrite=overwrite, resumed=work.resumed)
        if runner.cluster is not None and (cause := runner.unshared(work.folder)):
            raise InputError(f"{cause}, so it cannot write the cube. {SHARE_IT}")
        catalogue, frames = _catalogue(reading), read_frames(files, reading, runner)
        layout = _lay_out(frames, reading, runner, work.folder)
        height, width = layout.job.canvas.shape
        chunks = even_size(height, LARGEST_CHUNK), even_size(width, LARGEST_CHUNK)
        draft = work.folder / "cube"
        arrays = store.pixel_files(draft, chunks)
        layout = replace(layout, job=replace(layout.job, files=arrays))
        survey = _measure(frames, layout, catalogue, runner, draft)
        results = survey.results
        attrs = {
            "reference_file": layout.reference.file,
            "wcs": survey.wcs,
            "zero_point": survey.zero_point if reading.zero_point is None else reading.zero_point,
            "differenced": reading.differenced,
            "site": reading.site,
            "made_from": job,
            "exposures": _accounts(frames, survey),
        }
        for stale in require_stored(draft, results):  # such as what a killed worker had half written
            draft.fs.rm_file(stale)
        for array in arrays.values():
            store.write_index(array.holding(name for result in results for name in result["files"].tolist()))
        store.write_metadata(draft, _small_variables(layout, results), chunks, attrs)
        work.require_owner()
        store.move_into_place(draft, path)
    for frame in frames:
        if frame.problem and frame.kind == SCIENCE:
            log.warning("Set aside %s: %s", frame.name, frame.problem)
    return store.open_cube(path)
