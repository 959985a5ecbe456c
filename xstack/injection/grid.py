"""The completeness grid: counts of fakes in cells, and their sums over dimensions and over fields."""

import logging
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
import zarr
from numpy.typing import NDArray

from xstack.errors import InputError
from xstack.injection.axes import Axis, even_axis
from xstack.injection.intervals import CONFIDENCE, wilson
from xstack.injection.proposal import STEP_MAG, Brightness
from xstack.tasks import Runner
from xstack.workspace import Arrays

log = logging.getLogger("xstack")
GRID_FORMAT = 1
PLACES, _MOST_BRIGHTNESSES = 4, 100
_FAKES_PER_TASK = 100_000
COUNTS = ["n_injected", "n_recovered"]
MEANINGS = {
    "n_injected": "fakes in the cell",
    "n_recovered": "those that an accepted track matched",
    "completeness": "their ratio; NaN in an empty cell",
    "lower": f"lower end of Wilson's {CONFIDENCE:.0%} interval",
    "upper": "upper end of that interval",
}


def brightness_axis(brightness: Brightness) -> Axis:
    steps = abs(2.5 * np.log10(np.divide(*brightness.flux_at(np.arange(2))))) / STEP_MAG
    count = max(1, round(steps / np.ceil(max(steps - 1e-6, 1) / _MOST_BRIGHTNESSES)))
    if brightness.axis == "flux":
        return Axis("flux", "count", brightness.flux_at(np.linspace(0, 1, count + 1)))
    return even_axis("mag", "mag", brightness.low, brightness.high, count)


@dataclass(frozen=True)
class _Rows:
    first: int
    values: NDArray = field(repr=False)  # (axis, fake)
    recovered: NDArray = field(repr=False)


def _count(axes: list[Axis], rows: _Rows) -> Arrays:
    shape = [len(axis.edges) + 1 for axis in axes]
    cells = np.ravel_multi_index(
        [axis.cells(values) + 1 for axis, values in zip(axes, rows.values, strict=True)], shape
    )
    counts = [np.bincount(part, minlength=int(np.prod(shape))) for part in (cells, cells[rows.recovered])]
    return {"counts": np.reshape(counts, (2, *shape))}


def _with_shares(counts: xr.Dataset, attrs: dict[str, Any]) -> xr.Dataset:
    injected, recovered = counts.n_injected, counts.n_recovered
    lower, upper = ((injected.dims, edge) for edge in wilson(recovered.values, injected.values))
    grid = counts.assign(completeness=recovered / injected.where(injected > 0), lower=lower, upper=upper)
    for name, meaning in MEANINGS.items():
        grid[name].attrs = {"long_name": meaning}
    return grid.drop_attrs(deep=False).assign_attrs(attrs)


def make_grid(axes: list[Axis], values: NDArray, recovered: NDArray, runner: Runner) -> xr.Dataset:
    """Count fakes, given their `values` on each axis."""
    parts = (slice(first, first + _FAKES_PER_TASK) for first in range(0, len(recovered), _FAKES_PER_TASK))
    tasks = [_Rows(part.start, values[:, part], recovered[part]) for part in parts]
    counts = np.sum([result["counts"] for result in runner.map("Counting", _count, axes, tasks)], axis=0)
    kept, coordinates = zip(*(axis.coordinates(row) for axis, row in zip(axes, values, strict=True)), strict=True)
    variables = {name: ([axis.name for axis in axes], part[kept]) for name, part in zip(COUNTS, counts, strict=True)}
    merged = {name: value for part in coordinates for name, value in part.items()}
    return _with_shares(xr.Dataset(variables, merged), {"xstack_grid_format": GRID_FORMAT})


def _counts_of(grid: xr.Dataset) -> xr.Dataset:
    if not (isinstance(grid, xr.Dataset) and all(name in grid for name in COUNTS)):
        raise InputError("That is not a completeness grid. Open one with xarray.open_zarr('RUN/completeness.zarr').")
    return grid[COUNTS].compute()


def _in_range(counts: xr.Dataset, dims: Iterable[Any]) -> xr.Dataset:
    return counts.isel({dim: counts[f"{dim}_in_range"].values for dim in dims})


def collapse(grid: xr.Dataset, *keep: str) -> xr.Dataset:
    """Sum a completeness grid over every dimension but those to `keep`, and work out its intervals anew.

    With none named, brightness is kept. Cells beyond the ranges that were asked for are left out of the sums.
    """
    counts = _counts_of(grid)
    keep = keep or tuple(name for name in ("mag", "flux") if name in counts.dims)
    if unknown := set(keep) - set(counts.dims):
        raise InputError(f"The grid has no dimension {min(unknown)!r}. It has {', '.join(map(str, counts.dims))}.")
    others = [dim for dim in counts.dims if dim not in keep]
    return _with_shares(_in_range(counts, others).sum(others), grid.attrs)


def _shared_cells(counts: list[xr.Dataset], dim: Any) -> list[xr.Dataset]:
    cells = [list(zip(part[f"{dim}_low"].values, part[f"{dim}_high"].values, strict=True)) for part in counts]
    shared = set(cells[0]).intersection(*cells)
    if not shared or len({part[dim].attrs.get("unit") for part in counts}) > 1:
        raise InputError(f"The grids share no cell of {dim}. Make them with one range, or collapse them over it first.")
    return [part.isel({dim: [cell in shared for cell in own]}) for part, own in zip(counts, cells, strict=True)]


def add_grids(grids: Sequence[xr.Dataset]) -> xr.Dataset:
    """Pool the fakes of several grids, of other fields or other seeds, in the cells that all of them have.

    A cell that only the deeper fields had would overstate the whole. Each field weighs as its fakes do.
    """
    grids = list(grids)
    counts = list(map(_counts_of, grids))
    if len({frozenset(part.dims) for part in counts}) != 1:
        raise InputError("Give one or more grids with the same dimensions. Magnitudes and fluxes do not mix.")
    if "flux" in counts[0].dims and len({grid.attrs.get("zero_point") for grid in grids} - {None}) > 1:
        raise InputError("These grids are in counts, with different zero points. Make them in magnitudes to add them.")
    origins = [
        repr([grid.attrs.get(key) for key in ("inputs", "field_box", "proposal", "settings")])
        for grid in grids
        if "inputs" in grid.attrs
    ]
    if len(set(origins)) < len(origins):
        raise InputError("Two of the grids hold the same fakes, which would count twice. Use another --seed.")
    before = sum(int(part.n_injected.sum()) for part in counts)
    for dim in counts[0].dims:
        counts = _shared_cells(counts, dim)
    if dropped := before - sum(int(part.n_injected.sum()) for part in counts):
        log.warning(
            "%d of %d fakes are in cells that some grid lacks, and not in the sum. Give all one range.", dropped, before
        )
    total = xr.concat(counts, "grid", coords="minimal", compat="override", join="exact").sum("grid")
    areas = [grid.attrs.get("area_deg2") for grid in grids]
    if None not in areas:
        density = np.array([int(part.n_injected.sum()) for part in counts]) / areas
        if density.max() > 1.5 * density.min():
            log.warning("The grids have unequal numbers of fakes for their areas, so the sum favours some fields.")
    common = {key: value for key, value in grids[0].attrs.items() if all(g.attrs.get(key) == value for g in grids)}
    attrs = {key: common[key] for key in ("xstack_grid_format", "zero_point", "threshold") if key in common}
    notes = list(dict.fromkeys(note for grid in grids for note in grid.attrs.get("notes", [])))
    return _with_shares(total, {**attrs, "notes": notes, "grids": sum(g.attrs.get("grids", 1) for g in grids)})


def as_zarr(grid: xr.Dataset) -> dict[str, bytes]:
    """The files of a Zarr store, by name."""
    documents: dict[str, Any] = {}
    # Consolidated metadata are not in the standard, but without them xarray warns whoever opens the store.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        grid.to_zarr(zarr.storage.MemoryStore(documents), zarr_format=3, consolidated=True)
    return {name: content.to_bytes() for name, content in documents.items()}
