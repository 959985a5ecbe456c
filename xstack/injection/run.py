"""A completeness run: draw or read the fakes, search, count, fit and write."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import xarray as xr
from astropy.table import QTable, Table
from dask.base import tokenize
from numpy.typing import NDArray

from xstack.candidates.table import read_table
from xstack.cube.astrometry import Sky
from xstack.cube.inputs import fingerprint
from xstack.engine.plan import Cuts
from xstack.errors import InputError
from xstack.evidence.files import rows_of
from xstack.evidence.nulls import trace
from xstack.evidence.results import compared
from xstack.injection import grid as grids
from xstack.injection.axes import Axis, even_axis
from xstack.injection.curves import fit_curves
from xstack.injection.field import Field
from xstack.injection.files import RESULTS, Results, of_one_search, survey_files, write_results
from xstack.injection.passes import Trial, run_passes
from xstack.injection.photons import variance_per_count
from xstack.injection.planted import read_planted
from xstack.injection.populations import Population, population_of
from xstack.injection.proposal import FAKE, Brightness, Proposal, around_the_limit, asked_brightness
from xstack.injection.table import make_table
from xstack.jobs import Job, Search, Source, open_job, provenance
from xstack.likelihood.window import NoiseModel
from xstack.motion.choice import Motion
from xstack.motion.orbits import Orbits
from xstack.paths import Name, is_file, locate
from xstack.settings import Detection, Injection, Reading, Resources, split_options
from xstack.stages import measure_noise

_AFTER_SUBTRACTION = (
    "The fakes were added to difference images, so the grid leaves out whatever the subtraction upstream lost. "
    "To include that, insert fakes before it and give their table with --planted."
)
_LEAVING = (
    "The grid is for objects that are in the field at MJD {:.3f}. "
    "{:.0%} of the fakes lose over {:.0%} of their information by leaving it, and that loss is included."
)
_MOSTLY = 0.75
_PLANTED_ORBITS = (
    "--planted takes fakes on straight lines, which an orbit search does not follow. "
    "Search them with --rate, or leave out --planted to have fakes drawn on orbits."
)
_NO_GAIN = "The gain of {} exposures is unknown, so the fakes have no photon noise there. Give it with --gain."


@dataclass(frozen=True)
class Measurement:
    """A completeness run as it was asked for."""

    search: Search
    injection: Injection

    @classmethod
    def of(cls, source: Source, motion: Motion, options: dict[str, Any]) -> "Measurement":
        injection, *_ = split_options(options, Injection, Reading, Detection, Resources)
        if injection.planted is not None and isinstance(motion, Orbits):
            raise InputError(_PLANTED_ORBITS)
        if not (
            injection.planted is None or isinstance(injection.planted, Table) or is_file(locate(injection.planted))
        ):
            raise InputError(f"{injection.planted}: no such file. --planted takes a table of fakes.")
        own = {option.name for option in fields(Injection)}
        return cls(Search.of(source, motion, {k: v for k, v in options.items() if k not in own}), injection)

    @property
    def settings(self) -> dict[str, Any]:
        own = {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self.injection).items()}
        if (planted := own["planted"]) is not None:
            own["planted"] = "a table" if isinstance(planted, Table) else str(planted)
        return {**self.search.settings, **own}

    def signature(self) -> dict[str, Any]:
        """What decides the result."""
        if (planted := self.injection.planted) is not None:
            planted = tokenize(planted if isinstance(planted, Table) else fingerprint([locate(planted)]))
        return {**self.search.signature(), **self.settings, "planted": planted}


def _planted_fakes(job: Job, source: Any) -> tuple[NDArray, NDArray]:
    stack = job.stack
    span_h = float(np.ptp(stack.hours))
    rows = read_planted(
        source, epoch_mjd_utc=stack.epoch_mjd_utc, span_h=span_h, wcs=job.wcs, zero_point=job.zero_point
    )
    fakes = np.zeros(len(rows["flux"]), FAKE)
    fakes["state"] = np.column_stack([rows[name] for name in ("x", "y", "vx", "vy")]) - [*stack.origin, 0, 0]
    fakes["flux"], fakes["period"] = rows["flux"], np.inf
    return fakes, rows["name"]


def _axes(table: QTable, brightness: Brightness, population: Population) -> tuple[list[Axis], NDArray]:
    """The grid's axes, and each fake's value on them."""
    field = population.field
    xy = np.column_stack([table["x"].value, table["y"].value]) - field.stack.origin
    across, down = ((xy - field.corner) / field.size).T
    across[~field.holds(xy) & (across >= 0) & (across <= 1)] = -1  # A gap in the box is beyond the field too.
    axes, values = zip(
        (grids.brightness_axis(brightness), table[brightness.axis]),
        *population.axes(table),
        (even_axis("field_y", "", 0, 1, grids.PLACES), down),
        (even_axis("field_x", "", 0, 1, grids.PLACES), across),
        strict=True,
    )
    return list(axes), np.array(values)


def _field_summary(field: Field, wcs: str) -> dict[str, Any]:
    corner = field.corner + field.stack.origin
    middle = (corner + field.size / 2)[None]
    return {
        "field_box": dict(zip("xy", np.column_stack([corner, corner + field.size]).tolist(), strict=True)),
        "area_px": field.area,
        "area_deg2": float(field.area * abs(np.linalg.det(Sky(wcs).jacobian(middle)[0])) / 3600**2) if wcs else None,
    }


def _cautions(table: QTable, job: Job) -> Iterator[str]:
    if outside := int((~table["counted"]).sum()):
        yield f"{outside} of the {len(table)} fakes lie beyond the field or the ranges, and are left out of the fits."
    if "distance" in table.colnames and (left := float(np.mean(table["coverage"] < _MOSTLY))) > 0.05:
        yield _LEAVING.format(table.meta["mjd_utc"], left, 1 - _MOSTLY)
    ratios = (table["found_flux"] / table["flux"])[table["found_snr"] > 1.5 * table.meta["threshold"]]
    if table.meta["proposal"] is None and len(ratios) >= 5 and abs(np.log(ratio := np.median(ratios))) > 0.15:
        yield f"The planted fakes were found {ratio:.2f} times as bright as their table says. Check its zero point."
    with suppress(FileNotFoundError, ValueError):
        if not of_one_search(table.meta, read_table(job.work.root.parent).meta):
            yield "The candidates in this folder came from other exposures or settings, so this grid is not theirs."


def _with_threshold(job: Job, model: NoiseModel) -> tuple[Job, Cuts]:
    """The job with no nulls left to run, and cuts that accept what its search does."""
    detection = job.asked.detection
    direct = replace(job, asked=replace(job.asked, detection=replace(detection, nulls=0, fdr=None)))
    if detection.threshold or not detection.shuffles:
        return direct, direct.plan().cuts
    plan = job.plan()
    arrays = job.part("nulls", lambda scratch: trace(replace(job, scratch=scratch), model, plan))
    return direct, replace(plan.cuts, floor=compared(arrays, plan.cuts, job).threshold)


def measure(job: Job, asked: Measurement) -> Results:
    injection, stack, zero_point = asked.injection, job.stack, job.zero_point
    brightness = asked_brightness(injection, zero_point)
    notes, described, names, variance = [], None, None, None
    if injection.planted is not None:
        fakes, names = _planted_fakes(job, injection.planted)
        brightness = brightness or Brightness.covering(fakes["flux"].min(), fakes["flux"].max(), zero_point)
    with job.unchanged_cube():
        model = measure_noise(stack, job.runner)
        job, cuts = _with_threshold(job, model)
        space = (plan := job.plan(1, cuts)).design.space
        trial = Trial(model.along(space.bends), plan, None, job.runner.resources)
        population = population_of(space, trial.model.stack, job.wcs)
        brightness = brightness or around_the_limit(trial.model, plan.design, zero_point)
        if injection.planted is None:
            proposal = Proposal(injection, brightness, population, plan.design)
            fakes, described = proposal.draw(trial.model), proposal.describe()
            variance = variance_per_count(job.cube, stack, injection.gain)
            notes += [_AFTER_SUBTRACTION] * stack.differenced
            notes += [] if variance.all() else [_NO_GAIN.format((variance == 0).sum())]
        fates = run_passes(job, replace(trial, variance_per_count=variance), fakes)
    table = make_table(fakes, fates, trial.model, population, zero_point)
    axes, values = _axes(table, brightness, population)
    table["counted"][:] = np.all([axis.holds(row) for axis, row in zip(axes, values, strict=True)], axis=0)
    if names is not None:
        table["id"] = table["id"].copy(data=names)
    grid = grids.make_grid(axes, values, np.asarray(table["recovered"]), job.runner)
    table.meta.update(
        provenance(job, plan.summary), threshold=cuts.floor, settings=asked.settings, proposal=described, notes=notes
    )
    table.meta.update(_field_summary(population.field, job.wcs), axis=brightness.axis, fitted_by=axes[1].name)
    table.meta.update(passes=int(fakes["pass"][-1]) + 1, mjd_utc=float(table["mjd_utc"][0]))
    for axis in axes:
        if axis.name in ("rate", axes[1].name):
            table.meta.update({f"{axis.name}_unit": axis.unit, f"{axis.name}_edges": axis.edges.tolist()})
    notes += _cautions(table, job)
    curves = fit_curves(table)
    try:
        survey = survey_files(table, curves, population, injection.band)
    except InputError as error:
        survey = {}
        notes.append(f"No OSSOS files were made. {error}")
    lost = dict(Counter(table["lost_at"][~table["recovered"]].tolist()).most_common())
    grid.attrs.update(table.meta, lost_at=lost, curves=rows_of(curves))
    return Results(grid, table, curves, survey)


def completeness(
    source: Source, motion: Motion, *, output: Name | None = None, overwrite: bool = False, **options: Any
) -> xr.Dataset:
    """Add fakes to a view of the exposures, search as `search` does, and return the share recovered, as a grid.

    With an `output` folder or URL the grid, the fakes, the fits and a figure are written there, and an interrupted
    run resumes. `options` are those of `Injection`, such as `mag=(22, 26)`, and those of `search`.
    """
    asked = Measurement.of(source, motion, options)
    with open_job(
        asked.search, output, asked.signature() if output else {}, overwrite=overwrite, results=RESULTS
    ) as job:
        results = measure(job, asked)
        if output:
            write_results(results, job.work)
    return results.grid
